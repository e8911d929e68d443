"""What a new user meets: no config at all."""

import json
import shlex
import stat
import subprocess

import pytest

from tests.support.gateway import Gateway, code_of, environment, run, text_of


@pytest.mark.anyio
async def test_the_printed_commands_lead_to_a_working_tracker(serve):
    gateway = serve()
    assert f"{gateway.url}/mcp" in gateway.banner
    connect, token_create, tools_list, traces_list = (line for line in gateway.banner.splitlines() if "--home" in line)

    def type_in(line):
        return subprocess.run(shlex.split(line), env=environment(), capture_output=True, text=True, check=True).stdout

    assert f"{gateway.url}/mcp" in type_in(connect)
    assert "delete_task" in type_in(tools_list)
    async with gateway.client(token=type_in(token_create).removesuffix("\n")) as client:
        task = (await client.call_tool("create_task", {"title": "Water the plants"})).structured_content
        await client.call_tool("update_task", {"task_id": task["id"], "status": "done"})
        await client.call_tool("list_tasks")
        deleted = await client.call_tool("delete_task", {"task_id": "T-1"})
    assert deleted.meta["counterfoil/call"] in type_in(traces_list)

    gateway.restart()
    assert gateway.call("list_tasks", {"status": "done"})["structuredContent"] == {"tasks": [task | {"status": "done"}]}
    assert gateway.call("get_task", {"task_id": "T-1"})["structuredContent"]["status"] == "deleted"
    assert text_of(gateway.call("get_task", {"task_id": "T-9"})) == "There is no task T-9."
    assert code_of(gateway.call("delete_task", {"task_id": "T-9"})) == "ungrounded_argument"
    for path in (gateway.home, *gateway.home.rglob("*")):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


def test_trying_the_example_leaves_its_names_free(serve):
    gateway = serve()
    (gateway.folder / "mine.py").write_text("import counterfoil\n@counterfoil.tool\ndef delete_task(): ...\n")
    gateway.config.write_text('[sources.mine]\npython = "mine.py"\n')
    assert gateway.restart().tool_names() == ["delete_task"]


def test_credentials_made_before_the_first_start_work(tmp_path):
    token = run("token", "create", "--scope", "mcp", "--home", tmp_path / "home").stdout
    client = json.loads(run("client", "create", "ci", "--scope", "mcp", "--json", "--home", tmp_path / "home").stdout)
    assert list(client) == ["client_id", "client_secret"]
    gateway = Gateway(tmp_path, None)
    try:
        gateway.start()
        assert "get_task" in gateway.tool_names(token.removesuffix("\n"))
        assert gateway.grant(tuple(client.values())).json()["scope"] == "mcp"
    finally:
        gateway.close()


def test_the_demo_shows_what_stopped_each_failure(tmp_path):
    done = run("demo", "--home", tmp_path / "untouched")
    assert done.returncode == 0, done.stderr
    for words in ("scripted", "verified", "unbacked_claim", "ungrounded_argument", "not sent again"):
        assert words in done.stdout
    assert not (tmp_path / "untouched").exists()
