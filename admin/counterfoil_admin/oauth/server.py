"""authlib's authorization server on our tables. It is synchronous, so the routes run it in a thread."""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from authlib.oauth2 import OAuth2Error
from authlib.oauth2.rfc6749 import AuthorizationServer, ClientMixin, OAuth2Request, TokenMixin, grants
from authlib.oauth2.rfc6749.errors import InvalidScopeError
from authlib.oauth2.rfc6749.requests import BasicOAuth2Payload
from authlib.oauth2.rfc6750 import BearerTokenGenerator
from authlib.oauth2.rfc7009 import RevocationEndpoint
from starlette.datastructures import Headers
from starlette.responses import Response

from counterfoil.auth.scopes import CALLER_SCOPES, format_scope, parse_scope
from counterfoil.auth.tokens import new_token, secret_digest
from counterfoil.jsontext import JsonObject
from counterfoil.storage import paging
from counterfoil.storage.database import Database
from counterfoil.storage.tables import tokens
from counterfoil_admin import access
from counterfoil_admin.problems import json_response

AUTH_METHODS = ["client_secret_basic", "client_secret_post"]
_LIFETIME = timedelta(hours=1)


class FormRequest(OAuth2Request):
    def __init__(self, form: Mapping[str, str], headers: Headers, audience: str | None) -> None:
        # authlib would judge the transport by this URI, but TLS ends at a proxy that we cannot see.
        super().__init__("POST", "http://127.0.0.1/", headers=headers)
        self.payload = BasicOAuth2Payload(form)
        self.audience = audience
        """None if the `resource` that it names is not ours."""

    @property
    def form(self) -> Mapping[str, str]:
        return self.payload.data

    @property
    def args(self) -> Mapping[str, str]:
        return {}


@dataclass
class _Client(ClientMixin):
    row: JsonObject

    def get_client_id(self) -> str:
        return str(self.row["id"])

    def check_client_secret(self, client_secret: str) -> bool:
        return hmac.compare_digest(self.row["secret_sha256"] or "", secret_digest(client_secret))

    def check_endpoint_auth_method(self, method: str, endpoint: str) -> bool:
        return method in AUTH_METHODS

    def check_grant_type(self, grant_type: str) -> bool:
        return grant_type == "client_credentials"

    def get_allowed_scope(self, scope: str | None) -> str:
        own = parse_scope(self.row["scope"])
        # An omitted scope never means admin.
        wanted = frozenset((scope or "").split()) - {"offline_access"} or own & CALLER_SCOPES
        if not wanted or not wanted <= own:
            raise InvalidScopeError(f"Name the scopes that you need in 'scope'. This client has: {self.row['scope']}.")
        return format_scope(wanted)


@dataclass
class _Token(TokenMixin):
    row: JsonObject

    def check_client(self, client: _Client) -> bool:
        return bool(self.row["client"] == client.get_client_id())


class _ClientCredentials(grants.ClientCredentialsGrant):
    TOKEN_ENDPOINT_AUTH_METHODS = AUTH_METHODS

    def validate_token_request(self) -> None:
        super().validate_token_request()
        if self.request.audience is None:
            raise OAuth2Error("The resource is not one of this server's.", error="invalid_target")


class _Revocation(RevocationEndpoint):
    CLIENT_AUTH_METHODS = AUTH_METHODS

    def __init__(self, database: Database) -> None:
        super().__init__()
        self._database = database

    def query_token(self, token_string: str, token_type_hint: str) -> _Token | None:
        query = tokens.select().where(tokens.c.sha256 == secret_digest(token_string))
        row = self._database.read_now(lambda connection: paging.row(connection, query))
        return _Token(row) if row else None

    def revoke_token(self, token: _Token, request: OAuth2Request) -> None:
        row = token.row
        self._database.write_now(lambda connection: access.revoke(connection, row["client"], tokens, row["id"]))


class OAuthServer(AuthorizationServer[_Client, Any, Response]):
    def __init__(self, database: Database) -> None:
        super().__init__()
        self._database = database
        generator: BearerTokenGenerator = BearerTokenGenerator(
            lambda **_: new_token(), expires_generator=int(_LIFETIME.total_seconds())
        )
        self.register_token_generator("default", generator)
        self.register_grant(_ClientCredentials)
        self.register_endpoint(_Revocation(database))

    def query_client(self, client_id: str) -> _Client | None:
        row = self._database.read_now(lambda connection: access.find_client(connection, client_id))
        return _Client(row) if row and not row["revoked_at"] else None

    def save_token(self, token: dict[str, Any], request: OAuth2Request[_Client, Any]) -> None:
        client, scopes = request.client.get_client_id(), parse_scope(token["scope"])
        self._database.write_now(
            lambda c: access.store_token(c, token["access_token"], client, scopes, request.audience, _LIFETIME)
        )

    def create_oauth2_request(self, request: FormRequest) -> OAuth2Request[_Client, Any]:
        return request

    def handle_response(self, status: int | None, body: Any, headers: list[tuple[str, str]]) -> Response:
        return json_response(body, status or 200, dict(headers))

    def send_signal(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Nothing listens."""
