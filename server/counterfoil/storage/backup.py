"""Copies a whole database: into a backup, which is itself a SQLite home, or from SQLite into PostgreSQL."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from counterfoil.errors import Problem, StorageError
from counterfoil.home import Home, create_private, sync_to_disk, write_private
from counterfoil.receipts.keys import Keys
from counterfoil.storage.engine import open_engine, transaction
from counterfoil.storage.keyring import NEVER_ENCRYPTED, missing_keys
from counterfoil.storage.migrate import current_revision, known_revisions, require_database, upgrade
from counterfoil.storage.tables import Row, cancels, keyring, leases, rounds

LASTING_TABLES = [table for table in Row.metadata.sorted_tables if table not in (cancels, leases, rounds)]
"""Parents first. The others belong to running nodes: a lease would make their calls look alive in the copy."""

NOTHING_MOVED = "Nothing was moved."
ROWS_AT_ONCE = 50  # Few, since each may be large.


def back_up(home: Home, destination: Path, *, with_keys: bool) -> None:
    """Copies one snapshot. It only reads, and so never migrates a database that an earlier release is serving."""
    if os.path.lexists(destination):
        raise Problem("invalid_option", f"{destination} exists, and a backup never overwrites. Name a new folder.")
    require_database(home)
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        copy = Home(Path(tempfile.mkdtemp(dir=destination.parent, prefix=".unfinished-backup-")))
    except OSError as error:
        raise Problem("invalid_option", f"Cannot make {destination}: {error.strerror}.") from None

    try:
        with open_engine(home) as engine:
            keys = _read_keys(engine, home) if with_keys else None
            if home.database_url:
                _back_up_postgresql(engine, copy)
            else:
                _back_up_sqlite(engine, copy)
        if keys:
            write_private(copy.keys, keys)
        sync_to_disk(copy.database, copy.path)
        copy.path.rename(destination)  # This fails if anything has been put there meanwhile.
        sync_to_disk(destination.parent)
    except (StorageError, sa.exc.DBAPIError, OSError) as error:
        reason = str(getattr(error, "orig", error)).rstrip(".")
        raise Problem("backup_failed", f"No backup was made in {destination}: {reason}.") from error
    finally:
        shutil.rmtree(copy.path, ignore_errors=True)


def _read_keys(engine: sa.Engine, home: Home) -> str:
    """Raises unless they are this database's keys: with any others, the backup would not open."""
    if not home.has_keys:
        raise missing_keys(home)
    keys = Keys(home)
    with transaction(engine, writes=False) as connection:
        if sa.inspect(connection).has_table(keyring.name):
            for stored in connection.scalars(sa.select(keyring.c.content)):
                keys.decrypt(stored)
    return home.keys_text or home.keys.read_text()


def _back_up_sqlite(engine: sa.Engine, copy: Home) -> None:
    """Unlike a copy of the file's pages, VACUUM INTO leaves out the remains of deleted rows."""
    unfinished = copy.path / "unfinished"
    create_private(unfinished)
    with engine.connect() as connection:
        connection.exec_driver_sql("VACUUM INTO ?", (str(unfinished),))
    unfinished.rename(copy.database)


def _back_up_postgresql(engine: sa.Engine, copy: Home) -> None:
    """Tables and rows are one commit, so a copy that is cut short holds no database at all."""
    copy.create()
    with open_engine(copy) as target_engine, transaction(target_engine, writes=True) as target:
        upgrade(target)
        with transaction(engine, writes=False, no_timeout=True) as source:
            revision = current_revision(source)
            if revision != known_revisions()[-1]:
                raise StorageError(f"The database is in the older format {revision}. Use the release that serves it.")
            for table in LASTING_TABLES:
                result = source.execute(table.select().execution_options(yield_per=ROWS_AT_ONCE))
                for rows in result.partitions():
                    target.execute(table.insert(), [row._asdict() for row in rows])


@contextmanager
def open_exclusively(home: Home, otherwise: str = NOTHING_MOVED) -> Iterator[sa.Connection]:
    """SQLite leaves WAL mode only if nobody else has the file open. That also folds the log into the one file."""
    with open_engine(home) as engine, engine.connect() as connection:
        try:
            connection.exec_driver_sql("PRAGMA locking_mode=EXCLUSIVE")
            connection.exec_driver_sql("PRAGMA journal_mode=DELETE").all()
            connection.exec_driver_sql("BEGIN EXCLUSIVE")
        except sa.exc.OperationalError as error:
            message = f"Cannot have {home.database} alone: {error.orig}. Stop whatever has it open. {otherwise}"
            raise Problem("home_in_use", message) from None
        yield connection


