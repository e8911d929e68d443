"""Extends uvicorn's HTTP protocol with limits on open connections, on headers, and on clients that do not read."""

import asyncio
import logging
import resource
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from counterfoil.config.model import LimitsConfig, format_size
from counterfoil.errors import Problem
from counterfoil.mcp.requests import EXCHANGE, Exchange, exchange_of
from counterfoil_admin.http.messages import refusal_response

log = logging.getLogger(__name__)

_MAX_HEAD_BYTES = 32 * 1024  # the request line and the headers
_MAX_HEADERS = 200
_MAX_PIPELINED = 16
_SPARE_CONNECTIONS = 1000  # for idle clients and health probes
_SPARE_FILES = 256  # for the database and the sources
_SLOW_READER_BYTES = 256 * 1024
_CHECKS_PER_TIMEOUT = 4

_HEAD_TOO_LARGE = Problem(
    "headers_too_large",
    f"A request's URL and headers may be {format_size(_MAX_HEAD_BYTES)}, and it may have {_MAX_HEADERS} headers.",
)
_HEAD_TOO_SLOW = Problem("request_timeout", "The request's headers came too slowly ([limits] client_timeout_seconds).")


def limited_protocol(limits: Callable[[], LimitsConfig]) -> type[asyncio.Protocol]:
    """For uvicorn's `http` setting. `limits` is a function because the config can be reloaded."""
    return cast(type[asyncio.Protocol], partial(_Connection, _OpenConnections(limits)))


class _OpenConnections:
    """Drops the oldest connection when too many are open, or when too many answers wait to be read."""

    def __init__(self, limits: Callable[[], LimitsConfig]) -> None:
        self.limits = limits
        self._max_open = _raise_file_limit(limits().requests + limits().streams + _SPARE_CONNECTIONS)
        # These dicts are ordered sets, oldest first.
        self._open: dict[_Connection, None] = {}
        self._slow_readers: dict[_Connection, None] = {}

    def add(self, connection: "_Connection") -> None:
        self._open[connection] = None
        if len(self._open) > self._max_open:
            oldest_idle = next(each for each in self._open if not each.is_serving)  # at worst, the new one
            self._drop(oldest_idle)

    def remove(self, connection: "_Connection") -> None:
        self._open.pop(connection, None)
        self.remove_slow_reader(connection)

    def add_slow_reader(self, connection: "_Connection") -> None:
        self._slow_readers[connection] = None
        unsent = sum(each.unsent for each in self._slow_readers)
        while unsent > self.limits().body_memory // 8:
            oldest = next(iter(self._slow_readers))
            if oldest is connection:
                return
            log.warning("A connection was closed: too many answers are unread ([limits] body_memory).")
            unsent -= oldest.unsent
            self._drop(oldest)

    def remove_slow_reader(self, connection: "_Connection") -> None:
        self._slow_readers.pop(connection, None)

    def _drop(self, connection: "_Connection") -> None:
        self.remove(connection)
        connection.abort()


