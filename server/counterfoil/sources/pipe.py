"""What is on its way to a stdio source, and the calls that wait for its answer without the SDK in between.

The SDK's session spends more on a request than the whole call path does. It still holds the connection: the handshake,
listings, and all that a source says unasked.
"""

import asyncio
import itertools
from collections import OrderedDict
from contextlib import suppress

import pydantic_core
from mcp import ConnectionClosedError, MCPError, types
from mcp.shared.dispatcher import coerce_request_id

from counterfoil.sources.base import LARGEST_MESSAGE, NotSent, OnProgress
from counterfoil.util.jsontext import JsonObject

_FIRST_ID = 1_000_000_000  # clear of the SDK's, which count from 1
_OVERHEAD = 200  # the bytes that a queued line takes besides its own
_BATCH = 64 * 1024

_Reply = types.JSONRPCResponse | types.JSONRPCError


class Pipe:
    def __init__(self) -> None:
        self._ids = itertools.count(_FIRST_ID)
        self._queue: OrderedDict[int, bytes] = OrderedDict()
        self._queued_bytes = 0
        self._has_lines = asyncio.Event()
        self._waiting: dict[object, asyncio.Future[_Reply | None]] = {}
        self._listening: dict[object, OnProgress] = {}
        self._is_closed = False

    @property
    def is_full(self) -> bool:
        return self._queued_bytes >= LARGEST_MESSAGE

    def put(self, line: bytes, key: int | None = None) -> None:
        """Drops the line if the source has stopped reading. A request looks at `is_full` first."""
        if not self.is_full:
            self._queue[key or -next(self._ids)] = line
            self._queued_bytes += len(line) + _OVERHEAD
            self._has_lines.set()

    async def outgoing(self) -> bytes:
        """The next lines, to go in one write."""
        while not self._queue:
            self._has_lines.clear()
            await self._has_lines.wait()
        batch, size = [], 0
        while self._queue and size < _BATCH:
            batch.append(line := self._withdraw(next(iter(self._queue))))
            size += len(line)
        return b"\n".join([*batch, b""])

    async def request(self, method: str, params: JsonObject, on_progress: OnProgress | None = None) -> JsonObject:
        """Raises as the SDK's session does."""
        if self._is_closed:
            raise NotSent("its connection has closed")
        number = next(self._ids)
        if on_progress:
            params = params | {"_meta": params.get("_meta", {}) | {"progressToken": number}}
            self._listening[number] = on_progress
        self.put(_line({"jsonrpc": "2.0", "id": number, "method": method, "params": params}), number)
        self._waiting[number] = answered = asyncio.get_running_loop().create_future()
        try:
            reply = await answered
        except asyncio.CancelledError:
            if number in self._queue:
                self._withdraw(number)
            else:
                about = {"requestId": number, "reason": "caller cancelled"}
                self.put(_line({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": about}))
            raise
        finally:
            del self._waiting[number]
            self._listening.pop(number, None)
        if reply is None:
            raise ConnectionClosedError(code=types.CONNECTION_CLOSED, message="Connection closed")
        if isinstance(reply, types.JSONRPCError):
            raise MCPError.from_error_data(reply.error)
        return dict(reply.result)

    def takes(self, message: types.JSONRPCMessage) -> bool:
        """Whether the message answers one of these requests or tells of its progress. If so, the request has it."""
        if isinstance(message, types.JSONRPCNotification) and message.method == "notifications/progress":
            return self._report(message.params or {})
        if not isinstance(message, _Reply):
            return False
        # Like the SDK, it takes an id that has come back as a string.
        if not (answered := self._waiting.get(message.id and coerce_request_id(message.id))):
            return False
        if not answered.done():
            answered.set_result(message)
        return True

    def close(self) -> None:
        self._is_closed = True
        for answered in self._waiting.values():
            if not answered.done():
                answered.set_result(None)

    def _report(self, params: JsonObject) -> bool:
        token, progress, total, text = map(params.get, ("progressToken", "progress", "total", "message"))
        if not (isinstance(token, str | int) and (on_progress := self._listening.get(coerce_request_id(token)))):
            return False
        with suppress(OverflowError):
            if (done := _number(progress)) is not None:
                on_progress(done, _number(total), text if isinstance(text, str) else None)
        return True

    def _withdraw(self, key: int) -> bytes:
        line = self._queue.pop(key)
        self._queued_bytes -= len(line) + _OVERHEAD
        return line


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) else None


def _line(message: JsonObject) -> bytes:
    return pydantic_core.to_json(message, inf_nan_mode="null")
