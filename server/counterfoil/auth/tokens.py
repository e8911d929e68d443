"""Bearer tokens and other secrets. They are random, and the database holds only their digests."""

import asyncio
import base64
import hashlib
import hmac
import secrets
from datetime import datetime
from functools import partial

from counterfoil.auth.principal import OWNER, Principal
from counterfoil.auth.store import find_token
from counterfoil.errors import StorageError
from counterfoil.storage.database import Database
from counterfoil.util import clock
from counterfoil.util.cache import BriefCache

CACHE_SECONDS = 1  # So a token that another process revokes may work here for this long.
READ_TIMEOUT_SECONDS = 20
_PREFIXES = {"token": "cft", "client": "cfs", "refresh": "cfr", "code": "cfc", "link": "cfl", "browser": "cfb"}


def new_secret(kind: str) -> str:
    return secret_from(kind, secrets.token_bytes(32))


def secret_from(kind: str, unguessable: bytes) -> str:
    """The prefix lets the log, and secret scanners, recognise it."""
    encoded = base64.urlsafe_b64encode(unguessable).decode().rstrip("=")
    return f"{_PREFIXES[kind]}_{encoded}"


def new_token() -> str:
    return new_secret("token")


def new_client_secret() -> str:
    return new_secret("client")


def secret_digest(secret: str) -> str:
    """A fast hash is enough for 256 random bits."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Tokens:
    """Checks the token of each request against the database, through a short-lived cache."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.owner_token = new_token()
        """For the command line on this machine. It is never stored in the database, and ends with the process."""
        self._cache = BriefCache(CACHE_SECONDS, self._find)

    async def check(self, token: str) -> Principal | None:
        """None if the token is unknown, revoked or expired."""
        if token.isascii() and hmac.compare_digest(token, self.owner_token):
            return OWNER
        found = await self._cache.get(token)
        if not found:
            return None
        principal, expires_at = found
        if clock.now() >= expires_at:
            return None
        return principal

    def forget(self) -> None:
        """Empties the cache, so that a revocation on this node takes effect at once."""
        self._cache.forget()

    def share_owner_token(self, secret: str) -> None:
        """The workers of one server have one URL, and so need one token. Their parent gives each the same secret."""
        self.owner_token = f"{_PREFIXES['token']}_{secret}"

    async def _find(self, token: str) -> tuple[Principal, datetime] | None:
        reading = self._database.read(partial(find_token, digest=secret_digest(token)))
        try:
            return await asyncio.wait_for(reading, READ_TIMEOUT_SECONDS)
        except (StorageError, TimeoutError):  # This caller may be anyone, so the cause is only in the log.
            raise StorageError("The gateway's database is unavailable, so it cannot check tokens.") from None
