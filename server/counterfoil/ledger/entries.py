"""Ledger entries. A record enters in the transaction that ends it, under a key that the database does not hold."""

import re
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from counterfoil.receipts.digest import digest
from counterfoil.receipts.keys import Keys
from counterfoil.storage import paging
from counterfoil.storage.engine import keys_of
from counterfoil.storage.prepared import inserting
from counterfoil.storage.tables import bodies, calls, changes, decisions, ledger
from counterfoil.util.jsontext import JsonObject

# What a digest covers is part of the stored format: a column may never be added to these, or taken out.
_COVERED = {
    kind: tuple(names.split())
    for kind, names in {
        "call": "id client subject run tool source action effect policy status code message confirmed idempotency_key "
        "arguments_sha256 receipt steps started_at ended_at duration_ms node parent fingerprint",
        "decision": "id call stage kind actor time note outcome receipt",
        "change": "id time actor operation target before after",
    }.items()
}
_BODY_COLUMNS = ("call", "arguments", "source_arguments", "result", "preview")
TABLES = {"call": calls, "decision": decisions, "change": changes}
_BODIES_AT_ONCE = 100
_EXPIRED_MESSAGE = re.compile(r"This message has expired\. Its digest was ([0-9a-f]{64})\.")
_INSERT = inserting(ledger, "kind", "record", "digest", "body_digest", "tag")


def enter(connection: sa.Connection, kind: str, record: str) -> None:
    """Digests are taken of what was stored, which is what a later check will read."""
    body_digest = body_digests(connection, [record]).get(record) if kind == "call" else None
    _insert(connection, kind, record, record_digests(connection, kind, [record])[record][0], body_digest)


def enter_call(connection: sa.Connection, call: JsonObject, body: JsonObject) -> None:
    """The same, for a call whose rows are known, which saves reading them back."""
    _insert(connection, "call", call["id"], _call_digest(call), _digest_of(body, _BODY_COLUMNS))


def _insert(connection: sa.Connection, kind: str, record: str, record_digest: str, body_digest: str | None) -> None:
    entry = {"kind": kind, "record": record, "digest": record_digest, "body_digest": body_digest}
    _INSERT.post(connection, entry | {"tag": entry_tag(keys_of(connection), entry)})


def record_digests(connection: sa.Connection, kind: str, records: list[str]) -> dict[str, list[str]]:
    """For each record, the digests that its entry may hold. A new entry gets the first."""
    table = TABLES[kind]
    rows = paging.rows(connection, sa.select(*table.c[_COVERED[kind]]).where(table.c.id.in_(records)))
    if kind != "call":
        return {row["id"]: [_digest_of(row, _COVERED[kind])] for row in rows}
    # Entries from before migration 0006 cover the message itself.
    return {
        row["id"]: [_call_digest(row), *([_digest_of(row, _COVERED[kind])] if row["message"] else [])] for row in rows
    }


def _call_digest(call: JsonObject) -> str:
    """It covers the message's digest, so that the message can expire."""
    message = call["message"] and {"digest": _message_digest(call)}
    return _digest_of(call | {"message": message}, _COVERED["call"])


def _message_digest(call: JsonObject) -> str:
    expired = _EXPIRED_MESSAGE.fullmatch(str(call["message"]))
    return expired[1] if expired else digest([call["id"], _plain(call["message"])])


def has_expired(message: str | None) -> bool:
    return bool(_EXPIRED_MESSAGE.fullmatch(message or ""))


def expired_messages(connection: sa.Connection, records: list[str]) -> set[str]:
    """Those of these calls whose message has been replaced by its digest."""
    query = sa.select(calls.c.id, calls.c.message).where(calls.c.id.in_(records), calls.c.message.is_not(None))
    return {call_id for call_id, message in connection.execute(query) if has_expired(str(message))}


def expire_messages(connection: sa.Connection, records: list[str]) -> None:
    """A refusal or an error may quote a call's values. One that its entry covers word for word has to stay."""
    entry = (ledger.c.kind == "call") & (ledger.c.record == calls.c.id)
    query = sa.select(*calls.c[_COVERED["call"]], ledger.c.digest).select_from(calls.outerjoin(ledger, entry))
    quoting = (calls.c.id.in_(records), calls.c.message.is_not(None), calls.c.status != "denied")
    for call in paging.salvaged_rows(connection, query.where(*quoting), calls.c.id):
        if paging.UNREADABLE not in call and call["digest"] in (None, _call_digest(call)):
            message = f"This message has expired. Its digest was {_message_digest(call)}."
            connection.execute(calls.update().where(calls.c.id == call["id"]), {"message": message})


def body_digests(connection: sa.Connection, records: list[str]) -> dict[str, str]:
    """A few at a time, since each may be large."""
    query = sa.select(*bodies.c[_BODY_COLUMNS]).where(bodies.c.call.in_(sa.bindparam("calls", expanding=True)))
    return {
        row["call"]: _digest_of(dict(row), _BODY_COLUMNS)
        for start in range(0, len(records), _BODIES_AT_ONCE)
        for row in connection.execute(query, {"calls": records[start : start + _BODIES_AT_ONCE]}).mappings()
    }


def _digest_of(row: JsonObject, columns: tuple[str, ...]) -> str:
    return digest({name: _plain(row[name]) for name in columns})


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
    """As either database gives it back."""
    if isinstance(value, str):
        return value.replace("\0", "\ufffd")
    return value.astimezone(UTC).isoformat(timespec="microseconds") if isinstance(value, datetime) else value
