"""/v1/chat/completions and /v1/models over HTTP."""

import asyncio
import json
import logging

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from counterfoil.chat.request import read_request
from counterfoil.errors import Problem
from counterfoil.node import Node
from counterfoil.util.files import header_text
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.bodies import read_json
from counterfoil_admin.oauth.gate import ScopedRoute
from counterfoil_admin.problems import INTERNAL, json_response, openai_error, openai_error_response

log = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 1
_PATIENCE_SECONDS = 3  # for the provider's first word, while its refusal can still be our status
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


def chat_routes(node: Node) -> list[Route]:
    async def models(_: Request) -> Response:
        return json_response({"object": "list", "data": await node.chat.models()})

    async def model(request: Request) -> Response:
        for listed in await node.chat.models():
            if listed.get("id") == request.path_params["name"]:
                return json_response(listed)
        raise Problem("not_found", "There is no model of that name. GET /v1/models lists them.")

    return [
        ScopedRoute("/v1/chat/completions", _Completions(node), ["POST"], ("chat",)),
        ScopedRoute("/v1/models", models, ["GET"], ("chat",)),
        ScopedRoute("/v1/models/{name:path}", model, ["GET"], ("chat",)),
    ]


class _Completions:
    """A caller who hangs up stops the turn, but not an action that is under way."""

    def __init__(self, node: Node) -> None:
        self._node = node

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        labels = (header_text(http.headers, name) for name in ("Idempotency-Key", "Counterfoil-Subject"))
        request = read_request(await read_json(http), *labels)
        chunks: asyncio.Queue[JsonObject | None] = asyncio.Queue()
        work = asyncio.create_task(self._node.chat.complete(scope["auth"], request, chunks.put_nowait))
        work.add_done_callback(lambda _: chunks.put_nowait(None))
        hang_up = asyncio.ensure_future(receive())
        hang_up.add_done_callback(lambda _: work.cancel())
        try:
            stream = _Stream(send)
            await (stream.pump(chunks) if request.streams else chunks.get())
            if work.cancelled():
                return
            problem = _as_problem(error) if (error := work.exception()) else None
            if stream.is_open:
                await stream.end(json.dumps(openai_error(problem)[1]) if problem else "[DONE]")
            else:
                await (openai_error_response(problem) if problem else json_response(work.result()))(
                    scope, receive, send
                )
        finally:
            hang_up.cancel()
            work.cancel()


class _Stream:
    def __init__(self, send: Send) -> None:
        self._send = send
        self.is_open = False

    async def pump(self, chunks: asyncio.Queue[JsonObject | None]) -> None:
        while True:
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS if self.is_open else _PATIENCE_SECONDS):
                    chunk = await chunks.get()
            except TimeoutError:
                await self._write(": keep-alive")
                continue
            if chunk is None:
                return
            await self._write(
                f"data: {json.dumps(chunk, separators=(',', ':'))}"
            )  # ASCII: some clients split at U+2028

    async def end(self, data: str) -> None:
        await self._write(f"data: {data}", more=False)

    async def _write(self, event: str, *, more: bool = True) -> None:
        if not self.is_open:
            self.is_open = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await self._send({"type": "http.response.body", "body": f"{event}\n\n".encode(), "more_body": more})


def _as_problem(error: BaseException) -> Problem:
    if isinstance(error, Problem):
        return error
    log.error("A chat request failed unexpectedly.", exc_info=error)
    return INTERNAL
