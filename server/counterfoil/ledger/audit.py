"""Checks the stored records against the ledger, a page at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import sqlalchemy as sa

from counterfoil.errors import Problem
from counterfoil.ledger import entries
from counterfoil.ledger.sealing import EMPTY_HEAD, read_checkpoint
from counterfoil.outcomes.states import OPEN
from counterfoil.receipts.verify import ReceiptError
from counterfoil.storage import keyring, paging
from counterfoil.storage.engine import keys_of
from counterfoil.storage.tables import calls, changes, checkpoints, decisions, ledger
from counterfoil.util.jsontext import JsonObject

BODIES_EXPIRED = "bodies.expire"
_T = TypeVar("_T")
_PAGE = 500
_ENDED_ACTION = (calls.c.action & calls.c.status.not_in(OPEN)) | calls.c.receipt.is_not(None)


class Tampered(Problem):
    """`code` is `edited`, `deleted`, `inserted`, `reordered`, `truncated` or `bad_checkpoint`."""

    def __init__(self, code: str, record: str | None, message: str) -> None:
        super().__init__(code, message)
        self.record = record


@dataclass(frozen=True)
class Audited:
    sealed: int
    waiting: int
    """Genuine, and not yet under a checkpoint."""
    head: str


def count_entries(connection: sa.Connection) -> int:
    return connection.scalar(sa.select(sa.func.count()).select_from(ledger)) or 0


def check_call(connection: sa.Connection, call_id: str) -> JsonObject | None:
    """A call's entry, if it needs one, after checking the call and its decisions. Raises Tampered."""
    made = paging.rows(connection, decisions.select().where(decisions.c.call == call_id))
    entry = _check_one(connection, "call", call_id)
    if not entry and connection.scalar(sa.select(calls.c.id).where(calls.c.id == call_id, _ENDED_ACTION)):
        raise Tampered("inserted", call_id, "The ledger has no entry for this call.")
    for decision in made:
        if not _check_one(connection, "decision", decision["id"]):
            raise Tampered("inserted", decision["id"], "The ledger has no entry for a decision on this call.")
    steps = {step["step"] for step in connection.scalar(sa.select(calls.c.steps).where(calls.c.id == call_id)) or ()}
    if steps >= {"hold", "dispatch"} and not any(decision["kind"] == "approve" for decision in made):
        raise Tampered("deleted", None, "The approval of this call was deleted.")
    return entry


def _check_one(connection: sa.Connection, kind: str, record: str) -> JsonObject | None:
    if entry := paging.row(connection, ledger.select().where(ledger.c.kind == kind, ledger.c.record == record)):
        _check_tag(connection, entry)
        for check in _record_checks(connection, [entry], _expired_until(connection)):
            check()
    return entry


def audit(connection: sa.Connection, earlier: str | None, advance: Callable[[int], None]) -> Audited:
    """Raises Tampered for the first fault. `earlier` is a checkpoint that was kept outside the database."""
    keyring.refresh(connection)
    keys = keys_of(connection)
    try:
        kept_size, kept_head = read_checkpoint(keys, earlier) if earlier is not None else (0, EMPTY_HEAD)
    except ReceiptError as error:
        raise Tampered("bad_checkpoint", None, f"The checkpoint that you gave is not this home's. {error}") from None

    expired_until = _expired_until(connection)
    size, head, signed_size, previous = 0, EMPTY_HEAD, 0, "the start"
    for page in _pages(connection, ledger.c.position):
        covering = checkpoints.select().where(checkpoints.c.size.between(page[0]["position"], page[-1]["position"]))
        signed = {row["size"]: row["signed"] for row in paging.rows(connection, covering)}
        for entry, check_record in zip(page, _record_checks(connection, page, expired_until), strict=True):
            _check_place(connection, entry, size + 1, previous)
            check_record()
            size, head, previous = size + 1, entries.chained(head, entry), _name(entry)
            if size in signed:
                _check_checkpoint(connection, signed[size], size, head)
                signed_size = size
            if size == kept_size and head != kept_head:
                raise Tampered("edited", None, f"The first {size} records are not those that your checkpoint signed.")
        advance(len(page))

    promised = max(kept_size, connection.scalar(sa.select(sa.func.max(checkpoints.c.size))) or 0)
    if promised > size:
        message = f"The ledger is cut off after {previous}: it has {size} records, and a checkpoint signed {promised}."
        raise Tampered("truncated", None, message)
    if signed_size != size:
        raise Tampered("deleted", None, f"The checkpoint over records {signed_size + 1} to {size} was deleted.")

    waiting = 0
    for page in _pages(connection, ledger.c.id, ledger.c.position.is_(None)):
        for entry, check_record in zip(page, _record_checks(connection, page, expired_until), strict=True):
            _check_tag(connection, entry)
            check_record()
        waiting += len(page)
        advance(len(page))
    _check_nothing_is_outside(connection)
    return Audited(size, waiting, head)


