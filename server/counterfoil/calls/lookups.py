"""Steps 3 to 7 for a call that needs no receipt. Its trace follows its answer, unless something rests on it."""

from dataclasses import replace
from functools import partial

import sqlalchemy as sa

from counterfoil.calls import answers, dispatch, rates
from counterfoil.calls.call import Passage
from counterfoil.calls.parts import Parts
from counterfoil.calls.store import calls
from counterfoil.calls.store import runs as runs
from counterfoil.calls.store.originals import store_original
from counterfoil.calls.store.runs import Captures
from counterfoil.calls.store.seen_values import store_sightings
from counterfoil.errors import Refusal
from counterfoil.outcomes.states import Event, Status
from counterfoil.storage.writer import Job
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject


class LookUps:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._captures = Captures(parts.database)

    async def answer(self, passage: Passage) -> JsonObject:
        parts, call, request = self._parts, passage.call, passage.request
        run = None
        if request.run or await self._captures.has_any(call.client):
            run = await parts.database.read(lambda connection: runs.find_run(connection, call, request.run))
        if passage.rate and (refusal := await parts.database.write(partial(_count, passage=passage), passage.locks)):
            raise refusal
        call.run = run.id if run else None
        call.advance(Event.DISPATCH)
        try:
            result = await dispatch.send_passage(parts, passage)
            dispatch.take_its_word(call, result)
            stored = await dispatch.stored_result(passage.masker, result)
            shown = None if request.has_gone() else result
            seen = await dispatch.sightings_in(parts, call, shown, [request.arguments, passage.arguments])
            original = await dispatch.original_of(parts, passage, stored, result)
        except BaseException:
            if call.status is Status.RUNNING:
                call.advance(Event.LOSE, answers.unknown(call, "the caller cancelled it"))
            parts.database.write_behind(_record(passage, None, [], None), passage.locks)
            raise
        record = _record(passage, stored, seen, original)
        size = calls.size_of(stored, original["content"] if original else None, *passage.body.values())
        if run or seen:  # the next call may depend on it
            await parts.database.write_insisting(record, calls.RECORD_WAIT_SECONDS, passage.locks, size=size)
        else:
            parts.database.write_behind(record, (), size=size, lingers=True)
        return answers.answer(call, result)


def _count(connection: sa.Connection, passage: Passage) -> Refusal | None:
    assert passage.rate
    if not (refusal := rates.why_too_soon(connection, passage.call, passage.rate, now := clock.now())):
        rates.count(connection, passage.call, passage.rate, now)
    return refusal


def _record(
    passage: Passage, result: str | None, seen: list[dict[str, object]], original: JsonObject | None
) -> Job[None]:
    """The job may wait long, so it holds on to no more than it needs."""
    call, body = passage.call, passage.body | {"result": result}
    if call.message:
        call = replace(call, message=passage.masker.text(call.message))
    sent, is_refunded = passage.request.arguments if call.run else {}, passage.rate and call.status is Status.REFUSED

    def record(connection: sa.Connection) -> None:
        calls.insert_call(connection, call, body)
        store_sightings(connection, seen)
        store_original(connection, original)
        if is_refunded:
            rates.refund(connection, call)
        if call.run:
            runs.join(connection, runs.run_if_open(connection, call, call.run, lock=True), call, sent)

    return record
