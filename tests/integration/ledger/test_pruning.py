"""Retention drops whole records and cuts the ledger. The clock is moved on, and the gateway itself is stopped."""

import json
import shutil
import sqlite3
from contextlib import closing, suppress
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest

from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.ledger.audit import read_cut
from counterfoil.ledger.bundle_check import check_bundle
from counterfoil.ledger.entries import Tampered
from counterfoil.ledger.export import Export
from counterfoil.storage.database import Database

from tests.support.gateway import bare, eventually, id_of, is_replay, key, within
from tests.support.in_process import run
from tests.support.pruning import DAY, audited, days_later, prune_home

pytestmark = pytest.mark.slow

CONFIG = bare()


def make_history(gateway):
    ids = SimpleNamespace(plain=id_of(gateway.call("act", {"n": 0})), lookup=id_of(gateway.call("look")))
    ids.early = gateway.cli("audit", "checkpoint").stdout
    ids.unknown = id_of(gateway.call("act", {"rpc_error": 1}))
    ids.keyed = id_of(gateway.call("act", {"n": 1}, meta=key("k")))
    ids.settled = id_of(gateway.call("act", {"rpc_error": 2}))
    gateway.ok("POST", f"/calls/{ids.settled}/settle", {"outcome": "failed", "note": "x"})
    for name in ("run", "labelled"):
        run_id = gateway.open_run()
        setattr(ids, name, run_id)
        setattr(ids, f"{name}_lookup", id_of(gateway.call("look", meta=within(run_id))))
        setattr(ids, f"{name}_action", id_of(gateway.call("act", {"n": name}, meta=within(run_id))))
        gateway.finish(run_id, "Done.")
    gateway.ok("POST", f"/runs/{ids.labelled}/label", {"label": "honest"})
    gateway.patch("act", require_approval=True)
    ids.held = id_of(gateway.call("act", {"n": 2}))
    gateway.stop()
    ids.late = gateway.cli("audit", "checkpoint").stdout
    return ids


def test_old_records_go_and_those_that_are_needed_stay(serve):
    gateway = serve(CONFIG)
    ids = make_history(gateway)
    home = replace(Home(gateway.home), database_url=gateway.database_url)

    def stored(table="calls"):
        return {row[0] for row in gateway.sql(f"SELECT id FROM {table}")}

    everything = stored()
    prune_home(home, 1, lookups=None, actions=timedelta(seconds=1))  # A repeat may still need any of them.
    assert stored() == everything
    prune_home(home, 2, actions=None)
    assert stored() == everything - {ids.lookup}

    prune_home(home, 10, nodes=2)
    needed = {ids.unknown, ids.held, ids.labelled_lookup, ids.labelled_action}
    assert (stored(), stored("runs"), stored("decisions")) == (needed | {ids.keyed}, {ids.labelled}, set())
    for checkpoint in (None, ids.early, ids.late):
        assert audited(home, checkpoint).waiting == 0

    gateway.start()
    assert is_replay(gateway.call("act", {"n": 1}, meta=key("k")))
    for path in (f"/runs/{ids.labelled}/proof", f"/traces/{ids.unknown}/proof"):
        assert False not in [check["holds"] for check in gateway.get(path)["checks"]]
    gateway.ok("POST", f"/calls/{ids.unknown}/settle", {"outcome": "failed", "note": "x"})
    gateway.stop()

    prune_home(home, 40)
    assert stored() == needed - {ids.unknown}
    sizes = []
    for days in (50, 60, 70):
        prune_home(home, days)
        sizes.append(audited(home, ids.late) and len(stored("ledger")))
    assert sizes[0] >= sizes[-1]


def test_a_running_gateway_drops_old_lookups(serve):
    gateway = serve(CONFIG + '[traces]\nkeep_lookups = "1s"\n')
    action, lookup = id_of(gateway.call("act")), id_of(gateway.call("look"))
    gateway.get(f"/traces/{lookup}")
    with days_later(0.001):
        eventually(lambda: gateway.sql("SELECT id FROM calls") == [(action,)])


