"""Assembles the web application: every route that is served, and the middleware in front of them.

A request passes through CORS, then authentication, then the limits, and then reaches its route.
Only `/mcp` and the health checks are loaded at the start. Each other part is imported by its first request.
"""

from functools import cache, partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from counterfoil.errors import Problem
from counterfoil.mcp.endpoint import McpEndpoint
from counterfoil.mcp.requests import headers_of
from counterfoil.node import Node
from counterfoil_admin.api.monitoring import monitoring_routes
from counterfoil_admin.http.lazy import LazyRoutes, lazy_function
from counterfoil_admin.http.limits import RequestLimits
from counterfoil_admin.http.messages import handle_error, json_response
from counterfoil_admin.http.urls import (
    ADMIN_MCP_PATHS,
    AUTHORIZE_PATH,
    MCP_PATHS,
    RESOURCE_METADATA_PATHS,
    ServerAddress,
    is_chat,
    is_page,
)
from counterfoil_admin.oauth.middleware import AuthMiddleware, ScopedRoute


def create_app(node: Node, mcp_endpoint: McpEndpoint, address: ServerAddress, *, no_auth: bool = False) -> Starlette:
    require_session = lazy_function("console.routes", "require_session")
    error_page = lazy_function("console.pages", "error_page")

    async def receipt_keys(_: Request) -> Response:
        return json_response(await node.jwks())

    app = Starlette(
        routes=[
            *(ScopedRoute(path, mcp_endpoint, ["GET", "POST", "DELETE"], ("mcp",)) for path in MCP_PATHS),
            *monitoring_routes(node),
            *_oauth_routes(),
            Route("/.well-known/receipt-keys.json", receipt_keys),
            LazyRoutes(is_chat, partial(_chat_routes, node)),
            LazyRoutes(is_page, _console_routes),
            LazyRoutes(lambda path: path.startswith(("/v1/", "/admin/")), partial(_api_routes, node)),
        ],
        middleware=[
            Middleware(_Cors, node, address),  # first, so that a page on another origin can read a 401
            Middleware(AuthMiddleware, node, address, no_auth, require_session, error_page),
            Middleware(RequestLimits, node, error_page),
        ],
        exception_handlers=dict.fromkeys((Problem, HTTPException, Exception), handle_error),
    )
    app.router.redirect_slashes = False
    app.state.node = node
    app.state.address = address
    return app


def _chat_routes(node: Node) -> list[Route]:
    from counterfoil_admin.api.chat import chat_routes

    return chat_routes(node)


def _console_routes() -> list[Route]:
    from counterfoil_admin.console.routes import console_routes

    return console_routes()


def _api_routes(node: Node) -> list[Route]:
    from counterfoil_admin.api.mcp import ADMIN_SCOPES, AdminMcpEndpoint
    from counterfoil_admin.api.openapi import openapi_document
    from counterfoil_admin.api.rest import ENDPOINTS

    admin_mcp_endpoint = AdminMcpEndpoint(node)
    document = cache(partial(openapi_document, ENDPOINTS))

    async def openapi(_: Request) -> Response:
        return json_response(document())

    return [
        *(ScopedRoute(path, admin_mcp_endpoint, ["POST"], ADMIN_SCOPES) for path in ADMIN_MCP_PATHS),
        *(endpoint.route() for endpoint in ENDPOINTS),
        Route("/admin/v1/openapi.json", openapi),
    ]


def _oauth_routes() -> list[Route]:
    return [
        *(Route(path, lazy_function("oauth.endpoints", "resource_metadata")) for path in RESOURCE_METADATA_PATHS),
        Route("/.well-known/oauth-authorization-server", lazy_function("oauth.endpoints", "server_metadata")),
        Route("/oauth/register", lazy_function("oauth.endpoints", "register"), methods=["POST"]),
        Route("/oauth/token", lazy_function("oauth.endpoints", "token"), methods=["POST"]),
        Route("/oauth/revoke", lazy_function("oauth.endpoints", "revoke"), methods=["POST"]),
        Route("/oauth/introspect", lazy_function("oauth.endpoints", "introspect"), methods=["POST"]),
        Route(AUTHORIZE_PATH, lazy_function("console.consent", "authorize"), methods=["GET", "POST"]),
    ]


class _Cors(CORSMiddleware):
    """Starlette's middleware, with the allowed origins read from the config, which can be reloaded."""

    def __init__(self, app: ASGIApp, node: Node, address: ServerAddress) -> None:
        super().__init__(
            app,
            allow_methods=["GET", "POST", "PUT", "PATCH", "DELETE"],
            allow_headers=["*"],  # each tool names its own Mcp-Param-* headers
            expose_headers=["WWW-Authenticate", "Mcp-Session-Id", "Retry-After", "ETag"],
        )
        self._node = node
        self._address = address

    def is_allowed_origin(self, origin: str) -> bool:
        return self._address.allows_origin(origin, self._node.loaded.config.server.allowed_origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Pages use cookies, so no other origin may read them. With no Origin, all that would be added is a Vary
        # header for caches, which keep no answer to a POST.
        is_http = scope["type"] == "http"
        if is_http and ((scope["method"] == "POST" and "origin" not in headers_of(scope)) or is_page(scope["path"])):
            await self.app(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)
