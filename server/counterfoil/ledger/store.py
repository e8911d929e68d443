"""The `ledger`, `checkpoints` and `changes` tables, and the reading of the records that entries cover."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from counterfoil.ledger import entries
from counterfoil.ledger.cuts import Cut
from counterfoil.outcomes.states import OPEN
from counterfoil.storage import paging
from counterfoil.storage.engine import keys_of
from counterfoil.storage.prepared import prepare, prepare_insert
from counterfoil.storage.tables import bodies, calls, changes, checkpoints, decisions, ledger
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

BODIES_EXPIRED = "bodies.expire"
"""The change by which retention records that it has deleted bodies. Its target is the last of their calls."""
CUT = "ledger.cut"
"""The change by which retention records a `Cut`."""
KEY_REVOKED = "key.revoke"
BODIES_AT_ONCE = 100  # Few, since each may be large.

_TABLES = {"call": calls, "decision": decisions, "change": changes}
_NEEDS_ENTRY = (calls.c.action & calls.c.status.not_in(OPEN)) | calls.c.receipt.is_not(None)
_INSERT_ENTRY = prepare_insert(ledger, "kind", "record", "digest", "body_digest", "tag")
_ANY_UNSEALED = prepare(sa.select(sa.text("'yes'")).where(sa.exists().where(ledger.c.position.is_(None))))
_SET_POSITION = prepare(ledger.update().where(ledger.c.id == sa.bindparam("entry")), "position", "position_tag")


def add_entry(connection: sa.Connection, kind: str, record_id: str) -> None:
    """For a record that this transaction has stored. It is read back, so the digest is of what an audit will read."""
    (row,) = covered_rows(connection, kind, [record_id])
    body_digest = None
    if kind == "call":
        body_digest = body_digests(connection, [record_id]).get(record_id)
    _insert_entry(connection, kind, record_id, entries.record_digest(kind, row), body_digest)


def add_call_entry(connection: sa.Connection, call: JsonObject, body: JsonObject) -> None:
    """Like `add_entry`, for a call whose rows are at hand. That saves reading them back."""
    _insert_entry(connection, "call", call["id"], entries.record_digest("call", call), entries.body_digest(body))


def _insert_entry(connection: sa.Connection, kind: str, record_id: str, digest: str, body_digest: str | None) -> None:
    entry = {"kind": kind, "record": record_id, "digest": digest, "body_digest": body_digest}
    entry["tag"] = entries.entry_tag(keys_of(connection), entry)
    _INSERT_ENTRY.enqueue(connection, entry)


def record_change(
    connection: sa.Connection,
    actor: str,
    operation: str,
    target: str,
    before: JsonObject | None = None,
    after: JsonObject | None = None,
) -> None:
    """Adds to the change log. Call it in the transaction that makes the change."""
    time = clock.now()
    change_id = clock.new_id("change", time)
    change = {"time": time, "actor": actor, "operation": operation, "target": target, "before": before, "after": after}
    connection.execute(changes.insert(), {"id": change_id, **change})
    add_entry(connection, "change", change_id)


def expire_messages(connection: sa.Connection, call_ids: list[str]) -> None:
    """Replaces these calls' messages with their digests, since a refusal or an error may quote a call's values."""
    its_entry = (ledger.c.kind == "call") & (ledger.c.record == calls.c.id)
    query = (
        sa.select(*calls.c[entries.COVERED_COLUMNS["call"]], ledger.c.digest)
        .select_from(calls.outerjoin(ledger, its_entry))
        .where(calls.c.id.in_(call_ids), calls.c.message.is_not(None), calls.c.status != "denied")
    )
    for call in paging.salvaged_rows(connection, query, calls.c.id):
        if paging.UNREADABLE in call:
            continue
        if call["digest"] not in (None, entries.record_digest("call", call)):
            continue  # Its entry is an old one, which covers the text itself, so the text has to stay.
        connection.execute(calls.update().where(calls.c.id == call["id"]), {"message": entries.expired_message(call)})


# Entries and checkpoints


def count_entries(connection: sa.Connection) -> int:
    return connection.scalar(sa.select(sa.func.count()).select_from(ledger)) or 0


def find_entry(connection: sa.Connection, kind: str, record_id: str) -> JsonObject | None:
    return paging.row(connection, ledger.select().where(ledger.c.kind == kind, ledger.c.record == record_id))


def sealed_page(connection: sa.Connection, after: int | None, size: int) -> list[JsonObject]:
    is_next = ledger.c.position.is_not(None) if after is None else ledger.c.position > after
    return paging.rows(connection, ledger.select().where(is_next).order_by(ledger.c.position).limit(size))


def pages_before_cut(connection: sa.Connection, cut_size: int, size: int) -> Iterator[list[JsonObject]]:
    return _pages(connection, ledger.c.position, ledger.c.position <= cut_size, size)


def all_pages(connection: sa.Connection, size: int) -> Iterator[list[JsonObject]]:
    return _pages(connection, ledger.c.id, sa.true(), size)


def has_unsealed(connection: sa.Connection) -> bool:
    return bool(_ANY_UNSEALED.fetch_text(connection, {}))


def unsealed_pages(connection: sa.Connection, size: int) -> Iterator[list[JsonObject]]:
    return _pages(connection, ledger.c.id, ledger.c.position.is_(None), size)


def _pages(
    connection: sa.Connection, key: sa.ColumnElement[int], condition: sa.ColumnElement[bool], size: int
) -> Iterator[list[JsonObject]]:
    query = ledger.select().where(condition).order_by(key).limit(size)
    page = paging.rows(connection, query)
    while page:
        yield page
        if len(page) < size:
            return
        page = paging.rows(connection, query.where(key > page[-1][key.name]))


def last_position(connection: sa.Connection) -> int:
    return connection.scalar(sa.select(sa.func.max(ledger.c.position))) or 0


def set_position(connection: sa.Connection, entry_id: int, position: int, tag: str) -> None:
    _SET_POSITION.enqueue(connection, {"entry": entry_id, "position": position, "position_tag": tag})


def set_tags(connection: sa.Connection, page: list[JsonObject]) -> None:
    values = [{"entry": entry["id"], "tag": entry["tag"], "position_tag": entry["position_tag"]} for entry in page]
    connection.execute(ledger.update().where(ledger.c.id == sa.bindparam("entry")), values)


def add_checkpoint(connection: sa.Connection, size: int, signed: str) -> None:
    connection.execute(checkpoints.insert(), {"size": size, "signed": signed})


def find_last_checkpoint(connection: sa.Connection) -> JsonObject | None:
    return paging.row(connection, checkpoints.select().order_by(checkpoints.c.size.desc()).limit(1))


def last_checkpoint_size(connection: sa.Connection) -> int:
    return connection.scalar(sa.select(sa.func.max(checkpoints.c.size))) or 0


def checkpoints_between(connection: sa.Connection, first: int, last: int) -> dict[int, str]:
    """The signed text of each, by size."""
    query = checkpoints.select().where(checkpoints.c.size.between(first, last))
    return {row.size: row.signed for row in connection.execute(query)}


# Cuts


def last_cut_id(connection: sa.Connection) -> str | None:
    query = sa.select(changes.c.id).where(changes.c.target == "ledger", changes.c.operation == CUT)
    change_id: str | None = connection.scalar(query.order_by(changes.c.id.desc()).limit(1))
    return change_id


def can_record_cut(connection: sa.Connection) -> bool:
    """Not while this node's clock is behind the last cut, since the new one would not sort after it."""
    return (last_cut_id(connection) or "") < clock.id_floor("change", clock.now())


