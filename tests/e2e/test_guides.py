"""The guides and the example config do what they say, when they are followed step by step."""

import os
import re
import shutil
import subprocess
from contextlib import closing

import pytest

from tests.support.gateway import BIN, ROOT, environment, text_of
from tests.support.model import ScriptedModel, call, calls

PAGES = {path.name: path.read_text() for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}


def test_the_example_config_works(serve):
    gateway = serve(None, "--config", ROOT / "examples/counterfoil.toml")
    assert "Receipt: call_" in text_of(gateway.call("void_invoice", {"invoice": "INV-1"}))


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_walk_through_does_what_it_says(serve):
    follow(PAGES["guard-a-delete.md"], serve)


def test_the_chat_recipe_does_what_it_says(serve):
    with closing(ScriptedModel()) as model:
        model.will("Deleted.", calls(call("list_tasks")), calls(call("delete_task", task_id="T-3")), "Deleted.")
        follow(PAGES["chat.md"].partition("## The request")[0].replace("http://127.0.0.1:11434/v1", model.url), serve)


def follow(page, serve):
    """Each block is run in order. The `text` blocks are what they must print, with … for any text."""
    blocks = re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)
    [config] = [text for kind, text in blocks if kind == "toml"]
    gateway = serve(config)
    script = ["set -e"]
    for kind, text in blocks:
        if kind == "python":
            script.append(f"python - <<'PYTHON'\n{text}PYTHON")
        elif kind == "sh" and text != "counterfoil serve\n":
            script.append(text)
    done = subprocess.run(
        ["bash", "-c", "\n".join(script).replace("http://127.0.0.1:8750", gateway.url)],
        env=environment(COUNTERFOIL_HOME=str(gateway.home), PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}"),
        cwd=gateway.folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    printed = [piece for kind, text in blocks if kind == "text" for piece in re.split(r"…|\n", text)]
    assert any(printed)
    assert re.search(".*".join(map(re.escape, filter(None, printed))), done.stdout, re.DOTALL), done.stdout
