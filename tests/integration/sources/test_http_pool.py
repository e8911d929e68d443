"""The pool sends a request once, says whether it may have arrived, and leaves no socket open."""

import asyncio
import base64
import gzip
import ipaddress
import os
import socket
import ssl
import struct
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx2
import pytest
import uvloop
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from multidict import CIMultiDict
from yarl import URL

from counterfoil.sources.http_pool import NEVER_ARRIVED, HttpRequest, open_pool

from tests.support.gateway import free_port
from tests.support.scripted_http import END, HANG_UP, chunk, head, scripted_http, until, whole

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio", {"loop_factory": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


async def fetch(pool, url, method="GET", body=b"", **headers):
    response = await pool.send(HttpRequest(method, URL(url, encoded=True), CIMultiDict(headers), body))
    content = b""
    while part := await response.read_chunk():
        content += part
    return content


async def may_have_arrived(request):
    with pytest.raises(httpx2.TransportError) as caught:
        await request
    return not isinstance(caught.value, NEVER_ARRIVED)


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE", "POST", "PATCH"])
@pytest.mark.parametrize("body", [b"", b"{}"])
async def test_a_request_on_a_reused_connection_that_breaks_is_not_sent_again(method, body):
    async with scripted_http(lambda _: [whole("1")]) as server, open_pool() as pool:
        await fetch(pool, server.url)
        server.answer = lambda _: [HANG_UP]
        assert await may_have_arrived(fetch(pool, server.url, method, body))
    assert [(each.method, each.connection) for each in server.received] == [("GET", 0), (method, 0)]


