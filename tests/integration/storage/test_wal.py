"""SQLite's own files: no checkpoint can lose a commit, and nothing that was deleted stays in them."""

import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial

import pytest
import sqlalchemy as sa

from counterfoil.storage.database import Database
from counterfoil.storage.drivers.sqlite import WAL_BYTES

pytestmark = [pytest.mark.sqlite, pytest.mark.slow]

WRITER = """
import sys
from pathlib import Path
from counterfoil.home import Home
from counterfoil.storage.database import Database

database = Database(Home(Path(sys.argv[1])))
for number in range(150):
    row = (f"{sys.argv[2]}-{number}", "x" * 60_000)
    database.write_now(lambda connection: connection.exec_driver_sql("INSERT INTO notes VALUES (?, ?)", row))
database.close()
"""


def execute(database, statement, *values):
    database.write_now(lambda connection: connection.exec_driver_sql(statement, values).close())


def on_disk(home):
    """Read by another process: closing one of these files here would drop this process's locks on it."""
    return subprocess.run(["cat", *home.path.glob("counterfoil.db*")], capture_output=True, check=True).stdout


def wal_size(home):
    return home.database.with_name("counterfoil.db-wal").stat().st_size


def can_write(home):
    with closing(sqlite3.connect(home.database, timeout=0)) as other:
        try:
            other.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return False
    return True


@pytest.fixture
def notes(database):
    execute(database, "CREATE TABLE notes (id TEXT PRIMARY KEY, text TEXT)")
    return database


def test_every_connection_syncs_to_the_drive_and_makes_no_checkpoint_of_its_own(database):
    def read(connection, name):
        return connection.exec_driver_sql(f"PRAGMA {name}").scalar()

    wanted = {"synchronous": 2, "fullfsync": 1, "checkpoint_fullfsync": 1, "wal_autocheckpoint": 0}
    assert {name: database.write_now(partial(read, name=name)) for name in wanted} == wanted


@pytest.mark.anyio
async def test_nobody_can_write_during_a_checkpoint_and_the_wal_stays_small(notes, home):
    could_write = []

    @sa.event.listens_for(notes.engine, "before_cursor_execute")
    def try_to_write(connection, cursor, statement, *_):
        if "wal_checkpoint" in statement:
            could_write.append(can_write(home))

    for number in range(60):
        execute(notes, "INSERT INTO notes VALUES (?, ?)", str(number), "x" * 250_000)
        assert wal_size(home) < WAL_BYTES + 500_000
    assert len(could_write) >= 3
    await notes.purge(lambda _: False)
    assert set(could_write) == {False}


def test_several_processes_lose_no_commit(notes, home):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, home.path, name]) for name in "abc"]
    assert [writer.wait(120) for writer in writers] == [0, 0, 0]
    with closing(sqlite3.connect(home.database)) as reader:
        assert reader.execute("SELECT count(*) FROM notes").fetchone() == (450,)
        assert reader.execute("PRAGMA integrity_check").fetchone() == ("ok",)


@pytest.mark.anyio
@pytest.mark.parametrize("seed", range(3))
async def test_deleted_and_replaced_text_leaves_the_files(notes, home, seed):
    """Rows of all sizes, in no order, so that SQLite moves them between pages before they go."""
    chance = random.Random(seed)
    numbers = list(range(600))
    chance.shuffle(numbers)

    def fill(connection):
        for number in numbers:
            word = "dropped " if number % 3 else "kept "
            text = word * chance.choice([2, 10, 40, 200, 3000])
            connection.exec_driver_sql("INSERT INTO notes VALUES (?, ?)", (str(number), text))

    def drop(connection):
        connection.exec_driver_sql("DELETE FROM notes WHERE id % 3 = 1")
        connection.exec_driver_sql("UPDATE notes SET text = NULL WHERE id % 3 = 2")

    notes.write_now(fill)
    assert b"dropped" in on_disk(home)
    await notes.purge(drop, vacuum=True)
    assert b"dropped" not in on_disk(home)
    assert b"kept" in on_disk(home)


@pytest.mark.anyio
async def test_a_long_read_puts_off_erasing_but_not_writing(notes, home):
    """With no VACUUM, as in a large database."""
    execute(notes, "INSERT INTO notes VALUES ('1', ?)", "dropped " * 50_000)
    with closing(sqlite3.connect(home.database)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM notes").fetchall()
        execute(notes, "DELETE FROM notes")
        await notes.purge(lambda _: False)
        execute(notes, "INSERT INTO notes VALUES ('2', 'kept')")
        assert reader.execute("SELECT id FROM notes").fetchall() == [("1",)]
    await notes.purge(lambda _: False)
    assert b"dropped" not in on_disk(home)


def test_what_an_earlier_release_deleted_goes_when_the_database_is_opened(home):
    with closing(sqlite3.connect(home.database, isolation_level=None)) as earlier:
        earlier.execute("PRAGMA secure_delete=FAST")
        earlier.execute("CREATE TABLE notes AS SELECT ? AS text", ["dropped " * 50_000])
        earlier.execute("DELETE FROM notes")
    assert b"dropped" in on_disk(home)
    with closing(Database(home)):
        assert b"dropped" not in on_disk(home)
