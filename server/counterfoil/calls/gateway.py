"""The one path. Every tool call goes through `Gateway.call`, whichever door it came in by."""

import asyncio
import logging
import time
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

import sqlalchemy as sa

from counterfoil.calls import answers, dispatch, previews, replays
from counterfoil.calls.actions import Actions
from counterfoil.calls.admission import admit
from counterfoil.calls.call import Call, CallRequest, Passage, locks_for
from counterfoil.calls.capacity import Capacity
from counterfoil.calls.hindsight import Hindsight
from counterfoil.calls.lookups import LookUps
from counterfoil.calls.masking import column_text
from counterfoil.calls.observer import Observer
from counterfoil.calls.parts import Parts
from counterfoil.calls.receipts import add_salt
from counterfoil.calls.repeats import Repeat
from counterfoil.calls.store import calls as store
from counterfoil.calls.store import runs as runs
from counterfoil.calls.store.originals import original_row, store_original
from counterfoil.catalog.tool import Tool
from counterfoil.errors import CommitInDoubt, Refusal, StorageError, suggest
from counterfoil.grounding import targets
from counterfoil.outcomes.states import Event, Status
from counterfoil.storage.tables import bodies, calls
from counterfoil.util import clock
from counterfoil.util.cache import Recent
from counterfoil.util.jsontext import JsonObject

log = logging.getLogger(__name__)

_ADMISSION_TRIES = 5
_OTHER_NODE_SECONDS = 1
_SUBJECT_SECONDS = 10  # a run's never changes, so this only bounds the memory


class UnknownTool(Refusal):
    """The tool does not exist, or this client may not see it. The two must look the same."""


