"""Discovery, and the endpoints that clients call."""

from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response

from counterfoil.auth.scopes import MCP_SCOPES, SCOPES
from counterfoil.errors import Problem
from counterfoil_admin import crew
from counterfoil_admin.bodies import read_json
from counterfoil_admin.oauth.claims import scopes_to_ask
from counterfoil_admin.oauth.exchange import Exchange, read_parameters
from counterfoil_admin.oauth.models import AUTH_METHODS, CODE_GRANTS, SECRET_METHODS, FormRequest
from counterfoil_admin.oauth.registration import MetadataRequest
from counterfoil_admin.oauth.routes import RESOURCE_METADATA
from counterfoil_admin.oauth.server import OAuthServer
from counterfoil_admin.problems import json_response


async def resource_metadata(request: Request) -> Response:
    exchange, path = Exchange(request), request.scope["path"].removeprefix(RESOURCE_METADATA).rstrip("/")
    base, identity = exchange.issuer, exchange.node.loaded.config.identity
    return json_response(
        {
            "resource": base + path,
            "resource_name": "Counterfoil",
            "authorization_servers": [identity.issuer, base] if identity else [base],  # clients take the first
            "scopes_supported": scopes_to_ask(identity, MCP_SCOPES.get(path) or tuple(SCOPES)),
            "bearer_methods_supported": ["header"],
        }
    )


async def server_metadata(request: Request) -> Response:
    exchange = Exchange(request)
    base, config = exchange.issuer, exchange.config
    return json_response(
        {
            "issuer": base,
            "authorization_endpoint": f"{base}/oauth/authorize",
            "token_endpoint": f"{base}/oauth/token",
            "revocation_endpoint": f"{base}/oauth/revoke",
            "introspection_endpoint": f"{base}/oauth/introspect",
            **({"registration_endpoint": f"{base}/oauth/register"} if config.registration else {}),
            "grant_types_supported": [*CODE_GRANTS, "client_credentials"],
            "response_types_supported": ["code"],
            "response_modes_supported": ["query"],
            "code_challenge_methods_supported": ["S256"],
            "scopes_supported": list(SCOPES),
            "token_endpoint_auth_methods_supported": AUTH_METHODS,
            "revocation_endpoint_auth_methods_supported": AUTH_METHODS,
            "introspection_endpoint_auth_methods_supported": SECRET_METHODS,
            "authorization_response_iss_parameter_supported": True,
            "client_id_metadata_document_supported": config.metadata_documents,
        }
    )


async def register(request: Request) -> Response:
    exchange = Exchange(request)
    if not exchange.config.registration:
        return _error("access_denied", "Registration is switched off. Ask an admin for a token.", 403)
    try:
        metadata = await read_json(request)
    except Problem as problem:
        return _error("invalid_client_metadata", problem.message)
    return await exchange.write(
        lambda server: server.create_endpoint_response("client_registration", MetadataRequest(metadata))
    )


async def token(request: Request) -> Response:
    response = await _answer_form(request, OAuthServer.create_token_response)
    if response.status_code == 400:  # a reused code or refresh token has just revoked its grant
        request.app.state.node.tokens.forget()
    return response


async def revoke(request: Request) -> Response:
    response = await _answer_form(request, lambda server, form: server.create_endpoint_response("revocation", form))
    request.app.state.node.tokens.forget()
    if response.status_code == 200:
        await crew.refresh_others()
    return response


async def introspect(request: Request) -> Response:
    return await _answer_form(request, lambda server, form: server.create_endpoint_response("introspection", form))


async def _answer_form(request: Request, respond: Callable[[OAuthServer, FormRequest], Response]) -> Response:
    if not (parameters := read_parameters((await request.body()).decode(errors="replace"))):
        return _error("invalid_request", "Send a form (application/x-www-form-urlencoded) with each parameter once.")
    exchange = Exchange(request)
    return await exchange.write(lambda server: respond(server, exchange.form(parameters)))


def _error(code: str, description: str, status: int = 400) -> Response:
    return json_response({"error": code, "error_description": description}, status)