def record_cut(connection: sa.Connection, cut: Cut) -> None:
    record_change(connection, "gateway", CUT, "ledger", after=cut.as_json())
    connection.execute(checkpoints.delete().where(checkpoints.c.size < cut.size))


# The records that entries cover


def times_of(connection: sa.Connection, page: list[JsonObject]) -> dict[str, datetime]:
    """When each entry's record entered the ledger, by the record's id."""
    times: dict[str, datetime] = {}
    for kind, table in _TABLES.items():
        record_ids = [entry["record"] for entry in page if entry["kind"] == kind]
        query = sa.select(table.c.id, table.c[entries.TIME_COLUMNS[kind]]).where(table.c.id.in_(record_ids))
        for record_id, time in connection.execute(query):
            times[record_id] = time
    return times


def record_digests(connection: sa.Connection, kind: str, record_ids: list[str]) -> dict[str, list[str]]:
    """For each record as it is now stored, the digests that its entry may hold."""
    return {row["id"]: entries.accepted_digests(kind, row) for row in covered_rows(connection, kind, record_ids)}


def covered_rows(connection: sa.Connection, kind: str, record_ids: list[str]) -> list[JsonObject]:
    table = _TABLES[kind]
    query = sa.select(*table.c[entries.COVERED_COLUMNS[kind]]).where(table.c.id.in_(record_ids))
    return paging.rows(connection, query)


