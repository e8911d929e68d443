"""What `counterfoil connect` prints for each assistant."""

import json
import shlex

import pytest

from counterfoil.config.loading import load_config
from counterfoil.errors import Problem
from counterfoil_admin.cli.assistants.connect import Assistant, connect, snippet


@pytest.mark.parametrize("assistant", Assistant)
def test_each_snippet_is_a_file_of_its_assistants_and_is_never_served_back_to_us(assistant, tmp_path):
    def sources(text):
        path = tmp_path / ("mcp.toml" if assistant == "codex" else "mcp.json")
        path.write_text(text)
        return load_config(path).config.sources

    text = snippet(assistant, {"url": "http://127.0.0.1:1/mcp", "headers": {"Authorization": 'Bearer "x'}})
    assert sources(text.replace("counterfoil", "other"))["other"].headers == {"Authorization": 'Bearer "x'}
    assert sources(text) == {}
    program = snippet(assistant, {"command": "/my tools/é/counterfoil", "args": ["stdio"]})
    assert sources(program.replace("counterfoil", "other", 1)) == {}


@pytest.mark.parametrize(
    ("assistant", "step"),
    [
        ("codex", "`codex mcp login counterfoil`"),
        ("claude-code", "`/mcp`"),
        ("vscode", "`MCP: List Servers`"),
        ("cursor", "choose Connect"),
    ],
)
def test_connect_names_the_step_that_starts_the_sign_in(assistant, step, tmp_path, capsys):
    connect(Assistant(assistant), home=tmp_path)
    assert step in capsys.readouterr().err


def test_connect_says_to_copy_a_served_file_before_removing_its_servers(tmp_path, capsys):
    connect(Assistant.CLAUDE_CODE, home=tmp_path)
    assert "first copy the file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("assistant", "events", "stop_timeout"),
    [
        ("claude-code", "UserPromptSubmit PostToolUse PostToolUseFailure Stop", 30),
        ("codex", "UserPromptSubmit PostToolUse Stop", 30),
        ("gemini", "BeforeAgent AfterTool AfterAgent", 30_000),
    ],
)
def test_the_hooks_name_each_event_and_quote_their_paths(assistant, events, stop_timeout, tmp_path, capsys):
    connect(Assistant(assistant), hooks=True, client="ann", home=tmp_path / "my home")
    hooks = json.loads(capsys.readouterr().out)["hooks"]
    assert list(hooks) == events.split()
    [stop] = hooks[events.split()[-1]][0]["hooks"]
    assert (stop["type"], stop["timeout"]) == ("command", stop_timeout)
    assert shlex.split(stop["command"])[-6:] == ["hook", assistant, "--home", f"{tmp_path}/my home", "--client", "ann"]


def test_cursors_hooks_have_a_form_of_their_own(tmp_path, capsys):
    connect(Assistant.CURSOR, hooks=True, home=tmp_path)
    settings = json.loads(capsys.readouterr().out)
    assert settings["version"] == 1
    assert all("hook cursor" in settings["hooks"][name][0]["command"] for name in ("afterAgentResponse", "stop"))


def test_an_assistant_with_no_hook_is_refused(tmp_path):
    with pytest.raises(Problem, match="Choose from: claude-code, codex, gemini, cursor"):
        connect(Assistant.VSCODE, hooks=True, home=tmp_path)
