"""Spares most look-ups the query for a run that captures them.

What a node has learnt stands for a moment, and the opening of such a run takes as long, so no node misses a call.
"""

import asyncio
import time
from functools import partial

import sqlalchemy as sa

from counterfoil.storage.database import Database
from counterfoil.storage.prepared import prepare
from counterfoil.storage.tables import runs

_STANDS_SECONDS = 0.05
_CAPTURING = sa.exists().where(runs.c.client == sa.bindparam("client"), runs.c.capturing >= sa.text("''"))
_ANY = prepare(sa.select(sa.text("'yes'")).where(_CAPTURING))


class Captures:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._learnt: dict[str, asyncio.Task[object]] = {}
        self._until = 0.0

    async def has_any(self, client: str) -> bool:
        if (now := time.monotonic()) >= self._until:
            self._learnt, self._until = {}, now + _STANDS_SECONDS
        if not (query := self._learnt.get(client)):
            job = partial(_ANY.texts, values={"client": client})
            query = self._learnt[client] = asyncio.create_task(self._database.read(job))
        return bool(query.result() if query.done() else await asyncio.shield(query))


async def until_all_nodes_know() -> None:
    await asyncio.sleep(_STANDS_SECONDS * 1.1)
