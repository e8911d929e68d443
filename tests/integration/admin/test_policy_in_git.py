"""`config diff`, `config apply` and `config check --strict`, as a CI job runs them."""

import pytest

from counterfoil.catalog.policy import with_later_edits

from tests.support.gateway import bare, code_of

SERVED = """
[tools.delete_task]
rate_limit = "9/minute"
rules = [{ when = "arguments.task_id == 'T-1'", then = "deny" }]
"""
IN_GIT = """
[sources.bare]
command = "no-such-program"
env = { TOKEN = "${NOT_SET_IN_CI}" }

[tools.delete_task]
require_approval = true

[tools.get_task]
fixed = { task_id = "value-that-is-secret" }
"""


@pytest.fixture
def gateway(serve):
    return serve(bare("bare", "--tasks") + SERVED)


def config(gateway, command, text, *options, scope="tools:read tools:write"):
    file = gateway.folder / "in_git.toml"
    file.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())  # As Notepad saves it.
    env = {"COUNTERFOIL_TOKEN": gateway.new_token(scope)}
    return gateway.cli("config", command, file, "--url", gateway.url, *options, env=env)


def deleting(gateway):
    return code_of(gateway.call("delete_task", {"task_id": "T-1"}))


def test_apply_ends_every_difference_and_survives_a_restart(gateway):
    assert config(gateway, "diff", SERVED).returncode == 0
    gateway.patch("act", enabled=False)
    diff = config(gateway, "diff", IN_GIT, scope="tools:read")
    fields = [line for line in diff.stdout.splitlines() if not line.startswith(" ")]
    assert fields == [
        "act.enabled",
        *(f"delete_task.{each}" for each in ("rate_limit", "require_approval", "rules")),
        "get_task.fixed",
    ]
    assert (diff.returncode, "false (an override)" in diff.stdout, deleting(gateway)) == (1, True, "denied_by_rule")
    assert config(gateway, "apply", IN_GIT, scope="tools:read").returncode == 1

    applied = config(gateway, "apply", IN_GIT)
    assert (applied.returncode, "Removed the override act.enabled = false" in applied.stdout) == (0, True)
    assert "value-that-is-secret" not in diff.stdout + applied.stdout + gateway.stored()
    revision = gateway.get("/tools/delete_task")["revision"]
    for step in (
        lambda: config(gateway, "apply", IN_GIT),
        gateway.restart,
        lambda: gateway.ok("POST", "/sources/reload"),
    ):
        step()
        assert (config(gateway, "diff", IN_GIT).returncode, deleting(gateway)) == (0, "approval_pending")
    assert (gateway.get("/tools/delete_task")["revision"], gateway.source("bare")["state"]) == (revision, "up")
    assert "`counterfoil config apply` set" in gateway.log


def test_a_later_edit_to_the_servers_file_takes_over_only_that_table(gateway):
    config(gateway, "apply", IN_GIT)
    gateway.config.write_text(gateway.config.read_text().replace("9/minute", "8/minute"))
    gateway.ok("POST", "/sources/reload")
    assert (deleting(gateway), list(gateway.get("/tools/get_task")["fixed"])) == ("denied_by_rule", ["task_id"])

    config(gateway, "apply", SERVED.replace("9/minute", "8/minute"))
    assert gateway.sql("SELECT * FROM applied_policies") == []


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("[tools.delete_tsk]\nenabled = false", "matches no tool. Did you mean 'delete_task'?"),
        ('[tools.delete_task]\ngrounded = ["id"]', "has no parameter 'id'"),
        ("[tool.delete_task]\nenabled = false", "unknown key 'tool'"),
    ],
)
def test_a_faulty_file_fails_and_changes_nothing(gateway, fault, cause):
    text = f"[tools.act]\nenabled = false\n{fault}\n"
    for command in ("diff", "apply"):
        done = config(gateway, command, text)
        assert (done.returncode > 0, cause in done.stdout + done.stderr) == (True, True)
    assert (deleting(gateway), "act" in gateway.tool_names()) == ("denied_by_rule", True)

    gateway.config.write_text(bare("bare", "--tasks") + text)
    strict = gateway.cli("config", "check", gateway.config, "--strict")
    assert (strict.returncode > 0, cause in strict.stderr) == (True, True)


def test_a_sound_file_passes_strictly_and_an_unmatched_policy_can_be_allowed(gateway):
    assert gateway.cli("config", "check", gateway.config, "--strict").returncode == 0
    for command in ("apply", "diff"):
        assert (
            config(gateway, command, f"{SERVED}[tools.clients_own]\neffect = 'send'", "--allow-unmatched").returncode
            == 0
        )

    changed = config(gateway, "diff", f"{SERVED}[tools.clients_own]\neffect = 'delete'", "--allow-unmatched")
    assert (changed.returncode, changed.stdout.split()[:4]) == (1, ["clients_own.effect", "-", "server:", '"send"'])


def test_a_policy_that_matches_nothing_names_the_source_that_is_down(serve):
    gateway = serve('[sources.shop]\ncommand = "no-such-program"\n[tools.refund]\nfixed = { key = "a-secret" }')
    unmatched = gateway.ok("POST", "/config/diff", {"tools": {"refund": {"enabled": False}}})
    assert "shop has not listed its tools" in " ".join(unmatched["faults"])
    assert [each["field"] for each in unmatched["differences"]] == ["enabled", "fixed"]
    assert "a-secret" not in str(unmatched)


def test_a_new_value_for_a_variable_in_the_servers_file_does_not_undo_what_was_applied():
    applied = {"refund": {"fixed": {"key": "old", "shop": "b"}, "require_approval": True}}
    file_then = {"refund": {"fixed": {"key": "old", "shop": "a"}}}
    file_now = {"refund": {"fixed": {"key": "new", "shop": "a"}}}
    in_force = {"refund": {"fixed": {"key": "new", "shop": "b"}, "require_approval": True}}
    assert with_later_edits(applied, file_then, file_now) == in_force
