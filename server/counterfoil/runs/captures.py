"""Spares most look-ups the query for a run that captures them.

What a node has learnt stands for a moment, and the opening of such a run takes as long, so no node misses a call.
"""

import asyncio
from functools import partial

import sqlalchemy as sa

from counterfoil.recent import Recent
from counterfoil.storage.database import Database
from counterfoil.storage.prepared import prepare
from counterfoil.storage.tables import runs

_STANDS_SECONDS = 0.05
_CAPTURING = sa.exists().where(runs.c.client == sa.bindparam("client"), runs.c.capturing >= sa.text("''"))
_ANY = prepare(sa.select(sa.text("'yes'")).where(_CAPTURING))


class Captures:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._learnt = Recent(_STANDS_SECONDS, self._look_up)

    async def has_any(self, client: str) -> bool:
        return await self._learnt.get(client)

    async def _look_up(self, client: str) -> bool:
        return bool(await self._database.read(partial(_ANY.texts, values={"client": client})))


async def until_all_nodes_know() -> None:
    await asyncio.sleep(_STANDS_SECONDS * 1.1)
