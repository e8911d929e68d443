"""Relays JSON-RPC between an assistant's stdio and the gateway's /mcp. No message is changed, or sent twice."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx2

from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject

Write = Callable[[str], Awaitable[None]]

_PARSE_ERROR = -32700
_INTERNAL_ERROR = -32603
_VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
_FINAL_ANSWERS_SECONDS = 60

# What these set up lasts for a session, so they are sent again to a gateway that has restarted.
_SESSION_SETUP_METHODS = (
    "initialize",
    "notifications/initialized",
    "logging/setLevel",
    "resources/subscribe",
    "resources/unsubscribe",
)


@dataclass(frozen=True)
class Target:
    """A running gateway, and a token for it."""

    url: str
    token: str


class _NotDelivered(Exception):
    """The gateway has gone, or has forgotten the session, so the message can safely be sent to the next one."""


class Bridge:
    def __init__(self, http: httpx2.AsyncClient, locate: Callable[[], Awaitable[Target]], write: Write) -> None:
        """`locate` finds or starts a gateway. `write` sends one message to the assistant."""
        self._http = http
        self._locate = locate
        self._write = write
        self._target: Target | None = None
        self._connecting = asyncio.Lock()
        self._session_headers: dict[str, str] = {}  # empty on the new protocol, which has no sessions
        self._session_setup: list[tuple[JsonObject, bytes]] = []
        self._input_schemas: dict[str, Any] = {}
        self._requests: dict[asyncio.Task[None], JsonObject] = {}
        self._unanswered_ids: set[str] = set()  # of the gateway's own requests, such as elicitations, as JSON
        self._notifications: asyncio.Task[None] | None = None
        self._is_closing = False

    async def run(self, lines: AsyncIterator[bytes]) -> None:
        async for line in lines:
            message = _parse(line)
            if message is None:
                await self._write_error(None, _PARSE_ERROR, "That line is not one JSON-RPC message.")
                continue
            method = message.get("method")
            if "method" not in message:
                self._unanswered_ids.discard(json.dumps(message.get("id")))
            if "id" in message and method not in (None, "initialize"):
                task = asyncio.create_task(self._forward(message, line))
                self._requests[task] = message
                task.add_done_callback(self._requests.pop)
            elif method == "notifications/cancelled" and not self._session_headers:
                self._cancel(_params(message).get("requestId"))
            else:
                await self._forward(message, line)  # in order, since what follows may depend on it
        await self._close()

    def _cancel(self, request_id: Any) -> None:
        """On the new protocol, a request is cancelled by closing its response."""
        for task, request in self._requests.items():
            if request["id"] == request_id:
                task.cancel()

    async def _forward(self, message: JsonObject, line: bytes) -> None:
        """A request always gets an answer: the gateway's, or an error that says whether it may have run."""
        try:
            if await self._deliver(message, line):
                return
            reason = "the gateway sent no answer"
        except _NotDelivered:
            reason = "the gateway cannot be reached. Nothing was sent"
        except Problem as problem:
            reason = problem.message.rstrip(".")
        except (httpx2.HTTPError, ValueError):
            reason = "the connection to the gateway broke. A call may or may not have run: check before you repeat it"
        if "id" in message and "method" in message:
            await self._write_error(message["id"], _INTERNAL_ERROR, f"Counterfoil: {reason}.")

    async def _deliver(self, message: JsonObject, line: bytes) -> bool:
        """Returns whether a response came."""
        target = await self._connect()
        try:
            is_answered = await self._post(target, message, line, self._write)
        except _NotDelivered:
            target = await self._connect(lost=target)
            is_answered = await self._post(target, message, line, self._write)
        if message.get("method") in _SESSION_SETUP_METHODS:
            self._session_setup.append((message, line))
        return is_answered

    async def _connect(self, lost: Target | None = None) -> Target:
        async def discard(_: str) -> None:
            """The assistant has already had the answers to its set-up."""

        async with self._connecting:
            if self._target is not None and self._target is not lost:
                return self._target
            self._target = None
            self._session_headers = {}
            self._unanswered_ids.clear()
            target = await self._locate()
            for message, line in self._session_setup:
                await self._post(target, message, line, discard)
            self._target = target
            return target

    async def _post(self, target: Target, message: JsonObject, line: bytes, write: Write) -> bool:
        """Sends one message, and writes out all that comes back. Returns whether a response was among it."""
        headers = self._headers(target) | self._routing_headers(message) | {"Content-Type": "application/json"}
        is_answered = False
        try:
            async with self._http.stream("POST", f"{target.url}/mcp", content=line, headers=headers) as response:
                if response.status_code == 404 and self._session_headers:
                    raise _NotDelivered
                async for text in _messages(response):
                    reply = json.loads(text)
                    if _is_refusal(reply, message):
                        raise Problem("refused", _refusal_reason(reply, response.status_code))
                    self._remember(message, reply, response)
                    await write(text)
                    if "method" in reply:
                        await self._decline_if_closing()
                    else:
                        is_answered = True
        except (httpx2.ConnectError, httpx2.ConnectTimeout):
            raise _NotDelivered from None
        if message.get("method") == "notifications/initialized":
            if self._notifications:
                self._notifications.cancel()
            self._notifications = asyncio.create_task(self._relay_notifications(target))
        return is_answered

    def _remember(self, request: JsonObject, reply: JsonObject, response: httpx2.Response) -> None:
        """Keeps what later messages need from this reply."""
        if "method" in reply and "id" in reply:
            self._unanswered_ids.add(json.dumps(reply["id"]))
        result = reply.get("result") or {}
        session_id = response.headers.get("mcp-session-id")
        if request.get("method") == "initialize" and session_id and result:
            self._session_headers = {"Mcp-Session-Id": session_id, "MCP-Protocol-Version": result["protocolVersion"]}
        elif request.get("method") == "tools/list":
            for tool in result.get("tools", ()):
                self._input_schemas[tool["name"]] = tool["inputSchema"]

    def _headers(self, target: Target) -> dict[str, str]:
        return {
            "Authorization": f"Bearer {target.token}",
            "Accept": "application/json, text/event-stream",
            **self._session_headers,
        }

    def _routing_headers(self, message: JsonObject) -> dict[str, str]:
        """The new protocol repeats parts of a request's body in headers, for proxies to route by."""
        params = _params(message)
        meta = params.get("_meta")
        if not isinstance(meta, dict) or _VERSION_KEY not in meta:
            return {}
        from mcp.shared import inbound  # slow to import, and an old-protocol client never needs it

        method = str(message.get("method"))
        headers = {
            "MCP-Protocol-Version": inbound.encode_header_value(str(meta[_VERSION_KEY])),
            "Mcp-Method": inbound.encode_header_value(method),
        }
        name_key = inbound.NAME_BEARING_METHODS.get(method)
        name = params.get(name_key) if name_key else None
        if not isinstance(name, str):
            return headers
        headers["Mcp-Name"] = inbound.encode_header_value(name)
        arguments = params.get("arguments")
        if method == "tools/call" and isinstance(arguments, dict):
            header_names = inbound.x_mcp_header_map(self._input_schemas.get(name))
            headers |= inbound.mcp_param_headers(header_names, arguments)
        return headers

    async def _relay_notifications(self, target: Target) -> None:
        """An old-protocol session gets its notifications on a GET stream."""
        while True:
            with suppress(httpx2.HTTPError):
                async with self._http.stream("GET", f"{target.url}/mcp", headers=self._headers(target)) as response:
                    if not response.is_success:
                        return  # the next request finds out why
                    async for text in _messages(response):
                        await self._write(text)
            await asyncio.sleep(1)

    async def _decline_if_closing(self) -> None:
        """Once the input has closed, nobody can answer the gateway's requests, and the calls behind them would wait."""
        while self._is_closing and self._unanswered_ids:
            request_id = json.loads(self._unanswered_ids.pop())
            reply = _error(request_id, _INTERNAL_ERROR, "The assistant has closed its connection.")
            await self._forward(reply, json.dumps(reply).encode())

    async def _write_error(self, request_id: Any, code: int, message: str) -> None:
        await self._write(json.dumps(_error(request_id, code, message)))

    async def _close(self) -> None:
        """A script that closes our input still gets the answers to what it has asked."""
        self._is_closing = True
        await self._decline_if_closing()
        pending = [task for task, request in self._requests.items() if request["method"] != "subscriptions/listen"]
        if pending:
            await asyncio.wait(pending, timeout=_FINAL_ANSWERS_SECONDS)
        for task in self._requests:
            task.cancel()
        if self._notifications:
            self._notifications.cancel()
        if self._target and self._session_headers:
            with suppress(httpx2.HTTPError):
                await self._http.delete(f"{self._target.url}/mcp", headers=self._headers(self._target), timeout=2)


