"""The OAuth authorization endpoint: an operator signs in, sees what a client asks for, and approves or denies it."""

from collections.abc import Mapping
from urllib.parse import urlencode

from authlib.oauth2 import OAuth2Error
from starlette.requests import Request
from starlette.responses import Response

from counterfoil.auth.principal import SCOPES, Principal, format_scope
from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.accounts.clients import is_document_url
from counterfoil_admin.console import sessions
from counterfoil_admin.console.pages import html_errors, render, render_error
from counterfoil_admin.console.signin import redirect_to_sign_in
from counterfoil_admin.http.urls import AUTHORIZE_PATH
from counterfoil_admin.oauth import documents
from counterfoil_admin.oauth.clients import is_loopback_redirect, register_client
from counterfoil_admin.oauth.server import FormRequest, OAuthContext, OAuthServer, read_parameters


@html_errors
async def authorize(request: Request) -> Response:
    try:
        if request.method == "POST":
            return await _answer_client(request)
        return await _ask_operator(request)
    except Problem as problem:
        if problem.code not in ("invalid_client", "invalid_request"):
            raise
        return await render_error(request, "This request cannot be approved", problem.message, 400)


async def _ask_operator(request: Request) -> Response:
    parameters = _parse(request.scope["query_string"].decode(errors="replace"))
    oauth = OAuthContext(request)
    operator = await sessions.signed_in(request)
    request.scope["auth"] = operator

    client_id = parameters.get("client_id", "")
    if is_document_url(client_id):
        documents.check_url(client_id, oauth.config)
        if not operator:  # or anyone could make us fetch a URL
            return _sign_in_first(parameters)
        metadata = await documents.fetch_metadata(client_id, oauth.config)
        await oauth.write(lambda server: register_client(server.connection, client_id, metadata))

    # The request is checked before the sign-in, so that nobody signs in only to be told that it is faulty.
    description = await oauth.read(lambda server: _describe(server, oauth.form(parameters), operator))
    if isinstance(description, Response):
        return description
    if not operator:
        return _sign_in_first(parameters)
    return await render(request, "consent.html", description | {"query": urlencode(parameters)}, leaves_site=True)


async def _answer_client(request: Request) -> Response:
    try:
        form = await sessions.read_form(request)
    except sessions.StaleForm as stale:  # whoever is signed in now must see the request for themselves
        sent = (await sessions.read_unchecked_form(request)).get("request", "")
        way_on = ("See the application's request again", f"{AUTHORIZE_PATH}?{urlencode(_parse(sent))}")
        return await render_error(request, "Nothing was approved yet", stale.message, 403, way_on)
    parameters = _parse(form.get("request", ""))
    operator = await sessions.signed_in(request)
    if not operator:
        return _sign_in_first(parameters)
    approver = operator if form.get("decision") == "approve" else None
    oauth = OAuthContext(request)

    def answer(server: OAuthServer) -> Response:
        oauth_request = oauth.form(parameters)
        try:
            grant = server.get_consent_grant(oauth_request, operator)
        except OAuth2Error as error:
            return _refuse(server, oauth_request, error)
        return server.create_authorization_response(oauth_request, approver, grant)

    return await oauth.write(answer)


def _describe(server: OAuthServer, request: FormRequest, operator: Principal | None) -> JsonObject | Response:
    """The values for the consent page, or the redirect that tells the client what is wrong with its request."""
    try:
        redirect_uri = server.get_consent_grant(request, operator).redirect_uri or ""
    except OAuth2Error as error:
        return _refuse(server, request, error)
    requested = (request.payload.scope or "").split()
    granted = (request.scope or "").split()
    return {
        "client": request.client.get_client_id(),
        "name": request.client.registration.get("client_name"),
        "redirect_uri": redirect_uri,
        "is_local": is_loopback_redirect(redirect_uri),
        "resource": f"{server.issuer}{request.audience}",
        "scopes": {name: SCOPES[name] for name in granted},
        "withheld": format_scope(frozenset(requested).difference(granted)),
    }


def _refuse(server: OAuthServer, request: FormRequest, error: OAuth2Error) -> Response:
    """Anyone can register a redirect URI, so a visitor who is not signed in is never sent off to a web site."""
    if error.redirect_uri and (request.user or is_loopback_redirect(error.redirect_uri)):
        return server.handle_error_response(request, error)
    advice = "Remove the gateway from the application, and add it again."
    raise Problem("invalid_request", f"{error.description.removesuffix('.')} ({error.error}). {advice}")


def _parse(query: str) -> dict[str, str]:
    parameters = read_parameters(query)
    if not parameters:
        raise Problem("invalid_request", "The application must send its parameters, and each only once.")
    return parameters


def _sign_in_first(parameters: Mapping[str, str]) -> Response:
    return redirect_to_sign_in(f"{AUTHORIZE_PATH}?{urlencode(parameters)}")
