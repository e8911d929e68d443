"""Reads from a REST source's document how it takes credentials, and gets tokens with client credentials."""

import asyncio
import re
import time
from functools import partial
from urllib.parse import urlsplit

import httpx2

from counterfoil.config.documents import object_at, value_at
from counterfoil.config.model import KEY_PLACEHOLDER, OAuthClient, check_secure_url
from counterfoil.sources.base import NotSent, SignIn, SourceFault
from counterfoil.sources.credentials import Credentials
from counterfoil.sources.openapi.document import Document
from counterfoil.telemetry import logs
from counterfoil.util.jsontext import JsonObject

TOKEN_SECONDS = 15
EXPIRY_MARGIN_SECONDS = 30


class AccessTokens:
    """Gets tokens with the client credentials grant, and keeps each until shortly before it expires."""

    def __init__(self, oauth: OAuthClient, token_url: str) -> None:
        self._oauth = oauth
        self._token_url = token_url
        self._token = ""
        self._expires_at = 0.0
        self._methods = ["client_secret_basic", "client_secret_post"]
        self._fetching = asyncio.Lock()

    async def get(self) -> str:
        """Raises NotSent."""
        async with self._fetching:
            if time.monotonic() >= self._expires_at:
                await self._fetch()
            return self._token

    def forget(self, token: str) -> None:
        """The API has refused it."""
        if token == self._token:
            self._expires_at = 0

    async def _fetch(self) -> None:
        """A server need support only one way of sending the secret, and seldom says which."""
        from authlib.common.errors import AuthlibBaseError
        from authlib.integrations.httpx_client import AsyncOAuth2Client

        oauth = self._oauth
        reason = ""
        for method in list(self._methods):
            try:
                async with AsyncOAuth2Client(
                    oauth.client_id, oauth.client_secret, method, scope=oauth.scope or None, timeout=TOKEN_SECONDS
                ) as client:
                    granted = await client.fetch_token(self._token_url, grant_type="client_credentials")
                token = granted["access_token"]
                lifetime = float(granted.get("expires_in") or 3600)
            except (AuthlibBaseError, httpx2.HTTPStatusError) as error:
                reason = reason or str(getattr(error, "error", None) or "the server reported an error")
            except httpx2.HTTPError as error:
                raise NotSent(f"its token URL cannot be reached ({type(error).__name__})") from None
            except (KeyError, TypeError, ValueError):
                reason = reason or "the answer has no access token"
            else:
                if not isinstance(token, str) or not token.isascii() or not token.isprintable():
                    raise NotSent("its token URL gave an access token that cannot be sent as a header")
                self._methods = [method]
                self._token = token
                self._expires_at = time.monotonic() + max(lifetime - EXPIRY_MARGIN_SECONDS, lifetime / 2)
                return
        raise NotSent(f"its client credentials did not get a token: {logs.masked(reason)[:200]}")


def token_url_of(oauth: OAuthClient, document: Document) -> str:
    """The config's, or else the one that the document gives for the client credentials grant."""
    url = oauth.token_url or _declared_url(document, "application", "clientCredentials", "tokenUrl")
    if not url:
        raise SourceFault("its document gives no token URL for client credentials. Set `oauth.token_url`")
    return _secure(url)


def sign_in_of(oauth: OAuthClient | None, document: Document, base_url: str) -> SignIn:
    """For a `per_user` source. Without `oauth`, people can only paste a key."""
    parts = urlsplit(base_url)
    address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}"
    if not oauth:
        return SignIn(address, has_oauth=False)
    declared = partial(_declared_url, document, "accessCode", "authorizationCode")
    authorization_url = oauth.authorization_url or declared("authorizationUrl")
    token_url = oauth.token_url or declared("tokenUrl")
    if not authorization_url or not token_url:
        advice = "Set `oauth.authorization_url` and `oauth.token_url`"
        raise SourceFault(f"its document does not say where people sign in. {advice}")
    return SignIn(address, authorization_url=_secure(authorization_url), token_url=_secure(token_url))


def _declared_url(document: Document, swagger_flow: str, openapi_flow: str, name: str) -> str | None:
    for scheme in document.security_schemes.values():
        flow = scheme if scheme.get("flow") == swagger_flow else object_at(scheme, "flows", openapi_flow)
        url = value_at(flow, name)
        if isinstance(url, str):
            return document.absolute(url)
    return None


def _secure(url: str) -> str:
    try:
        return check_secure_url(url)
    except ValueError:
        raise SourceFault("`oauth` would send its secret unencrypted. Its URLs need https://") from None


def place_of_key(document: Document, key: str = KEY_PLACEHOLDER) -> Credentials | None:
    """Where the document asks for a key. None if it asks for none."""
    places = [_place_in_scheme(scheme, key) for scheme in document.security_schemes.values()]
    best = min(filter(None, places), key=lambda ranked: ranked[0], default=None)
    return best[1] if best else None


def _place_in_scheme(scheme: JsonObject, key: str) -> tuple[int, Credentials] | None:
    """With its rank among a document's schemes, best first."""
    kind = str(scheme.get("scheme") if scheme.get("type") == "http" else scheme.get("type")).lower()
    name = str(scheme.get("name"))
    if kind in ("bearer", "oauth2", "openidconnect"):
        return (0 if kind == "bearer" else 3), Credentials({"Authorization": f"Bearer {key}"})
    if kind == "basic":
        return 5, Credentials({"Authorization": f"Basic {key}"})
    if kind != "apikey" or not re.fullmatch(r"[\w-]+", name, re.ASCII):
        return None
    if name.lower() == "authorization":
        # Its description is the only place for a prefix, as in 'prepended with "token"'.
        prefix = re.search(r"""["'`](bearer|token)\b|\b(Bearer)\b""", str(scheme.get("description")), re.IGNORECASE)
        return 1, Credentials({name: f"{prefix[1] or prefix[2]} {key}" if prefix else key})
    if scheme.get("in") == "header":
        return 2, Credentials({name: key})
    return (4, Credentials(query={name: key})) if scheme.get("in") == "query" else None
