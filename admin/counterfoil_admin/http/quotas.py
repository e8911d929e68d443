"""Shares request slots, sessions and memory between clients, so that no one client can take them all."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from mcp.server.streamable_http_manager import DEFAULT_SESSION_IDLE_TIMEOUT
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from counterfoil.errors import Problem

SESSION_HEADER = b"mcp-session-id"


class Quota:
    """A client may hold as much as it leaves free: half if it is alone, and a third each if there are two."""

    def __init__(self, setting: str, description: str) -> None:
        """`setting` is its key in `[limits]`. Both arguments are only for error messages."""
        self._setting = setting
        self._description = description
        self._total = 0
        self._held: dict[str, int] = {}

    def acquire(self, client: str, amount: int, limit: int) -> None:
        already_held = self._held.get(client, 0)
        free_after = limit - self._total - amount
        if already_held + amount > free_after:
            if already_held:
                raise self._refusal("rate_limited", "This client has used up its share of")
            raise self._refusal("overloaded", "The gateway has used up")
        self._held[client] = already_held + amount
        self._total += amount

    def release(self, client: str, amount: int) -> None:
        self._total -= amount
        still_held = self._held.pop(client, 0) - amount
        if still_held:
            self._held[client] = still_held

    def _refusal(self, code: str, opening: str) -> Problem:
        cause = f"{opening} {self._description} ([limits] {self._setting})."
        return Problem(code, f"{cause} Nothing was done. Try again shortly.")


@dataclass
class _Session:
    client: str
    memory: int
    """The cost of the body that opened it, which the SDK keeps for the session's life."""
    used_at: float
    requests_in_flight: int = 0
    timer: asyncio.TimerHandle | None = None


class SessionQuota:
    """Counts old-protocol MCP sessions by client. The SDK bounds only their total, which one client could take."""

    def __init__(
        self, release_memory: Callable[[str, int], None], idle_seconds: float = DEFAULT_SESSION_IDLE_TIMEOUT
    ) -> None:
        self.slots = Quota("sessions", "the room for open sessions")
        self._release_memory = release_memory
        self._idle_seconds = idle_seconds
        self._open: dict[bytes, _Session] = {}

    async def serve_opening(
        self, app: ASGIApp, scope: Scope, receive: Receive, send: Send, keep_memory: Callable[[], int]
    ) -> None:
        """Serves a request that has acquired one of `slots`. It keeps the slot only if it opens a session."""
        client = scope["auth"].client
        has_opened = False

        async def send_and_watch(message: Message) -> None:
            nonlocal has_opened
            if message.get("status") == 200:
                session_id = dict(message["headers"]).get(SESSION_HEADER)
                if session_id:
                    has_opened = True
                    self._open[session_id] = _Session(client, keep_memory(), asyncio.get_running_loop().time())
                    self._close_when_idle(session_id)
            await send(message)

        try:
            await app(scope, receive, send_and_watch)
        finally:
            if not has_opened:
                self.slots.release(client, 1)

    async def serve_within(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send, session_id: bytes) -> None:
        """Serves a request that names a session. A successful DELETE ends the session."""
        session = self._open.get(session_id)
        if not session or session.client != scope["auth"].client:
            return await app(scope, receive, send)

        async def send_and_close(message: Message) -> None:
            if message.get("status") == 200:
                self._close(session_id)
            await send(message)

        session.requests_in_flight += 1
        try:
            return await app(scope, receive, send_and_close if scope["method"] == "DELETE" else send)
        finally:
            session.requests_in_flight -= 1
            session.used_at = asyncio.get_running_loop().time()

    def _close_when_idle(self, session_id: bytes) -> None:
        """The SDK does not say when it drops an idle session, so this follows the same rule."""
        loop = asyncio.get_running_loop()
        session = self._open[session_id]
        seconds_left = self._idle_seconds
        if not session.requests_in_flight:
            seconds_left -= loop.time() - session.used_at
        if seconds_left > 0:
            session.timer = loop.call_later(seconds_left, self._close_when_idle, session_id)
        else:
            self._close(session_id)

    def _close(self, session_id: bytes) -> None:
        session = self._open.pop(session_id, None)
        if not session:
            return
        if session.timer:
            session.timer.cancel()
        self.slots.release(session.client, 1)
        self._release_memory(session.client, session.memory)
