"""The repeats table, judged by the source's own log."""

import asyncio
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import httpx2
import pytest

from counterfoil import verify_receipt

from tests.support.gateway import code_of, eventually, id_of, is_replay, key, receipt_of, text_of, within
from tests.support.wire import Wire, answer_on, call_of

SLOW, LOST = {"wait_for": "go"}, {"rpc_error": -32603}


def release(gateway):
    (gateway.folder / "go").touch()
    return eventually(lambda: gateway.get("/traces", client=gateway.client_id, status="succeeded")["items"])[0]


def age(gateway, call_id, minutes):
    gateway.sql("UPDATE calls SET ended_at = datetime(ended_at, ?) WHERE id = ?", f"-{minutes} minutes", call_id)


def hang_up_on(gateway, arguments):
    with pytest.raises(httpx2.ReadTimeout):
        gateway.call("act", arguments, timeout=0.3)
    eventually(gateway.received)


def test_a_key_gets_the_same_result_and_receipt_whatever_has_changed_since(tasks):
    tasks.patch("act", rate_limit="1/hour")
    first = tasks.call("act", {"password": "hunter22"}, meta=key("k"))
    closed = tasks.open_run()
    tasks.finish(closed)
    tasks.patch("act", enabled=False)
    again = tasks.call("act", {"password": "hunter22"}, meta=within(closed), headers={"Idempotency-Key": "k"})
    assert again == first | {"_meta": first["_meta"] | {"counterfoil/replayed": True}}
    assert (len(tasks.received()), tasks.trace(first)["replays"]) == (1, 1)
    assert "hunter22" not in tasks.stored()


def test_a_key_belongs_to_one_call_of_one_client_and_subject(tasks):
    tasks.call("act", {"n": 1}, meta=key("k"))
    assert code_of(tasks.call("act", {"n": 2}, meta=key("k"))) == "idempotency_conflict"
    assert code_of(tasks.call("delete_task", {"n": 1}, meta=key("k"))) == "idempotency_conflict"
    assert not tasks.call("look", meta=key("k"))["isError"]
    assert not is_replay(tasks.call("act", {"n": 1}, meta=key("k") | {"counterfoil/subject": "ann"}))
    assert not is_replay(tasks.call("act", {"n": 1}, meta=key("k"), token=tasks.new_token("mcp")))
    assert tasks.sent("act") == [{"n": 1}] * 3


def test_a_refused_call_does_not_use_up_its_key(tasks):
    assert code_of(tasks.call("delete_task", {}, meta=key("k"))) == "invalid_arguments"
    assert not tasks.call("delete_task", {"task_id": "T-1"}, meta=key("k"))["isError"]


def test_a_key_still_holds_once_its_result_is_no_longer_kept(tasks):
    first = tasks.call("act", meta=key("k"))
    tasks.sql("DELETE FROM copies WHERE call = ?", id_of(first))
    again = tasks.call("act", meta=key("k"))
    assert (receipt_of(again), again["isError"], len(tasks.received())) == (receipt_of(first), False, 1)


def test_racing_copies_of_a_key_wait_for_one_dispatch(tasks):
    tasks.patch("act", rate_limit="1/hour")
    with ThreadPoolExecutor(20) as pool:
        calling = [pool.submit(tasks.call, "act", SLOW, meta=key("k")) for _ in range(20)]
        eventually(tasks.received)
        assert code_of(tasks.call("act", {"other": 1}, meta=key("k"))) == "idempotency_conflict"
        receipt = release(tasks)["receipt"]
    assert {receipt_of(call.result()) for call in calling} == {receipt}
    assert sum(not is_replay(call.result()) for call in calling) == len(tasks.received()) == 1


def test_an_identical_call_is_refused_while_one_runs(tasks):
    with ThreadPoolExecutor() as pool:
        pool.submit(tasks.call, "act", SLOW)
        eventually(tasks.received)
        assert code_of(tasks.call("act", SLOW)) == code_of(tasks.call("act", SLOW, meta=key("k"))) == "call_in_progress"
        release(tasks)
    assert code_of(tasks.call("act", SLOW)) == "duplicate_call"
    assert len(tasks.received()) == 1


def test_an_unknown_call_blocks_its_twin_until_it_is_settled(tasks):
    first = tasks.call("act", LOST, meta=key("k"))
    blocked = tasks.call("act", LOST)
    assert (code_of(blocked), receipt_of(blocked)) == ("outcome_unknown", None)
    assert f"counterfoil calls settle {id_of(first)}" in text_of(blocked)
    assert receipt_of(tasks.call("act", LOST, meta=key("k"))) == receipt_of(first)
    assert id_of(first) in tasks.cli("calls", "list").stdout

    path = f"/calls/{id_of(first)}/settle"
    assert tasks.api("POST", path, {"outcome": "succeeded", "note": " "}).status_code == 422
    assert tasks.cli("calls", "settle", id_of(first), "--outcome", "succeeded", "--note", "Saw it.").returncode == 0
    assert tasks.api("POST", path, {"outcome": "failed", "note": "No."}).status_code == 409
    trace = tasks.trace(first)
    assert (trace["status"], trace["receipt"], trace["settled"]) == ("unknown", receipt_of(first), "succeeded")

    settled = tasks.call("act", LOST, meta=key("k"))
    assert (settled["isError"], verify_receipt(receipt_of(settled), tasks.jwks)["settled_by"]) == (False, "local")
    assert len(tasks.received()) == 1
    assert receipt_of(tasks.call("act", LOST))


