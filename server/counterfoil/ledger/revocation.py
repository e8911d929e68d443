"""Revokes signing keys. What a key signed still holds if it is under a checkpoint from before the theft.

A thief can put any time in a receipt, so only its place in the ledger shows that a receipt is older than the theft.
"""

from collections import Counter, deque
from dataclasses import dataclass, field

import sqlalchemy as sa

from counterfoil.errors import Problem
from counterfoil.ledger import store
from counterfoil.ledger.audit import ChainWalk
from counterfoil.ledger.entries import EMPTY_HEAD, Tampered
from counterfoil.ledger.sealing import read_checkpoint
from counterfoil.receipts.verify import ReceiptError, jwks_at, signature_id, signer_of
from counterfoil.storage import keyring
from counterfoil.storage.engine import keys_of
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

MAX_LISTED_RECEIPTS = 5000
"""The JWKS lists the newest receipts that still hold, so that each verifies alone. An older one needs a bundle."""


@dataclass
class Kept:
    """A checkpoint, and the receipts under it."""

    size: int = 0
    head: str = EMPTY_HEAD
    newest: deque[tuple[str | None, str]] = field(default_factory=lambda: deque(maxlen=MAX_LISTED_RECEIPTS))
    """The key and the id of each."""
    counts: Counter[str | None] = field(default_factory=Counter)
    """By key."""


def prepare(connection: sa.Connection, kid: str, checkpoint: str | None) -> Kept:
    """The part of revoking one key that only reads, and may take long."""
    keyring.refresh(connection)
    if all(key["kid"] != kid for key in keys_of(connection).describe()):
        raise Problem("not_found", "There is no key with that id. `counterfoil keys list` shows them.")
    return Kept() if checkpoint is None else find_kept(connection, checkpoint, [kid])


def find_kept(connection: sa.Connection, checkpoint: str, kids: list[str]) -> Kept:
    """Checks the ledger up to the checkpoint, and collects these keys' receipts. What follows it may be damaged."""
    keys = keys_of(connection)
    try:
        kept = Kept(*read_checkpoint(keys, checkpoint))
    except ReceiptError as error:
        message = f"The checkpoint that you gave does not verify. {error} Nothing was changed."
        raise Problem("invalid_option", message) from None

    walk = ChainWalk(keys, (kept.size, kept.head))
    try:
        walk.skip_to_cut(connection)  # The checkpoint cannot vouch for a receipt from before the cut.
        while walk.size < kept.size:
            page = walk.next_page(connection, limit=kept.size - walk.size)
            if not page:
                raise Tampered("truncated", None, f"It has {walk.size} records, and the checkpoint signed {kept.size}.")
            for receipt in _receipts_in(connection, page):
                kid = signer_of(receipt)
                if kid in kids:
                    kept.newest.append((kid, signature_id(receipt)))
                    kept.counts[kid] += 1
    except Tampered as fault:
        advice = "Name a checkpoint from before that record. Nothing was changed."
        raise Problem("ledger_broken", f"The ledger is not intact: {fault.message} {advice}") from None
    return kept


def _receipts_in(connection: sa.Connection, page: list[JsonObject]) -> list[str]:
    receipts = {}
    for kind in ("call", "decision"):
        record_ids = [entry["record"] for entry in page if entry["kind"] == kind]
        for row in store.covered_rows(connection, kind, record_ids):
            receipts[row["id"]] = row["receipt"]
    return [receipts[entry["record"]] for entry in page if receipts.get(entry["record"])]


def rotate(connection: sa.Connection, actor: str) -> None:
    old_kid, new_kid = keyring.rotate(connection)
    store.record_change(connection, actor, "key.rotate", new_kid, {"kid": old_kid}, {"kid": new_kid})


def revoke(connection: sa.Connection, actor: str, kid: str, kept: Kept) -> None:
    """If it is the key that signs, a new one takes its place. Revoking a key again replaces its checkpoint."""
    if kid == keyring.current_key_id(connection):
        rotate(connection, actor)
    receipts = [receipt for signer, receipt in kept.newest if signer == kid]
    revocation = {
        "revoked_at": clock.now().isoformat(timespec="seconds"),
        "size": kept.size,
        "head": kept.head,
        "receipts": receipts,
        "unlisted": kept.counts[kid] - len(receipts),
    }
    keyring.revoke(connection, kid, revocation)
    after = {"kept_records": kept.size, "head": kept.head}
    store.record_change(connection, actor, store.KEY_REVOKED, kid, after=after)


def jwks_for_record(connection: sa.Connection, kind: str, record_id: str) -> JsonObject:
    """The keys that hold for the receipt of a stored record. The caller checks the record against its entry."""
    jwks = keys_of(connection).jwks
    entry = store.find_entry(connection, kind, record_id) if "revoked" in jwks else None
    if entry and isinstance(entry["position"], int):
        return jwks_at(jwks, entry["position"])
    return jwks
