"""What a load balancer and a monitoring system ask."""

import anyio
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from counterfoil.chat.replies import ChatError
from counterfoil.errors import Problem
from counterfoil.node import Node
from counterfoil.telemetry import metrics
from counterfoil.telemetry.samples import combined
from counterfoil_admin import crew
from counterfoil_admin.oauth.gate import ScopedRoute
from counterfoil_admin.problems import json_response, openai_error

_CHAT = "/v1/chat/completions"


def monitoring_routes(node: Node) -> list[Route]:
    async def readiness(_: Request) -> Response:
        status = await _readiness(node)
        return json_response({"status": status}, 200 if status == "ready" else 503)

    async def scrape(_: Request) -> Response:
        try:
            live = await crew.parent.ask("sample") if crew.parent else metrics.node_samples(node)
        except ConnectionError:  # one worker's counts alone would look like a reset
            return json_response({"status": "stopping"}, 503)
        samples = combined([live, await metrics.stored_samples(node)])
        text, media_type = await anyio.to_thread.run_sync(metrics.exposition, samples)
        return Response(text, headers={"Cache-Control": "no-store", "Content-Type": media_type})

    return [Route("/readyz", readiness), ScopedRoute("/metrics", scrape, ["GET"], ("traces:read",))]


async def _readiness(node: Node) -> str:
    if node.gateway.is_draining:
        return "stopping"
    if not node.sources.ready or crew.others_starting:
        return "starting"
    if not await node.database.is_writable():
        return "storage_unavailable"
    return "ready"


def watch_chat(app: Starlette, node: Node) -> None:
    """Gives each chat request a span, and turns new ones away during a stop, which would cut them short."""
    [route] = [route for route in app.routes if isinstance(route, Route) and route.path == _CHAT]
    complete, spans = route.app, node.observer.spans

    async def watched(scope: Scope, receive: Receive, send: Send) -> None:
        if node.gateway.is_draining:
            refusal = ChatError("shutting_down", "The gateway is shutting down. Try again.", 503, "server_error")
            status, body = openai_error(refusal)
            return await json_response(body, status, {"Retry-After": "1"})(scope, receive, send)
        if not spans:
            return await complete(scope, receive, send)
        with spans.chat(dict(Headers(scope=scope)), scope["auth"].client) as note_status:

            async def send_noted(message: Message) -> None:
                if message["type"] == "http.response.start":
                    note_status(message["status"])
                await send(message)

            try:
                return await complete(scope, receive, send_noted)
            except Problem as problem:
                note_status(openai_error(problem)[0])
                raise

    route.app = watched