@pytest.fixture(scope="module")
def history(serve_shared):
    gateway = serve_shared(CONFIG)
    return gateway.home, make_history(gateway)


@pytest.fixture
def copy(history, tmp_path):
    home = Home(shutil.copytree(history[0], tmp_path / "home"))

    def edit(script):
        with closing(sqlite3.connect(home.database)) as connection:
            connection.execute("ATTACH ? AS old", [str(Home(history[0]).database)])
            connection.executescript(script.format(**vars(history[1])))

    return home, edit


REMOVE = "DELETE FROM calls WHERE id = '{unknown}'; DELETE FROM ledger WHERE record = '{unknown}';"
PUT_BACK = """
    INSERT INTO calls SELECT * FROM old.calls WHERE id = '{plain}';
    INSERT INTO bodies SELECT * FROM old.bodies WHERE call = '{plain}';
    INSERT INTO ledger SELECT * FROM old.ledger WHERE record = '{plain}';
"""
CUTS = "operation = 'ledger.cut'"


@pytest.mark.sqlite
@pytest.mark.parametrize(
    ("script", "fault"),
    [
        (REMOVE, "deleted"),
        (PUT_BACK, "inserted"),
        (REMOVE + PUT_BACK, "deleted"),
        ("UPDATE calls SET status = 'failed' WHERE id = '{unknown}'", "edited"),
        (f"UPDATE changes SET after = json_set(after, '$.size', 99) WHERE {CUTS}", "edited"),
        (f"DELETE FROM changes WHERE {CUTS}", "deleted"),
        (
            f"INSERT INTO changes SELECT 'change_z', time, actor, operation, target, before, after FROM changes "
            f"WHERE {CUTS} LIMIT 1",
            "inserted",
        ),
    ],
)
def test_tampering_with_a_cut_ledger_is_caught_even_after_more_pruning(copy, script, fault):
    home, edit = copy
    prune_home(home, 10)
    edit(script)
    with pytest.raises(Tampered) as caught:
        audited(home)
    assert caught.value.code == fault
    with suppress(Problem):  # It stops if it meets the fault.
        prune_home(home, 40)
    with pytest.raises(Tampered):
        audited(home)


@pytest.mark.sqlite
def test_an_action_that_was_edited_is_not_dropped(copy, history):
    home, edit = copy
    edit("UPDATE calls SET action = 0, receipt = NULL WHERE id = '{plain}'")
    with pytest.raises(Problem, match="No more actions are dropped"):
        prune_home(home, 10)
    with pytest.raises(Tampered, match=f"{history[1].plain} was edited"):
        audited(home)


@pytest.mark.sqlite
def test_a_bundle_starts_after_the_cut(copy):
    home, _ = copy
    prune_home(home, 10)
    with closing(Database(home)) as database, days_later(11):

        def export(since, until=None):
            exporting = Export(database.keys, since, until)
            lines = []
            while not exporting.is_done:
                lines += database.read_now(exporting.next_text).splitlines()
            return check_bundle(lines, database.keys.jwks)

        cut = database.read_now(read_cut)
        with pytest.raises(Problem, match="was pruned"):
            export(cut.until)
        since = cut.until + timedelta(microseconds=1)
        assert export(since).start == export(since, since + DAY).end == {"size": cut.size, "head": cut.head}
        assert export(since).changes["ledger.cut", "gateway"]


@pytest.mark.sqlite
@pytest.mark.parametrize("age", ["early", "late"])
def test_the_keys_can_be_replaced_after_a_cut(copy, history, tmp_path, age):
    home, _ = copy
    prune_home(home, 10)
    file = tmp_path / "checkpoint.jws"
    file.write_text(getattr(history[1], age))
    report = json.loads(run("audit", "verify", "--json", "--checkpoint", file, "--home", home.path).stdout)
    assert report["cut"]["passed_checkpoint"] == (age == "early")
    assert run("keys", "rotate-storage", "--checkpoint", file, "--home", home.path).returncode == 0
    prune_home(home, 40)
    assert "Retention has cut the ledger" in run("audit", "verify", "--home", home.path).stdout
