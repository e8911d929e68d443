"""A load generator that costs far less than what it loads: one kept-alive loopback connection for each caller."""

import asyncio
import itertools
import json
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import httptools
import pydantic_core

NEW, OLD = "2026-07-28", "2025-11-25"
CLIENT = {"name": "benchmark", "version": "1"}
ENVELOPE = {"io.modelcontextprotocol/protocolVersion": NEW, "io.modelcontextprotocol/clientInfo": CLIENT}
LONGEST_VISIT_SECONDS = 120


def check(holds: object, message: str) -> None:
    if not holds:
        raise SystemExit(f"The benchmark is void: {message[:1000]}")


def check_dispatched(tool: str, result: dict) -> None:
    """A refusal or a replay costs less than a call, so it must never be measured as one."""
    if result.get("isError") or result.get("_meta", {}).get("counterfoil/replayed"):
        check(False, f"{tool} was refused, failed or replayed: {result}")


class Caller(asyncio.Protocol):
    def __init__(self, port: int, token: str | None, version: str, interactive: bool) -> None:
        self._version, self._ids = version, itertools.count(1)
        self._interactive, self._capabilities = interactive, {"elicitation": {}} if interactive else {}
        self._parser = httptools.HttpResponseParser(self)
        self._head = (
            f"POST /mcp HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nContent-Type: application/json\r\n"
            f"Accept: application/json, text/event-stream\r\nMCP-Protocol-Version: {version}\r\n"
        ) + (f"Authorization: Bearer {token}\r\n" if token else "")
        self._port, self._session, self._transport, self._reply = port, "", None, None

    @classmethod
    async def connect(cls, port: int, token: str | None, version: str, interactive: bool = False) -> "Caller":
        """An `interactive` one can be asked questions, and wants progress, as an assistant with a person at it does."""
        caller = cls(port, token, version, interactive)
        await caller.reconnect()
        if version != NEW:
            hello = {"protocolVersion": version, "capabilities": caller._capabilities, "clientInfo": CLIENT}
            await caller.request("initialize", hello)
            await caller._post({"jsonrpc": "2.0", "method": "notifications/initialized"}, "")
        return caller

    async def reconnect(self) -> None:
        """A server may have closed a connection that was idle while others were visited."""
        if self._transport:
            self.close()
            await self._lost
        self._lost = (loop := asyncio.get_running_loop()).create_future()
        self._transport, _ = await loop.create_connection(lambda: self, "127.0.0.1", self._port)

    async def call(self, tool: str, arguments: dict) -> dict:
        result = await self.request("tools/call", {"name": tool, "arguments": arguments})
        check_dispatched(tool, result)
        return result

    async def request(self, method: str, params: dict) -> dict:
        headers, number = "", next(self._ids)
        meta = {"progressToken": number} if self._interactive and method == "tools/call" else {}
        if self._version == NEW:
            headers = f"Mcp-Method: {method}\r\n" + (f"Mcp-Name: {params['name']}\r\n" if "name" in params else "")
            meta |= ENVELOPE | {"io.modelcontextprotocol/clientCapabilities": self._capabilities}
        params = params | {"_meta": meta} if meta else params
        body = await self._post({"jsonrpc": "2.0", "id": number, "method": method, "params": params}, headers)
        check(self._parser.get_status_code() == 200, f"HTTP {self._parser.get_status_code()}: {body[:500]!r}")
        reply = pydantic_core.from_json(body if body[:1] == b"{" else body.rpartition(b"\ndata: ")[2].split(b"\n")[0])
        check(reply["id"] == number and "result" in reply, f"{method} got {body[:500]!r}")
        return reply["result"]

    def close(self) -> None:
        self._transport.close()

    def _post(self, message: dict, headers: str) -> asyncio.Future[bytes]:
        body = json.dumps(message).encode()
        self._chunks, self._reply = [], asyncio.get_running_loop().create_future()
        self._transport.write(
            f"{self._head}{self._session}{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body
        )
        return self._reply

    def connection_lost(self, _: Exception | None) -> None:
        self._lost.set_result(None)
        if self._reply and not self._reply.done():
            self._reply.set_exception(ConnectionError("the server hung up"))

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"mcp-session-id":
            self._session = f"Mcp-Session-Id: {value.decode()}\r\n"

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self._reply.set_result(b"".join(self._chunks))


async def visit(
    callers: list[Caller], count: int, call: Callable[[Caller], Awaitable[object]], rate: float = 0
) -> list[float]:
    """Shares `count` calls among the callers, each of which has one in flight. Returns the seconds that each took.

    With a `rate`, the calls start evenly, that many a second in all.
    """
    tickets, waits = iter(range(count)), []
    start = time.perf_counter()

    async def work(caller: Caller) -> None:
        await caller.reconnect()
        for ticket in tickets:
            if rate:
                await asyncio.sleep(start + (ticket + 1) / rate - time.perf_counter())
            began = time.perf_counter()
            await call(caller)
            waits.append(time.perf_counter() - began)

    async with asyncio.timeout(LONGEST_VISIT_SECONDS):
        await asyncio.gather(*map(work, callers))
    return waits


def cpu_seconds(pid: int) -> float:
    """Of all of a process's threads, and none of its children. This is Linux's clock_getcpuclockid."""
    return time.clock_gettime(~pid << 3 | 2)


def resident_mb(pid: int, field: str = "VmRSS") -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


async def settle(pid: int) -> None:
    """Waits for the work that a process does behind its answers."""
    for _ in range(100):
        before = cpu_seconds(pid)
        await asyncio.sleep(0.1)
        if cpu_seconds(pid) - before < 0.002:
            return
