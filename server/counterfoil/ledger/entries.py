"""Ledger entries. A record enters in the transaction that ends it, under a key that the database does not hold."""

from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from counterfoil.jsontext import JsonObject
from counterfoil.receipts.digest import digest
from counterfoil.receipts.keys import Keys
from counterfoil.storage import paging
from counterfoil.storage.engine import keys_of
from counterfoil.storage.tables import bodies, calls, changes, decisions, ledger

# What a digest covers is part of the stored format: a column may never be added to these, or taken out.
_COVERED = {
    "call": "id client subject run tool source action effect policy status code message confirmed idempotency_key "
    "arguments_sha256 receipt steps started_at ended_at duration_ms node parent fingerprint",
    "decision": "id call stage kind actor time note outcome receipt",
    "change": "id time actor operation target before after",
}
_BODY_COLUMNS = ("call", "arguments", "source_arguments", "result", "preview")
TABLES = {"call": calls, "decision": decisions, "change": changes}


def enter(connection: sa.Connection, kind: str, record: str) -> None:
    """Digests are taken of what was stored, which is what a later check will read."""
    entry: JsonObject = {"kind": kind, "record": record, "digest": record_digests(connection, kind, [record])[record]}
    entry["body_digest"] = body_digests(connection, [record]).get(record) if kind == "call" else None
    connection.execute(ledger.insert(), entry | {"tag": entry_tag(keys_of(connection), entry)})


def record_digests(connection: sa.Connection, kind: str, records: list[str]) -> dict[str, str]:
    table = TABLES[kind]
    query = sa.select(*(table.c[name] for name in _COVERED[kind].split())).where(table.c.id.in_(records))
    return {row["id"]: digest({k: _plain(v) for k, v in row.items()}) for row in paging.rows(connection, query)}


def body_digests(connection: sa.Connection, records: list[str]) -> dict[str, str]:
    query = sa.select(*(bodies.c[name] for name in _BODY_COLUMNS)).where(bodies.c.call.in_(records))
    return {row["call"]: digest(dict(row)) for row in connection.execute(query).mappings()}


def entry_tag(keys: Keys, entry: JsonObject) -> str:
    return keys.fingerprint(["entry", *_content(entry)])


def position_tag(keys: Keys, entry: JsonObject) -> str:
    return keys.fingerprint(["position", entry["position"], *_content(entry)])


def chained(head: str, entry: JsonObject) -> str:
    """The ledger's head once it holds this entry too."""
    return digest([head, entry["position"], *_content(entry)])


def _content(entry: JsonObject) -> list[str | None]:
    return [None if entry[name] is None else str(entry[name]) for name in ("kind", "record", "digest", "body_digest")]


def _plain(value: Any) -> Any:
    return value.astimezone(UTC).isoformat(timespec="microseconds") if isinstance(value, datetime) else value
