"""Carries JSON-RPC between an assistant's pipes and /mcp. Messages cross as they are, and none is sent twice."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx2

from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject

_VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
_LASTING = (
    "initialize",
    "notifications/initialized",
    "logging/setLevel",
    "resources/subscribe",
    "resources/unsubscribe",
)
_LAST_ANSWERS_SECONDS = 60


@dataclass(frozen=True)
class Target:
    url: str
    token: str


class _NeverArrived(Exception):
    """The gateway has gone, or has forgotten the session, so the message can safely go to its successor."""


class Bridge:
    def __init__(
        self, http: httpx2.AsyncClient, locate: Callable[[], Awaitable[Target]], write: Callable[[str], Awaitable[None]]
    ) -> None:
        self._http, self._locate, self._write = http, locate, write
        self._target: Target | None = None
        self._session: dict[str, str] = {}
        self._set_up: list[tuple[JsonObject, bytes]] = []
        """What a new session must be told again."""
        self._schemas: dict[str, Any] = {}
        self._requests: dict[asyncio.Task[None], JsonObject] = {}
        self._questions: set[str] = set()
        """The ids of the gateway's requests that the assistant has yet to answer, as JSON."""
        self._is_closing = False
        self._listening: asyncio.Task[None] | None = None
        self._connecting = asyncio.Lock()

    async def run(self, lines: AsyncIterator[bytes]) -> None:
        async for line in lines:
            try:
                message = json.loads(line)
                if not isinstance(message, dict) or not isinstance(message.get("params") or {}, dict):
                    raise ValueError("not an object")
            except (ValueError, RecursionError):
                await self._refuse(None, -32700, "That line is not one JSON-RPC message.")
                continue
            if "method" not in message:
                self._questions.discard(json.dumps(message.get("id")))
            if "id" in message and message.get("method") not in (None, "initialize"):
                self._requests[task := asyncio.create_task(self._forward(message, line))] = message
                task.add_done_callback(self._requests.pop)
            elif not self._cancels(message):
                await self._forward(message, line)  # in order, as what follows may depend on it
        await self._close()

    def _cancels(self, message: JsonObject) -> bool:
        """On the new protocol, a request is cancelled by closing its response."""
        if message.get("method") != "notifications/cancelled" or self._session:
            return False
        for task, request in self._requests.items():
            if request["id"] == (message.get("params") or {}).get("requestId"):
                task.cancel()
        return True

    async def _forward(self, message: JsonObject, line: bytes) -> None:
        expects_answer, fault = "id" in message and "method" in message, "the gateway sent no answer"
        try:
            target = await self._connect(None)
            try:
                expects_answer &= not await self._post(target, message, line, self._write)
            except _NeverArrived:
                expects_answer &= not await self._post(await self._connect(target), message, line, self._write)
            if message.get("method") in _LASTING:
                self._set_up.append((message, line))
        except _NeverArrived:
            fault = "the gateway cannot be reached. Nothing was sent"
        except Problem as problem:
            fault = problem.message.rstrip(".")
        except (httpx2.HTTPError, ValueError):
            fault = "the connection to the gateway broke. A call may or may not have run: check before you repeat it"
        if expects_answer:
            await self._refuse(message["id"], -32603, f"Counterfoil: {fault}.")

    async def _connect(self, lost: Target | None) -> Target:
        async def discard(_: str) -> None:
            """The assistant has had these answers."""

        async with self._connecting:
            if self._target is None or self._target is lost:
                self._target, self._session = None, {}
                self._questions.clear()
                target = await self._locate()
                for message, line in self._set_up:
                    await self._post(target, message, line, discard)
                self._target = target
            return self._target

    async def _post(
        self, target: Target, message: JsonObject, line: bytes, write: Callable[[str], Awaitable[None]]
    ) -> bool:
        """Returns whether a response came."""
        headers = self._headers(target) | self._routing(message) | {"Content-Type": "application/json"}
        answered = False
        try:
            async with self._http.stream("POST", f"{target.url}/mcp", content=line, headers=headers) as response:
                if response.status_code == 404 and self._session:
                    raise _NeverArrived
                async for text in _messages(response):
                    reply = json.loads(text)
                    if (
                        not isinstance(reply, dict)
                        or "jsonrpc" not in reply
                        or (reply.get("error") and "id" in message and reply.get("id") != message["id"])
                    ):
                        raise Problem("refused", _reason(reply, response.status_code))
                    answered |= "method" not in reply
                    self._learn(message, reply.get("result") or {}, response)
                    if "method" in reply and "id" in reply:
                        self._questions.add(json.dumps(reply["id"]))
                    await write(text)
                    if "method" in reply:
                        await self._decline_questions()
        except (httpx2.ConnectError, httpx2.ConnectTimeout):
            raise _NeverArrived from None
        if message.get("method") == "notifications/initialized":
            if self._listening:
                self._listening.cancel()
            self._listening = asyncio.create_task(self._listen(target))
        return answered

    async def _decline_questions(self) -> None:
        """Nobody can answer once the input has closed, and the calls that asked would wait."""
        while self._is_closing and self._questions:
            error = {"code": -32603, "message": "The assistant has closed its connection."}
            reply = {"jsonrpc": "2.0", "id": json.loads(self._questions.pop()), "error": error}
            await self._forward(reply, json.dumps(reply).encode())

    def _learn(self, request: JsonObject, result: JsonObject, response: httpx2.Response) -> None:
        if request.get("method") == "initialize" and (session := response.headers.get("mcp-session-id")) and result:
            self._session = {"Mcp-Session-Id": session, "MCP-Protocol-Version": result["protocolVersion"]}
        elif request.get("method") == "tools/list":
            self._schemas |= {tool["name"]: tool["inputSchema"] for tool in result.get("tools", ())}

    def _headers(self, target: Target) -> dict[str, str]:
        return {
            "Authorization": f"Bearer {target.token}",
            "Accept": "application/json, text/event-stream",
            **self._session,
        }

    def _routing(self, message: JsonObject) -> dict[str, str]:
        """The headers in which the new protocol repeats its body."""
        params, method = message.get("params") or {}, str(message.get("method"))
        if not isinstance(meta := params.get("_meta"), dict) or _VERSION_KEY not in meta:
            return {}
        from mcp.shared import inbound  # slow to import, and an old client never needs it

        headers = {"MCP-Protocol-Version": inbound.encode_header_value(str(meta[_VERSION_KEY]))}
        headers["Mcp-Method"] = inbound.encode_header_value(method)
        if isinstance(name := params.get(inbound.NAME_BEARING_METHODS.get(method)), str):
            headers["Mcp-Name"] = inbound.encode_header_value(name)
            if method == "tools/call" and isinstance(arguments := params.get("arguments"), dict):
                headers |= inbound.mcp_param_headers(inbound.x_mcp_header_map(self._schemas.get(name)), arguments)
        return headers

    async def _listen(self, target: Target) -> None:
        """An old session's notices."""
        while True:
            with suppress(httpx2.HTTPError):
                async with self._http.stream("GET", f"{target.url}/mcp", headers=self._headers(target)) as response:
                    if not response.is_success:
                        return  # the next request finds out why
                    async for text in _messages(response):
                        await self._write(text)
            await asyncio.sleep(1)

    async def _refuse(self, request_id: Any, code: int, message: str) -> None:
        await self._write(json.dumps({"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}))

    async def _close(self) -> None:
        """A script that closes our input still gets the answers to what it has asked."""
        self._is_closing = True
        await self._decline_questions()
        if due := [task for task, request in self._requests.items() if request["method"] != "subscriptions/listen"]:
            await asyncio.wait(due, timeout=_LAST_ANSWERS_SECONDS)
        for task in filter(None, [*self._requests, self._listening]):
            task.cancel()
        if self._target and self._session:
            with suppress(httpx2.HTTPError):
                await self._http.delete(f"{self._target.url}/mcp", headers=self._headers(self._target), timeout=2)


async def _messages(response: httpx2.Response) -> AsyncIterator[str]:
    if "text/event-stream" in response.headers.get("content-type", ""):
        async for event in httpx2.EventSource(response, None):
            if event.data.strip():
                yield event.data
    elif (await response.aread()).strip():
        yield response.text if "json" in response.headers.get("content-type", "") else "null"


def _reason(reply: Any, status: int) -> str:
    said = reply.get("detail") or (reply.get("error") or {}).get("message") if isinstance(reply, dict) else None
    return str(said or f"the gateway answered HTTP {status}")
