"""Every route is closed unless it is listed here as public."""

from collections.abc import Collection
from typing import Any

from starlette.datastructures import Headers
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from counterfoil.auth.principal import ANONYMOUS, Principal
from counterfoil.errors import Problem
from counterfoil.node import Node
from counterfoil_admin.problems import error_response
from counterfoil_admin.site import Site

PUBLIC = frozenset(
    {
        "/healthz",
        "/readyz",
        "/admin/v1/openapi.json",
        "/.well-known/receipt-keys.json",
        "/.well-known/oauth-authorization-server",
        "/.well-known/oauth-protected-resource",
        "/.well-known/oauth-protected-resource/mcp",
        "/oauth/token",
        "/oauth/revoke",
    }
)
MCP_PATHS = ("/mcp", "/mcp/")


class Gate:
    """Middleware that puts the token's Principal in `scope["auth"]`, or answers 401."""

    def __init__(self, app: ASGIApp, node: Node, site: Site, no_auth: bool) -> None:
        self._app = app
        self._node = node
        self._site = site
        self._no_auth = no_auth

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in PUBLIC:
            return await self._app(scope, receive, send)
        headers, is_mcp = Headers(scope=scope), scope["path"] in MCP_PATHS
        metadata = f"{self._site.base(headers.get('host', ''))}/.well-known/oauth-protected-resource"
        scope["challenge"] = f'resource_metadata="{metadata}{"/mcp" if is_mcp else ""}"'
        try:
            if is_mcp:
                self._check_browser_headers(headers)
            scope["auth"] = await self._authenticate(headers, scope["path"])
        except Problem as problem:
            parts = ['error="invalid_token"'] * ("authorization" in headers) + [scope["challenge"]]
            challenge = {"WWW-Authenticate": "Bearer " + ", ".join(parts + ['scope="mcp"'] * is_mcp)}
            response = error_response(scope["path"], problem, challenge if problem.code == "invalid_token" else None)
            return await response(scope, receive, send)
        return await self._app(scope, receive, send)

    def _check_browser_headers(self, headers: Headers) -> None:
        """Against DNS rebinding, and pages that post to a local port."""
        allowed, hosts = self._node.loaded.config.server, headers.getlist("host")
        if len(hosts) != 1 or not self._site.admits_host(hosts[0], allowed.allowed_hosts):
            message = "This Host is not the gateway's. Start it with --public-url, or add to [server] allowed_hosts."
            raise Problem("invalid_host", message)
        if not all(self._site.admits_origin(origin, allowed.allowed_origins) for origin in headers.getlist("origin")):
            raise Problem("invalid_origin", "This Origin may not call the gateway. Add it to [server] allowed_origins.")

    async def _authenticate(self, headers: Headers, path: str) -> Principal:
        given = headers.getlist("authorization")
        if not given and self._no_auth and path in MCP_PATHS:
            return ANONYMOUS
        scheme, _, token = (given[0] if len(given) == 1 else "").partition(" ")
        if scheme.lower() != "bearer":
            raise Problem("invalid_token", "Send `Authorization: Bearer TOKEN`. `counterfoil token create` makes one.")
        if not (principal := await self._node.tokens.check(token.strip())):
            raise Problem("invalid_token", "The token is unknown, expired or revoked. Get a new one.")
        if not principal.reaches(path):
            raise Problem("invalid_token", f"The token was issued for the resource {principal.audience} only.")
        return principal


class ScopedRoute(Route):
    """A route for tokens that have one of `scopes`."""

    def __init__(self, path: str, endpoint: Any, methods: Collection[str], scopes: tuple[str, ...]) -> None:
        super().__init__(path, endpoint, methods=list(methods))
        self.scopes = scopes

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] in (self.methods or ()) and scope["auth"].scopes.isdisjoint(self.scopes):
            problem = Problem("insufficient_scope", f"This needs a token with the scope {' or '.join(self.scopes)}.")
            challenge = f'Bearer error="insufficient_scope", scope="{self.scopes[0]}", {scope["challenge"]}'
            return await error_response(scope["path"], problem, {"WWW-Authenticate": challenge})(scope, receive, send)
        return await super().handle(scope, receive, send)
