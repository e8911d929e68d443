"""Runs the admission checks in order and, if an action passes them all, commits its intent."""

import asyncio
import time
from functools import partial
from importlib import import_module

import sqlalchemy as sa

from counterfoil.calls import repeats
from counterfoil.calls.admission import approval
from counterfoil.calls.admission.check import Candidate, Check, Stop
from counterfoil.calls.admission.grounding import Backfill
from counterfoil.calls.call import Call, Kind, PreparedCall, locks_for
from counterfoil.calls.confirmation import unfetched_preview
from counterfoil.calls.receipts import add_salt
from counterfoil.calls.repeats import Repeat
from counterfoil.calls.result import storage_unavailable
from counterfoil.calls.store.calls import insert_call, withdraw_intent
from counterfoil.calls.store.copies import copy_row, original_row, store_copy, store_original
from counterfoil.calls.store.repeats import bind_key
from counterfoil.calls.store.runs import CapturingRuns, add_to_run, find_open_run
from counterfoil.catalog.catalog import Catalog
from counterfoil.errors import CommitInDoubt
from counterfoil.grounding.targets import record_named
from counterfoil.outcomes.states import Event
from counterfoil.storage.database import Database
from counterfoil.util import clock, jsontext

# Each name is a module in this package that defines `CHECK`. The first check that stops a call decides its answer.
CHECK_ORDER = (
    "idempotency",
    "open_run",
    "duplicates",  # Before the limits, so that no refusal hides what came of an earlier call.
    "rules",
    "rate_limit",
    "contract",
    "grounding",
    "approval",
)
CHECKS: list[Check] = [import_module(f"{__package__}.{name}").CHECK for name in CHECK_ORDER]

MAX_CONFLICTS = 5
DELIVERY_WAIT_SECONDS = 1


class Admission:
    def __init__(self, database: Database, catalog: Catalog) -> None:
        self._database = database
        self._capturing_runs = CapturingRuns(database)
        self._backfill = Backfill(database, catalog)

    async def admit(self, prepared: PreparedCall) -> Stop | None:
        """Returns why the call is stopped, or None. Then `prepared.call` is running, or is awaiting approval."""
        checks = [check for check in CHECKS if check.applies_to(prepared)]
        if prepared.call.action:
            decided = await self._admit_action(prepared, checks)
        else:
            decided = await self._admit_look_up(prepared, checks)
        if not isinstance(decided, Call):
            return decided
        prepared.call = decided
        return None

    async def _admit_look_up(self, prepared: PreparedCall, checks: list[Check]) -> Call | Stop:
        """A look-up has no intent to commit, so it uses the database only as far as its checks and its run need."""
        decide = partial(self._decide, prepared=prepared, checks=checks)
        if prepared.rate_limit:
            return await self._database.write(decide, prepared.locks)
        if checks or (prepared.has_caller and await self._capturing_runs.may_exist(prepared.call.client)):
            return await self._database.read(decide)
        prepared.call.advance(Event.DISPATCH)
        return prepared.call

    async def _admit_action(self, prepared: PreparedCall, checks: list[Check]) -> Call | Stop:
        if prepared.kind is Kind.ACTION:
            self._identify(prepared)
            await self._backfill.run_if_due(prepared)
        deadline = time.monotonic() + DELIVERY_WAIT_SECONDS
        while True:
            may_wait = time.monotonic() < deadline
            decided = await self._commit(prepared, checks, may_wait)
            may_be_delivered = isinstance(decided, Repeat) and repeats.may_have_been_delivered(decided, prepared.call)
            if not (may_be_delivered and may_wait):
                return decided
            await asyncio.sleep(0.02)

    async def _commit(self, prepared: PreparedCall, checks: list[Check], may_wait: bool) -> Call | Stop:
        decide = partial(self._decide, prepared=prepared, checks=checks, may_wait=may_wait)
        # An approval also races with denials and with revoking a client, so it locks everything.
        locks = None if prepared.kind is Kind.APPROVED else prepared.locks
        for _ in range(MAX_CONFLICTS):
            try:
                return await self._database.write(decide, locks)
            except sa.exc.IntegrityError:
                continue  # Another call took the key first. The checks will find it now.
            except CommitInDoubt as doubt:
                if isinstance(doubt.value, Call):
                    withdraw = partial(withdraw_intent, call=doubt.value, refusal=storage_unavailable())
                    self._database.write_behind(withdraw, locks and locks_for(doubt.value))
                raise
        return storage_unavailable()

    def _identify(self, prepared: PreparedCall) -> None:
        """Fills in the digests by which a receipt names an action, and by which its repeats are recognised."""
        call = prepared.call
        request = prepared.request
        tool = prepared.tool
        keys = self._database.keys
        call.idempotency_key = request.key
        call.arguments_sha256 = request.arguments_sha256
        if prepared.masker.has_masked:
            add_salt(keys, call, request.arguments)
        call.fingerprint = keys.fingerprint([call.client, call.subject, tool.name, prepared.arguments])
        record = record_named(tool.name, call.effect, tool.record.definition["inputSchema"], prepared.arguments)
        call.record = keys.fingerprint(["record", record])[:32]

    def _decide(
        self, connection: sa.Connection, prepared: PreparedCall, checks: list[Check], may_wait: bool = False
    ) -> Call | Stop:
        """Runs in one transaction. Returns the admitted call, or why it is stopped."""
        call = prepared.call.copy()
        run = None
        if prepared.has_caller:
            run = find_open_run(connection, call, prepared.request.run, lock=call.action)
            call.run = run.id if run else None
        elif prepared.kind is Kind.APPROVED:
            run = find_open_run(connection, call, call.run)

        candidate = Candidate(connection, prepared, call, run, clock.now(), may_wait)
        for check in checks:
            stop = check.run(candidate)
            if stop:
                return stop

        for write in candidate.if_admitted:
            write()
        if prepared.kind is Kind.ACTION:
            self._store_intent(candidate)
        elif prepared.request.approval:
            approval.decide_approved(connection, call, prepared.request.approval, Event.DISPATCH)
        else:
            call.advance(Event.DISPATCH)
        return call

    def _store_intent(self, candidate: Candidate) -> None:
        connection = candidate.connection
        prepared = candidate.prepared
        request = prepared.request
        call = candidate.call
        keys = self._database.keys
        body = prepared.body
        if candidate.needs_approval:
            call.advance(Event.HOLD, approval.approval_pending(call))
            # An approver must see the arguments whole, however long they are.
            body = prepared.masker.arguments(request.arguments, prepared.arguments, capped=False)
            if prepared.tool.policy.preview:
                body = body | {"preview": jsontext.dumps(unfetched_preview(prepared.tool.policy.preview))}
        else:
            call.advance(Event.DISPATCH)
        insert_call(connection, call, body)
        store_original(connection, original_row(keys, call, prepared.masker, body, request.arguments))
        if candidate.needs_approval:
            store_copy(
                connection, copy_row(keys, call.id, approval.held_copy(prepared, body), repeats.APPROVAL_LASTS * 2)
            )
        add_to_run(connection, candidate.run, call, request.arguments)
        bind_key(connection, request, call)
