"""Steps 5 to 7 for an action whose intent is stored: dispatch, confirm, sign, store."""

import asyncio
import logging
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa

from counterfoil.calls import answers, confirmation, dispatch, rates, repeats, settlements, twins
from counterfoil.calls.call import Call, Passage
from counterfoil.calls.copies import copy_row, store_copy
from counterfoil.calls.parts import Parts
from counterfoil.calls.receipts import add_salt, salt_of, sign_receipt
from counterfoil.calls.store import calls as store
from counterfoil.calls.store.originals import store_original
from counterfoil.calls.store.seen_values import store_sightings
from counterfoil.outcomes.reader import read_outcome
from counterfoil.outcomes.states import OUTCOMES, Event, Status
from counterfoil.storage.engine import keys_of
from counterfoil.storage.tables import calls
from counterfoil.util.jsontext import JsonObject

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_STORE_WAIT_SECONDS = 20


@dataclass(frozen=True)
class _Ending:
    shown: JsonObject | None = None
    """The result for the caller. None where the gateway's own error takes its place."""
    may_have_acted: bool = False
    """It succeeded, or only its body says that it failed."""


class Actions:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._tasks: set[asyncio.Task[Any]] = set()
        self.draining = False

    async def detached(self, work: Coroutine[None, None, _T]) -> _T:
        """Runs in its own task, so that a caller who hangs up cancels neither an action nor its receipt."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(task)

    async def drain(self, seconds: float) -> None:
        """Has new calls refused, and waits for the actions in flight."""
        self.draining = True
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)

    async def carry_out(self, passage: Passage, *, grounds: bool = True) -> JsonObject:
        """Returns the answer for the caller. `passage.call` is left as the caller is to know it."""
        parts, call, intent = self._parts, passage.call, passage.call.copy()
        try:
            result = await dispatch.send_passage(parts, passage)
            ending = await self._conclude(passage, result) if result else _Ending()
            stored = await dispatch.stored_result(passage.masker, result)
            if passage.masker.has_masked and not call.salted:
                add_salt(parts.keys, call, passage.request.arguments)
            if call.status in OUTCOMES:
                call.receipt = sign_receipt(parts.keys, parts.issuer, call, result)
            if await self._store(passage, ending, stored, grounds):
                salt, show_receipt = salt_of(parts.keys, call), passage.tool.policy.show_receipt
                return answers.answer(call, ending.shown, salt, show_receipt=show_receipt)
        except Exception:
            log.exception("The outcome of call %s could not be recorded.", call.id)
        # A receipt that is not on disk could be lost, so it is not handed out. The write goes on being tried.
        intent.advance(Event.LOSE, answers.unknown(call, "the gateway could not record the source's answer yet"))
        parts.database.write_behind(partial(_note_told_unknown, issuer=parts.issuer, lost=intent.copy()), passage.locks)
        passage.call = intent
        return answers.answer(intent, None)

    async def _conclude(self, passage: Passage, result: JsonObject) -> _Ending:
        """Ends the call by its result and its confirmation."""
        call, confirm = passage.call, passage.tool.policy.confirm
        was_error = result["isError"]
        said = await self._read(passage, result)
        result["isError"] = said is not Status.SUCCEEDED
        if said is Status.UNKNOWN:
            call.advance(Event.LOSE, answers.unknown(call, "its source's error may have come after the effect"))
            return _Ending(shown=result)
        if confirm is None:
            dispatch.take_its_word(call, result)
            return _Ending(shown=result, may_have_acted=not was_error)
        check = None
        if confirm.tool and confirmation.needs_read_back(confirm, result):
            call.note("read_back")
            arguments = confirmation.helper_arguments(confirm, passage.arguments, result)
            check = await dispatch.fetch(self._parts, passage, confirm.tool, arguments)
        call.advance(*confirmation.conclude(call, confirm, passage.arguments, result, check))
        call.confirmed = call.status is Status.SUCCEEDED
        return _Ending() if call.code else _Ending(shown=result, may_have_acted=not was_error)

    async def _read(self, passage: Passage, result: JsonObject) -> Status:
        if not passage.call.has_effect or answers.is_unanswered(passage.call, result):  # those are our own words
            return Status.FAILED if result["isError"] else Status.SUCCEEDED
        tool, patterns = passage.tool, self._parts.loaded.config.guard.error_patterns
        read = partial(read_outcome, result, tool.name, passage.arguments, tool.policy.failed_if, patterns)
        return await dispatch.work_on(result, read)

    async def _store(self, passage: Passage, ending: _Ending, stored: str | None, grounds: bool) -> bool:
        parts, masker, request, shown = self._parts, passage.masker, passage.request, ending.shown
        call = passage.call.copy()
        call.message = masker.text(call.message)
        seen = []
        if grounds and not request.has_gone():
            seen = await dispatch.sightings_in(parts, call, shown, [request.arguments, passage.arguments])
        original = await dispatch.original_of(parts, passage, stored, shown)
        may_have_key = call.idempotency_key or call.was_held  # a repeat may have bound one while it waited
        lifetime = repeats.KEY_RESULT_KEPT_FOR if may_have_key else repeats.UNDELIVERED_KEPT_FOR
        copy = copy_row(parts.keys, call.id, {"result": shown}, lifetime) if shown else None
        body = None if call.was_held else passage.body

        def move(connection: sa.Connection) -> bool:
            if not store.move_call(connection, call, Status.RUNNING, stored, body):
                return settlements.keep_late_outcome(connection, parts.issuer, call)
            store_sightings(connection, seen)
            store_original(connection, original)
            if ending.may_have_acted and call.has_effect and passage.tool.guards_repeats:
                twins.note_done(connection, call, request.turn)
            if copy:
                store_copy(connection, copy)
            if passage.rate and call.status is Status.REFUSED:
                rates.refund(connection, call)
            return True

        encrypted = [row["content"] for row in (copy, original) if row]
        size = store.size_of(stored, *encrypted, *passage.body.values())
        return bool(await parts.database.write_insisting(move, _STORE_WAIT_SECONDS, passage.locks, size=size))


def _note_told_unknown(connection: sa.Connection, issuer: str, lost: Call) -> None:
    """This is queued after the outcome. If the call is still running, that could not be stored at all."""
    lost.receipt = sign_receipt(keys_of(connection), issuer, lost, None)
    store.move_call(connection, lost, Status.RUNNING)
    connection.execute(calls.update().where(calls.c.id == lost.id), {"told_unknown": True})
