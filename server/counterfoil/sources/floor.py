"""Whose request a source is speaking about.

On a shared pipe, the old protocol's questions and everyone's log messages name no request. They go to a caller only
if nobody else could be meant. Callers who can be asked take turns, so that this is seldom in doubt.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import anyio

from counterfoil.sources.caller import Caller

_ON_TRIAL = 100  # chances to ask, after which a source is taken not to ask any
_TRIAL_PATIENCE, _PATIENCE = 2, 60
_LINGERS = 60  # a source may go on with a request that was cancelled


@dataclass(eq=False)
class _Request:
    caller: Caller | None

    @property
    def identity(self) -> Hashable:
        return self.caller.identity if self.caller else None

    @property
    def wants_it_alone(self) -> bool:
        return bool(self.caller and self.caller.takes_questions)


_sending: ContextVar[_Request | None] = ContextVar("sending", default=None)
"""Over HTTP, the SDK carries this to whatever arrives on the request's own stream."""


class Floor:
    def __init__(self, *, shared: bool) -> None:
        self._trial = _ON_TRIAL if shared else 0
        self._has_asked = False
        self._in_flight: list[_Request] = []
        self._waiting: list[_Request] = []
        self._abandoned: dict[Hashable, float] = {}
        self._callers: dict[Hashable, Caller | None] = {}
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def held(self, caller: Caller | None, *, may_ask: bool) -> AsyncIterator[None]:
        request = _Request(caller)
        if may_ask and (self._has_asked or self._trial > 0):
            self._trial -= request.wants_it_alone
            await self._await_turn(request)
        if len(self._callers) < 2:
            self._callers[request.identity] = caller
        self._in_flight.append(request)
        token = _sending.set(request)
        try:
            yield
        except asyncio.CancelledError:
            self._abandoned = {**self._lingering(), request.identity: time.monotonic() + _LINGERS}
            raise
        finally:
            _sending.reset(token)
            self._in_flight.remove(request)
            self._wake()

    def speaker(self, *, asking: bool) -> Caller | None:
        """None if it is in doubt."""
        if request := _sending.get():
            return request.caller if request in self._in_flight else None
        self._has_asked |= asking
        if not self._in_flight:  # a log message between requests
            return next(iter(self._callers.values())) if len(self._callers) == 1 and not asking else None
        identities = {request.identity for request in self._in_flight} | self._lingering().keys()
        return self._in_flight[0].caller if len(identities) == 1 else None

    async def _await_turn(self, request: _Request) -> None:
        """A request that runs out of patience is still sent, and any question in doubt is refused."""
        self._waiting.append(request)
        try:
            with anyio.move_on_after(_PATIENCE if self._has_asked else _TRIAL_PATIENCE):
                while any(
                    other.identity != request.identity and (other.wants_it_alone or request.wants_it_alone)
                    for other in (*self._in_flight, *self._waiting[: self._waiting.index(request)])
                ):
                    await self._changed.wait()
        finally:
            self._waiting.remove(request)
            self._wake()

    def _lingering(self) -> dict[Hashable, float]:
        return {identity: until for identity, until in self._abandoned.items() if until > time.monotonic()}

    def _wake(self) -> None:
        if self._waiting:
            self._changed.set()
            self._changed = asyncio.Event()
