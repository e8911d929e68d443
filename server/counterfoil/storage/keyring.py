"""Keeps the signing keys in the database, so that a rotation reaches every node. The home's own key encrypts them."""

import sqlalchemy as sa

from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.receipts.keys import Keys, rotated
from counterfoil.storage.engine import keys_of, transaction, upsert
from counterfoil.storage.tables import keyring, ledger

_STORED = sa.select(keyring.c.content)


def open_keys(engine: sa.Engine, home: Home) -> Keys:
    """The first node makes the keys or brings its own. Every later node must have the same."""
    # As a rule there is nothing to write, so read first. A database that is full then still opens.
    with transaction(engine, writes=False) as connection:
        stored = connection.scalar(_STORED)
    if stored and home.has_keys:
        keys = Keys(home)
        known = keys.decrypt(stored)
        if keys.merged_with(known) == known:
            keys.update_signing_keys(known)
            return keys

    with transaction(engine, writes=True) as connection:
        stored = connection.scalar(_STORED)
        if not home.has_keys and (stored or _has_ledger_entries(connection)):
            raise missing_keys(home)
        keys = Keys(home)
        known = keys.decrypt(stored) if stored else []
        keys.update_signing_keys(keys.merged_with(known))
        _store(connection, keys.encrypt(keys.signing))
    return keys


def missing_keys(home: Home) -> Problem:
    return Problem(
        "invalid_home",
        f"{home.keys} is missing, and the database needs it. Restore it from a backup, copy it from another node, "
        "or give it through COUNTERFOIL_KEYS_FILE or COUNTERFOIL_KEYS.",
    )


def rotate(connection: sa.Connection) -> tuple[str, str]:
    """Returns the old key's id and the new one's. Nothing signs with the new key until `refresh` has read it."""
    keys = keys_of(connection)
    stored = connection.scalar(_STORED)
    current = keys.decrypt(stored) if stored else keys.signing
    signing = rotated(current)
    _store(connection, keys.encrypt(signing))
    new, old = signing[:2]
    return old["jwk"]["kid"], new["jwk"]["kid"]


def refresh(connection: sa.Connection) -> None:
    """Call it in a read. A write could show it a key that is then rolled back."""
    stored = connection.scalar(_STORED)
    if stored:
        keys = keys_of(connection)
        keys.update_signing_keys(keys.decrypt(stored))


def _has_ledger_entries(connection: sa.Connection) -> bool:
    return bool(connection.scalar(sa.select(ledger.c.id).limit(1)))


def _store(connection: sa.Connection, content: str) -> None:
    connection.execute(upsert(connection, keyring, "content"), {"id": 1, "content": content})