class _JoiningTransport:
    """Sends an answer's head together with its body, if that has a known length. uvicorn writes each by itself."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._has_started = False
        self._head = b""

    def write(self, data: bytes) -> None:
        if self._head:
            self._transport.writelines((self._head, data))
            self._head = b""
        elif not self._has_started and b"\r\ncontent-length: " in data:
            self._head = data
        else:
            self._transport.write(data)
        self._has_started = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class _Connection(HttpToolsProtocol):
    def __init__(self, connections: _OpenConnections, **settings: Any) -> None:
        super().__init__(**settings)
        self._connections = connections
        self._head_bytes = 0  # counted from the last byte of a body, so that trailers are limited too
        self._is_refused = False
        self._stalled_checks = 0
        self._unsent_at_last_check = 0
        self._written_callbacks: list[Callable[[], None]] = []
        self._has_ended = False
        self._has_failed = False

    @property
    def unsent(self) -> int:
        """Bytes of an answer that the client has yet to read."""
        return self.transport.get_write_buffer_size()

    @property
    def is_serving(self) -> bool:
        has_request = self.cycle is not None and not self.cycle.response_complete
        return has_request or bool(self.unsent)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._schedule_stall_check()
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._connections.remove(self)
        super().connection_lost(exc)
        self._has_ended = True
        if exc is not None:
            self._has_failed = True
        self._run_written_callbacks()
        if self.cycle and self.cycle.disconnected:
            exchange_of(cast(Scope, self.cycle.scope)).note_hang_up()

    def abort(self) -> None:
        self._has_failed = True
        self.transport.abort()

    def once_written(self, callback: Callable[[], None]) -> None:
        """Calls back once the answer has left our buffer, and never if the connection fails first.

        This is how the MCP endpoint learns that a result was delivered.
        """
        self._written_callbacks.append(callback)
        if self._has_ended:
            self._run_written_callbacks()
        elif self.transport.is_closing():
            return  # `connection_lost` will run them
        elif self.unsent:
            self.transport.set_write_buffer_limits(0)  # so that `resume_writing` is called when nothing is left
        else:
            self._run_written_callbacks()

    def _run_written_callbacks(self) -> None:
        callbacks = self._written_callbacks
        self._written_callbacks = []
        if not self._has_failed:
            for callback in callbacks:
                callback()

    def data_received(self, data: bytes) -> None:
        """The parser is fed in pieces, so that it never holds more than the limit of a request's head."""
        while data and not self._is_refused:
            allowed = _MAX_HEAD_BYTES - self._head_bytes
            piece = data[:allowed]
            data = data[allowed:]
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self.transport.is_closing():
                return
            if self._head_bytes >= _MAX_HEAD_BYTES:
                self._refuse(_HEAD_TOO_LARGE)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) <= _MAX_HEADERS:
            HttpToolsProtocol.on_header(self, name, value)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._stalled_checks = 0
        if len(self.pipeline) >= _MAX_PIPELINED or len(self.headers) > _MAX_HEADERS:
            self._refuse(_HEAD_TOO_LARGE)
        if self._is_refused:
            return
        self._exchange = Exchange(self.once_written)
        self.scope[EXCHANGE] = self._exchange  # type: ignore[literal-required]
        super().on_headers_complete()
        if self.scope["method"] != "HEAD":  # Its answer has a length, and no body.
            self.cycle.transport = _JoiningTransport(self.transport)  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if not self._is_refused:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_refused:
            return
        super().on_message_complete()
        self._exchange.is_received = True
        if not self.pipeline:
            self.flow.resume_reading()  # A large body has paused it, and a hang-up would go unseen.

    def pause_writing(self) -> None:
        super().pause_writing()
        if self.unsent > _SLOW_READER_BYTES:
            self._connections.add_slow_reader(self)

    def resume_writing(self) -> None:
        self._stalled_checks = 0
        self._connections.remove_slow_reader(self)
        super().resume_writing()
        if self._written_callbacks and not self.transport.is_closing():
            self.transport.set_write_buffer_limits()
            self._run_written_callbacks()

    def _schedule_stall_check(self) -> None:
        """One repeating timer for each connection is cheaper than a timer for each request."""
        interval = self._connections.limits().client_timeout_seconds / _CHECKS_PER_TIMEOUT
        self._timer = self.loop.call_later(interval, self._check_for_stall)

    def _check_for_stall(self) -> None:
        """Drops a client that has neither sent a whole request nor read any of its answer within the timeout."""
        self._schedule_stall_check()
        if self._is_stalled():
            self._stalled_checks += 1
        else:
            self._stalled_checks = 0
        self._unsent_at_last_check = self.unsent
        if self._stalled_checks <= _CHECKS_PER_TIMEOUT:
            return
        if self.unsent:
            log.warning("A connection was closed: its answer was not read ([limits] client_timeout_seconds).")
        elif self._head_bytes:
            self._refuse(_HEAD_TOO_SLOW)
        self.abort()  # a graceful close would wait for the client to read

    def _is_stalled(self) -> bool:
        if self.unsent:
            return self.unsent >= self._unsent_at_last_check
        is_kept_alive = self.timeout_keep_alive_task is not None  # between requests, uvicorn's own timer applies
        return not (self.is_serving or is_kept_alive)

    def _refuse(self, problem: Problem) -> None:
        """Answers, and discards whatever else arrives. Closing at once would reset the connection, answer and all."""
        was_refused = self._is_refused
        self._is_refused = True
        if self.is_serving:
            self.abort()
            return
        if was_refused:
            return
        path = getattr(self, "url", b"").partition(b"?")[0].decode("latin-1")
        response = refusal_response(path, problem)
        headers = [*response.raw_headers, (b"connection", b"close")]
        header_lines = b"".join(b"%s: %s\r\n" % header for header in headers)
        self.transport.write(STATUS_LINE[response.status_code] + header_lines + b"\r\n" + response.body)
        self.transport.write_eof()


def _raise_file_limit(connections: int) -> int:
    """Raises the limit on open files, which often starts at 1,024. Returns how many of `connections` then fit."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = 2 * connections + _SPARE_FILES  # each connection may need another, to a source or a model
    if soft_limit == resource.RLIM_INFINITY or soft_limit >= files:
        return connections
    if hard_limit != resource.RLIM_INFINITY:
        files = min(files, hard_limit)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard_limit))
    except (OSError, ValueError):  # macOS has a lower limit than it reports
        files = soft_limit
    fitting = max(files // 2, files - _SPARE_FILES)
    if fitting >= connections:
        return connections
    log.warning("There is room for only %d connections. Raise the limit on open files (ulimit -n).", fitting)
    return fitting
