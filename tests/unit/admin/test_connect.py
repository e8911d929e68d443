"""What `counterfoil connect` prints for each assistant."""

import pytest

from counterfoil.config.loading import load_config
from counterfoil_admin.cli.connect import Assistant, connect, snippet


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
