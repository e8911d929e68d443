"""Makes a console form take effect once, however often it is sent. Every node knows of it through the database."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Literal

from sqlalchemy import Connection

from counterfoil.auth.tokens import new_secret, secret_digest, secret_from
from counterfoil.errors import StorageError
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.accounts import store
from counterfoil_admin.accounts.store import SecretKind, Throttle
from counterfoil_admin.operations.base import Context

_REMEMBERED_FOR = timedelta(days=1)  # longer than a session, and no form outlives its session
_SECRET_SHOWN_FOR = timedelta(minutes=2)
_LEASE_LIFETIME = timedelta(seconds=30)  # after this, the node that was making the change is taken to have died
_POLL_SECONDS = 0.1


class AlreadyIssued(Exception):
    """This submission has made its credential before."""

    def __init__(self, holder: str | None, secret: str | None) -> None:
        """`secret` is None once it is too late to show it, or it no longer works."""
        super().__init__()
        self.holder = holder
        self.secret = secret


async def issue_secret(
    context: Context, kind: SecretKind, create: Callable[[Connection, str], JsonObject]
) -> JsonObject:
    """Makes a secret, and has `create` store a credential for it. Raises AlreadyIssued for a repeated submission.

    A browser shows only the answer to its last request, so a repeat needs the secret too. It is derived from the
    submission, which lets any node work it out again although it is never stored.
    """
    database = context.node.database
    if context.submission is None:
        secret = new_secret(kind)
        return await database.write(lambda connection: create(connection, secret))

    seed = context.node.keys.tag(["secret", kind, context.submission])
    secret = secret_from(kind, bytes.fromhex(seed))
    done = _done_marker(context.submission)

    def create_once(connection: Connection) -> JsonObject | AlreadyIssued:
        seconds_left = store.count_attempt(connection, done)
        if not seconds_left:
            return create(connection, secret)
        age = done.window - timedelta(seconds=seconds_left)
        holder = store.find_secret_holder(connection, kind, secret)
        may_show = holder and age < _SECRET_SHOWN_FOR
        return AlreadyIssued(holder, secret if may_show else None)

    created = await database.write(create_once)
    if isinstance(created, AlreadyIssued):
        raise created
    return created


async def run_once(context: Context, change: Callable[[], Awaitable[object]]) -> None:
    """Makes a change, unless this submission has made it. A repeat waits for the first, and tries if that failed."""
    assert context.submission is not None
    database = context.node.database
    done = _done_marker(context.submission)
    lease = Throttle(f"{done.key}:claim", 1, _LEASE_LIFETIME)
    locks = [done.key]

    def take_lease(connection: Connection) -> Literal["done", "busy", "taken"]:
        if store.is_throttle_full(connection, done):
            return "done"
        if store.count_attempt(connection, lease):
            return "busy"
        return "taken"

    state = await database.write(take_lease, locks)
    while state == "busy":
        await asyncio.sleep(_POLL_SECONDS)
        state = await database.write(take_lease, locks)
    if state == "done":
        return
    try:
        await change()
    except BaseException:
        database.write_behind(partial(store.reset_throttle, throttle=lease), locks)
        raise
    with suppress(StorageError):  # the change is made, and must not be reported as failed
        await database.write(lambda connection: store.count_attempt(connection, done), locks)


def _done_marker(submission: str) -> Throttle:
    """A throttle that allows one attempt serves as a mark that expires."""
    return Throttle(f"form:{secret_digest(submission)}", 1, _REMEMBERED_FOR)
