"""Our storage behind Authlib's flows: the three grant types, revocation (RFC 7009) and introspection (RFC 7662).

Authlib runs each flow and calls these methods. They also add the `resource` parameter of RFC 8707.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from authlib.oauth2 import OAuth2Error
from authlib.oauth2.rfc6749 import AuthorizationCodeMixin, ClientMixin, OAuth2Request, TokenMixin
from authlib.oauth2.rfc6749.errors import InvalidGrantError, InvalidScopeError
from authlib.oauth2.rfc6749.grants import AuthorizationCodeGrant, ClientCredentialsGrant, RefreshTokenGrant
from authlib.oauth2.rfc7009 import RevocationEndpoint
from authlib.oauth2.rfc7636 import CodeChallenge
from authlib.oauth2.rfc7662 import IntrospectionEndpoint
from sqlalchemy import Connection

from counterfoil.auth.principal import Principal, format_scope
from counterfoil.auth.store import find_operator, find_token
from counterfoil.auth.tokens import new_secret
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.accounts import store
from counterfoil_admin.accounts.clients import create_grant, revoke, revoke_grant
from counterfoil_admin.oauth.clients import AUTH_METHODS, SECRET_AUTH_METHODS, Client

if TYPE_CHECKING:
    from counterfoil_admin.oauth.server import OAuthServer

_Request = OAuth2Request[Client, Principal]


@dataclass
class Credential(TokenMixin, AuthorizationCodeMixin):
    """An access token with its own row, or a code or a refresh token with its grant's row."""

    row: JsonObject

    def check_client(self, client: ClientMixin) -> bool:
        return bool(self.row["client"] == client.get_client_id())

    def get_scope(self) -> str:
        return str(self.row["scope"])

    def get_redirect_uri(self) -> str:
        return self.row["redirect_uri"] or ""


class _RefreshToken(Credential):
    def is_refresh_token_active(self) -> bool:
        return self.row["rotated_at"] is None


# Grant types


class ClientCredentialsFlow(ClientCredentialsGrant[Client, Principal]):
    TOKEN_ENDPOINT_AUTH_METHODS = SECRET_AUTH_METHODS
    server: "OAuthServer"

    def save_token(self, token: dict[str, Any]) -> None:
        self.server.store_token(token, self.request.client, _audience(self.request))


class RequirePkce(CodeChallenge):
    """Every authorization code needs PKCE, and only with S256."""

    SUPPORTED_CODE_CHALLENGE_METHOD: ClassVar[list[str]] = ["S256"]  # type: ignore[misc]

    def is_code_challenge_required(self, request: OAuth2Request[Any, Any]) -> bool:
        return True

    def get_authorization_code_challenge(self, authorization_code: Credential) -> str:
        return str(authorization_code.row["code_challenge"])

    def get_authorization_code_challenge_method(self, authorization_code: Credential) -> str:
        return "S256"


class AuthorizationCodeFlow(AuthorizationCodeGrant[Client, Principal, Credential]):
    TOKEN_ENDPOINT_AUTH_METHODS = AUTH_METHODS
    server: "OAuthServer"

    def validate_authorization_request_payload(self, redirect_uri: str) -> None:
        super().validate_authorization_request_payload(redirect_uri)
        _audience(self.request)  # raises for a resource that is not ours

    def resolve_scope(self, scope: str | None) -> str:
        """What was asked for, less what the operator does not hold."""
        wanted = super().resolve_scope(scope)
        operator = self.request.user
        if not operator:
            return wanted
        held = operator.scopes.intersection(wanted.split())
        if not held:
            raise InvalidScopeError(f"The operator who signed in holds none of: {wanted}.")
        return format_scope(held)

    def generate_authorization_code(self) -> str:
        return new_secret("code")

    def save_authorization_code(self, code: str, request: _Request) -> None:
        terms = {
            "scope": request.scope,
            "audience": _audience(request),
            "redirect_uri": request.payload.redirect_uri,
            "code_challenge": request.payload.data["code_challenge"],
        }
        create_grant(self.server.connection, request.user, request.client.get_client_id(), code, terms)

    def query_authorization_code(self, code: str, client: Client) -> Credential | None:
        grant = store.find_grant_by_code(self.server.connection, code)
        if not grant or grant["client"] != client.get_client_id():
            return None
        return Credential(grant)

    def authenticate_user(self, authorization_code: Credential) -> Principal | None:
        return find_operator(self.server.connection, authorization_code.row["operator"])

    def save_token(self, token: dict[str, Any]) -> None:
        grant = self.request.authorization_code.row
        audience = _audience(self.request, grant["audience"])
        self.server.store_token(token, self.request.client, audience, grant["id"])

    def delete_authorization_code(self, authorization_code: Credential) -> None:
        """This runs after PKCE has been checked, so someone who has only seen a code cannot get its grant revoked."""
        grant_id = authorization_code.row["id"]
        if not store.redeem_code(self.server.connection, grant_id):
            revoke_grant(self.server.connection, "gateway", grant_id, "code_reused")
            raise InvalidGrantError("This code was already used, so its tokens are revoked. Sign in again.")


