"""The guides and the example config do what they say, when they are followed step by step."""

import os
import re
import shutil
import subprocess
from contextlib import closing

import pytest

from tests.support.gateway import BIN, ROOT, environment, free_port, text_of
from tests.support.model import ScriptedModel, call, calls

PAGES = {path.name: path.read_text() for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}


def test_the_example_config_works(serve):
    gateway = serve(None, "--config", ROOT / "examples/counterfoil.toml")
    assert "Receipt: call_" in text_of(gateway.call("void_invoice", {"invoice": "INV-1"}))


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_walk_through_does_what_it_says(serve, tmp_path):
    port = free_port()
    page = PAGES["guard-a-delete.md"].replace(":8751", f":{port}")
    before, _, after = page.partition("```sh\ncounterfoil serve\n```")
    start_api, init, report, policy = blocks_in(before)
    with subprocess.Popen([*start_api[1].split(), str(port)], env=with_path(), stderr=subprocess.PIPE) as api:
        try:
            next(line for line in api.stderr if b"running" in line)
            run_blocks([init, report], tmp_path, with_path())
            assert policy[1] in (tmp_path / "counterfoil.toml").read_text()
            follow(after, serve((tmp_path / "counterfoil.toml").read_text()))
        finally:
            api.kill()


def test_the_chat_recipe_does_what_it_says(serve):
    with closing(ScriptedModel()) as model:
        model.will("Deleted.", calls(call("list_tasks")), calls(call("delete_task", task_id="T-3")), "Deleted.")
        page = PAGES["chat.md"].partition("## The request")[0].replace("http://127.0.0.1:11434/v1", model.url)
        [config] = [text for kind, text in blocks_in(page) if kind == "toml"]
        follow(page, serve(config))


def blocks_in(page):
    return re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)


def with_path(**more):
    return environment(PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}", **more)


def follow(page, gateway):
    blocks = blocks_in(page.replace("http://127.0.0.1:8750", gateway.url))
    run_blocks(blocks, gateway.folder, with_path(COUNTERFOIL_HOME=str(gateway.home)))


def run_blocks(blocks, folder, env):
    """Each block is run in order. The `text` blocks are what they must print, with … for any text."""
    script = ["set -e"]
    for kind, text in blocks:
        if kind == "python":
            script.append(f"python - <<'PYTHON'\n{text}PYTHON")
        elif kind == "sh":
            script.append(text)
    done = subprocess.run(["bash", "-c", "\n".join(script)], env=env, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    printed = [piece for kind, text in blocks if kind == "text" for piece in re.split(r"…|\n", text)]
    assert any(printed)
    assert re.search(".*".join(map(re.escape, filter(None, printed))), done.stdout, re.DOTALL), done.stdout
