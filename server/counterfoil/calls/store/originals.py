"""A call's real arguments and result, for the judge, where its trace is masked or capped. They are encrypted."""

from collections.abc import Collection
from datetime import timedelta

import sqlalchemy as sa

from counterfoil.calls.call import Call
from counterfoil.calls.masking import Masker, is_altered
from counterfoil.receipts.keys import Keys
from counterfoil.storage.engine import keys_of, upsert
from counterfoil.storage.tables import originals, run_calls
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

_KEPT_FOR = timedelta(days=7)  # for a chat's later turns; an open run keeps them longer


def original_row(
    keys: Keys, call: Call, masker: Masker, body: JsonObject, arguments: JsonObject, result: JsonObject | None = None
) -> JsonObject | None:
    """None where no verdict needs it. `body` is the call's as stored."""
    if not call.run or not (is_altered(body["arguments"]) or is_altered(body.get("result"))):
        return None
    return {
        "call": call.id,
        "run": call.run,
        "content": keys.encrypt({"call": call.id, "arguments": arguments, "result": result}),
        "secrets": keys.encrypt(sorted(masker.secrets)),
        "expires_at": clock.now() + _KEPT_FOR,
    }


def store_original(connection: sa.Connection, row: JsonObject | None) -> None:
    if row:
        connection.execute(upsert(connection, originals, "content", "secrets", "expires_at"), row)


def read_original(keys: Keys, call_id: str, encrypted: str | None) -> JsonObject | None:
    content: JsonObject | None = keys.decrypt(encrypted) if encrypted else None
    return content if content and content["call"] == call_id else None


def secrets_in(connection: sa.Connection, run_ids: Collection[str]) -> set[str]:
    """The masked values of these runs' calls."""
    if not run_ids:
        return set()
    query = sa.select(originals.c.secrets).join(run_calls, run_calls.c.call == originals.c.call)
    found = connection.scalars(query.where(run_calls.c.run.in_(run_ids)))
    return {secret for encrypted in found for secret in keys_of(connection).decrypt(encrypted)}
