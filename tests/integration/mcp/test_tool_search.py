"""`search_tools` and `call_tool` at /mcp, and what a hook makes of them."""

import json
import secrets

import pytest
from mcp import types

from counterfoil import verify_receipt

from tests.support.gateway import (
    bare,
    code_of,
    eventually,
    id_of,
    is_replay,
    key,
    program_source,
    receipt_of,
    text_of,
    within,
)
from tests.support.hooks import ASSISTANTS, Session, note_of

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning")]
CONFIG = """
[tools.delete_task]
rename = { task_id = "id" }
[tools.act]
require_approval = true
"""


@pytest.fixture(scope="module")
def gateway(serve_shared):
    return serve_shared(bare("bare", "--tasks") + program_source("asking", "asking_source.py", "asking") + CONFIG)


class Searcher:
    def __init__(self, gateway, tools=None):
        self.gateway, self.name = gateway, f"searcher-{secrets.token_hex(4)}"
        gateway.ok("POST", "/clients", {"name": self.name, "scope": "mcp", "tools": tools, "tool_search": True})
        self.token = gateway.new_token("mcp", self.name)

    def send(self, tool, arguments, **how):
        return self.gateway.call(tool, arguments, token=self.token, **how)

    def find(self, query, **more):
        result = self.send("search_tools", {"query": query, **more})
        assert json.loads(text_of(result)) == result["structuredContent"]
        return {tool["name"]: tool for tool in result["structuredContent"]["tools"]}

    def call(self, name, arguments, **how):
        return self.send("call_tool", {"name": name, "arguments": arguments}, **how)


@pytest.fixture
def searcher(gateway):
    return Searcher(gateway)


def test_only_a_client_with_search_is_offered_it(gateway, searcher):
    assert gateway.tool_names(searcher.token) == ["search_tools", "call_tool"]
    assert "call_tool" not in gateway.tool_names()
    refused = gateway.rpc("tools/call", {"name": "call_tool", "arguments": {"name": "look"}}).json()
    assert "Unknown tool: call_tool" in refused["error"]["message"]


def test_search_shows_what_the_client_may_use_as_it_is_advertised(gateway):
    limited = Searcher(gateway, ["*_task"])
    found = limited.find("get rid of a ticket")
    assert [(name, tool["action"]) for name, tool in found.items()] == [("delete_task", True), ("get_task", False)]
    assert list(found["delete_task"]["inputSchema"]["properties"]) == ["id"]
    assert list(limited.find("", limit=1000)) == ["delete_task", "get_task"]
    assert len(limited.find("task", limit=1)) == 1
    assert limited.find("act") == {}

    forbidden, missing = limited.call("act", {}), limited.call("acx", {})
    assert (forbidden["isError"], code_of(forbidden)) == (True, "unknown_tool")
    assert text_of(forbidden).replace("act", "acx") == text_of(missing)


def test_search_follows_the_catalog(gateway, searcher):
    assert searcher.find("zebra") == {}
    gateway.patch("look", description="Counts zebras.")
    assert list(searcher.find("zebra")) == ["look"]
    gateway.patch("look", enabled=False)
    assert searcher.find("zebra") == {}
    assert code_of(searcher.call("look", {})) == "tool_disabled"
    gateway.ok("DELETE", "/tools/look/overrides")


def test_a_wrapped_call_has_the_trace_and_receipt_of_a_direct_one(gateway, searcher):
    run = gateway.request("POST", "/v1/runs", {"subject": "ann", "expect": [{"tool": "delete_task"}]}, searcher.token)
    run_id = run.json()["id"]
    labels = key("k") | within(run_id)
    result = searcher.call("delete_task", {"id": "T-1"}, meta=labels)
    claims = verify_receipt(receipt_of(result), gateway.jwks)
    assert (claims["tool"], claims["run"]) == ("delete_task", run_id)
    assert (gateway.trace(result)["tool"], gateway.trace(result)["subject"]) == ("delete_task", "ann")

    direct = searcher.send("delete_task", {"id": "T-1"}, meta=labels)
    assert (is_replay(direct), id_of(direct)) == (True, id_of(result))
    assert gateway.sent("delete_task").count({"task_id": "T-1"}) == 1
    assert gateway.finish(run_id, "I deleted T-1.", searcher.token)["status"] == "verified"


