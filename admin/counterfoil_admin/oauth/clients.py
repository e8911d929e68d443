"""OAuth clients as Authlib sees them: what each may do, its redirect URIs, and dynamic registration (RFC 7591).

A client that registers itself holds nothing until an operator consents.
"""

import hmac
import re
import secrets
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from authlib.oauth2 import OAuth2Error
from authlib.oauth2.rfc6749 import ClientMixin
from authlib.oauth2.rfc6749.errors import InvalidScopeError
from authlib.oauth2.rfc6749.requests import JsonPayload, JsonRequest
from authlib.oauth2.rfc7591 import ClientRegistrationEndpoint, InvalidClientMetadataError, InvalidRedirectURIError
from sqlalchemy import Connection

from counterfoil.auth.principal import CALLER_SCOPES, OWNER, SCOPES, format_scope
from counterfoil.auth.tokens import new_client_secret, secret_digest
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.accounts import store
from counterfoil_admin.accounts.store import Throttle

SECRET_AUTH_METHODS = ["client_secret_basic", "client_secret_post"]
AUTH_METHODS = [*SECRET_AUTH_METHODS, "none"]
CODE_GRANT_TYPES = ["authorization_code", "refresh_token"]

_UNUSED_LIFETIME = timedelta(days=1)  # of a registration that nobody has consented to
_REGISTRATION_THROTTLES = (
    Throttle("register", 60, timedelta(minutes=1)),
    Throttle("register:day", 2000, _UNUSED_LIFETIME),
)
_STORED_METADATA = ("client_name", "redirect_uris", "token_endpoint_auth_method", "grant_types", "response_types")

