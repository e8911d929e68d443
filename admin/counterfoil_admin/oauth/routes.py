"""Discovery, the token endpoint and revocation."""

from collections.abc import Callable
from urllib.parse import parse_qsl

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from counterfoil.auth.scopes import SCOPES
from counterfoil.node import Node
from counterfoil_admin.bodies import read_body
from counterfoil_admin.oauth.server import AUTH_METHODS, FormRequest, OAuthServer
from counterfoil_admin.problems import json_response
from counterfoil_admin.site import Site

_LARGEST_FORM = 16 * 1024


def oauth_routes(node: Node, site: Site) -> list[Route]:
    server = OAuthServer(node.database)

    async def resource_metadata(request: Request) -> Response:
        base, is_mcp = site.base(request.headers.get("host", "")), request.url.path.endswith("/mcp")
        return json_response(
            {
                "resource": f"{base}/mcp" if is_mcp else base,
                "resource_name": "Counterfoil",
                "authorization_servers": [base],
                # Clients ask for all that is listed, so /mcp lists no admin scope.
                "scopes_supported": ["mcp"] if is_mcp else list(SCOPES),
                "bearer_methods_supported": ["header"],
            }
        )

    async def server_metadata(request: Request) -> Response:
        base = site.base(request.headers.get("host", ""))
        return json_response(
            {
                "issuer": base,
                "token_endpoint": f"{base}/oauth/token",
                "revocation_endpoint": f"{base}/oauth/revoke",
                "grant_types_supported": ["client_credentials"],
                "response_types_supported": [],
                "scopes_supported": list(SCOPES),
                "token_endpoint_auth_methods_supported": AUTH_METHODS,
                "revocation_endpoint_auth_methods_supported": AUTH_METHODS,
            }
        )

    async def answer_form(request: Request, respond: Callable[[FormRequest], Response]) -> Response:
        pairs = parse_qsl((await read_body(request, _LARGEST_FORM)).decode(errors="replace"))
        form = dict(pairs)
        if len(form) != len(pairs) or not form:
            reason = "Send a form (application/x-www-form-urlencoded) with each parameter once."
            return json_response({"error": "invalid_request", "error_description": reason}, 400)
        audience = site.audience(form["resource"], request.headers.get("host", "")) if "resource" in form else ""
        return await run_in_threadpool(respond, FormRequest(form, request.headers, audience))

    async def token(request: Request) -> Response:
        return await answer_form(request, server.create_token_response)

    async def revoke(request: Request) -> Response:
        response = await answer_form(request, lambda form: server.create_endpoint_response("revocation", form))
        node.tokens.forget()
        return response

    return [
        Route("/.well-known/oauth-protected-resource", resource_metadata),
        Route("/.well-known/oauth-protected-resource/mcp", resource_metadata),
        Route("/.well-known/oauth-authorization-server", server_metadata),
        Route("/oauth/token", token, methods=["POST"]),
        Route("/oauth/revoke", revoke, methods=["POST"]),
    ]
