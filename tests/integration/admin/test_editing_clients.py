"""Changing a client's tools after it is made."""

import json
import secrets

import anyio
import pytest
from mcp import types

from tests.support.gateway import bare, id_of
from tests.support.oauth import App, Visitor, fields_of

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def gateway(serve_shared):
    return serve_shared(bare("bare", "--tasks") + "[tools.act]\nrequire_approval = true")


def new_client(gateway, scope="mcp", tools=None):
    name, _ = gateway.new_client(f"c-{secrets.token_hex(4)}", scope, tools)
    return name, gateway.new_token(scope, name)


def test_an_edit_holds_for_existing_tokens_and_is_logged(gateway):
    name, token = new_client(gateway, tools=["look"])
    assert gateway.tool_names(token) == ["look"]
    for change, offered in (
        ({"tools": ["*_task"]}, ["delete_task", "get_task"]),
        ({"tool_search": True}, ["search_tools", "call_tool"]),
        ({"tool_search": False}, ["delete_task", "get_task"]),
        ({}, ["delete_task", "get_task"]),
        ({"tools": []}, []),
        ({"tools": None}, gateway.tool_names()),
    ):
        assert gateway.ok("PATCH", f"/clients/{name}", change).items() >= change.items()
        assert gateway.tool_names(token) == offered

    changes = [each for each in gateway.get("/changes")["items"] if each["operation"] == "client.update"]
    assert len([each for each in changes if each["target"] == name]) == 5
    assert (changes[0]["before"]["tools"], changes[0]["after"]["tools"]) == ([], None)


def test_nobody_adds_a_tool_or_a_scope_that_they_lack(gateway):
    own, token = new_client(gateway, "mcp access:write", ["get_*"])
    other, _ = new_client(gateway, tools=["act", "look"])
    chatty, _ = new_client(gateway, "chat", [])

    def status(name, change):
        return gateway.api("PATCH", f"/clients/{name}", change, token=token).status_code

    for tools in (None, ["*"], ["get_*", "delete_task"], ["g*"]):
        assert (status(own, {"tools": tools}), status(other, {"tools": tools})) == (403, 403)
    assert status(chatty, {"tools": ["get_task"]}) == 403
    assert status(other, {"tools": ["look", "get_task"], "tool_search": True}) == 200
    assert status(other, {"tools": ["act"]}) == 403
    assert gateway.api("PATCH", f"/clients/{own}", {}, token=new_client(gateway)[1]).status_code == 403


def test_bad_edits_are_refused(gateway):
    name, _ = new_client(gateway)
    for change in ({"tools": ["a b"]}, {"tools": "look"}, {"scope": "chat"}, {"tool_search": "yes"}):
        assert gateway.api("PATCH", f"/clients/{name}", change).json()["code"] == "invalid_request"
    gateway.ok("DELETE", f"/clients/{name}")
    codes = [gateway.api("PATCH", f"/clients/{each}", {}).json()["code"] for each in (name, "none", App(gateway).id)]
    assert codes == ["revoked", "not_found", "conflict"]


def test_a_client_that_signed_in_never_gets_more_than_its_operator_has(gateway):
    app = App(gateway)
    token = app.connect(Visitor.operator(gateway, tools=["*_task"]))["access_token"]
    for tools, offered in ((["get_*", "look"], ["get_task"]), (["*"], ["delete_task", "get_task"])):
        gateway.ok("PATCH", f"/clients/{app.id}", {"tools": tools})
        assert gateway.tool_names(token) == offered
    gateway.ok("PATCH", f"/clients/{app.id}", {"tool_search": True})
    found = gateway.call("search_tools", {"query": ""}, token=token)["structuredContent"]["tools"]
    assert [tool["name"] for tool in found] == ["delete_task", "get_task"]


def test_a_held_call_expires_when_its_client_loses_the_tool(gateway):
    name, token = new_client(gateway)
    held = gateway.call("act", token=token)
    gateway.ok("PATCH", f"/clients/{name}", {"tools": ["a*"]})
    assert gateway.trace(held)["status"] == "awaiting_approval"
    gateway.ok("PATCH", f"/clients/{name}", {"tools": ["look"]})
    assert not gateway.api("POST", f"/calls/{id_of(held)}/approve", {}).is_success
    assert (gateway.trace(held)["status"], gateway.sent("act")) == ("denied", [])


async def test_a_session_hears_of_an_edit_that_another_node_made(gateway):
    async def note(message):
        if isinstance(message, types.ToolListChangedNotification):
            told.set()

    told = anyio.Event()
    name, token = new_client(gateway)
    async with gateway.client("legacy", token, message_handler=note) as client:
        await client.list_tools()
        gateway.sql("UPDATE clients SET tools = ? WHERE id = ?", json.dumps(["look"]), name)
        with anyio.fail_after(30):
            await told.wait()
        assert [tool.name for tool in (await client.list_tools()).tools] == ["look"]


async def test_a_listening_client_hears_of_an_edit(gateway):
    name, token = new_client(gateway)
    async with gateway.client("auto", token) as client, client.listen(tools_list_changed=True) as events:
        gateway.ok("PATCH", f"/clients/{name}", {"tool_search": True})
        with anyio.fail_after(30):
            await anext(aiter(events))
        assert [tool.name for tool in (await client.list_tools()).tools] == ["search_tools", "call_tool"]


def test_the_command_line_and_the_console_create_and_edit(gateway):
    def settings(name):
        [client] = [each for each in gateway.get("/clients", limit=200)["items"] if each["client_id"] == name]
        return client["tools"], client["tool_search"]

    def submit(**fields):
        page = visitor.get("/console/access/clients")
        return visitor.send("POST", "/console/access/clients", {"Origin": gateway.url}, data=fields_of(page) | fields)

    gateway.cli("client", "create", "by-cli", "--scope", "mcp", "--tool-search")
    gateway.cli("client", "edit", "by-cli", "--tools", "look", "--tools", "act")
    assert settings("by-cli") == (["look", "act"], True)
    gateway.cli("client", "edit", "by-cli", "--no-tools", "--no-tool-search")
    assert settings("by-cli") == ([], False)
    gateway.ok("PATCH", "/clients/by-cli", {"tools": None})
    assert "*" in gateway.cli("client", "edit", "by-cli", "--tool-search").stdout
    assert "Give --tools" in gateway.cli("client", "edit", "by-cli").stderr

    visitor = Visitor.operator(gateway)
    submit(intent="create", name="by-page", scope="mcp", tool_search="true")
    assert settings("by-page") == (None, True)
    submit(intent="edit", target="by-page", tools="look, get_*")
    assert settings("by-page") == (["look", "get_*"], False)
    assert 'value="bad/glob"' in submit(intent="edit", target="by-page", tools="bad/glob").text
    submit(intent="edit", target="by-page", tools="")
    assert settings("by-page") == ([], False)


def test_an_assistant_edits_a_client_at_the_admin_endpoint(gateway):
    name, token = new_client(gateway)
    params = {"name": "update_client", "arguments": {"client_id": name, "tools": None, "tool_search": True}}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    headers = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    result = gateway.request("POST", "/admin/mcp", request, headers=headers).json()["result"]
    assert result["structuredContent"]["tool_search"] is True
    assert gateway.tool_names(token) == ["search_tools", "call_tool"]
