"""Replaces the file of keys, so that a stolen copy is of no more use: all of it, or nothing.

1. The new keys are put on disk, beside the old ones.
2. One transaction encrypts and tags everything again, and revokes the old signing keys.
3. The new file replaces the old one. After a crash just before this, the next command to open the home does it.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import sqlalchemy as sa

from counterfoil.cluster.leases import RENEW_SECONDS
from counterfoil.cluster.node_files import has_running_nodes
from counterfoil.cluster.store import StoredLease, other_leases
from counterfoil.errors import Problem
from counterfoil.home import Home, write_private
from counterfoil.ledger import entries, revocation, sealing, store
from counterfoil.receipts.keys import Keys, new_document
from counterfoil.storage import keyring
from counterfoil.storage.backup import erase_replaced_values, open_exclusively
from counterfoil.storage.database import Database
from counterfoil.storage.engine import open_engine, transaction
from counterfoil.storage.migrate import require_database
from counterfoil.util.files import read_text

NOTHING_CHANGED = "Nothing was changed."
LEASE_WATCH_SECONDS = 3 * RENEW_SECONDS
ENTRIES_AT_ONCE = 1000


@dataclass(frozen=True)
class Rekeyed:
    kid: str
    """The key that signs from now on."""
    reencrypted: int
    retagged: int
    revoked: list[str]
    kept_records: int
    """The revoked keys' receipts still hold for so many of the ledger's first records."""
    warning: str | None


def rekey(
    home: Home,
    actor: str,
    report: Callable[[str], None],
    *,
    new_keys: Path | None = None,
    checkpoint: str | None = None,
    revoke: bool = True,
) -> Rekeyed:
    """With no `checkpoint`, the receipts that are in the ledger now are kept. `report` is told of each step."""
    require_database(home)
    document = read_text(new_keys) if new_keys else new_document()
    new = Keys(replace(home, keys_text=None, keys_file=new_keys) if new_keys else replace(home, keys_text=document))
    _check_can_rekey(home, new, is_supplied=new_keys is not None)

    with closing(Database(home)) as database:
        old = database.keys
        if old.shares_a_key_with(new):
            advice = "Make new ones with `counterfoil keys generate`."
            raise Problem("invalid_option", f"{new_keys} has a key that was used before. {advice} {NOTHING_CHANGED}")
        leases = _stopped_leases(database)
        report("Checking the ledger")
        kept = _find_kept(database, checkpoint) if revoke else revocation.Kept()
        to_revoke = _trusted_beyond(old, kept.size) if revoke else []
        stored_before = database.read_now(keyring.stored_keys)

    with home.locked():
        with _only_writer(home) as connection:
            if keyring.stored_keys(connection) != stored_before:
                raise Problem("home_in_use", f"Another command has just changed the keys. {NOTHING_CHANGED}")
            if home.has_own_keys:
                write_private(home.next_keys, document)
            connection.execution_options(keys=new)
            keyring.hand_over(connection, old, new)
            reencrypted = 0
            for column in keyring.searched_columns():
                report(f"Encrypting {column.table.name} again")
                reencrypted += keyring.reencrypt(connection, column, old, new)
            retagged = _retag(connection, old, new, report)
            old_kid = old.describe()[0]["kid"]
            new_kid = new.describe()[0]["kid"]
            store.record_change(connection, actor, "key.rotate_storage", new_kid, {"kid": old_kid}, {"kid": new_kid})
            for kid in to_revoke:
                revocation.revoke(connection, actor, kid, kept)
            _check_no_lease_is_renewed(leases, other_leases(connection, ""))
            stored_after = keyring.stored_keys(connection)
        if home.has_own_keys:
            keyring.adopt_next_keys(home, stored_after)

    report("Erasing the old values")
    return Rekeyed(new_kid, reencrypted, retagged, to_revoke, kept.size, erase_replaced_values(home))


def _check_can_rekey(home: Home, new: Keys, is_supplied: bool) -> None:
    if not home.has_own_keys and not is_supplied:
        variable = "COUNTERFOIL_KEYS" if home.keys_text else "COUNTERFOIL_KEYS_FILE"
        advice = "Save the output of `counterfoil keys generate` where it is safe, and name it with --new-keys."
        raise Problem("invalid_option", f"The keys come from {variable}, which is never written. {advice}")
    if has_running_nodes(home):
        raise Problem("home_in_use", f"A server is running on {home.path}. Stop every node first. {NOTHING_CHANGED}")
    for moved in home.left_by_moves():
        message = f"The old keys would still open {moved.database}, which `counterfoil move` left. Delete it first."
        raise Problem("home_in_use", f"{message} {NOTHING_CHANGED}")
    with open_engine(home) as engine, transaction(engine, writes=False) as connection:
        if keyring.is_stored_under(connection, new):
            advice = "Give them to every node, or make new ones with `counterfoil keys generate`."
            raise Problem("invalid_option", f"The database is already encrypted with those keys. {advice}")


def _stopped_leases(database: Database) -> list[StoredLease]:
    """On PostgreSQL a node may run elsewhere. One that crashed has left its lease, but no longer renews it."""
    leases = database.read_now(lambda connection: other_leases(connection, ""))
    if leases:
        time.sleep(LEASE_WATCH_SECONDS)
        _check_no_lease_is_renewed(leases, database.read_now(lambda connection: other_leases(connection, "")))
    return leases


def _check_no_lease_is_renewed(before: list[StoredLease], now: list[StoredLease]) -> None:
    for lease in now:
        if lease not in before:
            host = lease.place.partition(" ")[0]
            raise Problem("home_in_use", f"A node is running on {host}. Stop every node first. {NOTHING_CHANGED}")


def _find_kept(database: Database, checkpoint: str | None) -> revocation.Kept:
    kids = [key["kid"] for key in database.keys.describe()]
    if checkpoint is None:
        sealing.seal_all(database)
    signed = database.read_now(sealing.latest_checkpoint) if checkpoint is None else checkpoint
    return database.read_now(lambda connection: revocation.find_kept(connection, signed, kids))


def _trusted_beyond(keys: Keys, size: int) -> list[str]:
    """An earlier revocation is made stricter if need be, but never looser."""
    return [key["kid"] for key in keys.describe() if not key["revoked_at"] or key["kept_records"] > size]


@contextmanager
def _only_writer(home: Home) -> Iterator[sa.Connection]:
    """On SQLite, no other process may even have the file open, since it would go on writing with the old keys."""
    if home.database_url:
        with open_engine(home) as engine, transaction(engine, writes=True, no_timeout=True) as connection:
            yield connection
        return
    with open_exclusively(home, NOTHING_CHANGED) as connection:
        try:
            yield connection
            connection.commit()
        except sa.exc.DBAPIError as error:
            raise Problem("rotation_failed", f"The storage key was not rotated: {error.orig}.") from error


def _retag(connection: sa.Connection, old: Keys, new: Keys, report: Callable[[str], None]) -> int:
    """A tag that was wrong stays wrong, so that `audit verify` still names it."""
    count = 0
    for page in store.all_pages(connection, ENTRIES_AT_ONCE):
        for entry in page:
            if entry["tag"] == entries.entry_tag(old, entry):
                entry["tag"] = entries.entry_tag(new, entry)
                count += 1
            if entry["position_tag"] and entry["position_tag"] == entries.position_tag(old, entry):
                entry["position_tag"] = entries.position_tag(new, entry)
        store.set_tags(connection, page)
        report(f"Tagging the ledger again: {count:,} entries")
    return count
