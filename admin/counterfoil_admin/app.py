"""Assembles everything that is served, on one port."""

from functools import cache, partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from counterfoil.errors import Problem
from counterfoil.mcp.endpoint import McpEndpoint
from counterfoil.node import Node
from counterfoil_admin.admin_mcp import ADMIN_SCOPES, AdminDoor
from counterfoil_admin.api.endpoints import ENDPOINTS
from counterfoil_admin.api.openapi import openapi_document
from counterfoil_admin.chat import chat_routes
from counterfoil_admin.console.routes import console_routes
from counterfoil_admin.limits.requests import RequestLimits
from counterfoil_admin.monitoring import monitoring_routes
from counterfoil_admin.oauth.cors import Cors
from counterfoil_admin.oauth.gate import ADMIN_MCP_PATHS, MCP_PATHS, Gate, ScopedRoute
from counterfoil_admin.oauth.routes import oauth_routes
from counterfoil_admin.problems import handle_error, json_response
from counterfoil_admin.site import Site


def create_app(node: Node, mcp_endpoint: McpEndpoint, site: Site, *, no_auth: bool = False) -> Starlette:
    document = cache(partial(openapi_document, ENDPOINTS))

    async def health(_: Request) -> Response:
        return json_response({"status": "ok"})

    async def receipt_keys(_: Request) -> Response:
        return json_response(await node.jwks())

    async def openapi(_: Request) -> Response:
        return json_response(document())

    app = Starlette(
        routes=[
            *(ScopedRoute(path, mcp_endpoint, ["GET", "POST", "DELETE"], ("mcp",)) for path in MCP_PATHS),
            *(ScopedRoute(path, AdminDoor(node), ["POST"], ADMIN_SCOPES) for path in ADMIN_MCP_PATHS),
            *(endpoint.route() for endpoint in ENDPOINTS),
            *chat_routes(node),
            *oauth_routes(),
            *console_routes(),
            Route("/healthz", health),
            *monitoring_routes(node),
            Route("/.well-known/receipt-keys.json", receipt_keys),
            Route("/admin/v1/openapi.json", openapi),
        ],
        middleware=[
            Middleware(Cors, node, site),
            Middleware(Gate, node, site, no_auth),
            Middleware(RequestLimits, node),
        ],
        exception_handlers=dict.fromkeys((Problem, HTTPException, Exception), handle_error),
    )
    app.router.redirect_slashes = False
    app.state.node = node
    app.state.site = site
    return app
