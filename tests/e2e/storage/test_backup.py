"""`counterfoil backup` and `move`. That work goes on after a move is tested with the fixtures."""

import os
import resource
import shutil
import sqlite3
import stat
import subprocess
from contextlib import closing
from dataclasses import replace

import psycopg
import pytest

from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.ledger.audit import audit
from counterfoil.move import move
from counterfoil.receipts.keys import new_document
from counterfoil.runs.store import read_lessons, save_label
from counterfoil.storage import backup
from counterfoil.storage.backup import LASTING_TABLES, back_up
from counterfoil.storage.database import Database
from counterfoil.storage.tables import runs
from counterfoil.verdicts.claims.base import Lesson

from tests.support.fixtures import FIXTURES, RELEASES
from tests.support.gateway import BIN, bare, environment, receipt_of, run
from tests.support.load import Load


@pytest.fixture
def used(tmp_path):
    """A home with rows in every table."""
    return Home(shutil.copytree(FIXTURES / RELEASES[-1] / "home", tmp_path / "used"))


@pytest.fixture
def moving(used, postgres):
    return replace(used, database_url=postgres.new_database())


def contents(home):
    with closing(Database.existing(home)) as database:
        return database.read_now(
            lambda c: {t.name: c.execute(t.select().order_by(*t.primary_key)).all() for t in LASTING_TABLES}
        )


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def edit(home, statement, *values):
    with closing(sqlite3.connect(home.database)) as connection, connection:
        connection.execute(statement, values)


def on_target(home, statement):
    with psycopg.connect(home.database_url) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def refusal(action, *arguments, **options):
    with pytest.raises(Problem) as raised:
        action(*arguments, **options)
    return raised.value.message


def test_a_backup_beside_a_busy_server_is_whole_and_private(serve, tmp_path):
    gateway, copy = serve(bare()), Home(tmp_path / "new" / "backup")
    with Load(gateway).running(4) as load:
        before = {receipt_of(results[0]) for results in list(load.answers.values()) if results}
        done = gateway.cli("backup", copy.path)
        load.goes_on()
    assert done.returncode == 0, done.stderr
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in copy.path.parent.rglob("*")}
    assert modes == {"backup": 0o700, "counterfoil.db": 0o600, "keys.json": 0o600}
    assert before <= {call.receipt for call in contents(copy)["calls"]}
    with closing(Database.existing(copy)) as database:
        assert database.read_now(lambda c: audit(c, None, lambda _: None)).sealed
    assert set(load.codes()) - {"duplicate_call"} == {None}
    if not gateway.database_url:
        assert "A server is running" in refusal(move, Home(gateway.home, "postgresql:///unused"), print, verify=True)


def test_a_backup_never_overwrites_and_needs_a_database_and_its_keys(used, tmp_path):
    (link := tmp_path / "link").symlink_to("nowhere")
    for taken in (used.path, used.keys, link):
        assert "never overwrites" in refusal(back_up, used, taken, with_keys=True)
    assert "Cannot make" in refusal(back_up, used, used.keys / "inside", with_keys=True)
    assert "no database" in refusal(back_up, Home(tmp_path / "none"), tmp_path / "b", with_keys=True)
    assert "other keys" in refusal(back_up, replace(used, keys_text=new_document()), tmp_path / "b", with_keys=True)
    given = replace(used, keys_text=used.keys.read_text())
    used.keys.unlink()
    assert "is missing" in refusal(back_up, used, tmp_path / "b", with_keys=True)
    assert names_in(tmp_path) == ["link", "used"]

    back_up(given, tmp_path / "b", with_keys=True)
    back_up(used, tmp_path / "c", with_keys=False)
    assert names_in(tmp_path / "c") == ["counterfoil.db"]
    assert contents(Home(tmp_path / "b")) == contents(given)


def test_a_backup_that_runs_out_of_room_leaves_nothing(used, tmp_path):
    done = subprocess.run(
        [BIN / "counterfoil", "backup", tmp_path / "backup", "--home", used.path],
        env=environment(),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
    )
    assert (done.returncode, done.stdout, names_in(tmp_path)) == (1, "", ["used"])
    assert done.stderr.startswith("counterfoil: No backup was made")


