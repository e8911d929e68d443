"""Decides which caller gets a source's question or log message.

Over Streamable HTTP, a message on a request's own stream is that caller's. Any other message names no request, and
may be about one that ended long ago. So it is passed on only while one client and subject has used the connection.
That client may have several sessions. Their calls are then sent one session at a time, so that a question can only be
for the session whose call is in flight.
"""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import anyio

from counterfoil.sources.base import Caller

# Most sources never ask a question. Until one has, only its first calls wait for other sessions, and only briefly.
_TRIAL_CALLS = 100
_TRIAL_WAIT_SECONDS = 3
_WAIT_SECONDS = 60


@dataclass(eq=False)
class _Request:
    caller: Caller | None

    @property
    def identity(self) -> Hashable:
        return self.caller.identity if self.caller else None

    @property
    def log_reader(self) -> Hashable:
        """The new protocol has no sessions, so there a client's requests share their log messages."""
        if self.caller and not self.caller.is_legacy:
            return self.caller.party
        return self.identity

    @property
    def can_be_asked(self) -> bool:
        return bool(self.caller and self.caller.takes_questions)


_sending: ContextVar[_Request | None] = ContextVar("sending", default=None)
"""Over HTTP, the SDK carries this to whatever arrives on the request's own stream."""


class Attribution:
    def __init__(self, *, has_request_streams: bool) -> None:
        self._trial_calls = 0 if has_request_streams else _TRIAL_CALLS
        self._has_asked = False
        self._in_flight: list[_Request] = []
        self._waiting: list[_Request] = []
        self._askable_count = 0
        """How many of the requests in flight or waiting have a caller that can be asked."""
        # Each keeps its first two entries, which is enough to tell one from several.
        self._parties: set[Hashable] = set()
        self._callers: dict[Hashable, Caller | None] = {}
        self._changed = asyncio.Event()

    @property
    def is_shared(self) -> bool:
        """Whether more than one client or subject has used the connection."""
        return len(self._parties) > 1

    @asynccontextmanager
    async def sending(self, caller: Caller | None, *, may_ask: bool, party: Hashable = None) -> AsyncIterator[None]:
        """Wraps a request. `party` is the client and subject of one that has no caller, such as an approved call."""
        request = _Request(caller)
        if not self.is_shared:
            self._parties.add(caller.party if caller else party)
        if may_ask and self._may_have_to_wait(request):
            await self._wait_for_other_sessions(request)
        if len(self._callers) < 2:
            self._callers[request.identity] = caller
        self._in_flight.append(request)
        self._askable_count += request.can_be_asked
        token = _sending.set(request)
        try:
            yield
        finally:
            _sending.reset(token)
            self._in_flight.remove(request)
            self._askable_count -= request.can_be_asked
            self._wake()

    def for_question(self) -> Caller | None:
        own = _sending.get()
        if own:
            return own.caller if own in self._in_flight else None
        if self.is_shared:
            return None
        self._has_asked = True
        identities = {request.identity for request in self._in_flight}
        return self._in_flight[0].caller if len(identities) == 1 else None

    def for_log_message(self) -> Caller | None:
        own = _sending.get()
        if own:
            return own.caller if own in self._in_flight else None
        if self.is_shared:
            return None
        if not self._in_flight:
            past_callers = list(self._callers.values())
            return past_callers[0] if len(past_callers) == 1 else None
        if len({request.log_reader for request in self._in_flight}) > 1:
            return None
        for request in self._in_flight:
            if request.caller and request.caller.log_level:
                return request.caller
        return self._in_flight[0].caller

    def _may_have_to_wait(self, request: _Request) -> bool:
        if self.is_shared:
            return False
        if not self._has_asked and self._trial_calls <= 0:
            return False
        self._trial_calls -= request.can_be_asked
        return request.can_be_asked or self._askable_count > 0

    async def _wait_for_other_sessions(self, request: _Request) -> None:
        """A request that has waited too long is sent anyway, and a question that could be for either is refused."""
        self._waiting.append(request)
        self._askable_count += request.can_be_asked
        try:
            with anyio.move_on_after(_WAIT_SECONDS if self._has_asked else _TRIAL_WAIT_SECONDS):
                while not self.is_shared and self._is_behind_another(request):
                    await self._changed.wait()
        finally:
            self._waiting.remove(request)
            self._askable_count -= request.can_be_asked
            self._wake()

    def _is_behind_another(self, request: _Request) -> bool:
        ahead = self._in_flight + self._waiting[: self._waiting.index(request)]
        others = [other for other in ahead if other.identity != request.identity]
        return any(other.can_be_asked or request.can_be_asked for other in others)

    def _wake(self) -> None:
        if self._waiting:
            self._changed.set()
            self._changed = asyncio.Event()
