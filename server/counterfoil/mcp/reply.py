"""The response to a call on the direct lane: JSON or, once a notice or a keep-alive must go first, an event stream."""

import asyncio
from contextlib import suppress
from typing import Any

import pydantic_core
from mcp import types
from mcp.server.session import ServerSession
from starlette.types import Send

from counterfoil.jsontext import JsonObject

PING_SECONDS = 15.0  # or a proxy would take a slow call for a dead one
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"connection", b"keep-alive"),
    (b"x-accel-buffering", b"no"),
)


class Reply:
    """It has as much of the SDK's `ServerSession` as a call uses."""

    def __init__(self, request: JsonObject, send: Send) -> None:
        self.client_capabilities: types.ClientCapabilities | None = None
        self._request, self._send = request, send
        self._session: ServerSession | None = None
        self._headers: list[tuple[bytes, bytes]] = []
        self._has_started, self._is_open = False, True
        self._timer = asyncio.get_running_loop().call_later(PING_SECONDS, self._ping)
        self._pinging: asyncio.Task[None] | None = None
        self._writing = asyncio.Lock()

    def join(self, session_id: str, session: ServerSession) -> None:
        """On the old protocol, whose session has a stream for the notices that come after a result."""
        self._session, self._headers = session, [(b"mcp-session-id", session_id.encode())]

    async def report_progress(self, progress: float, total: float | None, message: str | None) -> None:
        token = self._request["params"].get("_meta", {}).get("progressToken")
        params = {"progressToken": token, "progress": progress, "total": total, "message": message}
        if token is not None:
            await self._notify("notifications/progress", {k: v for k, v in params.items() if v is not None})

    async def send_notification(self, notice: Any, related_request_id: object) -> None:
        if related_request_id is not None:
            await self._notify(notice.method, notice.params)
        elif self._session:
            await self._session.send_notification(notice)

    async def finish(self, status: int, outcome: JsonObject) -> None:
        if not self._is_open:
            return None
        data = _json({"jsonrpc": "2.0", "id": self._request["id"], **outcome})
        if self._has_started:
            return await self._stream(_event(data), is_last=True)
        self._has_started, self._is_open = True, False
        headers = [(b"content-length", b"%d" % len(data)), (b"content-type", b"application/json"), *self._headers]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        return await self._send({"type": "http.response.body", "body": data})

    def close(self) -> None:
        self._is_open = False
        self._timer.cancel()
        if self._pinging:
            self._pinging.cancel()

    async def _notify(self, method: str, params: JsonObject) -> None:
        await self._stream(_event(_json({"jsonrpc": "2.0", "method": method, "params": params})))

    def _ping(self) -> None:
        async def keep_alive() -> None:
            with suppress(OSError):  # the caller has gone
                while True:
                    await self._stream(b": ping\r\n\r\n")
                    await asyncio.sleep(PING_SECONDS)

        self._pinging = asyncio.create_task(keep_alive())

    async def _stream(self, chunk: bytes, *, is_last: bool = False) -> None:
        async with self._writing:
            if not self._is_open:
                return
            self._is_open = not is_last
            if not self._has_started:
                self._has_started = True
                headers = [*_STREAM_HEADERS, *self._headers]
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send({"type": "http.response.body", "body": chunk, "more_body": not is_last})


def _json(message: Any) -> bytes:
    # In ASCII, since some readers of an event stream end a line at U+2028.
    return pydantic_core.to_json(message, inf_nan_mode="null", ensure_ascii=True)


def _event(data: bytes) -> bytes:
    return b"event: message\r\ndata: %b\r\n\r\n" % data
