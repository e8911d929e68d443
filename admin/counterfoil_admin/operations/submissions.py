"""A form that is sent twice takes effect once. Each submission is counted in SQL, so every node knows of it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Literal

import sqlalchemy as sa

from counterfoil.auth.tokens import new_secret, secret_digest, secret_from
from counterfoil.errors import StorageError
from counterfoil.storage.tables import clients, links, tokens
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin import throttles
from counterfoil_admin.operations.base import Context
from counterfoil_admin.throttles import Throttle

SecretKind = Literal["client", "token", "link"]

_REMEMBERED_FOR = timedelta(days=1)  # longer than a session, and no form outlives its session
_SECRET_SHOWN_FOR = timedelta(minutes=2)
_CLAIM_LASTS = timedelta(seconds=30)  # after this, the node that claimed a submission is taken to have died
_POLL_SECONDS = 0.1


class AlreadyIssued(Exception):
    """This submission has made its credential before."""

    def __init__(self, holder: str | None, secret: str | None) -> None:
        super().__init__()
        self.holder = holder
        self.secret = secret
        """None once it is too late to show it, or it no longer works."""


async def issue(context: Context, kind: SecretKind, create: Callable[[sa.Connection, str], JsonObject]) -> JsonObject:
    """Has `create` store a credential for a new secret. Raises AlreadyIssued for a submission that is repeated.

    A browser shows only the answer to its last request, so a repeat needs the secret too. It is derived from the
    submission, which lets any node work it out again although it is never stored.
    """
    database = context.node.database
    if context.submission is None:
        secret = new_secret(kind)
        return await database.write(lambda connection: create(connection, secret))

    secret = secret_from(kind, bytes.fromhex(context.node.keys.fingerprint(["secret", kind, context.submission])))
    done = _done(context.submission)

    def create_once(connection: sa.Connection) -> JsonObject | AlreadyIssued:
        seconds_left = throttles.admit(connection, done)
        if not seconds_left:
            return create(connection, secret)
        age = done.window - timedelta(seconds=seconds_left)
        holder = _holder_of(connection, kind, secret)
        return AlreadyIssued(holder, secret if holder and age < _SECRET_SHOWN_FOR else None)

    created = await database.write(create_once)
    if isinstance(created, AlreadyIssued):
        raise created
    return created


async def once(context: Context, change: Callable[[], Awaitable[object]]) -> None:
    """Makes a change, unless this submission has made it. A repeat waits for the first, and tries if that failed."""
    assert context.submission is not None
    database = context.node.database
    done = _done(context.submission)
    claim = Throttle(f"{done.key}:claim", 1, _CLAIM_LASTS)
    locks = [done.key]

    def try_to_claim(connection: sa.Connection) -> Literal["done", "busy", "ours"]:
        if throttles.is_full(connection, done):
            return "done"
        return "busy" if throttles.admit(connection, claim) else "ours"

    state = await database.write(try_to_claim, locks)
    while state == "busy":
        await asyncio.sleep(_POLL_SECONDS)
        state = await database.write(try_to_claim, locks)
    if state == "done":
        return
    try:
        await change()
    except BaseException:
        database.write_behind(partial(throttles.reset, limit=claim), locks)
        raise
    with suppress(StorageError):  # the change is made, and must not be reported as failed
        await database.write(lambda connection: throttles.admit(connection, done), locks)


def _done(submission: str) -> Throttle:
    return Throttle(f"form:{secret_digest(submission)}", 1, _REMEMBERED_FOR)


def _holder_of(connection: sa.Connection, kind: SecretKind, secret: str) -> str | None:
    """The client or operator for whom the secret still works."""
    digest = secret_digest(secret)
    now = clock.now()
    queries = {
        "client": sa.select(clients.c.id).where(clients.c.secret_sha256 == digest, clients.c.revoked_at.is_(None)),
        "token": sa.select(tokens.c.client).where(
            tokens.c.sha256 == digest, tokens.c.revoked_at.is_(None), tokens.c.expires_at > now
        ),
        "link": sa.select(links.c.operator).where(links.c.sha256 == digest, links.c.expires_at > now),
    }
    holder: str | None = connection.scalar(queries[kind])
    return holder
