"""Moves a SQLite home into an empty PostgreSQL database: all of it, or nothing."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command

from counterfoil.cluster.presence import running_servers
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.ledger.audit import Audited, Tampered, audit
from counterfoil.storage.backup import LASTING_TABLES, sync
from counterfoil.storage.database import Database
from counterfoil.storage.engine import create_engine, transaction
from counterfoil.storage.migrate import alembic_config, current_revision
from counterfoil.util import clock

_NOTHING = "Nothing was moved."


@dataclass(frozen=True)
class Moved:
    rows: dict[str, int]
    ledger: Audited | None
    kept: Path
    """Where the SQLite file now is."""


def move(home: Home, report: Callable[[str], None], *, verify: bool) -> Moved:
    """From the home's file to the database that it names. `report` is told of each step as it begins."""
    old = replace(home, database_url=None)
    with ExitStack() as stack:
        stack.callback((engine := create_engine(home)).dispose)
        if not old.database.exists():
            raise Problem("invalid_home", f"There is no SQLite file in {old.path} to move. Check --home.")
        if servers := running_servers(old):
            raise Problem("home_in_use", f"A server is running on {old.path}, at {min(servers)}. Stop it. {_NOTHING}")
        with closing(Database.existing(old)) as database:  # which brings it up to this release's tables
            engine.update_execution_options(keys=database.keys)
        source = stack.enter_context(_alone(old))
        with transaction(engine, writes=True, patient=True) as target:
            _check_is_empty(target)
            command.upgrade(alembic_config(target), "head")
            rows = {}
            for table in LASTING_TABLES:
                report(f"Copying {table.name}")
                rows[table.name] = _copy(source, target, table)
            report("Checking the ledger")
            ledger = _audit(target) if verify else None
            home.create()  # its mark counts only once the file has gone
        # After the commit: the other way round, a crash would leave the home on an empty database.
        kept = old.database.rename(old.path / f"moved-{clock.now():%Y%m%d-%H%M%S}.db")
    sync(old.path)
    return Moved(rows, ledger, kept)


@contextmanager
def _alone(home: Home) -> Iterator[sa.Connection]:
    """SQLite leaves WAL mode only if nobody else has the file open. That also folds the log into the one file."""
    engine = create_engine(home)
    try:
        with engine.connect() as connection:
            try:
                connection.exec_driver_sql("PRAGMA locking_mode=EXCLUSIVE")
                connection.exec_driver_sql("PRAGMA journal_mode=DELETE").all()
                connection.exec_driver_sql("BEGIN EXCLUSIVE")
            except sa.exc.OperationalError as error:
                message = f"Cannot have {home.database} alone: {error.orig}. Stop whatever has it open. {_NOTHING}"
                raise Problem("home_in_use", message) from None
            yield connection
    finally:
        engine.dispose()


def _check_is_empty(target: sa.Connection) -> None:
    current_revision(target)  # raises for a later release's
    for name in sorted(set(sa.inspect(target).get_table_names()) - {"alembic_version"}):
        if target.scalar(sa.select(sa.exists().select_from(sa.table(name)))):
            message = f"The PostgreSQL database is not empty: its table {name} has rows. Create a new one. {_NOTHING}"
            raise Problem("target_not_empty", message)


def _copy(source: sa.Connection, target: sa.Connection, table: sa.Table) -> int:
    """Streams a row at a time. The driver's dumper replaces a NUL, as it does in every other write."""
    quote, count = target.dialect.identifier_preparer.quote, 0
    columns = [sa.cast(column, sa.Text) if isinstance(column.type, sa.JSON) else column for column in table.c]
    name, query = quote(table.name), sa.select(*columns).order_by(sa.text("rowid"))
    driver: Any = target.connection.dbapi_connection
    try:
        with driver.cursor().copy(f"COPY {name} ({', '.join(map(quote, table.c.keys()))}) FROM STDIN") as copy:
            for row in source.execute(query):
                copy.write_row(row)
                count += 1
    except (ValueError, TypeError, sa.exc.DBAPIError) as error:
        reason = str(getattr(error, "orig", error))[:200]
        raise Problem("move_failed", f"Cannot read {_row(source, table, count)}: {reason}. {_NOTHING}") from None
    except target.dialect.loaded_dbapi.Error as error:
        line = re.search(r"\d+", getattr(error, "diag").context or "")  # noqa: B009 (only psycopg's errors have it)
        what = _row(source, table, int(line[0]) - 1) if line else f"the table {table.name}"
        reason = str(error).strip().partition("\n")[0]  # the rest quotes the row
        raise Problem("move_failed", f"PostgreSQL did not take {what}: {reason}. {_NOTHING}") from None
    if (counter := table.autoincrement_column) is not None:
        sequence = sa.func.pg_get_serial_sequence(name, counter.name)
        target.execute(sa.select(sa.func.setval(sequence, sa.func.max(counter))))
    target.exec_driver_sql(f"ANALYZE {name}")
    return count


def _row(source: sa.Connection, table: sa.Table, index: int) -> str:
    rowid = sa.literal_column("rowid", sa.Integer)
    found = source.scalar(sa.select(rowid).select_from(table).order_by(rowid).offset(index).limit(1))
    return f"the row of {table.name} with rowid {found}"


def _audit(target: sa.Connection) -> Audited:
    try:
        return audit(target, None, lambda _: None)
    except Tampered as fault:
        advice = "`counterfoil audit verify` checks the SQLite file, and --no-verify moves it as it is."
        raise Problem("ledger_broken", f"The ledger is not intact: {fault.message} {_NOTHING} {advice}") from None
