"""The SQLite driver: opening and locking the file, checkpointing its log, and erasing deleted text from both."""

import os
import sqlite3
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import sqlalchemy as sa

from counterfoil.errors import StorageError
from counterfoil.home import Home
from counterfoil.storage.prepared import prepare

WAL_BYTES = 4 * 1024 * 1024
WAL_HEADER_BYTES = 32
FRAME_HEADER_BYTES = 24
BUSY_TIMEOUT_SECONDS = 5
TRUNCATE_ATTEMPTS = 20
TRUNCATE_PAUSE_SECONDS = 0.05
MAX_ONLINE_VACUUM_BYTES = 64 * 1024 * 1024  # Writes wait for a VACUUM, which takes about 0.5 s at this size.
VACUUMED_VERSION = 1  # The file's user_version, once it holds nothing that was deleted without secure_delete.

_PRAGMAS = (
    "journal_mode=WAL",
    "synchronous=FULL",  # An intent or a receipt must survive a power cut, not only a crash.
    "fullfsync=ON",  # On macOS, a plain fsync leaves the data in the drive's cache.
    "checkpoint_fullfsync=ON",
    "wal_autocheckpoint=0",  # See `checkpoint`.
    f"journal_size_limit={WAL_BYTES}",
    "foreign_keys=ON",
    "secure_delete=ON",  # Deleted text is overwritten, in free pages too.
)
_BEGIN_READING = prepare(sa.text("BEGIN"))
_BEGIN_WRITING = prepare(sa.text("BEGIN IMMEDIATE"))


class _Connection(sqlite3.Connection):
    """Runs prepared statements. There are no round trips to save, so even an enqueued one runs at once."""

    def enqueue(self, sql: str, values: Sequence[Any]) -> None:
        self.execute(sql, values)

    def count_changed(self, sql: str, values: Sequence[Any]) -> int:
        return self.execute(sql, values).rowcount

    def fetch_text(self, sql: str, values: Sequence[Any]) -> list[tuple[str, ...]]:
        return self.execute(sql, values).fetchall()

    def flush(self) -> None:
        pass


def create_engine(home: Home) -> sa.Engine:
    address = f"{home.database.absolute().as_uri()}?mode=rw"  # A file that has been moved must not come back empty.

    def connect() -> _Connection:
        return sqlite3.connect(
            address, timeout=BUSY_TIMEOUT_SECONDS, check_same_thread=False, uri=True, factory=_Connection
        )

    url = sa.URL.create("sqlite", database=str(home.database.resolve()))
    # The connection that was used last still has its statements and pages at hand.
    engine = sa.create_engine(
        url, creator=connect, poolclass=sa.QueuePool, pool_use_lifo=True, hide_parameters=True, max_overflow=-1
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        connection.isolation_level = None  # `begin` starts each transaction, so that DDL and savepoints are inside it.
        for pragma in _PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")

    return engine


def begin(connection: sa.Connection, writes: bool, locks: Collection[str] | None, no_timeout: bool) -> None:
    """SQLite has one lock, for the whole file, so `locks` does not matter."""
    if writes and not os.path.exists(_database_file(connection.engine)):  # noqa: PTH110 (pathlib is slow)
        # SQLite would go on writing to the open file, and the commit would be lost with it.
        raise StorageError("The database cannot be used: its file has been moved or deleted.")
    connection.begin()  # This only tells SQLAlchemy.
    statement = _BEGIN_WRITING if writes else _BEGIN_READING
    statement.execute(connection, {})


def is_outage(error: BaseException | None) -> bool:
    return not isinstance(error, sqlite3.DataError | sqlite3.ProgrammingError)


def is_read_only(error: BaseException | None) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_READONLY")


def storage_error(error: BaseException | None, message: str) -> StorageError:
    return StorageError(message)


def is_wal_large(engine: sa.Engine) -> bool:
    """Whether the write-ahead log (WAL) needs a checkpoint. The next write after that cuts it back to WAL_BYTES."""
    try:
        return _wal_size(engine) > WAL_BYTES
    except OSError:
        return False


def count_changes(job: Callable[[sa.Connection], bool], connection: sa.Connection) -> tuple[bool, int]:
    """Runs a job. Returns its value, and how many rows it wrote or deleted."""
    before = connection.exec_driver_sql("SELECT total_changes()").scalar_one()
    value = job(connection)
    after = connection.exec_driver_sql("SELECT total_changes()").scalar_one()
    return value, after - before


def erase_deleted_text(engine: sa.Engine, *, vacuum: bool) -> None:
    """For a database that is in use.

    `secure_delete` overwrites a row where it is. That leaves its older versions in the WAL and, for about one row in a
    hundred, a stale copy in a page that the row was once moved out of. Only VACUUM removes those copies.
    """
    try:
        if vacuum and os.path.getsize(_database_file(engine)) <= MAX_ONLINE_VACUUM_BYTES:  # noqa: PTH202
            with engine.connect() as connection:
                connection.exec_driver_sql("VACUUM")
    finally:
        _truncate_wal(engine)


def vacuum_once(engine: sa.Engine) -> None:
    """Release 0.1.0 left whole pages of deleted text in the file."""
    with engine.connect() as connection:
        if connection.exec_driver_sql("PRAGMA user_version").scalar_one() >= VACUUMED_VERSION:
            return
    try:
        with engine.connect() as connection:
            connection.exec_driver_sql("VACUUM")
            connection.exec_driver_sql(f"PRAGMA user_version={VACUUMED_VERSION}")
    finally:
        _truncate_wal(engine)  # Even after a failure, the WAL may be as large as the database.


def checkpoint(engine: sa.Engine) -> None:
    """Copies the WAL into the database, while another connection holds the write lock to keep every writer out.

    Before SQLite 3.51.3, a checkpoint can lose the commit of a connection that restarts the WAL at the same moment
    (https://sqlite.org/wal.html#walresetbug). That is why automatic checkpoints are off. The mode is PASSIVE because
    the others, TRUNCATE included, ask for the write lock themselves, and go on without it when it is busy.
    """
    with engine.connect() as lock_holder:
        begin(lock_holder, writes=True, locks=None, no_timeout=False)
        with engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)").all()
        lock_holder.commit()


def _truncate_wal(engine: sa.Engine) -> None:
    """Removes the old versions of pages that the WAL holds. It gives up if a long read still needs them."""
    for _ in range(TRUNCATE_ATTEMPTS):
        checkpoint(engine)
        if _restart_wal(engine):
            return
        time.sleep(TRUNCATE_PAUSE_SECONDS)


def _restart_wal(engine: sa.Engine) -> bool:
    """Writes one page, which restarts the WAL after a complete checkpoint. Returns whether only that page is left."""
    with engine.connect() as connection:
        page_size: int = connection.exec_driver_sql("PRAGMA page_size").scalar_one()
        version = connection.exec_driver_sql("PRAGMA user_version").scalar_one()
        connection.exec_driver_sql("PRAGMA journal_size_limit=0").all()
        try:
            connection.exec_driver_sql(f"PRAGMA user_version={version}")
            return _wal_size(engine) <= WAL_HEADER_BYTES + FRAME_HEADER_BYTES + page_size
        finally:
            connection.exec_driver_sql(f"PRAGMA journal_size_limit={WAL_BYTES}").all()


def _wal_size(engine: sa.Engine) -> int:
    return os.path.getsize(f"{_database_file(engine)}-wal")  # noqa: PTH202 (pathlib is slow)


def _database_file(engine: sa.Engine) -> str:
    """With links resolved, as SQLite does when it names the WAL."""
    return str(engine.url.database)
