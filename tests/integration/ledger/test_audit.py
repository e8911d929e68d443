"""Someone with write access to the database, but not to the keys, covers their tracks."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from counterfoil.home import Home
from counterfoil.ledger import audit as ledger_audit
from counterfoil.ledger.audit import audit
from counterfoil.ledger.entries import Tampered
from counterfoil.ledger.sealing import seal
from counterfoil.storage.database import Database

from tests.support.gateway import bare, eventually, id_of
from tests.support.in_process import run

pytestmark = pytest.mark.sqlite

COPY = "CREATE TEMP TABLE t AS SELECT * FROM {0} WHERE {1}; UPDATE t SET {2}; INSERT INTO {0} SELECT * FROM t;"
FORGED_CALL = COPY.format("calls", "id = :call", "id = 'call_forged'")
POSITION = "(SELECT position FROM ledger WHERE record = :call)"


@pytest.fixture(scope="module")
def history(serve_shared):
    """A stopped gateway's home, the id of a call in the middle of its ledger, and checkpoints from then and the end."""
    gateway = serve_shared(bare())
    gateway.call("act", {"n": 0, "odd": "\0\U0001f600"})
    call = id_of(gateway.call("act", {"n": 1}))
    eventually(lambda: gateway.sql("SELECT position FROM ledger WHERE record = ?", call) != [(None,)])
    early = gateway.cli("audit", "checkpoint").stdout
    gateway.ok("POST", "/keys/rotate")
    gateway.call("look")
    gateway.ok(
        "POST", f"/calls/{id_of(gateway.call('act', {'rpc_error': 1}))}/settle", {"outcome": "failed", "note": "x"}
    )
    gateway.patch("act", enabled=False)
    gateway.call("act")
    gateway.stop()
    return gateway.home, call, early, gateway.cli("audit", "checkpoint").stdout


@pytest.fixture
def tamper(history, tmp_path, monkeypatch):
    monkeypatch.setattr(ledger_audit, "PAGE_SIZE", 3)  # so that faults fall on either side of a page's edge
    home = Home(shutil.copytree(history[0], tmp_path / "home"))

    def tamper(script, earlier=None):
        with closing(sqlite3.connect(home.database)) as connection:
            connection.executescript(script.replace(":call", f"'{history[1]}'"))
        with closing(Database(home)) as database:
            database.write_now(seal)  # as a running server would, which must not launder anything
            return database.read_now(lambda connection: audit(connection, earlier, lambda _: None))

    return tamper


def test_an_untouched_ledger_holds_every_action_decision_and_change(history, tamper):
    for earlier in (None, *history[2:]):
        found = tamper("", earlier)
        assert (found.sealed, found.waiting) == (9, 0)  # 4 actions, 1 decision, 4 changes


@pytest.mark.parametrize(
    ("script", "fault", "named"),
    [
        ("UPDATE calls SET status = 'failed' WHERE id = :call", "edited", ":call"),
        ("UPDATE calls SET action = 0, receipt = NULL WHERE id = :call", "edited", ":call"),
        ("UPDATE calls SET started_at = 'soon', steps = '{' WHERE id = :call", "edited", ":call"),
        ("UPDATE bodies SET arguments = '{}' WHERE call = :call", "edited", ":call"),
        ("UPDATE bodies SET result = x'ff00' WHERE call = :call", "edited", ":call"),
        ("UPDATE decisions SET outcome = 'succeeded'", "edited", "decision_"),
        ("UPDATE changes SET actor = 'someone' WHERE operation = 'tool.update'", "edited", "change_"),
        ("DELETE FROM calls WHERE id = :call", "deleted", ":call"),
        ("DELETE FROM bodies WHERE call = :call", "deleted", ":call"),
        ("DELETE FROM calls WHERE id = :call; DELETE FROM ledger WHERE record = :call", "deleted", "Record 4"),
        (
            "DELETE FROM ledger WHERE record = :call; UPDATE ledger SET position = 4 WHERE position = 5",
            "reordered",
            "4",
        ),
        (FORGED_CALL, "inserted", "call_forged"),
        (
            FORGED_CALL + "INSERT INTO ledger (kind, record, digest, tag) VALUES ('call', 'call_forged', 'x', 'y')",
            "inserted",
            "call_forged",
        ),
        (
            "DELETE FROM bodies;"
            + COPY.format(
                "changes", "operation = 'key.rotate'", "id = 'change_forged', operation = 'bodies.expire', target = 'z'"
            ),
            "inserted",
            "change_forged",
        ),
        (
            "UPDATE ledger SET position = -position WHERE position IN (3, 4);"
            "UPDATE ledger SET position = 7 + position WHERE position < 0",
            "reordered",
            ":call",
        ),
        ("UPDATE checkpoints SET signed = 'x' WHERE size = (SELECT min(size) FROM checkpoints)", "bad_checkpoint", ""),
        ("DELETE FROM checkpoints", "deleted", "checkpoint"),
        ("DELETE FROM ledger WHERE position = 9", "truncated", "signed 9"),
    ],
)
def test_the_first_bad_record_is_named(history, tamper, script, fault, named):
    with pytest.raises(Tampered) as caught:
        tamper(script)
    assert caught.value.code == fault
    assert named.replace(":call", history[1]) in caught.value.message


def test_a_cleanly_cut_tail_shows_only_against_a_kept_checkpoint(history, tamper):
    tail = f"SELECT record FROM ledger WHERE position > {POSITION}"
    cut = "".join(f"DELETE FROM {table} WHERE id IN ({tail});" for table in ("calls", "decisions", "changes"))
    cut += f"DELETE FROM checkpoints WHERE size > {POSITION}; DELETE FROM ledger WHERE position > {POSITION};"
    assert tamper(cut, history[2]).sealed == 4
    with pytest.raises(Tampered, match="cut off after call"):
        tamper("", history[3])


def test_the_command(history, tmp_path):
    home = shutil.copytree(history[0], tmp_path / "home")
    (tmp_path / "kept").write_text(run("audit", "checkpoint", "--json", "--home", home).stdout)
    assert "Intact: 9 records" in run("audit", "verify", "--checkpoint", tmp_path / "kept", "--home", home).stdout
    with closing(sqlite3.connect(home / "counterfoil.db")) as connection, connection:
        connection.execute("UPDATE calls SET client = 'other' WHERE id = ?", [history[1]])
    done = run("audit", "verify", "--json", "--home", home)
    assert (done.returncode, json.loads(done.stdout)["record"]) == (1, history[1])
    assert run("audit", "verify", "--home", tmp_path / "nowhere").returncode == 2
