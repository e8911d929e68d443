"""The one TLS context that outgoing connections share. Making one takes 35 ms of CPU, and 4 MB."""

import os
import ssl
import threading
from functools import lru_cache

import anyio
import httpx2

_loading = threading.Lock()


async def tls_context() -> ssl.SSLContext:
    def load() -> ssl.SSLContext:
        with _loading:  # Or sources that start together would each make their own.
            return _context_for(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))

    return await anyio.to_thread.run_sync(load)


@lru_cache(1)
def _context_for(_certificate_file: str | None, _certificate_folder: str | None) -> ssl.SSLContext:
    """The arguments are only the cache's key. httpx2 reads the variables itself."""
    return httpx2.create_ssl_context()
