"""Step 7 of the call path: masks what came of a call, signs an action's receipt, and stores the trace.

An action's result waits until its receipt is on disk. A look-up's does not, unless the next call may depend on it.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import sqlalchemy as sa

from counterfoil.calls import repeats
from counterfoil.calls.call import Call, CallRequest, PreparedCall, locks_for
from counterfoil.calls.execution import Ending, in_thread_if_large
from counterfoil.calls.receipts import add_salt, salt_of, sign_receipt
from counterfoil.calls.recovery import keep_late_outcome
from counterfoil.calls.result import CallResult, outcome_unknown, result_of
from counterfoil.calls.store.calls import (
    RECORD_WAIT_SECONDS,
    find_call,
    insert_call,
    mark_told_unknown,
    size_of,
    update_call,
    update_preview,
)
from counterfoil.calls.store.copies import copy_row, original_row, store_copy, store_original
from counterfoil.calls.store.rates import refund_rate
from counterfoil.calls.store.repeats import remember_action
from counterfoil.calls.store.runs import add_to_run, find_open_run
from counterfoil.calls.store.seen_values import SeenRow, seen_rows, store_seen
from counterfoil.catalog.catalog import Catalog
from counterfoil.config.model import Config
from counterfoil.errors import Refusal
from counterfoil.grounding.values import shown_by_call
from counterfoil.outcomes.states import OUTCOMES, Event, Status
from counterfoil.receipts.keys import Keys
from counterfoil.storage.database import Database
from counterfoil.util import clock, jsontext
from counterfoil.util.jsontext import JsonObject

log = logging.getLogger(__name__)

RECEIPT_WAIT_SECONDS = 20


@dataclass(slots=True)
class TraceRows:
    """What is stored of an ended call, beside its arguments."""

    ending: Ending
    masked_output: str | None
    seen: list[SeenRow]
    """The values that the output showed the client, for grounding."""
    original: JsonObject | None
    """The unmasked call, encrypted, where a run's verdict will need it."""


