"""One thread that makes every write, committing whatever has queued up together."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import sqlalchemy as sa

from counterfoil.errors import StorageError
from counterfoil.storage.engine import transaction

_T = TypeVar("_T")
Job = Callable[[sa.Connection], _T]
"""Runs inside a transaction. It may be rolled back and run again, so it must touch nothing but the database."""

_LARGEST_BATCH = 256
_Queued = tuple[Job[Any], Future[Any]]


class Writer:
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._queue: queue.SimpleQueue[_Queued | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="counterfoil-writer", daemon=True)
        self._thread.start()

    def submit(self, job: Job[_T]) -> Future[_T]:
        """The future resolves once the job is committed, or has failed and left nothing behind."""
        future: Future[_T] = Future()
        future.set_running_or_notify_cancel()  # a waiter that goes away does not take its write back
        self._queue.put((job, future))
        return future

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            batch = [self._queue.get()]
            with suppress(queue.Empty):
                while len(batch) < _LARGEST_BATCH:
                    batch.append(self._queue.get_nowait())
            if jobs := [queued for queued in batch if queued]:
                self._commit(jobs)
            if None in batch:
                return

    def _commit(self, jobs: list[_Queued], *, isolate: bool = False) -> None:
        """Savepoints are slow, so they are used only after one job has spoilt the batch."""
        try:
            with transaction(self._engine, writes=True) as connection:
                outcomes = [_isolated(job, connection) if isolate else (job(connection), None) for job, _ in jobs]
        except Exception as error:
            if len(jobs) > 1 and not isolate and not isinstance(error, StorageError):
                self._commit(jobs, isolate=True)
                return
            outcomes = [(None, error)] * len(jobs)
        for (_, future), (value, failure) in zip(jobs, outcomes, strict=True):
            if failure is None:
                future.set_result(value)
            else:
                future.set_exception(failure)


def _isolated(job: Job[_T], connection: sa.Connection) -> tuple[_T | None, Exception | None]:
    try:
        with connection.begin_nested():
            return job(connection), None
    except sa.exc.OperationalError:
        raise  # the database's fault, not this job's
    except Exception as error:
        return None, error
