"""Answers a repeat with what came of the earlier call."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import partial

import sqlalchemy as sa

from counterfoil.calls import answers, cancels, dispatch, repeats, twins
from counterfoil.calls.call import Call, CallRequest, locks_for
from counterfoil.calls.copies import find_copy
from counterfoil.calls.idempotency import find_by_key
from counterfoil.calls.parts import Parts
from counterfoil.calls.receipts import had_arguments, salt_of
from counterfoil.calls.store import calls as store
from counterfoil.calls.store import runs as runs
from counterfoil.calls.store.originals import original_row, store_original
from counterfoil.calls.store.seen_values import store_sightings
from counterfoil.errors import StorageError
from counterfoil.ledger.entries import has_expired
from counterfoil.outcomes.states import UNDER_WAY, Status
from counterfoil.storage.tables import calls
from counterfoil.storage.writer import Job
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

_PATIENCE_SECONDS = 30  # beyond the tool's own timeout


async def call_with_key(parts: Parts, request: CallRequest) -> Call | None:
    """The earlier call that has this one's key, once it has stopped running. Raises `idempotency_conflict`."""
    tool = parts.catalog.get(request.tool)
    deadline = time.monotonic() + (tool.policy.timeout_seconds if tool else 0) + _PATIENCE_SECONDS
    earlier: Call | None = None
    pause = 0.02

    async def look() -> Call | None:
        try:
            return await parts.key_reads.read(partial(find_by_key, request=request))
        except StorageError:
            if not earlier:
                raise
            return earlier  # it was sent, so the caller must not hear that nothing was

    # It may be running on another node, so the database is the only place to wait on.
    while earlier := await look():
        if earlier.tool != request.tool and tool and not tool.policy.require_receipt:
            return None  # a look-up that merely shares a fixed header with an action
        if not request.own_key:
            is_same = earlier.tool == request.tool and had_arguments(parts.keys, earlier, request.arguments)
            if not is_same:
                raise repeats.key_conflict(earlier)
        if earlier.status not in UNDER_WAY:
            return earlier
        if time.monotonic() > deadline:
            raise repeats.in_progress(earlier)
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return None


def note_delivery(parts: Parts, call: Call, request: CallRequest, asked_at: datetime) -> None:
    if not call.delivered:
        _once_delivered(parts, call, request, asked_at, lambda connection, _: store.mark_delivered(connection, call.id))


def _once_delivered(
    parts: Parts, call: Call, request: CallRequest, asked_at: datetime, note: Callable[[sa.Connection, datetime], None]
) -> None:
    """Only once the answer has left. Any sooner, and after a crash a retry with no key would pass for a new call."""
    name = request.name

    def note_unless_cancelled(connection: sa.Connection, left_at: datetime) -> None:
        if not (name and cancels.has_come(connection, name, asked_at)):
            note(connection, left_at)

    def queue() -> None:
        job = partial(note_unless_cancelled, left_at=clock.now())
        parts.database.write_behind(job, locks_for(call), lingers=True)

    if not request.has_gone():
        request.once_answered(queue)


async def replay(parts: Parts, new: Call, earlier: Call, request: CallRequest) -> JsonObject:
    def read(connection: sa.Connection) -> tuple[JsonObject | None, JsonObject | None]:
        approval = store.find_approval(connection, earlier.id) if earlier.was_held else None
        return approval, store.find_settlement(connection, earlier.id)

    waiting = earlier.status is Status.AWAITING_APPROVAL
    result, note_shown = await _earlier_result(parts, new, earlier, request)
    approval, settlement = (None, None)
    if earlier.was_held or earlier.status is Status.UNKNOWN:
        approval, settlement = await parts.database.read(read)

    def record(connection: sa.Connection) -> None:
        if request.key is not None and not request.own_key:  # otherwise admission has seen to this
            runs.join(connection, runs.run_if_open(connection, new, request.run, lock=True), earlier, request.arguments)
        if note_shown:
            note_shown(connection)
        if not waiting:
            told = calls.update().where(calls.c.id == earlier.id)
            connection.execute(told.values(replays=calls.c.replays + 1))

    # Trouble here must not hide an earlier success.
    if note_shown or not parts.is_backed_up:  # a mere count does not join a queue that is full
        await parts.database.write_insisting(record, store.RECORD_WAIT_SECONDS, locks_for(new, request.run))
    if waiting:
        return answers.answer(earlier, None)
    note_delivery(parts, earlier, request, new.started_at)
    if settlement:
        earlier, result = answers.settled(earlier, settlement)
    elif result:
        result = answers.as_delivered(result, request.objects_only)
    elif not earlier.code:
        result = answers.result_not_kept(earlier)
    elif earlier.status is Status.UNKNOWN and has_expired(earlier.message):
        earlier = replace(earlier, message=answers.unknown(earlier, "the details are no longer kept").message)

    is_keyless = request.key is None or request.own_key  # a key's replay is the very same result
    if result and approval and is_keyless:
        result = result | {"content": [*result["content"], answers.approval_notice(earlier, approval)]}
    tool = parts.catalog.get(earlier.tool)
    show_receipt = bool(tool and tool.policy.show_receipt)
    answer = answers.answer(earlier, result, salt_of(parts.keys, earlier), show_receipt=show_receipt)
    answer["_meta"]["counterfoil/replayed"] = True
    if approval:
        decided = {"kind": approval["kind"], "time": approval["time"].isoformat(), "note": approval["note"]}
        answer["_meta"]["counterfoil/decision"] = decided
    return answer


async def warn_of_duplicate(
    parts: Parts, new: Call, earlier: Call, request: CallRequest, refused: JsonObject
) -> JsonObject:
    """Adds the earlier result to a duplicate's refusal, since the caller may never have got it."""
    result, note_shown = await _earlier_result(parts, new, earlier, request)
    if note_shown:
        await parts.database.write_insisting(note_shown, store.RECORD_WAIT_SECONDS, locks_for(new, request.run))
    if request.turn is None:
        _once_delivered(parts, new, request, new.started_at, lambda c, left_at: twins.note_warning(c, earlier, left_at))
    about = {"call": earlier.id, "receipt": earlier.receipt, "salt": salt_of(parts.keys, earlier)}
    refused["_meta"]["counterfoil/earlier"] = {name: value for name, value in about.items() if value}
    return answers.with_earlier_result(refused, result or answers.result_not_kept(earlier))


async def _earlier_result(
    parts: Parts, new: Call, earlier: Call, request: CallRequest
) -> tuple[JsonObject | None, Job[None] | None]:
    """With the job that records its being shown again, where grounding or a verdict depends on that."""

    def read(connection: sa.Connection) -> tuple[JsonObject | None, str | None]:
        run = runs.run_if_open(connection, new, request.run)
        copy = find_copy(connection, earlier.id) or {}
        return copy.get("result"), run.id if run else None

    result, run_id = await parts.database.read(read)
    in_this_run = replace(earlier, run=run_id)
    seen = await dispatch.sightings_in(parts, in_this_run, result, [request.arguments])
    original = None
    if run_id and not earlier.run:
        masker = parts.masker(parts.catalog.get(earlier.tool))
        body = masker.arguments(request.arguments, None) | {"result": await dispatch.stored_result(masker, result)}
        original = original_row(parts.keys, in_this_run, masker, body, request.arguments, result)

    def note_shown(connection: sa.Connection) -> None:
        store_sightings(connection, seen)
        store_original(connection, original)

    return result, note_shown if run_id or seen else None
