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

from tests.support.gateway import ROOT

pytestmark = pytest.mark.anyio

FILESYSTEM = ROOT / "tests/node/node_modules/@modelcontextprotocol/server-filesystem/dist/index.js"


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


@pytest.mark.skipif(not (shutil.which("node") and FILESYSTEM.exists()), reason="needs Node and npm")
async def test_filesystem_on_the_old_protocol(serve, tmp_path):
    gateway = serve(f'[sources.files]\ncommand = "node"\nargs = {json.dumps([str(FILESYSTEM), str(tmp_path)])}\n')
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
