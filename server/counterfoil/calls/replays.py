"""Answers a repeat with what came of the earlier call."""

import asyncio
import time
from dataclasses import replace
from datetime import datetime
from functools import partial

import sqlalchemy as sa

from counterfoil.calls import answers, cancels, dispatch, repeats, store
from counterfoil.calls.call import Call, CallRequest, locks_for
from counterfoil.calls.copies import find_copy
from counterfoil.calls.idempotency import find_by_key
from counterfoil.calls.parts import Parts
from counterfoil.calls.sightings import store_sightings
from counterfoil.calls.states import UNDER_WAY, Status
from counterfoil.errors import StorageError
from counterfoil.jsontext import JsonObject
from counterfoil.runs import store as runs
from counterfoil.storage.tables import calls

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
            repeats.check_key(earlier, request.tool, request.arguments_sha256)
        if earlier.status not in UNDER_WAY:
            return earlier
        if time.monotonic() > deadline:
            raise repeats.in_progress(earlier)
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return None


def note_delivery(parts: Parts, call: Call, request: CallRequest, asked_at: datetime) -> None:
    """Only once the answer has left. Any sooner, and after a crash a retry with no key would pass for a new call."""
    call_id, name = call.id, request.name

    def mark(connection: sa.Connection) -> None:
        if not (name and cancels.has_come(connection, name, asked_at)):
            store.mark_delivered(connection, call_id)

    if not call.delivered and not request.has_gone():
        request.once_answered(partial(parts.database.write_behind, mark, locks_for(call), lingers=True))


async def replay(parts: Parts, new: Call, earlier: Call, request: CallRequest) -> JsonObject:
    def read(connection: sa.Connection) -> tuple[JsonObject | None, JsonObject | None, str | None]:
        run = runs.run_if_open(connection, new, request.run)
        return find_copy(connection, earlier.id), store.find_settlement(connection, earlier.id), run.id if run else None

    copy, settlement, run_id = await parts.database.read(read)
    waiting = earlier.status is Status.AWAITING_APPROVAL
    result = copy.get("result") if copy and not waiting else None
    seen = await dispatch.sightings_in(parts, replace(earlier, run=run_id), result, [request.arguments])

    def record(connection: sa.Connection) -> None:
        if request.key is not None and not request.own_key:  # otherwise admission has seen to this
            runs.join(connection, runs.run_if_open(connection, new, request.run, lock=True), earlier, request.arguments)
        store_sightings(connection, seen)
        if not waiting:
            told = calls.update().where(calls.c.id == earlier.id)
            connection.execute(told.values(replays=calls.c.replays + 1))

    # Trouble here must not hide an earlier success.
    if run_id or seen or not parts.is_backed_up:  # a mere count does not join a queue that is full
        await parts.database.write_insisting(record, store.RECORD_WAIT_SECONDS, locks_for(new, request.run))
    if waiting:
        return answers.answer(earlier, None)
    note_delivery(parts, earlier, request, new.started_at)
    tool = parts.catalog.get(earlier.tool)
    if settlement:
        earlier, result = answers.settled(earlier, settlement)
    elif result:
        result = answers.as_delivered(result, request.objects_only)
    elif not earlier.code:
        result = answers.result_not_kept(earlier)
    answer = answers.answer(earlier, result, show_receipt=bool(tool and tool.policy.show_receipt))
    answer["_meta"]["counterfoil/replayed"] = True
    return answer
