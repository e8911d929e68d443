"""Our requests and rows, in the shapes that authlib asks for."""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from authlib.oauth2.rfc6749 import AuthorizationCodeMixin, ClientMixin, OAuth2Request, TokenMixin
from authlib.oauth2.rfc6749.errors import InvalidScopeError
from authlib.oauth2.rfc6749.requests import BasicOAuth2Payload

from counterfoil.auth.scopes import CALLER_SCOPES, SCOPES, format_scope
from counterfoil.auth.tokens import secret_digest
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.oauth import redirects

SECRET_METHODS = ["client_secret_basic", "client_secret_post"]
AUTH_METHODS = [*SECRET_METHODS, "none"]
CODE_GRANTS = ["authorization_code", "refresh_token"]


class FormRequest(OAuth2Request[Any, Any]):
    def __init__(self, form: Mapping[str, str], headers: Any, audience: str | None) -> None:
        # authlib would judge the transport by this URI, but TLS ends at a proxy that we cannot see.
        super().__init__("POST", "http://127.0.0.1/", headers=headers)
        # Clients add offline_access to get a refresh token, which they get anyway.
        scope = " ".join(name for name in form.get("scope", "").split() if name != "offline_access")
        self.payload = BasicOAuth2Payload({**form, "scope": scope or None})
        self.audience = audience
        """None if the `resource` that it names is not ours."""

    @property
    def form(self) -> Mapping[str, str]:
        return self.payload.data

    @property
    def args(self) -> Mapping[str, str]:
        return {}


@dataclass
class Client(ClientMixin):
    """One that an admin made has the client-credentials grant alone; one that registered itself never has it."""

    row: JsonObject

    @property
    def registration(self) -> JsonObject:
        return self.row["registration"] or {}

    def get_client_id(self) -> str:
        return str(self.row["id"])

    def check_client_secret(self, client_secret: str) -> bool:
        return hmac.compare_digest(self.row["secret_sha256"] or "", secret_digest(client_secret))

    def check_endpoint_auth_method(self, method: str, endpoint: str) -> bool:
        is_public = self.registration.get("token_endpoint_auth_method") == "none"
        return method == "none" if is_public else method in SECRET_METHODS

    def check_grant_type(self, grant_type: str) -> bool:
        return grant_type in self.registration.get("grant_types", ["client_credentials"])

    def check_response_type(self, response_type: str) -> bool:
        return response_type == "code" and self.check_grant_type("authorization_code")

    def check_redirect_uri(self, redirect_uri: str) -> bool:
        return any(redirects.matches(own, redirect_uri) for own in self.registration.get("redirect_uris", ()))

    def get_default_redirect_uri(self) -> str | None:
        own: list[str] = self.registration.get("redirect_uris", [])
        return own[0] if len(own) == 1 else None

    def get_allowed_scope(self, scope: str | None) -> str:
        # A client that registered itself may ask for anything: the limit is what an operator consents to.
        own = frozenset(SCOPES if self.registration else self.row["scope"].split())
        wanted = frozenset((scope or "").split()) or own & CALLER_SCOPES  # an omitted scope never means admin
        if not wanted or not wanted <= own:
            raise InvalidScopeError(f"Name the scopes that you need in 'scope', out of: {format_scope(own)}.")
        return format_scope(wanted)


@dataclass
class Credential(TokenMixin, AuthorizationCodeMixin):
    """An access token with its row, or a code or refresh token with its grant's."""

    row: JsonObject

    def check_client(self, client: ClientMixin) -> bool:
        return bool(self.row["client"] == client.get_client_id())

    def get_scope(self) -> str:
        return str(self.row["scope"])

    def get_redirect_uri(self) -> str:
        return self.row["redirect_uri"] or ""
