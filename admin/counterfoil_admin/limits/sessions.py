"""Counts old-protocol sessions by client. The SDK bounds only their total, which one client could take."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from mcp.server.streamable_http_manager import DEFAULT_SESSION_IDLE_TIMEOUT
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from counterfoil_admin.limits.room import Room

SESSION_HEADER = b"mcp-session-id"


@dataclass
class _Session:
    client: str
    cost: int
    """Of the body that opened it, which the SDK keeps."""
    used_at: float
    requests: int = 0
    timer: asyncio.TimerHandle | None = None


class Sessions:
    def __init__(self, give_back_memory: Callable[[str, int], None], idle: float = DEFAULT_SESSION_IDLE_TIMEOUT):
        self.room = Room("sessions", "the room for open sessions")
        self._give_back_memory = give_back_memory
        self._idle = idle
        self._open: dict[bytes, _Session] = {}

    async def serve_opening(
        self, app: ASGIApp, scope: Scope, receive: Receive, send: Send, keep_memory: Callable[[], int]
    ) -> None:
        """For a request that has taken a place in `room`. It keeps the place only if it opens a session."""
        client, opened = scope["auth"].client, False

        async def send_watched(message: Message) -> None:
            nonlocal opened
            if message.get("status") == 200 and (key := dict(message["headers"]).get(SESSION_HEADER)):
                opened, self._open[key] = True, _Session(client, keep_memory(), asyncio.get_running_loop().time())
                self._expire(key)
            await send(message)

        try:
            await app(scope, receive, send_watched)
        finally:
            if not opened:
                self.room.give_back(client, 1)

    async def serve_within(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send, key: bytes) -> None:
        if not (session := self._open.get(key)) or session.client != scope["auth"].client:
            return await app(scope, receive, send)

        async def send_watched(message: Message) -> None:
            if message.get("status") == 200:
                self._close(key)
            await send(message)

        session.requests += 1
        try:
            return await app(scope, receive, send_watched if scope["method"] == "DELETE" else send)
        finally:
            session.requests -= 1
            session.used_at = asyncio.get_running_loop().time()

    def _expire(self, key: bytes) -> None:
        """By the SDK's rule."""
        loop, session = asyncio.get_running_loop(), self._open[key]
        left = self._idle if session.requests else session.used_at + self._idle - loop.time()
        if left > 0:
            session.timer = loop.call_later(left, self._expire, key)
        else:
            self._close(key)

    def _close(self, key: bytes) -> None:
        if session := self._open.pop(key, None):
            if session.timer:
                session.timer.cancel()
            self.room.give_back(session.client, 1)
            self._give_back_memory(session.client, session.cost)
