"""The unmasked copy that an approval or a replay needs. It is encrypted, and dropped when it is of no more use."""

from datetime import timedelta

import sqlalchemy as sa

from counterfoil.receipts.keys import Keys
from counterfoil.storage.engine import keys_of
from counterfoil.storage.prepared import upserting
from counterfoil.storage.tables import copies
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

_STORE = upserting(copies, "content", "expires_at")


def copy_row(keys: Keys, call_id: str, content: JsonObject, lifetime: timedelta) -> JsonObject:
    return {"call": call_id, "content": keys.encrypt(content | {"call": call_id}), "expires_at": clock.now() + lifetime}


def store_copy(connection: sa.Connection, row: JsonObject) -> None:
    _STORE.post(connection, row)


def find_copy(connection: sa.Connection, call_id: str) -> JsonObject | None:
    encrypted = connection.scalar(sa.select(copies.c.content).where(copies.c.call == call_id))
    content: JsonObject | None = encrypted and keys_of(connection).decrypt(encrypted)
    return content if content and content["call"] == call_id else None


def keep_copy(connection: sa.Connection, call_id: str, at_least: timedelta) -> None:
    until = clock.now() + at_least
    connection.execute(
        copies.update().where(copies.c.call == call_id, copies.c.expires_at < until), {"expires_at": until}
    )


def drop_copy(connection: sa.Connection, call_id: str) -> None:
    connection.execute(copies.delete().where(copies.c.call == call_id))
