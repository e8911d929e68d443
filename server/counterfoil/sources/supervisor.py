"""Keeps one source running: connects, lists its tools, checks its health, reconnects, and times each call."""

import asyncio
import logging
import math
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Literal

import anyio
from mcp.shared.subscriptions import PromptsListChanged, ResourcesListChanged, ServerEvent

from counterfoil.catalog.tool import Offer
from counterfoil.config.model import SourceConfig
from counterfoil.errors import Problem
from counterfoil.sources.base import (
    Account,
    Caller,
    Connection,
    Disconnected,
    Dispatch,
    NoAnswer,
    NotSent,
    PartialListing,
    Request,
    SignIn,
    SourceFault,
)
from counterfoil.telemetry import logs
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

log = logging.getLogger(__name__)

Connect = Callable[
    [str, SourceConfig, Callable[[], None], Callable[[ServerEvent], None]], AbstractAsyncContextManager[Connection]
]
"""Opens a connection, or raises Disconnected. It takes the source's name, its config, and two callbacks.

The first has the supervisor list the tools again now. The second passes an event on to the clients that listen.
"""
State = Literal["starting", "up", "down"]
OnTools = Callable[["Source", list[Offer], bool], Awaitable[None]]
"""Takes a source, its tools, and whether those are all of them."""
OnEvent = Callable[["Source", ServerEvent], None]

SLOW_START_SECONDS = 12  # After this it counts as down, though we go on waiting.
START_SECONDS = 180  # npx and uvx may have to download it first.
LIST_SECONDS = 30
HEALTH_CHECK_SECONDS = 30
SUBSCRIBE_SECONDS = 5
FIRST_RETRY_SECONDS = 0.25
LONGEST_RETRY_SECONDS = 15

_SLOW_START = f"it has not answered {SLOW_START_SECONDS} s after starting; still waiting"


