"""The authorization endpoint: an operator signs in, sees what a client asks for, and decides."""

from collections.abc import Mapping
from urllib.parse import urlencode

from authlib.oauth2 import OAuth2Error
from starlette.requests import Request
from starlette.responses import Response

from counterfoil.auth.principal import Principal
from counterfoil.auth.scopes import SCOPES, format_scope
from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.console import sessions
from counterfoil_admin.console.pages import page, render, render_error
from counterfoil_admin.console.signin import AUTHORIZE, to_sign_in
from counterfoil_admin.grants import is_document_url
from counterfoil_admin.oauth import documents
from counterfoil_admin.oauth.exchange import Exchange, read_parameters
from counterfoil_admin.oauth.models import FormRequest
from counterfoil_admin.oauth.redirects import is_loopback_redirect
from counterfoil_admin.oauth.registration import store_client
from counterfoil_admin.oauth.server import OAuthServer


@page
async def authorize(request: Request) -> Response:
    try:
        if request.method == "POST":
            form = await sessions.read_form(request)
            return await _decide(request, _parameters(form.get("request", "")), form.get("decision") == "approve")
        return await _ask(request, _parameters(request.scope["query_string"].decode(errors="replace")))
    except Problem as problem:
        if problem.code not in ("invalid_client", "invalid_request"):
            raise
        return await render_error(request, "This request cannot be approved", problem.message, 400)


async def _ask(request: Request, parameters: Mapping[str, str]) -> Response:
    exchange, client_id = Exchange(request), parameters.get("client_id", "")
    operator = request.scope["auth"] = await sessions.signed_in(request)
    if is_document_url(client_id):
        documents.check_url(client_id, exchange.config)
        if not operator:  # or anyone could make us fetch a URL
            return _sign_in_first(parameters)
        metadata = await documents.fetch_metadata(client_id, exchange.config)
        await exchange.write(lambda server: store_client(server.connection, client_id, metadata))
    shown = await exchange.read(lambda server: _describe(server, exchange.form(parameters), operator))
    if isinstance(shown, Response):
        return shown
    if not operator:
        return _sign_in_first(parameters)
    return await render(request, "consent.html", shown | {"query": urlencode(parameters)}, leaves_site=True)


async def _decide(request: Request, parameters: Mapping[str, str], approved: bool) -> Response:
    if not (operator := await sessions.signed_in(request)):
        return _sign_in_first(parameters)
    exchange = Exchange(request)

    def answer(server: OAuthServer) -> Response:
        form = exchange.form(parameters)
        try:
            grant = server.get_consent_grant(form, operator)
        except OAuth2Error as error:
            return _refuse(server, form, error)
        return server.create_authorization_response(form, operator if approved else None, grant)

    return await exchange.write(answer)


def _describe(server: OAuthServer, form: FormRequest, operator: Principal | None) -> JsonObject | Response:
    try:
        redirect_uri = server.get_consent_grant(form, operator).redirect_uri or ""
    except OAuth2Error as error:
        return _refuse(server, form, error)
    granted = (form.scope or "").split()
    return {
        "client": form.client.get_client_id(),
        "name": form.client.registration.get("client_name"),
        "redirect_uri": redirect_uri,
        "is_local": is_loopback_redirect(redirect_uri),
        "resource": f"{server.issuer}{form.audience}",
        "scopes": {name: SCOPES[name] for name in granted},
        "withheld": format_scope(frozenset((form.payload.scope or "").split()).difference(granted)),
    }


def _refuse(server: OAuthServer, form: FormRequest, error: OAuth2Error) -> Response:
    """Anyone can register a redirect URI, so a visitor who is not signed in is never sent off to a web site."""
    if error.redirect_uri and (form.user or is_loopback_redirect(error.redirect_uri)):
        return server.handle_error_response(form, error)
    advice = "Remove the gateway from the application, and add it again."
    raise Problem("invalid_request", f"{error.description.removesuffix('.')} ({error.error}). {advice}")


def _parameters(query: str) -> dict[str, str]:
    if not (parameters := read_parameters(query)):
        raise Problem("invalid_request", "The application must send its parameters, and each only once.")
    return parameters


def _sign_in_first(parameters: Mapping[str, str]) -> Response:
    return to_sign_in(f"{AUTHORIZE}?{urlencode(parameters)}")
