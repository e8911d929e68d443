"""The OAuth endpoints that clients call: discovery, registration, tokens, revocation and introspection.

The authorization endpoint is a page for a person, so it is in `console/consent.py`.
"""

from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response

from counterfoil.auth.principal import MCP_SCOPES, SCOPES
from counterfoil.errors import Problem
from counterfoil_admin import peers
from counterfoil_admin.http.messages import json_response, oauth_error_response, read_json
from counterfoil_admin.http.urls import RESOURCE_METADATA_PATH
from counterfoil_admin.oauth.clients import AUTH_METHODS, CODE_GRANT_TYPES, SECRET_AUTH_METHODS, MetadataRequest
from counterfoil_admin.oauth.identity import scopes_to_ask
from counterfoil_admin.oauth.server import FormRequest, OAuthContext, OAuthServer, read_parameters


async def resource_metadata(request: Request) -> Response:
    """RFC 9728."""
    oauth = OAuthContext(request)
    resource = request.scope["path"].removeprefix(RESOURCE_METADATA_PATH).rstrip("/")
    identity = oauth.node.loaded.config.identity
    servers = [identity.issuer, oauth.issuer] if identity else [oauth.issuer]  # clients take the first
    return json_response(
        {
            "resource": oauth.issuer + resource,
            "resource_name": "Counterfoil",
            "authorization_servers": servers,
            "scopes_supported": scopes_to_ask(identity, MCP_SCOPES.get(resource) or tuple(SCOPES)),
            "bearer_methods_supported": ["header"],
        }
    )


async def server_metadata(request: Request) -> Response:
    """RFC 8414."""
    oauth = OAuthContext(request)
    metadata = {
        "issuer": oauth.issuer,
        "authorization_endpoint": f"{oauth.issuer}/oauth/authorize",
        "token_endpoint": f"{oauth.issuer}/oauth/token",
        "revocation_endpoint": f"{oauth.issuer}/oauth/revoke",
        "introspection_endpoint": f"{oauth.issuer}/oauth/introspect",
        "grant_types_supported": [*CODE_GRANT_TYPES, "client_credentials"],
        "response_types_supported": ["code"],
        "response_modes_supported": ["query"],
        "code_challenge_methods_supported": ["S256"],
        "scopes_supported": list(SCOPES),
        "token_endpoint_auth_methods_supported": AUTH_METHODS,
        "revocation_endpoint_auth_methods_supported": AUTH_METHODS,
        "introspection_endpoint_auth_methods_supported": SECRET_AUTH_METHODS,
        "authorization_response_iss_parameter_supported": True,
        "client_id_metadata_document_supported": oauth.config.metadata_documents,
    }
    if oauth.config.registration:
        metadata["registration_endpoint"] = f"{oauth.issuer}/oauth/register"
    return json_response(metadata)


async def register(request: Request) -> Response:
    oauth = OAuthContext(request)
    if not oauth.config.registration:
        return oauth_error_response("access_denied", "Registration is switched off. Ask an admin for a token.", 403)
    try:
        metadata = MetadataRequest(await read_json(request))
    except Problem as problem:
        return oauth_error_response("invalid_client_metadata", problem.message)
    return await oauth.write(lambda server: server.create_endpoint_response("client_registration", metadata))


async def token(request: Request) -> Response:
    response = await _answer_form(request, OAuthServer.create_token_response)
    if response.status_code == 400:  # a reused code or refresh token may just have had its grant revoked
        request.app.state.node.tokens.forget()
    return response


async def revoke(request: Request) -> Response:
    response = await _answer_form(request, lambda server, form: server.create_endpoint_response("revocation", form))
    request.app.state.node.tokens.forget()
    if response.status_code == 200:
        await peers.refresh()
    return response


async def introspect(request: Request) -> Response:
    return await _answer_form(request, lambda server, form: server.create_endpoint_response("introspection", form))


async def _answer_form(request: Request, respond: Callable[[OAuthServer, FormRequest], Response]) -> Response:
    body = await request.body()
    parameters = read_parameters(body.decode(errors="replace"))
    if not parameters:
        advice = "Send a form (application/x-www-form-urlencoded) with each parameter once."
        return oauth_error_response("invalid_request", advice)
    oauth = OAuthContext(request)
    return await oauth.write(lambda server: respond(server, oauth.form(parameters)))