class Recorder:
    def __init__(self, database: Database, catalog: Catalog, config: Callable[[], Config], issuer: str) -> None:
        self._database = database
        self._catalog = catalog
        self._config = config
        self._issuer = issuer

    async def build_trace(self, prepared: PreparedCall, ending: Ending) -> TraceRows:
        """Does the masking and signing here, so that the one thread that writes need not."""
        call = prepared.call
        request = prepared.request
        masker = prepared.masker
        keys = self._database.keys
        masked_output = await in_thread_if_large(ending.output, partial(masker.result, ending.output))
        if call.action and masker.has_masked and not call.salted:
            add_salt(keys, call, request.arguments)
        if call.action and call.status in OUTCOMES:
            call.receipt = sign_receipt(keys, self._issuer, call, ending.output, approved_by=prepared.approved_by)

        seen = []
        is_grounding = self._catalog.grounding_since is not None
        if is_grounding and prepared.has_caller and not request.has_gone():  # An unread output grounds nothing.
            seen = await seen_in(ending.shown, call, [request.arguments, prepared.arguments], self._catalog, keys)
        original = None
        if call.run:
            body = prepared.body | {"result": masked_output}
            encrypt = partial(original_row, keys, call, masker, body, request.arguments, ending.shown)
            original = await in_thread_if_large(ending.shown, encrypt)
        return TraceRows(ending, masked_output, seen, original)

    async def store(self, prepared: PreparedCall, trace: TraceRows, intent: Call) -> CallResult:
        """Stores the trace, and returns the caller's result. `intent` is the call as it was before it was sent."""
        call = prepared.call
        if not call.action:
            await self._store_look_up(prepared, trace)
        elif not await self._store_action(prepared, trace):
            return self.report_unknown(prepared, intent)
        salt = salt_of(self._database.keys, call)
        return result_of(call, trace.ending.shown, salt, show_receipt=prepared.tool.policy.show_receipt)

    def report_unknown(self, prepared: PreparedCall, intent: Call) -> CallResult:
        """For an action whose outcome is not on disk. Its receipt could still be lost, so it is not handed out."""
        intent.advance(Event.LOSE, outcome_unknown(intent, "the gateway could not record the source's answer yet"))
        lost = intent.copy()

        def record(connection: sa.Connection) -> None:
            # This is queued behind the real outcome. It changes the status only if that was never stored.
            lost.receipt = sign_receipt(self._database.keys, self._issuer, lost, None, approved_by=prepared.approved_by)
            update_call(connection, lost, was=Status.RUNNING)
            mark_told_unknown(connection, lost.id)

        self._database.write_behind(record, prepared.locks)
        prepared.call = intent
        return result_of(intent)

    def store_cancelled(self, prepared: PreparedCall) -> None:
        """For a look-up whose caller has given up."""
        call = prepared.call
        if call.status is Status.RUNNING:
            call.advance(Event.LOSE, outcome_unknown(call, "the caller cancelled it"))
        trace = TraceRows(Ending(), masked_output=None, seen=[], original=None)
        self._database.write_behind(_look_up_job(prepared, trace), prepared.locks)

    async def store_preview(self, prepared: PreparedCall, preview: JsonObject) -> None:
        job = partial(update_preview, call_id=prepared.call.id, preview=jsontext.dumps(preview))
        await self._database.write_with_retry(job, RECORD_WAIT_SECONDS, prepared.locks)

    async def refuse(self, call: Call, request: CallRequest, refusal: Refusal) -> CallResult:
        """Traces a call that was never sent."""
        call = call.copy()
        call.advance(Event.REFUSE, refusal)
        config = self._config()
        if self._database.backlog >= config.limits.write_queue:
            log.error("The refusal of %s (%s) is not traced: the write queue is full.", call.tool, refusal.code)
            return result_of(call)

        masker = request.new_masker(self._catalog.get(request.tool), config.traces.max_body)
        body = masker.arguments(request.arguments, None)
        is_outage = refusal.code == "storage_unavailable"

        def record(connection: sa.Connection) -> None:
            if is_outage and find_call(connection, call.id):
                return  # Its intent was stored after all, and admission has since marked that as refused.
            run = None if request.parent else find_open_run(connection, call, request.run, lock=True)
            traced = replace(call, message=masker.text(call.message), run=run.id if run else None)
            insert_call(connection, traced, body)
            store_original(connection, original_row(self._database.keys, traced, masker, body, request.arguments))
            add_to_run(connection, run, traced, request.arguments)

        locks = locks_for(call, request.run)
        size = size_of(*body.values())
        may_affect_verdict = call.action or request.run
        if may_affect_verdict and not is_outage:
            await self._database.write_with_retry(record, RECORD_WAIT_SECONDS, locks, size=size)
        else:
            self._database.write_behind(record, locks, size=size)
        return result_of(call)

    async def _store_look_up(self, prepared: PreparedCall, trace: TraceRows) -> None:
        job = _look_up_job(prepared, trace)
        size = _size(prepared, trace)
        if prepared.call.run or trace.seen:  # The caller's next call may depend on it.
            await self._database.write_with_retry(job, RECORD_WAIT_SECONDS, prepared.locks, size=size)
        else:
            self._database.write_behind(job, (), size=size, may_delay=True)

    async def _store_action(self, prepared: PreparedCall, trace: TraceRows) -> bool:
        """Whether the outcome was stored in time. If not, the write goes on being tried."""
        call = prepared.call.copy()
        call.message = prepared.masker.text(call.message)
        copy = self._copy_for_replays(call, trace.ending.shown)
        # A held call's stored body has gained a preview, so the ledger must read it from the database.
        body = None if call.was_held else prepared.body
        chat = prepared.request.chat
        could_be_repeated = trace.ending.may_have_acted and call.has_effect and prepared.tool.guards_repeats

        def record(connection: sa.Connection) -> bool:
            if not update_call(connection, call, was=Status.RUNNING, output=trace.masked_output, body=body):
                return keep_late_outcome(connection, self._issuer, call)
            store_seen(connection, trace.seen)
            store_original(connection, trace.original)
            if could_be_repeated:
                remember_action(connection, call, chat.turn if chat else None)
            if copy:
                store_copy(connection, copy)
            if call.status is Status.REFUSED:
                refund_rate(connection, call)
            return True

        size = _size(prepared, trace) + size_of(copy["content"] if copy else None)
        return bool(await self._database.write_with_retry(record, RECEIPT_WAIT_SECONDS, prepared.locks, size=size))

    def _copy_for_replays(self, call: Call, output: JsonObject | None) -> JsonObject | None:
        """The trace is masked, so a replay needs its own encrypted copy of the output."""
        if not output:
            return None
        may_have_key = call.idempotency_key or call.was_held  # A repeat may have given it one while it waited.
        lifetime = repeats.KEY_RESULT_KEPT_FOR if may_have_key else repeats.UNDELIVERED_KEPT_FOR
        return copy_row(self._database.keys, call.id, {"result": output}, lifetime)


async def seen_in(
    output: JsonObject | None, call: Call, arguments: list[JsonObject], catalog: Catalog, keys: Keys
) -> list[SeenRow]:
    """The values that a successful output shows its client. None are kept while no policy has `grounded`."""
    tool = catalog.get(call.tool)
    if not (output and tool and catalog.grounding_since) or output["isError"] or call.code:
        return []

    def read() -> list[SeenRow]:
        values = shown_by_call(call.tool, arguments, output, tool.policy.grounds, has_effect=call.has_effect)
        return seen_rows(keys, call, values, clock.now())

    return await in_thread_if_large(output, read)


def _look_up_job(prepared: PreparedCall, trace: TraceRows) -> Callable[[sa.Connection], None]:
    """The job may wait long in the queue, so it holds on to neither `prepared` nor the unmasked output."""
    call = prepared.call
    if call.message:
        call = replace(call, message=prepared.masker.text(call.message))
    body = prepared.body | {"result": trace.masked_output}
    arguments = prepared.request.arguments if call.run else {}
    is_refunded = prepared.rate_limit and call.status is Status.REFUSED
    seen = trace.seen
    original = trace.original

    def record(connection: sa.Connection) -> None:
        insert_call(connection, call, body)
        store_seen(connection, seen)
        store_original(connection, original)
        if is_refunded:
            refund_rate(connection, call)
        if call.run:
            run = find_open_run(connection, call, call.run, lock=True)
            add_to_run(connection, run, call, arguments)

    return record


def _size(prepared: PreparedCall, trace: TraceRows) -> int:
    original = trace.original["content"] if trace.original else None
    return size_of(trace.masked_output, original, *prepared.body.values())
