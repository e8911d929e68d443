"""Checks the stored records against the ledger, and the ledger against its checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import sqlalchemy as sa

from counterfoil.errors import Problem
from counterfoil.ledger import entries, store
from counterfoil.ledger.sealing import EMPTY_HEAD, read_checkpoint
from counterfoil.receipts.keys import Keys
from counterfoil.receipts.verify import ReceiptError
from counterfoil.storage import keyring
from counterfoil.storage.engine import keys_of
from counterfoil.util.jsontext import JsonObject

PAGE_SIZE = 500

_T = TypeVar("_T")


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


def audit(connection: sa.Connection, earlier: str | None, advance: Callable[[int], None]) -> Audited:
    """Raises Tampered for the first fault.

    `earlier` is a checkpoint that was kept outside the database. `advance` is told the size of each page checked.
    """
    keyring.refresh(connection)
    sealed, head = _audit_sealed(connection, earlier, advance)
    waiting = _audit_unsealed(connection, advance)
    for kind in entries.COVERED_COLUMNS:
        record_id = store.find_record_without_entry(connection, kind)
        if record_id is not None:
            raise Tampered("inserted", record_id, f"{kind} {record_id} was inserted: the ledger has no entry for it.")
    return Audited(sealed, waiting, head)


def check_call(connection: sa.Connection, call_id: str) -> JsonObject | None:
    """Checks one call and the decisions on it. Returns its entry, if it needs one. Raises Tampered."""
    decisions = store.decisions_on(connection, call_id)
    entry = _check_one(connection, "call", call_id)
    if not entry and store.call_needs_entry(connection, call_id):
        raise Tampered("inserted", call_id, "The ledger has no entry for this call.")
    for decision in decisions:
        if not _check_one(connection, "decision", decision["id"]):
            raise Tampered("inserted", decision["id"], "The ledger has no entry for a decision on this call.")

    was_held_and_sent = store.step_names(connection, call_id) >= {"hold", "dispatch"}
    has_approval = any(decision["kind"] == "approve" for decision in decisions)
    if was_held_and_sent and not has_approval:
        raise Tampered("deleted", None, "The approval of this call was deleted.")
    return entry


def _check_one(connection: sa.Connection, kind: str, record_id: str) -> JsonObject | None:
    entry = store.find_entry(connection, kind, record_id)
    if entry:
        _check_tag(keys_of(connection), entry)
        _StoredRecords(connection, [entry], store.last_expired_call(connection)).check(entry)
    return entry


def _audit_sealed(connection: sa.Connection, earlier: str | None, advance: Callable[[int], None]) -> tuple[int, str]:
    """Walks the hash chain. Returns its size and its head."""
    keys = keys_of(connection)
    earlier_size, earlier_head = _read_earlier(keys, earlier)
    last_expired = store.last_expired_call(connection)
    size = 0
    head = EMPTY_HEAD
    signed_size = 0
    previous = "the start"
    for page in store.sealed_pages(connection, PAGE_SIZE):
        checkpoints = store.checkpoints_between(connection, page[0]["position"], page[-1]["position"])
        records = _StoredRecords(connection, page, last_expired)
        for entry in page:
            size += 1
            _check_tag(keys, entry)
            _check_position(keys, entry, size, previous)
            records.check(entry)
            head = entries.next_head(head, entry)
            previous = _name(entry)
            if size in checkpoints:
                _check_checkpoint(keys, checkpoints[size], size, head)
                signed_size = size
            if size == earlier_size and head != earlier_head:
                raise Tampered("edited", None, f"The first {size} records are not those that your checkpoint signed.")
        advance(len(page))

    promised = max(earlier_size, store.last_checkpoint_size(connection))
    if promised > size:
        message = f"The ledger is cut off after {previous}: it has {size} records, and a checkpoint signed {promised}."
        raise Tampered("truncated", None, message)
    if signed_size != size:
        raise Tampered("deleted", None, f"The checkpoint over records {signed_size + 1} to {size} was deleted.")
    return size, head


def _audit_unsealed(connection: sa.Connection, advance: Callable[[int], None]) -> int:
    last_expired = store.last_expired_call(connection)
    count = 0
    for page in store.unsealed_pages(connection, PAGE_SIZE):
        records = _StoredRecords(connection, page, last_expired)
        for entry in page:
            _check_tag(keys_of(connection), entry)
            records.check(entry)
        count += len(page)
        advance(len(page))
    return count


def _read_earlier(keys: Keys, earlier: str | None) -> tuple[int, str]:
    if earlier is None:
        return 0, EMPTY_HEAD
    try:
        return read_checkpoint(keys, earlier)
    except ReceiptError as error:
        raise Tampered("bad_checkpoint", None, f"The checkpoint that you gave is not this home's. {error}") from None


def _check_tag(keys: Keys, entry: JsonObject) -> None:
    if entry["tag"] != entries.entry_tag(keys, entry):
        message = f"The ledger's entry for {_name(entry)} was inserted or edited: the gateway did not write it."
        raise Tampered("inserted", str(entry["record"]), message)


def _check_position(keys: Keys, entry: JsonObject, expected: int, previous: str) -> None:
    if entry["position_tag"] != entries.position_tag(keys, entry):
        message = f"{_name(entry)} was reordered: it was not sealed as record {entry['position']}."
        raise Tampered("reordered", entry["record"], message)
    if entry["position"] != expected:
        raise Tampered("deleted", None, f"Record {expected} was deleted, between {previous} and {_name(entry)}.")


def _check_checkpoint(keys: Keys, signed: str, size: int, head: str) -> None:
    try:
        is_valid = read_checkpoint(keys, signed) == (size, head)
    except ReceiptError:
        is_valid = False
    if not is_valid:
        raise Tampered("bad_checkpoint", None, f"The checkpoint at record {size} does not sign the records before it.")


def _name(entry: JsonObject) -> str:
    return f"{entry['kind']} {entry['record']}"


class _StoredRecords:
    """The digests of the records behind a page of entries, which are read together."""

    def __init__(self, connection: sa.Connection, page: list[JsonObject], last_expired: str) -> None:
        """Only the calls up to the id `last_expired` may lack their bodies and messages."""
        self._last_expired = last_expired
        self._digests: dict[str, dict[str, list[str]]] = {}
        for kind in entries.COVERED_COLUMNS:
            record_ids = [entry["record"] for entry in page if entry["kind"] == kind]
            self._digests[kind] = _read_digests(partial(store.record_digests, connection, kind), record_ids, [])

        call_ids = [entry["record"] for entry in page if entry["kind"] == "call"]
        self._body_digests = _read_digests(partial(store.body_digests, connection), call_ids, "unreadable")
        recent_ids = [call_id for call_id in call_ids if call_id > last_expired]
        self._expired_too_early = store.calls_with_expired_message(connection, recent_ids)

    def check(self, entry: JsonObject) -> None:
        record_id = entry["record"]
        digests = self._digests[entry["kind"]].get(record_id)
        if digests is None:
            raise Tampered("deleted", record_id, f"{_name(entry)} was deleted.")
        if entry["digest"] not in digests or record_id in self._expired_too_early:
            raise Tampered("edited", record_id, f"{_name(entry)} was edited.")

        if record_id in self._body_digests:
            if self._body_digests[record_id] != entry["body_digest"]:
                raise Tampered("edited", record_id, f"The stored arguments or result of {_name(entry)} were edited.")
        elif entry["body_digest"] and record_id > self._last_expired:
            raise Tampered("deleted", record_id, f"The stored arguments and result of {_name(entry)} were deleted.")


def _read_digests(read: Callable[[list[str]], dict[str, _T]], record_ids: list[str], unreadable: _T) -> dict[str, _T]:
    """An edit can leave a value that cannot even be read. That record gets `unreadable`, which matches no digest."""
    if not record_ids:
        return {}
    try:
        return read(record_ids)
    except (ValueError, TypeError, OverflowError, sa.exc.OperationalError):
        if len(record_ids) == 1:
            return {record_ids[0]: unreadable}
    digests: dict[str, _T] = {}
    for record_id in record_ids:  # One at a time, to find out which it is.
        digests |= _read_digests(read, [record_id], unreadable)
    return digests
