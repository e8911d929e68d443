"""Authlib's authorization server, connected to our database and to Starlette's requests and responses."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from authlib.oauth2.rfc6749 import AuthorizationServer, OAuth2Request
from authlib.oauth2.rfc6749.requests import BasicOAuth2Payload, JsonRequest
from authlib.oauth2.rfc6750 import BearerTokenGenerator
from authlib.oauth2.rfc9207 import IssuerParameter
from sqlalchemy import Connection
from starlette.requests import Request
from starlette.responses import Response

from counterfoil.auth.principal import Principal, parse_scope
from counterfoil.auth.tokens import new_secret, new_token
from counterfoil.config.model import OAuthConfig
from counterfoil.node import Node
from counterfoil.util import clock
from counterfoil.util.concurrency import concurrency_limit
from counterfoil_admin.accounts import store
from counterfoil_admin.accounts.clients import extend_grant, is_document_url
from counterfoil_admin.accounts.store import OAUTH_LOCKS
from counterfoil_admin.http.messages import json_response, redirect
from counterfoil_admin.http.urls import ServerAddress
from counterfoil_admin.oauth import flows
from counterfoil_admin.oauth.clients import Client, Registration

_T = TypeVar("_T")

_TOKEN_LIFETIME = timedelta(hours=1)
_TOKEN_GENERATOR: BearerTokenGenerator[Client, Principal] = BearerTokenGenerator(
    lambda **_: new_token(), lambda **_: new_secret("refresh"), int(_TOKEN_LIFETIME.total_seconds())
)


def read_parameters(text: str) -> dict[str, str] | None:
    """Parses a form or a query string. Returns None if it is empty, or if it has a parameter twice."""
    parameters: dict[str, str] = {}
    resources: list[str] = []
    for name, value in parse_qsl(text):
        if name == "resource":
            resources.append(value)
        elif name in parameters:
            return None
        else:
            parameters[name] = value
    # RFC 8707 lets `resource` repeat. A token has one audience, so several are joined into a value that is refused.
    if resources:
        parameters["resource"] = " ".join(dict.fromkeys(resources))
    return parameters or None


class FormRequest(OAuth2Request[Any, Any]):
    """A request's parameters, as the request object that Authlib wants."""

    def __init__(self, form: Mapping[str, str], headers: Any, audience: str | None) -> None:
        """`audience` is the path that the form's `resource` names, or None if that is not ours."""
        # Authlib would insist on https in this URI, but TLS ends at a proxy that we cannot see.
        super().__init__("POST", "http://127.0.0.1/", headers=headers)
        # Clients add offline_access to get a refresh token, which they get anyway.
        scope = " ".join(name for name in form.get("scope", "").split() if name != "offline_access")
        self.payload = BasicOAuth2Payload({**form, "scope": scope or None})
        self.audience = audience

    @property
    def form(self) -> Mapping[str, str]:
        return self.payload.data

    @property
    def args(self) -> Mapping[str, str]:
        return {}


class OAuthServer(AuthorizationServer[Client, Principal, Response]):
    """One is made for each request, and works within one transaction."""

    defer_anonymous_errors = False  # the consent page shows them at once, so that nobody signs in for nothing

    def __init__(self, connection: Connection, issuer: str, config: OAuthConfig) -> None:
        super().__init__()
        self.connection = connection
        self.issuer = issuer
        self.config = config
        self.register_token_generator("default", _TOKEN_GENERATOR.generate)
        self.register_grant(flows.ClientCredentialsFlow)
        self.register_grant(flows.AuthorizationCodeFlow, [flows.RequirePkce()])
        self.register_grant(flows.RefreshTokenFlow)
        self.register_extension(_Issuer(issuer))
        self.register_endpoint(Registration(connection))
        self.register_endpoint(flows.Revocation(connection))
        self.register_endpoint(flows.Introspection(connection, issuer))

    def query_client(self, client_id: str) -> Client | None:
        if is_document_url(client_id) and not self.config.metadata_documents:
            return None
        row = store.find(self.connection, "client", client_id)
        if not row or row["revoked_at"]:
            return None
        if row["expires_at"] and row["expires_at"] <= clock.now():
            return None
        return Client(row)

    def store_token(self, token: dict[str, Any], client: Client, audience: str, grant_id: str | None = None) -> None:
        access_token = token["access_token"]
        client_id = client.get_client_id()
        scopes = parse_scope(token["scope"])
        store.insert_token(self.connection, access_token, client_id, scopes, _TOKEN_LIFETIME, audience, grant_id)
        if grant_id:
            extend_grant(self.connection, grant_id, token.get("refresh_token"))

    def create_oauth2_request(self, request: FormRequest) -> OAuth2Request[Client, Principal]:
        return request

    def create_json_request(self, request: JsonRequest) -> JsonRequest:
        return request

    def handle_response(self, status: int | None, body: Any, headers: list[tuple[str, str]]) -> Response:
        by_name = dict(headers)
        if by_name.get("Location"):
            return redirect(by_name["Location"])
        return json_response(body, status or 200, by_name)

    def send_signal(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Nothing listens."""


class _Issuer(IssuerParameter):
    """Adds `iss` to authorization responses (RFC 9207)."""

    def __init__(self, issuer: str) -> None:
        self._issuer = issuer

    def get_issuer(self) -> str:
        return self._issuer


class OAuthContext:
    """The OAuth server for one HTTP request. Authlib is synchronous, so its work runs on the database's threads."""

    def __init__(self, request: Request) -> None:
        self.node: Node = request.app.state.node
        self._address: ServerAddress = request.app.state.address
        self._headers = request.headers
        self._host = request.headers.get("host", "")
        self.config = self.node.loaded.config.oauth
        self.issuer = self._address.base_url(self._host)

    def form(self, parameters: Mapping[str, str]) -> FormRequest:
        if "resource" not in parameters:
            return FormRequest(parameters, self._headers, audience="")
        return FormRequest(parameters, self._headers, self._address.audience(parameters["resource"], self._host))

    async def read(self, job: Callable[[OAuthServer], _T]) -> _T:
        return await self.node.database.read(lambda connection: job(self._server(connection)))

    async def write(self, job: Callable[[OAuthServer], _T]) -> _T:
        async with concurrency_limit(
            "oauth", width=8
        ):  # anyone can send these, so they must not crowd out the actions' writes
            return await self.node.database.write(lambda connection: job(self._server(connection)), OAUTH_LOCKS)

    def _server(self, connection: Connection) -> OAuthServer:
        return OAuthServer(connection, self.issuer, self.config)
