"""Copies a gateway's state, as it is at one moment, into a new folder that is itself a SQLite home."""

import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import sqlalchemy as sa
from alembic import command

from counterfoil.errors import Problem, StorageError
from counterfoil.home import Home, create_private, write_private
from counterfoil.receipts.keys import Keys
from counterfoil.storage.engine import create_engine, transaction
from counterfoil.storage.keyring import missing_keys
from counterfoil.storage.migrate import alembic_config, current_revision, known_revisions, require_database
from counterfoil.storage.rows.base import Row
from counterfoil.storage.tables import cancels, keyring, leases, rounds

LASTING_TABLES = [table for table in Row.metadata.sorted_tables if table not in (cancels, leases, rounds)]
"""Parents first. The others belong to running nodes: a lease would make their calls look alive in the copy."""

_ROWS_AT_ONCE = 50  # few, since each may be large


def back_up(home: Home, destination: Path, *, with_keys: bool) -> None:
    """It only reads the database, and so never migrates one that an earlier release is serving."""
    if os.path.lexists(destination):
        raise Problem("invalid_option", f"{destination} exists, and a backup never overwrites. Name a new folder.")
    require_database(home)
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        copy = Home(Path(tempfile.mkdtemp(dir=destination.parent, prefix=".unfinished-backup-")))
    except OSError as error:
        raise Problem("invalid_option", f"Cannot make {destination}: {error.strerror}.") from None
    engine = create_engine(home)
    try:
        keys = _read_keys(engine, home) if with_keys else None
        (_copy_rows if home.database_url else _copy_file)(engine, copy)
        if keys:
            write_private(copy.keys, keys)
        sync(copy.database, copy.path)
        copy.path.rename(destination)  # fails if anything has been put there meanwhile
        sync(destination.parent)
    except (StorageError, sa.exc.DBAPIError, OSError) as error:
        reason = str(getattr(error, "orig", error)).rstrip(".")
        raise Problem("backup_failed", f"No backup was made in {destination}: {reason}.") from error
    finally:
        engine.dispose()
        shutil.rmtree(copy.path, ignore_errors=True)


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _read_keys(engine: sa.Engine, home: Home) -> str:
    """Raises unless they are this database's: with any others, the backup would not open."""
    if not home.has_keys:
        raise missing_keys(home)
    keys = Keys(home)
    with transaction(engine, writes=False) as connection:
        if sa.inspect(connection).has_table(keyring.name):
            for stored in connection.scalars(sa.select(keyring.c.content)):
                keys.decrypt(stored)
    return home.keys_text or home.keys.read_text()


def _copy_file(engine: sa.Engine, copy: Home) -> None:
    """Unlike a copy of its pages, this leaves behind the remains of what was deleted."""
    create_private(unfinished := copy.path / "unfinished")
    with engine.connect() as connection:
        connection.exec_driver_sql("VACUUM INTO ?", (str(unfinished),))
    unfinished.rename(copy.database)


def _copy_rows(engine: sa.Engine, copy: Home) -> None:
    """Tables and rows are one commit, so a copy that is cut short holds no database at all."""
    copy.create()
    with ExitStack() as stack:
        stack.callback((target_engine := create_engine(copy)).dispose)
        target = stack.enter_context(transaction(target_engine, writes=True))
        command.upgrade(alembic_config(target), "head")
        source = stack.enter_context(transaction(engine, writes=False, patient=True))
        if (revision := current_revision(source)) != known_revisions()[-1]:
            raise StorageError(f"The database is in the older format {revision}. Use the release that serves it.")
        for table in LASTING_TABLES:
            for rows in source.execute(table.select().execution_options(yield_per=_ROWS_AT_ONCE)).partitions():
                target.execute(table.insert(), [row._asdict() for row in rows])
