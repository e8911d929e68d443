"""Awkward values and secrets, from the caller to the source and into the trace."""

import json
import time

import pytest

from counterfoil import verify_receipt

from tests.support.gateway import bare, eventually, receipt_of, text_of
from tests.support.tools import obj

TOOLS = [{"name": "login", "inputSchema": obj(password={}, pin={}, tenant={}, page_token={}, print={}, note={})}]
CONFIG = bare(extra='env = { API_KEY = "config-secret" }')


@pytest.fixture(scope="module")
def gateway(serve_shared):
    return serve_shared(CONFIG, files={"bare.tools.json": json.dumps(TOOLS)})


@pytest.mark.parametrize("tool", ["act", "look"])
def test_awkward_values_reach_the_source_exactly_and_are_traced(gateway, tool):
    sent = {"nul": "a\0b", "emoji": "\U0001f600", "big": 2**64 + 1, "none": None}
    result = gateway.call(tool, sent)
    trace = gateway.trace(result)
    assert gateway.received()[-1]["arguments"] == sent
    assert result["structuredContent"] == trace["arguments"] == trace["result"]["structuredContent"] == sent
    assert trace["status"] == "succeeded"
    if tool == "act":
        assert verify_receipt(receipt_of(result), gateway.jwks, arguments=sent, result=result)


@pytest.mark.parametrize("arguments", [{"a": "c\udc00"}, {"half\ud83d": 1}])
def test_a_request_with_a_lone_surrogate_is_refused_with_its_id_and_the_cause(gateway, arguments):
    before = gateway.received()
    reply = gateway.rpc("tools/call", {"name": "act", "arguments": arguments}).json()
    assert (reply["id"], reply["error"]["code"]) == (1, -32600)
    assert "lone surrogate" in reply["error"]["message"]
    assert gateway.received() == before


def test_a_lone_surrogate_in_a_result_costs_the_caller_neither_the_result_nor_its_receipt(gateway):
    result = gateway.call("act", {"cut_emoji": True})
    assert text_of(result) == text_of(gateway.trace(result)["result"]) == "cut \ufffd"
    assert verify_receipt(receipt_of(result), gateway.jwks, result=result)["outcome"] == "succeeded"


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_3_mb_result_passes_whole_and_its_trace_is_capped(gateway, mode):
    async with gateway.client(mode) as client:
        result = (await client.call_tool("act", {"size": 3_000_000, "era": mode})).model_dump(
            by_alias=True, exclude_none=True
        )
    assert text_of(result) == "x" * 3_000_000
    assert verify_receipt(receipt_of(result), gateway.jwks, result=result)
    stored = gateway.trace(result)["result"]
    assert stored["truncated"]
    assert stored["bytes"] > 3_000_000
    assert len(json.dumps(stored)) <= 256 * 1024


def test_an_oversized_result_fails_one_call_and_not_the_connection(gateway):
    result = gateway.call("act", {"size": 65 * 1024**2})
    assert "larger than 64 MiB" in text_of(result)
    assert not gateway.call("look")["isError"]
    assert gateway.source("bare")["restarts"] == 0


def test_bodies_expire_and_the_receipt_stays(serve):
    gateway = serve(bare() + '[traces]\nkeep_bodies = "1s"\n')
    closed, still_open = (gateway.open_run(task="Look at T-1.") for _ in range(2))
    gateway.finish(closed, "Seen.")
    result = gateway.call("act", {"n": 1})
    gateway.stop()
    time.sleep(1)
    gateway.start()
    eventually(lambda: gateway.trace(result)["arguments"] is None)
    assert gateway.trace(result)["receipt"] == receipt_of(result)
    assert [gateway.get(f"/runs/{run}")["terms"] is None for run in (closed, still_open)] == [True, False]
    assert gateway.sql("SELECT count(*) FROM bodies") == [(0,)]
    assert gateway.cli("audit", "verify").returncode == 0
