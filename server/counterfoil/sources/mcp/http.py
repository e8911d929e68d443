"""The HTTP client that the SDK's transports are given, and the legacy SSE transport."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

import httpx2
from mcp.client.oauth import ClientCredentialsAuth, OAuthError
from mcp.client.sse import sse_client
from multidict import CIMultiDict

from counterfoil.config.model import SourceConfig
from counterfoil.sources.base import LARGEST_MESSAGE
from counterfoil.sources.http_pool import HttpPool, HttpRequest, HttpResponse, encoded_url, open_pool
from counterfoil.sources.mcp.errors import HttpError, error_in, http_error, is_servers_own_answer, not_mcp
from counterfoil.util import jsontext

_METHOD = "counterfoil.method"
_CANCEL_SECONDS = 2  # The SDK sends nothing else meanwhile.
_ACCESS_STATUSES = (401, 403, 413, 429)

Received = HttpResponse | httpx2.TransportError
"""What came of a request."""
_received: ContextVar[list[Received]] = ContextVar("received")


@asynccontextmanager
async def open_client(
    config: SourceConfig, on_stream_end: Callable[[], None], auth: httpx2.Auth | None
) -> AsyncIterator["SourceClient"]:
    async with open_pool() as pool:
        yield SourceClient(config, pool, on_stream_end, auth or _client_credentials(config))


@asynccontextmanager
async def sse_transport(url: str, opening: AbstractAsyncContextManager["SourceClient"]) -> AsyncIterator[Any]:
    async with (
        opening as client,
        sse_client(url, httpx_client_factory=lambda *_, **__: client, max_sse_event_size=LARGEST_MESSAGE) as streams,
    ):
        yield streams


@contextmanager
def already_sent(received: Received) -> Iterator[None]:
    """The next request that this task makes is not sent. It ends as the one that was sent in its place did."""
    unclaimed = [received]
    token = _received.set(unclaimed)
    try:
        yield
    finally:
        _received.reset(token)
        if unclaimed and isinstance(received, HttpResponse):
            received.abort()


def _client_credentials(config: SourceConfig) -> httpx2.Auth | None:
    oauth = config.oauth
    if not oauth:
        return None
    url = urlsplit(config.url or "")
    return ClientCredentialsAuth(
        config.url or "",
        issuer=oauth.issuer or f"{url.scheme}://{url.netloc}",
        client_id=oauth.client_id,
        client_secret=oauth.client_secret,
        scopes=oauth.scope.split(),
    )


class SourceClient(httpx2.AsyncClient):
    def __init__(
        self, config: SourceConfig, pool: HttpPool, on_stream_end: Callable[[], None], auth: httpx2.Auth | None
    ) -> None:
        url = httpx2.URL(str(config.url))
        super().__init__(
            transport=_PoolTransport(pool, on_stream_end),
            headers={**config.headers, "Accept-Encoding": "identity"},
            auth=auth,
            timeout=None,  # each call has its own time limit
        )
        self._is_sse = config.kind == "sse"
        self._pool = pool
        self._url = encoded_url(url)
        self._fixed_headers = _decoded(self.headers)
        self._signs_in = bool(auth or url.userinfo)

    @property
    def has_fixed_headers(self) -> bool:
        """False if it must work out credentials or cookies for each request."""
        return not self._signs_in and not self.cookies

    async def post_directly(self, headers: Mapping[str, str], body: bytes) -> HttpResponse:
        """Only if it `has_fixed_headers`. This costs a quarter of a request through httpx2."""
        merged = self._fixed_headers.copy()
        merged.update(headers)
        return await self._pool.send(HttpRequest("POST", self._url, merged, body))

    def build_request(self, method: str, url: httpx2.URL | str, **options: Any) -> httpx2.Request:
        """Notes the JSON-RPC method on the request, since `send` reads an error status by it."""
        body = options.pop("json", None)
        if body is not None:
            options["content"] = jsontext.dumps(body).encode()
            options["headers"] = {**(options.get("headers") or {}), "content-type": "application/json"}
            if "method" in body and "id" in body:
                options["extensions"] = {**(options.get("extensions") or {}), _METHOD: body["method"]}
            elif body.get("method") == "notifications/cancelled" and not self._is_sse:
                options["timeout"] = _CANCEL_SECONDS
        return super().build_request(method, url, **options)

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        method = request.extensions.get(_METHOD)
        try:
            response = await super().send(request, **options)
        except OAuthError as error:  # raised before the request, or after a 401 to it
            raise HttpError(_why_no_token(error), is_refusal=method is not None) from None
        if response.status_code in _ACCESS_STATUSES:
            await response.aclose()
            raise http_error(response.status_code, method, None, in_session=False)
        if response.is_success:
            await self._check_opening(request, response)
        # An old server answers `server/discover` with an error, and the SDK then tries `initialize`.
        may_be_old_server = method == "server/discover" and response.status_code != httpx2.codes.SERVICE_UNAVAILABLE
        if response.is_error and method and not may_be_old_server:
            await self._raise_for_status(request, response)
        return response

    async def _check_opening(self, request: httpx2.Request, response: httpx2.Response) -> None:
        error = None
        if self._is_sse and request.method == "GET":
            error = not_mcp(response, ("text/event-stream",))
        elif not self._is_sse and request.extensions.get(_METHOD) == "initialize":
            error = not_mcp(response, ("application/json", "text/event-stream"))
        if error:
            await response.aclose()
            raise error

    async def _raise_for_status(self, request: httpx2.Request, response: httpx2.Response) -> None:
        """Returns if the body is a JSON-RPC error that the SDK should pass on."""
        method = request.extensions[_METHOD]
        error = None
        try:
            if response.headers.get("content-type", "").lower().startswith("application/json"):
                error = error_in(await response.aread())
        finally:
            await response.aclose()
        if self._is_sse or not is_servers_own_answer(method, error):
            in_session = self._is_sse or "mcp-session-id" in request.headers
            raise http_error(response.status_code, method, error, in_session=in_session)


def _why_no_token(error: OAuthError) -> str:
    if error.reason == "insecure_server_url":  # the SDK's own words name a setting that we lack
        return "`oauth` would send its secret unencrypted. Use https:// for its url and its issuer, unless on loopback"
    return f"its client credentials did not get a token: {error}"


class _PoolTransport(httpx2.AsyncBaseTransport):
    """The SDK needs an httpx2 client, for OAuth, cookies and redirects. This has the pool carry its requests."""

    def __init__(self, pool: HttpPool, on_stream_end: Callable[[], None]) -> None:
        self._pool = pool
        self._on_stream_end = on_stream_end

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        response = await self._send(request)
        is_stream = response.media_type == "text/event-stream"
        is_listening = is_stream and request.method == "GET" and response.status == 200
        body = _Body(response, is_stream, self._on_stream_end if is_listening else None)
        # The pool has decompressed the body.
        kept = [header for header in response.raw_headers if header[0].lower() != b"content-encoding"]
        return httpx2.Response(response.status, headers=kept, stream=body)

    async def _send(self, request: httpx2.Request) -> HttpResponse:
        unclaimed = _received.get(None)
        if unclaimed:
            received = unclaimed.pop()
            if isinstance(received, Exception):
                raise received
            return received
        body = await request.aread()
        outgoing = HttpRequest(request.method, encoded_url(request.url), _decoded(request.headers), body)
        return await self._pool.send(outgoing, request.extensions.get("timeout", {}).get("read"))


def _decoded(headers: httpx2.Headers) -> CIMultiDict[str]:
    return CIMultiDict([(name.decode(), value.decode(errors="replace")) for name, value in headers.raw])


class _Body(httpx2.AsyncByteStream):
    """A response body that the SDK can parse. A stream is cut only at line ends, which no JSON escape spans."""

    def __init__(self, response: HttpResponse, is_stream: bool, on_end: Callable[[], None] | None) -> None:
        self._response = response
        self._is_stream = is_stream
        self._on_end = on_end

    async def __aiter__(self) -> AsyncIterator[bytes]:
        pending = bytearray()
        while chunk := await self._response.read_chunk():
            cut = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1 if self._is_stream else 0
            if cut:
                yield jsontext.scrub_wire(bytes(pending) + chunk[:cut])
                pending.clear()
            pending += chunk[cut:]
            if len(pending) > LARGEST_MESSAGE:
                self._response.abort()
                raise httpx2.ReadError("the answer is too large")
        yield jsontext.scrub_wire(bytes(pending))

    async def aclose(self) -> None:
        if self._on_end:
            self._on_end()
        self._response.finish()
