"""The signing keys in SQL, so that a rotation reaches every node. They are encrypted with a key from outside it."""

import sqlalchemy as sa

from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.receipts.keys import Keys, rotated
from counterfoil.storage.engine import keys_of, transaction, upsert
from counterfoil.storage.tables import keyring, ledger

_STORED = sa.select(keyring.c.content)


def open_keys(engine: sa.Engine, home: Home) -> Keys:
    """The first node to come makes the keys, or brings them, and every other must have the same."""
    with transaction(engine, writes=False) as connection:
        stored = connection.scalar(_STORED)
    if stored and home.has_keys:  # as a rule there is nothing to write, and a database that is full still opens
        keys = Keys(home)
        if keys.joined_with(known := keys.decrypt(stored)) == known:
            keys.adopt(known)
            return keys
    with transaction(engine, writes=True) as connection:
        stored = connection.scalar(_STORED)
        if not home.has_keys and (stored or connection.scalar(sa.select(ledger.c.id).limit(1))):
            raise missing_keys(home)
        keys = Keys(home)
        keys.adopt(keys.joined_with(keys.decrypt(stored) if stored else []))
        _store(connection, keys.encrypt(keys.signing))
    return keys


def missing_keys(home: Home) -> Problem:
    return Problem(
        "invalid_home",
        f"{home.keys} is missing, and the database needs it. Restore it from a backup, copy it from another node, "
        "or give it through COUNTERFOIL_KEYS_FILE or COUNTERFOIL_KEYS.",
    )


def rotate(connection: sa.Connection) -> tuple[str, str]:
    """Returns the old key's id and the new one's. Nothing signs with it until a `refresh` finds it committed."""
    keys, stored = keys_of(connection), connection.scalar(_STORED)
    signing = rotated(keys.decrypt(stored) if stored else keys.signing)
    _store(connection, keys.encrypt(signing))
    return signing[1]["jwk"]["kid"], signing[0]["jwk"]["kid"]


def refresh(connection: sa.Connection) -> None:
    """In a read, never a write, which could show a key that is then rolled back."""
    if stored := connection.scalar(_STORED):
        keys_of(connection).adopt(keys_of(connection).decrypt(stored))


def _store(connection: sa.Connection, content: str) -> None:
    connection.execute(upsert(connection, keyring, "content"), {"id": 1, "content": content})