class Gateway:
    def __init__(self, parts: Parts, actions: Actions, observer: Observer) -> None:
        self._parts = parts
        self._observer = observer
        self._actions = actions
        self._capacity = Capacity(parts)
        self._lookups = LookUps(parts)
        self._hindsight = Hindsight(parts)
        self._run_subjects = Recent(_SUBJECT_SECONDS, self._subject_of)
        self._turns: WeakValueDictionary[tuple[str, ...], asyncio.Lock] = WeakValueDictionary()

    async def call(self, request: CallRequest) -> JsonObject:
        """Returns an MCP tool result in its wire form, or raises UnknownTool."""
        return await self._observer.watch(request, self._answer)

    async def _answer(self, request: CallRequest) -> JsonObject:
        call = self._new_call(request)
        try:
            if request.run and not (request.subject or request.own_key):
                call.subject = await self._run_subjects.get((call.client, request.run)) or ""
                caller = request.caller and replace(request.caller, party=(call.client, call.subject))
                request = replace(request, subject=call.subject, caller=caller)
            async with self._turn(request):
                return await self._call(call, request)
        except StorageError as error:
            log.error("Refused %s: %s", call.tool, error)
            if isinstance(error, CommitInDoubt) and isinstance(intent := error.value, Call):
                withdraw = partial(store.withdraw, call=intent, refusal=answers.cannot_record())
                self._parts.database.write_behind(withdraw, locks_for(intent))
            return await self._refuse(call, request, answers.cannot_record())
        except Refusal as refusal:
            answer = await self._refuse(call, request, refusal)
            if isinstance(refusal, UnknownTool):
                raise
            return answer

    async def refuse(self, request: CallRequest, refusal: Refusal, action: bool) -> JsonObject:
        """Traces a call that the chat loop has stopped before it got here, or one to a client's own tool."""
        call = self._new_call(request)
        self._describe(call, self._parts.catalog.get(request.tool))
        return await self._refuse(replace(call, action=action), request, refusal)

    async def _subject_of(self, run: tuple[str, str]) -> str | None:
        """A call that names a run and no subject is made for the run's, or two users' calls could pass for repeats."""
        return await self._parts.database.read(lambda connection: runs.subject_of(connection, *run))

    def _new_call(self, request: CallRequest) -> Call:
        started, name = clock.now(), column_text(request.tool[:200])
        return Call(
            clock.new_id("call", started), self._parts.node, request.principal.client, request.subject, name, started
        )

    def _turn(self, request: CallRequest) -> AbstractAsyncContextManager[object]:
        """Copies of one keyed call queue up here, so that none is refused for what the first has used up."""
        if request.key is None:
            return nullcontext()
        same = (request.principal.client, request.subject, request.key, request.tool, request.arguments_sha256)
        return self._turns.setdefault(same, asyncio.Lock())

    async def _call(self, call: Call, request: CallRequest) -> JsonObject:
        for _ in range(_ADMISSION_TRIES):
            # Before policy, rate limit and contract, so that no later refusal can hide an earlier success.
            if request.key is not None and request.principal.may_use(request.tool):
                self._describe(call, self._parts.catalog.get(request.tool))
                if earlier := await replays.call_with_key(self._parts, request):
                    return await replays.replay(self._parts, call, earlier, request)
            passage = await self._prepare(call, request)
            if not call.action:
                with self._capacity.taken(call.client, passage.tool.source):
                    return await self._lookups.answer(passage)
            try:
                answer = await self._actions.detached(self._act(passage))
            except sa.exc.IntegrityError:
                continue  # another call took the key first; the next round finds it
            if passage.call.receipt:
                replays.note_delivery(self._parts, passage.call, request, call.started_at)
            return answer
        raise answers.cannot_record()

    async def _prepare(self, call: Call, request: CallRequest) -> Passage:
        """Steps 1 and 2, against the tool as it stands once its source is there to take the call."""
        parts = self._parts
        if not parts.catalog.get(request.tool):
            await parts.sources.settle_briefly()
        await dispatch.await_source(parts, call, self._callable(call, request))
        if self._actions.draining and (call.action or not request.own_key):  # a chat turn may finish its look-ups
            raise answers.unavailable(call, "the gateway is shutting down")
        tool = self._callable(call, request)  # a source that has just come up may have changed it
        arguments, masker = tool.to_source(request.arguments), parts.masker(tool)
        # An approver must see all of the arguments.
        body = masker.arguments(request.arguments, arguments, capped=not tool.policy.require_approval)
        return Passage(call.copy(), request, tool, arguments, masker, body)

    def _callable(self, call: Call, request: CallRequest) -> Tool:
        catalog, principal = self._parts.catalog, request.principal
        if not (tool := catalog.get(request.tool)) or not principal.may_use(tool.name):
            known = [other.name for other in catalog.all() if other.policy.enabled and principal.may_use(other.name)]
            raise UnknownTool("unknown_tool", f"Unknown tool: {call.tool}.{suggest(call.tool, known)}")
        self._describe(call, tool)
        tool.check_callable()
        return tool

    @staticmethod
    def _describe(call: Call, tool: Tool | None) -> None:
        if tool:
            call.source, call.policy = tool.source, tool.record.revision
            call.action, call.effect = tool.policy.require_receipt, tool.effect

    async def _act(self, passage: Passage) -> JsonObject:
        # Room is taken in here, since an action outlasts a caller who hangs up.
        with self._capacity.taken(passage.call.client, passage.tool.source):
            return await self._admit_and_send(passage)

    async def _admit_and_send(self, passage: Passage) -> JsonObject:
        parts, call, request, tool = self._parts, passage.call, passage.request, passage.tool
        call.idempotency_key, call.arguments_sha256 = request.key, request.arguments_sha256
        call.fingerprint = parts.keys.fingerprint([call.client, call.subject, tool.name, passage.arguments])
        record = targets.record_named(tool.name, call.effect, tool.record.definition["inputSchema"], passage.arguments)
        call.record = parts.keys.fingerprint(["record", record])[:32]
        if passage.masker.has_masked:
            add_salt(parts.keys, call, request.arguments)
        if preview := tool.policy.preview if tool.policy.require_approval else None:
            passage.body["preview"] = previews.not_fetched(preview)
        if tool.policy.grounded and request.vouched is None:
            await self._hindsight.recover(call.client, call.subject)
        admitted = await self._admit(passage)
        if isinstance(admitted, Repeat) and not admitted.refusal:
            return await replays.replay(parts, call, admitted.earlier, request)
        if isinstance(admitted, Repeat | Refusal):
            refusal = admitted.refusal if isinstance(admitted, Repeat) else admitted
            assert refusal
            # On another node, the call that this one repeats may have taken the key a moment ago.
            if request.key is not None and (earlier := await replays.call_with_key(parts, request)):
                return await replays.replay(parts, call, earlier, request)
            refused = await self._refuse(call, request, refusal)
            if isinstance(admitted, Repeat) and admitted.is_duplicate:
                return await replays.warn_of_duplicate(parts, call, admitted.earlier, request, refused)
            return refused

        passage.call = admitted
        if admitted.status is Status.RUNNING:
            return await self._actions.carry_out(passage)
        if preview:
            shown = {"preview": await previews.fetch_preview(parts, passage, preview)}
            waiting = sa.exists().where(calls.c.id == call.id, calls.c.status == Status.AWAITING_APPROVAL)
            update = bodies.update().where(bodies.c.call == call.id, waiting)
            await parts.database.write_insisting(
                lambda c: c.execute(update, shown), store.RECORD_WAIT_SECONDS, passage.locks
            )
        return answers.answer(admitted, None)

    async def _admit(self, passage: Passage) -> Call | Repeat | Refusal:
        deadline = time.monotonic() + _OTHER_NODE_SECONDS
        while True:
            job = partial(admit, passage=passage, patient=time.monotonic() < deadline)
            if admitted := await self._parts.database.write(job, passage.locks):
                return admitted
            await asyncio.sleep(0.02)

    async def _refuse(self, call: Call, request: CallRequest, refusal: Refusal) -> JsonObject:
        call = call.copy()
        call.advance(Event.REFUSE, refusal)
        masker = self._parts.masker(self._parts.catalog.get(request.tool))
        body, is_outage = masker.arguments(request.arguments, None), refusal.code == "storage_unavailable"

        def record(connection: sa.Connection) -> None:
            if is_outage and store.find_calls(connection, calls.c.id == call.id):
                return  # its intent was stored after all, and has been withdrawn
            run = runs.run_if_open(connection, call, request.run, lock=True)
            traced = replace(call, message=masker.text(call.message), run=run.id if run else None)
            store.insert_call(connection, traced, body)
            store_original(connection, original_row(self._parts.keys, traced, masker, body, request.arguments))
            runs.join(connection, run, traced, request.arguments)

        database, locks, size = self._parts.database, locks_for(call, request.run), store.size_of(*body.values())
        if self._parts.is_backed_up:
            log.error("The refusal of %s (%s) is not traced: the write queue is full.", call.tool, refusal.code)
        elif (call.action or request.run) and not is_outage:  # a verdict may depend on it
            await database.write_insisting(record, store.RECORD_WAIT_SECONDS, locks, size=size)
        else:
            database.write_behind(record, locks, size=size)
        return answers.answer(call, None)
