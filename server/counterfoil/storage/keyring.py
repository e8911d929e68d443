"""Keeps the signing keys in the database, so that a rotation reaches every node. The home's own key encrypts them."""

import re
from dataclasses import replace

import sqlalchemy as sa

from counterfoil.errors import Problem
from counterfoil.home import Home, sync_to_disk
from counterfoil.receipts.keys import Keys, revoked, rotated
from counterfoil.storage.engine import keys_of, transaction, upsert
from counterfoil.storage.tables import Row, bodies, calls, changes, checkpoints, decisions, keyring, ledger
from counterfoil.util.jsontext import JsonObject

NEVER_ENCRYPTED = (bodies, calls, changes, checkpoints, decisions, ledger)
"""The ledger, and the records that it covers. They must not change, so nothing in them may be encrypted."""
ROWS_AT_ONCE = 50  # Few, since each may be large.

_STORED = sa.select(keyring.c.content)
_TOKEN_START = "gAAAAA"  # A Fernet token's version, and the leading zeros of its time.
_TOKEN = re.compile(rf"{_TOKEN_START}[A-Za-z0-9_-]+=*")


def open_keys(engine: sa.Engine, home: Home) -> Keys:
    """The first node makes the keys or brings its own. Every later node must have the same."""
    # As a rule there is nothing to write, so read first. A database that is full then still opens.
    with transaction(engine, writes=False) as connection:
        stored = connection.scalar(_STORED)
    if stored and home.has_own_keys and home.next_keys.exists():
        with home.locked():
            adopt_next_keys(home, stored)
    if stored and home.has_keys:
        keys = Keys(home)
        known = keys.decrypt(stored)
        if keys.merged_with(known) == known:
            keys.set_signing_keys(known)
            return keys

    with transaction(engine, writes=True) as connection:
        stored = connection.scalar(_STORED)
        if not home.has_keys and (stored or _has_ledger_entries(connection)):
            raise missing_keys(home)
        keys = Keys(home)
        known = keys.decrypt(stored) if stored else []
        keys.set_signing_keys(keys.merged_with(known))
        _store(connection, keys.encrypt(keys.signing))
    return keys


def adopt_next_keys(home: Home, stored: str) -> None:
    """The last step of a rotation of the storage key, if its commit went through. The caller locks the home."""
    if not home.next_keys.exists():
        return
    if Keys(replace(home, keys_file=home.next_keys)).can_decrypt(stored):
        home.next_keys.replace(home.keys)
        sync_to_disk(home.path)


def stored_keys(connection: sa.Connection) -> str:
    """The signing keys, encrypted."""
    return str(connection.scalar(_STORED) or "")


def missing_keys(home: Home) -> Problem:
    return Problem(
        "invalid_home",
        f"{home.keys} is missing, and the database needs it. Restore it from a backup, copy it from another node, "
        "or give it through COUNTERFOIL_KEYS_FILE or COUNTERFOIL_KEYS.",
    )


def rotate(connection: sa.Connection) -> tuple[str, str]:
    """Returns the old key's id and the new one's. Nothing signs with the new key until `refresh` has read it."""
    keys = keys_of(connection)
    signing = rotated(_signing_keys(connection))
    _store(connection, keys.encrypt(signing))
    new, old = signing[:2]
    return old["jwk"]["kid"], new["jwk"]["kid"]


def current_key_id(connection: sa.Connection) -> str:
    return str(_signing_keys(connection)[0]["jwk"]["kid"])


def revoke(connection: sa.Connection, kid: str, revocation: JsonObject) -> None:
    """For a key that has been retired."""
    signing = revoked(_signing_keys(connection), kid, revocation)
    _store(connection, keys_of(connection).encrypt(signing))


def refresh(connection: sa.Connection) -> None:
    """Call it in a read. A write could show it a key that is then rolled back."""
    stored = connection.scalar(_STORED)
    if stored:
        keys = keys_of(connection)
        keys.update_signing_keys(keys.decrypt(stored))


def _signing_keys(connection: sa.Connection) -> list[JsonObject]:
    keys = keys_of(connection)
    stored = connection.scalar(_STORED)
    signing: list[JsonObject] = keys.decrypt(stored) if stored else keys.signing
    return signing


def _has_ledger_entries(connection: sa.Connection) -> bool:
    return bool(connection.scalar(sa.select(ledger.c.id).limit(1)))


def _store(connection: sa.Connection, content: str) -> None:
    connection.execute(upsert(connection, keyring, "content"), {"id": 1, "content": content})


# Rotating the storage key


def hand_over(connection: sa.Connection, old: Keys, new: Keys) -> None:
    """Stores the signing keys under the new storage key, and makes the new file's signing key the current one."""
    old.set_signing_keys(old.decrypt(stored_keys(connection)))
    last_call = connection.scalar(sa.select(sa.func.max(calls.c.id))) or ""
    new.set_signing_keys(old.handed_over_to(new, last_call))
    _store(connection, new.encrypt(new.signing))


def is_stored_under(connection: sa.Connection, keys: Keys) -> bool:
    """It may be asked of a database that has not been migrated."""
    return sa.inspect(connection).has_table(keyring.name) and keys.can_decrypt(stored_keys(connection))


def searched_columns() -> list[sa.Column[object]]:
    """Every column that could hold an encrypted value. There is no list to keep, so a new one cannot be forgotten."""
    columns = []
    for table in Row.metadata.sorted_tables:
        if table in NEVER_ENCRYPTED:
            continue
        for column in table.columns:
            stored_type = getattr(column.type, "impl", column.type)
            if isinstance(stored_type, sa.String | sa.JSON) and not column.primary_key:
                columns.append(column)
    return columns


def reencrypt(connection: sa.Connection, column: sa.Column[object], old: Keys, new: Keys) -> int:
    """Replaces each value that the old key decrypts, even inside JSON. Returns how many rows changed."""
    key_columns = list(column.table.primary_key)
    key = sa.tuple_(*key_columns)
    text = sa.cast(column, sa.Text)
    query = sa.select(text, *key_columns).where(text.contains(_TOKEN_START)).order_by(*key_columns).limit(ROWS_AT_ONCE)
    count = 0
    rows = connection.execute(query).all()
    while rows:
        for before, *key_values in rows:
            after = _TOKEN.sub(lambda token: old.reencrypt(token[0], new), before)
            if after != before:
                as_is = sa.type_coerce(after, sa.types.NullType())  # A JSON column would quote it again.
                connection.execute(column.table.update().where(key == tuple(key_values)).values({column: as_is}))
                count += 1
        rows = connection.execute(query.where(key > tuple(rows[-1][1:]))).all()
    return count