def _name(entry: JsonObject) -> str:
    return f"{entry['kind']} {entry['record']}"


def _pages(
    connection: sa.Connection, key: sa.ColumnElement[int], *conditions: sa.ColumnElement[bool]
) -> Iterator[list[JsonObject]]:
    query = ledger.select().where(key.is_not(None), *conditions).order_by(key).limit(_PAGE)
    page = paging.rows(connection, query)
    while page:
        yield page
        page = paging.rows(connection, query.where(key > page[-1][key.name]))


def _check_tag(connection: sa.Connection, entry: JsonObject) -> None:
    if entry["tag"] != entries.entry_tag(keys_of(connection), entry):
        message = f"The ledger's entry for {_name(entry)} was inserted or edited: the gateway did not write it."
        raise Tampered("inserted", str(entry["record"]), message)


def _check_place(connection: sa.Connection, entry: JsonObject, expected: int, previous: str) -> None:
    _check_tag(connection, entry)
    if entry["position_tag"] != entries.position_tag(keys_of(connection), entry):
        message = f"{_name(entry)} was reordered: it was not sealed as record {entry['position']}."
        raise Tampered("reordered", entry["record"], message)
    if entry["position"] != expected:
        raise Tampered("deleted", None, f"Record {expected} was deleted, between {previous} and {_name(entry)}.")


def _check_checkpoint(connection: sa.Connection, signed: str, size: int, head: str) -> None:
    try:
        if read_checkpoint(keys_of(connection), signed) == (size, head):
            return
    except ReceiptError:
        pass
    raise Tampered("bad_checkpoint", None, f"The checkpoint at record {size} does not sign the records before it.")


def _record_checks(connection: sa.Connection, page: list[JsonObject], expired_until: str) -> list[Callable[[], None]]:
    """Reads a page's records together, and leaves each to be judged in its turn."""
    ids = {kind: [entry["record"] for entry in page if entry["kind"] == kind] for kind in entries.TABLES}
    stored = {kind: _digests(partial(entries.record_digests, connection, kind), ids[kind], list[str]()) for kind in ids}
    bodies = _digests(partial(entries.body_digests, connection), ids["call"], "unreadable")
    expired_early = entries.expired_messages(connection, [record for record in ids["call"] if record > expired_until])

    def check(entry: JsonObject) -> None:
        record = entry["record"]
        if record not in stored[entry["kind"]]:
            raise Tampered("deleted", record, f"{_name(entry)} was deleted.")
        if entry["digest"] not in stored[entry["kind"]][record] or record in expired_early:
            raise Tampered("edited", record, f"{_name(entry)} was edited.")
        if record in bodies and bodies[record] != entry["body_digest"]:
            raise Tampered("edited", record, f"The stored arguments or result of {_name(entry)} were edited.")
        if record not in bodies and entry["body_digest"] and record > expired_until:
            raise Tampered("deleted", record, f"The stored arguments and result of {_name(entry)} were deleted.")

    return [partial(check, entry) for entry in page]


def _digests(read: Callable[[list[str]], dict[str, _T]], records: list[str], unreadable: _T) -> dict[str, _T]:
    """An edit can leave a value that cannot even be read. That record gets `unreadable`, which matches nothing."""
    try:
        return read(records) if records else {}
    except (ValueError, TypeError, OverflowError, sa.exc.OperationalError):
        if len(records) == 1:
            return {records[0]: unreadable}
        return {key: value for record in records for key, value in _digests(read, [record], unreadable).items()}


def _expired_until(connection: sa.Connection) -> str:
    """Bodies up to this call were dropped by the gateway itself. The changes that say so are checked like any other."""
    query = sa.select(sa.func.max(changes.c.target)).where(changes.c.operation == BODIES_EXPIRED)
    return str(connection.scalar(query) or "")


def _check_nothing_is_outside(connection: sa.Connection) -> None:
    for kind, table in entries.TABLES.items():
        entered = sa.exists().where(ledger.c.kind == kind, ledger.c.record == table.c.id)
        query = sa.select(table.c.id).where(~entered, _ENDED_ACTION if table is calls else sa.true()).limit(1)
        if (record := connection.scalar(query)) is not None:
            raise Tampered("inserted", str(record), f"{kind} {record} was inserted: the ledger has no entry for it.")
