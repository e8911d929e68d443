"""Checks the stored records against the ledger, and the ledger against its checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import sqlalchemy as sa

from counterfoil.ledger import entries, store
from counterfoil.ledger.cuts import Cut
from counterfoil.ledger.entries import EMPTY_HEAD, Tampered
from counterfoil.ledger.sealing import read_checkpoint
from counterfoil.receipts.keys import Keys
from counterfoil.receipts.verify import CHECKPOINT_TYPE, ReceiptError, jwks_at, verified_claims
from counterfoil.storage import keyring
from counterfoil.storage.engine import keys_of
from counterfoil.util.jsontext import JsonObject

PAGE_SIZE = 500

_T = TypeVar("_T")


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
    walk = ChainWalk(keys_of(connection), _read_earlier(keys_of(connection), earlier))
    page = walk.next_page(connection)
    while page:
        advance(len(page))
        page = walk.next_page(connection)
    return walk.finish(connection, advance)


class ChainWalk:
    """Checks the hash chain from its start or its cut, a page at a time. Each page may have its own transaction."""

    def __init__(self, keys: Keys, earlier: tuple[int, str] = (0, EMPTY_HEAD)) -> None:
        """`earlier` is the size and the head of a checkpoint that was kept outside the database."""
        self.size = 0
        self.head = EMPTY_HEAD
        self._keys = keys
        self._signed_size = 0
        self._previous = "the start"
        self._known_heads = [(*earlier, "your checkpoint")]
        for revocation in keys.jwks.get("revoked", ()):
            name = f"the checkpoint named for the revoked key {revocation['jwk']['kid']}"
            self._known_heads.append((revocation["size"], revocation["head"], name))

    def skip_to_cut(self, connection: sa.Connection) -> Cut:
        """Retention may move the cut at any time. `finish` checks what is kept from before it."""
        keyring.refresh(connection)
        cut = read_cut(connection)
        if cut.size > self.size:
            self.size = cut.size
            self.head = cut.head
            self._previous = "the cut"
            signed = store.checkpoints_between(connection, cut.size, cut.size).get(cut.size)
            if signed is None:
                raise Tampered("deleted", None, f"The checkpoint at the cut, after record {cut.size}, was deleted.")
            _check_checkpoint(self._keys, signed, cut.size, cut.head)
            self._signed_size = cut.size
            self._check_known_heads()
        return cut

    def next_page(self, connection: sa.Connection, limit: int | None = None) -> list[JsonObject]:
        """The next entries, each with its `head` and any `checkpoint`. Empty at the end. Raises Tampered."""
        self.skip_to_cut(connection)
        after = self.size or None  # The first page also finds entries that were moved to position 0 or below.
        page = store.sealed_page(connection, after, min(PAGE_SIZE, limit or PAGE_SIZE))
        if not page:
            return []
        checkpoints = store.checkpoints_between(connection, self.size + 1, self.size + len(page))
        records = _StoredRecords(connection, page, store.last_expired_call(connection))
        for entry in page:
            self.size += 1
            _check_tag(self._keys, entry)
            _check_position(self._keys, entry, self.size, self._previous)
            records.check(entry)
            self.head = entries.next_head(self.head, entry)
            self._previous = _name(entry)
            entry["head"] = self.head
            entry["checkpoint"] = checkpoints.get(self.size)
            if self.size in checkpoints:
                _check_checkpoint(self._keys, checkpoints[self.size], self.size, self.head)
                self._signed_size = self.size
            self._check_known_heads()
        return page

    def _check_known_heads(self) -> None:
        for size, head, name in self._known_heads:
            if size == self.size and head != self.head:
                raise Tampered("edited", None, f"The first {size} records are not those that {name} signed.")

    def finish(self, connection: sa.Connection, advance: Callable[[int], None]) -> Audited:
        """The checks that need the whole chain. Call it in the transaction that found no more pages."""
        size = self.size
        promised = max(store.last_checkpoint_size(connection), *(known[0] for known in self._known_heads))
        if promised > size:
            counts = f"it has {size} records, and a checkpoint signed {promised}"
            raise Tampered("truncated", None, f"The ledger is cut off after {self._previous}: {counts}.")
        if self._signed_size != size:
            message = f"The checkpoint over records {self._signed_size + 1} to {size} was deleted."
            raise Tampered("deleted", None, message)

        _audit_before_cut(connection, advance)
        waiting = _audit_unsealed(connection, advance)
        for kind in entries.COVERED_COLUMNS:
            record_id = store.find_record_without_entry(connection, kind)
            if record_id is not None:
                message = f"{kind} {record_id} was inserted: the ledger has no entry for it."
                raise Tampered("inserted", record_id, message)
        _check_revocations_hold(connection)
        return Audited(size, waiting, self.head)


def read_cut(connection: sa.Connection) -> Cut:
    """The latest cut, which has the size 0 if there is none. Raises Tampered unless the gateway made it."""
    change_id = store.last_cut_id(connection)
    if change_id is None:
        return Cut()
    entry = store.find_entry(connection, "change", change_id)
    if not entry:
        raise Tampered("inserted", change_id, f"The cut {change_id} was inserted: the ledger has no entry for it.")
    _check_tag(keys_of(connection), entry)
    _StoredRecords(connection, [entry], "").check(entry)
    (change,) = store.covered_rows(connection, "change", [change_id])
    if entries.record_digest("change", change) != entry["digest"]:  # A write on PostgreSQL reads no snapshot.
        raise Tampered("edited", change_id, f"The cut {change_id} was edited.")
    return Cut.from_json(change["after"])


def check_sealed_entries(connection: sa.Connection, page: list[JsonObject]) -> None:
    """Checks each entry and its record alone, without the chain. Raises Tampered."""
    keys = keys_of(connection)
    records = _StoredRecords(connection, page, store.last_expired_call(connection))
    for entry in page:
        _check_tag(keys, entry)
        _check_position(keys, entry, entry["position"], "")
        records.check(entry)


def _audit_before_cut(connection: sa.Connection, advance: Callable[[int], None]) -> None:
    cut = read_cut(connection)
    found = Cut()
    for page in store.pages_before_cut(connection, cut.size, PAGE_SIZE):
        check_sealed_entries(connection, page)
        found = found.keeping(page)
        advance(len(page))
    if (found.kept, found.kept_sum) == (cut.kept, cut.kept_sum):
        return
    counts = f"it kept {cut.kept}, and there are {found.kept}"
    if found.kept > cut.kept:
        raise Tampered("inserted", None, f"A record from before the cut was put back: {counts}.")
    raise Tampered("deleted", None, f"A record that the cut kept was deleted or replaced: {counts}.")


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


def _check_revocations_hold(connection: sa.Connection) -> None:
    """An older copy of the stored keys would bring a revoked key back."""
    keyring.refresh(connection)
    still_revoked = {key["kid"] for key in keys_of(connection).describe() if key["revoked_at"]}
    for kid in store.changed_targets(connection, store.KEY_REVOKED):
        if kid not in still_revoked:
            raise Tampered("edited", None, f"The stored keys were edited: the revocation of {kid} has been undone.")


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
        size, head = read_checkpoint(keys, earlier)
        verified_claims(earlier, jwks_at(keys.jwks, size), CHECKPOINT_TYPE)
    except ReceiptError as error:
        raise Tampered("bad_checkpoint", None, f"The checkpoint that you gave does not verify. {error}") from None
    return size, head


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
