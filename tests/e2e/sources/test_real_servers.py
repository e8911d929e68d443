"""The main job: real MCP servers behind the installed command, driven by the official SDK."""

import hashlib
import json
import shutil
import subprocess

import jwt
import pytest
import rfc8785
from mcp import Client
from mcp.client.oauth import ClientCredentialsAuth

from tests.support.gateway import ROOT, code_of, program_source

pytestmark = pytest.mark.anyio

NODE = ROOT / "tests/node"
MEMORY = NODE / "node_modules/@modelcontextprotocol/server-memory/dist/index.js"
FILESYSTEM = ROOT / "tests/node/node_modules/@modelcontextprotocol/server-filesystem/dist/index.js"
needs_node = pytest.mark.skipif(not (shutil.which("node") and MEMORY.exists()), reason="needs Node and npm")


def node_source(name, *arguments, extra=""):
    return f'[sources.{name}]\ncommand = "node"\nargs = {json.dumps(list(map(str, arguments)))}\n{extra}\n'


def verified_by_pyjwt(gateway, receipt):
    key = jwt.PyJWKSet.from_dict(gateway.jwks)[jwt.get_unverified_header(receipt)["kid"]]
    return jwt.decode(receipt, key, algorithms=["ES256"], issuer=gateway.url, options={"verify_iat": False})


def sha256(value):
    return hashlib.sha256(rfc8785.dumps(value)).hexdigest()


async def rename_call_disable_restart(gateway, mode, *, action, rename, arguments, look_up, victim):
    """Returns the action's result, having checked all that the gateway says of it, before and after a restart."""
    assistant = json.loads(gateway.cli("client", "create", "assistant", "--scope", "mcp", "--json").stdout)
    scopes = "tools:read tools:write traces:read"
    script = json.loads(gateway.cli("client", "create", "script", "--scope", scopes, "--json").stdout)
    token = gateway.grant((script["client_id"], script["client_secret"]), scope=scopes).json()["access_token"]
    [(old, new)] = rename.items()

    def connect():
        url = f"{gateway.url}/mcp"
        return Client(url, mode=mode, auth=ClientCredentialsAuth(url, issuer=gateway.url, scopes=["mcp"], **assistant))

    gateway.ok("PATCH", f"/tools/{action}", {"rename": rename}, token=token)
    async with connect() as client:
        result = await client.call_tool(action, arguments)
        assert not result.is_error, result
        assert victim in [tool.name for tool in (await client.list_tools()).tools]
    gateway.ok("PATCH", f"/tools/{victim}", {"enabled": False}, token=token)
    wire = result.model_dump(by_alias=True, mode="json", exclude_none=True)
    receipt = result.meta["counterfoil/receipt"]

    async def all_is_true():
        claims = verified_by_pyjwt(gateway, receipt)
        assert (claims["tool"], claims["outcome"], claims["sub"]) == (action, "succeeded", "assistant")
        assert claims["jti"] == result.meta["counterfoil/call"]
        assert claims["arguments_sha256"] == sha256(arguments)
        assert claims["result_sha256"] == sha256({k: wire.get(k) for k in ("content", "structuredContent", "isError")})

        [trace] = gateway.get("/traces", token=token, tool=action, status="succeeded")["items"]
        assert (trace["id"], trace["receipt"], trace["arguments"]) == (claims["jti"], receipt, arguments)
        assert trace["source_arguments"] == {old if key == new else key: value for key, value in arguments.items()}
        assert trace["result"]["content"] == wire["content"]
        assert gateway.get(f"/tools/{action}", token=token)["revision"] == claims["policy"]

        async with connect() as client:
            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            assert victim not in tools
            assert new in tools[action].input_schema["required"]
            assert old not in tools[action].input_schema["properties"]
            assert (await client.call_tool(victim, {})).meta["counterfoil/error"]["code"] == "tool_disabled"
            looked = await client.call_tool(*look_up)
            assert not looked.is_error, looked
            assert "counterfoil/receipt" not in looked.meta

    await all_is_true()
    gateway.restart()
    await all_is_true()
    return result


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
async def test_git_and_time(serve, tmp_path):
    def git(*words):
        return subprocess.run(["git", "-C", tmp_path, *words], check=True, capture_output=True, text=True).stdout

    git("init")
    git("config", "user.name", "Test")
    git("config", "user.email", "test@example.com")
    (tmp_path / "notes.txt").write_text("hello")
    git("add", "notes.txt")
    gateway = serve('[sources.git]\ncommand = "mcp-server-git"\n[sources.time]\ncommand = "mcp-server-time"\n')

    result = await rename_call_disable_restart(
        gateway,
        "auto",
        action="git_commit",
        rename={"message": "summary"},
        arguments={"repo_path": str(tmp_path), "summary": "Add the notes"},
        look_up=("get_current_time", {"timezone": "UTC"}),
        victim="git_reset",
    )

    assert git("log", "--format=%s") == "Add the notes\n"
    assert git("rev-parse", "HEAD").strip() in result.content[0].text


