"""Enqueued statements behave as if each had run at once, on either database."""

import asyncio
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta, timezone
from functools import partial

import pytest
import sqlalchemy as sa

from counterfoil.errors import StorageError
from counterfoil.home import Home
from counterfoil.storage.database import Database
from counterfoil.storage.drivers import postgresql
from counterfoil.storage.prepared import prepare, prepare_insert
from counterfoil.storage.tables import throttles
from counterfoil.util import clock

pytestmark = pytest.mark.slow

INSERT = prepare_insert(throttles)
THIS = throttles.c.key == sa.bindparam("which")
FIND = prepare(sa.select(throttles.c.key).where(THIS))
UPDATE = prepare(throttles.update().where(THIS), "attempts")
END = "pg_terminate_backend(pg_backend_pid())::text"
ECHO = prepare(sa.select(sa.bindparam("text", type_=sa.String())))


def add(connection, key):
    INSERT.enqueue(connection, {"key": key, "attempts": 0, "expires_at": clock.now()})


def keys(connection):
    return sorted(connection.scalars(sa.select(throttles.c.key)))


def test_every_kind_of_statement_sees_what_was_enqueued_before_it(database):
    def job(connection):
        add(connection, "é\"'$1%s\\")
        found = FIND.fetch_text(connection, {"which": "é\"'$1%s\\"})
        add(connection, "b")
        changed = [UPDATE.execute(connection, {"which": key, "attempts": 1}) for key in ("b", "nobody")]
        add(connection, "c")
        return found, changed, len(keys(connection))

    assert database.write_now(job) == ([("é\"'$1%s\\",)], [1, 0], 3)


@pytest.mark.parametrize(
    "time", [datetime(2027, 1, 2, tzinfo=UTC), datetime(2027, 1, 2, 1, 4, 5, 60, tzinfo=timezone(timedelta(hours=2)))]
)
def test_a_time_is_stored_as_any_other_statement_would_store_it(database, time):
    def job(connection):
        INSERT.enqueue(connection, {"key": "a", "attempts": 0, "expires_at": time})
        return connection.scalar(sa.select(throttles.c.expires_at).where(throttles.c.expires_at == time))

    assert database.write_now(job) == time


@pytest.mark.anyio
async def test_an_enqueued_statement_fails_its_own_job_and_no_other(database):
    def gives_up(connection):
        add(connection, "never")
        raise ValueError

    release = threading.Event()
    database.write_behind(lambda _: release.wait())
    jobs = [partial(add, key="a"), partial(add, key="a"), keys, gives_up, partial(add, key="b"), partial(add, key="b")]
    writes = asyncio.gather(*map(database.write, jobs), return_exceptions=True)
    await asyncio.sleep(0)
    release.set()
    kinds = [type(None), sa.exc.IntegrityError, list, ValueError, type(None), sa.exc.IntegrityError]
    assert list(map(type, await writes)) == kinds
    for job, error in ((jobs[0], sa.exc.IntegrityError), (gives_up, ValueError)):  # and with no batch around it
        with pytest.raises(error):
            await database.write(job)
    await database.write(partial(add, key="c"))
    assert await database.read(keys) == ["a", "b", "c"]


def test_more_than_a_socket_holds_goes_both_ways_at_once(database):
    def job(connection):
        for _ in range(30):
            ECHO.enqueue(connection, {"text": "x" * 1_000_000})
        return ECHO.fetch_text(connection, {"text": "last"})

    assert database.write_now(job) == [("last",)]


@pytest.fixture
def on_postgresql(postgres, tmp_path):
    url = postgres.new_database()
    postgres.sql("postgres", f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = off")
    with closing(Database(Home(tmp_path, url))) as database:
        yield database


def test_a_write_is_durable_whatever_the_servers_default(on_postgresql):
    def setting(connection):
        return connection.exec_driver_sql("SHOW synchronous_commit").scalar()

    assert (on_postgresql.read_now(setting), on_postgresql.write_now(setting)) == ("off", "on")


def test_a_silent_server_fails_all_but_a_read_with_no_timeout(on_postgresql, monkeypatch):
    monkeypatch.setattr(postgresql, "MAX_SILENT_SECONDS", 1)
    stall = prepare(sa.select(sa.text("pg_sleep(1.5)::text")))
    assert on_postgresql.read_now(partial(stall.fetch_text, values={})) == [("",)]
    with pytest.raises(StorageError, match="has not answered"):
        asyncio.run(on_postgresql.read(partial(stall.fetch_text, values={})))
    with pytest.raises(StorageError, match="has not answered"):
        on_postgresql.write_now(lambda connection: (add(connection, "lost"), stall.fetch_text(connection, {})))
    on_postgresql.write_now(partial(add, key="later"))
    assert on_postgresql.read_now(keys) == ["later"]


@pytest.mark.anyio
@pytest.mark.parametrize("is_enqueued", [True, False])
async def test_a_kept_write_outlives_a_connection_that_ends_while_its_batch_is_taken_apart(on_postgresql, is_enqueued):
    ends = [sa.select(sa.text(END))]

    def kept(connection):
        add(connection, "kept")
        if ends:
            prepare(ends.pop()).enqueue(connection, {}) if is_enqueued else connection.execute(ends.pop())

    release = threading.Event()
    on_postgresql.write_behind(lambda _: release.wait())
    on_postgresql.write_behind(lambda _: 1 / 0)
    on_postgresql.write_behind(kept)
    release.set()
    await on_postgresql.write_with_retry(lambda _: None, 30)
    assert (ends, on_postgresql.read_now(keys)) == ([], ["kept"])


def test_a_connection_that_ends_inside_a_pipeline_is_an_outage(on_postgresql):
    end = prepare(sa.select(sa.text(END)))

    def job(connection):
        add(connection, "before"), end.enqueue(connection, {}), add(connection, "after")

    with pytest.raises(StorageError) as caught:
        on_postgresql.write_now(job)
    assert type(caught.value) is StorageError  # not in doubt, since no commit was sent
    on_postgresql.write_now(partial(add, key="later"))
    assert on_postgresql.read_now(keys) == ["later"]
