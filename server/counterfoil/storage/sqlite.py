"""How SQLite is opened and locked."""

import sqlite3
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from counterfoil.errors import StorageError
from counterfoil.home import Home

_BUSY_SECONDS = 5


class _Driver(sqlite3.Connection):
    """What prepared statements ask of a connection. With no round trips to save, each runs at once."""

    def post(self, sql: str, values: Sequence[Any]) -> None:
        self.execute(sql, values)

    def change(self, sql: str, values: Sequence[Any]) -> int:
        return self.execute(sql, values).rowcount

    def texts(self, sql: str, values: Sequence[Any]) -> list[tuple[str, ...]]:
        return self.execute(sql, values).fetchall()

    def flush(self) -> None:
        pass


def create_engine(home: Home) -> sa.Engine:
    address = f"{home.database.absolute().as_uri()}?mode=rw"  # a file that has been moved must not come back empty
    engine = sa.create_engine(
        "sqlite://",
        creator=lambda: sqlite3.connect(
            address, timeout=_BUSY_SECONDS, check_same_thread=False, uri=True, factory=_Driver
        ),
        poolclass=sa.QueuePool,
        hide_parameters=True,
        max_overflow=-1,
    )

    @sa.event.listens_for(engine, "connect")
    def prepare(connection: Any, _: Any) -> None:
        connection.isolation_level = None  # we say BEGIN ourselves, so that DDL and savepoints are inside it
        # FULL: an intent or a receipt must survive a power cut, not only a crash.
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=FAST"):
            connection.execute(f"PRAGMA {pragma}")

    return engine


def begin(connection: sa.Connection, writes: bool, locks: Collection[str] | None, patient: bool) -> None:
    """There is one lock, for the whole file."""
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")


def is_outage(error: BaseException | None) -> bool:
    return not isinstance(error, sqlite3.DataError | sqlite3.ProgrammingError)


def fault(error: BaseException | None, message: str) -> StorageError:
    return StorageError(message)
