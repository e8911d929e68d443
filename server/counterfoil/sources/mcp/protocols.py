"""Chooses the protocol version over which a call reaches an MCP server that speaks both.

A tool can ask its caller a question only over the version that it was written for. So a source may get a second,
legacy connection, which is opened when it is first needed.
"""

from contextlib import suppress

from counterfoil.config.model import SourceConfig
from counterfoil.sources.base import Caller, Dispatch, NoAnswer, NotSent, Request
from counterfoil.sources.mcp.connection import McpConnection
from counterfoil.sources.mcp.errors import WrongProtocol
from counterfoil.sources.supervisor import SLOW_START_SECONDS, Connect, OnEvent, OnTools, Source
from counterfoil.util.jsontext import JsonObject

_OLD = "the old protocol (2025-11-25 and earlier)"
_NEW = "the new protocol (2026-07-28)"


class McpSource(Source):
    def __init__(
        self, name: str, config: SourceConfig, connect: Connect, on_tools: OnTools | None, on_event: OnEvent
    ) -> None:
        super().__init__(name, config, connect, on_tools, on_event)
        self._second: McpSource | None = None
        self._needs_legacy: dict[str, bool] = {}
        """For each tool that has shown which protocol it asks its questions in."""

    async def call(self, dispatch: Dispatch, timeout_seconds: float) -> JsonObject:
        # Only the new protocol has rounds, so a later round stays on this connection.
        source = self if dispatch.round else await self._choose(dispatch.caller, dispatch.name)
        was_legacy = source._is_legacy
        # On stdio the second connection is another process. A tool must not move there by itself, because its
        # read-back follows its caller, and would read the other process's state.
        may_learn = self._may_have_second and self.config.kind == "http"
        try:
            result = await Source.call(source, dispatch, timeout_seconds)
        except WrongProtocol as fault:
            if may_learn:
                self._needs_legacy[dispatch.name] = not was_legacy
            raise NoAnswer(self._explain(fault, was_legacy=was_legacy, has_learnt=may_learn)) from fault
        if may_learn and result.get("resultType") == "input_required":
            self._needs_legacy[dispatch.name] = False
        return result

    async def request(self, request: Request, timeout_seconds: float) -> JsonObject:
        source = await self._choose(request.caller)
        was_legacy = source._is_legacy
        try:
            return await Source.request(source, request, timeout_seconds)
        except WrongProtocol as fault:
            raise NoAnswer(self._explain(fault, was_legacy=was_legacy, has_learnt=False)) from fault

    async def subscribe(self, uri: str, *, is_legacy: bool = False) -> None:
        if is_legacy and self.config.kind == "http":  # A server may send updates only where it was subscribed to.
            await self._legacy_source()
        await super().subscribe(uri)
        if self._second:
            await self._second.subscribe(uri)

    async def stop(self, grace_seconds: float) -> None:
        self._connection = None  # So that no call starts while the second connection is stopping.
        if self._second:
            await self._second.stop(grace_seconds)
        await super().stop(grace_seconds)

    def _unsubscribe(self, uri: str) -> None:
        super()._unsubscribe(uri)
        if self._second:
            self._second._unsubscribe(uri)

    @property
    def _is_legacy(self) -> bool:
        return isinstance(self._connection, McpConnection) and self._connection.is_legacy

    @property
    def _may_have_second(self) -> bool:
        """On stdio that means a second process with a state of its own, so there the config must ask for it."""
        config = self.config
        is_wanted = config.protocol == "both" or (config.protocol == "auto" and config.kind == "http")
        return is_wanted and config.questions and self._connection is not None and not self._is_legacy

    async def _choose(self, caller: Caller | None, tool: str = "") -> "McpSource":
        """Until a tool has shown which protocol it needs, the caller's own is tried."""
        if caller and caller.takes_questions and self._needs_legacy.get(tool, caller.is_legacy):
            return await self._legacy_source()
        return self

    async def _legacy_source(self) -> "McpSource":
        """The second connection, or this one if there can be no other."""
        if not self._may_have_second:
            return self
        if not self._second:
            self._second = McpSource(
                name=f"{self.name} (old protocol)",
                config=self.config.model_copy(update={"protocol": "legacy"}),
                connect=self._connect,
                on_tools=None,
                on_event=lambda _, event: self._on_event(self, event),
            )
            self._second._watched = self._watched
        second = self._second
        with suppress(NotSent):
            await second.wait_until_up(SLOW_START_SECONDS)
            return second
        if not second._has_been_up and self.config.kind == "stdio":
            second._lifetime.cancel()  # Or a program that cannot run twice would be restarted for ever.
        return self

    def _explain(self, fault: WrongProtocol, *, was_legacy: bool, has_learnt: bool) -> str:
        has_no_other = was_legacy and self._is_legacy and self.config.protocol != "legacy"
        if has_no_other:
            return str(fault)
        needed = _NEW if was_legacy else _OLD
        used = _OLD if was_legacy else _NEW
        setting = "single" if was_legacy else "legacy"
        advice = f'The operator can set protocol = "{setting}" on the source {self.name}'
        if not self.config.questions:
            advice += ", and remove questions = false"
        elif has_learnt:
            advice = f"From now on, clients that can be asked reach this tool over the other protocol. {advice}"
        return f"{fault}. It seems to ask its question in the way of {needed}, but was reached over {used}. {advice}"
