"""One source and its owner task, which connects, lists, watches and reconnects."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Literal

import anyio

from counterfoil import clock, logs
from counterfoil.catalog.tool import Offer
from counterfoil.config.model import SourceConfig
from counterfoil.errors import Problem
from counterfoil.jsontext import JsonObject
from counterfoil.sources.connection import (
    Connection,
    Disconnected,
    Dispatch,
    NoAnswer,
    NotSent,
    PartialListing,
    SourceFault,
)
from counterfoil.sources.functions import connect_functions
from counterfoil.sources.remote import connect_remote

log = logging.getLogger(__name__)

State = Literal["starting", "up", "down"]
OnTools = Callable[["Source", list[Offer], bool], Awaitable[None]]
"""Takes a source, its tools, and whether those are all of them."""

SLOW_START_SECONDS = 12  # after this it counts as down, though we go on waiting
_START_SECONDS = 180  # npx and uvx may have to download it
_LIST_SECONDS = 30
_CHECK_SECONDS = 30
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 15


class Source:
    def __init__(self, name: str, config: SourceConfig, on_tools: OnTools) -> None:
        self.name = name
        self.config = config
        self.state: State = "starting"
        self.since = clock.now()
        self.last_error: str | None = None
        self.restarts = 0
        self.settled = asyncio.Event()
        """Set once it is up or known to be down."""
        self._on_tools = on_tools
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
        with anyio.move_on_after(grace_seconds):
            await self._idle.wait()
        for waiting in (*self._in_flight, self._life):
            waiting.cancel()
        await self._task

    async def wait_until_up(self, seconds: float) -> None:
        """Rides out a start or a quick restart. Raises NotSent if it stays away."""
        with anyio.move_on_after(seconds):
            while self.state == "starting":
                await self._state_changed.wait()
        if not self._connection:
            raise NotSent(self.last_error or "it is still starting")

    async def call(self, dispatch: Dispatch, timeout_seconds: float) -> JsonObject:
        """Sends the call once. Raises NotSent or NoAnswer."""
        if not (connection := self._connection):
            raise NotSent(self.last_error or "it is not running")
        waiting = anyio.move_on_after(timeout_seconds)
        self._in_flight.add(waiting)
        self._idle.clear()
        try:
            with waiting:
                return await connection.call(dispatch)
            when = "before it was stopped" if self._life.cancel_called else f"within {timeout_seconds:g} s"
            raise NoAnswer(f"its source did not answer {when}")
        finally:
            self._in_flight.remove(waiting)
            if not self._in_flight:
                self._idle.set()

    async def _own(self) -> None:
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
        return connect_remote(self.name, self.config, self.check)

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
        if offers != self._offers:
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
        reason = logs.masked(reason).rstrip(".")
        if reason != self.last_error or self.state == "up":
            log.warning("Source %s: %s.", self.name, reason)
        self.last_error = reason
