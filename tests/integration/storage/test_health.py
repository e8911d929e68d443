import asyncio
import threading

import pytest
import sqlalchemy as sa

from counterfoil.errors import StorageError
from counterfoil.ledger.store import record_change
from counterfoil.storage import database as database_module

pytestmark = pytest.mark.anyio


def write_large(connection):
    record_change(connection, "test", "write", "large", after={"text": "x" * 50_000})


@pytest.fixture
def no_reuse(monkeypatch):
    monkeypatch.setattr(database_module, "PROBE_REUSE_SECONDS", 0)


def on_every_connection(database, pragma):
    """Returns a function that leaves connections made from then on alone."""

    def apply(connection, _):
        connection.execute(f"PRAGMA {pragma}")

    sa.event.listen(database.engine, "connect", apply)
    database.engine.dispose()
    return lambda: sa.event.remove(database.engine, "connect", apply)


async def test_many_callers_share_one_probe(database):
    inserts = []

    @sa.event.listens_for(database.engine, "before_cursor_execute")
    def note(connection, cursor, statement, *_):
        if statement.startswith("INSERT"):
            inserts.append(statement)

    assert all(await asyncio.gather(*(database.is_writable() for _ in range(50))))
    assert len(inserts) == 1


async def test_a_long_queue_that_moves_is_no_outage(database):
    first, last = threading.Event(), threading.Event()
    for job in (lambda _: first.wait(), *[lambda _: None] * 300, lambda _: last.wait()):
        database.write_behind(job, ())
    try:
        asking = asyncio.create_task(database.is_writable())
        await asyncio.sleep(0)
        first.set()
        assert await asking
        assert not await database.is_writable(), "now it stands still"
    finally:
        last.set()


@pytest.mark.sqlite
@pytest.mark.usefixtures("no_reuse")
async def test_room_for_a_small_write_is_not_enough_after_a_failure(database):
    pages = database.read_now(lambda connection: connection.exec_driver_sql("PRAGMA page_count").scalar())
    on_every_connection(database, f"max_page_count={pages + 2}")
    assert await database.is_writable()
    with pytest.raises(StorageError, match="full"):
        await database.write(write_large)
    assert [await database.is_writable() for _ in range(3)] == [False] * 3


@pytest.mark.sqlite
@pytest.mark.usefixtures("no_reuse")
async def test_connections_that_were_opened_read_only_are_replaced(database):
    """SQLite opens a file that it may not write as read-only, and such a connection stays so."""
    make_writable = on_every_connection(database, "query_only=ON")
    assert not await database.is_writable()
    database.read_now(lambda _: None)  # which leaves such a connection in the pool
    make_writable()
    await database.is_writable()
    assert await database.is_writable()
    await database.write(write_large)
