"""Sends tool calls to a source without the SDK's session, which costs more per request than the whole call path.

The session still does the handshake, the listings, and all that a source sends unasked. `Pipe` is the fast path over
stdio, and `streamable.py` has the one over HTTP. The tests send each call both ways and compare.
"""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections import OrderedDict
from contextlib import suppress

import pydantic_core
from mcp import ConnectionClosedError, MCPError, types
from mcp.shared._error_metadata import ErrorMetadata
from mcp.shared._per_request_error import PerRequestError
from mcp.shared.dispatcher import coerce_request_id

from counterfoil.sources.base import LARGEST_MESSAGE, NotSent, OnProgress
from counterfoil.util.jsontext import JsonObject

_FIRST_ID = 1_000_000_000  # Far from the SDK's ids, which count from 1.
_OVERHEAD = 200  # The memory that a queued line takes, beside its own bytes.
_BATCH = 64 * 1024

_Reply = types.JSONRPCResponse | types.JSONRPCError


class FastPath(ABC):
    """The calls that wait for a source's answers."""

    def __init__(self) -> None:
        self._ids = itertools.count(_FIRST_ID)
        self._waiting: dict[object, asyncio.Future[JsonObject | Exception]] = {}
        self._listening: dict[object, OnProgress] = {}
        self._is_closed = False

    @abstractmethod
    async def _send_request(self, number: int, params: JsonObject, headers: dict[str, str]) -> None:
        """Its reply must come to `takes`."""

    @abstractmethod
    def _abandon(self, number: int) -> None:
        """Tells the source that the call is cancelled."""

    async def call(self, params: JsonObject, headers: dict[str, str], on_progress: OnProgress | None) -> JsonObject:
        """Raises as the SDK's session does."""
        if self._is_closed:
            raise NotSent("its connection has closed")
        number = next(self._ids)
        if on_progress:
            params = params | {"_meta": params.get("_meta", {}) | {"progressToken": number}}
            self._listening[number] = on_progress
        answered = asyncio.get_running_loop().create_future()
        self._waiting[number] = answered
        try:
            await self._send_request(number, params, headers)
            outcome = await answered
        except asyncio.CancelledError:
            self._abandon(number)
            raise
        finally:
            del self._waiting[number]
            self._listening.pop(number, None)
        if isinstance(outcome, Exception):
            raise outcome
        return dict(outcome)

    def takes(self, message: types.JSONRPCMessage, metadata: object = None) -> bool:
        """Whether the message answers one of these calls or tells of its progress. If so, the call has it."""
        if isinstance(message, types.JSONRPCNotification) and message.method == "notifications/progress":
            return self._report(message.params or {})
        if not isinstance(message, _Reply):
            return False
        # Like the SDK, it takes an id that has come back as a string.
        answered = self._waiting.get(message.id and coerce_request_id(message.id))
        if not answered:
            return False
        if not answered.done():
            answered.set_result(_outcome_of(message, metadata))
        return True

    def close(self) -> None:
        self._is_closed = True
        for answered in self._waiting.values():
            if not answered.done():
                answered.set_result(ConnectionClosedError(code=types.CONNECTION_CLOSED, message="Connection closed"))

    def _fail_if_waiting(self, number: int, reason: str) -> None:
        if not self._waiting[number].done():
            self._waiting[number].set_result(MCPError(code=types.INVALID_REQUEST, message=reason))

    def _report(self, params: JsonObject) -> bool:
        token = params.get("progressToken")
        on_progress = self._listening.get(coerce_request_id(token)) if isinstance(token, str | int) else None
        if not on_progress:
            return False
        message = params.get("message")
        with suppress(OverflowError):
            progress = _number(params.get("progress"))
            if progress is not None:
                on_progress(progress, _number(params.get("total")), message if isinstance(message, str) else None)
        return True


class Pipe(FastPath):
    """The lines that wait to be written to a program's stdin. The session's lines share the queue."""

    def __init__(self) -> None:
        super().__init__()
        self._queue: OrderedDict[int, bytes] = OrderedDict()
        self._queued_bytes = 0
        self._has_lines = asyncio.Event()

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
        batch = []
        size = 0
        while self._queue and size < _BATCH:
            oldest = next(iter(self._queue))
            line = self._withdraw(oldest)
            batch.append(line)
            size += len(line)
        return b"\n".join([*batch, b""])

    async def _send_request(self, number: int, params: JsonObject, headers: dict[str, str]) -> None:
        self.put(encoded_call(number, params), number)

    def _abandon(self, number: int) -> None:
        if number in self._queue:
            self._withdraw(number)
        else:
            self.put(_line(cancellation_of(number)))

    def _withdraw(self, key: int) -> bytes:
        line = self._queue.pop(key)
        self._queued_bytes -= len(line) + _OVERHEAD
        return line


def encoded_call(number: int, params: JsonObject) -> bytes:
    return _line({"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params})


def cancellation_of(number: int) -> JsonObject:
    about = {"requestId": number, "reason": "caller cancelled"}
    return {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": about}


def _outcome_of(reply: _Reply, metadata: object) -> JsonObject | Exception:
    """The HTTP transport reports its own failures as error replies, with the cause in their metadata."""
    if isinstance(reply, types.JSONRPCResponse):
        return reply.result
    if not isinstance(metadata, ErrorMetadata):
        return MCPError.from_error_data(reply.error)
    if isinstance(metadata.cause, PerRequestError):
        return metadata.cause
    error = metadata.error_type.from_error_data(reply.error)
    error.__cause__ = metadata.cause
    return error


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) else None


def _line(message: JsonObject) -> bytes:
    return pydantic_core.to_json(message, inf_nan_mode="null")
