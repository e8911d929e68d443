"""The `turns` table, which holds checkpoints, and the `memories` table."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta

import sqlalchemy as sa

from counterfoil.calls.repeats import UNDELIVERED_KEPT_FOR
from counterfoil.chat.state import FORMAT, Memory
from counterfoil.errors import Problem
from counterfoil.storage.engine import keys_of, upsert
from counterfoil.storage.tables import memories, turns
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

CHECKPOINT_KEPT_FOR = timedelta(hours=48)  # An approval may take 24.
MEMORY_KEPT_FOR = timedelta(days=7)

_MEMORIES = sa.select(*memories.c["key", "run", "memo"]).where(memories.c.key.in_(sa.bindparam("keys", expanding=True)))
_TURNS = sa.select(*turns.c["run", "fingerprint", "holder", "delivered", "format", "checkpoint"])
_UNDELIVERED = _TURNS.where(
    turns.c.fingerprint == sa.bindparam("fingerprint"),
    turns.c.key.is_(None),
    ~turns.c.delivered,
    turns.c.saved_at > sa.bindparam("since"),
)


@dataclass(frozen=True)
class StoredTurn:
    run: str
    fingerprint: str
    """Equal for identical requests from one client and subject."""
    holder: str | None
    """The request that is working on the turn: its node's id, a space, and a random token."""
    delivered: bool
    format: int
    checkpoint: str | None
    """Encrypted. None once it has expired."""


@dataclass(frozen=True)
class StoredMemory:
    run: str
    encrypted: str | None

    def decrypt(self, connection: sa.Connection) -> Memory:
        if not self.encrypted:
            return Memory()
        return Memory.model_validate(keys_of(connection).decrypt(self.encrypted))


def find_turn(connection: sa.Connection, client: str, subject: str, key: str) -> StoredTurn | None:
    query = _TURNS.where(turns.c.client == client, turns.c.subject == subject, turns.c.key == key)
    row = connection.execute(query).first()
    return StoredTurn(*row) if row else None


def find_undelivered_turns(connection: sa.Connection, fingerprint: str) -> list[StoredTurn]:
    """Identical requests with no key that have acted, and whose callers have had no reply."""
    since = clock.now() - UNDELIVERED_KEPT_FOR
    rows = connection.execute(_UNDELIVERED, {"fingerprint": fingerprint, "since": since})
    return [StoredTurn(*row) for row in rows]


def insert_turn(
    connection: sa.Connection, run: JsonObject, key: str | None, fingerprint: str, holder: str, checkpoint: str
) -> None:
    """Raises IntegrityError if the key is taken."""
    row = {
        "run": run["id"],
        "client": run["client"],
        "subject": run["subject"],
        "key": key,
        "fingerprint": fingerprint,
        "holder": holder,
        "delivered": False,
    }
    connection.execute(turns.insert(), row | _checkpoint_columns(checkpoint))


def take_over_turn(connection: sa.Connection, turn: StoredTurn, holder: str) -> bool:
    """False if the turn has changed since it was read."""
    update = turns.update().where(
        turns.c.run == turn.run,
        turns.c.holder.is_not_distinct_from(turn.holder),
        turns.c.delivered.is_not_distinct_from(turn.delivered),
        turns.c.checkpoint.is_not_distinct_from(turn.checkpoint),
    )
    return connection.execute(update, {"holder": holder}).rowcount > 0


def update_checkpoint(connection: sa.Connection, run_id: str, holder: str, checkpoint: str) -> None:
    update = turns.update().where(_is_held(run_id, holder))
    if connection.execute(update, _checkpoint_columns(checkpoint)).rowcount == 0:
        raise Problem("conflict", "Another request has taken this one over.")


def release_turn(connection: sa.Connection, run_id: str, holder: str, *, delivered: bool) -> None:
    connection.execute(turns.update().where(_is_held(run_id, holder)).values(holder=None, delivered=delivered))


def delete_turn(connection: sa.Connection, run_id: str, holder: str) -> None:
    connection.execute(turns.delete().where(_is_held(run_id, holder)))


def find_memories(connection: sa.Connection, keys: Collection[str]) -> dict[str, StoredMemory]:
    """By key, for those that are known."""
    if not keys:
        return {}
    rows = connection.execute(_MEMORIES, {"keys": list(keys)})
    return {key: StoredMemory(run_id, encrypted) for key, run_id, encrypted in rows}


def save_memory(connection: sa.Connection, keys: Collection[str], memory: StoredMemory) -> None:
    if not keys:
        return
    expires_at = clock.now() + MEMORY_KEPT_FOR
    rows = [{"key": key, "run": memory.run, "memo": memory.encrypted, "expires_at": expires_at} for key in keys]
    connection.execute(upsert(connection, memories, "run", "memo", "expires_at"), rows)


def delete_memory(connection: sa.Connection, key: str, run_id: str) -> None:
    connection.execute(memories.delete().where(memories.c.key == key, memories.c.run == run_id))


def _is_held(run_id: str, holder: str) -> sa.ColumnElement[bool]:
    return (turns.c.run == run_id) & (turns.c.holder == holder)


def _checkpoint_columns(checkpoint: str) -> JsonObject:
    now = clock.now()
    return {"format": FORMAT, "checkpoint": checkpoint, "saved_at": now, "expires_at": now + CHECKPOINT_KEPT_FOR}
