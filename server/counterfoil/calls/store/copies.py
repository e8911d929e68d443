"""Encrypted copies of what a trace has masked or cut short. Each is dropped once it is of no more use.

The `copies` table has what an approval must send, or a replay must return. `originals` has what a verdict must read.
"""

from collections.abc import Collection
from datetime import timedelta

import sqlalchemy as sa

from counterfoil.calls.call import Call
from counterfoil.calls.masking import Masker, is_altered
from counterfoil.receipts.keys import Keys
from counterfoil.storage.engine import keys_of, upsert
from counterfoil.storage.prepared import prepare_upsert
from counterfoil.storage.tables import copies, originals, run_calls
from counterfoil.util import clock, jsontext
from counterfoil.util.jsontext import JsonObject

ORIGINAL_KEPT_FOR = timedelta(days=7)  # For a chat's later turns. An open run keeps its originals longer.
_STORE_COPY = prepare_upsert(copies, "content", "expires_at")


def copy_row(keys: Keys, call_id: str, content: JsonObject, lifetime: timedelta) -> JsonObject:
    encrypted = keys.encrypt_json(jsontext.encode(content | {"call": call_id}))
    return {"call": call_id, "content": encrypted, "expires_at": clock.now() + lifetime}


def store_copy(connection: sa.Connection, row: JsonObject) -> None:
    _STORE_COPY.enqueue(connection, row)


def find_copy(connection: sa.Connection, call_id: str) -> JsonObject | None:
    encrypted = connection.scalar(sa.select(copies.c.content).where(copies.c.call == call_id))
    return decrypt_copy(keys_of(connection), call_id, encrypted)


def decrypt_copy(keys: Keys, call_id: str, encrypted: str | None) -> JsonObject | None:
    """A copy or an original. Each names its call, so that one which was moved to another row is not believed."""
    if not encrypted:
        return None
    content: JsonObject | None = keys.decrypt(encrypted)
    return content if content and content["call"] == call_id else None


def extend_copy(connection: sa.Connection, call_id: str, at_least: timedelta) -> None:
    until = clock.now() + at_least
    expires_sooner = copies.update().where(copies.c.call == call_id, copies.c.expires_at < until)
    connection.execute(expires_sooner, {"expires_at": until})


def drop_copy(connection: sa.Connection, call_id: str) -> None:
    connection.execute(copies.delete().where(copies.c.call == call_id))


def original_row(
    keys: Keys, call: Call, masker: Masker, body: JsonObject, arguments: JsonObject, output: JsonObject | None = None
) -> JsonObject | None:
    """None if the call is in no run, or if its stored `body` is complete."""
    if not call.run or not (is_altered(body["arguments"]) or is_altered(body.get("result"))):
        return None
    return {
        "call": call.id,
        "run": call.run,
        "content": keys.encrypt({"call": call.id, "arguments": arguments, "result": output}),
        "secrets": keys.encrypt(sorted(masker.secrets)),
        "expires_at": clock.now() + ORIGINAL_KEPT_FOR,
    }


def store_original(connection: sa.Connection, row: JsonObject | None) -> None:
    if row:
        connection.execute(upsert(connection, originals, "content", "secrets", "expires_at"), row)


def secrets_in(connection: sa.Connection, run_ids: Collection[str]) -> set[str]:
    """The values that were masked in these runs' calls."""
    if not run_ids:
        return set()
    query = sa.select(originals.c.secrets).join(run_calls, run_calls.c.call == originals.c.call)
    secrets: set[str] = set()
    for encrypted in connection.scalars(query.where(run_calls.c.run.in_(run_ids))):
        secrets.update(keys_of(connection).decrypt(encrypted))
    return secrets
