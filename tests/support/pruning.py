"""Prunes a stopped gateway's home as if days had passed."""

import asyncio
from contextlib import closing, contextmanager
from datetime import timedelta

import pytest

from counterfoil.ledger.audit import audit
from counterfoil.ledger.sealing import seal_all
from counterfoil.retention import store
from counterfoil.retention.pruning import prune
from counterfoil.storage.database import Database
from counterfoil.util import clock

DAY = timedelta(days=1)


@contextmanager
def days_later(days, at_once=2):
    now = clock.now
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clock, "now", lambda: now() + days * DAY)
        patch.setattr(store, "RECORDS_AT_ONCE", at_once)
        yield


def prune_home(home, days, lookups=DAY, actions=DAY, nodes=1, at_once=2):
    async def on_each(databases):
        await asyncio.gather(*(database.purge(store.drop_expired) for database in databases))
        await asyncio.gather(*(prune(database, lookups, actions) for database in databases))

    databases = [Database(home) for _ in range(nodes)]
    try:
        with days_later(days, at_once):
            asyncio.run(on_each(databases))
            seal_all(databases[0])
    finally:
        for database in databases:
            database.close()


def audited(home, checkpoint=None):
    with closing(Database(home)) as database:
        return database.read_now(lambda connection: audit(connection, checkpoint, lambda _: None))
