import asyncio
import json

import pytest
from mcp import MCPError, types

from counterfoil import verify_receipt

from tests.support.gateway import NEW, bare, id_of, receipt_of
from tests.support.raw_calls import RICH_RESULT
from tests.support.tools import obj

pytestmark = pytest.mark.anyio
both_eras = pytest.mark.parametrize("mode", ["auto", "legacy"])

RICH_TOOL = {
    "name": "rich",
    "title": "Rich",
    "description": "Has everything.",
    "inputSchema": obj(a={"type": ["string", "null"], "default": None}),
    "outputSchema": {"type": "object", "required": ["a"]},
    "annotations": {"destructiveHint": True},
    "_meta": {"example.com/x": 1},
}


@pytest.fixture(scope="module")
def gateway(serve_shared):
    config = bare() + '[server]\nallowed_hosts = ["tools.internal"]\nallowed_origins = ["https://app.example"]\n'
    config += '[tools.act]\nrepeat = "allow"\n'
    return serve_shared(config, files={"bare.tools.json": json.dumps([RICH_TOOL])})


def wire(model):
    return model.model_dump(by_alias=True, mode="json", exclude_none=True, exclude={"result_type"})


@both_eras
async def test_tools_and_results_pass_through_whole(gateway, mode):
    forged = {"counterfoil/receipt": "forged", "counterfoil/replayed": True, "example.com/y": 2}
    async with gateway.client(mode) as client:
        assert (client.protocol_version == NEW) == (mode == "auto")
        assert wire((await client.list_tools()).tools[-1]) == RICH_TOOL
        meta = {"example.com/z": 3, "counterfoil/subject": "ann"}
        result = wire(await client.call_tool("act", {"reply": RICH_RESULT | {"_meta": forged}}, meta=meta))
    assert result == RICH_RESULT | {"_meta": result["_meta"]}
    assert result["_meta"]["example.com/y"] == 2
    assert "counterfoil/replayed" not in result["_meta"]
    assert verify_receipt(receipt_of(result), gateway.jwks, result=result)["jti"] == id_of(result)
    assert gateway.received()[-1]["meta"] == {"example.com/z": 3}
    assert gateway.trace(result)["subject"] == "ann"


@both_eras
async def test_all_progress_arrives_in_order_before_the_result(gateway, mode):
    heard = []

    async def on_progress(progress, total, message):
        heard.append(message)

    async with gateway.client(mode) as client:
        await client.call_tool("act", {"progress": 20}, progress_callback=on_progress)
        await client.list_tools()
    assert heard == [f"#{step}" for step in range(20)]


@both_eras
async def test_200_concurrent_calls_each_get_their_own_result(gateway, mode):
    sent = [{"mode": mode, "n": n} for n in range(200)]
    async with gateway.client(mode, validate_tool_results=False) as client:
        results = await asyncio.gather(*(client.call_tool(("act", "look")[each["n"] % 2], each) for each in sent))
    assert [result.structured_content for result in results] == sent
    traces = {trace["id"]: trace for trace in gateway.get("/traces", limit=200)["items"]}
    assert [traces[result.meta["counterfoil/call"]]["result"]["structuredContent"] for result in results] == sent
    assert sorted(call["arguments"]["n"] for call in gateway.received()[-200:]) == list(range(200))


async def test_connected_clients_of_both_eras_hear_of_a_toggle_and_a_rename(gateway):
    notices = asyncio.Queue()

    async def on_message(message):
        if isinstance(message, types.ToolListChangedNotification):
            notices.put_nowait(message)

    async with (
        asyncio.timeout(30),
        gateway.client("legacy", message_handler=on_message) as old,
        gateway.client() as new,
        new.listen(tools_list_changed=True) as events,
    ):
        assert old.server_capabilities.tools.list_changed
        await old.list_tools()  # by now its stream for notices is open
        for change, properties in (({"enabled": False}, None), ({"enabled": True, "rename": {"a": "b"}}, ["b"])):
            gateway.patch("rich", **change)
            await notices.get()
            await anext(aiter(events))
            for client in (old, new):
                tools = {
                    tool.name: list(tool.input_schema.get("properties", ()))
                    for tool in (await client.list_tools()).tools
                }
                assert tools.get("rich") == properties
    gateway.ok("DELETE", "/tools/rich/overrides")


@both_eras
async def test_a_hidden_tool_looks_like_one_that_does_not_exist(gateway, mode):
    token = gateway.grant(gateway.new_client(f"limited-{mode}", "mcp", ["lo*"])).json()["access_token"]
    async with gateway.client(mode, token) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["look"]
        for name in ("act", "acts"):
            with pytest.raises(MCPError) as caught:
                await client.call_tool(name)
            assert (caught.value.code, caught.value.message) == (-32602, f"Unknown tool: {name}.")
    assert [t["status"] for t in gateway.get("/traces", client=f"limited-{mode}")["items"]] == ["refused"] * 2


@pytest.mark.parametrize("version", ["2025-03-26", "2025-06-18", "2025-11-25"])
def test_a_session_belongs_to_the_client_that_opened_it(gateway, version):
    def post(message, token, **headers):
        headers |= {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
        return gateway.request("POST", "/mcp/", {"jsonrpc": "2.0", "id": 1, **message}, token, headers)

    hello = {"protocolVersion": version, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    opened = post({"method": "initialize", "params": hello}, gateway.token)
    assert version in opened.text
    session = {"Mcp-Session-Id": opened.headers["mcp-session-id"]}
    assert post({"method": "ping"}, gateway.token, **session).status_code == 200
    assert post({"method": "ping"}, gateway.new_token("mcp"), **session).status_code == 404


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "evil.example"}, 421),
        ({"Host": "localhost.evil.example"}, 421),
        ({"Host": "tools.internal:8750"}, 200),
        ({"Origin": "https://evil.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "https://app.example"}, 200),
    ],
)
def test_host_and_origin_are_checked(gateway, headers, status):
    assert gateway.rpc("tools/list", headers=headers).status_code == status


def test_bad_json_is_a_parse_error(gateway):
    headers = {"Accept": "*/*", "Content-Type": "application/json", "MCP-Protocol-Version": NEW}
    response = gateway.request("POST", "/mcp", b'{"jsonrpc": ', headers=headers)
    assert (response.status_code, response.json()["error"]["code"]) == (400, -32700)
