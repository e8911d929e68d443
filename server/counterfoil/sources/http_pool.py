"""The connections to one source over HTTP. A request is sent once, no redirect is followed, and no cookie is kept.

aiohttp carries the requests, at a sixth of the CPU of httpx2. The errors are httpx2's, which the MCP SDK expects.
"""

import asyncio
import re
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import aiohttp
import anyio
import httpx2
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from httpx2._decoders import MultiDecoder
from httpx2._utils import URLPattern, get_environment_proxies
from multidict import CIMultiDict
from yarl import URL

from counterfoil.tls import tls_context

CONNECT_SECONDS = 10
# Short, or an action could go down a connection that the source has just closed, and be unknown.
KEEP_ALIVE_SECONDS = 1.5
END_OF_BODY_SECONDS = 0.5
CLOSE_SECONDS = 1
LONGEST_HEADER = 64 * 1024
MAX_HEADERS = 500

NEVER_ARRIVED = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, httpx2.LocalProtocolError)
"""After any other error, the source may have got the request."""

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, httpx2.DecodingError, OSError)


@dataclass(slots=True)
class HttpRequest:
    method: str
    url: URL
    """Already encoded, and with no user name or password."""
    headers: CIMultiDict[str]
    body: bytes = b""


class HttpResponse(aiohttp.ClientResponse):
    """Its body must be read to the end with `read_chunk`, or else given up with `abort` or `finish`."""

    _put_back = b""
    _decoder: MultiDecoder | None = None
    _decoded: Iterator[bytes] = iter(())

    @property
    def is_compressed(self) -> bool:
        return "Content-Encoding" in self.headers

    @property
    def media_type(self) -> str:
        return self.headers.get("Content-Type", "").partition(";")[0].strip().lower()

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        """Waits for the status and the headers."""
        try:
            return await super().start(connection)
        except BaseException as error:
            self.abort()
            if isinstance(error, _FAILURES):
                # After an error of its own, aiohttp would send a GET, a PUT or a DELETE again.
                raise _lost(error) from None
            raise

    async def read_chunk(self) -> bytes:
        """Decompressed. It is empty at the end of the body."""
        if self._put_back:
            chunk = self._put_back
            self._put_back = b""
            return chunk
        try:
            return await (self._read_decoded() if self.is_compressed else self.content.readany())
        except BaseException as error:
            self.abort()
            if isinstance(error, _FAILURES):
                raise _lost(error) from None
            raise

    async def _read_decoded(self) -> bytes:
        """aiohttp's own decoder takes a gzip stream that is cut short for a whole one."""
        if not self._decoder:
            encodings = ",".join(self.headers.getall("Content-Encoding")).lower().split(",")
            self._decoder = MultiDecoder([encoding.strip() for encoding in encodings])
        while not (chunk := next(filter(None, self._decoded), b"")):
            data = await self.content.readany()
            if not data:
                return b"".join(self._decoder.flush())
            self._decoded = self._decoder.decode(data)
        return chunk

    def put_back(self, chunk: bytes) -> None:
        """Has the next read return it again."""
        self._put_back = chunk

    def abort(self) -> None:
        """Closes the socket now. `close` would first wait for a source that has stopped reading."""
        if self.connection and self.connection.transport:
            self.connection.transport.abort()
        self.close()

    def finish(self) -> None:
        """A stream ends just after its last event. Waiting for that, in the background, saves the connection."""
        if not self.closed:
            timer = asyncio.get_running_loop().call_later(END_OF_BODY_SECONDS, self.abort)
            self.content.on_eof(timer.cancel)


class _Protocol(ResponseHandler):
    """Each request gets one answer, which is whole or an error. Anything that comes after it closes the connection."""

    _has_head = False
    """Of the answer to the latest request."""

    def set_response_params(self, **params: Any) -> None:
        self._has_head = False
        super().set_response_params(**params)

    def data_received(self, data: bytes) -> None:
        if not self._has_head:
            # By itself, or aiohttp would drop a good answer because of stray bytes after it, as in a 204 with a body.
            head, blank_line, data = data.partition(b"\r\n\r\n")
            super().data_received(head + blank_line)
            if not data or self.exception():
                return
        if data and self._has_head and not self._is_reading_body():
            self.abort()
        else:
            super().data_received(data)

    def pause_reading(self) -> None:
        """Only the socket. aiohttp would pause its parser too, and lose what that holds if TLS then closes."""
        self._reading_paused = True
        self._pause_transport_reading()

    def feed_data(self, answer: Any, size: int = 0) -> None:
        if self._has_head:  # aiohttp would keep it as the answer to the next request.
            self.abort()
            return
        self._has_head = answer[0].code >= 200
        super().feed_data(answer, size)

    def set_exception(self, error: BaseException, *cause: Any) -> None:
        """After a malformed chunk, aiohttp closes the socket and leaves the body's reader waiting for ever."""
        self._fail_body(error)
        super().set_exception(error, *cause)

    def connection_lost(self, error: BaseException | None) -> None:
        if error:  # aiohttp would take a reset for the end of a body that has no length.
            self._fail_body(ConnectionResetError())
        super().connection_lost(error)

    def close(self) -> None:
        if self._has_head and not self._is_reading_body():
            super().close()
        else:
            self.abort()

    def abort(self) -> None:
        """aiohttp would leave the body's reader waiting, or tell it that the body has ended."""
        self._fail_body(ConnectionAbortedError())
        super().abort()

    def _is_reading_body(self) -> bool:
        return self._payload is not None and not self._payload.is_eof()

    def _fail_body(self, error: BaseException) -> None:
        if self._payload is not None and not self._payload.is_eof():
            self._payload.set_exception(error)


