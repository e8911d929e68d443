"""Fetches a small JSON document from someone else's server, with limits on time and size."""

import asyncio

import httpx2
from starlette.concurrency import run_in_threadpool

from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.http.urls import is_loopback

TIMEOUT_SECONDS = 5


class FetchError(Exception):
    """Its text completes a sentence that begins with the document's name."""


async def fetch_json(url: str, max_bytes: int, address: str | None = None) -> JsonObject:
    """Follows no redirect. With `address`, connects there and through no proxy, whatever the host resolves to now."""
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            body = await _fetch(httpx2.URL(url), max_bytes, address)
        document = jsontext.loads_input(body)
    except TimeoutError:
        raise FetchError(f"did not arrive within {TIMEOUT_SECONDS} s") from None
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise FetchError(f"could not be fetched ({type(error).__name__})") from None
    except ValueError:
        raise FetchError("is not JSON") from None
    if not isinstance(document, dict):
        raise FetchError("is not a JSON object")
    return document


async def _fetch(url: httpx2.URL, max_bytes: int, address: str | None) -> bytes:
    # It is asked for uncompressed, so that the limit on what arrives is also a limit on memory.
    headers = {"Host": url.netloc.decode(), "Accept": "application/json", "Accept-Encoding": "identity"}
    target = url.copy_with(host=address) if address else url
    use_proxy = not address and not is_loopback(url.host)
    client = await run_in_threadpool(_new_client, use_proxy)
    body = bytearray()
    async with client, client.stream("GET", target, headers=headers, extensions={"sni_hostname": url.host}) as response:
        if response.status_code != 200:
            raise FetchError(f"was answered with HTTP {response.status_code}, not 200")
        async for chunk in response.aiter_raw():
            body += chunk
            if len(body) > max_bytes:
                raise FetchError(f"is larger than {max_bytes} bytes")
    return bytes(body)


def _new_client(use_proxy: bool) -> httpx2.AsyncClient:
    """This reads certificates from disk. SSL_CERT_FILE counts whether or not the proxy variables do."""
    return httpx2.AsyncClient(verify=httpx2.create_ssl_context(), trust_env=use_proxy, timeout=None)
