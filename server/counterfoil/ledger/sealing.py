"""Seals new entries in batches: each gets its position in the hash chain, and the batch a signed checkpoint."""

import sqlalchemy as sa

from counterfoil.errors import Problem
from counterfoil.ledger import store
from counterfoil.ledger.entries import EMPTY_HEAD, entry_tag, next_head, position_tag
from counterfoil.receipts.keys import Keys
from counterfoil.receipts.verify import CHECKPOINT_TYPE, ReceiptError, jwks_at, verified_claims
from counterfoil.storage import keyring
from counterfoil.storage.database import Database
from counterfoil.storage.engine import keys_of
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

BATCH = 500


def is_due(connection: sa.Connection) -> bool:
    """If so, it also reads the keys again, since another node may have signed the last checkpoint with a new one."""
    if not store.has_unsealed(connection) or not _unsealed_entries(connection, 1):
        return False
    keyring.refresh(connection)
    return True


def seal(connection: sa.Connection) -> int:
    """Seals one batch, and returns its size."""
    entries = _unsealed_entries(connection, BATCH)
    if not entries:
        return 0
    keys = keys_of(connection)
    try:
        size, head = read_checkpoint(keys, latest_checkpoint(connection))
    except ReceiptError:
        raise _broken("The last checkpoint is not genuine.") from None
    if store.last_position(connection) != size:
        raise _broken("The ledger does not end at its last checkpoint.")

    for entry in entries:
        size += 1
        entry["position"] = size
        head = next_head(head, entry)
        store.set_position(connection, entry["id"], size, position_tag(keys, entry))
    store.add_checkpoint(connection, size, _sign_checkpoint(keys, size, head))
    return len(entries)


def seal_all(database: Database) -> None:
    while database.read_now(is_due):
        if database.write_now(seal, ["ledger"]) < BATCH:
            return


def latest_checkpoint(connection: sa.Connection) -> str:
    checkpoint = store.find_last_checkpoint(connection)
    if checkpoint:
        return str(checkpoint["signed"])
    return _sign_checkpoint(keys_of(connection), 0, EMPTY_HEAD)


def read_checkpoint(keys: Keys, signed: str) -> tuple[int, str]:
    """The size and the head that it signs. Raises ReceiptError."""
    claims = checkpoint_claims(keys, signed)
    return claims["size"], claims["head"]


def checkpoint_claims(keys: Keys, signed: str) -> JsonObject:
    """A revoked key will do: the chain goes on through its checkpoints, and a later one signs the same records."""
    return verified_claims(signed, jwks_at(keys.jwks, 0), CHECKPOINT_TYPE)


def _sign_checkpoint(keys: Keys, size: int, head: str) -> str:
    return keys.sign(CHECKPOINT_TYPE, {"iat": int(clock.now().timestamp()), "size": size, "head": head})


def _unsealed_entries(connection: sa.Connection, limit: int) -> list[JsonObject]:
    """A forged entry is never sealed. It stays where it is, for `audit verify` to name."""
    keys = keys_of(connection)
    genuine: list[JsonObject] = []
    for page in store.unsealed_pages(connection, limit):
        genuine += [entry for entry in page if entry["tag"] == entry_tag(keys, entry)]
        if len(genuine) >= limit:
            break
    return genuine[:limit]


def _broken(reason: str) -> Problem:
    return Problem("ledger_broken", f"{reason} Run `counterfoil audit verify`.")
