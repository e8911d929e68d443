"""The `turns` table, which holds checkpoints, and the `memories` and `replies` tables."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import timedelta

import sqlalchemy as sa

from counterfoil.calls.repeats import UNDELIVERED_KEPT_FOR
from counterfoil.calls.store.runs import is_open
from counterfoil.chat.state import FORMAT, KeptReply, Memory
from counterfoil.errors import Problem
from counterfoil.receipts.keys import Keys
from counterfoil.storage.engine import keys_of, upsert
from counterfoil.storage.tables import memories, replies, runs, turns
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

CHECKPOINT_KEPT_FOR = timedelta(hours=48)  # An approval may take 24.
MEMORY_KEPT_FOR = timedelta(days=7)
REPLY_KEPT_FOR = timedelta(days=30)  # As long as OpenAI keeps a response.
_KEYS_PER_QUERY = 2000

_MEMORIES = sa.select(*memories.c["key", "run", "memo"]).where(memories.c.key.in_(sa.bindparam("keys", expanding=True)))
_TURNS = sa.select(*turns.c["id", "run", "fingerprint", "holder", "delivered", "format", "checkpoint"])
_UNDELIVERED = _TURNS.where(
    turns.c.fingerprint == sa.bindparam("fingerprint"),
    turns.c.key.is_(None),
    ~turns.c.delivered,
    turns.c.saved_at > sa.bindparam("since"),
)


@dataclass(frozen=True)
class StoredTurn:
    id: str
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
    connection: sa.Connection,
    turn_id: str,
    run: JsonObject,
    key: str | None,
    fingerprint: str,
    holder: str,
    checkpoint: str,
) -> None:
    """Raises IntegrityError if the key is taken."""
    row = {
        "id": turn_id,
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
        turns.c.id == turn.id,
        turns.c.holder.is_not_distinct_from(turn.holder),
        turns.c.delivered.is_not_distinct_from(turn.delivered),
        turns.c.checkpoint.is_not_distinct_from(turn.checkpoint),
    )
    return connection.execute(update, {"holder": holder}).rowcount > 0


def update_checkpoint(connection: sa.Connection, turn_id: str, holder: str, checkpoint: str) -> None:
    update = turns.update().where(_is_held(turn_id, holder))
    if connection.execute(update, _checkpoint_columns(checkpoint)).rowcount == 0:
        raise Problem("conflict", "Another request has taken this one over.")


def release_turn(connection: sa.Connection, turn_id: str, holder: str, *, delivered: bool) -> None:
    connection.execute(turns.update().where(_is_held(turn_id, holder)).values(holder=None, delivered=delivered))


def delete_turn(connection: sa.Connection, turn_id: str, holder: str) -> None:
    connection.execute(turns.delete().where(_is_held(turn_id, holder)))


def find_memories(connection: sa.Connection, keys: Collection[str]) -> dict[str, StoredMemory]:
    """By key, for those that are known."""
    rows = [row for batch in _batches(keys) for row in connection.execute(_MEMORIES, {"keys": batch})]
    return {key: StoredMemory(run_id, encrypted) for key, run_id, encrypted in rows}


def save_memory(connection: sa.Connection, keys: Collection[str], memory: StoredMemory) -> None:
    if not keys:
        return
    expires_at = clock.now() + MEMORY_KEPT_FOR
    rows = [{"key": key, "run": memory.run, "memo": memory.encrypted, "expires_at": expires_at} for key in keys]
    connection.execute(upsert(connection, memories, "run", "memo", "expires_at"), rows)


def delete_memory(connection: sa.Connection, key: str, run_id: str) -> None:
    connection.execute(memories.delete().where(memories.c.key == key, memories.c.run == run_id))


def is_run_open(connection: sa.Connection, run_id: str) -> bool:
    return connection.execute(sa.select(runs.c.id).where(runs.c.id == run_id, is_open())).first() is not None


def find_replies(connection: sa.Connection, client: str, subject: str, ids: Collection[str]) -> dict[str, KeptReply]:
    """By id: those that this client and subject were given, and the replies that they follow."""
    keys = keys_of(connection)

    def find(wanted: Collection[str]) -> dict[str, KeptReply]:
        id_by_key = {keys.fingerprint(["reply", client, subject, reply_id]): reply_id for reply_id in wanted}
        query = sa.select(replies.c.key, replies.c.content).where(replies.c.expires_at > clock.now())
        rows = [
            row for batch in _batches(id_by_key) for row in connection.execute(query.where(replies.c.key.in_(batch)))
        ]
        return {id_by_key[key]: KeptReply.model_validate(keys.decrypt(content)) for key, content in rows}

    named = find(ids)
    return find([reply_id for reply in named.values() for reply_id in reply.earlier]) | named


def reply_rows(
    keys: Keys, client: str, subject: str, kept: Mapping[str, KeptReply], at_most: timedelta
) -> list[JsonObject]:
    expires_at = clock.now() + min(REPLY_KEPT_FOR, at_most)
    return [
        {
            "key": keys.fingerprint(["reply", client, subject, reply_id]),
            "content": keys.encrypt(reply.model_dump()),
            "expires_at": expires_at,
        }
        for reply_id, reply in kept.items()
    ]


def save_replies(connection: sa.Connection, rows: list[JsonObject]) -> None:
    connection.execute(upsert(connection, replies, "content", "expires_at"), rows)


def _batches(keys: Collection[str]) -> list[list[str]]:
    listed = list(keys)
    return [listed[start : start + _KEYS_PER_QUERY] for start in range(0, len(listed), _KEYS_PER_QUERY)]


def _is_held(turn_id: str, holder: str) -> sa.ColumnElement[bool]:
    return (turns.c.id == turn_id) & (turns.c.holder == holder)


def _checkpoint_columns(checkpoint: str) -> JsonObject:
    now = clock.now()
    return {"format": FORMAT, "checkpoint": checkpoint, "saved_at": now, "expires_at": now + CHECKPOINT_KEPT_FOR}