@pytest.mark.parametrize(
    "steps",
    [
        [b"not HTTP\r\n\r\n"],
        [head(), chunk("half"), HANG_UP],
        [head(), b"not a chunk\r\n"],
        [b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf", HANG_UP],
        [whole("not gzip", content_encoding="gzip")],
        [head(content_encoding="gzip"), chunk("not gzip")],
        [b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\n\r\n", gzip.compress(b"cut short")[:-12], HANG_UP],
        [b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nTransfer-Encoding: chunked\r\n\r\n" + END],
    ],
)
async def test_a_broken_answer_is_an_error_after_sending(steps):
    async with asyncio.timeout(10), scripted_http(lambda _: steps) as server, open_pool() as pool:
        assert await may_have_arrived(fetch(pool, server.url, "PUT"))
        await until(lambda: server.closed)
    assert len(server.received) == 1


async def test_what_cannot_be_sent_is_known_not_to_have_arrived():
    async with scripted_http(lambda _: [whole()]) as server, open_pool() as pool:
        assert not await may_have_arrived(fetch(pool, f"http://127.0.0.1:{free_port()}"))
        assert not await may_have_arrived(fetch(pool, server.url, Key="a\r\nb"))
        await pool.close()
        assert not await may_have_arrived(fetch(pool, server.url))
    assert not server.writers


async def test_a_connection_that_the_source_closed_while_idle_is_not_used():
    async with scripted_http(lambda _: [whole("1"), HANG_UP]) as server, open_pool() as pool:
        await fetch(pool, server.url, "POST")
        await until(lambda: server.closed)
        await asyncio.sleep(0.01)
        assert await fetch(pool, server.url, "POST") == b"1"


@pytest.mark.parametrize(
    ("steps", "body"),
    [
        ([whole("1"), whole("stray")], b"1"),
        ([whole("1"), whole("idle", status=408)], b"1"),
        ([head(), chunk("1") + END + whole("stray")], b"1"),
        ([head(204) + END], b""),
        ([b"HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\n{}"], b""),
        ([b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n1 and more"], b"1"),
    ],
)
async def test_bytes_after_an_answer_neither_spoil_it_nor_answer_the_next_request(steps, body):
    async with scripted_http(lambda _: steps) as server, open_pool() as pool:
        assert await fetch(pool, server.url, "POST") == body
        await asyncio.sleep(0.05)
        server.answer = lambda _: [whole("2")]
        assert await fetch(pool, server.url, "POST") == b"2"
    assert [each.connection for each in server.received] == [0, 1]


@pytest.mark.parametrize("start", [head() + chunk("half"), b"HTTP/1.0 200 OK\r\n\r\nhalf"])
@pytest.mark.parametrize("cause", ["reset", "the pool closes"])
async def test_a_body_that_is_cut_off_is_an_error_at_once(start, cause):
    async with asyncio.timeout(5), scripted_http(lambda _: [start]) as server, open_pool() as pool:
        response = await pool.send(HttpRequest("POST", URL(server.url), CIMultiDict()))
        assert await response.read_chunk() == b"half"
        if cause == "reset":
            [writer] = server.writers
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            writer.transport.abort()
        else:
            await pool.close()
        assert await may_have_arrived(response.read_chunk())


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_requests_that_are_still_connecting_when_the_pool_closes_have_not_arrived(host):
    async with asyncio.timeout(5), scripted_http(lambda _: []) as server, open_pool() as pool:
        url = server.url.replace("127.0.0.1", host)
        sending = [asyncio.create_task(fetch(pool, url, "POST")) for _ in range(2)]
        await asyncio.sleep(0)
        await pool.close()
        assert [await may_have_arrived(each) for each in sending] == [False, False]
    assert not server.received


async def test_a_body_with_several_encodings_is_read_a_little_at_a_time():
    answer = whole(gzip.compress(gzip.compress(bytes(8_000_000), 1)), content_encoding="gzip, identity, GZIP")
    async with scripted_http(lambda _: [answer]) as server, open_pool() as pool:
        response = await pool.send(HttpRequest("GET", URL(server.url), CIMultiDict()))
        sizes = []
        while part := await response.read_chunk():
            sizes.append(len(part))
    assert sum(sizes) == 8_000_000
    assert max(sizes) < 2_000_000


async def test_a_body_that_ends_with_its_connection_is_read_whole():
    text = os.urandom(500_000).hex().encode() + b"0" * 3_000_000
    steps = [b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\n\r\n", gzip.compress(text, 1), HANG_UP]
    async with asyncio.timeout(10), scripted_http(lambda _: steps) as server, open_pool() as pool:
        assert await fetch(pool, server.url) == text


async def test_a_request_goes_as_written_and_a_compressed_answer_with_long_headers_is_read():
    answer = whole(gzip.compress(b"text"), content_encoding="gzip", link="x" * 20_000)
    async with scripted_http(lambda _: [answer]) as server, open_pool() as pool:
        assert await fetch(pool, f"{server.url}/a%2Fb;c=%7C?d%5B%5D=%20,e", "POST") == b"text"
    [request] = server.received
    assert request.target == "/a%2Fb;c=%7C?d%5B%5D=%20,e"
    assert "content-type" not in request.headers


async def test_a_cancelled_request_closes_its_socket_even_if_the_source_is_not_reading():
    def open_sockets():
        return {path.name for path in Path("/dev/fd").iterdir() if path.is_socket()}

    with socket.create_server(("127.0.0.1", 0)) as deaf:
        async with open_pool() as pool:
            before = open_sockets()
            url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
            sending = asyncio.create_task(fetch(pool, url, "POST", b"x" * 20_000_000))
            await until(lambda: open_sockets() - before)
            await asyncio.sleep(0.05)
            sending.cancel()
            await until(lambda: not open_sockets() - before)


async def test_the_environments_proxy_is_used_unless_it_says_otherwise(monkeypatch):
    async with scripted_http(lambda _: [whole("proxy")]) as proxy, scripted_http(lambda _: [whole("own")]) as source:
        monkeypatch.setenv("ALL_PROXY", proxy.url.replace("//", "//ann:word@"))
        async with open_pool() as pool:
            assert await fetch(pool, f"{source.url}/a") == b"proxy"
            proxy.answer = lambda _: [whole(status=403)]
            assert not await may_have_arrived(fetch(pool, source.url.replace("http", "https"), "POST"))
        assert [each.method for each in proxy.received] == ["GET", "CONNECT"]
        assert proxy.received[0].target == f"{source.url}/a"
        assert {each.headers["proxy-authorization"] for each in proxy.received} == {"Basic YW5uOndvcmQ="}

        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        async with open_pool() as pool:
            assert await fetch(pool, source.url) == b"own"


async def test_a_proxys_password_is_sent_in_utf_8(monkeypatch):
    async with scripted_http(lambda _: [whole("proxy")]) as proxy, open_pool() as pool:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//ann:s%E2%82%ACcret@"))
        assert await fetch(pool, proxy.url) == b"proxy"
    assert base64.b64decode(proxy.received[0].headers["proxy-authorization"][6:]).decode() == "ann:s€cret"


@pytest.mark.parametrize(
    "address",
    ["http://", "http://ann:word/x@127.0.0.1:1", "http://a%3Ab:word@127.0.0.1:1", "socks5://ann:word@127.0.0.1:1"],
)
async def test_nothing_is_sent_if_the_proxy_cannot_be_used(address, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", address)
    async with scripted_http(lambda _: [whole()]) as server, open_pool() as pool:
        with pytest.raises(httpx2.ProxyError, match=r"(?i)proxy") as caught:
            await fetch(pool, server.url, "POST")
    assert "word" not in str(caught.value)
    assert not server.writers


@pytest.fixture
def certificate(tmp_path):
    """Its file, and a server's TLS context."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    path = tmp_path / "server.pem"
    path.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        + builder.add_extension(address, critical=False).sign(key, hashes.SHA256()).public_bytes(pem)
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(path)
    return path, tls


async def test_an_answer_over_tls_is_read_whole_though_its_connection_closed_first(certificate, monkeypatch):
    path, tls = certificate
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    size = 100_000  # So many chunks make aiohttp pause.
    steps = [head() + chunk("x") * size + END, HANG_UP]
    async with asyncio.timeout(10), scripted_http(lambda _: steps, tls) as server, open_pool() as pool:
        response = await pool.send(HttpRequest("POST", URL(server.url), CIMultiDict()))
        await asyncio.sleep(0.05)
        received = 0
        while part := await response.read_chunk():
            received += len(part)
            await asyncio.sleep(0.005)
    assert received == size


async def test_a_certificate_is_trusted_only_through_ssl_cert_file(certificate, monkeypatch):
    path, tls = certificate
    async with scripted_http(lambda _: [whole("1")], tls) as server:
        async with open_pool() as pool:
            assert not await may_have_arrived(fetch(pool, server.url))
        monkeypatch.setenv("SSL_CERT_FILE", str(path))
        async with open_pool() as pool:
            assert await fetch(pool, server.url) == b"1"
            assert not await may_have_arrived(fetch(pool, server.url.replace("127.0.0.1", "localhost")))
    assert len(server.received) == 1
