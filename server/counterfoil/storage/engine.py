"""Opens the database."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, IntegrityError

from counterfoil.errors import ConfigError, StorageError
from counterfoil.home import Home
from counterfoil.receipts.keys import Keys

_BUSY_SECONDS = 5


def create_engine(home: Home) -> sa.Engine:
    if os.environ.get("COUNTERFOIL_DATABASE_URL"):
        raise ConfigError("COUNTERFOIL_DATABASE_URL is set, but this version stores in SQLite only. Unset it.")
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(home.database)),
        connect_args={"timeout": _BUSY_SECONDS},
        hide_parameters=True,
        max_overflow=-1,
    )

    @sa.event.listens_for(engine, "connect")
    def prepare(connection: Any, _: Any) -> None:
        connection.isolation_level = None  # we say BEGIN ourselves, so that DDL and savepoints are inside it
        # FULL: an intent or a receipt must survive a power cut, not only a crash.
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=FAST"):
            connection.execute(f"PRAGMA {pragma}")

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")

    return engine


def keys_of(connection: sa.Connection) -> Keys:
    """The home's keys travel with its connections, since any write may need to enter the ledger."""
    keys: Keys = connection.get_execution_options()["keys"]
    return keys


def upsert(connection: sa.Connection, table: sa.Table, *replaced: str) -> sa.Executable:
    """An insert that, where the row exists, replaces these columns. SQLite and PostgreSQL spell it alike."""
    return _upsert(connection.dialect.name, table, replaced)


def adding(connection: sa.Connection, table: sa.Table, column: str) -> sa.Executable:
    """An insert that, where the row exists, adds to this column."""
    insert = import_module(f"sqlalchemy.dialects.{connection.dialect.name}").insert(table)
    added = {column: table.c[column] + insert.excluded[column]}
    statement: sa.Executable = insert.on_conflict_do_update(index_elements=table.primary_key, set_=added)
    return statement


@cache
def _upsert(dialect: str, table: sa.Table, replaced: tuple[str, ...]) -> sa.Executable:
    insert = import_module(f"sqlalchemy.dialects.{dialect}").insert(table)
    statement: sa.Executable = insert.on_conflict_do_update(
        index_elements=table.primary_key, set_={name: insert.excluded[name] for name in replaced}
    )
    return statement


@contextmanager
def transaction(engine: sa.Engine, *, writes: bool) -> Iterator[sa.Connection]:
    try:
        with engine.connect().execution_options(writes=writes) as connection, connection.begin():
            yield connection
    except IntegrityError:
        raise
    except DBAPIError as error:
        raise StorageError(f"The database cannot be used: {error.orig}.") from error
