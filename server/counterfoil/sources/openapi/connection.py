"""Fetches a REST source's document, and sends its calls. A request is sent once, and no redirect is followed."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from http.cookiejar import CookieJar, DefaultCookiePolicy
from pathlib import Path

import anyio
import httpx2

from counterfoil.catalog.tool import Offer
from counterfoil.config.model import SourceConfig
from counterfoil.errors import Problem
from counterfoil.sources.base import AccountRefused, Connection, Dispatch, HttpResult, NoAnswer, NotSent, SourceFault
from counterfoil.sources.credentials import BEARER, Credentials, credentials_of, secrets_of
from counterfoil.sources.openapi import document as documents
from counterfoil.sources.openapi import responses
from counterfoil.sources.openapi.credentials import AccessTokens, place_of_key, sign_in_of, token_url_of
from counterfoil.sources.openapi.document import Document, parse_document
from counterfoil.sources.openapi.operations import Api, Operation, origin_of, read_api
from counterfoil.sources.openapi.requests import write_request
from counterfoil.tls import tls_context
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import error_result

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10
DOCUMENT_SECONDS = 25
MAX_DOCUMENT_REDIRECTS = 5
MAX_LOGGED_SKIPS = 20

_NEVER_ARRIVED = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, httpx2.LocalProtocolError)


@asynccontextmanager
async def connect_openapi(name: str, config: SourceConfig, *_callbacks: object) -> AsyncIterator[Connection]:
    async with await new_client() as http:
        yield RestConnection(name, config, http)


async def new_client() -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        verify=await tls_context(),
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),  # One caller's session must not reach another.
        # Short-lived, or an action could go down a connection that the API has just closed, and be unknown.
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=1.5),
    )


class RestConnection(Connection):
    is_polled = False  # A document is large, and seldom changes. A reload reads it again.

    def __init__(self, name: str, config: SourceConfig, http: httpx2.AsyncClient) -> None:
        self._name = name
        self._config = config
        self._http = http
        self._api = Api()
        self._tokens: AccessTokens | None = None
        self._place_of_key = BEARER

    async def list_tools(self) -> list[Offer]:
        config = self._config
        document = await load_document(config, self._http)
        base_url = config.base_url or document.server_url
        if not base_url:
            raise SourceFault("its document gives no whole address for its server. Set `base_url`")
        api = await anyio.to_thread.run_sync(read_api, document, config, base_url, abandon_on_cancel=True)
        if not api.operations and not api.skipped:
            why = "`include` and `exclude` leave none of its operations" if api.paths else "its document has no paths"
            raise SourceFault(why)
        if config.per_user:
            self.sign_in = sign_in_of(config.oauth, document, base_url)
            self._place_of_key = place_of_key(document) or BEARER
        elif config.oauth and not self._tokens:
            self._tokens = AccessTokens(config.oauth, token_url_of(config.oauth, document))

        if api.skipped != self._api.skipped:
            for reason in api.skipped[:MAX_LOGGED_SKIPS]:
                log.warning("Source %s cannot serve %s.", self._name, reason)
        self._api = api
        self.skipped = api.skipped
        return [operation.offer for operation in api.operations.values()]

    async def call(self, dispatch: Dispatch) -> JsonObject:
        operation = self._api.operations.get(dispatch.name)
        if not operation:
            raise NotSent("its document no longer has this operation")
        result = await self._call_once(operation, dispatch)
        is_token_refused = self._tokens and isinstance(result, HttpResult) and result.status == 401
        if is_token_refused and operation.is_look_up and operation.offer.declared.get("require_receipt") is False:
            return await self._call_once(operation, dispatch)
        return result

    async def _call_once(self, operation: Operation, dispatch: Dispatch) -> JsonObject:
        request = write_request(operation, dispatch, self._config, self._api.paths)
        token = await self._tokens.get() if self._tokens else None
        bearer = {"Authorization": f"Bearer {token}"} if token else {}
        credentials = Credentials(self._config.headers | bearer, self._config.query)
        if dispatch.account:
            credentials = credentials_of(dispatch.account, self._config, self._place_of_key)
            # A relative server inherits the password in the document's URL, which httpx would send in the key's place.
            request.url = request.url.copy_with(userinfo=b"")
        _prepare(request, credentials)
        try:
            response, body = await _send(self._http, request, responses.MAX_BYTES)
        except _NEVER_ARRIVED as error:
            raise NotSent(f"it cannot be reached ({_reason(error)})") from None
        except httpx2.HTTPError as error:
            raise NoAnswer(f"the connection to its source failed ({_reason(error)})") from None
        if self._tokens and token and response.status_code == 401:
            self._tokens.forget(token)
        if dispatch.account and response.status_code == 401:
            raise AccountRefused("it answered HTTP 401")

        if body is not None or not response.is_success:
            own_key = secrets_of(dispatch.account) if dispatch.account else []
            return responses.read_response(response, body or b"", [*credentials.secrets(), *own_key])
        too_large = f"the answer is larger than {responses.MAX_BYTES // 1024**2} MiB, the most that the gateway reads"
        if not operation.is_look_up:
            raise NoAnswer(f"{too_large}. Its status was {response.status_code}")
        return error_result(f"Error: {too_large}. Ask for less.")


async def load_document(config: SourceConfig, http: httpx2.AsyncClient) -> Document:
    """Raises Problem or SourceFault."""
    location = str(config.openapi)
    if not config.has_openapi_url:
        data = await anyio.to_thread.run_sync(_read_file, Path(location))
        return await anyio.to_thread.run_sync(parse_document, data, location, None, abandon_on_cancel=True)
    try:
        with anyio.fail_after(DOCUMENT_SECONDS):
            data, url = await _fetch(config, http)
    except TimeoutError:
        raise SourceFault(f"its document did not arrive within {DOCUMENT_SECONDS} s") from None
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise SourceFault(f"its document cannot be fetched ({_reason(error)})") from None
    return await anyio.to_thread.run_sync(parse_document, data, "its document", url, abandon_on_cancel=True)


def _read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(documents.MAX_BYTES + 1)
    except OSError as error:
        raise Problem("invalid_file", f"Cannot read {path}: {error.strerror}.") from None


async def _fetch(config: SourceConfig, http: httpx2.AsyncClient) -> tuple[bytes, str]:
    """Returns the document and where it came from. It is often on another host, so credentials go only if asked for."""
    url = httpx2.URL(str(config.openapi))
    own_origin = origin_of(config.base_url or str(url))
    credentials = Credentials()
    for _ in range(MAX_DOCUMENT_REDIRECTS + 2):
        request = httpx2.Request("GET", url, headers={"Accept": "application/json, application/yaml, */*;q=0.8"})
        _prepare(request, credentials)
        response, body = await _send(http, request, documents.MAX_BYTES)
        if response.is_success and body is None:
            raise documents.too_large("its document")
        if response.is_success:
            return body or b"", str(url.copy_with(query=None, fragment=None))

        may_sign_in = (config.headers or config.query) and origin_of(str(url)) == own_origin
        if response.status_code in (401, 403) and may_sign_in and credentials == Credentials():
            credentials = Credentials(config.headers, config.query)
        elif response.has_redirect_location:
            url = url.join(response.headers["location"])
            credentials = Credentials()
            # Its server is often relative to it, and would then get the credentials.
            if not config.base_url and not _is_same_or_upgraded(origin_of(str(url)), own_origin):
                raise SourceFault("its document has moved to another host. Correct `openapi`, or set `base_url`")
        else:
            raise SourceFault(f"its document's address answered HTTP {response.status_code}")
    raise SourceFault("its document's address redirects too often")


def _is_same_or_upgraded(origin: tuple[str, str | None, int], own: tuple[str, str | None, int]) -> bool:
    return origin in (own, ("https", own[1], 443))


def _prepare(request: httpx2.Request, credentials: Credentials) -> None:
    """A request that is built by hand gets none of a client's defaults."""
    request.headers.setdefault("User-Agent", "counterfoil")
    request.headers.setdefault("Accept-Encoding", "gzip")
    request.extensions["timeout"] = httpx2.Timeout(None, connect=CONNECT_SECONDS).as_dict()
    credentials.add_to(request)


async def _send(http: httpx2.AsyncClient, request: httpx2.Request, limit: int) -> tuple[httpx2.Response, bytes | None]:
    """The body is None if it is over `limit`."""
    response = await http.send(request, stream=True)
    body = bytearray()
    try:
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > limit:
                return response, None
    finally:
        with anyio.CancelScope(shield=True), suppress(httpx2.HTTPError):
            await response.aclose()
    return response, bytes(body)


def _reason(error: Exception) -> str:
    """Some errors quote a header or the URL, which may hold a credential."""
    is_plain = isinstance(error, httpx2.ConnectError) and str(error)
    return str(error)[:200] if is_plain else type(error).__name__
