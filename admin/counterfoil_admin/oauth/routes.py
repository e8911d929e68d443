"""Where the OAuth endpoints are. They are imported when first used: checking a token needs no Authlib."""

from collections.abc import Awaitable, Callable
from importlib import import_module

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from counterfoil.auth.scopes import MCP_SCOPES

RESOURCE_METADATA = "/.well-known/oauth-protected-resource"
RESOURCE_METADATA_PATHS = [
    RESOURCE_METADATA,
    *(f"{RESOURCE_METADATA}{path}{end}" for path in MCP_SCOPES for end in ("", "/")),
]


def oauth_routes() -> list[Route]:
    return [
        *(Route(path, _endpoint("resource_metadata")) for path in RESOURCE_METADATA_PATHS),
        Route("/.well-known/oauth-authorization-server", _endpoint("server_metadata")),
        Route("/oauth/authorize", _endpoint("authorize", "consent"), methods=["GET", "POST"]),
        *(
            Route(f"/oauth/{name}", _endpoint(name), methods=["POST"])
            for name in ("register", "token", "revoke", "introspect")
        ),
    ]


def _endpoint(name: str, module: str = "endpoints") -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        response: Response = await getattr(import_module(f"counterfoil_admin.oauth.{module}"), name)(request)
        return response

    return endpoint
