"""Limits that only the HTTP server can apply: on connections, on headers, and on clients that do not read."""

import asyncio
import logging
import resource
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from counterfoil.config.limits import LimitsConfig, format_size
from counterfoil.errors import Problem
from counterfoil.mcp.requests import ONCE_WRITTEN
from counterfoil_admin.problems import refusal_response

log = logging.getLogger(__name__)

_LARGEST_HEAD, _MOST_HEADERS = 32 * 1024, 200
_MOST_PIPELINED = 16
_SPARE_CONNECTIONS = 1000  # idle ones, and probes
_OTHER_FILES = 256  # for the database and the sources
_LARGE_BACKLOG = 256 * 1024
_LOOKS = 4  # at a connection, in one timeout
_HEAD_TOO_LARGE = Problem(
    "headers_too_large",
    f"A request's URL and headers may be {format_size(_LARGEST_HEAD)}, and it may have {_MOST_HEADERS} headers.",
)
_HEAD_TOO_SLOW = Problem("request_timeout", "The request's headers came too slowly ([limits] client_timeout_seconds).")


def limited_protocol(limits: Callable[[], LimitsConfig]) -> type[asyncio.Protocol]:
    """For uvicorn's `http` setting."""
    return cast(type[asyncio.Protocol], partial(_Connection, _Connections(limits)))


class _Connections:
    def __init__(self, limits: Callable[[], LimitsConfig]) -> None:
        self.limits = limits
        self._most_open = _make_room_for(limits().requests + limits().streams + _SPARE_CONNECTIONS)
        self._open: dict[_Connection, None] = {}  # both oldest first
        self._behind: dict[_Connection, None] = {}

    def add(self, connection: "_Connection") -> None:
        self._open[connection] = None
        if len(self._open) > self._most_open:
            self._drop(next(each for each in self._open if not each.is_serving))  # at worst, the new one

    def remove(self, connection: "_Connection") -> None:
        self._open.pop(connection, None)
        self.caught_up(connection)

    def fell_behind(self, connection: "_Connection") -> None:
        self._behind[connection] = None
        unsent = sum(each.unsent for each in self._behind)
        while unsent > self.limits().body_memory // 8 and (oldest := next(iter(self._behind))) is not connection:
            log.warning("A connection was closed: too many answers are unread ([limits] body_memory).")
            unsent -= oldest.unsent
            self._drop(oldest)

    def caught_up(self, connection: "_Connection") -> None:
        self._behind.pop(connection, None)

    def _drop(self, connection: "_Connection") -> None:
        self.remove(connection)
        connection.abort()


class _Connection(HttpToolsProtocol):
    def __init__(self, peers: _Connections, **settings: Any) -> None:
        super().__init__(**settings)
        self._peers = peers
        self._head = 0  # bytes since the last that were a body's, so trailers count too
        self._is_refused = False
        self._stalls = self._last_unsent = 0
        self._once_written: list[Callable[[], None]] = []
        self._has_ended = self._has_failed = False

    @property
    def unsent(self) -> int:
        return self.transport.get_write_buffer_size()

    @property
    def is_serving(self) -> bool:
        return (self.cycle is not None and not self.cycle.response_complete) or bool(self.unsent)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._look_later()
        self._peers.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._peers.remove(self)
        super().connection_lost(exc)
        self._has_ended, self._has_failed = True, self._has_failed or exc is not None
        self._follow_up()

    def abort(self) -> None:
        self._has_failed = True
        self.transport.abort()

    def once_written(self, then: Callable[[], None]) -> None:
        """An answer waits here for the end of the loop's turn, and a large one for a reader who may never come."""
        self._once_written.append(then)
        if self._has_ended or not (self.transport.is_closing() or self.unsent):
            self._follow_up()
        elif not self.transport.is_closing():
            self.transport.set_write_buffer_limits(0)  # so that `resume_writing` tells when nothing is left

    def _follow_up(self) -> None:
        waiting, self._once_written = self._once_written, []
        for then in () if self._has_failed else waiting:
            then()

    def data_received(self, data: bytes) -> None:
        while data and not self._is_refused:
            room = _LARGEST_HEAD - self._head
            piece, data = data[:room], data[room:]
            self._head += len(piece)
            super().data_received(piece)
            if self.transport.is_closing():
                return
            if self._head >= _LARGEST_HEAD:
                self._refuse(_HEAD_TOO_LARGE)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) <= _MOST_HEADERS:
            HttpToolsProtocol.on_header(self, name, value)

    def on_headers_complete(self) -> None:
        self._head = self._stalls = 0
        if len(self.pipeline) >= _MOST_PIPELINED or len(self.headers) > _MOST_HEADERS:
            self._refuse(_HEAD_TOO_LARGE)
        if not self._is_refused:
            cast(Scope, self.scope)[ONCE_WRITTEN] = self.once_written
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head = 0
        if not self._is_refused:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._is_refused:
            super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        if self.unsent > _LARGE_BACKLOG:
            self._peers.fell_behind(self)

    def resume_writing(self) -> None:
        self._stalls = 0
        self._peers.caught_up(self)
        super().resume_writing()
        if self._once_written and not self.transport.is_closing():
            self.transport.set_write_buffer_limits()
            self._follow_up()

    def _look_later(self) -> None:
        """One timer for the connection's life is cheaper than one for each request."""
        self._timer = self.loop.call_later(self._peers.limits().client_timeout_seconds / _LOOKS, self._look)

    def _look(self) -> None:
        self._look_later()
        unsent, before = self.unsent, self._last_unsent
        is_idle = self.timeout_keep_alive_task is not None  # then uvicorn's timer is running
        is_stalled = unsent >= before if unsent else not (self.is_serving or is_idle)
        self._stalls, self._last_unsent = self._stalls + 1 if is_stalled else 0, unsent
        if self._stalls > _LOOKS:
            if unsent:
                log.warning("A connection was closed: its answer was not read ([limits] client_timeout_seconds).")
            elif self._head:
                self._refuse(_HEAD_TOO_SLOW)
            self.abort()  # closing would wait for the client to read

    def _refuse(self, problem: Problem) -> None:
        """What else comes is dropped. To close at once would reset the connection, and lose the answer."""
        was_refused, self._is_refused = self._is_refused, True
        if self.is_serving:
            self.abort()
        elif not was_refused:
            response = refusal_response(getattr(self, "url", b"").partition(b"?")[0].decode("latin-1"), problem)
            head = b"".join(b"%s: %s\r\n" % pair for pair in [*response.raw_headers, (b"connection", b"close")])
            self.transport.write(STATUS_LINE[response.status_code] + head + b"\r\n" + response.body)
            self.transport.write_eof()


def _make_room_for(connections: int) -> int:
    """How many there is room for. A process often starts with leave to open 1,024 files, and may raise that."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * connections + _OTHER_FILES  # each may have another, to a source or a model
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return connections
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    except (OSError, ValueError):  # macOS has a lower limit than it reports
        allowed = soft
    if (room := max(allowed // 2, allowed - _OTHER_FILES)) < connections:
        log.warning("There is room for only %d connections. Raise the limit on open files (ulimit -n).", room)
    return min(room, connections)
