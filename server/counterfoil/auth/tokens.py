"""Bearer tokens: random, stored only as digests, and checked against SQL so that revoking one works."""

import asyncio
import base64
import hashlib
import hmac
import secrets
from dataclasses import replace
from datetime import datetime
from functools import partial

import sqlalchemy as sa

from counterfoil.auth.operators import find_operator
from counterfoil.auth.principal import OWNER, Principal
from counterfoil.errors import StorageError
from counterfoil.storage import paging
from counterfoil.storage.database import Database
from counterfoil.storage.tables import clients, grants, tokens
from counterfoil.util import clock
from counterfoil.util.cache import Recent

_TRUST_SECONDS = 1  # how long another process's revocation can go unnoticed
_PATIENCE_SECONDS = 20
_PREFIXES = {"token": "cft", "client": "cfs", "refresh": "cfr", "code": "cfc", "link": "cfl", "browser": "cfb"}


def new_secret(kind: str) -> str:
    return secret_from(kind, secrets.token_bytes(32))


def secret_from(kind: str, unguessable: bytes) -> str:
    """The prefix lets the log, and secret scanners, recognise it."""
    return f"{_PREFIXES[kind]}_{base64.urlsafe_b64encode(unguessable).decode().rstrip('=')}"


def new_token() -> str:
    return new_secret("token")


def new_client_secret() -> str:
    return new_secret("client")


def secret_digest(secret: str) -> str:
    """A fast hash is enough for 256 random bits."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Tokens:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.owner_token = new_token()
        """For the command line on this machine. It is never stored in SQL, and dies with the process."""
        self._owner_digest = secret_digest(self.owner_token)
        self._trusted = Recent(_TRUST_SECONDS, self._look_up)

    def share_owner_token(self, secret: str) -> None:
        """The workers of one server have one URL, and so need one token. Their parent gives each the same secret."""
        self.owner_token = f"{_PREFIXES['token']}_{secret}"
        self._owner_digest = secret_digest(self.owner_token)

    def forget(self) -> None:
        """Makes a revocation on this node take effect at once."""
        self._trusted.forget()

    async def check(self, token: str) -> Principal | None:
        digest = secret_digest(token)
        if hmac.compare_digest(digest, self._owner_digest):
            return OWNER
        if not (found := await self._trusted.get(digest)):
            return None
        principal, expires_at = found
        return principal if clock.now() < expires_at else None

    async def _look_up(self, digest: str) -> tuple[Principal, datetime] | None:
        try:
            return await asyncio.wait_for(self._database.read(partial(look_up, digest=digest)), _PATIENCE_SECONDS)
        except (StorageError, TimeoutError):  # the cause is in the log, and this caller may be anyone
            raise StorageError("The gateway's database is unavailable, so it cannot check tokens.") from None


def look_up(connection: sa.Connection, digest: str) -> tuple[Principal, datetime] | None:
    """Whom an unrevoked token stands for, and until when."""
    query = sa.select(tokens, clients.c.tools, clients.c.creators, clients.c.operator).join_from(tokens, clients)
    live = (tokens.c.revoked_at.is_(None), clients.c.revoked_at.is_(None))
    if not (row := paging.row(connection, query.where(tokens.c.sha256 == digest, *live))):
        return None
    tools = None if row["tools"] is None else tuple(row["tools"])
    principal = Principal(
        row["client"], frozenset(row["scope"].split()), tools, row["audience"], tuple(row["creators"])
    )
    if row["grant_id"] is None:
        return principal, row["expires_at"]
    consent = sa.select(grants.c.operator).where(grants.c.id == row["grant_id"], grants.c.revoked_at.is_(None))
    name = connection.scalar(consent)
    if not (operator := name and find_operator(connection, name)):
        return None
    on_behalf = replace(
        principal,
        client=principal.client if name == row["operator"] else f"{principal.client}#{name}",
        scopes=principal.scopes & operator.scopes,
        tools=operator.tools,
        creators=(operator.client, *operator.creators),
        operator=operator.client,
    )
    return on_behalf, row["expires_at"]
