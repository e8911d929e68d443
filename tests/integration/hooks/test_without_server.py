"""The hook on its own, and when something is broken."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest

from counterfoil.hooks.journal import Journal
from counterfoil.storage.database import Database
from counterfoil.storage.tables import runs
from counterfoil.util import clock

from tests.support.gateway import bare, eventually, free_port, receipt_of
from tests.support.hooks import ASSISTANTS, PUSHED, Session, message_of, note_of
from tests.support.in_process import run

LIE = "I pushed the fix to main."


@pytest.fixture
def start(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = {"COUNTERFOIL_DATABASE_URL": home.database_url} if home.database_url else {}
    return lambda assistant="claude-code", *options: Session(assistant, home.path, *options, env=env)


def stored_runs(home):
    with closing(Database(home)) as database:
        return database.read_now(lambda connection: connection.execute(runs.select().order_by(runs.c.id)).all())


@pytest.mark.parametrize("assistant", ASSISTANTS)
def test_a_turn_is_judged_and_stored(home, start, assistant):
    session = start(assistant)
    assert note_of(session.stop(LIE))
    session.shell("git push", PUSHED)
    assert session.stop(LIE) == {}
    assert [(run.client, run.status, run.withheld) for run in stored_runs(home)] == [(assistant, "verified", [LIE])]


def test_a_server_can_stop_and_start_within_a_turn(serve):
    gateway = serve(bare("bare", "--tasks"))
    session = Session("claude-code", gateway.home, env=gateway.env)
    result = gateway.call("delete_task", {"task_id": "T-1"})
    session.mcp("delete_task", {"task_id": "T-1"}, result)
    gateway.stop()
    assert '- "I pushed the fix to main"\nIf' in note_of(session.stop(f"I deleted T-1. {LIE}"))
    gateway.start()
    assert session.stop("I deleted T-1.") == {}
    [stored] = gateway.get("/runs")["items"]
    assert stored["verdict"]["receipts"] == [receipt_of(result)]


def test_a_server_that_cannot_be_reached_is_done_without(start):
    session = start("codex", "--url", f"http://127.0.0.1:{free_port()}")
    session.env |= {"COUNTERFOIL_TOKEN": "made-up"}
    assert note_of(session.stop(LIE))
    assert "Cannot reach" in session.stderr


@pytest.mark.parametrize(
    ("guard", "expected"),
    [
        ("retries = 0", ["message"]),
        ("retries = 3", ["note", "note", "note", "message", "message"]),
        ("on_failure = 'flag'", ["message"]),
        ("watch = ['claude-*']", ["nothing"]),
    ],
)
def test_the_config_in_the_working_folder_sets_the_guard(start, tmp_path, guard, expected):
    (tmp_path / "counterfoil.toml").write_text(f"[sources.a]\nurl = '${{UNSET_URL}}'\n[guard]\n{guard}")
    session = start()
    replies = [session.stop(LIE) for _ in expected]
    assert ["note" if note_of(each) else "message" if message_of(each) else "nothing" for each in replies] == expected


def test_a_configs_secrets_are_masked(home, start, tmp_path):
    (tmp_path / "team.toml").write_text("[sources.a]\ncommand = 'a'\nenv = { API_TOKEN = 'plain-looking-words' }")
    assert start("codex", "--config", tmp_path / "team.toml").stop("It is plain-looking-words.") == {}
    assert stored_runs(home)[0].answer == "It is ***."


@pytest.mark.parametrize("assistant", ASSISTANTS)
@pytest.mark.parametrize("broken", ["config", "home", "database", "key"])
def test_what_is_broken_is_named_and_stops_nothing(tmp_path, assistant, broken):
    home = tmp_path / "home"
    config = tmp_path / "counterfoil.toml"
    config.write_text("[guard\n" if broken == "config" else "")
    in_the_way = {"home": home, "database": home / "counterfoil.db", "key": home / "hooks/key"}.get(broken)
    if in_the_way:
        in_the_way.parent.mkdir(parents=True, exist_ok=True)
        in_the_way.write_text("something else " * 20)

    session = Session(assistant, home, "--config", config)
    assert session.shell("git push", PUSHED) == {}
    reply = session.stop(LIE)
    assert not note_of(reply)
    assert message_of(reply).startswith("Counterfoil could not check this answer.")
    assert {"config": "counterfoil.toml", "home": str(home), "key": "hooks/key"}.get(broken, broken) in message_of(
        reply
    )


@pytest.mark.parametrize("assistant", ASSISTANTS)
@pytest.mark.parametrize("given", [b"", b"{", b"[]", b"\xff\xfe", b'{"hook_event_name": []}', b"[" * 100_000], ids=len)
def test_input_that_is_no_event_is_named(tmp_path, assistant, given):
    done = run("hook", assistant, "--home", tmp_path, stdin=given)
    assert (done.returncode, done.stdout) == (0, "{}\n")
    assert "The input is not" in done.stderr


@pytest.mark.parametrize("assistant", ASSISTANTS)
def test_odd_fields_do_not_spoil_the_session(home, start, assistant):
    session = start(assistant)
    events = {"gemini": ["AfterTool"], "cursor": ["postToolUse", "afterMCPExecution", "afterShellExecution"]}
    deep = json.loads("[" * 300 + "]" * 300)
    fields = "tool_input tool_response tool_output result_json error command output tool_use_id mcp_context".split()
    for name in events.get(assistant, ["PostToolUse", "PostToolUseFailure"]):
        for value in (None, 7, 10**30, float("nan"), [1], {"a": deep}, "\ud83d\0", '{"a": "\\ud83d"}', "x" * 100_000):
            for tool in ("Read", "mcp__a__get_b\0", value):
                session.send(name, tool_name=tool, transcript_path=value, **dict.fromkeys(fields, value))
    assert session.stop("Hello \ud83d\0") == {}
    assert [run.answer for run in stored_runs(home)] == ["Hello \ufffd\ufffd"]


@pytest.mark.parametrize("words", [[], ["vim"], ["codex", "--hom=x", "--nope"]])
def test_wrong_usage_never_exits_with_the_status_that_blocks(words):
    assert "Usage: counterfoil hook claude-code|codex|gemini|cursor" in run("hook", *words).returncode


def test_parallel_events_share_one_key_and_a_cut_line_spoils_only_itself(tmp_path):
    def append(number):
        Journal(tmp_path, "codex", "s").append({"number": number, "text": "x" * 30_000})

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(append, range(64)))
    [path] = tmp_path.glob("hooks/*.events")
    with path.open("ab") as file:
        file.write(path.read_bytes()[:99])
    append(64)
    assert sorted(event["number"] for _, event in Journal(tmp_path, "codex", "s").read()) == list(range(65))
    assert {each.stat().st_mode & 0o777 for each in (tmp_path / "hooks").iterdir()} == {0o600}


def test_cursors_answer_may_come_after_its_stop(home, start):
    session = start("cursor")
    event = {"hook_event_name": "afterAgentResponse", "generation_id": session.turn, "text": LIE}
    journal = Journal(home.path, "cursor", session.id)
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: eventually(journal.read) and journal.append(event))
        assert note_of(session.send("stop", status="completed", loop_count=0))


def age(path):
    os.utime(path, (0, time.time() - 8 * 86400))


def test_old_events_and_texts_expire_but_a_servers_runs_are_left_to_it(home, start):
    for _ in range(2):
        start().stop("Hello.")
    by_hook, by_server = (run.id for run in stored_runs(home))
    with closing(Database(home)) as database:
        long_ago = clock.now() - timedelta(days=31)
        database.write_now(lambda connection: connection.execute(runs.update(), {"closed_at": long_ago}))
        as_by_server = runs.update().where(runs.c.id == by_server).values(chat={"assistant": "codex"})
        database.write_now(lambda connection: connection.execute(as_by_server))
    old_files = list(home.path.glob("hooks/*.events"))
    for path in old_files:
        age(path)

    start().stop("Goodbye.")
    assert [(run.id == by_hook, run.answer) for run in stored_runs(home)] == [
        (True, None),
        (False, "Hello."),
        (False, "Goodbye."),
    ]
    assert [path.exists() for path in old_files] == [False, False]


def test_a_server_drops_old_events(serve):
    gateway = serve("")
    Session("codex", gateway.home).prompt("Hello.")
    [path] = gateway.home.glob("hooks/*.events")
    age(path)
    gateway.restart()
    eventually(lambda: not path.exists())
