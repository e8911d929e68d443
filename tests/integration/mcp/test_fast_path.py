"""The fast path and the SDK's path answer alike. A header that is given twice sends any request down the SDK's."""

import json
import threading
from types import SimpleNamespace

import anyio
import httpx2
import pytest

from counterfoil.mcp import fast_path
from counterfoil.mcp.fast_path import FastPath

from tests.support.gateway import NEW, bare, eventually, is_replay, program_source
from tests.support.raw_calls import (
    CAPABILITIES,
    LOG_LEVEL,
    OLD,
    REGIONAL,
    REPEATABLE,
    TWICE,
    VERSION,
    WELL_FORMED,
    messages,
    observed,
    post,
    request,
)
from tests.support.tools import make_tool, obj
from tests.support.wire import Wire, call_of

MALFORMED = {
    "another name in the header": {"headers": {"mcp-name": "act"}},
    "another method in the header": {"headers": {"mcp-method": "tools/list"}},
    "no method header": {"headers": {"mcp-method": None}},
    "another version in the body": {"meta": {VERSION: OLD}},
    "an unknown version": {"meta": {VERSION: "2099-01-01"}, "headers": {"mcp-protocol-version": "2099-01-01"}},
    "no parameter header": {"tool": "regional", "arguments": {"region": "eu"}},
    "a wrong one": {"tool": "regional", "arguments": {"region": "eu"}, "headers": {"mcp-param-region": "us"}},
    "no stream accepted": {"headers": {"accept": "application/json"}},
    "not JSON's type": {"headers": {"content-type": "text/plain"}},
    "no envelope": {"params": {"_meta": {}}},
    "bad capabilities": {"meta": {CAPABILITIES: {"elicitation": 1}}},
    "a bad log level": {"meta": {LOG_LEVEL: "loud"}},
    "a bad progress token": {"meta": {"progressToken": 1.5}},
    "a list of arguments": {"params": {"arguments": [1]}},
    "a name that is no string": {"params": {"name": ["look"]}},
    "made-up state": {"params": {"requestState": "x"}},
    "a bad id": {"id": True},
    "another JSON-RPC": {"jsonrpc": "1.0"},
    "an unknown tool": {"tool": "nothing"},
}


@pytest.fixture(scope="module")
def gateway(serve_shared):
    config = bare() + program_source("asking", "asking_source.py", "asking")
    return serve_shared(REPEATABLE + config, files={"bare.tools.json": json.dumps([REGIONAL])})


