"""Fetches a small JSON document from someone else's server."""

import asyncio

import httpx2
from starlette.concurrency import run_in_threadpool

from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.site import is_loopback

SECONDS = 5


class FetchError(Exception):
    """Its text ends a sentence that begins with the document's name."""


async def fetch_json(url: str, largest: int, address: str | None = None) -> JsonObject:
    """Follows no redirect. With `address`, connects there and through no proxy, whatever the host resolves to now."""
    try:
        async with asyncio.timeout(SECONDS):
            document = jsontext.loads_input(await _fetch(httpx2.URL(url), largest, address))
    except TimeoutError:
        raise FetchError(f"did not arrive within {SECONDS} s") from None
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise FetchError(f"could not be fetched ({type(error).__name__})") from None
    except ValueError:
        raise FetchError("is not JSON") from None
    if not isinstance(document, dict):
        raise FetchError("is not a JSON object")
    return document


async def _fetch(url: httpx2.URL, largest: int, address: str | None) -> bytes:
    # Uncompressed, so that the limit on what arrives is also a limit on memory.
    headers = {"Host": url.netloc.decode(), "Accept": "application/json", "Accept-Encoding": "identity"}
    target = url.copy_with(host=address) if address else url
    use_proxy = not address and not is_loopback(url.host)
    async with (
        await run_in_threadpool(_new_client, use_proxy) as client,
        client.stream("GET", target, headers=headers, extensions={"sni_hostname": url.host}) as response,
    ):
        if response.status_code != 200:
            raise FetchError(f"was answered with HTTP {response.status_code}, not 200")
        body = bytearray()
        async for chunk in response.aiter_raw():
            body += chunk
            if len(body) > largest:
                raise FetchError(f"is larger than {largest} bytes")
    return bytes(body)


def _new_client(use_proxy: bool) -> httpx2.AsyncClient:
    """This reads certificates from disk. SSL_CERT_FILE counts whether or not the proxy variables do."""
    return httpx2.AsyncClient(verify=httpx2.create_ssl_context(), trust_env=use_proxy, timeout=None)
