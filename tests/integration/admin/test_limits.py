"""Each limit, set low, on a real gateway."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from mcp import MCPError

from tests.support.gateway import (
    ALL_SCOPES,
    NEW,
    bare,
    code_of,
    eventually,
    is_replay,
    key,
    receipt_of,
    text_of,
    within,
)
from tests.support.oauth import Visitor, settings
from tests.support.wire import MCP, Wire, answer_on, call_of

pytestmark = pytest.mark.slow

MIB = 1024**2
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
SHAPES = {
    "/mcp": lambda body: (body["jsonrpc"], body["error"]["code"]) == ("2.0", -32600) and body["error"]["message"],
    "/admin/mcp": lambda body: body["error"]["data"]["code"] and body["error"]["message"],
    "/v1/chat/completions": lambda body: body["error"]["type"] and body["error"]["message"],
    "/v1/runs": lambda body: body["code"] and body["detail"],
    "/admin/v1/clients": lambda body: body["code"] and body["detail"],
    "/oauth/token": lambda body: body["error"].islower() and body["error_description"],
}
LARGEST = dict.fromkeys(SHAPES, (16 * MIB, "16 MiB ([limits] body)")) | {
    "/v1/chat/completions": (64 * MIB, "64 MiB ([limits] chat_body)"),
    "/oauth/token": (16 * 1024, "16 KiB."),
    "/console/signin": (256 * 1024, "256 KiB."),
}


def message_of(path, text):
    """From the shape that the route's clients read."""
    return SHAPES[path](json.loads(text)) if path in SHAPES else text.partition('role="alert">')[2]


def limits(gateway, **values):
    return settings(gateway, "[limits]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items()))


@pytest.fixture(scope="module")
def shared(serve_shared):
    return serve_shared(bare() + bare("other", extra='prefix = "other_"'))


@pytest.fixture
def gateway(shared):
    shared.token = shared.new_token(ALL_SCOPES)
    (shared.folder / "bare.log").unlink(missing_ok=True)
    (shared.folder / "go").unlink(missing_ok=True)
    yield shared
    (shared.folder / "go").touch()
    assert "Traceback" not in shared.log


@pytest.fixture
def wire(gateway):
    with Wire(gateway) as wire:
        yield wire


def initialize(gateway, token=None, **more):
    body = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO | more}
    return gateway.request("POST", "/mcp", body, token or gateway.token, MCP)


@pytest.mark.parametrize("path", LARGEST)
def test_a_declared_length_is_refused_before_the_body_is_sent(wire, path):
    largest, named = LARGEST[path]
    wire.hold(path, largest).close()
    answer = answer_on(wire.send(path, {"Content-Length": largest + 1}))
    assert answer.status == 413
    assert named in message_of(path, answer.text)


def test_a_chunked_body_is_refused_once_it_is_too_long_and_is_otherwise_served(gateway, wire):
    def chunked(path, body, headers=None):
        connection = wire.send(path, {"Transfer-Encoding": "chunked", **(headers or {})})
        connection.sendall(b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (body[:9], body[9:], b"")))
        return answer_on(connection)

    with limits(gateway, body="300 KiB", chat_body="300 KiB"):
        for path in LARGEST:
            answer = chunked(path, b" " * (300 * 1024 + 1))
            assert (answer.status, "larger than" in message_of(path, answer.text)) == (413, True)
        headers, body = call_of("act", {"text": "x" * 200_000, "size": 1})
        assert chunked("/mcp", body, headers).status == 200
    assert [len(arguments["text"]) for arguments in gateway.sent("act")] == [200_000]


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_sdks_client_is_told_why_and_can_go_on(gateway, mode):
    with limits(gateway, body="4 KiB"):
        async with gateway.client(mode) as client:
            with pytest.raises(MCPError, match=r"4 KiB \(\[limits\] body\)"):
                await client.call_tool("act", {"text": "x" * 5000})
            assert not (await client.call_tool("act", {"n": 1})).is_error
    assert gateway.sent("act") == [{"n": 1}]


@pytest.mark.parametrize("path", ["/mcp", "/admin/mcp", "/v1/chat/completions", "/v1/runs", "/oauth/register"])
@pytest.mark.parametrize("depth", [101, 5000])
def test_deep_json_is_refused(gateway, path, depth):
    response = gateway.request("POST", path, b'{"known":%s%s}' % (b"[" * depth, b"]" * depth), gateway.token, MCP)
    assert (response.status_code, "more than 100 levels" in response.text) == (400, True)


