"""The database as the rest of the gateway uses it: give it a job, which is a function of a connection.

Reads run in a pool of threads, and writes in the writer's one thread, so the event loop never blocks.

| Method             | The caller waits           | If the database is unavailable          |
|--------------------|----------------------------|-----------------------------------------|
| `read`, `write`    | until the job is done      | raises StorageError                     |
| `write_with_retry` | for at most some seconds   | returns None, and the write is retried  |
| `write_behind`     | not at all                 | the write is retried                    |
"""

import asyncio
import logging
import secrets
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

import sqlalchemy as sa

from counterfoil.errors import StorageError
from counterfoil.home import Home
from counterfoil.storage.drivers import sqlite
from counterfoil.storage.engine import create_engine, transaction
from counterfoil.storage.keyring import open_keys
from counterfoil.storage.migrate import migrate, require_database
from counterfoil.storage.tables import rounds
from counterfoil.storage.writer import Job, Locks, Write, Writer
from counterfoil.util import clock

log = logging.getLogger(__name__)

READER_THREADS = 8
BYTES_PER_RECORD = 10_000  # A larger record counts as several, so that a limit on the backlog bounds memory too.
PROBE_WAIT_SECONDS = 2
PROBE_REUSE_SECONDS = 0.5  # Anyone may ask for /readyz, and must not be able to flood the database through it.
RECOVERY_PROBE_BYTES = 128 * 1024  # More than an action's records, so that a nearly full disk does not pass.

_T = TypeVar("_T")
_FILE_ERRORS = (StorageError, sa.exc.DBAPIError, OSError)


class Database:
    def __init__(self, home: Home) -> None:
        """Creates and migrates it as needed. This blocks."""
        self.engine = create_engine(home)
        self._is_sqlite = not home.database_url
        try:
            home.create()
            with home.locked():
                migrate(self.engine)
                self._vacuum_once()
            self.keys = open_keys(self.engine, home)
        except BaseException:
            self.engine.dispose()
            raise
        self.notice_events: set[str] = set()
        """The events for which a write queues a notice. The node keeps this as its config has it."""
        self.engine.update_execution_options(keys=self.keys, notice_events=self.notice_events)
        self._writer = Writer(self.engine, self._needs_checkpoint, self._checkpoint)
        self._health = _HealthCheck(self._writer)
        self._readers = ThreadPoolExecutor(READER_THREADS, "counterfoil-reader")

    @classmethod
    def existing(cls, home: Home) -> "Database":
        """Raises if the home has no database yet."""
        require_database(home)
        return cls(home)

    @property
    def backlog(self) -> int:
        """How many records from `write_behind` and `write_with_retry` are not stored yet."""
        return self._writer.backlog

    async def read(self, job: Job[_T], *, no_timeout: bool = False) -> _T:
        """Pass `no_timeout` for a long query, during which a PostgreSQL server says nothing."""
        future = self._readers.submit(self.read_now, job, no_timeout=no_timeout)
        return await asyncio.wrap_future(future)

    async def write(self, job: Job[_T], locks: Locks = None) -> _T:
        """Returns once the job is durable. Raises StorageError, or its subclass CommitInDoubt."""
        waiter: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self._writer.submit(Write(job, locks, waiter))
        return await waiter

    async def write_with_retry(self, job: Job[_T], seconds: float, locks: Locks = None, *, size: int = 0) -> _T | None:
        """Returns None unless the job is durable within `seconds`. `size` is the bytes that the job holds."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[_T | None] = loop.create_future()

        def stop_waiting() -> None:
            if not waiter.done():
                waiter.set_result(None)

        timer = loop.call_later(seconds, stop_waiting)
        try:
            self._writer.submit(Write(job, locks, waiter, weight=_weight(size)))
            return await waiter
        except Exception:  # The writer has logged it.
            return None
        finally:
            timer.cancel()

    def write_behind(self, job: Job[object], locks: Locks = None, *, size: int = 0, may_delay: bool = False) -> None:
        """With `may_delay`, the job waits a moment for other writes to share its commit."""
        self._writer.submit(Write(job, locks, weight=_weight(size)), may_delay=may_delay)

    def read_now(self, job: Job[_T], *, no_timeout: bool = True) -> _T:
        """Like `read`, but it blocks. For code that has no event loop."""
        with transaction(self.engine, writes=False, no_timeout=no_timeout) as connection:
            return job(connection)

    def write_now(self, job: Job[_T], locks: Locks = None) -> _T:
        """Like `write`, but it blocks."""
        waiter: Future[_T] = Future()
        self._writer.submit(Write(job, locks, waiter))
        return waiter.result()

    async def catch_up(self, seconds: float = 2) -> None:
        """Waits for the backlog, so that a reader sees the calls that have already been answered."""
        if not self.backlog:
            return
        with suppress(StorageError, TimeoutError):
            # Writes are made in order, so an empty one is done when all before it are.
            await asyncio.wait_for(self.write(lambda _: None, ()), seconds)

    async def is_writable(self) -> bool:
        """False while the database is down, full, read-only or locked. It answers within 2 s."""
        return await self._health.is_writable()

    async def purge(self, job: Job[bool], *, vacuum: bool = False) -> None:
        """Repeats a retention job while it returns True, and then erases what it deleted from SQLite's files.

        A job that deletes plain text needs `vacuum`. Text that a long read still holds is erased by the next purge.
        """
        if not self._is_sqlite:
            while await self.write(job):
                pass
            return

        has_more = True
        deleted = 0
        while has_more:
            has_more, changed_rows = await self.write(partial(sqlite.count_changes, job))
            deleted += changed_rows
        await self.erase_deleted_text(vacuum=vacuum and deleted > 0)

    async def erase_deleted_text(self, *, vacuum: bool) -> None:
        if not self._is_sqlite:
            return
        try:
            erasing = self._readers.submit(sqlite.erase_deleted_text, self.engine, vacuum=vacuum)
            await asyncio.wrap_future(erasing)
        except _FILE_ERRORS as error:
            raise StorageError(f"Deleted text could not be erased from the database: {_reason(error)}") from error

    def close(self) -> None:
        self._writer.close()
        self._readers.shutdown(cancel_futures=True)
        self.engine.dispose()

    def _needs_checkpoint(self) -> bool:
        return self._is_sqlite and sqlite.is_wal_large(self.engine)

    def _checkpoint(self) -> None:
        with suppress(*_FILE_ERRORS):  # The commits are safe in the WAL, and the next batch tries again.
            sqlite.checkpoint(self.engine)

    def _vacuum_once(self) -> None:
        if not self._is_sqlite:
            return
        try:
            sqlite.vacuum_once(self.engine)
        except _FILE_ERRORS as error:  # A database that is full or read-only must still open.
            log.warning("Deleted text stays in the database until a start at which VACUUM works: %s", _reason(error))


def _weight(size: int) -> int:
    return 1 + size // BYTES_PER_RECORD


def _reason(error: Exception) -> str:
    if isinstance(error, sa.exc.DBAPIError):
        return str(error.orig)
    return str(error)


class LimitedReader:
    """For a query that many callers make at once. If its table is locked, it ties up only two reader threads."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._slots = asyncio.Semaphore(2)
        self._last_error: StorageError | None = None

    async def read(self, job: Job[_T]) -> _T:
        """If a read fails, those that wait for a slot fail with it, or each would wait for the same timeout."""
        error_before_waiting = self._last_error
        async with self._slots:
            if self._last_error and self._last_error is not error_before_waiting:
                raise StorageError(self._last_error.message)
            try:
                return await self._database.read(job)
            except StorageError as error:
                self._last_error = StorageError(error.message)
                raise


