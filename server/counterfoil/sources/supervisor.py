"""One source and its owner task, which connects, lists, watches and reconnects."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Literal

import anyio
from mcp.shared.subscriptions import PromptsListChanged, ResourcesListChanged, ServerEvent

from counterfoil.catalog.tool import Offer
from counterfoil.config.model import SourceConfig
from counterfoil.errors import Problem
from counterfoil.sources.base import (
    Ask,
    Caller,
    Connection,
    Disconnected,
    Dispatch,
    NoAnswer,
    NotSent,
    PartialListing,
    SourceFault,
    WrongEra,
)
from counterfoil.sources.offers import served_offers
from counterfoil.sources.python import connect_functions
from counterfoil.sources.remote import Remote, connect_remote
from counterfoil.telemetry import logs
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

log = logging.getLogger(__name__)

State = Literal["starting", "up", "down"]
OnTools = Callable[["Source", list[Offer], bool], Awaitable[None]]
"""Takes a source, its tools, and whether those are all of them."""

OnEvent = Callable[["Source", ServerEvent], None]

SLOW_START_SECONDS = 12  # after this it counts as down, though we go on waiting
_START_SECONDS = 180  # npx and uvx may have to download it
_LIST_SECONDS = 30
_CHECK_SECONDS = 30
_SUBSCRIBE_SECONDS = 5
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 15


class Source:
    def __init__(self, name: str, config: SourceConfig, on_tools: OnTools, on_event: OnEvent) -> None:
        self.name = name
        self.config = config
        self.state: State = "starting"
        self.since = clock.now()
        self.last_error: str | None = None
        self.restarts = 0
        self.settled = asyncio.Event()
        """Set once it is up or known to be down."""
        self._on_tools, self._on_event = on_tools, on_event
        self._twin: Source | None = None
        self._needs_legacy: dict[str, bool] = {}
        """For each tool that has shown which protocol it asks its questions in."""
        self._was_up = False
        self._watched: Counter[str] = Counter()
        self._offers: list[Offer] | None = None
        self._connection: Connection | None = None
        self._state_changed = asyncio.Event()
        self._wake = asyncio.Event()
        self._idle = asyncio.Event()
        self._idle.set()
        self._in_flight: set[anyio.CancelScope] = set()
        self._life = anyio.CancelScope()
        self._task = asyncio.create_task(self._own())

    def check(self) -> None:
        """Lists the tools again or, if it is down, tries again now."""
        self._wake.set()

    async def stop(self, grace_seconds: float) -> None:
        """Lets calls in flight finish first."""
        self._connection = None
        if self._twin:
            await self._twin.stop(grace_seconds)
        with anyio.move_on_after(grace_seconds):
            await self._idle.wait()
        for waiting in (*self._in_flight, self._life):
            waiting.cancel()
        await self._task

    async def wait_until_up(self, seconds: float) -> None:
        """Rides out a start or a quick restart. Raises NotSent if it stays away."""
        if self._is_starting:
            with anyio.move_on_after(seconds):
                while self._is_starting:
                    await self._state_changed.wait()
        if not self._connection:
            raise NotSent(self.last_error or "it is still starting")

    def offers(self, capability: str) -> bool:
        connection = self._connection
        return isinstance(connection, Remote) and getattr(connection.client.server_capabilities, capability) is not None

    async def call(self, dispatch: Dispatch, timeout_seconds: float) -> JsonObject:
        """Sends the call once. Raises NotSent or NoAnswer."""
        if not self.config.assistant.allows(dispatch.name):  # a node with an older file may have listed it
            raise NotSent("this tool is switched off in the assistant's file")
        # Only the new protocol has rounds.
        source = self if dispatch.round else await self._suited_to(dispatch.caller, dispatch.name)
        was_legacy = source._is_legacy
        # A read-back follows its caller, so a tool must not move to another process by itself.
        learns = self._may_have_twin and self.config.kind == "http"

        async def send(connection: Connection, caller: Caller | None) -> JsonObject:
            if dispatch.last_check:
                await dispatch.last_check()
            return await connection.call(dispatch if caller is dispatch.caller else replace(dispatch, caller=caller))

        try:
            result = await source._send(dispatch.caller, timeout_seconds, send, party=dispatch.party)
        except WrongEra as fault:
            if learns:
                self._needs_legacy[dispatch.name] = not was_legacy
            raise NoAnswer(self._about_eras(fault, was_legacy=was_legacy, has_learnt=learns)) from fault
        if learns and result.get("resultType") == "input_required":
            self._needs_legacy[dispatch.name] = False
        return result

    async def request(self, ask: Ask, timeout_seconds: float) -> JsonObject:
        """Raises the source's own MCPError too."""

        def send(connection: Connection, caller: Caller | None) -> Awaitable[JsonObject]:
            assert isinstance(connection, Remote), "only a server offers more than tools"
            return connection.request(replace(ask, caller=caller))

        source = await self._suited_to(ask.caller)
        was_legacy = source._is_legacy
        try:
            # A listing is nobody's in particular, and must not wait for a turn.
            return await source._send(ask.caller, timeout_seconds, send, is_listing=not ask.caller)
        except WrongEra as fault:
            raise NoAnswer(self._about_eras(fault, was_legacy=was_legacy, has_learnt=False)) from fault

    @contextmanager
    def watching(self, uri: str) -> Iterator[None]:
        """Keeps a subscription, across restarts, for as long as anyone wants it."""
        self._watched[uri] += 1
        try:
            yield
        finally:
            self._watched[uri] -= 1
            if not self._watched[uri]:
                del self._watched[uri]
            for source in (self, self._twin) if uri not in self._watched else ():
                if source and isinstance(source._connection, Remote):
                    source._connection.listener.unsubscribe(uri)

    async def subscribe(self, uri: str, *, is_legacy: bool = False) -> None:
        if is_legacy and self.config.kind == "http":  # a server may send updates only where `resources/subscribe` came
            await self._legacy()
        for source in (self, self._twin):
            if source and isinstance(source._connection, Remote):
                with anyio.move_on_after(_SUBSCRIBE_SECONDS):
                    await source._connection.listener.subscribe(uri)

    async def _send(
        self,
        caller: Caller | None,
        timeout_seconds: float,
        send: Callable[[Connection, Caller | None], Awaitable[JsonObject]],
        *,
        party: Hashable = None,
        is_listing: bool = False,
    ) -> JsonObject:
        waiting, connection = anyio.CancelScope(), self._connection
        if not connection:
            raise NotSent(self.last_error or "it is not running")
        timed = caller
        if caller and caller.capabilities:  # or it is never asked
            timed = replace(caller, ask=partial(_untimed, caller, waiting, timeout_seconds))
        turn: AbstractAsyncContextManager[object] = nullcontext()
        if isinstance(connection, Remote) and not is_listing:
            may_ask = connection.is_legacy and self.config.questions
            turn = connection.attribution.sending(timed, may_ask=may_ask, party=party)
        self._in_flight.add(waiting)
        self._idle.clear()
        is_sent = False
        try:
            with waiting:
                async with turn:
                    waiting.deadline, is_sent = anyio.current_time() + timeout_seconds, True
                    return await send(connection, timed)
            when = "before it was stopped" if self._life.cancel_called else f"within {timeout_seconds:g} s"
            raise NoAnswer(f"its source did not answer {when}") if is_sent else NotSent("it was stopped")
        finally:
            self._in_flight.remove(waiting)
            if not self._in_flight:
                self._idle.set()

    @property
    def _is_starting(self) -> bool:
        """True too from the moment that a connection ends, before the owner task has noticed."""
        has_ended = isinstance(self._connection, Remote) and self._connection.ended is not None
        return has_ended or self.state == "starting"

    @property
    def _is_legacy(self) -> bool:
        return isinstance(self._connection, Remote) and self._connection.is_legacy

    @property
    def _may_have_twin(self) -> bool:
        """On stdio that is a second process with a state of its own, which only the config can ask for."""
        config = self.config
        is_wanted = config.protocol == "both" or (config.protocol == "auto" and config.kind == "http")
        return is_wanted and config.questions and isinstance(self._connection, Remote) and not self._is_legacy

    async def _suited_to(self, caller: Caller | None, tool: str = "") -> "Source":
        """A tool can ask only over the protocol that it was written for. Until that is known, the caller's is tried."""
        if caller and caller.takes_questions and self._needs_legacy.get(tool, caller.is_legacy):
            return await self._legacy()
        return self

    def _about_eras(self, fault: WrongEra, *, was_legacy: bool, has_learnt: bool) -> str:
        if was_legacy and self._is_legacy and self.config.protocol != "legacy":
            return str(fault)  # it has no other era to offer
        old, new = "the old protocol (2025-11-25 and earlier)", "the new protocol (2026-07-28)"
        style, used, setting = (new, old, "single") if was_legacy else (old, new, "legacy")
        advice = f'The operator can set protocol = "{setting}" on the source {self.name}'
        if not self.config.questions:
            advice += ", and remove questions = false"
        elif has_learnt:
            advice = f"From now on, clients that can be asked reach this tool over the other protocol. {advice}"
        return f"{fault}. It seems to ask its question in the way of {style}, but was reached over {used}. {advice}"

    async def _legacy(self) -> "Source":
        """A second connection, opened when it is first needed. This one, if the source will not have that."""
        if not self._may_have_twin:
            return self
        if not (twin := self._twin):
            legacy = self.config.model_copy(update={"protocol": "legacy"})
            twin = self._twin = Source(
                f"{self.name} (old protocol)", legacy, _ignore, lambda _, e: self._on_event(self, e)
            )
            twin._watched = self._watched
        with suppress(NotSent):
            await twin.wait_until_up(SLOW_START_SECONDS)
            return twin
        if not twin._was_up and self.config.kind == "stdio":
            twin._life.cancel()  # rather than start it for ever
        return self

    async def _resubscribe(self) -> None:
        self._was_up = True
        for uri in list(self._watched):
            await self.subscribe(uri)
        for capability, event in (("prompts", PromptsListChanged()), ("resources", ResourcesListChanged())):
            if self.offers(capability) and self._on_tools is not _ignore:
                self._on_event(self, event)

    async def _own(self) -> None:
        if self.config.assistant.why_stopped:
            self._become("down", self.config.assistant.why_stopped)
            return
        delay = _FIRST_DELAY
        with self._life:
            while True:
                began = time.monotonic()
                reason = await self._serve()
                was_up = self.state != "down" and self._offers is not None
                if was_up and time.monotonic() - began > _LONGEST_DELAY:
                    delay = _FIRST_DELAY
                # Calls wait for the first try after a loss; after that they are refused at once.
                self._become("starting" if was_up and delay <= 1 else "down", reason)
                self._offers = None
                self._wake.clear()
                with anyio.move_on_after(delay):
                    await self._wake.wait()
                delay = min(delay * 2, _LONGEST_DELAY)
                self.restarts += 1

    async def _serve(self) -> str:
        """One connection, from start to end. Returns why it ended."""
        slow = f"it has not answered {SLOW_START_SECONDS} s after starting; still waiting"
        timer = asyncio.get_running_loop().call_later(SLOW_START_SECONDS, self._become, "down", slow)
        try:
            with anyio.move_on_after(_START_SECONDS) as starting:
                async with self._connect() as connection:
                    self._wake.clear()
                    await self._list(connection)
                    starting.deadline = math.inf
                    timer.cancel()
                    self._connection = connection
                    self._become("up")
                    await self._resubscribe()
                    reason = await self._watch(connection)
                    self._connection = None
                    self._become("starting", reason)
                    await self._idle.wait()  # closing would turn answers on their way into unknowns
                return reason
            return f"it did not answer within {_START_SECONDS} s of starting"
        except (SourceFault, Problem) as fault:
            return str(fault)
        except Exception as error:
            log.exception("Source %s failed unexpectedly.", self.name)
            return type(error).__name__
        finally:
            timer.cancel()
            self._connection = None

    def _connect(self) -> AbstractAsyncContextManager[Connection]:
        if self.config.python:
            return connect_functions(self.config)
        return connect_remote(self.name, self.config, self.check, partial(self._on_event, self))

    async def _watch(self, connection: Connection) -> str:
        while True:
            with anyio.move_on_after(_CHECK_SECONDS):
                await self._wake.wait()
            self._wake.clear()
            try:
                with anyio.move_on_after(_LIST_SECONDS) as listing:
                    await self._list(connection)
            except Disconnected as fault:
                return str(fault)
            except (SourceFault, Problem) as fault:
                self._note(str(fault))
            # A source that is busy with a call may just be slow to list.
            if listing.cancelled_caught and not self._in_flight:
                return f"it did not list its tools within {_LIST_SECONDS} s"
            await anyio.sleep(0.05)  # a storm of notices costs one listing each pause

    async def _list(self, connection: Connection) -> None:
        try:
            offers, whole = await connection.list_tools(), True
        except PartialListing as partial:
            offers, whole = partial.offers, False
            self._note(str(partial))
        listed_count = len(offers)
        offers = served_offers(offers, self.config)
        if offers != self._offers:
            if len(offers) < listed_count:
                off_count = listed_count - len(offers)
                log.info("Source %s: the assistant's settings switch off %d of its tools.", self.name, off_count)
            with anyio.CancelScope(shield=True):
                await self._on_tools(self, offers, whole)
            self._offers = offers

    def _become(self, state: State, reason: str | None = None) -> None:
        if reason:
            self._note(reason)
        if state == self.state:
            return
        if state == "up":
            log.info("Source %s is up, with %d tools.", self.name, len(self._offers or ()))
        if state != "starting":
            self.settled.set()
        self.state, self.since = state, clock.now()
        self._state_changed.set()
        self._state_changed = asyncio.Event()

    def _note(self, reason: str) -> None:
        reason = logs.masked_for_log(reason).rstrip(".")
        if reason != self.last_error or self.state == "up":
            log.warning("Source %s: %s.", self.name, reason)
        self.last_error = reason


async def _untimed(caller: Caller, waiting: anyio.CancelScope, seconds: float, questions: JsonObject) -> JsonObject:
    """The time that a person takes to answer is not the source's."""
    waiting.deadline = math.inf
    try:
        return await caller.ask(questions)
    finally:
        waiting.deadline = anyio.current_time() + seconds


async def _ignore(*_: object) -> None:
    """The first connection's tools are the source's."""
