"""Whose request a source is speaking about.

On a shared pipe, the old protocol's questions and everyone's log messages name no request. They go to a caller only
if nobody else could be meant, which includes whoever has just left. Callers who can be asked take turns, and wait for
that doubt to pass, so that a question is seldom refused.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from contextvars import ContextVar

import anyio

from counterfoil.sources.caller import Caller

_ON_TRIAL = 100  # chances to ask, after which a source is taken not to ask any
_TRIAL_PATIENCE, _PATIENCE = 3, 60
_AFTER_END = 2.0  # a tool may leave work running when it returns
# A source may go on with a request that was cancelled. Doubt delays a call that may ask, so that one is shorter.
_ASKS_AFTER_CANCEL, _LOGS_AFTER_CANCEL = 5.0, 60.0


class _Request:
    def __init__(self, caller: Caller | None) -> None:
        self.caller, self.was_asked = caller, False
        self.identity, self.party = (caller.identity, caller.party) if caller else (None, None)
        self.reader = self.identity if caller and caller.is_legacy else self.party
        """Who its log messages are for. The new protocol has no session to join one client's requests."""
        self.wants_it_alone = bool(caller and caller.takes_questions)


class _Doubt:
    """Who has left lately. The last two are enough to tell anyone when the last of the others did."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._until: dict[Hashable, float] = {}

    def note(self, who: Hashable) -> None:
        self._until.pop(who, None)
        self._until[who] = time.monotonic() + self._seconds
        if len(self._until) > 2:
            del self._until[next(iter(self._until))]

    def seconds_left(self, to: Hashable) -> float:
        return max([0, *(until - time.monotonic() for who, until in self._until.items() if who != to)])


_sending: ContextVar[_Request | None] = ContextVar("sending", default=None)
"""Over HTTP, the SDK carries this to whatever arrives on the request's own stream."""


class Floor:
    def __init__(self, *, shared: bool) -> None:
        self._shared = shared
        self._trial = _ON_TRIAL if shared else 0
        self._has_asked = False
        self._in_flight: list[_Request] = []
        self._waiting: list[_Request] = []
        self._wanting_it_alone = 0
        """Of those in flight or waiting."""
        self._ended, self._ended_unasked = _Doubt(_AFTER_END), _Doubt(_AFTER_END)
        self._cancelled_asks, self._cancelled_logs = _Doubt(_ASKS_AFTER_CANCEL), _Doubt(_LOGS_AFTER_CANCEL)
        self._callers: dict[Hashable, Caller | None] = {}
        self._parties: set[Hashable] = set()
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def held(self, caller: Caller | None, *, may_ask: bool) -> AsyncIterator[None]:
        request = _Request(caller)
        if len(self._parties) < 2:
            self._parties.add(request.party)
        if may_ask and self._may_infer and (self._has_asked or self._trial > 0):
            self._trial -= request.wants_it_alone
            if request.wants_it_alone or self._wanting_it_alone:
                await self._await_turn(request)
        if len(self._callers) < 2:
            self._callers[request.identity] = caller
        self._in_flight.append(request)
        self._wanting_it_alone += request.wants_it_alone
        token = _sending.set(request)
        try:
            yield
        except asyncio.CancelledError:
            self._cancelled_asks.note(request.identity)
            self._cancelled_logs.note(request.reader)
            raise
        finally:
            _sending.reset(token)
            self._in_flight.remove(request)
            self._wanting_it_alone -= request.wants_it_alone
            self._ended.note(request.party)
            if not request.was_asked:  # or a queue of callers with a question each would crawl
                self._ended_unasked.note(request.party)
            self._wake()

    def speaker(self, *, asking: bool) -> Caller | None:
        """None if it is in doubt."""
        if request := _sending.get():
            return request.caller if request in self._in_flight else None
        if not self._may_infer:
            return None
        return self._asked() if asking else self._told()

    @property
    def _may_infer(self) -> bool:
        """Where each request has a stream, what comes outside them all may be about any request there has been."""
        return self._shared or len(self._parties) < 2

    def _asked(self) -> Caller | None:
        self._has_asked = True
        if len({request.identity for request in self._in_flight}) != 1 or self._doubt_for(self._in_flight[0]):
            return None
        self._in_flight[0].was_asked |= len(self._in_flight) == 1
        return self._in_flight[0].caller

    def _told(self) -> Caller | None:
        if not self._in_flight:  # a log message between requests
            return next(iter(self._callers.values())) if len(self._callers) == 1 else None
        first = self._in_flight[0]
        if (
            any(request.reader != first.reader for request in self._in_flight)
            or self._ended.seconds_left(first.party)
            or self._cancelled_logs.seconds_left(first.reader)
        ):
            return None
        return next((each.caller for each in self._in_flight if each.caller and each.caller.log_level), first.caller)

    def _doubt_for(self, request: _Request) -> float:
        """For how many more seconds a question could be for someone who has left."""
        return max(self._ended_unasked.seconds_left(request.party), self._cancelled_asks.seconds_left(request.identity))

    async def _await_turn(self, request: _Request) -> None:
        """A request that runs out of patience is still sent, and any question in doubt is refused."""
        self._waiting.append(request)
        self._wanting_it_alone += request.wants_it_alone
        patience = anyio.current_time() + (_PATIENCE if self._has_asked else _TRIAL_PATIENCE)
        try:
            with anyio.CancelScope() as waiting:
                while True:
                    if self._is_behind_another(request):
                        waiting.deadline = patience
                        await self._changed.wait()
                    elif request.wants_it_alone and (seconds := self._doubt_for(request)):
                        waiting.deadline = patience + _ASKS_AFTER_CANCEL
                        await anyio.sleep(seconds)
                    else:
                        return
        finally:
            self._waiting.remove(request)
            self._wanting_it_alone -= request.wants_it_alone
            self._wake()

    def _is_behind_another(self, request: _Request) -> bool:
        return any(
            other.identity != request.identity and (other.wants_it_alone or request.wants_it_alone)
            for other in (*self._in_flight, *self._waiting[: self._waiting.index(request)])
        )

    def _wake(self) -> None:
        if self._waiting:
            self._changed.set()
            self._changed = asyncio.Event()
