import sqlite3
import threading
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy.schema import CreateTable

from counterfoil.errors import Problem, StorageError
from counterfoil.home import Home
from counterfoil.ledger.changes import record_change
from counterfoil.receipts.keys import Keys
from counterfoil.storage.database import Database
from counterfoil.storage.engine import create_engine
from counterfoil.storage.migrate import MIGRATIONS, known_revisions
from counterfoil.storage.tables import Row, changes
from counterfoil.storage.writer import Writer


@pytest.fixture
def home(tmp_path):
    Database(Home(tmp_path)).close()
    return Home(tmp_path)


def test_the_migrations_build_exactly_the_models(home):
    with create_engine(home).connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Row.metadata) == []
    assert [script.revision for script in ScriptDirectory(str(MIGRATIONS)).walk_revisions()] == known_revisions()[::-1]


def test_the_tables_are_valid_postgresql_without_jsonb():
    dialect = sa.dialects.registry.load("postgresql")()
    for table in Row.metadata.sorted_tables:
        assert "JSONB" not in str(CreateTable(table).compile(dialect=dialect))  # it would refuse a NUL


def test_a_database_from_a_newer_version_is_left_alone(home):
    with closing(sqlite3.connect(home.database)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StorageError, match="newer Counterfoil"):
        Database(home)


def test_a_file_that_is_no_database_is_named_and_kept(tmp_path):
    Home(tmp_path).database.write_text("precious " * 100)
    with pytest.raises(StorageError, match="not a database"):
        Database(Home(tmp_path))
    assert Home(tmp_path).database.read_text() == "precious " * 100


def test_a_failing_job_takes_nothing_else_in_its_batch_with_it(home):
    def job(target):
        def run(connection):
            record_change(connection, "test", "write", target)
            if target == "bad":
                raise ValueError(target)

        return run

    engine, release = create_engine(home).execution_options(keys=Keys(home)), threading.Event()
    with closing(Writer(engine)) as writer:
        writer.submit(lambda _: release.wait())
        futures = [writer.submit(job(target)) for target in ("first", "bad", "last")]
        release.set()
        assert [type(future.exception()) for future in futures] == [type(None), ValueError, type(None)]
    with engine.connect() as connection:
        assert sorted(connection.scalars(sa.select(changes.c.target))) == ["first", "last"]


def test_a_database_is_not_given_new_keys_behind_its_owners_back(home):
    with closing(Database(home)) as database:
        database.write_now(lambda connection: record_change(connection, "test", "write", "x"))
    home.keys.unlink()
    with pytest.raises(Problem, match=r"keys\.json is missing"):
        Database(home)