class Source:
    """One configured source. It starts connecting as soon as it is made."""

    def __init__(
        self, name: str, config: SourceConfig, connect: Connect, on_tools: OnTools | None, on_event: OnEvent
    ) -> None:
        """`on_tools` is None for an extra connection to a source whose tools are known already."""
        self.name = name
        self.config = config
        self._assistant = config.assistant
        self.state: State = "starting"
        self.since = clock.now()
        self.last_error: str | None = None
        self.restarts = 0
        self.has_started = asyncio.Event()
        """Set once it is up, or known to be down."""
        self._connect = connect
        self._on_tools = on_tools
        self._on_event = on_event
        self._connection: Connection | None = None
        self._offers: list[Offer] | None = None
        self._has_been_up = False
        self._watched: Counter[str] = Counter()
        """How many clients want updates to each resource."""
        self._state_changed = asyncio.Event()
        self._check_wanted = asyncio.Event()
        self._idle = asyncio.Event()
        self._idle.set()
        self._in_flight: set[anyio.CancelScope] = set()
        self._lifetime = anyio.CancelScope()
        self._task = asyncio.create_task(self._keep_connected())

    async def call(self, dispatch: Dispatch, timeout_seconds: float) -> JsonObject:
        """Sends the call once. Raises NotSent or NoAnswer."""
        if not self._assistant.allows(dispatch.name):  # A node with an older file may have listed it.
            raise NotSent("this tool is switched off in the assistant's file")

        async def send(connection: Connection, caller: Caller | None) -> JsonObject:
            check_account_fits(dispatch.account, connection.sign_in)
            if dispatch.last_check:
                await dispatch.last_check()
            return await connection.call(dispatch if caller is dispatch.caller else replace(dispatch, caller=caller))

        return await self._send(send, dispatch.caller, timeout_seconds, party=dispatch.party)

    async def request(self, request: Request, timeout_seconds: float) -> JsonObject:
        """Raises NotSent, NoAnswer, or the source's own MCPError."""

        async def send(connection: Connection, caller: Caller | None) -> JsonObject:
            return await connection.request(replace(request, caller=caller))

        return await self._send(send, request.caller, timeout_seconds, is_listing=not request.caller)

    @property
    def is_slow_to_start(self) -> bool:
        """It counts as down, and its first answer may yet come."""
        return self.state == "down" and self.last_error == _SLOW_START

    @property
    def skipped(self) -> Sequence[str]:
        return self._connection.skipped if self._connection else ()

    @property
    def sign_in(self) -> SignIn | None:
        """None unless the source is `per_user`, and up."""
        return self._connection.sign_in if self._connection else None

    async def try_account(self, account: Account) -> None:
        """Raises AccountRefused, if the source can tell without a call that this account is of no use."""

    def supports(self, capability: str) -> bool:
        return bool(self._connection and self._connection.supports(capability))

    def check(self) -> None:
        """Lists the tools again or, if the source is down, tries to connect now."""
        self._check_wanted.set()

    async def wait_until_up(self, seconds: float) -> None:
        """Rides out a start or a quick restart. Raises NotSent if the source stays away."""
        if self._is_starting:
            with anyio.move_on_after(seconds):
                while self._is_starting:
                    await self._state_changed.wait()
        if not self._connection:
            raise NotSent(self.last_error or "it is still starting")

    async def stop(self, grace_seconds: float) -> None:
        """Lets calls in flight finish first."""
        self._connection = None
        with anyio.move_on_after(grace_seconds):
            await self._idle.wait()
        for scope in (*self._in_flight, self._lifetime):
            scope.cancel()
        await self._task

    @contextmanager
    def watching(self, uri: str) -> Iterator[None]:
        """Keeps a subscription, across restarts, for as long as any client wants it."""
        self._watched[uri] += 1
        try:
            yield
        finally:
            self._watched[uri] -= 1
            if not self._watched[uri]:
                del self._watched[uri]
                self._unsubscribe(uri)

    async def subscribe(self, uri: str, *, is_legacy: bool = False) -> None:
        """`is_legacy` says which protocol the subscribing client speaks."""
        if self._connection:
            with anyio.move_on_after(SUBSCRIBE_SECONDS):
                await self._connection.subscribe(uri)

    def _unsubscribe(self, uri: str) -> None:
        if self._connection:
            self._connection.unsubscribe(uri)

    async def _send(
        self,
        send: Callable[[Connection, Caller | None], Awaitable[JsonObject]],
        caller: Caller | None,
        timeout_seconds: float,
        *,
        party: Hashable = None,
        is_listing: bool = False,
    ) -> JsonObject:
        connection = self._connection
        if not connection:
            raise NotSent(self.last_error or "it is not running")
        timeout = anyio.CancelScope()
        if caller and caller.capabilities:  # A caller with none is never asked a question.
            caller = replace(caller, ask=partial(_ask_with_timeout_paused, caller, timeout, timeout_seconds))
        # A listing is made for no client in particular, so it waits for none.
        sending = nullcontext() if is_listing else connection.sending_for(caller, party)

        self._in_flight.add(timeout)
        self._idle.clear()
        is_sent = False
        try:
            with timeout:
                async with sending:
                    timeout.deadline = asyncio.get_running_loop().time() + timeout_seconds
                    is_sent = True
                    return await send(connection, caller)
            if not is_sent:
                raise NotSent("it was stopped")
            when = "before it was stopped" if self._lifetime.cancel_called else f"within {timeout_seconds:g} s"
            raise NoAnswer(f"its source did not answer {when}")
        finally:
            self._in_flight.remove(timeout)
            if not self._in_flight:
                self._idle.set()

    @property
    def _is_starting(self) -> bool:
        """Also true from the moment that a connection ends, before `_keep_connected` has noticed."""
        has_ended = self._connection is not None and self._connection.ended is not None
        return has_ended or self.state == "starting"

    async def _keep_connected(self) -> None:
        if self.config.assistant.why_stopped:
            self._set_state("down", self.config.assistant.why_stopped)
            return
        delay = FIRST_RETRY_SECONDS
        with self._lifetime:
            while True:
                connected_at = time.monotonic()
                reason = await self._run_connection()
                was_up = self.state != "down" and self._offers is not None
                if was_up and time.monotonic() - connected_at > LONGEST_RETRY_SECONDS:
                    delay = FIRST_RETRY_SECONDS
                # Calls wait for the first quick tries after a loss. After those, they are refused at once.
                self._set_state("starting" if was_up and delay <= 1 else "down", reason)
                self._offers = None
                self._check_wanted.clear()
                # Sources that failed together would otherwise all try again in the same instant.
                with anyio.move_on_after(delay * random.uniform(0.75, 1.25)):
                    await self._check_wanted.wait()
                delay = min(delay * 2, LONGEST_RETRY_SECONDS)
                self.restarts += 1

    async def _run_connection(self) -> str:
        """One connection, from start to end. Returns why it ended."""
        slow_timer = asyncio.get_running_loop().call_later(SLOW_START_SECONDS, self._set_state, "down", _SLOW_START)
        on_event = partial(self._on_event, self)
        try:
            with anyio.move_on_after(START_SECONDS) as starting:
                async with self._connect(self.name, self.config, self.check, on_event) as connection:
                    self._check_wanted.clear()
                    await self._list_tools(connection)
                    starting.deadline = math.inf
                    slow_timer.cancel()
                    self._connection = connection
                    self._set_state("up")
                    await self._resubscribe()
                    reason = await self._check_until_lost(connection)
                    self._connection = None
                    self._set_state("starting", reason)
                    await self._idle.wait()  # Closing now would lose the answers that are on their way.
                return reason
            return f"it did not answer within {START_SECONDS} s of starting"
        except (SourceFault, Problem) as fault:
            return str(fault)
        except Exception as error:
            log.exception("Source %s failed unexpectedly.", self.name)
            return type(error).__name__
        finally:
            slow_timer.cancel()
            self._connection = None

    async def _resubscribe(self) -> None:
        for uri in list(self._watched):
            await self.subscribe(uri)
        if self._on_tools and self.supports("prompts"):
            self._on_event(self, PromptsListChanged())
        if self._on_tools and self.supports("resources"):
            self._on_event(self, ResourcesListChanged())

    async def _check_until_lost(self, connection: Connection) -> str:
        """Lists the tools now and then. Returns why the connection is of no more use."""
        while True:
            with anyio.move_on_after(HEALTH_CHECK_SECONDS if connection.is_polled else None):
                await self._check_wanted.wait()
            self._check_wanted.clear()
            try:
                with anyio.move_on_after(LIST_SECONDS) as listing:
                    await self._list_tools(connection)
            except Disconnected as fault:
                return str(fault)
            except (SourceFault, Problem) as fault:
                self._note_error(str(fault))
            # A source that is busy with a call may just be slow to list.
            if listing.cancelled_caught and not self._in_flight:
                return f"it did not list its tools within {LIST_SECONDS} s"
            await anyio.sleep(0.05)  # A flood of change notifications then costs only one listing per pause.

    async def _list_tools(self, connection: Connection) -> None:
        is_whole = True
        try:
            listed = await connection.list_tools()
        except PartialListing as fault:
            listed = fault.offers
            is_whole = False
            self._note_error(str(fault))
        offers = served_offers(listed, self.config)
        if offers == self._offers:
            return
        switched_off = len(listed) - len(offers)
        if switched_off:
            log.info("Source %s: the assistant's settings switch off %d of its tools.", self.name, switched_off)
        if self._on_tools:
            with anyio.CancelScope(shield=True):
                await self._on_tools(self, offers, is_whole)
        self._offers = offers

    def _set_state(self, state: State, reason: str | None = None) -> None:
        if reason:
            self._note_error(reason)
        if state == self.state:
            return
        if state == "up":
            self._has_been_up = True
            log.info("Source %s is up, with %d tools.", self.name, len(self._offers or ()))
        if state != "starting":
            self.has_started.set()
        self.state = state
        self.since = clock.now()
        self._state_changed.set()
        self._state_changed = asyncio.Event()

    def _note_error(self, reason: str) -> None:
        reason = logs.masked_for_log(reason).rstrip(".")
        if reason != self.last_error or self.state == "up":
            log.warning("Source %s: %s.", self.name, reason)
        self.last_error = reason


def check_account_fits(account: Account | None, sign_in: SignIn | None) -> None:
    """A reload may change a source's address, or `per_user`, while a call is on its way to it."""
    if (account and account.address) != (sign_in and sign_in.address):
        raise NotSent("its config has just changed")


def served_offers(offers: Iterable[Offer], config: SourceConfig) -> list[Offer]:
    """Applies the settings of the assistant's file that the source came from.

    A tool that is switched off there is left out, and not just disabled, so that no policy or override brings it back.
    """
    settings = config.assistant
    timeout = {"timeout_seconds": settings.timeout_seconds} if settings.timeout_seconds else {}
    allowed = [offer for offer in offers if settings.allows(offer.definition["name"])]
    return [Offer(offer.definition, offer.declared | timeout) for offer in allowed]


async def _ask_with_timeout_paused(
    caller: Caller, scope: anyio.CancelScope, seconds: float, questions: JsonObject
) -> JsonObject:
    """The time that a person takes to answer does not count against the source."""
    scope.deadline = math.inf
    try:
        return await caller.ask(questions)
    finally:
        scope.deadline = anyio.current_time() + seconds
