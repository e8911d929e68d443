"""The credentials that a REST source's requests carry: headers, query keys, and an OAuth access token."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote, urlencode

import httpx2

from counterfoil.config.documents import object_at, value_at
from counterfoil.config.model import ClientCredentials, check_secure_url
from counterfoil.config.variables import may_be_secret
from counterfoil.sources.base import NotSent, SourceFault
from counterfoil.sources.openapi.document import Document
from counterfoil.telemetry import logs

TOKEN_SECONDS = 15
EXPIRY_MARGIN_SECONDS = 30
MIN_SECRET_LENGTH = 8  # Masking a shorter text would spoil answers that only happen to hold it.


@dataclass(frozen=True)
class Credentials:
    headers: Mapping[str, str] = field(default_factory=dict)
    query: Mapping[str, str] = field(default_factory=dict)

    def add_to(self, request: httpx2.Request) -> None:
        request.headers.update(self.headers)
        if self.query:  # Merging would encode the arguments again, and so undo their styles.
            parts = [request.url.query, urlencode(self.query, quote_via=quote).encode()]
            request.url = request.url.copy_with(query=b"&".join(filter(None, parts)))

    def secrets(self) -> Iterator[str]:
        for name, value in (*self.headers.items(), *self.query.items()):
            secret = value.rpartition(" ")[2]  # Without a scheme such as `Bearer`.
            if may_be_secret(name) and len(secret) >= MIN_SECRET_LENGTH:
                yield from {secret, quote(secret, safe="")}


class AccessTokens:
    """Gets tokens with the client credentials grant, and keeps each until shortly before it expires."""

    def __init__(self, oauth: ClientCredentials, token_url: str) -> None:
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


def token_url_of(oauth: ClientCredentials, document: Document) -> str:
    """The config's, or else the one that the document gives for the client credentials grant."""
    declared = []
    for scheme in document.security_schemes.values():
        flow = scheme if scheme.get("flow") == "application" else object_at(scheme, "flows", "clientCredentials")
        declared.append(value_at(flow, "tokenUrl"))
    url = oauth.token_url or next((document.absolute(url) for url in declared if isinstance(url, str)), None)
    if not url:
        raise SourceFault("its document gives no token URL for client credentials. Set `oauth.token_url`")
    try:
        return check_secure_url(url)
    except ValueError:
        raise SourceFault("`oauth` would send its secret unencrypted. Its token URL needs https://") from None
