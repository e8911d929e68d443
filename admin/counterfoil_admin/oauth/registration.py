"""Clients that register themselves (RFC 7591). They hold nothing until an operator consents."""

import secrets
from datetime import timedelta
from typing import Any

import sqlalchemy as sa
from authlib.oauth2 import OAuth2Error
from authlib.oauth2.rfc6749.requests import JsonPayload, JsonRequest
from authlib.oauth2.rfc7591 import ClientRegistrationEndpoint, InvalidClientMetadataError, InvalidRedirectURIError

from counterfoil.auth.principal import OWNER
from counterfoil.auth.scopes import format_scope
from counterfoil.auth.tokens import new_client_secret, secret_digest
from counterfoil.storage.engine import upsert
from counterfoil.storage.tables import clients
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin import throttles
from counterfoil_admin.oauth.models import AUTH_METHODS, CODE_GRANTS, Client
from counterfoil_admin.oauth.redirects import why_not_a_redirect
from counterfoil_admin.throttles import Throttle

UNUSED_LASTS = timedelta(days=1)
_MOST_REDIRECTS = 10
_LIMITS = (Throttle("register", 60, timedelta(minutes=1)), Throttle("register:day", 2000, UNUSED_LASTS))
_KEPT = ("client_name", "redirect_uris", "token_endpoint_auth_method", "grant_types", "response_types")


class MetadataRequest(JsonRequest, JsonPayload):
    def __init__(self, metadata: JsonObject) -> None:
        super().__init__("POST", "http://127.0.0.1/")
        self.payload = self
        self._metadata = metadata

    @property
    def data(self) -> JsonObject:
        return self._metadata


class Throttled(OAuth2Error):
    def __init__(self, wait: int) -> None:
        description = f"Too many clients have registered. Try again in {wait} s."
        super().__init__(description, status_code=429, error="temporarily_unavailable")
        self._wait = wait

    def get_headers(self) -> list[tuple[str, str]]:
        return [*super().get_headers(), ("Retry-After", str(self._wait))]


class MetadataRules(ClientRegistrationEndpoint[Client]):
    """The half of registration that metadata documents share."""

    def get_server_metadata(self) -> dict[str, Any]:
        return {"token_endpoint_auth_methods_supported": AUTH_METHODS}

    def extract_client_metadata(self, request: JsonRequest) -> dict[str, Any]:
        """Checks it, fills in defaults, and takes out the grants and scopes that are not on offer."""
        _check_redirects(request.payload.data.get("redirect_uris"))
        # A logo is never stored or shown, so one that authlib would refuse, such as a data: URI, does no harm.
        given = {name: value for name, value in request.payload.data.items() if name.partition("#")[0] != "logo_uri"}
        shared_methods = [method for method in supported_methods(given) if method in AUTH_METHODS]
        if shared_methods and given.get("token_endpoint_auth_method") not in AUTH_METHODS:
            given["token_endpoint_auth_method"] = shared_methods[0]
        metadata = super().extract_client_metadata(MetadataRequest(given))
        offered = [grant for grant in CODE_GRANTS if grant in (metadata.get("grant_types") or CODE_GRANTS)]
        if "authorization_code" not in offered:
            raise InvalidClientMetadataError(
                "A client that registers itself must use authorization_code. "
                "For client_credentials, ask an admin to run `counterfoil client create`."
            )
        if scope := format_scope(frozenset(metadata.pop("scope", "").split())):
            metadata["scope"] = scope
        if "client_name" in metadata:  # it is shown to people, so nothing in it may be invisible or reorder the text
            metadata["client_name"] = "".join(filter(str.isprintable, metadata["client_name"]))[:100]
        return metadata | {"grant_types": offered, "response_types": ["code"]}


class Registration(MetadataRules):
    def __init__(self, connection: sa.Connection) -> None:
        super().__init__()
        self._connection = connection

    def authenticate_token(self, request: JsonRequest) -> bool:
        return True

    def generate_client_id(self, request: JsonRequest) -> str:
        return f"app-{secrets.token_hex(12)}"

    def generate_client_secret(self, request: JsonRequest, client_metadata: dict[str, Any] | None = None) -> str | None:
        return new_client_secret() if self.needs_client_secret(client_metadata or {}) else None

    def save_client(self, client_info: dict[str, Any], client_metadata: dict[str, Any], request: JsonRequest) -> Client:
        connection = self._connection
        if wait := throttles.admit(connection, *_LIMITS):
            raise Throttled(wait)
        return store_client(connection, client_info["client_id"], client_metadata, client_info.get("client_secret"))


def supported_methods(metadata: JsonObject) -> list[Any]:
    """All the ways in which a client can authenticate. Its token_endpoint_auth_method is then only a preference."""
    methods = metadata.get("token_endpoint_auth_methods_supported")
    return methods if isinstance(methods, list) else []


def store_client(connection: sa.Connection, client_id: str, metadata: JsonObject, secret: str | None = None) -> Client:
    """For a known id, which is a metadata document's, only the metadata is replaced."""
    now = clock.now()
    row = {
        "id": client_id,
        "secret_sha256": secret and secret_digest(secret),
        "scope": "",
        "creators": [OWNER.client],
        "registration": {name: metadata[name] for name in _KEPT if name in metadata},
        "created_at": now,
        "expires_at": now + UNUSED_LASTS,
    }
    connection.execute(clients.delete().where(clients.c.id == client_id, clients.c.expires_at.is_not(None)))
    connection.execute(upsert(connection, clients, "registration"), row)
    return Client(row)


def _check_redirects(uris: Any) -> None:
    if not (isinstance(uris, list) and 0 < len(uris) <= _MOST_REDIRECTS and all(isinstance(uri, str) for uri in uris)):
        raise InvalidRedirectURIError(f"'redirect_uris' must be a list of 1 to {_MOST_REDIRECTS} URIs.")
    for number, uri in enumerate(uris, 1):
        if fault := why_not_a_redirect(uri):
            raise InvalidRedirectURIError(f"Redirect URI {number} {fault}.")
