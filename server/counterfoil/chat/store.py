"""Checkpoints and memories in SQL."""

from collections.abc import Collection
from datetime import timedelta

import sqlalchemy as sa

from counterfoil.calls.repeats import UNDELIVERED_KEPT_FOR
from counterfoil.chat.checkpoint import FORMAT
from counterfoil.errors import Problem
from counterfoil.storage import paging
from counterfoil.storage.engine import upsert
from counterfoil.storage.tables import memories, runs, turns
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

_CHECKPOINT_LASTS = timedelta(hours=48)  # an approval may take 24
_MEMORY_LASTS = timedelta(days=7)
_MEMORIES = sa.select(*memories.c["key", "run", "memo"]).where(memories.c.key.in_(sa.bindparam("keys", expanding=True)))
_UNDELIVERED = turns.select().where(
    turns.c.fingerprint == sa.bindparam("fingerprint"),
    turns.c.key.is_(None),
    ~turns.c.delivered,
    turns.c.saved_at > sa.bindparam("since"),
)


def turn_with_key(connection: sa.Connection, client: str, subject: str, key: str) -> JsonObject | None:
    return paging.row(
        connection, turns.select().where(turns.c.client == client, turns.c.subject == subject, turns.c.key == key)
    )


def undelivered_turns(connection: sa.Connection, fingerprint: str) -> list[JsonObject]:
    """Identical requests with no key that have acted, and whose callers have had no reply."""
    found = connection.execute(_UNDELIVERED, {"fingerprint": fingerprint, "since": clock.now() - UNDELIVERED_KEPT_FOR})
    return [dict(turn) for turn in found.mappings()]


def take_over(connection: sa.Connection, turn: JsonObject, holder: str) -> JsonObject | None:
    """The turn with its run, or None if it has changed since it was read."""
    unchanged = (turns.c[name].is_not_distinct_from(turn[name]) for name in ("holder", "delivered", "checkpoint"))
    if not connection.execute(
        turns.update().where(turns.c.run == turn["run"], *unchanged), {"holder": holder}
    ).rowcount:
        return None
    this = runs.c.id == turn["run"]
    connection.execute(runs.update().where(this, runs.c.closed_at.is_(None)), {"active_at": clock.now()})
    return paging.row(connection, runs.select().where(this))


def insert_turn(connection: sa.Connection, turn: JsonObject, checkpoint: str) -> None:
    connection.execute(turns.insert(), turn | {"delivered": False} | _saved(checkpoint))


def save_checkpoint(connection: sa.Connection, run: str, holder: str, checkpoint: str) -> None:
    if not connection.execute(
        turns.update().where(turns.c.run == run, turns.c.holder == holder), _saved(checkpoint)
    ).rowcount:
        raise Problem("conflict", "Another request has taken this one over.")


def release(connection: sa.Connection, run: str, holder: str, *, delivered: bool, forget: bool) -> None:
    mine = (turns.c.run == run, turns.c.holder == holder)
    connection.execute(
        turns.delete().where(*mine) if forget else turns.update().where(*mine).values(holder=None, delivered=delivered)
    )


def find_memories(connection: sa.Connection, keys: Collection[str]) -> dict[str, tuple[str, str | None]]:
    """For each key that is known, the run and its memo."""
    return {key: (run, memo) for key, run, memo in connection.execute(_MEMORIES, {"keys": list(keys)})} if keys else {}


def remember(connection: sa.Connection, keys: Collection[str], run: str, memo: str | None) -> None:
    rows = [{"key": key, "run": run, "memo": memo, "expires_at": clock.now() + _MEMORY_LASTS} for key in keys]
    if rows:
        connection.execute(upsert(connection, memories, "run", "memo", "expires_at"), rows)


def forget(connection: sa.Connection, key: str, run: str) -> None:
    connection.execute(memories.delete().where(memories.c.key == key, memories.c.run == run))


def _saved(checkpoint: str) -> JsonObject:
    now = clock.now()
    return {"format": FORMAT, "checkpoint": checkpoint, "saved_at": now, "expires_at": now + _CHECKPOINT_LASTS}
