"""Answers a repeated action with the earlier call's result, and records when a result has reached its caller."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial

import sqlalchemy as sa

from counterfoil.calls import repeats
from counterfoil.calls.call import Call, CallRequest, locks_for
from counterfoil.calls.execution import in_thread_if_large
from counterfoil.calls.masking import Masker
from counterfoil.calls.receipts import had_arguments, salt_of
from counterfoil.calls.recording import seen_in
from counterfoil.calls.result import (
    CallResult,
    Decision,
    EarlierCall,
    as_delivered,
    outcome_unknown,
    result_of,
    utc_text,
)
from counterfoil.calls.store.calls import RECORD_WAIT_SECONDS, count_replay, mark_delivered, was_cancelled
from counterfoil.calls.store.copies import find_copy, original_row, store_original
from counterfoil.calls.store.decisions import find_approval, find_settlement
from counterfoil.calls.store.repeats import find_by_key, note_warning
from counterfoil.calls.store.runs import add_to_run, find_open_run
from counterfoil.calls.store.seen_values import store_seen
from counterfoil.catalog.catalog import Catalog
from counterfoil.config.model import Config
from counterfoil.errors import StorageError
from counterfoil.ledger.entries import has_expired
from counterfoil.outcomes.states import UNDER_WAY, Status
from counterfoil.receipts.verify import approval_notice_start
from counterfoil.storage.database import Database, LimitedReader
from counterfoil.storage.writer import Job
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import error_result

EXTRA_WAIT_SECONDS = 30  # How long a retry waits for the earlier call, beyond the tool's own timeout.


class Replays:
    def __init__(self, database: Database, catalog: Catalog, config: Callable[[], Config]) -> None:
        self._database = database
        self._catalog = catalog
        self._config = config
        self._key_reads = LimitedReader(database)

    async def replay_by_key(self, call: Call, request: CallRequest) -> CallResult | None:
        """Step 1. None if no earlier call has this key. Raises a Refusal if the key was used for something else."""
        earlier = await self._wait_for_call_with_key(request)
        if not earlier:
            return None
        return await self.replay(call, earlier, request)

    async def replay(self, call: Call, earlier: Call, request: CallRequest) -> CallResult:
        """Answers `call` with what came of `earlier`. Nothing is sent."""
        is_waiting = earlier.status is Status.AWAITING_APPROVAL
        output, note_shown = await self._earlier_output(call, earlier, request)
        decision, settlement = await self._decisions_on(earlier)

        def record(connection: sa.Connection) -> None:
            if request.has_callers_key:  # For any other repeat, admission has done this.
                run = find_open_run(connection, call, request.run, lock=True)
                add_to_run(connection, run, earlier, request.arguments)
            if note_shown:
                note_shown(connection)
            if not is_waiting:
                count_replay(connection, earlier.id)

        # A failure here is ignored, so that it cannot hide an earlier success. A mere count skips a full queue.
        if note_shown or self._database.backlog < self._config().limits.write_queue:
            await self._database.write_with_retry(record, RECORD_WAIT_SECONDS, locks_for(call, request.run))
        if is_waiting:
            return result_of(earlier)
        self.note_delivery(earlier, request, call.started_at)

        if settlement:
            earlier = replace(earlier, code=None, receipt=settlement["receipt"])
            output = _settled_output(earlier, settlement)
        elif output:
            output = as_delivered(output, request.objects_only)
        elif not earlier.code:
            output = _output_not_kept(earlier)
        elif earlier.status is Status.UNKNOWN and has_expired(earlier.message):
            earlier = replace(earlier, message=outcome_unknown(earlier, "the details are no longer kept").message)
        # A replay by key must be the very same result, so only a repeat with no key gets the notice.
        if output and decision and not request.has_callers_key:
            output = output | {"content": [*output["content"], _approval_notice(earlier, decision)]}

        tool = self._catalog.get(earlier.tool)
        show_receipt = bool(tool and tool.policy.show_receipt)
        result = result_of(earlier, output, salt_of(self._database.keys, earlier), show_receipt=show_receipt)
        return replace(result, is_replay=True, decision=decision)

    async def add_earlier_result(
        self, refused: CallResult, call: Call, earlier: Call, request: CallRequest
    ) -> CallResult:
        """Completes a `duplicate_call` warning. The caller may never have got the earlier result."""
        output, note_shown = await self._earlier_output(call, earlier, request)
        if note_shown:
            await self._database.write_with_retry(note_shown, RECORD_WAIT_SECONDS, locks_for(call, request.run))

        def note_warned(connection: sa.Connection, delivered_at: datetime) -> None:
            note_warning(connection, earlier, delivered_at)

        if not request.chat:  # The chat loop knows from the conversation whether the model has read the warning.
            self._once_delivered(call, request, call.started_at, note_warned)
        about = EarlierCall(earlier.id, earlier.receipt, salt_of(self._database.keys, earlier))
        return replace(refused, earlier=about).with_earlier_output(output or _output_not_kept(earlier))

    def note_delivery(self, call: Call, request: CallRequest, asked_at: datetime) -> None:
        """Until a result is marked as delivered, an identical call counts as a retry and gets it replayed."""

        def note(connection: sa.Connection, _delivered_at: datetime) -> None:
            mark_delivered(connection, call.id)

        if not call.delivered:
            self._once_delivered(call, request, asked_at, note)

    def _once_delivered(
        self, call: Call, request: CallRequest, asked_at: datetime, note: Callable[[sa.Connection, datetime], None]
    ) -> None:
        """Writes only after the result has left. Any sooner, and a retry after a crash would pass for a new call."""
        cancel_key = request.cancel_key

        def note_unless_cancelled(connection: sa.Connection, delivered_at: datetime) -> None:
            if not (cancel_key and was_cancelled(connection, cancel_key, asked_at)):
                note(connection, delivered_at)

        def queue() -> None:
            job = partial(note_unless_cancelled, delivered_at=clock.now())
            self._database.write_behind(job, locks_for(call), may_delay=True)

        if not request.has_gone():
            request.once_answered(queue)

    async def _wait_for_call_with_key(self, request: CallRequest) -> Call | None:
        """Polls the database until the earlier call has ended, since it may be running on another node."""
        find = partial(find_by_key, request=request)
        earlier = await self._key_reads.read(find)
        if not earlier:
            return None
        tool = self._catalog.get(request.tool)
        timeout = tool.policy.timeout_seconds if tool else 0
        deadline = time.monotonic() + timeout + EXTRA_WAIT_SECONDS
        pause = 0.02
        while earlier:
            is_same_tool = earlier.tool == request.tool
            if not is_same_tool and tool and not tool.policy.require_receipt:
                return None  # A look-up from a client that sends the same key header with every request.
            if request.has_callers_key:
                is_same = is_same_tool and had_arguments(self._database.keys, earlier, request.arguments)
                if not is_same:
                    raise repeats.key_conflict(earlier)
            if earlier.status not in UNDER_WAY:
                return earlier
            if time.monotonic() > deadline:
                raise repeats.in_progress(earlier)
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 0.25)
            # The earlier call was sent, so an outage must not be reported as "nothing was sent".
            with suppress(StorageError):
                earlier = await self._key_reads.read(find)
        return None

    async def _decisions_on(self, call: Call) -> tuple[Decision | None, JsonObject | None]:
        """The approver's decision and the settlement, where the call has them."""

        def read(connection: sa.Connection) -> tuple[Decision | None, JsonObject | None]:
            row = find_approval(connection, call.id) if call.was_held else None
            decision = Decision(row["kind"], row["time"], row["note"]) if row else None
            return decision, find_settlement(connection, call.id)

        if call.was_held or call.status is Status.UNKNOWN:
            return await self._database.read(read)
        return None, None

    async def _earlier_output(
        self, call: Call, earlier: Call, request: CallRequest
    ) -> tuple[JsonObject | None, Job[None] | None]:
        """Also returns a job that records its being shown again, if grounding or a verdict depends on that."""

        def read(connection: sa.Connection) -> tuple[JsonObject | None, str | None]:
            run = find_open_run(connection, call, request.run)
            copy = find_copy(connection, earlier.id) or {}
            return copy.get("result"), run.id if run else None

        keys = self._database.keys
        output, run_id = await self._database.read(read)
        in_this_run = replace(earlier, run=run_id)
        seen = await seen_in(output, in_this_run, [request.arguments], self._catalog, keys)
        original = None
        if run_id and not earlier.run:
            masker = Masker(self._catalog.get(earlier.tool), self._config().traces.max_body)
            body = masker.arguments(request.arguments, None)
            body["result"] = await in_thread_if_large(output, partial(masker.result, output))
            original = original_row(keys, in_this_run, masker, body, request.arguments, output)

        def note_shown(connection: sa.Connection) -> None:
            store_seen(connection, seen)
            store_original(connection, original)

        if run_id or seen:
            return output, note_shown
        return output, None


def _settled_output(call: Call, settlement: JsonObject) -> JsonObject:
    if settlement["outcome"] == Status.SUCCEEDED:
        text = f"Call {call.id} to {call.tool} has since been checked, and it took effect."
        return error_result(text) | {"isError": False}
    return error_result(
        f"Failed: call {call.id} has since been checked, and did not take effect. To try again, use a new key."
    )


def _output_not_kept(call: Call) -> JsonObject:
    status = call.status.title() if call.status else ""
    text = f"{status}: call {call.id} was made before. Its result is no longer kept."
    return error_result(text) | {"isError": call.status is not Status.SUCCEEDED}


def _approval_notice(call: Call, decision: Decision) -> JsonObject:
    """The repeat may come hours later, and its result must not pass for that of a new action."""
    note = f" The approver said: {decision.note}" if decision.note else ""
    text = f"{utc_text(decision.time)}, and was sent then. This is what came of it; nothing was sent again.{note}"
    return {"type": "text", "text": approval_notice_start(call.id) + text}
