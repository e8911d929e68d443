"""Opens the database, SQLite or PostgreSQL, and runs transactions on it in the same way for both."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, Protocol, cast

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, IntegrityError

from counterfoil.errors import StorageError
from counterfoil.home import Home
from counterfoil.receipts.keys import Keys


class Driver(Protocol):
    """The functions that each module in `drivers/` has. An `error` is one of the database library's own."""

    def create_engine(self, home: Home) -> sa.Engine: ...

    def begin(self, connection: sa.Connection, writes: bool, locks: Collection[str] | None, no_timeout: bool) -> None:
        """Starts a transaction, and takes its locks."""

    def is_outage(self, error: BaseException | None) -> bool: ...

    def is_read_only(self, error: BaseException | None) -> bool: ...

    def storage_error(self, error: BaseException | None, message: str) -> StorageError: ...


@cache
def _driver(dialect: str) -> Driver:
    """Imported on first use, since psycopg is an optional dependency."""
    return cast(Driver, import_module(f"counterfoil.storage.drivers.{dialect}"))


def create_engine(home: Home) -> sa.Engine:
    dialect = "postgresql" if home.database_url else "sqlite"
    return _driver(dialect).create_engine(home)


@contextmanager
def open_engine(home: Home) -> Iterator[sa.Engine]:
    """An engine for one task, which neither creates nor migrates the database."""
    engine = create_engine(home)
    try:
        yield engine
    finally:
        engine.dispose()


@contextmanager
def transaction(
    engine: sa.Engine, *, writes: bool, locks: Collection[str] | None = None, no_timeout: bool = False
) -> Iterator[sa.Connection]:
    """Commits at the end, and raises StorageError if the database is unavailable. A read sees one snapshot.

    `no_timeout` is for work that may rightly take long, such as a report or a migration.
    """
    try:
        with engine.connect() as connection:
            begin(connection, writes=writes, locks=locks, no_timeout=no_timeout)
            yield connection
            connection.commit()
    except DBAPIError as error:
        raise_if_outage(engine, error)
        raise


def begin(
    connection: sa.Connection, *, writes: bool, locks: Collection[str] | None = None, no_timeout: bool = False
) -> None:
    driver = _driver(connection.dialect.name)
    try:
        driver.begin(connection, writes, locks, no_timeout)
    except DBAPIError as error:
        if not error.connection_invalidated:
            raise
        # The connection dates from before a restart of the database, so try a new one.
        connection.rollback()
        driver.begin(connection, writes, locks, no_timeout)


def raise_if_outage(engine: sa.Engine, error: DBAPIError) -> None:
    """Raises StorageError if the database is at fault. Close the connection that failed first."""
    driver = _driver(engine.name)
    if driver.is_read_only(error.orig):
        engine.dispose()  # A connection stays read-only after the cause has gone, so new ones are needed.
    if is_outage(engine, error):
        first_line = str(error.orig).strip().partition("\n")[0]
        message = f"The database cannot be used: {first_line.rstrip('.')}."
        raise driver.storage_error(error.orig, message) from error


def is_outage(engine: sa.Engine, error: Exception) -> bool:
    """Whether the database is at fault and not the statement, so that it is worth trying again."""
    if not isinstance(error, DBAPIError) or isinstance(error, IntegrityError):
        return False
    return _driver(engine.name).is_outage(error.orig)


def keys_of(connection: sa.Connection) -> Keys:
    """Every connection carries the home's keys, since any write may need them for a ledger entry."""
    keys: Keys = connection.get_execution_options()["keys"]
    return keys


def upsert(connection: sa.Connection, table: sa.Table, *replaced: str) -> sa.Executable:
    """An insert that, if the row exists, replaces these columns."""
    return upsert_for(connection.dialect.name, table, replaced)


@cache
def upsert_for(dialect: str, table: sa.Table, replaced: tuple[str, ...]) -> sa.Insert:
    insert = _insert(dialect, table)
    new_values = {name: insert.excluded[name] for name in replaced}
    statement: sa.Insert = insert.on_conflict_do_update(index_elements=table.primary_key, set_=new_values)
    return statement


def insert_or_increment(connection: sa.Connection, table: sa.Table, column: str) -> sa.Executable:
    """An insert that, if the row exists, adds the new value of this column to the stored one."""
    insert = _insert(connection.dialect.name, table)
    new_values = {column: table.c[column] + insert.excluded[column]}
    statement: sa.Executable = insert.on_conflict_do_update(index_elements=table.primary_key, set_=new_values)
    return statement


def _insert(dialect: str, table: sa.Table) -> Any:
    """Only a dialect's own `insert` has ON CONFLICT. Both dialects spell it alike."""
    return import_module(f"sqlalchemy.dialects.{dialect}").insert(table)