def test_an_unknown_call_blocks_for_an_hour_but_always_within_its_run(tasks):
    run_id = tasks.open_run()
    age(tasks, id_of(tasks.call("act", LOST, meta=within(run_id))), 61)
    assert not receipt_of(tasks.call("act", LOST, meta=within(run_id)))
    assert receipt_of(tasks.call("act", LOST))
    assert len(tasks.received()) == 2


def test_repeat_allow_skips_the_identical_rows(tasks):
    tasks.patch("act", repeat="allow")
    assert all(receipt_of(tasks.call("act", LOST)) for _ in range(2))


def test_an_outcome_that_never_reached_the_caller_is_given_once(tasks):
    hang_up_on(tasks, SLOW)
    trace = release(tasks)
    again = tasks.call("act", SLOW)
    assert (is_replay(again), receipt_of(again), len(tasks.received())) == (True, trace["receipt"], 1)
    assert not is_replay(tasks.call("act", SLOW))


@pytest.mark.parametrize("connection_header", ["keep-alive", "close"])
def test_a_large_answer_is_delivered_only_once_it_has_all_left(tasks, connection_header):
    headers, body = call_of("act", large := {"size": 12_000_000})
    with Wire(tasks) as wire:
        send = partial(wire.send, "/mcp", headers | {"Connection": connection_header}, body)
        with send() as unread:
            assert unread.recv(12) == b"HTTP/1.1 200"
        assert "counterfoil/replayed" in answer_on(send()).text
        assert "counterfoil/replayed" not in answer_on(send()).text
    assert tasks.sent("act") == [large]


def test_an_answer_that_was_read_is_delivered_although_the_connection_is_then_reset(tasks):
    with Wire(tasks) as wire:
        for number in range(40):
            with wire.send("/mcp", *call_of("act", {"n": number // 2})) as connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                assert ("duplicate_call" in answer_on(connection).text) == bool(number % 2)


@pytest.mark.parametrize("why", ["another action", "ten minutes", "a key"])
def test_it_is_not_given_after(tasks, why):
    hang_up_on(tasks, SLOW)
    trace = release(tasks)
    if why == "another action":
        tasks.call("delete_task", {"task_id": "T-1"})
    elif why == "ten minutes":
        age(tasks, trace["id"], 11)
    assert not is_replay(tasks.call("act", SLOW, meta=key("k") if why == "a key" else None))


@pytest.mark.anyio
async def test_an_old_client_that_gives_up_gets_the_outcome_when_it_resends(tasks):
    async with tasks.client("legacy") as client:
        with suppress(TimeoutError):
            await asyncio.wait_for(client.call_tool("act", SLOW), 0.5)
        await client.list_tools()  # its notice of cancellation has gone by now
        release(tasks)
        assert (await client.call_tool("act", SLOW)).meta["counterfoil/replayed"]
    assert len(tasks.received()) == 1


def test_so_does_one_that_only_drops_its_connection_and_its_look_up_grounds_nothing(tasks):
    headers = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    opened = tasks.request(
        "POST", "/mcp", {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}, tasks.token, headers
    )
    headers |= {"Mcp-Session-Id": opened.headers["mcp-session-id"], "Authorization": f"Bearer {tasks.token}"}
    call = {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": "act", "arguments": SLOW}}
    with pytest.raises(httpx2.ReadTimeout):
        httpx2.post(f"{tasks.url}/mcp", json=call, headers=headers, timeout=0.5)
    tasks.tool_names()
    release(tasks)
    assert is_replay(tasks.call("act", SLOW))

    tasks.patch("delete_task", grounded=["task_id"])
    call["params"] = {"name": "look", "arguments": {"id": "T-1", "wait_for": "looked"}}
    with pytest.raises(httpx2.ReadTimeout):
        httpx2.post(f"{tasks.url}/mcp", json=call | {"id": 3}, headers=headers, timeout=0.5)
    tasks.tool_names()
    (tasks.folder / "looked").touch()
    eventually(lambda: tasks.get("/traces", client=tasks.client_id, tool="look")["items"])
    assert code_of(tasks.call("delete_task", {"task_id": "T-1"})) == "ungrounded_argument"