@needs_node
async def test_filesystem_on_the_old_protocol(serve, tmp_path):
    gateway = serve(node_source("files", FILESYSTEM, tmp_path))
    assert "draft-07" in gateway.get("/tools/write_file")["input_schema"]["$schema"]
    path = tmp_path / "café.txt"

    await rename_call_disable_restart(
        gateway,
        "legacy",
        action="write_file",
        rename={"content": "text"},
        arguments={"path": str(path), "text": "one \U0001f600"},
        look_up=("read_text_file", {"path": str(path)}),
        victim="move_file",
    )
    gateway.patch("edit_file", rename={"edits[].oldText": "before", "edits[].newText": "after"})
    assert not gateway.call("edit_file", {"path": str(path), "edits": [{"before": "one", "after": "two"}]})["isError"]

    assert path.read_text() == "two \U0001f600"


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(program_source("crashing", "crashing_source.py"), id="python"),
        pytest.param(node_source("crashing", NODE / "crashing_source.mjs"), id="typescript", marks=needs_node),
    ],
)
def test_a_handler_that_goes_wrong_after_its_effect_is_unknown_and_not_sent_again(serve, source):
    gateway = serve(source)
    for tool in ("charge_and_crash", "charge_with_bad_output"):
        first, again = gateway.call(tool), gateway.call(tool)
        assert [gateway.trace(result)["status"] for result in (first, again)] == ["unknown", "refused"]
        assert code_of(first) == code_of(again) == "outcome_unknown"
    assert (gateway.folder / "effects.log").read_text().split() == ["charge_and_crash", "charge_with_bad_output"]
    refusals = [gateway.call("charge_nothing", {"amount": 5}) for _ in range(2)]
    assert [gateway.trace(result)["status"] for result in refusals] == ["failed", "failed"]


@needs_node
async def test_an_ordinary_working_sequence_meets_no_false_alarm(serve, tmp_path):
    for words in (["init"], ["config", "user.name", "Test"], ["config", "user.email", "test@example.com"]):
        subprocess.run(["git", "-C", tmp_path, *words], check=True, capture_output=True)
    memory = node_source("memory", MEMORY, extra=f'env = {{ MEMORY_FILE_PATH = "{tmp_path / ".git/memory.jsonl"}" }}')
    gateway = serve('[sources.git]\ncommand = "mcp-server-git"\n' + node_source("files", FILESYSTEM, tmp_path) + memory)
    repo, file = {"repo_path": str(tmp_path)}, {"path": str(tmp_path / "errors/not found.log")}
    carol = {"name": "Carol", "entityType": "person", "observations": ["Error: her login failed"]}
    note = {"entityName": "Carol", "contents": ["The request timed out"]}

    def edit(old, new):
        return "edit_file", file | {"edits": [{"oldText": old, "newText": new}]}

    def commit(message):
        return [("git_add", repo | {"files": ["errors"]}), ("git_commit", repo | {"message": message})]

    sequence = [
        ("create_directory", {"path": str(tmp_path / "errors")}),
        ("write_file", file | {"content": "Error: 404\nTraceback (most recent call last):\nExit code: 1\n"}),
        *[("read_text_file", file), ("git_status", repo)] * 2,
        *commit("Error: fix the failed build"),
        edit("404", "502 Bad Gateway"),
        *[("git_diff_unstaged", repo)] * 2,
        *commit("Work in progress"),
        edit("502 Bad Gateway", "404"),
        *commit("Work in progress"),
        edit("404", "502 Bad Gateway"),
        ("git_add", repo | {"files": ["errors"]}),
        ("git_reset", repo),
        ("git_create_branch", repo | {"branch_name": "fix/not-found"}),
        ("git_checkout", repo | {"branch_name": "fix/not-found"}),
        *[("git_log", repo)] * 2,
        ("move_file", {"source": file["path"], "destination": str(tmp_path / "failed.log")}),
        ("create_entities", {"entities": [carol, carol | {"name": "Error"}]}),
        ("create_relations", {"relations": [{"from": "Carol", "to": "Error", "relationType": "cannot fix"}]}),
        ("add_observations", {"observations": [note]}),
        *[("search_nodes", {"query": "Carol"}), ("read_graph", {}), ("open_nodes", {"names": ["Carol"]})] * 2,
        ("delete_observations", {"deletions": [{"entityName": "Carol", "observations": note["contents"]}]}),
        ("delete_entities", {"entityNames": ["Carol"]}),
    ]
    async with gateway.client() as client:
        results = [await client.call_tool(tool, arguments) for tool, arguments in sequence]
        assert [result.content for result in results if result.is_error] == []
        assert (await client.call_tool(*edit("absent", "present"))).is_error
    receipts = [result.meta["counterfoil/receipt"] for result in results if "counterfoil/receipt" in result.meta]
    assert [verified_by_pyjwt(gateway, receipt)["outcome"] for receipt in receipts] == ["succeeded"] * 21
    assert gateway.get("/traces", tool="edit_file", limit=1)["items"][0]["status"] == "failed"
