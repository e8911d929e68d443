"""A guard stays with its tool when a source is renamed, or when two sources want one name."""

import json

import pytest

from tests.support.gateway import bare, code_of, eventually, text_of

pytestmark = pytest.mark.slow

APPROVAL = "[tools.act]\nrequire_approval = true\n"
T1 = {"task_id": "T-1"}


def owners(gateway):
    return {tool["name"]: tool["source"] for tool in gateway.get("/tools")["items"]}


def reload(gateway, config):
    gateway.config.write_text(config)
    gateway.ok("POST", "/sources/reload")
    eventually(lambda: gateway.http.get(f"{gateway.url}/readyz").status_code == 200)


def restart(gateway, config):
    gateway.config.write_text(config)
    gateway.restart()


def crashing_until_go(name):
    """Down at once, where a gated source counts as starting for 12 s."""
    table = bare(name)
    command, arguments = (json.loads(line.partition(" = ")[2]) for line in table.splitlines()[1:3])
    words = ["-c", f'test -e {name}.go && exec "$@"', "sh", command, *arguments]
    return f'[sources.{name}]\ncommand = "sh"\nargs = {json.dumps(words)}\n'


def let_start(gateway, name):
    (gateway.folder / f"{name}.go").touch()
    eventually(lambda: gateway.source(name)["state"] == "up")


@pytest.mark.parametrize("apply", [reload, restart])
def test_a_renamed_source_is_held_where_it_would_lose_a_guard_until_the_config_says_so(serve, apply):
    gateway = serve(bare("old", "--tasks") + APPROVAL)
    gateway.patch("delete_task", enabled=False)
    revision = gateway.patch("get_task", fixed={"task_id": "T-7"})["revision"]

    apply(gateway, bare("new", "--tasks") + APPROVAL)
    for name in ("new_act", "new_delete_task", "new_get_task"):
        refused = gateway.call(name, T1)
        assert code_of(refused) == "definition_changed"
        assert 'renamed_from = "old"' in text_of(refused)
    assert gateway.received("new") == []
    assert "sources forget old" in gateway.api("PATCH", "/tools/new_act", {"pin": True}).json()["detail"]
    assert code_of(gateway.call("new_look")) is None
    assert "lacks the guards (require_approval) of act" in gateway.cli("doctor").stdout
    gateway.patch("new_look", rate_limit="5/minute")

    apply(gateway, bare("new", "--tasks", extra='renamed_from = "old"') + APPROVAL)
    assert owners(gateway) == dict.fromkeys(["act", "delete_task", "get_task", "look"], "new")
    apply(gateway, bare("new", "--tasks") + APPROVAL)
    assert code_of(gateway.call("act")) == "approval_pending"
    assert code_of(gateway.call("delete_task", T1)) == "tool_disabled"
    assert code_of(gateway.call("get_task")) is None
    assert gateway.received("new")[-1]["arguments"] == {"task_id": "T-7"}
    assert gateway.get("/tools/get_task")["revision"] > revision
    assert gateway.get("/tools/look")["rate_limit"] == "5/minute"
    assert gateway.cli("audit", "verify").returncode == 0


def test_a_rename_keeps_made_names_and_reaches_an_imported_source(serve):
    def imported(name):
        command, arguments = (json.loads(line.partition(" = ")[2]) for line in bare(name).splitlines()[1:3])
        return json.dumps({"mcpServers": {name: {"command": command, "args": arguments}}})

    config = 'import = ["mcp.json"]\n' + bare("first") + "[tools.second_act]\nrequire_approval = true\n"
    gateway = serve(config, files={"mcp.json": imported("second")})
    (gateway.folder / "mcp.json").write_text(imported("third"))
    reload(gateway, config)
    assert code_of(gateway.call("third_act")) == "definition_changed"

    reload(gateway, config + '[sources.third]\nrenamed_from = "second"\n')
    assert owners(gateway) == {"act": "first", "look": "first", "second_act": "third", "second_look": "third"}
    assert code_of(gateway.call("second_act")) == "approval_pending"


def test_forgetting_the_old_source_gives_a_held_tool_its_name_and_policy(serve):
    policy = '[tools."delete_*"]\nrequire_approval = true\nredact = ["note"]\n'
    gateway = serve(bare("old", "--tasks") + policy)
    reload(gateway, bare("new", "--tasks") + policy)
    refused = gateway.call("new_delete_task", T1 | {"note": "kept private"})
    assert code_of(refused) == "definition_changed"
    assert "kept private" not in json.dumps(gateway.trace(refused))

    gateway.ok("DELETE", "/sources/old")
    assert code_of(gateway.call("delete_task", T1)) == "approval_pending"
    assert "new_delete_task" not in owners(gateway)


def test_an_override_is_not_lost_when_the_prefix_changes_with_the_name(serve):
    gateway = serve(bare("old"))
    gateway.patch("act", require_approval=True)
    reload(gateway, bare("new", extra='prefix = "x_"'))
    assert code_of(gateway.call("x_act")) == "definition_changed"
    reload(gateway, bare("new", extra='prefix = "x_"\nrenamed_from = "old"'))
    assert gateway.tool_names() == ["x_act", "x_look"]
    assert code_of(gateway.call("x_act")) == "approval_pending"


def test_removing_a_source_holds_none_of_the_tools_that_were_served_beside_it(serve):
    gateway = serve(bare("first") + bare("second") + APPROVAL)
    restart(gateway, bare("second") + APPROVAL)
    assert code_of(gateway.call("second_act")) is None


@pytest.mark.parametrize("is_stopped_meanwhile", [False, True])
def test_a_name_with_a_policy_waits_for_a_slow_first_source(serve, is_stopped_meanwhile):
    gateway = serve(bare("first", "--gated") + bare("second", "--tasks") + APPROVAL, ready=False)
    eventually(lambda: gateway.source("second")["state"] == "up")
    assert code_of(gateway.call("get_task", T1)) is None

    if is_stopped_meanwhile:
        gateway.stop()
        (gateway.folder / "first.go").touch()
        gateway.start()
    let_start(gateway, "first")
    eventually(lambda: "second_act" in gateway.tool_names())
    served = owners(gateway)
    assert (served["act"], served["second_act"]) == ("first", "second")
    assert code_of(gateway.call("act")) == "approval_pending"
    assert code_of(gateway.call("second_act")) is None


def test_a_source_that_never_answers_does_not_keep_a_guarded_tool_away(serve):
    gateway = serve(bare("first", "--mute") + bare("second") + APPROVAL)
    assert code_of(gateway.call("act")) == "approval_pending"


def test_a_first_source_that_was_down_does_not_get_round_the_policy_of_its_name(serve):
    config = crashing_until_go("first") + bare("second") + APPROVAL
    gateway = serve(config)
    let_start(gateway, "first")
    assert owners(gateway) == {"act": "second", "look": "second", "first_act": "first", "first_look": "first"}
    refused = gateway.call("first_act")
    assert code_of(refused) == "definition_changed"
    assert "[tools.first_act]" in text_of(refused)
    assert code_of(gateway.call("act")) == "approval_pending"
    assert gateway.received("first") == []

    reload(gateway, config + "[tools.first_act]\n")
    assert code_of(gateway.call("first_act")) is None


def test_a_policy_under_a_made_name_holds_while_the_first_source_is_down(serve):
    gateway = serve(crashing_until_go("first") + bare("second") + "[tools.second_act]\nrequire_approval = true\n")
    assert code_of(gateway.call("second_act")) == "approval_pending"
    let_start(gateway, "first")
    assert owners(gateway)["act"] == "first"