class HttpPool:
    def __init__(self, tls: ssl.SSLContext) -> None:
        connector = aiohttp.TCPConnector(
            ssl=tls,
            limit=0,
            keepalive_timeout=KEEP_ALIVE_SECONDS,
            resolver=aiohttp.ThreadedResolver(),
            use_dns_cache=False,  # With it, closing the pool cancels each task that waits for an address.
        )
        protocol: type[ResponseHandler] = _Protocol
        connector._factory = partial(protocol, loop=asyncio.get_running_loop())
        self._session = aiohttp.ClientSession(
            connector=connector,
            response_class=HttpResponse,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            max_line_size=LONGEST_HEADER,
            max_field_size=LONGEST_HEADER,
            max_headers=MAX_HEADERS,
        )
        self._no_time_limit = aiohttp.ClientTimeout(connect=CONNECT_SECONDS)
        self._proxies: dict[tuple[str, str], URL | None] = {}
        """By scheme and host."""

    async def send(self, request: HttpRequest, seconds: float | None = None) -> HttpResponse:
        """Raises httpx2.TransportError."""
        if self._session.closed:
            raise httpx2.ConnectError("its connection has closed")
        if _CONTROL_CHARACTER.search("".join([*request.headers, *request.headers.values()])):
            raise httpx2.LocalProtocolError("a header holds a control character")
        needs_no_type = not request.body and request.method != "GET"
        try:
            response = await self._session.request(
                request.method,
                request.url,
                headers=request.headers,
                data=request.body or None,
                skip_auto_headers=("Content-Type",) if needs_no_type else None,
                allow_redirects=False,
                proxy=self._proxy_for(request.url),
                timeout=aiohttp.ClientTimeout(seconds) if seconds else self._no_time_limit,
            )
        except aiohttp.ConnectionTimeoutError:
            raise httpx2.ConnectTimeout(f"no connection within {CONNECT_SECONDS} s") from None
        except aiohttp.ClientConnectorError as error:
            cause = error.__cause__ or error
            raise httpx2.ConnectError(str(cause)) from cause
        except aiohttp.ClientHttpProxyError as error:
            raise httpx2.ProxyError(f"its proxy answered HTTP {error.status}") from None
        except aiohttp.InvalidURL:
            raise httpx2.ConnectError("its address is not valid") from None
        except _FAILURES as error:
            if self._session.closed and type(error) is aiohttp.ClientConnectionError:  # It was still connecting.
                raise httpx2.ConnectError("its connection has closed") from None
            raise _lost(error) from None
        return cast(HttpResponse, response)

    async def close(self) -> None:
        with anyio.move_on_after(CLOSE_SECONDS, shield=True):
            await self._session.close()

    def _proxy_for(self, url: URL) -> URL | None:
        origin = (url.scheme, url.raw_authority)
        if origin not in self._proxies:
            self._proxies[origin] = _proxy_in_environment(httpx2.URL(str(url.origin())))
        return self._proxies[origin]


def encoded_url(url: httpx2.URL) -> URL:
    """The same address as the pool takes it, without a user name or password."""
    path, _, query = url.raw_path.decode().partition("?")
    return URL.build(scheme=url.scheme, authority=url.netloc.decode(), path=path, query_string=query, encoded=True)


@asynccontextmanager
async def open_pool() -> AsyncIterator[HttpPool]:
    pool = HttpPool(await tls_context())
    try:
        yield pool
    finally:
        await pool.close()


def _proxy_in_environment(origin: httpx2.URL) -> URL | None:
    """Reads `HTTPS_PROXY`, `NO_PROXY` and the rest as the gateway's other clients do.

    aiohttp's own way changes threads twice for each request, and also sends the passwords in `~/.netrc`.
    """
    try:
        proxies = {URLPattern(pattern): proxy for pattern, proxy in get_environment_proxies().items()}
        chosen = next((proxies[pattern] for pattern in sorted(proxies) if pattern.matches(origin)), None)
        return _proxy_url(chosen) if chosen else None
    except (ValueError, httpx2.InvalidURL):  # Their messages can quote a password.
        raise httpx2.ProxyError("HTTP_PROXY, HTTPS_PROXY, ALL_PROXY or NO_PROXY has an invalid address") from None


def _proxy_url(address: str) -> URL:
    url = URL(address)
    if url.scheme not in ("http", "https"):
        raise httpx2.ProxyError("the proxy in the environment is neither http:// nor https://")
    if not url.host or ":" in (url.user or ""):
        raise ValueError("it has no host, or a colon in its user name")
    # aiohttp encodes these in Latin-1. This way, the proxy gets them in UTF-8.
    user, password = (part and part.encode().decode("latin-1") for part in (url.user, url.password))
    return url.with_user(user).with_password(password)


def _lost(error: BaseException) -> httpx2.TransportError:
    """Without aiohttp's message, which can quote the URL or a header."""
    if isinstance(error, TimeoutError):
        return httpx2.ReadTimeout("the source did not answer in time")
    if isinstance(error, OSError):
        return httpx2.ReadError("the connection was lost")
    return httpx2.RemoteProtocolError("the answer is incomplete, or is not HTTP")
