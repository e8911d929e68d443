"""The one thread that makes every write. It commits whatever has queued up as one batch (group commit).

A job that fails does not fail the rest of its batch. If the database is unavailable, every queued write fails, except
those that are marked to be retried.
"""

import asyncio
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import sqlalchemy as sa

from counterfoil.errors import CommitInDoubt, StorageError
from counterfoil.storage.engine import begin, is_outage, raise_if_outage
from counterfoil.storage.prepared import flush

log = logging.getLogger(__name__)

_T = TypeVar("_T")
Job = Callable[[sa.Connection], _T]
"""Runs inside a transaction. It may be rolled back and run again, so it must touch nothing but the database."""

Locks = Collection[str] | None
"""Names for what a job depends on, so that other nodes can write other things meanwhile. None locks everything."""

MAX_BATCH = 256
MAX_DELAY_SECONDS = 0.02
"""How long a write that nobody waits for may wait for others to share its commit."""
BUSY_BATCH = 5
BUSY_PAUSE_SECONDS = 0.004
"""After a batch of BUSY_BATCH writes or more. Under load, fewer and larger commits are faster for everyone."""
MIN_RETRY_SECONDS = 0.1
MAX_RETRY_SECONDS = 1.0


@dataclass(slots=True)
class Write:
    job: Job[Any]
    locks: Locks = None
    waiter: "asyncio.Future[Any] | Future[Any] | None" = None
    weight: int = 0
    """What it adds to the backlog. A write with a weight is retried until an outage is over."""
    may_be_committed: bool = False
    """The database failed during its commit, which may have gone through."""
    value: Any = None
    error: Exception | None = None

    @property
    def is_retried(self) -> bool:
        return self.weight > 0


