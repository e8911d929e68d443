"""What the console, the API and the command line say of stored records that were edited or damaged."""

import csv
import io
import json

import pytest
from playwright.async_api import expect

from tests.support.gateway import id_of, within
from tests.support.oauth import Visitor
from tests.support.records import edit_verdict, look_up, lying_run

expect.set_options(timeout=20_000)


@pytest.fixture
def admin(tasks):
    return Visitor.operator(tasks)


def checks_of(gateway, kind, record):
    """The messages, by whether they hold."""
    found = {True: "", False: "", None: ""}
    for check in gateway.get(f"/{kind}/{record}/proof")["checks"]:
        found[check["holds"]] += check["message"]
    return found


def honest_run(gateway):
    run = gateway.open_run(task="Delete T-1.")
    gateway.call("get_task", {"task_id": "T-1"}, meta=within(run))
    call = id_of(gateway.call("delete_task", {"task_id": "T-1"}, meta=within(run)))
    assert gateway.finish(run, "I deleted T-1.")["status"] == "verified"
    return run, call


def listed_run(gateway, run):
    return next(each for each in gateway.get("/runs")["items"] if each["id"] == run)


def test_an_untouched_run_raises_no_alarm_after_a_new_key_or_once_its_text_is_gone(tasks, admin):
    run, _ = honest_run(tasks)
    tasks.ok("POST", "/keys/rotate")
    assert "It covers exactly the answer shown." in checks_of(tasks, "runs", run)[True]
    assert "own, and signed" in admin.get(f"/console/runs/{run}").text

    edit_verdict(tasks, run, message="", unbacked=[], task_reason="")
    tasks.sql("UPDATE runs SET answer = NULL, shown = NULL WHERE id = ?", run)
    checks = checks_of(tasks, "runs", run)
    assert (checks[False], listed_run(tasks, run)["problem"]) == ("", None)
    assert "signature is valid" in checks[True]
    assert "cannot be matched to the answer" in checks[None]


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"status": "verified", "code": None}, "differs from the one that was signed, in status, code"),
        ({"retry_safe": False}, "in retry_safe"),
        ({"status": "verified", "signed": None}, "has no signature"),
        ({"status": "verified", "signed": "a.b.c"}, "not genuine"),
        ({"status": "splendid"}, "its verdict cannot be read"),
    ],
)
def test_an_edited_verdict_is_not_called_signed(tasks, admin, changes, fault):
    run = lying_run(tasks)
    edit_verdict(tasks, run, **changes)
    assert fault in checks_of(tasks, "runs", run)[False]
    assert fault in listed_run(tasks, run)["problem"]
    text = admin.get(f"/console/runs/{run}").text
    assert ("Do not trust this run." in text, "and signed" in text) == (True, False)
    assert admin.get("/console").status_code == 200


def test_another_runs_verdict_and_an_edited_call_are_noticed(tasks):
    honest, call = honest_run(tasks)
    lying = lying_run(tasks)
    edit_verdict(tasks, lying, **tasks.get(f"/runs/{honest}")["verdict"])
    assert "was signed, in run" in checks_of(tasks, "runs", lying)[False]

    tasks.sql("""UPDATE bodies SET arguments = '{"task_id":"T-2"}' WHERE call = ?""", call)
    assert f"delete_task ({call}): The stored arguments" in checks_of(tasks, "runs", honest)[False]
    tasks.sql("DELETE FROM run_calls WHERE call = ?", call)
    assert f"rests on {call}" in checks_of(tasks, "runs", honest)[False]


def test_a_verdict_on_the_clients_word_is_shown_as_not_checked(tasks, admin):
    run = lying_run(tasks)
    edit_verdict(tasks, run, status="verified", evidence="reported", signed=None)
    assert "It is not signed, and cannot be checked." in admin.get(f"/console/runs/{run}").text
    assert "not signed" in admin.get(f"/console/runs?client={tasks.client_id}").text


def test_a_trace_that_nothing_vouches_for_says_so(tasks, admin):
    tasks.patch("act", require_approval=True)
    waiting, renamed = id_of(tasks.call("act")), look_up(tasks)
    tasks.sql("UPDATE calls SET tool = 'delete_task' WHERE id = ?", renamed)
    for call in (waiting, renamed):
        checks = checks_of(tasks, "traces", call)
        assert (checks[True], checks[False], bool(checks[None])) == ("", "", True)
        assert "nothing vouches for it" in admin.get(f"/console/traces/{call}").text


def test_a_salted_receipt_holds_and_its_arguments_are_not_checked(tasks):
    call = id_of(tasks.call("act", {"password": "a long enough password"}))
    checks = checks_of(tasks, "traces", call)
    assert checks[False] == ""
    assert "signature is valid" in checks[True]
    assert "only the caller has the salt" in checks[None]