def test_a_client_gets_its_share_of_requests_and_probes_always_answer(gateway, wire):
    second, third, fourth = (gateway.new_token("mcp") for _ in range(3))
    with limits(gateway, requests=4), Wire(gateway) as holding:
        first = holding.hold()
        holding.hold()
        for path in SHAPES.keys() - {"/oauth/token"}:
            answer = answer_on(wire.send(path))
            assert (answer.status, answer.headers["Retry-After"]) == (429, "1")
            assert "[limits] requests" in message_of(path, answer.text)
        assert receipt_of(gateway.call("act", token=second))

        holding.hold(token=third)
        answer = answer_on(wire.send("/v1/runs", token=fourth))
        assert (answer.status, json.loads(answer.text)["code"]) == (503, "overloaded")
        assert json.loads(answer_on(wire.send("/oauth/token")).text)["error"] == "temporarily_unavailable"
        assert [gateway.http.get(gateway.url + path).status_code for path in ("/healthz", "/readyz")] == [200, 200]

        first.sendall(b"{}")
        assert answer_on(first).status == 201
        assert receipt_of(gateway.call("act", token=fourth))


def test_bodies_share_the_memory_by_what_they_will_cost(gateway, wire):
    other = gateway.new_token("mcp")
    with limits(gateway, body_memory="64 MiB"):
        held = wire.hold(length=2 * MIB)
        answer = answer_on(wire.send("/v1/runs", {"Content-Length": MIB}))
        assert (answer.status, "[limits] body_memory" in answer.text) == (429, True)
        assert receipt_of(gateway.call("act", {"text": "x" * MIB, "size": 1}, token=other))
        held.close()
        eventually(lambda: gateway.request("POST", "/v1/runs", b"{}".ljust(2 * MIB), gateway.token).is_success)

        for dense in ([{}] * 100_000, json.dumps([{}] * 100_000)):
            response = gateway.rpc("tools/call", {"name": "act", "arguments": {"dense": dense}})
            assert (response.status_code, "[limits] body_memory" in response.text) == (413, True)
    assert len(gateway.sent("act")) == 1


def test_hanging_up_does_not_free_the_memory_of_a_call_that_goes_on(serve):
    gateway = serve(bare() + '[limits]\nbody_memory = "64 MiB"')
    headers, body = call_of("act", {"text": "x" * 2 * MIB, "size": 1, "wait_for": "go"})
    with Wire(gateway) as wire:
        connection = wire.send("/mcp", headers, body)
        eventually(lambda: (gateway.folder / "bare.log").exists())
        connection.close()
        gateway.call("look")
        assert answer_on(wire.send("/mcp", {"Content-Length": len(body)})).status == 429
    (gateway.folder / "go").touch()


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_large_calls_that_were_answered_leave_their_memory_free(gateway, mode):
    with limits(gateway, body_memory="64 MiB"):
        async with gateway.client(mode) as client:
            for _ in range(4):
                assert not (await client.call_tool("look", {"text": "x" * MIB, "size": 1})).is_error


def test_a_slow_body_is_given_up(gateway, wire):
    with limits(gateway, client_timeout_seconds=0.3):
        connections = {path: wire.send(path, {"Content-Length": 100}, b"{") for path in LARGEST}
        for path, connection in connections.items():
            answer = answer_on(connection)
            assert answer.status == 408
            assert "[limits] client_timeout_seconds" in message_of(path, answer.text)
            assert connection.recv(1) == b""


def test_streams_of_notices_have_room_of_their_own(gateway, wire):
    headers, body = call_of("", {})
    listen = json.loads(body) | {"method": "subscriptions/listen"}
    listen["params"] = {"notifications": {"toolsListChanged": True}, "_meta": listen["params"]["_meta"]}
    headers = MCP | {"MCP-Protocol-Version": NEW, "Mcp-Method": "subscriptions/listen"}
    session = {"Mcp-Session-Id": initialize(gateway).headers["Mcp-Session-Id"]}
    with limits(gateway, streams=4, requests=4):
        assert b" 200 " in wire.send("/mcp", headers, json.dumps(listen).encode()).recv(20)
        assert b" 200 " in wire.send("/mcp", MCP | session, method="GET").recv(20)
        answer = answer_on(wire.send("/mcp", headers, json.dumps(listen).encode()))
        assert (answer.status, "[limits] streams" in answer.text) == (429, True)
        assert receipt_of(gateway.call("act"))


def test_a_client_gets_its_share_of_sessions_until_it_ends_one(serve):
    gateway = serve(bare() + '[limits]\nsessions = 4\nbody_memory = "64 MiB"')
    other = gateway.new_token("mcp")
    assert gateway.request("POST", "/mcp", b"{", gateway.token, MCP).status_code == 400
    opened = [response for _ in range(3) if (response := initialize(gateway)).is_success]
    assert len(opened) == 2
    session = {"Mcp-Session-Id": opened[0].headers["Mcp-Session-Id"]}
    assert gateway.request("DELETE", "/mcp", None, other, session).status_code == 404
    refused = initialize(gateway)
    assert (refused.status_code, "[limits] sessions" in refused.text) == (429, True)
    assert receipt_of(gateway.call("act"))
    assert gateway.request("DELETE", "/mcp", None, gateway.token, session).is_success
    assert initialize(gateway).is_success

    # A session keeps what opened it.
    assert initialize(gateway, other, clientInfo={"name": "x" * 2 * MIB, "version": "1"}).is_success
    assert gateway.request("POST", "/v1/runs", b"{}".ljust(MIB), other).status_code == 429


