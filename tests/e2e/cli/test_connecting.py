"""`stdio`, `connect`, `doctor` and /admin/mcp."""

import asyncio
import json
import sqlite3
import subprocess
import tomllib
from contextlib import closing

import anyio
import pytest
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.oauth import BearerAuth

from counterfoil.config.model import Config

from tests.support.gateway import BIN, bare, environment, run

T1 = {"task_id": "T-1"}
NOISY = """import counterfoil, os
print("noise")
@counterfoil.tool()
def shout():
    os.write(1, b"noise\\n")
    return "é"
"""


@pytest.mark.anyio
@pytest.mark.parametrize("era", ["auto", "legacy"])
async def test_what_connect_prints_starts_a_bridge_to_the_running_server(tasks, era):
    async def hear(message):
        if isinstance(message, types.ToolListChangedNotification):
            changed.set()

    async def progress(*report):
        reports.append(report)

    entry = json.loads(tasks.cli("connect", "claude-desktop").stdout)["mcpServers"]["counterfoil"]
    changed, reports = asyncio.Event(), []
    with anyio.fail_after(60):
        async with Client(StdioServerParameters(**entry), mode=era, message_handler=hear, cache=None) as client:
            result = await client.call_tool("act", {"progress": 2, "n": 2**60, "era": era}, progress_callback=progress)
            assert (result.structured_content["n"], len(reports)) == (2**60, 2)
            assert tasks.get(f"/traces/{result.meta['counterfoil/call']}")["client"] == "claude-desktop"
            if era == "legacy":
                await anyio.to_thread.run_sync(tasks.restart)
                assert "look" in [tool.name for tool in (await client.list_tools()).tools]
                while not changed.is_set():
                    tasks.patch("look", enabled=not tasks.get("/tools/look")["enabled"])
                    await anyio.sleep(0.1)
    tokens = tasks.get("/tokens", client="claude-desktop")["items"]
    assert tokens
    assert all(token["revoked_at"] for token in tokens)


def test_a_terminated_bridge_revokes_its_token(tasks):
    command = [BIN / "counterfoil", "stdio", "--home", tasks.home, "--client", "terminated"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment()) as bridge:
        bridge.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        bridge.stdin.flush()
        bridge.stdout.readline()
        bridge.terminate()
        assert bridge.wait(30) == 0
    assert [bool(token["revoked_at"]) for token in tasks.get("/tokens", client="terminated")["items"]] == [True]


def test_with_no_server_it_serves_itself_and_prints_nothing_but_protocol(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    (tmp_path / "counterfoil.toml").write_text('[sources.noisy]\npython = "noisy.py"')
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    messages = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "shout"}},
    ]
    lines = "\r\n".join(["not json", *(json.dumps({"jsonrpc": "2.0"} | message) for message in messages)])
    command = [BIN / "counterfoil", "stdio", "--home", tmp_path / "home"]
    done = subprocess.run(
        command, input=lines, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=60
    )
    replies = {reply["id"]: reply for reply in map(json.loads, done.stdout.splitlines()) if "id" in reply}
    assert (done.returncode, replies[None]["error"]["code"], replies[2]["result"]["content"][0]["text"]) == (
        0,
        -32700,
        "é",
    )
    assert done.stderr.count("noise") == 2
    with closing(sqlite3.connect(tmp_path / "home/counterfoil.db")) as database:
        assert database.execute("SELECT revoked_at IS NOT NULL FROM tokens").fetchall() == [(1,)]


def test_connect_can_include_a_token_that_works(tasks):
    entry = tomllib.loads(tasks.cli("connect", "codex", "--token").stdout)["mcp_servers"]["counterfoil"]
    assert entry["url"] == f"{tasks.url}/mcp"
    assert "act" in tasks.tool_names(entry["http_headers"]["Authorization"].removeprefix("Bearer "))


def test_connect_takes_another_name_once_the_first_is_revoked(tasks):
    tasks.cli("connect", "cursor", "--token")
    tasks.ok("DELETE", "/clients/cursor")
    assert tasks.cli("connect", "cursor", "--token").returncode == 1
    printed = tasks.cli("connect", "cursor", "--token", "--stdio", "--client", "cursor-2").stdout
    entry = json.loads(printed)["mcpServers"]["counterfoil"]
    assert "cursor-2" in entry["args"]
    assert tasks.trace(tasks.call("act", token=entry["env"]["COUNTERFOIL_TOKEN"]))["client"] == "cursor-2"


