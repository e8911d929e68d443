"""The call path. Every tool call goes through these steps, whichever endpoint it came from:

1. If its idempotency key is known, replay the earlier call's result.
2. Find the tool, validate the arguments, and undo the policy's renames. At a `per_user` source, find the account.
3. Run the admission checks (`admission/`).
4. For an action, commit the intent in the same transaction as the checks.
5. Send the call to its source, once (`execution.py`).
6. Read the outcome, and confirm it where the policy says how.
7. Sign an action's receipt, store the trace, and only then return (`recording.py`).

An approved call passed steps 1 and 2 when it was held, so it starts again at step 3.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from counterfoil.calls.admission.admission import Admission
from counterfoil.calls.admission.capacity import Capacity
from counterfoil.calls.call import ACCOUNT_STEP, Call, CallRequest, PreparedCall
from counterfoil.calls.execution import Executor
from counterfoil.calls.masking import column_text
from counterfoil.calls.observer import Observer
from counterfoil.calls.recording import Recorder
from counterfoil.calls.repeats import Repeat
from counterfoil.calls.replays import Replays
from counterfoil.calls.result import CallResult, result_of, source_unavailable, storage_unavailable
from counterfoil.calls.store.runs import RunSubjects
from counterfoil.catalog.catalog import Catalog
from counterfoil.catalog.tool import Tool
from counterfoil.config.model import Config
from counterfoil.errors import Refusal, StorageError, suggest
from counterfoil.outcomes.states import Status
from counterfoil.per_user.accounts import Accounts
from counterfoil.sources.base import Account
from counterfoil.sources.sources import Sources
from counterfoil.storage.database import Database
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

log = logging.getLogger(__name__)

MAX_TOOL_NAME = 200


class UnknownTool(Refusal):
    """The tool does not exist, or this client may not see it. The two must look the same."""


class Gateway:
    def __init__(
        self,
        *,
        database: Database,
        catalog: Catalog,
        sources: Sources,
        accounts: Accounts,
        observer: Observer,
        config: Callable[[], Config],
        node_id: str,
        issuer: str,
    ) -> None:
        """`config` returns the current config, which a reload replaces."""
        self._catalog = catalog
        self._sources = sources
        self._observer = observer
        self._config = config
        self._node_id = node_id
        self._run_subjects = RunSubjects(database)
        self._capacity = Capacity(database, config)
        self._admission = Admission(database, catalog)
        self._executor = Executor(database, catalog, sources, accounts, config, make_call=self.call)
        self._recorder = Recorder(database, catalog, config, issuer)
        self._replays = Replays(database, catalog, config)
        self._key_locks: WeakValueDictionary[tuple[str, ...], asyncio.Lock] = WeakValueDictionary()
        self._actions_in_flight: set[asyncio.Task[Any]] = set()
        self.is_draining = False

    async def call(self, request: CallRequest) -> CallResult:
        """Makes a look-up, an action or a read-back. A refusal is a result too; only UnknownTool is raised."""
        return await self._observer.watch(request, self._call_or_refuse)

    async def call_approved(self, prepared: PreparedCall) -> CallResult:
        """Sends a held action. Raises the Refusal of a check that it no longer passes, for the approver to record."""

        async def carry_out(request: CallRequest) -> CallResult:
            return await self._carry_out(replace(prepared, request=request))

        return await self._shielded(self._observer.watch(prepared.request, carry_out))

    async def refuse(self, request: CallRequest, refusal: Refusal, *, is_action: bool) -> CallResult:
        """Traces a call that the chat loop has stopped itself, which may be to a tool of the client's own."""
        call = self._new_call(request)
        tool = self._catalog.get(request.tool)
        if tool:
            call.set_tool(tool)
        call.action = is_action
        return await self._recorder.refuse(call, request, refusal)

    async def drain(self, seconds: float) -> None:
        """Refuses new calls from now on, and waits for the actions in flight."""
        self.is_draining = True
        if self._actions_in_flight:
            await asyncio.wait(self._actions_in_flight, timeout=seconds)

    async def wait_for_source(self, call: Call, tool: Tool) -> None:
        """Raises `source_unavailable` unless the source is up within a few seconds."""
        await self._executor.wait_for_source(call, tool)

    async def find_account(self, call: Call, tool: Tool, person: str | None) -> Account | None:
        """None unless the tool's source is `per_user`. Raises a Refusal."""
        return await self._executor.find_account(call, tool, person)

    async def fetch_preview(self, prepared: PreparedCall) -> JsonObject | None:
        """The record that a held action points at. None if its tool has no `preview`."""
        rule = prepared.tool.policy.preview
        return await self._executor.fetch_preview(prepared, rule) if rule else None

    async def _call_or_refuse(self, request: CallRequest) -> CallResult:
        call = self._new_call(request)
        try:
            if request.run and not request.subject and not request.chat:
                request = await self._with_subject_of_run(request, request.run)
                call.subject = request.subject
            if request.key is None:
                return await self._begin(call, request)
            async with self._key_lock(request, request.key):
                return await self._begin(call, request)
        except StorageError as error:
            log.error("Refused %s: %s", call.tool, error)
            return await self._recorder.refuse(call, request, storage_unavailable())
        except UnknownTool as refusal:
            await self._recorder.refuse(call, request, refusal)
            raise
        except Refusal as refusal:
            return await self._recorder.refuse(call, request, refusal)

    async def _begin(self, call: Call, request: CallRequest) -> CallResult:
        """Steps 1 and 2. Until they are over, a caller can cancel even an action."""
        # 1. This comes before every check, so that no refusal can hide an earlier success.
        if request.key is not None and request.principal.may_use(request.tool):
            tool = self._catalog.get(request.tool)
            if tool:
                call.set_tool(tool)  # For the trace of a key conflict.
            replayed = await self._replays.replay_by_key(call, request)
            if replayed:
                return replayed

        # 2.
        prepared = await self._prepare(call, request)
        if not call.action:
            return await self._carry_out(prepared)
        result = await self._shielded(self._carry_out(prepared))
        if prepared.call.receipt:
            self._replays.note_delivery(prepared.call, request, call.started_at)
        return result

    async def _carry_out(self, prepared: PreparedCall) -> CallResult:
        """Steps 3 to 7, for all four kinds of call."""
        self._capacity.take_slot(prepared)
        try:
            # 3 and 4.
            stop = await self._admission.admit(prepared)
            if stop:
                return await self._answer_stopped(prepared, stop)
            if prepared.call.status is Status.AWAITING_APPROVAL:
                return await self._answer_held(prepared)

            intent = prepared.call.copy()
            trace = None
            try:
                # 5.
                reply = await self._executor.send(prepared)
                # 6.
                ending = await self._executor.conclude(prepared, reply)
                # 7.
                trace = await self._recorder.build_trace(prepared, ending)
                return await self._recorder.store(prepared, trace, intent)
            except BaseException as error:
                if intent.action and isinstance(error, Exception):
                    log.exception("The outcome of call %s could not be recorded.", intent.id)
                    return self._recorder.report_unknown(prepared, intent)
                if not intent.action and trace is None:  # Once it has a trace, that is queued already.
                    self._recorder.store_cancelled(prepared)
                raise
        finally:
            self._capacity.free_slot(prepared)

    async def _shielded(self, work: Coroutine[None, None, CallResult]) -> CallResult:
        """Runs an action in a task of its own, so that a caller who hangs up cancels neither it nor its receipt."""
        task = asyncio.create_task(work)
        self._actions_in_flight.add(task)
        task.add_done_callback(self._actions_in_flight.discard)
        return await asyncio.shield(task)

    def _new_call(self, request: CallRequest) -> Call:
        started_at = clock.now()
        return Call(
            id=clock.new_id("call", started_at),
            node=self._node_id,
            client=request.principal.client,
            subject=request.subject,
            tool=column_text(request.tool[:MAX_TOOL_NAME]),
            started_at=started_at,
            parent=request.parent.call.id if request.parent else None,
        )

    async def _with_subject_of_run(self, request: CallRequest, run_id: str) -> CallRequest:
        """A call that names only a run takes the run's subject, or two users' calls could look identical."""
        client = request.principal.client
        subject = await self._run_subjects.get(client, run_id)
        caller = request.caller and replace(request.caller, party=(client, subject))
        return replace(request, subject=subject, caller=caller)

    def _key_lock(self, request: CallRequest, key: str) -> asyncio.Lock:
        """Copies of one keyed call wait for each other, so that none is refused for a limit that the first used up."""
        identity = (request.principal.client, request.subject, key, request.tool, request.arguments_sha256)
        return self._key_locks.setdefault(identity, asyncio.Lock())

    async def _prepare(self, call: Call, request: CallRequest) -> PreparedCall:
        if not self._catalog.get(request.tool):
            await self._sources.wait_briefly_for_tools()  # Its source may still be starting.
        tool = self._find_tool(call, request)
        await self._executor.wait_for_source(call, tool)
        # A chat turn or an action that is under way may still make its look-ups.
        may_finish = not call.action and (request.chat or request.parent)
        if self.is_draining and not may_finish:
            raise source_unavailable(call, "the gateway is shutting down")

        account = await self._executor.find_account(call, tool, request.person)
        if account:
            call.add_step(ACCOUNT_STEP, person=account.person)

        if self._catalog.get(request.tool) is not tool:  # A source that has just come up may have changed it.
            tool = self._find_tool(call, request)
        arguments = tool.to_source(request.arguments)
        masker = request.new_masker(tool, self._config().traces.max_body)
        body = masker.arguments(request.arguments, arguments)
        return PreparedCall(call.copy(), request, tool, arguments, masker, body, account)

    def _find_tool(self, call: Call, request: CallRequest) -> Tool:
        """Raises a Refusal unless the tool can be called now, by this caller."""
        tool = self._catalog.get(request.tool)
        principal = request.principal
        if request.parent and (not tool or tool.policy.require_receipt):
            raise Refusal("definition_changed", f"{call.tool} is not a look-up that the gateway serves.")
        if not tool or not principal.may_use(tool.name):
            usable = [each.name for each in self._catalog.all() if each.policy.enabled and principal.may_use(each.name)]
            raise UnknownTool("unknown_tool", f"Unknown tool: {call.tool}.{suggest(call.tool, usable)}")
        call.set_tool(tool)
        tool.check_callable()
        return tool

    async def _answer_stopped(self, prepared: PreparedCall, stop: Refusal | Repeat) -> CallResult:
        """Answers a call that a check has stopped: with an earlier call's result if there is one, else a refusal."""
        call = prepared.call
        request = prepared.request
        if isinstance(stop, Refusal):
            refusal = stop
        elif stop.refusal:
            refusal = stop.refusal
        else:
            return await self._replays.replay(call, stop.earlier, request)
        if request.approval:
            raise refusal

        # A copy of this call on another node may have taken the key since step 1.
        if call.action and request.key is not None:
            replayed = await self._replays.replay_by_key(call, request)
            if replayed:
                return replayed
        refused = await self._recorder.refuse(call, request, refusal)
        if isinstance(stop, Repeat) and stop.is_duplicate:
            return await self._replays.add_earlier_result(refused, call, stop.earlier, request)
        return refused

    async def _answer_held(self, prepared: PreparedCall) -> CallResult:
        """Answers an action that waits for approval, after fetching the record that its approver will be shown."""
        preview = await self.fetch_preview(prepared)
        if preview:
            await self._recorder.store_preview(prepared, preview)
        return result_of(prepared.call)
