import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from counterfoil.errors import Problem, StorageError
from counterfoil.home import Home
from counterfoil.ledger.store import record_change
from counterfoil.receipts.keys import new_document
from counterfoil.storage import keyring
from counterfoil.storage.database import Database
from counterfoil.storage.migrate import MIGRATIONS, known_revisions
from counterfoil.storage.tables import Row, changes, throttles


def change(target):
    def job(connection):
        record_change(connection, "test", "write", target)
        if target == "bad":
            raise ValueError(target)

    return job


def targets(database):
    return database.read_now(lambda connection: connection.scalars(sa.select(changes.c.target).order_by("id")).all())


def test_the_migrations_build_exactly_the_models(database):
    def differences(connection):
        return compare_metadata(
            MigrationContext.configure(connection, opts={"compare_type": same_but_collation}), Row.metadata
        )

    def same_but_collation(context, stored, model, stored_type, model_type):
        return False if getattr(stored_type, "collation", None) == "C" else None

    assert database.read_now(differences) == []
    assert [script.revision for script in ScriptDirectory(str(MIGRATIONS)).walk_revisions()] == known_revisions()[::-1]


def test_text_sorts_by_bytes_and_json_keeps_a_nul(database):
    for target in ("z", "aa", "B"):
        database.write_now(partial(record_change, actor="a\0", operation="", target=target, after={"nul": "\0"}))
    query = sa.select(changes.c.target, changes.c.after).where(changes.c.actor == "a\0").order_by(changes.c.target)
    assert database.read_now(lambda c: c.execute(query).all()) == [(each, {"nul": "\0"}) for each in ("B", "aa", "z")]


def test_a_database_from_a_newer_version_is_left_alone(database, home):
    database.write_now(lambda connection: connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(StorageError, match="newer Counterfoil"):
        Database(home)


def test_a_file_that_is_no_database_is_named_and_kept(tmp_path):
    Home(tmp_path).database.write_text("precious " * 100)
    with pytest.raises(StorageError, match="not a database"):
        Database(Home(tmp_path))
    assert Home(tmp_path).database.read_text() == "precious " * 100


@pytest.mark.anyio
async def test_a_failing_job_takes_nothing_else_in_its_batch_with_it(database):
    def breaks_a_constraint(connection):
        connection.execute(changes.insert(), {"id": "no other column"})

    release = threading.Event()
    database.write_behind(lambda _: release.wait())
    jobs = [change("first"), change("bad"), breaks_a_constraint, change("last")]
    writes = asyncio.gather(*map(database.write, jobs), return_exceptions=True)
    await asyncio.sleep(0)
    release.set()
    assert list(map(type, await writes)) == [type(None), ValueError, sa.exc.IntegrityError, type(None)]
    assert targets(database) == ["first", "last"]


@pytest.mark.anyio
async def test_what_is_written_behind_keeps_its_order_and_is_flushed(home):
    with closing(Database(home)) as database:
        for number in range(300):
            database.write_behind(change(str(number)), (), size=25_000, may_delay=True)
        assert 0 < database.backlog <= 900
        await database.catch_up(30)
        assert database.backlog == 0
        database.write_behind(change("300"), may_delay=True)
    with closing(Database(home)) as database:
        assert targets(database) == list(map(str, range(301)))


@pytest.mark.parametrize("locks", [(None, None), (None, ["a"]), (["a", "b"], ["b", "a"])])
def test_writes_that_share_a_lock_never_overlap(database, home, locks):
    def add_one(connection):
        count = connection.scalar(sa.select(throttles.c.attempts))
        connection.execute(throttles.update(), {"attempts": count + 1})

    row = {"key": "", "attempts": 0, "expires_at": sa.func.now()}
    database.write_now(lambda connection: connection.execute(throttles.insert().values(row)))
    with closing(Database(home)) as other, ThreadPoolExecutor() as pool:
        list(pool.map(lambda node, own: [node.write_now(add_one, own) for _ in range(50)], (database, other), locks))
    assert database.read_now(lambda connection: connection.scalar(sa.select(throttles.c.attempts))) == 100


def test_a_read_sees_one_moment(database):
    def twice(connection):
        count = sa.select(sa.func.count()).select_from(changes)
        before = connection.scalar(count)
        database.write_now(change("meanwhile"))
        return before, connection.scalar(count)

    assert database.read_now(twice) == (0, 0)
    assert targets(database) == ["meanwhile"]


def test_a_database_opens_only_with_its_own_keys(database, home, tmp_path):
    original = home.keys.read_text()
    home.keys.rename(elsewhere := tmp_path / "secret")
    faults = {
        r"keys\.json is missing": home,
        "other keys than COUNTERFOIL_KEYS": replace(home, keys_text=new_document()),
        "COUNTERFOIL_KEYS is not a file of keys": replace(home, keys_text=original.replace('"d":', '"lost":')),
        "nowhere cannot be read": replace(home, keys_file=tmp_path / "nowhere"),
    }
    for message, faulty in faults.items():
        with pytest.raises(Problem, match=message):
            Database(faulty)
    for given in (replace(home, keys_file=elsewhere), replace(home, keys_text=original)):
        with closing(Database(given)) as opened:
            assert opened.keys.jwks == database.keys.jwks
    assert not home.keys.exists()


def test_a_rotation_reaches_other_nodes_and_is_stored_encrypted(database, home):
    with closing(Database(home)) as other:
        old, new = database.write_now(keyring.rotate)
        assert [key["kid"] for key in database.keys.describe()] == [old]
        other.read_now(keyring.refresh)
        assert [key["kid"] for key in other.keys.describe()] == [new, old]
        assert ["d" in key["jwk"] for key in other.keys.signing] == [True, False]
    assert new not in database.read_now(lambda connection: connection.exec_driver_sql("SELECT * FROM keyring").one())[1]
