import json
import socket
import subprocess
import sys

import pytest

from tests.support.gateway import BIN, ROOT, environment, id_of, receipt_of, run


@pytest.fixture(scope="module")
def gateway(serve_shared):
    return serve_shared()


def failure(done, status):
    assert (done.returncode, done.stdout) == (status, ""), done
    [line] = done.stderr.splitlines()
    return line


def test_tools_are_changed_from_the_command_line(gateway):
    assert gateway.cli("tools", "disable", "create_task").stdout.startswith("create_task is disabled")
    assert "create_task" not in gateway.tool_names()
    gateway.cli("tools", "rename-param", "create_task", "title", "name")
    settings = ["rate_limit=5/minute", "show_receipt=true", "defaults.title=Untitled", "description=42"]
    tool = json.loads(gateway.cli("tools", "set", "create_task", *settings, "--json").stdout)
    assert (tool["rate_limit"], tool["show_receipt"], tool["defaults"]) == ("5/minute", True, {"title": "Untitled"})
    table = [line.split() for line in gateway.cli("tools", "list").stdout.splitlines()]
    assert ["create_task", "counterfoil-example", "no", "yes", "-", "title", ">", "name", "-"] in table
    assert "enabled: yes > no" in gateway.cli("changes").stdout
    assert json.loads(gateway.cli("tools", "reset", "create_task", "--json").stdout)["overridden"] == []

    assert "Did you mean 'title'" in failure(gateway.cli("tools", "rename-param", "create_task", "titel", "x"), 2)
    assert "Did you mean 'create_task'" in failure(gateway.cli("tools", "show", "create_tsk"), 1)


def test_another_machine_needs_a_url_and_a_token(gateway, tmp_path):
    def tools(*words, **env):
        return run("tools", *words, "--home", tmp_path, env=env)

    assert "No server is running" in failure(tools("list"), 1)
    assert "COUNTERFOIL_TOKEN" in failure(tools("list", "--url", gateway.url), 2)
    reader = {"COUNTERFOIL_URL": gateway.url, "COUNTERFOIL_TOKEN": gateway.new_token("tools:read")}
    assert len(json.loads(tools("list", "--json", **reader).stdout)["items"]) == 5
    assert "tools:write" in failure(tools("disable", "get_task", **reader), 1)
    assert "COUNTERFOIL_TOKEN" in failure(gateway.cli("tools", "list", "--url", "http://127.0.0.1:9"), 2)


def test_traces_are_shown_exported_and_followed(gateway, tmp_path):
    call = id_of(gateway.call("get_task", {"task_id": "\x1b[31m[bold]\x9b"}))
    shown = gateway.cli("traces", "show", call).stdout
    assert "[bold]" in shown
    assert not {"\x1b", "\x9b"} & set(shown)
    gateway.cli("traces", "export", "--format", "csv", "--tool", "get_task", "-o", tmp_path / "out.csv")
    assert call in (tmp_path / "out.csv").read_text()

    command = [BIN / "counterfoil", "traces", "tail", "--json", "--tool", "get_task", "--home", gateway.home]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as tail:
        try:
            assert json.loads(tail.stdout.readline())["id"] == call
            later = id_of(gateway.call("get_task", {"task_id": "T-2"}))
            assert json.loads(tail.stdout.readline())["id"] == later
        finally:
            tail.kill()


def test_verify_needs_only_the_keys(gateway, tmp_path):
    gateway.call("list_tasks")
    done, failed = (receipt_of(gateway.call(tool, {"task_id": "T-3"})) for tool in ("delete_task", "update_task"))
    keys = tmp_path / "keys.json"
    keys.write_text(json.dumps(gateway.jwks), "utf-8-sig")
    (tmp_path / "receipt").write_text(f"{done}\r\n")
    checked = run("verify", tmp_path / "receipt", "--jwks", keys, "--arguments", '{ "task_id": "T-3" }')
    assert (checked.returncode, json.loads(checked.stdout)["tool"]) == (0, "delete_task")
    assert run("verify", done, "--jwks", f"{gateway.url}/.well-known/receipt-keys.json").returncode == 0
    assert run("verify", failed, "--jwks", keys).returncode == 1
    assert run("verify", "-", "--jwks", keys, "--any-outcome", stdin=failed).returncode == 0
    assert "other arguments" in failure(run("verify", done, "--jwks", keys, "--arguments", "{}"), 1)
    assert "not valid JSON" in failure(run("verify", done, "--jwks", keys, "--arguments", "{"), 2)
    assert "altered" in failure(run("verify", done[:-4], "--jwks", keys), 1)


@pytest.mark.parametrize(
    ("words", "config", "says"),
    [
        (["serve"], "[sources.a]\ncomand = 'x'", "Did you mean 'command'"),
        (["serve"], "[sources.a]\ncommand = '${NOT_SET}'", "NOT_SET is not set"),
        (["serve", "--config", "missing.toml"], "", "No such file"),
        (["serve", "--no-auth", "--public-url", "https://example.com"], "", "this machine only"),
        (["serve", "--public-url", "example.com"], "", "a scheme and a host"),
        (["token", "create", "--scope", "tool:read"], "", "Did you mean 'tools:read'"),
        (["token", "create", "--scope", "mcp", "--ttl", "soon"], "", "like 90s"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(words, config, says, tmp_path):
    (tmp_path / "counterfoil.toml").write_text(config)
    assert says in failure(run(*words, "--home", tmp_path / "home", cwd=tmp_path), 2)
    assert not (tmp_path / "home").exists()


def test_a_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is already in use" in failure(run("serve", "--port", port, "--home", tmp_path / "h"), 1)
    assert not (tmp_path / "h").exists()


def test_config_check_masks_secrets():
    path = ROOT / "tests/cases/configs/cursor.mcp.json"
    assert json.loads(run("config", "check", path, "--json", env={"DOCS_TOKEN": "test-token"}).stdout) == {
        "sources": {
            "git": {"command": "uvx", "args": ["mcp-server-git"], "env": {"GIT_AUTHOR_NAME": "Test"}},
            "docs": {"url": "http://127.0.0.1:9000/mcp", "headers": {"Authorization": "***"}},
        }
    }


def test_the_command_starts_without_the_slow_libraries():
    code = "import sys, counterfoil_admin.cli.commands; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"mcp", "sqlalchemy", "pydantic", "httpx2", "starlette", "cryptography"}


def test_a_hooks_tool_event_loads_only_what_it_needs(tmp_path):
    code = "import sys; from counterfoil_admin.cli.main import main; main(); print(*sys.modules)"
    event = '{"hook_event_name": "PostToolUse", "session_id": "s", "tool_name": "Bash"}'
    command = [sys.executable, "-c", code, "hook", "codex", "--home", tmp_path]
    reply, *loaded = subprocess.check_output(command, input=event, text=True).split()
    assert (reply, len(list(tmp_path.glob("hooks/*.events")))) == ("{}", 1)
    assert not set(loaded) & {"typer", "pydantic", "sqlalchemy", "httpx2", "asyncio", "dataclasses", "logging"}


def test_a_hook_whose_input_never_ends_gives_up(tmp_path):
    command = [sys.executable, "-m", "counterfoil_admin", "hook", "codex", "--home", tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as hook:
        assert (hook.wait(60), hook.stdout.read()) == (0, b"{}\n")