def test_a_reload_says_which_policies_have_lost_their_tool(tasks):
    before = tasks.config.read_text()
    tasks.config.write_text(f"{before}\n[tools.old_act]\nrequire_approval = true")
    try:
        assert "[tools.old_act] matches no tool" in tasks.cli("sources", "reload").stderr
    finally:
        tasks.config.write_text(before)
        tasks.ok("POST", "/sources/reload")


def test_doctor_names_faults_and_drafts_policies(tasks, tmp_path):
    config = tmp_path / "c.toml"
    config.write_text(
        bare("bare", "--tasks") + '[sources.gone]\ncommand = "no-such-program"\n[tools.delet_task]\npin = true'
    )
    done = tasks.cli("doctor", "--config", config, "--json")
    report = json.loads(done.stdout)
    levels = {finding["about"]: finding["level"] for finding in report["findings"]}
    assert levels == dict.fromkeys(("config", "database", "keys", "source bare"), "ok") | {
        "source gone": "failed",
        "policies": "warning",
    }
    assert (done.returncode, "Did you mean 'delete_task'" in done.stdout) == (1, True)
    policy = Config.model_validate(tomllib.loads(report["suggested"])).tools["delete_task"]
    assert (policy.grounded, policy.require_approval, policy.preview.tool) == (["task_id"], False, "get_task")
    assert "destructive tools are unguarded: delete_task" in tasks.log
    assert not (tmp_path / "bare.log").exists()


def test_doctor_finds_a_broken_home_and_makes_nothing(tmp_path):
    (tmp_path / "counterfoil.db").write_text("not a database" * 99)
    (tmp_path / "counterfoil.toml").write_text("[source]")
    done = run("doctor", "--home", tmp_path, cwd=tmp_path)
    assert [line.split()[1] for line in done.stdout.splitlines() if line.startswith("failed")] == [
        "config",
        "database",
        "keys",
    ]
    assert not (tmp_path / "keys.json").exists()


@pytest.mark.anyio
@pytest.mark.parametrize("era", ["auto", "legacy"])
async def test_an_assistant_administers_the_gateway_within_its_scopes(tasks, era):
    def admin(scope):
        return Client(f"{tasks.url}/admin/mcp", auth=BearerAuth(tasks.new_token(scope, f"helper-{era}")), mode=era)

    tasks.call("get_task", T1)
    async with admin("tools:read") as reader:
        assert {tool.name for tool in (await reader.list_tools()).tools} == {
            "list_tools",
            "get_tool",
            "draft_policy",
            "diff_config",
            "list_sources",
        }
        with pytest.raises(MCPError, match="Unknown tool"):
            await reader.call_tool("disable_tool", {"name": "act"})
    async with admin("tools:write traces:read") as writer:
        await writer.call_tool("disable_tool", {"name": "act"})
        for old, new in (("task_id", "id"), ("id", "record")):
            await writer.call_tool("rename_parameter", {"name": "get_task", "old": old, "new": new})
        stale = await writer.call_tool("patch_tool", {"name": "act", "policy": {"enabled": True}, "revision": 1})
        misspelt = await writer.call_tool("list_traces", {"clint": "x"})
        found = await writer.call_tool("list_traces", {"client": tasks.client_id, "since": "1h", "limit": 5})
    assert ("act" in tasks.tool_names(), tasks.get("/tools/get_task")["rename"]) == (False, {"task_id": "record"})
    assert (stale.is_error, "Did you mean 'client'" in misspelt.content[0].text) == (True, True)
    assert [trace["arguments"] for trace in found.structured_content["items"]] == [T1]
    assert tasks.get("/changes", target="act")["items"][0]["actor"] == f"helper-{era}"


def test_a_source_is_reached_with_its_own_client_credentials(tasks, serve):
    def source(name, secret):
        oauth = f'oauth = {{ client_id = "{client_id}", client_secret = "{secret}", scope = "mcp" }}'
        return f'[sources.{name}]\nurl = "{tasks.url}/mcp"\nprefix = "{name}_"\n{oauth}\n'

    client_id, secret = tasks.new_client("outer-gateway", "mcp")
    outer = serve(source("inner", secret) + source("wrong", "a-wrong-secret"))
    for number in range(2):
        assert not outer.call("inner_act", {"n": number})["isError"]
        [token, *_] = tasks.get("/tokens", client=client_id)["items"]
        tasks.ok("DELETE", f"/tokens/{token['id']}")
    assert len(tasks.get("/traces", client=client_id)["items"]) == len(tasks.sent("act")) == 2
    assert "client credentials" in outer.source("wrong")["last_error"]
    assert secret not in outer.log
