"""Fetches a REST source's document, and sends its calls. A request is sent once, and no redirect is followed."""

import base64
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from pathlib import Path

import anyio
import httpx2
from multidict import CIMultiDict
from yarl import URL

from counterfoil.catalog.tool import Offer
from counterfoil.config.model import SourceConfig
from counterfoil.errors import Problem
from counterfoil.sources.base import AccountRefused, Connection, Dispatch, HttpResult, NoAnswer, NotSent, SourceFault
from counterfoil.sources.credentials import BEARER, Credentials, credentials_of, secrets_of
from counterfoil.sources.http_pool import NEVER_ARRIVED, HttpPool, HttpRequest, encoded_url, open_pool
from counterfoil.sources.openapi import document as documents
from counterfoil.sources.openapi import responses
from counterfoil.sources.openapi.credentials import AccessTokens, place_of_key, sign_in_of, token_url_of
from counterfoil.sources.openapi.document import Document, parse_document
from counterfoil.sources.openapi.operations import Api, Operation, origin_of, read_api
from counterfoil.sources.openapi.requests import write_request
from counterfoil.sources.openapi.responses import Answer
from counterfoil.util.jsontext import JsonObject, scrub_text
from counterfoil.util.values import error_result

log = logging.getLogger(__name__)

DOCUMENT_SECONDS = 25
MAX_DOCUMENT_REDIRECTS = 5
MAX_LOGGED_SKIPS = 20

_REDIRECTS = (301, 302, 303, 307, 308)


@asynccontextmanager
async def connect_openapi(name: str, config: SourceConfig, *_callbacks: object) -> AsyncIterator[Connection]:
    async with open_pool() as http:
        yield RestConnection(name, config, http)


class RestConnection(Connection):
    is_polled = False  # A document is large, and seldom changes. A reload reads it again.

    def __init__(self, name: str, config: SourceConfig, http: HttpPool) -> None:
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
        if dispatch.account:
            credentials = credentials_of(dispatch.account, self._config, self._place_of_key)
        else:
            credentials = Credentials(self._config.headers | bearer, self._config.query)
        _prepare(request, credentials)
        if not dispatch.account:  # A relative server inherits the password in the document's URL.
            request.headers.update(_basic_auth_in(operation.base_url))
        try:
            response = await _send(self._http, request, responses.MAX_BYTES)
        except NEVER_ARRIVED as error:
            raise NotSent(f"it cannot be reached ({_reason(error)})") from None
        except httpx2.HTTPError as error:
            raise NoAnswer(f"the connection to its source failed ({_reason(error)})") from None
        if self._tokens and token and response.status == 401:
            self._tokens.forget(token)
        if dispatch.account and response.status == 401:
            raise AccountRefused("it answered HTTP 401")

        if not (response.is_too_large and response.is_success):
            own_key = secrets_of(dispatch.account) if dispatch.account else []
            return responses.read_response(response, [*credentials.secrets(), *own_key])
        too_large = f"the answer is larger than {responses.MAX_BYTES // 1024**2} MiB, the most that the gateway reads"
        if not operation.is_look_up:
            raise NoAnswer(f"{too_large}. Its status was {response.status}")
        return error_result(f"Error: {too_large}. Ask for less.")


async def load_document(config: SourceConfig, http: HttpPool) -> Document:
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


async def _fetch(config: SourceConfig, http: HttpPool) -> tuple[bytes, str]:
    """Returns the document and where it came from. It is often on another host, so credentials go only if asked for."""
    url = httpx2.URL(str(config.openapi))
    own_origin = origin_of(config.base_url or str(url))
    credentials = Credentials()
    for _ in range(MAX_DOCUMENT_REDIRECTS + 2):
        headers = CIMultiDict(Accept="application/json, application/yaml, */*;q=0.8")
        request = HttpRequest("GET", encoded_url(url), headers)
        _prepare(request, credentials)
        request.headers.update(_basic_auth_in(str(url)))
        response = await _send(http, request, documents.MAX_BYTES)
        if response.is_success and response.is_too_large:
            raise documents.too_large("its document")
        if response.is_success:
            return response.body, str(url.copy_with(query=None, fragment=None))

        may_sign_in = (config.headers or config.query) and origin_of(str(url)) == own_origin
        if response.status in (401, 403) and may_sign_in and credentials == Credentials():
            credentials = Credentials(config.headers, config.query)
        elif response.status in _REDIRECTS and response.location:
            url = url.join(response.location)
            credentials = Credentials()
            # Its server is often relative to it, and would then get the credentials.
            if not config.base_url and not _is_same_or_upgraded(origin_of(str(url)), own_origin):
                raise SourceFault("its document has moved to another host. Correct `openapi`, or set `base_url`")
        else:
            raise SourceFault(f"its document's address answered HTTP {response.status}")
    raise SourceFault("its document's address redirects too often")


def _is_same_or_upgraded(origin: tuple[str, str | None, int], own: tuple[str, str | None, int]) -> bool:
    return origin in (own, ("https", own[1], 443))


def _prepare(request: HttpRequest, credentials: Credentials) -> None:
    request.headers.setdefault("User-Agent", "counterfoil")
    request.headers.setdefault("Accept-Encoding", "gzip")
    request.headers.update(credentials.headers)
    if credentials.query:
        url = request.url
        query = credentials.added_to_query(url.raw_query_string)
        request.url = URL.build(
            scheme=url.scheme, authority=url.raw_authority, path=url.raw_path, query_string=query, encoded=True
        )


@lru_cache(256)
def _basic_auth_in(address: str) -> dict[str, str]:
    """The header for the user name and password in a URL, if it has any."""
    url = httpx2.URL(address)
    if not url.username and not url.password:
        return {}
    return {"Authorization": "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()}


async def _send(http: HttpPool, request: HttpRequest, limit: int) -> Answer:
    response = await http.send(request)
    content_type = scrub_text(response.headers.get("Content-Type", ""))
    location = scrub_text(response.headers.get("Location", ""))
    body = bytearray()
    while chunk := await response.read_chunk():
        body += chunk
        if len(body) > limit:
            response.abort()
            return Answer(response.status, content_type, location, b"", is_too_large=True)
    return Answer(response.status, content_type, location, bytes(body))


def _reason(error: Exception) -> str:
    """The pool's errors quote no header and no URL, which may hold a credential."""
    return str(error)[:200] if isinstance(error, httpx2.TransportError) else type(error).__name__
