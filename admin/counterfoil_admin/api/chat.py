"""The HTTP side of the model APIs, with streaming. The loop is in `counterfoil.chat`."""

import asyncio
import logging

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from counterfoil.chat.dialects.anthropic import dialect as anthropic
from counterfoil.chat.dialects.base import Dialect, EventEncoder
from counterfoil.chat.dialects.chat_completions import dialect as chat_completions
from counterfoil.chat.request import ChatError, HttpFields
from counterfoil.config.model import ModelApi
from counterfoil.errors import Problem
from counterfoil.node import Node
from counterfoil.util.files import header_text
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.http.chat_errors import chat_error_response, chat_status_of, dialect_of
from counterfoil_admin.http.messages import (
    INTERNAL_ERROR,
    is_plain_header,
    json_response,
    read_json,
)
from counterfoil_admin.oauth.middleware import ScopedRoute

log = logging.getLogger(__name__)

_ANSWERING_PATHS = ("/v1/chat/completions", "/v1/messages", "/v1/responses")
_RELAYED_PATHS = ("/v1/messages/count_tokens", "/v1/responses/input_tokens", "/v1/responses/compact")
_HEADERS_FOR_PROVIDER = ("anthropic-", "openai-beta", "x-openai-")
_KEEP_ALIVE_SECONDS = 1
_FIRST_CHUNK_SECONDS = 3  # the stream opens this late at most, so that a provider's quick refusal can set our status
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


def chat_routes(node: Node) -> list[Route]:
    async def models_for(request: Request) -> list[JsonObject]:
        if "anthropic-version" in request.headers:
            return [anthropic.write_model(model) for model in await node.chat.models("messages")]
        config = node.loaded.config.model
        api: ModelApi = "responses" if config and not config.for_api("chat_completions") else "chat_completions"
        return [chat_completions.write_model(model) for model in await node.chat.models(api)]

    async def list_models(request: Request) -> Response:
        return json_response({"object": "list", "data": await models_for(request), "has_more": False})

    async def get_model(request: Request) -> Response:
        for model in await models_for(request):
            if model.get("id") == request.path_params["name"]:
                return json_response(model)
        raise Problem("not_found", "There is no model of that name. GET /v1/models lists them.")

    async def relay(http_request: Request) -> Response:
        path = http_request.scope["path"]
        dialect = dialect_of(path)
        request = dialect.read_request(await read_json(http_request), _http_fields(http_request))
        ending = path.rpartition("/")[2]
        principal = http_request.scope["auth"]
        return json_response(await node.chat.relay(principal, dialect, request, ending, with_tools=ending != "compact"))

    return [
        *(ScopedRoute(path, _Completions(node, dialect_of(path)), ["POST"], ("chat",)) for path in _ANSWERING_PATHS),
        *(ScopedRoute(path, relay, ["POST"], ("chat",)) for path in _RELAYED_PATHS),
        ScopedRoute("/v1/models", list_models, ["GET"], ("chat",)),
        ScopedRoute("/v1/models/{name:path}", get_model, ["GET"], ("chat",)),
    ]


def _http_fields(request: Request) -> HttpFields:
    """Only the headers that choose a provider's features go to it, so that a caller's token never does."""
    headers = request.headers
    names = {name for name in headers if name.startswith(_HEADERS_FOR_PROVIDER)}
    for_provider = {name: ",".join(headers.getlist(name)) for name in sorted(names)}
    for name, value in for_provider.items():
        if not is_plain_header(value):
            raise Problem("invalid_request", f"The header {name} must be printable ASCII.")
    return HttpFields(
        key=header_text(headers, "Idempotency-Key"),
        subject=header_text(headers, "Counterfoil-Subject"),
        headers=for_provider,
        query={"beta": "true"} if request.query_params.get("beta") == "true" else {},
    )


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
        with spans.chat(scope["path"], dict(Headers(scope=scope)), scope["auth"].client) as record_status:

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
        request = self._dialect.read_request(await read_json(http_request), _http_fields(http_request))

        chunks: asyncio.Queue[JsonObject | None] = asyncio.Queue()  # None marks the end of the turn
        replied: asyncio.Future[None] = asyncio.Future()
        completing = self._node.chat.complete(scope["auth"], self._dialect, request, chunks.put_nowait, replied)
        turn = asyncio.create_task(completing)
        turn.add_done_callback(lambda _: chunks.put_nowait(None))
        disconnect = asyncio.ensure_future(receive())
        disconnect.add_done_callback(lambda _: turn.cancel())
        stream = _EventStream(send, self._dialect.new_event_encoder())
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
            replied.set_result(None)
            disconnect.cancel()
            turn.cancel()


class _EventStream:
    """Server-sent events. The response starts only at the first event, so an error before it gets its own status."""

    def __init__(self, send: Send, encoder: EventEncoder) -> None:
        self._send = send
        self._encoder = encoder
        self.is_open = False

    async def relay(self, chunks: asyncio.Queue[JsonObject | None]) -> None:
        while True:
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS if self.is_open else _FIRST_CHUNK_SECONDS):
                    chunk = await chunks.get()
            except TimeoutError:
                await self._write(self._encoder.keep_alive())
                continue
            if chunk is None:
                return
            await self._write(self._encoder.encode(chunk))

    async def end(self, problem: Problem | None) -> None:
        events = self._encoder.fail(problem, chat_status_of(problem)) if problem else self._encoder.end()
        await self._write(events, is_last=True)

    async def _write(self, events: str, *, is_last: bool = False) -> None:
        if not self.is_open:
            self.is_open = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._send({"type": "http.response.body", "body": events.encode(), "more_body": not is_last})


def _as_problem(error: BaseException | None) -> Problem | None:
    if error is None or isinstance(error, Problem):
        return error
    log.error("A chat request failed unexpectedly.", exc_info=error)
    return INTERNAL_ERROR
