"""Middleware that admits a request only if there is a free slot for it, and memory for its body."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable

from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from counterfoil.config.model import LimitsConfig, format_size
from counterfoil.errors import Problem
from counterfoil.mcp.requests import SESSION_ID, Exchange, exchange_of, headers_of
from counterfoil.node import Node
from counterfoil_admin.gc_tuning import SizeTrigger
from counterfoil_admin.http.messages import refusal_response, replay_body
from counterfoil_admin.http.quotas import Quota, SessionQuota
from counterfoil_admin.http.urls import MCP_PATHS, PROBE_PATHS, is_chat, is_page

ErrorPage = Callable[[Request, Problem], Awaitable[Response]]

_MAX_FORM_BYTES = 256 * 1024
_MAX_UNAUTHENTICATED_BYTES = 16 * 1024
_MIN_BYTES_PER_SECOND = 64 * 1024  # a body that keeps up this rate is given more time than the timeout

# What a body costs in memory while it is parsed, masked, digested, stored and sent on. These are measured peaks.
_COST_PER_BYTE = 12
_COST_PER_VALUE = 128
_COST_PER_CONTAINER = 512

_LARGE_COST = 1024 * 1024
_HOLD_AFTER_DISCONNECT_SECONDS = 60  # a tool's default timeout
_OLD_PROTOCOL_VERSIONS = (None, *HANDSHAKE_PROTOCOL_VERSIONS)
_JSON_RPC_RESPONSE_EVENT = re.compile(rb'^data: ?\{[^{]*"(result|error)":', re.MULTILINE)


class _Reservation:
    """One request's share of `[limits] body_memory`."""

    __slots__ = ("_memory", "client", "held", "total")

    def __init__(self, memory: Quota, client: str) -> None:
        self._memory = memory
        self.client = client
        self.held = 0
        self.total = 0  # includes what has been transferred

    def add(self, cost: int, limits: LimitsConfig) -> None:
        if 2 * (self.held + cost) > limits.body_memory:  # more than any client may hold, so a retry would not help
            raise Problem(
                "too_large",
                "The request's body is too long, or holds too many values, to be handled in half of "
                f"{format_size(limits.body_memory)} ([limits] body_memory). Nothing was done.",
            )
        self._memory.acquire(self.client, cost, limits.body_memory)
        self.held += cost
        self.total += cost

    def transfer(self) -> int:
        """Hands the memory to something that outlives the request, which must then release it."""
        held = self.held
        self.held = 0
        return held

    def release(self) -> None:
        self._memory.release(self.client, self.transfer())