def _parse(line: bytes) -> JsonObject | None:
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if isinstance(message, dict) and isinstance(_params(message), dict):
        return message
    return None


def _params(message: JsonObject) -> JsonObject:
    return message.get("params") or {}


def _error(request_id: Any, code: int, message: str) -> JsonObject:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}


async def _messages(response: httpx2.Response) -> AsyncIterator[str]:
    """Each JSON text in a response. A body that is not JSON, such as a proxy's error page, reads as `null`."""
    content_type = response.headers.get("content-type", "")
    if "text/event-stream" in content_type:
        async for event in httpx2.EventSource(response, None):
            if event.data.strip():
                yield event.data
        return
    body = await response.aread()
    if body.strip():
        yield response.text if "json" in content_type else "null"


def _is_refusal(reply: Any, request: JsonObject) -> bool:
    """Whether the request was refused over HTTP, with nothing that the assistant could match to its id."""
    if not isinstance(reply, dict) or "jsonrpc" not in reply:
        return True
    return bool(reply.get("error")) and "id" in request and reply.get("id") != request["id"]


def _refusal_reason(reply: Any, status: int) -> str:
    if isinstance(reply, dict):
        reason = reply.get("detail") or (reply.get("error") or {}).get("message")
        if reason:
            return str(reason)
    return f"the gateway answered HTTP {status}"
