"""Lets pages from allowed origins be clients. It sits outside the gate, so that they can read a 401."""

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from counterfoil.node import Node
from counterfoil_admin.oauth.gate import FOREIGN_ORIGIN, MCP_RESOURCES, PUBLIC
from counterfoil_admin.problems import problem_response
from counterfoil_admin.site import Site

_PATHS = PUBLIC.union(MCP_RESOURCES)
_PREFIXES = ("/v1/", "/admin/v1/", "/.well-known/")  # nothing here or above reads a cookie
_HEADERS = (
    "Authorization Content-Type MCP-Protocol-Version Mcp-Session-Id Last-Event-ID Mcp-Method Mcp-Name "
    "Idempotency-Key Counterfoil-Run Counterfoil-Subject If-Match"
).split()


class Cors:
    def __init__(self, app: ASGIApp, node: Node, site: Site) -> None:
        self._app = app
        self._node = node
        self._site = site

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not (scope["path"] in _PATHS or scope["path"].startswith(_PREFIXES)):
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        origin, app = headers.get("origin"), _preflight(headers) if scope["method"] == "OPTIONS" else self._app
        if origin is None:
            return await app(scope, receive, send)
        if not self._site.admits_origin(origin, self._node.loaded.config.server.allowed_origins):
            app = problem_response(FOREIGN_ORIGIN) if scope["method"] == "OPTIONS" else app
            return await app(scope, receive, send)

        async def send_allowed(message: Message) -> None:
            if message["type"] == "http.response.start":
                added = MutableHeaders(scope=message)
                added["Access-Control-Allow-Origin"] = origin
                added["Access-Control-Expose-Headers"] = "WWW-Authenticate, Mcp-Session-Id, Retry-After, ETag"
                added.add_vary_header("Origin")
            await send(message)

        return await app(scope, receive, send_allowed)


def _preflight(headers: Headers) -> Response:
    asked = (name.strip() for name in headers.get("access-control-request-headers", "").split(","))
    parameters = [name for name in asked if name.lower().startswith("mcp-param-")]  # each tool names its own
    allowed = {
        "Access-Control-Allow-Methods": "GET, POST, PUT, PATCH, DELETE",
        "Access-Control-Allow-Headers": ", ".join([*_HEADERS, *parameters]),
        "Access-Control-Max-Age": "600",
    }
    return Response(status_code=204, headers=allowed)
