"""The database as the event loop sees it. Nothing here blocks the loop."""

import asyncio
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import sqlalchemy as sa

from counterfoil.errors import Problem, StorageError
from counterfoil.home import Home
from counterfoil.receipts.keys import Keys
from counterfoil.storage.engine import create_engine, transaction
from counterfoil.storage.migrate import migrate
from counterfoil.storage.tables import ledger
from counterfoil.storage.writer import Job, Writer

_T = TypeVar("_T")
_MOST_BEHIND = 10_000
log = logging.getLogger(__name__)


class Database:
    def __init__(self, home: Home) -> None:
        """Creates and migrates it as needed. This blocks."""
        self._engine = create_engine(home)
        home.create()
        with home.locked():
            migrate(self._engine)
        if not home.keys.exists() and self.read_now(lambda c: c.scalar(sa.select(ledger.c.id).limit(1))):
            raise Problem(
                "invalid_home", f"{home.keys} is missing, and the database needs it. Restore it from a backup."
            )
        self.keys = Keys(home)
        self._engine.update_execution_options(keys=self.keys)
        self._writer = Writer(self._engine)
        self._readers = ThreadPoolExecutor(4, "counterfoil-reader")
        self._behind: set[asyncio.Task[None]] = set()

    @property
    def backlog(self) -> int:
        """How many records are waiting to be written behind their answers."""
        return len(self._behind)

    def read_now(self, job: Job[_T]) -> _T:
        with transaction(self._engine, writes=False) as connection:
            return job(connection)

    def write_now(self, job: Job[_T]) -> _T:
        return self._writer.submit(job).result()

    async def read(self, job: Job[_T]) -> _T:
        return await asyncio.wrap_future(self._readers.submit(self.read_now, job))

    async def write(self, job: Job[_T]) -> _T:
        """Returns once the job is durable."""
        return await asyncio.wrap_future(self._writer.submit(job))

    def write_behind(self, job: Job[object]) -> None:
        """Writes without being waited for, and keeps trying while the database is away."""
        if len(self._behind) < _MOST_BEHIND:
            self._start(job)
        else:
            log.error("A trace was dropped: %d are already waiting for the database.", _MOST_BEHIND)

    async def write_insisting(self, job: Job[object], seconds: float) -> bool:
        """Returns whether the job was durable in time. If not, it goes on being tried."""
        task = self._start(job)
        await asyncio.wait([task], timeout=seconds)
        return task.done() and not task.cancelled() and not task.exception()

    async def catch_up(self, seconds: float = 2) -> None:
        """Waits for what was written behind, so that a reader sees the calls that it has had answers to."""
        if self._behind:
            await asyncio.wait(self._behind, timeout=seconds)

    def close(self) -> None:
        self._writer.close()
        self._readers.shutdown()
        self._engine.dispose()

    def _start(self, job: Job[object]) -> asyncio.Task[None]:
        # Queued now, and not when the task first runs, so that it goes before whatever the answer sets off.
        task = asyncio.create_task(self._insist(job, self._writer.submit(job)))
        self._behind.add(task)
        task.add_done_callback(self._written)
        return task

    async def _insist(self, job: Job[object], attempt: Future[object]) -> None:
        delay = 0.1
        while True:
            with suppress(StorageError):
                await asyncio.wrap_future(attempt)
                return
            await asyncio.sleep(delay)
            attempt, delay = self._writer.submit(job), min(delay * 2, 2)

    def _written(self, task: asyncio.Task[None]) -> None:
        self._behind.discard(task)
        if task.cancelled():
            log.error("A record was not stored: the database was still unavailable at shutdown.")
        elif error := task.exception():
            log.error("A record could not be stored.", exc_info=error)
