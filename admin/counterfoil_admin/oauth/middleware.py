"""Authenticates every request. A path is closed unless it is listed here: pages need a session, all else a token."""

from collections.abc import Awaitable, Callable, Collection
from functools import lru_cache, partial
from typing import Any

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from counterfoil.auth.principal import ANONYMOUS, MCP_SCOPES, OUTSIDE, Principal
from counterfoil.config.model import IdentityConfig
from counterfoil.errors import Problem
from counterfoil.mcp.requests import header_values, headers_of
from counterfoil.node import Node
from counterfoil_admin.http.limits import ErrorPage
from counterfoil_admin.http.messages import NO_ROUTE, error_response
from counterfoil_admin.http.urls import (
    ADMIN_MCP_PATHS,
    MCP_PATHS,
    PROBE_PATHS,
    RESOURCE_METADATA_PATH,
    RESOURCE_METADATA_PATHS,
    ServerAddress,
    is_chat,
    is_page,
)
from counterfoil_admin.oauth.identity import TokenVerifier, principal_from, scopes_to_ask

RequireSession = Callable[[Request], Awaitable[Response | None]]
"""The console's check of a request for a page. It returns None to let it through, or a redirect to sign in."""

_PUBLIC_PATHS = frozenset(
    {
        *PROBE_PATHS,
        *RESOURCE_METADATA_PATHS,
        "/admin/v1/openapi.json",
        "/.well-known/receipt-keys.json",
        "/.well-known/oauth-authorization-server",
        "/oauth/register",
        "/oauth/token",
        "/oauth/revoke",
        "/oauth/introspect",
    }
)
_DISCOVERY_PREFIXES = ("/.well-known/", "/oauth/")
_MCP_RESOURCES = {path: path.rstrip("/") for path in (*MCP_PATHS, *ADMIN_MCP_PATHS)}