class Writer:
    def __init__(self, engine: sa.Engine, needs_upkeep: Callable[[], bool], upkeep: Callable[[], None]) -> None:
        """After a batch that `needs_upkeep`, `upkeep` runs once the waiters have their answers. Neither may raise."""
        self._engine = engine
        self._needs_upkeep = needs_upkeep
        self._upkeep = upkeep
        self._queue: deque[Write] = deque()
        self._connection: sa.Connection | None = None
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._is_idle = False  # The thread waits with no timeout, so any write must wake it.
        self._is_urgent = False  # Something in the queue must not wait for more writes.
        self._is_closing = False
        self.backlog = 0
        self.commits = 0
        self.failures = 0
        """How many commits have failed because the database was unavailable."""
        self._thread = threading.Thread(target=self._run, name="counterfoil-writer", daemon=True)
        self._thread.start()

    def submit(self, write: Write, *, may_delay: bool = False) -> None:
        """Writes are made in the order in which they are submitted."""
        with self._lock:
            if self._is_closing:
                raise StorageError("The database has been closed.")
            self._queue.append(write)
            self.backlog += write.weight
            if may_delay and self._is_idle:
                self._is_idle = False
                self._changed.notify()
        if isinstance(write.waiter, asyncio.Future):
            # After the loop's other ready tasks, so that their writes share the commit.
            write.waiter.get_loop().call_soon(self._hurry)
        elif not may_delay:
            self._hurry()

    def _hurry(self) -> None:
        with self._lock:
            if self._queue and not self._is_urgent:
                self._is_urgent = True
                self._is_idle = False
                self._changed.notify()

    def close(self) -> None:
        """Waits until the queue has been written."""
        with self._lock:
            self._is_closing = True
            self._is_urgent = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        retry_seconds = 0.0  # Zero while the database is available.
        while True:
            batch = self._next_batch(retry_seconds or MAX_DELAY_SECONDS)
            if not batch:
                self._disconnect()
                return
            try:
                self._commit(batch)
            except StorageError as outage:
                self.failures += 1
                if not retry_seconds:
                    log.error("%s Calls are refused, and their records kept, until it is back.", outage)
                finished = self._fail_unless_retried(batch, outage)
                retry_seconds = min(max(retry_seconds * 2, MIN_RETRY_SECONDS), MAX_RETRY_SECONDS)
            else:
                if retry_seconds:
                    log.info("The database is back.")
                retry_seconds = 0
                self.commits += 1
                finished = batch

            # Asked first: once the event loop is awake, the two threads would take turns at the interpreter.
            needs_upkeep = self._needs_upkeep()
            self._finish(finished)
            if needs_upkeep:
                self._upkeep()
            elif BUSY_BATCH <= len(batch) < MAX_BATCH:
                time.sleep(BUSY_PAUSE_SECONDS)

    def _next_batch(self, max_delay: float) -> list[Write]:
        """Waits up to `max_delay` for an urgent write. Empty only once the writer is closing."""
        with self._lock:
            while not self._is_urgent:
                self._changed.wait(max_delay)
                if self._queue:
                    break
                while not self._queue and not self._is_closing:
                    self._is_idle = True
                    self._changed.wait()
            size = min(len(self._queue), MAX_BATCH)
            batch = [self._queue.popleft() for _ in range(size)]
            self._is_urgent = bool(self._queue) or self._is_closing
            return batch

    def _commit(self, batch: list[Write], *, with_savepoints: bool = False) -> None:
        """Gives each write its value or its error. Raises StorageError if the database is unavailable."""
        is_committing = False
        try:
            with self._transaction(_locks_of(batch)) as connection:
                for write in batch:
                    if with_savepoints:
                        _run_in_savepoint(write, connection)
                    else:
                        write.value = write.job(connection)
                        write.error = None
                flush(connection)
                is_committing = True
        except StorageError:
            for write in batch:
                if is_committing and not write.error:
                    write.may_be_committed = True
            raise
        except Exception as error:
            if len(batch) > 1 and not with_savepoints:
                # One job has spoilt the batch. Savepoints are slow, so they are used only now.
                self._commit(batch, with_savepoints=True)
                return
            for write in batch:
                write.error = error

    @contextmanager
    def _transaction(self, locks: Locks) -> Iterator[sa.Connection]:
        """The connection is kept until something fails. SQLite empties its cache whenever another one has written."""
        try:
            if self._connection is None:
                self._connection = self._engine.connect()
            begin(self._connection, writes=True, locks=locks)
            yield self._connection
            self._connection.commit()
        except Exception as error:
            self._disconnect()
            if isinstance(error, sa.exc.DBAPIError):
                raise_if_outage(self._engine, error)
            raise

    def _disconnect(self) -> None:
        """This rolls back."""
        connection = self._connection
        self._connection = None
        if connection:
            with suppress(sa.exc.DBAPIError):
                connection.close()

    def _fail_unless_retried(self, batch: list[Write], outage: StorageError) -> list[Write]:
        """Returns the failed writes. The queued ones fail too, or each batch would wait for the same timeout."""
        failed = []
        with self._lock:
            waiting = [*batch, *self._queue]
            self._queue = deque()
            for write in waiting:
                if write.is_retried and not self._is_closing:
                    self._queue.append(write)
                else:
                    failed.append(write)
            self._is_urgent = self._is_closing

        for write in failed:
            if write.may_be_committed:
                write.error = CommitInDoubt(outage.message, write.value)
            else:
                write.error = StorageError(outage.message)
        lost = sum(write.is_retried for write in failed)
        if lost:
            log.error("%d records were not stored: the database was still unavailable at shutdown.", lost)
        return failed

    def _finish(self, writes: list[Write]) -> None:
        """Answers the waiters. Each event loop is woken only once."""
        with self._lock:
            self.backlog -= sum([write.weight for write in writes])
        by_loop: defaultdict[asyncio.AbstractEventLoop, list[Write]] = defaultdict(list)
        for write in writes:
            if write.error and write.is_retried:
                _review_error_of_retried(write)
            if isinstance(write.waiter, asyncio.Future):
                by_loop[write.waiter.get_loop()].append(write)
            elif write.waiter:
                _answer_waiters([write])
        for loop, awaited in by_loop.items():
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_answer_waiters, awaited)


def _locks_of(batch: list[Write]) -> Locks:
    locks: set[str] = set()
    for write in batch:
        if write.locks is None:
            return None
        locks.update(write.locks)
    return locks


def _run_in_savepoint(write: Write, connection: sa.Connection) -> None:
    try:
        with connection.begin_nested():
            try:
                value = write.job(connection)
            finally:
                flush(connection)  # Or the error of a statement that it enqueued would hit the next job.
    except Exception as error:
        if is_outage(connection.engine, error):
            raise
        write.value = None
        write.error = error
    else:
        write.value = value
        write.error = None


def _review_error_of_retried(write: Write) -> None:
    """Nobody may be waiting for such a write, so its error is logged here."""
    if write.may_be_committed and isinstance(write.error, sa.exc.IntegrityError):
        write.error = None  # The row exists because the commit that seemed to fail had stored it.
    elif not isinstance(write.error, StorageError):
        log.error("A record could not be stored.", exc_info=write.error)


def _answer_waiters(writes: list[Write]) -> None:
    for write in writes:
        if not write.waiter or write.waiter.done():  # Its waiter was cancelled or timed out. The write still stands.
            continue
        if write.error:
            write.waiter.set_exception(write.error)
        else:
            write.waiter.set_result(write.value)
