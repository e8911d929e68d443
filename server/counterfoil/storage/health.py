"""Whether the database takes writes. Only a write can show that: a full or read-only database still answers reads."""

import asyncio
import secrets
import time
from functools import partial

import sqlalchemy as sa

from counterfoil.errors import StorageError
from counterfoil.storage.tables import rounds
from counterfoil.storage.writer import Write, Writer
from counterfoil.util import clock

_WAIT_SECONDS = 2
_REUSE_SECONDS = 0.5  # anyone may ask for /readyz, and must not be able to flood the database through it
_RECOVERY_BYTES = 128 * 1024  # more than an action's records, so that a nearly full disk does not pass


class Health:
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
        await asyncio.wait([probe], timeout=_WAIT_SECONDS)
        if probe.done():
            return probe.result() and not self._has_failed()
        is_queue_moving = self._writer.commits > commits_before  # then the database is only busy
        return is_queue_moving and not self._has_failed()

    def _has_failed(self) -> bool:
        return self._writer.failures > self._past_failures

    def _recent_probe(self) -> asyncio.Task[bool]:
        is_old = time.monotonic() - self._probed_at >= _REUSE_SECONDS
        if self._probe is None or (self._probe.done() and is_old):
            self._probe = asyncio.create_task(self._write_probe())
        return self._probe

    async def _write_probe(self) -> bool:
        failures = self._writer.failures
        size = _RECOVERY_BYTES if self._has_failed() else 0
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
