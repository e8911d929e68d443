"""Gives waiting entries their places, in batches, each under a signed checkpoint."""

import sqlalchemy as sa

from counterfoil.errors import Problem
from counterfoil.ledger.entries import chained, entry_tag, position_tag
from counterfoil.receipts.keys import Keys
from counterfoil.receipts.verify import ReceiptError, verified_claims
from counterfoil.storage import keyring, paging
from counterfoil.storage.engine import keys_of
from counterfoil.storage.prepared import prepare
from counterfoil.storage.tables import checkpoints, ledger
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

CHECKPOINT_TYPE = "counterfoil-checkpoint+jwt"
EMPTY_HEAD = "0" * 64
BATCH = 500
_PLACE = prepare(ledger.update().where(ledger.c.id == sa.bindparam("entry")), "position", "position_tag")


def is_due(connection: sa.Connection) -> bool:
    """If so, it also takes up new keys, since another node may have signed the last checkpoint with one."""
    if not _waiting_entries(connection, 1):
        return False
    keyring.refresh(connection)
    return True


def _waiting_entries(connection: sa.Connection, most: int) -> list[JsonObject]:
    """A forged entry is never sealed. It stays where it is, for `audit verify` to name."""
    keys, genuine = keys_of(connection), list[JsonObject]()
    query = ledger.select().where(ledger.c.position.is_(None)).order_by(ledger.c.id).limit(most)
    page = paging.rows(connection, query)
    while page:
        genuine += [entry for entry in page if entry["tag"] == entry_tag(keys, entry)]
        is_enough = len(page) < most or len(genuine) >= most
        page = [] if is_enough else paging.rows(connection, query.where(ledger.c.id > page[-1]["id"]))
    return genuine[:most]


def seal(connection: sa.Connection) -> int:
    """Seals one batch, and returns its size."""
    keys = keys_of(connection)
    if not (entries := _waiting_entries(connection, BATCH)):
        return 0
    size, head = _head(keys, latest_checkpoint(connection))
    if (connection.scalar(sa.select(sa.func.max(ledger.c.position))) or 0) != size:
        raise Problem(
            "ledger_broken", "The ledger does not end at its last checkpoint. Run `counterfoil audit verify`."
        )
    for size, entry in enumerate(entries, start=size + 1):  # noqa: B020
        entry["position"] = size
        head = chained(head, entry)
        _PLACE.post(connection, {"entry": entry["id"], "position": size, "position_tag": position_tag(keys, entry)})
    connection.execute(checkpoints.insert(), {"size": size, "signed": _sign(keys, size, head)})
    return len(entries)


def latest_checkpoint(connection: sa.Connection) -> str:
    row = paging.row(connection, checkpoints.select().order_by(checkpoints.c.size.desc()).limit(1))
    return str(row["signed"]) if row else _sign(keys_of(connection), 0, EMPTY_HEAD)


def read_checkpoint(keys: Keys, signed: str) -> tuple[int, str]:
    """The size and head that it vouches for. Raises ReceiptError."""
    claims = verified_claims(signed, keys.jwks, CHECKPOINT_TYPE)
    return claims["size"], claims["head"]


def _head(keys: Keys, signed: str) -> tuple[int, str]:
    try:
        return read_checkpoint(keys, signed)
    except ReceiptError:
        raise Problem("ledger_broken", "The last checkpoint is not genuine. Run `counterfoil audit verify`.") from None


def _sign(keys: Keys, size: int, head: str) -> str:
    return keys.sign(CHECKPOINT_TYPE, {"iat": int(clock.now().timestamp()), "size": size, "head": head})