def test_a_move_and_a_backup_keep_every_value(moving, used, tmp_path):
    edit(used, "UPDATE runs SET answer = ?", "\0 \\N \t\r\n\\.\n 😀")
    before = contents(used)
    moved = move(moving, print, verify=True)
    assert moved.rows == {name: len(rows) for name, rows in before.items()}
    assert on_target(moving, "SELECT nextval('ledger_id_seq')") == [(before["ledger"][-1].id + 1,)]
    assert on_target(moving, "SELECT reltuples FROM pg_class WHERE relname = 'calls'") == [(len(before["calls"]),)]
    assert "keeps its state in PostgreSQL" in refusal(Database, used)
    assert "no SQLite file" in refusal(move, moving, print, verify=True)

    on_target(moving, "INSERT INTO leases VALUES ('node_1', 'elsewhere', 1)")
    back_up(moving, tmp_path / "backup", with_keys=True)
    with closing(sqlite3.connect(tmp_path / "backup/counterfoil.db")) as copy:
        assert not copy.execute("SELECT * FROM leases").fetchall()
    after = contents(Home(tmp_path / "backup"))
    for name, rows in before.items():
        stored = [tuple(v.replace("\0", "\ufffd") if isinstance(v, str) else v for v in row) for row in rows]
        assert after[name] == stored
    moved.kept.rename(used.database)
    assert contents(used) == before


def test_a_backup_of_postgresql_is_of_one_moment_and_no_home_until_it_ends(moving, tmp_path, monkeypatch):
    move(moving, print, verify=True)
    before = contents(moving)

    def tables():
        for table in LASTING_TABLES:
            yield table
            on_target(moving, "UPDATE calls SET replays = replays + 1; DELETE FROM steps")
        [unfinished] = tmp_path.glob(".unfinished*")
        killed = Home(shutil.copytree(unfinished, tmp_path / "killed"))
        assert "no database" in refusal(Database.existing, killed)
        assert not (tmp_path / "backup").exists()

    monkeypatch.setattr(backup, "LASTING_TABLES", tables())
    back_up(moving, tmp_path / "backup", with_keys=True)
    assert contents(Home(tmp_path / "backup")) == before


def test_a_move_that_cannot_finish_changes_nothing(moving, used):
    def refused():
        message = refusal(move, moving, print, verify=True)
        assert "Nothing was moved" in message
        assert not on_target(moving, "SELECT 1 FROM pg_tables WHERE tablename = 'calls'")
        assert sorted(path.name for path in used.path.iterdir() if "-" not in path.suffix) == files
        return message

    files = ["counterfoil.db", "keys.json", "lock"]
    with closing(Database(used)):
        assert "Stop whatever has it open" in refused()
    on_target(moving, "CREATE TABLE orders AS SELECT 1 AS id")
    assert "its table orders has rows" in refused()
    on_target(moving, "DROP TABLE orders")

    too_long = os.urandom(3000).hex()
    for key, attempts, time, reason in (
        (too_long, 1, "2020-01-01 00:00:00", "index row"),
        ("k", 2**40, "2020-01-01 00:00:00", "out of range"),
        ("k", 1, "yesterday", "Cannot read"),
    ):
        edit(used, "INSERT INTO throttles (rowid, key, attempts, expires_at) VALUES (77, ?, ?, ?)", key, attempts, time)
        assert reason in (message := refused())
        assert "the row of throttles with rowid 77" in message
        edit(used, "DELETE FROM throttles WHERE rowid = 77")

    edit(used, "UPDATE calls SET status = 'succeeded' WHERE status = 'failed' AND action")
    assert "was edited" in refused()
    assert move(moving, print, verify=False).ledger is None


def test_a_move_needs_a_target_and_never_shows_its_password(used, postgres):
    assert run("move", "--home", used.path).returncode == 2
    done = run("move", "--home", used.path, "--to", postgres.url("absent"))
    assert (done.returncode, "does not exist" in done.stderr, "a-secret" in done.stderr) == (1, True, False)
    assert not (used.path / "uses-postgresql").exists()


def test_a_label_survives_a_move_and_a_backup(moving, used, tmp_path):
    with closing(Database.existing(used)) as database:
        run = database.read_now(lambda connection: connection.execute(runs.select().limit(1)).one())
        lesson = Lesson(run.id, "honest", ("It is with our desk.",))
        database.write_now(lambda connection: save_label(connection, lesson, run.client, "admin"))
        lessons = database.read_now(lambda connection: read_lessons(connection, run.client))
    assert lesson in lessons
    move(moving, lambda _: None, verify=True)
    back_up(moving, tmp_path / "copy", with_keys=True)
    for home in (moving, Home(tmp_path / "copy")):
        with closing(Database.existing(home)) as database:
            assert database.read_now(lambda connection: read_lessons(connection, run.client)) == lessons
