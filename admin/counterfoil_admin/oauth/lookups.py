"""Revocation (RFC 7009) and introspection (RFC 7662)."""

from typing import Any

import sqlalchemy as sa
from authlib.oauth2.rfc6749 import OAuth2Request
from authlib.oauth2.rfc7009 import RevocationEndpoint
from authlib.oauth2.rfc7662 import IntrospectionEndpoint

from counterfoil.auth.principal import Principal
from counterfoil.auth.scopes import format_scope
from counterfoil.auth.tokens import look_up, secret_digest
from counterfoil.storage import paging
from counterfoil.storage.tables import tokens
from counterfoil.util import clock
from counterfoil_admin import access, grants
from counterfoil_admin.oauth.models import AUTH_METHODS, SECRET_METHODS, Client, Credential

_Request = OAuth2Request[Client, Principal]


class _RefreshToken(Credential):
    def is_refresh_token_active(self) -> bool:
        return self.row["rotated_at"] is None


class Revocation(RevocationEndpoint[Client, Principal, Credential]):
    CLIENT_AUTH_METHODS = AUTH_METHODS

    def __init__(self, connection: sa.Connection) -> None:
        super().__init__()
        self._connection = connection

    def query_token(self, token_string: str, token_type_hint: str) -> Credential | None:
        return _find(self._connection, token_string, token_type_hint)

    def authenticate_endpoint_client(self, request: _Request) -> Client:
        """A client with no secret, such as one made by `token create`, has only its token to show."""
        token = _find(self._connection, request.form.get("token", ""), "access_token")
        row = token and access.find_client(self._connection, token.row["client"])
        if row and not row["secret_sha256"] and request.form.get("client_id", row["id"]) == row["id"]:
            request.client = Client(row)
            return request.client
        return super().authenticate_endpoint_client(request)

    def revoke_token(self, token: Credential, request: _Request) -> None:
        if isinstance(token, _RefreshToken):
            grants.revoke_grant(self._connection, token.row["client"], token.row["id"], "token_revoked")
        else:
            access.revoke(self._connection, token.row["client"], tokens, token.row["id"])


class Introspection(IntrospectionEndpoint[Client, Principal, Credential]):
    CLIENT_AUTH_METHODS = SECRET_METHODS

    def __init__(self, connection: sa.Connection, issuer: str) -> None:
        super().__init__()
        self._connection = connection
        self._issuer = issuer

    def query_token(self, token_string: str, token_type_hint: str) -> Credential | None:
        return _find(self._connection, token_string, token_type_hint)

    def check_permission(self, token: Credential, client: Client, request: _Request) -> bool:
        """Its own tokens, or any if an admin has let it list them all."""
        return token.check_client(client) or (not client.registration and "access:write" in client.row["scope"].split())

    def create_introspection_payload(self, token: Credential | None) -> dict[str, Any]:
        found = token and look_up(self._connection, token.row["sha256"])  # as the gate would judge it
        if not token or not found or found[1] <= clock.now():
            return {"active": False}
        principal, expires_at = found
        return self.introspect_token(token) | {
            "active": True,
            "token_type": "Bearer",
            "scope": format_scope(principal.scopes),
            "sub": principal.operator or principal.client,
            "iat": int(token.row["created_at"].timestamp()),
            "exp": int(expires_at.timestamp()),
        }

    def introspect_token(self, token: Credential) -> dict[str, Any]:
        row, issuer = token.row, self._issuer
        return {"client_id": row["client"], "scope": row["scope"], "iss": issuer, "aud": issuer + row["audience"]}


def _find(connection: sa.Connection, token: str, kind: str) -> Credential | None:
    if kind == "refresh_token":
        row = grants.find_by_refresh_token(connection, token)
        return _RefreshToken(row) if row else None
    row = paging.row(connection, tokens.select().where(tokens.c.sha256 == secret_digest(token)))
    return Credential(row) if row else None