class RequestLimits:
    """It runs after authentication, so it knows the client. Callers with no credentials count as one client."""

    def __init__(self, app: ASGIApp, node: Node, error_page: ErrorPage) -> None:
        self._app = app
        self._node = node
        self._error_page = error_page
        self._requests = Quota("requests", "the room for requests at one time")
        self._streams = Quota("streams", "the room for streams of notices")
        self._memory = Quota("body_memory", "the memory for request bodies")
        self._sessions = SessionQuota(self._memory.release)
        self._collector = SizeTrigger()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in PROBE_PATHS:
            return await self._app(scope, receive, send)
        limits = self._node.loaded.config.limits
        headers = headers_of(scope)
        principal = scope.get("auth")
        client = principal.client if principal else ""

        slots = self._requests
        slot_limit = limits.requests
        asks_for_stream = scope["method"] == "GET" or headers.get("mcp-method") == "subscriptions/listen"
        if asks_for_stream and scope["path"] in MCP_PATHS:
            slots = self._streams
            slot_limit = limits.streams
        try:
            slots.acquire(client, 1, slot_limit)
        except Problem as problem:
            return await self._refuse(problem, scope, receive, send)

        reservation = _Reservation(self._memory, client)
        try:
            await self._serve(scope, receive, send, headers, reservation, limits)
        finally:
            slots.release(client, 1)
            self._collector.add(reservation.total, limits.body_memory // 4)
            reservation.release()

    async def _serve(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        headers: dict[str, str],
        reservation: _Reservation,
        limits: LimitsConfig,
    ) -> None:
        is_mcp = scope["path"] in MCP_PATHS
        has_sessions = is_mcp and headers.get("mcp-protocol-version") in _OLD_PROTOCOL_VERSIONS
        session_id = headers.get(SESSION_ID)
        declared_size = int(headers.get("content-length", 0))
        try:
            if declared_size or "transfer-encoding" in headers:
                body = await _read_body(scope, receive, declared_size, reservation, limits)
                receive = replay_body(body, receive)
            if has_sessions and session_id is None:
                self._sessions.slots.acquire(reservation.client, 1, limits.sessions)
        except Problem as problem:
            return await self._refuse(problem, scope, receive, send)
        except ClientDisconnect:
            return None

        if is_mcp and reservation.held > _LARGE_COST:
            send = self._hold_after_disconnect(reservation, exchange_of(scope), send)
        if not has_sessions:
            return await self._app(scope, receive, send)
        if session_id is None:
            return await self._sessions.serve_opening(self._app, scope, receive, send, reservation.transfer)
        return await self._sessions.serve_within(self._app, scope, receive, send, session_id.encode("latin-1"))

    def _hold_after_disconnect(self, reservation: _Reservation, exchange: Exchange, send: Send) -> Send:
        """A call may run on after its caller has hung up, so hanging up must not free its memory for another."""
        is_answered = False

        def hold() -> None:
            if not is_answered:
                held = reservation.transfer()
                loop = asyncio.get_running_loop()
                loop.call_later(_HOLD_AFTER_DISCONNECT_SECONDS, self._memory.release, reservation.client, held)

        async def send_and_watch(message: Message) -> None:
            nonlocal is_answered
            is_answered = is_answered or _is_answer(message)
            await send(message)

        exchange.on_hang_up(hold)
        return send_and_watch

    async def _refuse(self, problem: Problem, scope: Scope, receive: Receive, send: Send) -> None:
        if is_page(scope["path"]):
            response = await self._error_page(Request(scope), problem)
        else:
            response = refusal_response(scope["path"], problem)
        # Only a slow client is cut off. Any other would miss the answer if the connection closed while it was sending.
        if problem.code == "request_timeout":
            response.headers["Connection"] = "close"
        elif problem.code != "too_large":
            response.headers["Retry-After"] = "1"
        await response(scope, receive, send)


def _is_answer(message: Message) -> bool:
    """Whether this carries a call's result. A client need not read an event stream any further."""
    if message["type"] != "http.response.body":
        return False
    if not message.get("more_body"):
        return True
    return _JSON_RPC_RESPONSE_EVENT.search(message.get("body", b""), 0, 512) is not None


async def _read_body(
    scope: Scope, receive: Receive, declared_size: int, reservation: _Reservation, limits: LimitsConfig
) -> bytes:
    """A body with a Content-Length is refused, or given its memory, before any of it is read."""
    max_size, setting = _max_body_size(scope["path"], reservation.client, limits)
    if declared_size > max_size:
        raise _too_large(max_size, setting)
    reservation.add(declared_size * _COST_PER_BYTE, limits)

    chunks = []
    size = 0
    exchange = exchange_of(scope)
    deadline = time.monotonic() + limits.client_timeout_seconds
    while True:
        if exchange.is_received:
            message = await receive()
        else:
            message = await _receive_by(deadline + size / _MIN_BYTES_PER_SECOND, receive)
        if message["type"] != "http.request":
            raise ClientDisconnect
        chunk = message.get("body", b"")
        chunks.append(chunk)
        size += len(chunk)
        if size > max_size:
            raise _too_large(max_size, setting)
        cost = _cost_of_structure(chunk)
        if not declared_size:
            cost += len(chunk) * _COST_PER_BYTE
        reservation.add(cost, limits)
        if not message.get("more_body"):
            return b"".join(chunks)


async def _receive_by(deadline: float, receive: Receive) -> Message:
    try:
        async with asyncio.timeout(deadline - time.monotonic()):
            return await receive()
    except TimeoutError:
        reason = "The request's body came too slowly ([limits] client_timeout_seconds). Nothing was done."
        raise Problem("request_timeout", reason) from None


def _max_body_size(path: str, client: str, limits: LimitsConfig) -> tuple[int, str | None]:
    """The size in bytes, and its key in `[limits]` unless it is fixed."""
    if is_page(path):
        return _MAX_FORM_BYTES, None
    if not client:
        return _MAX_UNAUTHENTICATED_BYTES, None
    if is_chat(path):
        return limits.chat_body, "chat_body"
    return limits.body, "body"


def _too_large(max_size: int, setting: str | None) -> Problem:
    limit = format_size(max_size)
    if setting:
        limit += f" ([limits] {setting})"
    return Problem("too_large", f"The request's body is larger than {limit}. Nothing was done.")


def _cost_of_structure(text: bytes) -> int:
    """Once parsed, `{}` is a hundred times its text. JSON inside a string counts too, since masking parses it."""
    values = text.count(b",")
    containers = text.count(b"{") + text.count(b"[")
    return _COST_PER_VALUE * values + _COST_PER_CONTAINER * containers