def erase_replaced_values(home: Home) -> str | None:
    """Rewrites the database's files, which keep old versions of rows. Returns a warning if that fails."""
    try:
        with open_engine(home) as engine, engine.connect() as connection:
            if not home.database_url:
                connection.exec_driver_sql("VACUUM")
                return None
            connection.connection.dbapi_connection.no_timeout = True  # type: ignore[union-attr]
            for table in Row.metadata.sorted_tables:
                if table not in NEVER_ENCRYPTED:
                    connection.exec_driver_sql(
                        f"VACUUM FULL {connection.dialect.identifier_preparer.quote(table.name)}"
                    )
    except sa.exc.DBAPIError as error:
        reason = str(error.orig).strip().partition("\n")[0]
        return f"Old values may remain in the database's files until you run VACUUM, which failed: {reason}."
    return None


def copy_to_postgresql(source: sa.Connection, target: sa.Connection, report: Callable[[str], None]) -> dict[str, int]:
    """Creates the tables in an empty database and fills them from SQLite. Returns how many rows each got."""
    _check_is_empty(target)
    upgrade(target)
    counts = {}
    for table in LASTING_TABLES:
        report(f"Copying {table.name}")
        counts[table.name] = _copy_table(source, target, table)
    return counts


def _check_is_empty(target: sa.Connection) -> None:
    current_revision(target)  # This raises for a later release's database.
    names = set(sa.inspect(target).get_table_names()) - {"alembic_version"}
    for name in sorted(names):
        if target.scalar(sa.select(sa.exists().select_from(sa.table(name)))):
            message = f"The PostgreSQL database is not empty: its table {name} has rows. Create a new one."
            raise Problem("target_not_empty", f"{message} {NOTHING_MOVED}")


def _copy_table(source: sa.Connection, target: sa.Connection, table: sa.Table) -> int:
    """Streams the rows through COPY. The driver replaces a NUL, as it does in every other write."""
    quote = target.dialect.identifier_preparer.quote
    table_name = quote(table.name)
    column_names = ", ".join(map(quote, table.c.keys()))
    columns = [sa.cast(column, sa.Text) if isinstance(column.type, sa.JSON) else column for column in table.c]
    query = sa.select(*columns).order_by(sa.text("rowid"))
    raw_connection: Any = target.connection.dbapi_connection

    count = 0
    try:
        with raw_connection.cursor().copy(f"COPY {table_name} ({column_names}) FROM STDIN") as copy:
            for row in source.execute(query):
                copy.write_row(row)
                count += 1
    except (ValueError, TypeError, sa.exc.DBAPIError) as error:
        reason = str(getattr(error, "orig", error))[:200]
        unreadable = _describe_row(source, table, count)
        raise Problem("move_failed", f"Cannot read {unreadable}: {reason}. {NOTHING_MOVED}") from None
    except target.dialect.loaded_dbapi.Error as error:
        raise _rejected(source, table, error) from None

    counter = table.autoincrement_column
    if counter is not None:  # COPY does not advance the sequence.
        sequence = sa.func.pg_get_serial_sequence(table_name, counter.name)
        target.execute(sa.select(sa.func.setval(sequence, sa.func.max(counter))))
    target.exec_driver_sql(f"ANALYZE {table_name}")
    return count


def _rejected(source: sa.Connection, table: sa.Table, error: Any) -> Problem:
    """From psycopg's error, whose context names the line of the COPY."""
    what = f"the table {table.name}"
    line_number = re.search(r"\d+", error.diag.context or "")
    if line_number:
        what = _describe_row(source, table, int(line_number[0]) - 1)
    reason = str(error).strip().partition("\n")[0]  # The other lines quote the row.
    return Problem("move_failed", f"PostgreSQL did not take {what}: {reason}. {NOTHING_MOVED}")


def _describe_row(source: sa.Connection, table: sa.Table, index: int) -> str:
    rowid = sa.literal_column("rowid", sa.Integer)
    found = source.scalar(sa.select(rowid).select_from(table).order_by(rowid).offset(index).limit(1))
    return f"the row of {table.name} with rowid {found}"
