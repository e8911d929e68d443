"""/v1/chat/completions and /v1/models: the HTTP side of chat, with streaming. The loop is in `counterfoil.chat`."""

import asyncio
import logging

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from counterfoil.chat.dialects.base import Dialect
from counterfoil.chat.dialects.chat_completions import ChatCompletions, write_model
from counterfoil.chat.request import ChatError
from counterfoil.errors import Problem
from counterfoil.node import Node
from counterfoil.util.files import header_text
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.http.messages import (
    INTERNAL_ERROR,
    chat_error_response,
    chat_status_of,
    json_response,
    read_json,
)
from counterfoil_admin.oauth.middleware import ScopedRoute

log = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 1
_FIRST_CHUNK_SECONDS = 3  # the stream opens this late at most, so that a provider's quick refusal can set our status
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


def chat_routes(node: Node) -> list[Route]:
    async def list_models(_: Request) -> Response:
        models = [write_model(model) for model in await node.chat.models()]
        return json_response({"object": "list", "data": models})

    async def get_model(request: Request) -> Response:
        for model in await node.chat.models():
            if model.get("id") == request.path_params["name"]:
                return json_response(write_model(model))
        raise Problem("not_found", "There is no model of that name. GET /v1/models lists them.")

    return [
        ScopedRoute("/v1/chat/completions", _Completions(node, ChatCompletions()), ["POST"], ("chat",)),
        ScopedRoute("/v1/models", list_models, ["GET"], ("chat",)),
        ScopedRoute("/v1/models/{name:path}", get_model, ["GET"], ("chat",)),
    ]


class _Completions:
    def __init__(self, node: Node, dialect: Dialect) -> None:
        self._node = node
        self._dialect = dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._node.gateway.is_draining:  # the shutdown would cut a new turn short
            refusal = ChatError("shutting_down", "The gateway is shutting down. Try again.", 503, "server_error")
            body = self._dialect.write_error(refusal, refusal.status)
            await json_response(body, refusal.status, {"Retry-After": "1"})(scope, receive, send)
            return
        spans = self._node.observer.spans
        if not spans:
            await self._complete(scope, receive, send)
            return
        with spans.chat(dict(Headers(scope=scope)), scope["auth"].client) as record_status:

            async def send_and_record(message: Message) -> None:
                if message["type"] == "http.response.start":
                    record_status(message["status"])
                await send(message)

            try:
                await self._complete(scope, receive, send_and_record)
            except Problem as problem:
                record_status(chat_status_of(problem))
                raise

    async def _complete(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A caller who hangs up stops the turn, but not an action that is under way."""
        http_request = Request(scope, receive)
        key = header_text(http_request.headers, "Idempotency-Key")
        subject = header_text(http_request.headers, "Counterfoil-Subject")
        request = self._dialect.read_request(await read_json(http_request), key, subject)

        chunks: asyncio.Queue[JsonObject | None] = asyncio.Queue()  # None marks the end of the turn
        turn = asyncio.create_task(self._node.chat.complete(scope["auth"], self._dialect, request, chunks.put_nowait))
        turn.add_done_callback(lambda _: chunks.put_nowait(None))
        disconnect = asyncio.ensure_future(receive())
        disconnect.add_done_callback(lambda _: turn.cancel())
        stream = _EventStream(send, self._dialect)
        try:
            if request.streams:
                await stream.relay(chunks)
            else:
                await chunks.get()
            if turn.cancelled():
                return
            problem = _as_problem(turn.exception())
            if stream.is_open:
                await stream.end(problem)
            elif problem:
                await chat_error_response(self._dialect, problem)(scope, receive, send)
            else:
                await json_response(turn.result())(scope, receive, send)
        finally:
            disconnect.cancel()
            turn.cancel()


class _EventStream:
    """Server-sent events. The response starts only at the first event, so an error before it gets its own status."""

    def __init__(self, send: Send, dialect: Dialect) -> None:
        self._send = send
        self._dialect = dialect
        self.is_open = False

    async def relay(self, chunks: asyncio.Queue[JsonObject | None]) -> None:
        while True:
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS if self.is_open else _FIRST_CHUNK_SECONDS):
                    chunk = await chunks.get()
            except TimeoutError:
                await self._write(self._dialect.keep_alive_event)
                continue
            if chunk is None:
                return
            await self._write(self._dialect.write_event(chunk))

    async def end(self, problem: Problem | None) -> None:
        event = self._dialect.final_event
        if problem:
            error = self._dialect.write_error(problem, chat_status_of(problem))
            event = self._dialect.write_event(error)
        await self._write(event, is_last=True)

    async def _write(self, event: str, *, is_last: bool = False) -> None:
        if not self.is_open:
            self.is_open = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._send({"type": "http.response.body", "body": f"{event}\n\n".encode(), "more_body": not is_last})


def _as_problem(error: BaseException | None) -> Problem | None:
    if error is None or isinstance(error, Problem):
        return error
    log.error("A chat request failed unexpectedly.", exc_info=error)
    return INTERNAL_ERROR