_MAX_REDIRECT_URIS = 10
_MAX_URI_LENGTH = 500
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:/[A-Za-z0-9._~:/?\[\]@!$&'()*+,;=%-]*")
_LOOPBACK_ORIGIN = re.compile(r"^(http://(?:localhost|127\.0\.0\.1|\[::1\]))(?::[0-9]{1,5})?(?=[/?]|$)")
_BROWSER_SCHEMES = "about blob data file filesystem ftp intent javascript vbscript view-source ws wss".split()


@dataclass
class Client(ClientMixin):
    """One that an admin made has only the client-credentials grant. One that registered itself never has that."""

    row: JsonObject

    @property
    def registration(self) -> JsonObject:
        """Empty for a client that an admin made."""
        return self.row["registration"] or {}

    def get_client_id(self) -> str:
        return str(self.row["id"])

    def check_client_secret(self, client_secret: str) -> bool:
        return hmac.compare_digest(self.row["secret_sha256"] or "", secret_digest(client_secret))

    def check_endpoint_auth_method(self, method: str, endpoint: str) -> bool:
        if self.registration.get("token_endpoint_auth_method") == "none":
            return method == "none"
        return method in SECRET_AUTH_METHODS

    def check_grant_type(self, grant_type: str) -> bool:
        return grant_type in self.registration.get("grant_types", ["client_credentials"])

    def check_response_type(self, response_type: str) -> bool:
        return response_type == "code" and self.check_grant_type("authorization_code")

    def check_redirect_uri(self, redirect_uri: str) -> bool:
        registered = self.registration.get("redirect_uris", ())
        return any(redirect_matches(each, redirect_uri) for each in registered)

    def get_default_redirect_uri(self) -> str | None:
        registered: list[str] = self.registration.get("redirect_uris", [])
        return registered[0] if len(registered) == 1 else None

    def get_allowed_scope(self, scope: str | None) -> str:
        # A client that registered itself may ask for anything: the limit is what an operator consents to.
        available = frozenset(SCOPES if self.registration else self.row["scope"].split())
        wanted = frozenset((scope or "").split())
        if not wanted:
            wanted = available & CALLER_SCOPES  # leaving the scope out never gets an admin's
        if not wanted or not wanted <= available:
            raise InvalidScopeError(f"Name the scopes that you need in 'scope', out of: {format_scope(available)}.")
        return format_scope(wanted)


# Redirect URIs


def why_not_a_redirect(uri: str) -> str | None:
    """HTTPS, loopback HTTP and an application's own scheme are allowed (RFC 8252)."""
    try:
        parts = urlsplit(uri)
        _ = parts.port  # reading it is what checks it
    except ValueError:
        return "is not a URI"
    if parts.scheme in _BROWSER_SCHEMES:
        return f"may not use the scheme {parts.scheme}"
    if len(uri) > _MAX_URI_LENGTH or not _URI.fullmatch(uri) or "@" in parts.netloc:
        return f"must be an absolute URI of at most {_MAX_URI_LENGTH} characters, with no fragment or user name"
    if parts.scheme == "http" and not is_loopback_redirect(uri):
        return "may use http only for localhost, 127.0.0.1 or [::1]"
    if parts.scheme == "https" and not parts.hostname:
        return "needs a host"
    return None


def redirect_matches(registered: str, requested: str) -> bool:
    """They must be equal, except for a loopback port, since a desktop program takes whichever is free."""
    if why_not_a_redirect(requested):
        return False
    return _without_loopback_port(registered) == _without_loopback_port(requested)


def is_loopback_redirect(uri: str) -> bool:
    return bool(_LOOPBACK_ORIGIN.match(uri))


def _without_loopback_port(uri: str) -> str:
    return _LOOPBACK_ORIGIN.sub(r"\1", uri)


def _check_redirect_uris(uris: Any) -> None:
    is_list_of_text = isinstance(uris, list) and all(isinstance(uri, str) for uri in uris)
    if not is_list_of_text or not 0 < len(uris) <= _MAX_REDIRECT_URIS:
        raise InvalidRedirectURIError(f"'redirect_uris' must be a list of 1 to {_MAX_REDIRECT_URIS} URIs.")
    for number, uri in enumerate(uris, start=1):
        fault = why_not_a_redirect(uri)
        if fault:
            raise InvalidRedirectURIError(f"Redirect URI {number} {fault}.")


# Registration


class MetadataRequest(JsonRequest, JsonPayload):
    """A client's metadata, as the request object that Authlib wants."""

    def __init__(self, metadata: JsonObject) -> None:
        super().__init__("POST", "http://127.0.0.1/")
        self.payload = self
        self._metadata = metadata

    @property
    def data(self) -> JsonObject:
        return self._metadata


class MetadataRules(ClientRegistrationEndpoint[Client]):
    """Checks a client's metadata, whether it came in a registration or in a metadata document."""

    def get_server_metadata(self) -> dict[str, Any]:
        return {"token_endpoint_auth_methods_supported": AUTH_METHODS}

    def extract_client_metadata(self, request: JsonRequest) -> dict[str, Any]:
        """Also fills in defaults, and takes out the grant types and scopes that we do not offer."""
        _check_redirect_uris(request.payload.data.get("redirect_uris"))
        # A logo is never stored or shown, so one that Authlib would refuse, such as a data: URI, does no harm.
        given = {name: value for name, value in request.payload.data.items() if name.partition("#")[0] != "logo_uri"}
        shared_methods = [method for method in supported_auth_methods(given) if method in AUTH_METHODS]
        if shared_methods and given.get("token_endpoint_auth_method") not in AUTH_METHODS:
            given["token_endpoint_auth_method"] = shared_methods[0]
        metadata = super().extract_client_metadata(MetadataRequest(given))

        requested_types = metadata.get("grant_types") or CODE_GRANT_TYPES
        grant_types = [grant_type for grant_type in CODE_GRANT_TYPES if grant_type in requested_types]
        if "authorization_code" not in grant_types:
            raise InvalidClientMetadataError(
                "A client that registers itself must use authorization_code. "
                "For client_credentials, ask an admin to run `counterfoil client create`."
            )
        known_scopes = format_scope(frozenset(metadata.pop("scope", "").split()))
        if known_scopes:
            metadata["scope"] = known_scopes
        if "client_name" in metadata:  # it is shown to people, so nothing in it may be invisible or reorder the text
            metadata["client_name"] = "".join(filter(str.isprintable, metadata["client_name"]))[:100]
        return metadata | {"grant_types": grant_types, "response_types": ["code"]}


class Registration(MetadataRules):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def authenticate_token(self, request: JsonRequest) -> bool:
        return True  # anyone may register

    def generate_client_id(self, request: JsonRequest) -> str:
        return f"app-{secrets.token_hex(12)}"

    def generate_client_secret(self, request: JsonRequest, client_metadata: dict[str, Any] | None = None) -> str | None:
        return new_client_secret() if self.needs_client_secret(client_metadata or {}) else None

    def save_client(self, client_info: dict[str, Any], client_metadata: dict[str, Any], request: JsonRequest) -> Client:
        wait_seconds = store.count_attempt(self._connection, *_REGISTRATION_THROTTLES)
        if wait_seconds:
            raise _TooManyRegistrations(wait_seconds)
        secret = client_info.get("client_secret")
        return register_client(self._connection, client_info["client_id"], client_metadata, secret)


class _TooManyRegistrations(OAuth2Error):
    def __init__(self, wait_seconds: int) -> None:
        description = f"Too many clients have registered. Try again in {wait_seconds} s."
        super().__init__(description, status_code=429, error="temporarily_unavailable")
        self._wait_seconds = wait_seconds

    def get_headers(self) -> list[tuple[str, str]]:
        return [*super().get_headers(), ("Retry-After", str(self._wait_seconds))]


def supported_auth_methods(metadata: JsonObject) -> list[Any]:
    """All the ways in which a client can authenticate. Its token_endpoint_auth_method is then only a preference."""
    methods = metadata.get("token_endpoint_auth_methods_supported")
    return methods if isinstance(methods, list) else []


def register_client(connection: Connection, client_id: str, metadata: JsonObject, secret: str | None = None) -> Client:
    """The URL of a metadata document is registered again at each use, which updates its metadata."""
    now = clock.now()
    row = {
        "id": client_id,
        "secret_sha256": secret_digest(secret) if secret else None,
        "scope": "",
        "creators": [OWNER.client],
        "registration": {name: metadata[name] for name in _STORED_METADATA if name in metadata},
        "created_at": now,
        "expires_at": now + _UNUSED_LIFETIME,
    }
    store.save_registered_client(connection, row)
    return Client(row)
