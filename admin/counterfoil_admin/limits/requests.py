"""Admits a request if there is room for it and for its body. Every call passes here, so it does little."""

import asyncio
import re

from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from counterfoil.config.limits import LimitsConfig
from counterfoil.errors import Problem
from counterfoil.node import Node
from counterfoil_admin.bodies import replaying
from counterfoil_admin.console.pages import render_error
from counterfoil_admin.garbage import Heap
from counterfoil_admin.limits import sizes
from counterfoil_admin.limits.room import Room
from counterfoil_admin.limits.sessions import SESSION_HEADER, Sessions
from counterfoil_admin.oauth.gate import MCP_PATHS
from counterfoil_admin.problems import is_page, refusal_response, status_of

_PROBES = ("/healthz", "/readyz")
_OLD_VERSIONS = (None, *(version.encode() for version in HANDSHAKE_PROTOCOL_VERSIONS))
_SLOWEST = 64 * 1024  # bytes a second, on top of the timeout
_COSTLY = 1024 * 1024
_ABANDONED_SECONDS = 60  # a tool's default timeout
_RESPONSE = re.compile(rb'^data: ?\{[^{]*"(result|error)":', re.MULTILINE)


class _Claim:
    """One request's part of the memory."""

    __slots__ = ("_cost", "_memory", "client", "spent")

    def __init__(self, memory: Room, client: str) -> None:
        self._memory, self.client, self._cost = memory, client, 0
        self.spent = 0
        """With what has been handed over."""

    @property
    def is_costly(self) -> bool:
        return self._cost > _COSTLY

    def add(self, cost: int, limits: LimitsConfig) -> None:
        if 2 * (self._cost + cost) > limits.body_memory:
            raise sizes.too_costly(limits)  # waiting would not help
        self._memory.take(self.client, cost, limits.body_memory)
        self._cost += cost
        self.spent += cost

    def hand_over(self) -> int:
        """To something that outlives the request, and will give it back."""
        cost, self._cost = self._cost, 0
        return cost

    def end(self) -> None:
        self._memory.give_back(self.client, self.hand_over())


class RequestLimits:
    """Middleware behind the gate. Callers with no credentials count as one client."""

    def __init__(self, app: ASGIApp, node: Node) -> None:
        self._app = app
        self._node = node
        self._requests = Room("requests", "the room for requests at one time")
        self._streams = Room("streams", "the room for streams of notices")
        self._memory = Room("body_memory", "the memory for request bodies")
        self._sessions = Sessions(self._memory.give_back)
        self._garbage = Heap()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _PROBES:
            return await self._app(scope, receive, send)
        limits, headers = self._node.loaded.config.limits, dict(reversed(scope["headers"]))  # the first of each
        client = principal.client if (principal := scope.get("auth")) else ""
        is_mcp = scope["path"] in MCP_PATHS
        listens = is_mcp and (scope["method"] == "GET" or headers.get(b"mcp-method") == b"subscriptions/listen")
        is_old = is_mcp and headers.get(b"mcp-protocol-version") in _OLD_VERSIONS
        session = headers.get(SESSION_HEADER) if is_old else None
        room, claim = self._streams if listens else self._requests, _Claim(self._memory, client)
        try:
            room.take(client, 1, limits.streams if listens else limits.requests)
        except Problem as problem:
            return await (await _refusal(scope, problem))(scope, receive, send)
        try:
            try:
                if (length := int(headers.get(b"content-length", 0))) or b"transfer-encoding" in headers:
                    receive = replaying(await _read(scope["path"], receive, length, claim, limits), receive)
                if is_old and session is None:
                    self._sessions.room.take(client, 1, limits.sessions)
            except Problem as problem:
                return await (await _refusal(scope, problem))(scope, receive, send)
            except ClientDisconnect:
                return None
            if is_mcp and claim.is_costly:
                receive, send = self._charging_for_hang_up(claim, receive, send)
            if not is_old:
                return await self._app(scope, receive, send)
            if session is None:
                return await self._sessions.serve_opening(self._app, scope, receive, send, claim.hand_over)
            return await self._sessions.serve_within(self._app, scope, receive, send, session)
        finally:
            room.give_back(client, 1)
            self._garbage.add(claim.spent, limits.body_memory // 4)
            claim.end()

    def _charging_for_hang_up(self, claim: _Claim, receive: Receive, send: Send) -> tuple[Receive, Send]:
        """A call may go on without its caller, so hanging up must not free the room for another as large."""
        is_answered = False

        async def receive_watched() -> Message:
            message = await receive()
            if message["type"] == "http.disconnect" and not is_answered:
                loop = asyncio.get_running_loop()
                loop.call_later(_ABANDONED_SECONDS, self._memory.give_back, claim.client, claim.hand_over())
            return message

        async def send_watched(message: Message) -> None:
            nonlocal is_answered
            is_answered = is_answered or _ends_call(message)
            await send(message)

        return receive_watched, send_watched


def _ends_call(message: Message) -> bool:
    """A client need not read an event stream past the result."""
    if message["type"] != "http.response.body":
        return False
    return not message.get("more_body") or _RESPONSE.search(message.get("body", b""), 0, 512) is not None


async def _read(path: str, receive: Receive, declared: int, claim: _Claim, limits: LimitsConfig) -> bytes:
    """A declared length is refused, or given its room, before any of the body is read."""
    largest, key = sizes.largest_body(path, claim.client, limits)
    if declared > largest:
        raise sizes.too_large(largest, key)
    claim.add(declared * sizes.PER_BYTE, limits)
    chunks, size = [], 0
    deadline = asyncio.get_running_loop().time() + limits.client_timeout_seconds
    try:
        async with asyncio.timeout_at(deadline) as timeout:
            while (message := await receive())["type"] == "http.request":
                chunks.append(chunk := message.get("body", b""))
                if (size := size + len(chunk)) > largest:
                    raise sizes.too_large(largest, key)
                claim.add(sizes.cost_of_structure(chunk) + (0 if declared else len(chunk) * sizes.PER_BYTE), limits)
                if not message.get("more_body"):
                    return b"".join(chunks)
                timeout.reschedule(deadline + size / _SLOWEST)
    except TimeoutError:
        why = "The request's body came too slowly ([limits] client_timeout_seconds). Nothing was done."
        raise Problem("request_timeout", why) from None
    raise ClientDisconnect


async def _refusal(scope: Scope, problem: Problem) -> Response:
    if is_page(scope["path"]):
        response = await render_error(Request(scope), "That did not work", problem.message, status_of(problem))
    else:
        response = refusal_response(scope["path"], problem)
    # Otherwise the rest of the body is dropped as it comes: a client that is cut off in mid-send never sees why.
    if problem.code == "request_timeout":
        response.headers["Connection"] = "close"
    elif problem.code != "too_large":
        response.headers["Retry-After"] = "1"
    return response