class _HealthCheck:
    """Probes the database with a write, since one that is full or read-only still answers reads."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._probe: asyncio.Task[bool] | None = None
        self._probed_at = 0.0
        self._past_failures = 0
        """How many of the writer's failed commits came before the last probe that succeeded."""

    async def is_writable(self) -> bool:
        """After any failed commit, this is False until a probe succeeds."""
        commits_before = self._writer.commits
        probe = self._recent_probe()
        await asyncio.wait([probe], timeout=PROBE_WAIT_SECONDS)
        if probe.done():
            return probe.result() and not self._has_failed()
        is_only_busy = self._writer.commits > commits_before
        return is_only_busy and not self._has_failed()

    def _has_failed(self) -> bool:
        return self._writer.failures > self._past_failures

    def _recent_probe(self) -> asyncio.Task[bool]:
        is_old = time.monotonic() - self._probed_at >= PROBE_REUSE_SECONDS
        if self._probe is None or (self._probe.done() and is_old):
            self._probe = asyncio.create_task(self._write_probe())
        return self._probe

    async def _write_probe(self) -> bool:
        failures = self._writer.failures
        size = RECOVERY_PROBE_BYTES if self._has_failed() else 0
        committed = asyncio.get_running_loop().create_future()
        try:
            self._writer.submit(Write(partial(_insert_and_delete, size=size), locks=(), waiter=committed))
            await committed
        except StorageError:
            return False
        finally:
            self._probed_at = time.monotonic()
        self._past_failures = failures
        return True


def _insert_and_delete(connection: sa.Connection, size: int) -> None:
    """Any table would do, since nobody ever sees the row. Its text is random, or PostgreSQL would compress it."""
    probe_id = clock.new_id("probe")
    row = {"id": probe_id, "node": "", "request": secrets.token_hex(size // 2), "expires_at": clock.now()}
    connection.execute(rounds.insert(), row)
    connection.execute(rounds.delete().where(rounds.c.id == probe_id))
