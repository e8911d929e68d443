"""The database as the event loop sees it. Nothing here blocks the loop."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from counterfoil.errors import StorageError
from counterfoil.home import Home
from counterfoil.storage.engine import create_engine, transaction
from counterfoil.storage.keyring import open_keys
from counterfoil.storage.migrate import migrate, require_database
from counterfoil.storage.writer import Job, Locks, Write, Writer

_T = TypeVar("_T")
_BYTES_PER_RECORD = 10_000  # a larger record counts as several, so that the backlog bounds memory too


class Database:
    def __init__(self, home: Home) -> None:
        """Creates and migrates it as needed. This blocks."""
        self.engine = create_engine(home)
        try:
            home.create()
            with home.locked():
                migrate(self.engine)
            self.keys = open_keys(self.engine, home)
        except BaseException:
            self.engine.dispose()
            raise
        self.engine.update_execution_options(keys=self.keys)
        self._writer = Writer(self.engine)
        self._readers = ThreadPoolExecutor(8, "counterfoil-reader")

    @classmethod
    def existing(cls, home: Home) -> "Database":
        require_database(home)
        return cls(home)

    @property
    def backlog(self) -> int:
        """How many records are waiting to be written behind their answers."""
        return self._writer.backlog

    def read_now(self, job: Job[_T], *, patient: bool = True) -> _T:
        with transaction(self.engine, writes=False, patient=patient) as connection:
            return job(connection)

    def write_now(self, job: Job[_T], locks: Locks = None) -> _T:
        waiter: Future[_T] = Future()
        self._writer.submit(Write(job, locks, waiter))
        return waiter.result()

    async def read(self, job: Job[_T], *, patient: bool = False) -> _T:
        """Only a `patient` one waits for a server that has gone silent, as it may over a long query."""
        return await asyncio.wrap_future(self._readers.submit(self.read_now, job, patient=patient))

    async def write(self, job: Job[_T], locks: Locks = None) -> _T:
        """Returns once the job is durable. Raises StorageError, or its kind CommitInDoubt."""
        waiter: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self._writer.submit(Write(job, locks, waiter))
        return await waiter

    def write_behind(self, job: Job[object], locks: Locks = None, *, size: int = 0, lingers: bool = False) -> None:
        """Writes without being waited for, and keeps trying while the database is away."""
        self._writer.submit(Write(job, locks, weight=1 + size // _BYTES_PER_RECORD), lingers=lingers)

    async def write_insisting(self, job: Job[_T], seconds: float, locks: Locks = None, *, size: int = 0) -> _T | None:
        """None unless the job is durable in time. Through an outage it goes on being tried."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[_T | None] = loop.create_future()
        timer = loop.call_later(seconds, lambda: None if waiter.done() else waiter.set_result(None))
        try:
            self._writer.submit(Write(job, locks, waiter, weight=1 + size // _BYTES_PER_RECORD))
            return await waiter
        except Exception:  # the writer has logged it
            return None
        finally:
            timer.cancel()

    async def catch_up(self, seconds: float = 2) -> None:
        """Waits for what was written behind, so that a reader sees the calls that it has had answers to."""
        if self.backlog:
            with suppress(StorageError, TimeoutError):
                await asyncio.wait_for(self.write(lambda _: None, ()), seconds)

    def close(self) -> None:
        self._writer.close()
        self._readers.shutdown(cancel_futures=True)
        self.engine.dispose()


class ReadLane:
    """For a read that many callers make at once, so that a lock on its table leaves threads free for the rest."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._room = asyncio.Semaphore(2)
        self._fault: StorageError | None = None

    async def read(self, job: Job[_T]) -> _T:
        """All that are waiting fail with the first, or each would sit out the same timeout in turn."""
        earlier = self._fault
        async with self._room:
            if self._fault and self._fault is not earlier:
                raise StorageError(self._fault.message)
            try:
                return await self._database.read(job)
            except StorageError as fault:
                self._fault = StorageError(fault.message)
                raise
