"""The three grants. authlib runs each; these say how it is stored, and add RFC 8707's `resource`."""

from typing import TYPE_CHECKING, Any, ClassVar

from authlib.oauth2 import OAuth2Error
from authlib.oauth2.rfc6749 import OAuth2Request
from authlib.oauth2.rfc6749.errors import InvalidGrantError, InvalidScopeError
from authlib.oauth2.rfc6749.grants import AuthorizationCodeGrant, ClientCredentialsGrant, RefreshTokenGrant
from authlib.oauth2.rfc7636 import CodeChallenge

from counterfoil.auth.operators import find_operator
from counterfoil.auth.principal import Principal
from counterfoil.auth.scopes import format_scope
from counterfoil.auth.tokens import new_secret
from counterfoil_admin import grants
from counterfoil_admin.oauth.models import AUTH_METHODS, SECRET_METHODS, Client, Credential

if TYPE_CHECKING:
    from counterfoil_admin.oauth.server import OAuthServer

_Request = OAuth2Request[Client, Principal]


class S256Only(CodeChallenge):
    SUPPORTED_CODE_CHALLENGE_METHOD: ClassVar[list[str]] = ["S256"]  # type: ignore[misc]

    def is_code_challenge_required(self, request: OAuth2Request[Any, Any]) -> bool:
        return True

    def get_authorization_code_challenge(self, authorization_code: Credential) -> str:
        return str(authorization_code.row["code_challenge"])

    def get_authorization_code_challenge_method(self, authorization_code: Credential) -> str:
        return "S256"


class ClientCredentials(ClientCredentialsGrant[Client, Principal]):
    TOKEN_ENDPOINT_AUTH_METHODS = SECRET_METHODS
    server: "OAuthServer"

    def save_token(self, token: dict[str, Any]) -> None:
        self.server.store(token, self.request.client, _audience(self.request))


class Code(AuthorizationCodeGrant[Client, Principal, Credential]):
    TOKEN_ENDPOINT_AUTH_METHODS = AUTH_METHODS
    server: "OAuthServer"

    def validate_authorization_request_payload(self, redirect_uri: str) -> None:
        super().validate_authorization_request_payload(redirect_uri)
        _audience(self.request)

    def resolve_scope(self, scope: str | None) -> str:
        """What was asked for, less what the operator does not hold."""
        wanted = super().resolve_scope(scope)
        if not (operator := self.request.user):
            return wanted
        if not (held := operator.scopes.intersection(wanted.split())):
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
        grants.create_grant(self.server.connection, request.user, request.client.get_client_id(), code, terms)

    def query_authorization_code(self, code: str, client: Client) -> Credential | None:
        row = grants.find_by_code(self.server.connection, code)
        return Credential(row) if row and row["client"] == client.get_client_id() else None

    def authenticate_user(self, authorization_code: Credential) -> Principal | None:
        return find_operator(self.server.connection, authorization_code.row["operator"])

    def save_token(self, token: dict[str, Any]) -> None:
        grant = self.request.authorization_code.row
        self.server.store(token, self.request.client, _audience(self.request, grant["audience"]), grant["id"])

    def delete_authorization_code(self, authorization_code: Credential) -> None:
        """This runs after PKCE has been checked, so someone who has only seen a code cannot end its grant."""
        connection, grant_id = self.server.connection, authorization_code.row["id"]
        if not grants.redeem_code(connection, grant_id):
            grants.revoke_grant(connection, "gateway", grant_id, "code_reused")
            raise InvalidGrantError("This code was already used, so its tokens are revoked. Sign in again.")


class Refresh(RefreshTokenGrant[Client, Principal, Credential]):
    TOKEN_ENDPOINT_AUTH_METHODS = AUTH_METHODS
    INCLUDE_NEW_REFRESH_TOKEN = True
    server: "OAuthServer"

    def authenticate_refresh_token(self, refresh_token: str) -> Credential | None:
        row = grants.find_by_refresh_token(self.server.connection, refresh_token)
        return Credential(row) if row else None

    def authenticate_user(self, refresh_token: Credential) -> Principal | None:
        return find_operator(self.server.connection, refresh_token.row["operator"])

    def save_token(self, token: dict[str, Any]) -> None:
        connection, grant = self.server.connection, self.request.refresh_token.row
        audience = _audience(self.request, grant["audience"])
        if not grants.rotate(connection, grant["id"], grant["sha256"], self.server.config.refresh_grace):
            grants.revoke_grant(connection, "gateway", grant["id"], "refresh_token_reused")
            raise InvalidGrantError("This refresh token was already used, so its grant is revoked. Sign in again.")
        self.server.store(token, self.request.client, audience, grant["id"])

    def revoke_old_credential(self, refresh_token: Credential) -> None:
        """`save_token` has done it, before there was a new token that would be retired too."""


def _audience(request: _Request, consented: str = "") -> str:
    """A consent for one resource yields tokens for no other."""
    asked: str | None = request.audience if "resource" in request.form else consented
    if asked is None:
        raise OAuth2Error("Name a single resource, which must be one of this server's.", error="invalid_target")
    if consented not in ("", asked):
        raise OAuth2Error(f"Consent was given for the resource {consented} only.", error="invalid_target")
    return asked