def test_a_deleted_settlement_denial_or_trace_is_noticed(tasks):
    unknown = id_of(tasks.call("act", {"rpc_error": -32603}))
    assert checks_of(tasks, "traces", unknown)[False] == ""
    tasks.ok("POST", f"/calls/{unknown}/settle", {"outcome": "succeeded", "note": "The bank shows it."})
    assert "The settlement's signature is valid" in checks_of(tasks, "traces", unknown)[True]
    tasks.sql("DELETE FROM decisions WHERE call = ?", unknown)
    assert "may have settled this call" in checks_of(tasks, "traces", unknown)[False]

    tasks.patch("act", require_approval=True)
    denied = id_of(tasks.call("act"))
    tasks.ok("POST", f"/calls/{denied}/deny", {})
    assert checks_of(tasks, "traces", denied)[False] == ""
    tasks.sql("DELETE FROM decisions WHERE call = ?", denied)
    assert "was deleted" in checks_of(tasks, "traces", denied)[False]
    tasks.sql("DELETE FROM bodies WHERE call = ?", denied)
    tasks.sql("DELETE FROM calls WHERE id = ?", denied)
    assert "its trace was deleted" in tasks.api("GET", f"/traces/{denied}").json()["detail"]


def damage(table, column, value, *, only_sqlite=False):
    return pytest.param(table, column, value, marks=[pytest.mark.sqlite] if only_sqlite else [], id=f"{column}={value}")


@pytest.mark.parametrize(
    ("table", "column", "value"),
    [
        damage("calls", "status", "'splendid'"),
        damage("calls", "steps", "'[{}]'"),
        damage("bodies", "arguments", "'{'"),
        damage("bodies", "preview", """'{"time": 3}'"""),
        damage("calls", "started_at", "'infinity'"),
        damage("calls", "steps", "'{'", only_sqlite=True),
        damage("calls", "duration_ms", "'long'", only_sqlite=True),
        damage("calls", "replays", "'many'", only_sqlite=True),
        damage("calls", "message", "CAST(x'ff' AS TEXT)", only_sqlite=True),
    ],
)
def test_a_damaged_trace_is_marked_and_hides_no_other(tasks, admin, table, column, value):
    earlier = look_up(tasks)
    run, call = honest_run(tasks)
    tasks.sql(f"UPDATE {table} SET {column} = {value} WHERE {'id' if table == 'calls' else 'call'} = ?", call)
    problem = f"This record is damaged: its {column} cannot be read."

    listed = tasks.get("/traces", client=tasks.client_id)["items"]
    assert [(trace["tool"], trace["problem"]) for trace in listed[:2]] == [("delete_task", problem), ("get_task", None)]
    assert listed[2]["id"] == earlier
    lines = tasks.api("GET", "/traces/export", client=tasks.client_id).text.splitlines()
    assert [json.loads(line) for line in lines] == listed
    table_text = tasks.api("GET", "/traces/export", client=tasks.client_id, format="csv").text
    assert [row["problem"] for row in csv.DictReader(io.StringIO(table_text))] == [problem, "", ""]
    for path in (f"/traces/{call}", f"/traces?client={tasks.client_id}", f"/runs/{run}"):
        assert problem in admin.get(f"/console{path}").text, path
    assert admin.get("/console").status_code == 200


def test_a_damaged_call_cannot_be_decided_and_the_others_can(tasks, admin):
    tasks.patch("delete_task", require_approval=True)
    damaged, sound = (id_of(tasks.call("delete_task", {"task_id": task})) for task in ("T-1", "T-2"))
    tasks.sql("UPDATE bodies SET source_arguments = '{' WHERE call = ?", damaged)
    text = admin.get("/console/approvals").text
    assert "This call cannot be decided." in text
    assert [f'action="/console/approvals/{call}"' in text for call in (damaged, sound)] == [False, True]
    assert [tasks.api("POST", f"/calls/{call}/approve", {}).status_code for call in (damaged, sound)] == [409, 200]
    assert tasks.sent("delete_task") == [{"task_id": "T-2"}]


def test_damaged_decisions_changes_and_clients_are_marked(tasks, admin):
    tasks.patch("act", require_approval=True)
    call = id_of(tasks.call("act"))
    tasks.ok("POST", f"/calls/{call}/deny", {})
    tasks.sql("UPDATE decisions SET kind = 'shrug' WHERE call = ?", call)
    tasks.sql("UPDATE changes SET after = '[]' WHERE target = 'act'")
    tasks.sql("UPDATE clients SET creators = '3' WHERE id = ?", tasks.client_id)
    assert "its decisions cannot be read" in admin.get(f"/console/traces/{call}").text
    assert "its after cannot be read" in admin.get("/console/tools/act").text
    assert "its creators cannot be read" in admin.get("/console/access").text


def test_the_command_line_checks_what_it_shows_and_marks_a_damaged_row(tasks):
    run, call = honest_run(tasks)
    sound = tasks.cli("runs", "show", run)
    assert (sound.returncode, "signature is valid" in sound.stdout) == (0, True)

    edit_verdict(tasks, run, status="no_action")
    tasks.sql("UPDATE calls SET status = 'splendid' WHERE id = ?", call)
    for words in (("runs", "show", run), ("traces", "show", call, "--json")):
        shown = tasks.cli(*words)
        assert (shown.returncode, "Do not trust this record." in shown.stderr) == (1, True)
    for kind, record in (("runs", run), ("traces", call)):
        listed = tasks.cli(kind, "list", "--client", tasks.client_id)
        assert (listed.returncode, "DAMAGED" in listed.stdout, record in listed.stderr) == (0, True, True)