def test_open_runs_are_limited_for_each_client(gateway):
    with limits(gateway, open_runs=2):
        first, _ = gateway.open_run(), gateway.open_run()
        refused = gateway.request("POST", "/v1/runs", {}, gateway.token)
        assert (refused.status_code, refused.json()["code"]) == (429, "rate_limited")
        assert "[limits] open_runs" in refused.json()["detail"]
        assert gateway.open_run(gateway.new_token("mcp"))
        gateway.finish(first)
        assert gateway.open_run()


def test_calls_are_limited_for_each_source_and_in_all(gateway, wire):
    def refusal(tool):
        result = gateway.call(tool)
        assert code_of(result) == "rate_limited"
        return text_of(result)

    with limits(gateway, calls=3, calls_per_source=2):
        slow = [wire.send("/mcp", *call_of(tool, {"wait_for": "go"})) for tool in ("act", "look")]
        eventually(lambda: len(gateway.received()) == 2)
        assert "[limits] calls_per_source" in refusal("act")
        assert receipt_of(gateway.call("other_act"))
        before = len(gateway.received("other"))
        slow.append(wire.send("/mcp", *call_of("other_look", {"wait_for": "go"})))
        eventually(lambda: len(gateway.received("other")) > before)
        assert "[limits] calls)" in refusal("other_act")
        (gateway.folder / "go").touch()
        assert all("counterfoil/error" not in answer_on(connection).text for connection in slow)
        assert receipt_of(gateway.call("act"))
    assert gateway.sent("act") == [{"wait_for": "go"}, {}]


def test_a_client_that_fills_a_source_shuts_no_other_out(gateway):
    other, held = gateway.new_token("mcp"), {"wait_for": "room"}
    with limits(gateway, calls=2, calls_per_source=2), ThreadPoolExecutor() as pool:
        slow = [pool.submit(gateway.call, "look", held) for _ in range(2)]
        eventually(lambda: gateway.sent("look").count(held) == 2)
        slow.append(pool.submit(gateway.call, "look", held, token=other))
        eventually(lambda: gateway.sent("look").count(held) == 3)
        assert [code_of(gateway.call("look", token=token)) for token in (None, other)] == ["rate_limited"] * 2
        (gateway.folder / "room").touch()
        assert [code_of(call.result()) for call in slow] == [None] * 3


@pytest.mark.sqlite
def test_calls_are_refused_while_too_many_records_wait_for_the_database(gateway):
    run, _ = gateway.open_run(), gateway.call("act", {"n": 0}, meta=key("before"))
    with limits(gateway, write_queue=5), closing(sqlite3.connect(gateway.home / "counterfoil.db")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        eventually(lambda: code_of(gateway.call("look")) == "storage_unavailable", 4)
        assert "[limits] write_queue" in text_of(gateway.call("act"))
        assert is_replay(gateway.call("act", {"n": 0}, meta=key("before") | within(run)))
        rival.rollback()
        eventually(lambda: receipt_of(gateway.call("act", {"n": 1})))
    assert gateway.sent("act") == [{"n": 0}, {"n": 1}]
    assert gateway.finish(run)["status"] == "verified"


def test_a_page_of_large_traces_ends_early_and_none_is_lost(gateway):
    run = gateway.open_run()
    for n in range(22):
        gateway.call("look", {"n": n, "a": "x" * 120_000, "size": 250_000}, headers={"Counterfoil-Run": run})
    first = gateway.get("/traces", run=run, limit=1000)
    rest = gateway.get("/traces", run=run, cursor=first["next_cursor"])
    assert rest["items"]
    assert [trace["arguments"]["n"] for trace in first["items"] + rest["items"]] == list(reversed(range(22)))
    exported = gateway.api("GET", "/traces/export", run=run).text.splitlines()
    assert [json.loads(line)["arguments"]["n"] for line in exported] == list(reversed(range(22)))

    calls = gateway.request("GET", f"/v1/runs/{run}", token=gateway.token).json()["calls"]
    assert [call["id"] for call in reversed(calls)] == [json.loads(line)["id"] for line in exported]
    assert [call["result"] for call in calls] == [{"truncated": True}] * 22
    assert Visitor.operator(gateway).get(f"/console/runs/{run}").status_code == 200


def test_a_page_of_large_runs_ends_early_too(gateway):
    token = gateway.new_token("mcp", "wordy")
    opened = [gateway.open_run(token, task="Look " + "é" * 90_000) for _ in range(18)]
    first = gateway.get("/runs", client="wordy", limit=1000)
    rest = gateway.get("/runs", client="wordy", cursor=first["next_cursor"])
    assert rest["items"]
    assert [run["id"] for run in first["items"] + rest["items"]] == opened[::-1]