@pytest.fixture
def session(gateway):
    """The header of an old client's session."""
    hello = {"protocolVersion": OLD, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    _, headers = request(version=OLD)
    opened = post(gateway, {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": hello}, headers)
    header = [("mcp-session-id", opened.headers["mcp-session-id"])]
    post(gateway, {"jsonrpc": "2.0", "method": "notifications/initialized"}, headers + header)
    # The SDK answers an old client with a stream, always.
    eventually(lambda: post(gateway, *request(version=OLD), header).headers["content-type"] == "application/json")
    return header


def is_taken(body, headers):
    tools = {name: make_tool(obj()) for name in ("look", "act", "chatter", "ask_new")}
    fast = FastPath(None, None, tools | {"regional": make_tool(REGIONAL["inputSchema"])}, None, {})
    return fast.takes({"method": "POST", "headers": [(k.encode(), v.encode()) for k, v in headers]}, body)


@pytest.mark.parametrize("case", WELL_FORMED)
def test_both_lanes_answer_a_new_client_alike(gateway, case):
    body, headers = request(**WELL_FORMED[case])
    assert is_taken(body, headers)
    assert not is_taken(body, headers + TWICE)
    assert observed(gateway, body, headers) == observed(gateway, body, headers, TWICE)


def test_both_lanes_answer_an_old_client_alike(gateway, session):
    for case in WELL_FORMED.keys() - {"log messages", "a question"}:
        body, headers = request(**WELL_FORMED[case], version=OLD)
        assert observed(gateway, body, headers, session) == observed(gateway, body, headers, session + TWICE), case


def test_both_lanes_list_the_same_tools_also_after_a_change(gateway, session):
    def listed(version, more=(), **how):
        body, headers = request(version=version, headers={"mcp-method": "tools/list", "mcp-name": None})
        body |= {"method": "tools/list", "params": {"_meta": body["params"].get("_meta", {})}}
        assert is_taken(body, headers)
        (fast,), (slow,) = (messages(post(gateway, body, headers, [*more, *twice], **how)) for twice in ([], TWICE))
        assert fast == slow
        return [tool["name"] for tool in fast["result"]["tools"]]

    assert listed(NEW) == listed(OLD, session) == gateway.tool_names()
    limited = gateway.grant(gateway.new_client("limited", "mcp", ["look"])).json()["access_token"]
    assert listed(NEW, token=limited) == ["look"]
    gateway.patch("look", enabled=False)
    assert listed(NEW, token=limited) == []
    gateway.ok("DELETE", "/tools/look/overrides")


@pytest.mark.parametrize("case", MALFORMED)
def test_what_is_malformed_is_left_to_the_sdk_and_reaches_no_source(gateway, case):
    body, headers = request(**MALFORMED[case])
    before = len(gateway.received())
    response = post(gateway, body, headers)
    assert not is_taken(body, headers)
    assert response.status_code >= 400 or "error" in response.json()
    assert len(gateway.received()) == before


def test_a_session_serves_only_its_own_client_and_only_until_it_is_ended(gateway, session):
    call = request(version=OLD)
    assert post(gateway, *call, session, token=gateway.new_token("mcp", "other")).status_code == 404
    assert post(gateway, *call).status_code == 400
    assert gateway.request("DELETE", "/mcp", token=gateway.token, headers=dict(session)).status_code == 200
    assert post(gateway, *call, session).status_code == 404


@pytest.mark.parametrize("fast", [[], TWICE], ids=["direct", "sdk"])
def test_an_old_client_cancels_a_call_by_its_id(gateway, session, fast):
    def count(tool):
        return sum(call["tool"] == tool for call in gateway.received("asking"))

    began, cancelled, answers = count("chatter"), count("cancelled"), []
    body, headers = request("chatter", {"text": "", "until": "never"}, version=OLD)
    calling = threading.Thread(target=lambda: answers.extend(messages(post(gateway, body, headers, session + fast))))
    calling.start()
    eventually(lambda: count("chatter") > began)
    post(gateway, {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 7}}, headers, session)
    calling.join()
    assert answers == [{"jsonrpc": "2.0", "id": 7, "error": {"code": -32800, "message": "Request cancelled"}}]
    eventually(lambda: count("cancelled") > cancelled)


@pytest.mark.parametrize("size", [0, 150_000], ids=["small", "large enough to pause reading"])
def test_a_new_client_cancels_a_look_up_by_hanging_up(gateway, size):
    def count(tool):
        return sum(call["tool"] == tool for call in gateway.received("asking"))

    began, cancelled = count("chatter"), count("cancelled")
    headers, body = call_of("chatter", {"text": "x" * size, "until": "never"})
    with Wire(gateway) as wire:
        connection = wire.send("/mcp", headers | {"Content-Length": len(body), "Expect": "100-continue"})
        assert b"100 Continue" in connection.recv(1000)
        connection.sendall(body)
        eventually(lambda: count("chatter") > began)
        connection.close()
        eventually(lambda: count("cancelled") > cancelled, 10)


def test_the_head_of_an_answer_does_not_wait_for_a_body_that_will_not_come(gateway):
    answer = gateway.http.head(f"{gateway.url}/healthz", timeout=10)
    assert (answer.status_code, answer.content) == (200, b"")
    assert int(answer.headers["content-length"]) > 0


@pytest.mark.parametrize("version", [NEW, OLD])
def test_an_action_whose_caller_hung_up_is_given_again_and_not_sent_again(gateway, session, version):
    gateway.patch("act", repeat="guard")
    arguments = {"wait_for": f"go-{version}"}
    call = (*request("act", arguments, version=version), session if version == OLD else [])
    with pytest.raises(httpx2.ReadTimeout):
        post(gateway, *call, timeout=0.3)
    eventually(lambda: arguments in gateway.sent("act"))
    (gateway.folder / arguments["wait_for"]).touch()
    eventually(lambda: not gateway.get("/traces", status="running")["items"])
    assert is_replay(post(gateway, *call).json()["result"])
    gateway.patch("act", repeat=None)
    assert gateway.sent("act").count(arguments) == 1


@pytest.mark.parametrize(("depth", "is_refused"), [(97, False), (98, True), (1_000_000, True)])
def test_deep_nesting_is_refused_by_name(gateway, depth, is_refused):
    body, headers = request(arguments={"a": "here", "size": 1})
    response = post(gateway, json.dumps(body).replace('"here"', "[" * depth + "]" * depth), headers)
    assert response.json()["id"] == 7
    if is_refused:
        assert (response.status_code, response.json()["error"]["code"]) == (400, -32600)
        assert "more than 100 levels" in response.json()["error"]["message"]
    else:
        assert not response.json()["result"]["isError"]


@pytest.mark.anyio
async def test_a_slow_call_is_kept_alive(monkeypatch):
    async def send(message):
        sent.append(SimpleNamespace(**message))
        if len(sent) == 3:
            pinged.set()

    monkeypatch.setattr(fast_path, "PING_SECONDS", 0.01)
    sent, pinged, response = [], anyio.Event(), fast_path.Reply({"id": 1}, send)
    await pinged.wait()
    await response.finish(200, {"result": {}})
    await anyio.sleep(0.03)
    response.close()
    assert dict(sent[0].headers)[b"content-type"] == b"text/event-stream"
    assert {(each.body, each.more_body) for each in sent[1:-1]} == {(b": ping\r\n\r\n", True)}
    assert (sent[-1].body, sent[-1].more_body) == (
        b'event: message\r\ndata: {"jsonrpc":"2.0","id":1,"result":{}}\r\n\r\n',
        False,
    )