def body_digests(connection: sa.Connection, call_ids: list[str]) -> dict[str, str]:
    is_wanted = bodies.c.call.in_(sa.bindparam("calls", expanding=True))
    query = sa.select(*bodies.c[entries.BODY_COLUMNS]).where(is_wanted)
    digests = {}
    for start in range(0, len(call_ids), BODIES_AT_ONCE):
        some_ids = call_ids[start : start + BODIES_AT_ONCE]
        for body in connection.execute(query, {"calls": some_ids}).mappings():
            digests[body["call"]] = entries.body_digest(dict(body))
    return digests


def calls_with_expired_message(connection: sa.Connection, call_ids: list[str]) -> set[str]:
    query = sa.select(calls.c.id, calls.c.message).where(calls.c.id.in_(call_ids), calls.c.message.is_not(None))
    return {call_id for call_id, message in connection.execute(query) if entries.has_expired(str(message))}


def last_expired_call(connection: sa.Connection) -> str:
    """Retention has deleted the bodies up to this call. The changes that say so are audited like any other."""
    query = sa.select(sa.func.max(changes.c.target)).where(changes.c.operation == BODIES_EXPIRED)
    return str(connection.scalar(query) or "")


def call_needs_entry(connection: sa.Connection, call_id: str) -> bool:
    """Whether it is an action that has ended."""
    return bool(connection.scalar(sa.select(calls.c.id).where(calls.c.id == call_id, _NEEDS_ENTRY)))


def step_names(connection: sa.Connection, call_id: str) -> set[str]:
    steps = connection.scalar(sa.select(calls.c.steps).where(calls.c.id == call_id))
    return {step["step"] for step in steps or ()}


def decisions_on(connection: sa.Connection, call_id: str) -> list[JsonObject]:
    return paging.rows(connection, decisions.select().where(decisions.c.call == call_id))


def find_record_without_entry(connection: sa.Connection, kind: str) -> str | None:
    """The id of any record that should have an entry, and has none."""
    table = _TABLES[kind]
    has_entry = sa.exists().where(ledger.c.kind == kind, ledger.c.record == table.c.id)
    query = sa.select(table.c.id).where(~has_entry)
    if kind == "call":
        query = query.where(_NEEDS_ENTRY)
    record_id = connection.scalar(query.limit(1))
    return None if record_id is None else str(record_id)


def changed_targets(connection: sa.Connection, operation: str) -> list[str]:
    return list(connection.scalars(sa.select(changes.c.target).where(changes.c.operation == operation)))


# What a bundle needs


def positions_between(connection: sa.Connection, since: datetime | None, until: datetime) -> list[int]:
    """The first and the last position of each kind of record that entered the ledger in this period."""
    positions: list[object] = []
    for kind in _TABLES:
        query = _entries_between(kind, since, until, sa.func.min(ledger.c.position), sa.func.max(ledger.c.position))
        positions += connection.execute(query).one()
    return [position for position in positions if isinstance(position, int)]


def has_unsealed_between(connection: sa.Connection, since: datetime, until: datetime) -> bool:
    for kind in _TABLES:
        query = _entries_between(kind, since, until, ledger.c.id).where(ledger.c.position.is_(None))
        if connection.scalar(query.limit(1)) is not None:
            return True
    return False


def _entries_between(
    kind: str, since: datetime | None, until: datetime, *columns: sa.ColumnElement[int]
) -> sa.Select[*tuple[Any, ...]]:
    table = _TABLES[kind]
    time = table.c[entries.TIME_COLUMNS[kind]]
    its_entry = (ledger.c.kind == kind) & (ledger.c.record == table.c.id)
    query = sa.select(*columns).select_from(table.join(ledger, its_entry)).where(time < until)
    return query.where(time >= since) if since else query


def arguments_of(connection: sa.Connection, call_ids: list[str]) -> dict[str, JsonObject]:
    """As masked JSON text. A call whose body has expired is left out."""
    query = sa.select(bodies.c.call, bodies.c.arguments, bodies.c.source_arguments).where(bodies.c.call.in_(call_ids))
    return {body["call"]: body for body in paging.rows(connection, query)}


def decided_among(connection: sa.Connection, call_ids: list[str]) -> set[str]:
    return set(connection.scalars(sa.select(decisions.c.call).where(decisions.c.call.in_(call_ids))))


def actions_open_at(connection: sa.Connection, time: datetime, after: str, limit: int) -> list[JsonObject]:
    """Those that had started by then and had not ended, in the order of their ids."""
    is_open = calls.c.status.in_(OPEN) | (calls.c.ended_at >= time)
    is_next = (calls.c.id > after) & (calls.c.id < clock.id_floor("call", time))
    columns = calls.c["id", "tool", "client", "status"]
    query = sa.select(*columns).where(calls.c.action, is_open, is_next).order_by(calls.c.id).limit(limit)
    return paging.rows(connection, query)