class AuthMiddleware:
    """Puts the caller's Principal in `scope["auth"]`, or answers 401, or sends a person to sign in."""

    def __init__(
        self,
        app: ASGIApp,
        node: Node,
        address: ServerAddress,
        no_auth: bool,
        require_session: RequireSession,
        error_page: ErrorPage,
    ) -> None:
        self._app = app
        self._node = node
        self._address = address
        self._no_auth = no_auth
        self._require_session = require_session
        self._error_page = error_page
        self._verifier: TokenVerifier | None = None
        # Parsing the Host header costs more than all the rest, and a gateway goes by only a few names.
        self._base_url = lru_cache(16)(address.base_url)
        self._allows_host = lru_cache(16)(address.allows_host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in _PUBLIC_PATHS:
            await self._app(scope, receive, send)
        elif is_page(scope["path"]):
            await self._serve_page(scope, receive, send)
        elif scope["path"].startswith(_DISCOVERY_PREFIXES):
            # OAuth discovery tries several paths, and moves on after a 404 but not after a 401.
            await error_response(scope["path"], NO_ROUTE)(scope, receive, send)
        else:
            await self._serve_with_token(scope, receive, send)

    async def _serve_with_token(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        mcp_resource = _MCP_RESOURCES.get(path, "")
        base_url = self._base_url(headers_of(scope).get("host", ""))
        scope["resource_metadata"] = f"{base_url}{RESOURCE_METADATA_PATH}{mcp_resource}"
        try:
            if mcp_resource:
                self._check_host(scope)
                self._check_origin(scope)
            principal = await self._authenticate(scope)
        except Problem as problem:
            challenge = self._challenge(scope, mcp_resource) if problem.code == "invalid_token" else None
            await error_response(path, problem, challenge)(scope, receive, send)
            return

        scope["auth"] = principal
        scope["identity"] = self._identity if principal.client.startswith(OUTSIDE) else None
        if mcp_resource and is_notification_stream(scope):
            await self._serve_while_valid(partial(self._authenticate, scope), scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _serve_page(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._check_host(scope)
            refusal = await self._require_session(request)
        except Problem as problem:
            refusal = await self._error_page(request, problem)
        if refusal:
            await refusal(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _serve_while_valid(
        self, authenticate: Callable[[], Awaitable[object]], scope: Scope, receive: Receive, send: Send
    ) -> None:
        """A stream can outlive its token, so the token is checked before each chunk, keep-alive pings included."""

        async def check_and_send(message: Message) -> None:
            if message.get("more_body"):
                try:
                    await authenticate()
                except Problem:
                    serving.cancel()
            if not serving.cancel_called:
                await send(message)

        with anyio.CancelScope() as serving:
            await self._app(scope, receive, check_and_send)
        if serving.cancel_called:
            await send({"type": "http.response.body", "body": b""})

    @property
    def _identity(self) -> IdentityConfig | None:
        return self._node.loaded.config.identity

    def _check_host(self, scope: Scope) -> None:
        """Stops DNS rebinding."""
        hosts = header_values(scope, "host")
        also_allowed = tuple(self._node.loaded.config.server.allowed_hosts)
        if len(hosts) != 1 or not self._allows_host(hosts[0], also_allowed):
            message = "This Host is not the gateway's. Start it with --public-url, or add to [server] allowed_hosts."
            raise Problem("invalid_host", message)

    def _check_origin(self, scope: Scope) -> None:
        """Stops a web page from posting to a local port. CORS alone would only keep it from reading the answer."""
        also_allowed = self._node.loaded.config.server.allowed_origins
        for origin in header_values(scope, "origin"):
            if not self._address.allows_origin(origin, also_allowed):
                message = "This Origin may not call the gateway. Add it to [server] allowed_origins."
                raise Problem("invalid_origin", message)

    async def _authenticate(self, scope: Scope) -> Principal:
        path = scope["path"]
        if self._no_auth and path in MCP_PATHS and "authorization" not in headers_of(scope):
            return ANONYMOUS
        token = _bearer_token(scope)
        identity = self._identity
        principal: Principal | None
        if identity and "." in token:  # a JWT has dots, and our own tokens have none
            principal = await self._check_external_token(identity, token, headers_of(scope).get("host", ""))
        else:
            principal = await self._node.tokens.check(token)
        if not principal:
            raise Problem("invalid_token", "The token is unknown, expired or revoked. Get a new one.")
        if not principal.reaches(path):
            raise Problem("invalid_token", f"The token was issued for the resource {principal.audience} only.")
        return principal

    async def _check_external_token(self, identity: IdentityConfig, token: str, host: str) -> Principal:
        if not self._verifier or self._verifier.config != identity:  # the config can be reloaded
            self._verifier = TokenVerifier(identity)
        verifier = self._verifier
        claims = await verifier.verify(token)
        # An audience that is the URL of one of our resources confines the token to it, as it would our own.
        audience = self._address.audience(verifier.audience_in(claims), host)
        return principal_from(claims, identity, audience or "")

    def _challenge(self, scope: Scope, mcp_resource: str) -> dict[str, str]:
        """The header of a 401, which tells a client where to get a token (RFC 9728)."""
        parts = []
        if "authorization" in headers_of(scope):
            parts.append('error="invalid_token"')
        parts.append(f'resource_metadata="{scope["resource_metadata"]}"')
        if mcp_resource:
            wanted = " ".join(scopes_to_ask(self._identity, MCP_SCOPES[mcp_resource]))
            parts.append(f'scope="{wanted}"')
        return {"WWW-Authenticate": f"Bearer {', '.join(parts)}"}


def _bearer_token(scope: Scope) -> str:
    values = header_values(scope, "authorization")
    if not values and is_chat(scope["path"]):  # where Anthropic's clients may put it
        values = [f"Bearer {key}" for key in header_values(scope, "x-api-key")]
    if len(values) == 1:
        scheme, _, token = values[0].partition(" ")
        if scheme.lower() == "bearer":
            return token.strip()
    raise Problem("invalid_token", "Send `Authorization: Bearer TOKEN`. `counterfoil token create` makes one.")


def is_notification_stream(scope: Scope) -> bool:
    """For a request to an MCP endpoint. A call's own stream is not one, and is never cut: it carries the receipt."""
    return scope["method"] == "GET" or "subscriptions/listen" in header_values(scope, "mcp-method")


class ScopedRoute(Route):
    """A route for tokens that have one of `scopes`. Others get a 403 that names the scope to ask for (RFC 6750)."""

    def __init__(self, path: str, endpoint: Any, methods: Collection[str], scopes: tuple[str, ...]) -> None:
        super().__init__(path, endpoint, methods=list(methods))
        self.scopes = scopes

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_wrong_method = scope["method"] not in (self.methods or ())  # Starlette answers that with 405
        if is_wrong_method or scope["auth"].holds_any(self.scopes):
            await super().handle(scope, receive, send)
            return
        problem = Problem("insufficient_scope", f"This needs a token with the scope {' or '.join(self.scopes)}.")
        wanted = scopes_to_ask(scope["identity"], self.scopes)[0]  # by the name that the token's own issuer uses
        metadata = scope["resource_metadata"]
        challenge = f'Bearer error="insufficient_scope", scope="{wanted}", resource_metadata="{metadata}"'
        await error_response(scope["path"], problem, {"WWW-Authenticate": challenge})(scope, receive, send)