def test_policies_hold_for_a_wrapped_call(gateway, searcher):
    assert code_of(searcher.call("delete_task", {"task_id": "T-2"})) == "invalid_arguments"
    assert code_of(searcher.call("delete_task", {"id": "T-2"})) is None
    assert code_of(searcher.call("delete_task", '{"id": "T-2"}')) == "duplicate_call"

    held = searcher.call("act", {"n": 1})
    assert (code_of(held), gateway.sent("act")) == ("approval_pending", [])
    gateway.ok("POST", f"/calls/{id_of(held)}/approve", {})
    assert id_of(searcher.call("act", {"n": 1})) == id_of(held)
    assert gateway.sent("act") == [{"n": 1}]


@pytest.mark.parametrize(
    ("tool", "arguments", "reason"),
    [
        ("search_tools", {}, "needs `query`"),
        ("search_tools", {"query": "a", "limit": 0}, "at least 1"),
        ("search_tools", {"query": "a", "limit": True}, "whole number"),
        ("call_tool", {"name": 1}, "needs `name`"),
        ("call_tool", {"name": "look", "filter": "old"}, "inside `arguments`"),
        ("call_tool", {"name": "look", "arguments": "{"}, "one JSON object"),
        ("call_tool", {"name": "look", "arguments": '{"a": "\\ud800"}'}, "one JSON object"),
    ],
)
def test_bad_arguments_are_explained_and_nothing_is_sent(gateway, searcher, tool, arguments, reason):
    before = gateway.received()
    result = searcher.send(tool, arguments)
    assert (result["isError"], code_of(result), gateway.received()) == (True, "invalid_arguments", before)
    assert reason in text_of(result)


@pytest.mark.parametrize("era", ["auto", "legacy"])
async def test_progress_and_questions_reach_the_caller(gateway, searcher, era):
    async def answer(_, params):
        return types.ElicitResult(action="accept", content={"word": f"{params.message}!"})

    async def note(progress, total, message):
        reported.append(progress)

    reported = []
    async with gateway.client(era, searcher.token, elicitation_callback=answer) as client:
        asked = await client.call_tool("call_tool", {"name": "ask_new", "arguments": {"question": era}})
        assert asked.content[0].text == f"{era}!"
    async with gateway.client(era, searcher.token) as client:
        found = await client.call_tool("search_tools", {"query": "delete"})
        assert found.structured_content["tools"][0]["name"] == "delete_task"
        await client.call_tool("call_tool", {"name": "look", "arguments": {"progress": 2}}, progress_callback=note)
    assert reported == [0, 1]


def test_a_sources_own_tools_of_these_names_are_found_and_called(serve):
    own = [{"name": name, "inputSchema": {"type": "object"}} for name in ("search_tools", "call_tool")]
    gateway = serve(bare(), files={"bare.tools.json": json.dumps(own)})
    searcher = Searcher(gateway)
    inner = {"name": "act", "arguments": {}}
    assert "call_tool" in searcher.find("call_tool")
    searcher.call("call_tool", inner)
    searcher.call("search_tools", {"query": "x"})
    gateway.call("call_tool", inner)
    assert [(call["tool"], call["arguments"]) for call in gateway.received()] == [
        ("call_tool", inner),
        ("search_tools", {"query": "x"}),
        ("call_tool", inner),
    ]


@pytest.mark.parametrize("assistant", ASSISTANTS)
def test_a_hook_finds_the_gateways_record_of_a_wrapped_call(gateway, searcher, assistant):
    def use(tool, arguments):
        session.mcp(tool, arguments, searcher.send(tool, arguments))

    task = f"T-{ASSISTANTS.index(assistant)}0"
    session = Session(assistant, gateway.home, "--client", searcher.name, env=gateway.env)
    session.prompt(f"Delete {task}.")
    use("search_tools", {"query": f"delete {task}"})
    assert "unbacked_claim" in note_of(session.stop(f"I deleted {task}."))

    use("call_tool", {"name": "delete_task", "arguments": {"id": task}})
    assert session.stop(f"I deleted {task}.") == {}
    [run] = eventually(lambda: gateway.get("/runs", client=searcher.name)["items"])
    run = gateway.get(f"/runs/{run['id']}")
    assert (run["verdict"]["status"], run["verdict"]["evidence"]) == ("verified", "signed")
