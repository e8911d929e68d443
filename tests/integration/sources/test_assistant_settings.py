"""A running gateway obeys what an assistant's file says of its servers."""

import json
import sys

import pytest

from tests.support.gateway import SUPPORT, code_of, eventually, is_running, text_of


def server(name, *flags, **keys):
    return {"command": sys.executable, "args": [str(SUPPORT / "bare_source.py"), name, *flags], **keys}


def servers(**changed):
    entries = {
        "bare": server("bare", "--tasks", disabledTools=["delete_task"], tool_timeout_sec=0.5),
        "confined": server("confined", sandboxEnabled=True),
        "asks": server("asks", env={"KEY": "${input:no-such-key}"}),
        "blank": {"url": ""},
    }
    return json.dumps({"servers": entries | changed})


@pytest.fixture(scope="module")
def gateway(serve_shared, tmp_path_factory):
    workspace = tmp_path_factory.mktemp("workspace")
    file = workspace / ".vscode/mcp.json"
    file.parent.mkdir()
    file.write_text(servers())
    policies = '[tools."*"]\nenabled = true\n[tools.get_task]\ntimeout_seconds = 7'
    gateway = serve_shared(f"import = [{json.dumps(str(file))}]\n{policies}")
    gateway.source_folder = workspace
    return gateway


@pytest.fixture
def reload_with(gateway):
    def reload(**changed):
        (gateway.source_folder / ".vscode/mcp.json").write_text(servers(**changed))
        return gateway.ok("POST", "/sources/reload")

    yield reload
    reload()
    eventually(lambda: gateway.source("bare")["state"] == "up")


def test_a_tool_that_is_switched_off_is_neither_listed_nor_callable(gateway):
    assert gateway.tool_names() == ["act", "get_task", "look"]
    reply = gateway.rpc("tools/call", {"name": "delete_task", "arguments": {"task_id": "T-1"}}).json()
    assert "delete_task" in reply["error"]["message"]
    assert gateway.sent("delete_task") == []


def test_a_server_runs_in_the_workspace(gateway):
    assert text_of(gateway.call("look", {"where": "here"})) == '{"where": "here"}'
    assert {"where": "here"} in gateway.sent("look")


def test_the_files_time_limit_holds_unless_a_policy_sets_one(gateway):
    result = gateway.call("act", {"wait_for": "never"})
    assert code_of(result) == "outcome_unknown"
    assert "within 0.5 s" in text_of(result)
    assert gateway.get("/tools/get_task")["timeout_seconds"] == 7


@pytest.mark.parametrize(("name", "reason"), [("confined", "sandboxEnabled"), ("asks", "NO_SUCH_KEY")])
def test_a_source_that_cannot_be_served_is_not_started_and_says_why(gateway, name, reason):
    source = gateway.source(name)
    assert (source["state"], source["restarts"]) == ("down", 0)
    assert reason in source["last_error"]
    assert reason in gateway.log
    assert not (gateway.source_folder / f"{name}.pids").exists()


def test_a_blank_entry_is_named_at_the_start(gateway):
    assert eventually(lambda: "skipped 'blank', which has no command or url" in gateway.log)


def test_a_stored_tool_goes_when_it_is_switched_off_though_its_source_is_away(gateway, reload_with):
    reload_with(bare=server("bare", "--mute", includeTools=["look"]))
    assert gateway.source("bare")["state"] != "up"
    assert gateway.tool_names() == ["look"]


def test_a_running_source_stops_when_it_is_given_a_sandbox(gateway, reload_with):
    [pid] = json.loads((gateway.source_folder / "bare.pids").read_text())
    reloaded = reload_with(bare=server("bare", sandboxEnabled=True))
    assert "skipped 'blank'" in reloaded["warnings"][0]
    assert gateway.source("bare")["state"] == "down"
    assert not is_running(pid)
