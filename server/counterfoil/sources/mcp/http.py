"""The Streamable HTTP and legacy SSE transports: the SDK's, on an HTTP client that suits a gateway."""

import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import anyio
import httpx2
from mcp.client.oauth import ClientCredentialsAuth, OAuthError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from counterfoil.config.model import SourceConfig
from counterfoil.sources.base import LARGEST_MESSAGE
from counterfoil.sources.mcp.errors import HttpError, error_in, http_error, is_servers_own_answer, not_mcp
from counterfoil.tls import tls_context
from counterfoil.util import jsontext

_METHOD = "counterfoil.method"
_T = TypeVar("_T")
_EXCHANGE = "counterfoil.exchange"
_CANCEL_SECONDS = 2  # The SDK sends nothing else meanwhile.
_ACCESS_STATUSES = (401, 403, 413, 429)


def never_arrived(cause: BaseException | None) -> bool:
    """Only for the call's own POST: a GET is the SDK trying to resume an answer to a call that did arrive."""
    return isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout) and cause.request.method == "POST"


@asynccontextmanager
async def http_transport(
    config: SourceConfig, on_stream_end: Callable[[], None], auth: httpx2.Auth | None
) -> AsyncIterator[Any]:
    client = _Client(config, on_stream_end, auth or _client_credentials(config), await tls_context())
    url = str(config.url)
    async with AsyncExitStack() as stack:
        if config.kind == "sse":
            transport: Any = sse_client(
                url, httpx_client_factory=lambda *_, **__: client, max_sse_event_size=LARGEST_MESSAGE
            )
        else:
            await stack.enter_async_context(client)
            transport = streamable_http_client(
                url, http_client=client, max_sse_event_size=LARGEST_MESSAGE, keep_open_on_network_error=True
            )
        yield await stack.enter_async_context(transport)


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


class _Exchange:
    """A request and its answer. On the old protocol, the SDK cancels a request but leaves its connection open."""

    def __init__(self) -> None:
        self._is_aborted = False
        self._waiting: anyio.CancelScope | None = None

    def abort(self) -> None:
        self._is_aborted = True
        if self._waiting:
            self._waiting.cancel()

    async def unless_aborted(self, step: Awaitable[_T]) -> _T:
        with anyio.CancelScope() as self._waiting:
            if self._is_aborted:
                self._waiting.cancel()
            return await step
        raise httpx2.SSEError("the request was cancelled")  # After any other error, the SDK would resume the answer.


class _Client(httpx2.AsyncClient):
    def __init__(
        self, config: SourceConfig, on_stream_end: Callable[[], None], auth: httpx2.Auth | None, tls: ssl.SSLContext
    ) -> None:
        super().__init__(
            verify=tls,
            headers={**config.headers, "Accept-Encoding": "identity"},
            auth=auth,
            timeout=httpx2.Timeout(None, connect=10),  # each call has its own time limit
            # Short-lived, or an action could go down a connection that the source has just closed, and be unknown.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=1.5),
        )
        self._on_stream_end = on_stream_end
        self._is_sse = config.kind == "sse"
        self._exchanges: WeakValueDictionary[object, _Exchange] = WeakValueDictionary()
        """By JSON-RPC id."""

    def build_request(self, method: str, url: httpx2.URL | str, **options: Any) -> httpx2.Request:
        """Notes the JSON-RPC method on the request, since `send` reads an error status by it."""
        body = options.pop("json", None)
        if body is not None:
            options["content"] = jsontext.dumps(body).encode()
            options["headers"] = {**(options.get("headers") or {}), "content-type": "application/json"}
            if "method" in body and "id" in body:
                exchange = self._exchanges[body["id"]] = _Exchange()
                options["extensions"] = {
                    **(options.get("extensions") or {}),
                    _METHOD: body["method"],
                    _EXCHANGE: exchange,
                }
            elif body.get("method") == "notifications/cancelled" and not self._is_sse:
                self._exchanges.get(body["params"]["requestId"], _Exchange()).abort()
                options["timeout"] = _CANCEL_SECONDS
        return super().build_request(method, url, **options)

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        method = request.extensions.get(_METHOD)
        exchange = request.extensions.get(_EXCHANGE) or _Exchange()
        try:
            response = await exchange.unless_aborted(super().send(request, **options))
        except OAuthError as error:  # raised before the request, or after a 401 to it
            raise HttpError(_why_no_token(error), is_refusal=method is not None) from None
        if response.status_code in _ACCESS_STATUSES:
            await response.aclose()
            raise http_error(response.status_code, method, None, in_session=False)
        if response.is_success:
            await self._check_opening(request, response)
        if isinstance(response.stream, httpx2.AsyncByteStream) and "content-encoding" not in response.headers:
            listening = request.method == "GET" and response.is_success
            response.stream = _Scrubbed(response.stream, exchange, self._on_stream_end if listening else None)
        # An old server answers `server/discover` with an error, and the SDK then tries `initialize`.
        if response.is_error and method not in (None, "server/discover"):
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


class _Scrubbed(httpx2.AsyncByteStream):
    """A response body that the SDK can parse. It is cut only at line ends, which no JSON escape spans."""

    def __init__(self, stream: httpx2.AsyncByteStream, exchange: _Exchange, on_end: Callable[[], None] | None) -> None:
        self._stream = stream
        self._exchange = exchange
        self._on_end = on_end

    async def __aiter__(self) -> AsyncIterator[bytes]:
        pending = bytearray()
        chunks = aiter(self._stream)
        while (chunk := await self._exchange.unless_aborted(anext(chunks, None))) is not None:
            cut = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
            if cut:
                yield jsontext.scrub_wire(bytes(pending) + chunk[:cut])
                pending.clear()
            pending += chunk[cut:]
            if len(pending) > LARGEST_MESSAGE:
                raise httpx2.ReadError("the answer is too large")
        yield jsontext.scrub_wire(bytes(pending))

    async def aclose(self) -> None:
        if self._on_end:
            self._on_end()
        await self._stream.aclose()
