"""The one path. Every tool call goes through `Gateway.call`, whichever door it came in by."""

import asyncio
import logging
import time
from dataclasses import dataclass, replace

import sqlalchemy as sa

from counterfoil import clock
from counterfoil.calls import answers, store
from counterfoil.calls.bodies import Masker, column_text
from counterfoil.calls.call import Call, CallRequest
from counterfoil.calls.rates import Rates
from counterfoil.calls.receipts import sign_receipt
from counterfoil.calls.states import OUTCOMES, Event, Status
from counterfoil.catalog.catalog import Catalog
from counterfoil.catalog.tool import Tool
from counterfoil.config.loading import LoadedConfig
from counterfoil.errors import Refusal, StorageError, suggest
from counterfoil.jsontext import JsonObject
from counterfoil.receipts.digest import digest
from counterfoil.receipts.keys import Keys
from counterfoil.sources.connection import Dispatch, NoAnswer, NotSent
from counterfoil.sources.sources import Sources
from counterfoil.storage.database import Database

log = logging.getLogger(__name__)

_SOURCE_WAIT_SECONDS = 5
_STORE_WAIT_SECONDS = 20


class UnknownTool(Refusal):
    """The tool does not exist, or this client may not see it. The two must look the same."""


@dataclass
class Gateway:
    database: Database
    keys: Keys
    catalog: Catalog
    sources: Sources
    loaded: LoadedConfig
    issuer: str
    node: str

    def __post_init__(self) -> None:
        self._rates = Rates()
        self._actions: set[asyncio.Task[JsonObject]] = set()
        self._draining = False

    async def call(self, request: CallRequest) -> JsonObject:
        """Returns an MCP tool result in its wire form, or raises UnknownTool."""
        started = clock.now()
        name = column_text(request.tool[:200])
        call = Call(clock.new_id("call", started), self.node, request.principal.client, request.subject, name, started)
        try:
            tool = await self._find(request, call)
            tool.check_callable()
            arguments = tool.to_source(request.arguments)
            self._rates.admit(call.client, tool.name, tool.policy.rate_limit, time.monotonic())
        except Refusal as refusal:
            call.advance(Event.REFUSE, refusal)
            self._trace(call, request.arguments, self._masker(self.catalog.get(request.tool)))
            if isinstance(refusal, UnknownTool):
                raise
            return answers.answer(call, None)

        dispatch = Dispatch(tool.record.source_name, arguments, request.meta, request.on_progress)
        if not call.action:
            return await self._look_up(call, request, tool, dispatch)
        # Its own task, so that a caller who hangs up cancels neither the action nor its receipt.
        action = asyncio.create_task(self._act(call, request, tool, dispatch))
        self._actions.add(action)
        action.add_done_callback(self._actions.discard)
        return await asyncio.shield(action)

    async def drain(self, seconds: float) -> None:
        """Refuses new calls, and waits for the actions in flight."""
        self._draining = True
        if self._actions:
            await asyncio.wait(self._actions, timeout=seconds)

    async def _find(self, request: CallRequest, call: Call) -> Tool:
        """The tool as it stands once its source is there to take the call."""
        if not self.catalog.get(request.tool):
            await self.sources.settle_briefly()
        tool = self._visible(request, call)
        tool.check_callable()
        try:
            await self.sources.require(tool.source).wait_until_up(_SOURCE_WAIT_SECONDS)
        except NotSent as fault:
            raise answers.unavailable(call, str(fault)) from None
        if self._draining:
            raise answers.unavailable(call, "the gateway is shutting down")
        return self._visible(request, call)  # a source that has just come up may have changed it

    def _visible(self, request: CallRequest, call: Call) -> Tool:
        tool = self.catalog.get(request.tool)
        if not tool or not request.principal.may_use(tool.name):
            known = [t.name for t in self.catalog.all() if t.policy.enabled and request.principal.may_use(t.name)]
            raise UnknownTool("unknown_tool", f"Unknown tool: {call.tool}.{suggest(call.tool, known)}")
        call.source, call.policy, call.action = tool.source, tool.record.revision, tool.policy.require_receipt
        return tool

    async def _look_up(self, call: Call, request: CallRequest, tool: Tool, dispatch: Dispatch) -> JsonObject:
        masker = self._masker(tool)
        body = masker.arguments(request.arguments, dispatch.arguments)
        call.advance(Event.DISPATCH)
        result = None
        try:
            result = await self._send(call, request, tool, dispatch)
            return answers.answer(call, result)
        finally:
            if call.status is Status.RUNNING:
                call.advance(Event.LOSE, answers.unknown(call, "the caller cancelled it"))
            body |= {"result": masker.result(result)}
            self._trace_behind(replace(call, message=masker.text(call.message)), body)

    async def _act(self, call: Call, request: CallRequest, tool: Tool, dispatch: Dispatch) -> JsonObject:
        masker = self._masker(tool)
        body = masker.arguments(request.arguments, dispatch.arguments)
        call.arguments_sha256 = digest(request.arguments)
        call.advance(Event.DISPATCH)
        try:
            await self.database.write(lambda connection: store.insert_call(connection, call, body))
        except StorageError as error:
            log.error("Refused %s: %s", call.tool, error)
            message = "The gateway cannot record calls just now. Nothing was sent. Try again later."
            call.advance(Event.REFUSE, Refusal(error.code, message))
            self._trace_behind(call, body)
            return answers.answer(call, None)

        intent = replace(call)
        result = await self._send(call, request, tool, dispatch)
        if call.status in OUTCOMES:
            call.receipt = sign_receipt(self.keys, self.issuer, call, result)
        if await self._store_outcome(replace(call, message=masker.text(call.message)), masker.result(result)):
            return answers.answer(call, result, show_receipt=tool.policy.show_receipt)
        # A receipt that is not on disk could be lost, so it is not handed out. The write goes on being tried.
        intent.advance(Event.LOSE, answers.unknown(call, "the gateway could not record the source's answer yet"))
        return answers.answer(intent, None)

    async def _send(self, call: Call, request: CallRequest, tool: Tool, dispatch: Dispatch) -> JsonObject | None:
        """Dispatches once, and moves the call to what came of it."""
        try:
            result = await self.sources.require(tool.source).call(dispatch, tool.policy.timeout_seconds)
            result = answers.as_delivered(result, request.objects_only)
        except NotSent as fault:
            call.advance(Event.REFUSE, answers.unavailable(call, str(fault)))
        except NoAnswer as fault:
            call.advance(Event.LOSE, answers.unknown(call, str(fault)))
        except Exception:
            log.exception("Call %s to %s failed unexpectedly.", call.id, call.tool)
            call.advance(Event.LOSE, answers.unknown(call, "the gateway could not read the source's answer"))
        else:
            call.advance(Event.FAIL if result["isError"] else Event.SUCCEED)
            return result
        return None

    async def _store_outcome(self, call: Call, result: str | None) -> bool:
        def move(connection: sa.Connection) -> None:
            if not store.move_call(connection, call, Status.RUNNING, result):
                raise RuntimeError(f"call {call.id} was no longer running")

        write = self.database.write_behind(move, droppable=False)
        assert write
        await asyncio.wait([write], timeout=_STORE_WAIT_SECONDS)
        return write.done() and not write.cancelled() and not write.exception()

    def _masker(self, tool: Tool | None) -> Masker:
        return Masker(tool, self.loaded.config.traces.max_body)

    def _trace(self, call: Call, arguments: JsonObject, masker: Masker) -> None:
        body = masker.arguments(arguments, None)
        self._trace_behind(replace(call, message=masker.text(call.message)), body)

    def _trace_behind(self, call: Call, body: JsonObject) -> None:
        self.database.write_behind(lambda connection: store.insert_call(connection, call, body))