class RefreshTokenFlow(RefreshTokenGrant[Client, Principal, Credential]):
    TOKEN_ENDPOINT_AUTH_METHODS = AUTH_METHODS
    INCLUDE_NEW_REFRESH_TOKEN = True
    server: "OAuthServer"

    def authenticate_refresh_token(self, refresh_token: str) -> Credential | None:
        grant = store.find_grant_by_refresh_token(self.server.connection, refresh_token)
        return Credential(grant) if grant else None

    def authenticate_user(self, refresh_token: Credential) -> Principal | None:
        return find_operator(self.server.connection, refresh_token.row["operator"])

    def save_token(self, token: dict[str, Any]) -> None:
        grant = self.request.refresh_token.row
        audience = _audience(self.request, grant["audience"])
        first_used_at = store.use_refresh_token(self.server.connection, grant["id"], grant["sha256"])
        # Clients refresh in parallel, so a second use counts as theft only after a grace period.
        if first_used_at and clock.now() - first_used_at >= self.server.config.refresh_grace:
            revoke_grant(self.server.connection, "gateway", grant["id"], "refresh_token_reused")
            raise InvalidGrantError("This refresh token was already used, so its grant is revoked. Sign in again.")
        self.server.store_token(token, self.request.client, audience, grant["id"])

    def revoke_old_credential(self, refresh_token: Credential) -> None:
        """`save_token` has done this, before there was a new refresh token that would be retired with the old."""


def _audience(request: _Request, consented: str = "") -> str:
    """The resource that a token is for, or "" for all. Consent for one resource yields tokens for no other."""
    requested: str | None = request.audience if "resource" in request.form else consented
    if requested is None:
        raise OAuth2Error("Name a single resource, which must be one of this server's.", error="invalid_target")
    if consented and consented != requested:
        raise OAuth2Error(f"Consent was given for the resource {consented} only.", error="invalid_target")
    return requested


# Revocation and introspection


class Revocation(RevocationEndpoint[Client, Principal, Credential]):
    CLIENT_AUTH_METHODS = AUTH_METHODS

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def query_token(self, token_string: str, token_type_hint: str) -> Credential | None:
        return _find_token(self._connection, token_string, token_type_hint)

    def authenticate_endpoint_client(self, request: _Request) -> Client:
        """A client with no secret, such as one made by `token create`, has only the token itself to show."""
        token = store.find_token_by_secret(self._connection, request.form.get("token", ""))
        client = store.find(self._connection, "client", token["client"]) if token else None
        if client and not client["secret_sha256"] and request.form.get("client_id") in (None, client["id"]):
            request.client = Client(client)
            return request.client
        return super().authenticate_endpoint_client(request)

    def revoke_token(self, token: Credential, request: _Request) -> None:
        if isinstance(token, _RefreshToken):
            revoke_grant(self._connection, token.row["client"], token.row["id"], "token_revoked")
        else:
            revoke(self._connection, token.row["client"], "token", token.row["id"])


class Introspection(IntrospectionEndpoint[Client, Principal, Credential]):
    CLIENT_AUTH_METHODS = SECRET_AUTH_METHODS

    def __init__(self, connection: Connection, issuer: str) -> None:
        super().__init__()
        self._connection = connection
        self._issuer = issuer

    def query_token(self, token_string: str, token_type_hint: str) -> Credential | None:
        return _find_token(self._connection, token_string, token_type_hint)

    def check_permission(self, token: Credential, client: Client, request: _Request) -> bool:
        """A client may ask about its own tokens, or about any if an admin has let it list them all."""
        may_list_tokens = not client.registration and "access:write" in client.row["scope"].split()
        return may_list_tokens or token.check_client(client)

    def create_introspection_payload(self, token: Credential | None) -> dict[str, Any]:
        found = find_token(self._connection, token.row["sha256"]) if token else None  # as the middleware would
        if not token or not found:
            return {"active": False}
        principal, expires_at = found
        if expires_at <= clock.now():
            return {"active": False}
        return self.introspect_token(token) | {
            "active": True,
            "token_type": "Bearer",
            "scope": format_scope(principal.scopes),
            "sub": principal.operator or principal.client,
            "iat": int(token.row["created_at"].timestamp()),
            "exp": int(expires_at.timestamp()),
        }

    def introspect_token(self, token: Credential) -> dict[str, Any]:
        return {
            "client_id": token.row["client"],
            "scope": token.row["scope"],
            "iss": self._issuer,
            "aud": self._issuer + token.row["audience"],
        }


def _find_token(connection: Connection, token: str, token_type: str) -> Credential | None:
    if token_type == "refresh_token":
        grant = store.find_grant_by_refresh_token(connection, token)
        return _RefreshToken(grant) if grant else None
    row = store.find_token_by_secret(connection, token)
    return Credential(row) if row else None
