"""authlib's authorization server on our tables. One is made for each request, and works within one transaction."""

from datetime import timedelta
from typing import Any

import sqlalchemy as sa
from authlib.oauth2.rfc6749 import AuthorizationServer, OAuth2Request
from authlib.oauth2.rfc6749.requests import JsonRequest
from authlib.oauth2.rfc6750 import BearerTokenGenerator
from authlib.oauth2.rfc9207 import IssuerParameter
from starlette.responses import Response

from counterfoil.auth.principal import Principal
from counterfoil.auth.scopes import parse_scope
from counterfoil.auth.tokens import new_secret, new_token
from counterfoil.config.access import OAuthConfig
from counterfoil.util import clock
from counterfoil_admin import access, grants
from counterfoil_admin.console.pages import redirect
from counterfoil_admin.grants import is_document_url
from counterfoil_admin.oauth import flows
from counterfoil_admin.oauth.lookups import Introspection, Revocation
from counterfoil_admin.oauth.models import Client, FormRequest
from counterfoil_admin.oauth.registration import Registration
from counterfoil_admin.problems import json_response

_LIFETIME = timedelta(hours=1)
_GENERATOR: BearerTokenGenerator[Client, Principal] = BearerTokenGenerator(
    lambda **_: new_token(), lambda **_: new_secret("refresh"), int(_LIFETIME.total_seconds())
)


class _Issuer(IssuerParameter):
    def __init__(self, issuer: str) -> None:
        self._issuer = issuer

    def get_issuer(self) -> str:
        return self._issuer


class OAuthServer(AuthorizationServer[Client, Principal, Response]):
    defer_anonymous_errors = False  # consent.py shows them at once, so that nobody signs in for nothing

    def __init__(self, connection: sa.Connection, issuer: str, config: OAuthConfig) -> None:
        super().__init__()
        self.connection = connection
        self.issuer = issuer
        self.config = config
        self.register_token_generator("default", _GENERATOR.generate)
        self.register_grant(flows.ClientCredentials)
        self.register_grant(flows.Code, [flows.S256Only()])
        self.register_grant(flows.Refresh)
        self.register_extension(_Issuer(issuer))
        self.register_endpoint(Registration(connection))
        self.register_endpoint(Revocation(connection))
        self.register_endpoint(Introspection(connection, issuer))

    def query_client(self, client_id: str) -> Client | None:
        row = access.find_client(self.connection, client_id)
        if not row or row["revoked_at"] or (row["expires_at"] and row["expires_at"] <= clock.now()):
            return None
        return Client(row) if self.config.metadata_documents or not is_document_url(client_id) else None

    def store(self, token: dict[str, Any], client: Client, audience: str, grant_id: str | None = None) -> None:
        name, scopes = client.get_client_id(), parse_scope(token["scope"])
        access.store_token(self.connection, token["access_token"], name, scopes, audience, _LIFETIME, grant_id)
        if grant_id:
            grants.renew(self.connection, grant_id, token.get("refresh_token"))

    def create_oauth2_request(self, request: FormRequest) -> OAuth2Request[Client, Principal]:
        return request

    def create_json_request(self, request: JsonRequest) -> JsonRequest:
        return request

    def handle_response(self, status: int | None, body: Any, headers: list[tuple[str, str]]) -> Response:
        if location := dict(headers).get("Location"):
            return redirect(location)
        return json_response(body, status or 200, dict(headers))

    def send_signal(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Nothing listens."""
