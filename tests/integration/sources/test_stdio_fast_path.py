"""A call to a stdio source fares alike with and without the SDK's session."""

import asyncio
import copy
import json
import sys
from contextlib import asynccontextmanager

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp import types
from mcp.types import methods

from counterfoil.config.model import SourceConfig
from counterfoil.sources.base import (
    Caller,
    Dispatch,
    NoAnswer,
    NotSent,
    SourceFault,
    is_plain,
    plain_wire_form,
    wire_form,
)
from counterfoil.sources.mcp import fast_path
from counterfoil.sources.mcp.connection import connect_mcp

from tests.support.gateway import NEW, SUPPORT

pytestmark = pytest.mark.anyio
both_eras = pytest.mark.parametrize("era", ["old", "new"])

TEXT = '"content": [{"type": "text", "text": "t"}]'
RESULTS = [
    TEXT,
    TEXT + ', "isError": true, "structuredContent": {"a": [null, 1.0, 1e999, NaN, 12345678901234567890123]}',
    TEXT + ', "isError": null, "structuredContent": null, "_meta": null',
    TEXT + ', "isError": "yes"',
    TEXT + ', "structuredContent": [1]',
    TEXT + ', "_meta": {"a/b": 1, "io.modelcontextprotocol/serverInfo": 5}',
    TEXT + ', "_meta": {"a/b": null}, "unknown": 1',
    '"content": [{"type": "text", "text": "\\ud83d"}, {"type": "image", "data": "aGk=", "mimeType": "image/png"}]',
    '"content": [{"type": "text", "text": 5}]',
    '"content": [{"text": "t"}]',
    '"structuredContent": {}',
    '"requestState": "s"',
]
KINDS = ["", '"resultType": "complete", ', '"resultType": "input_required", ', '"resultType": "odd", ']
REPLIES = [
    *(f'"result": {{{kind}{result}}}' for kind in KINDS for result in RESULTS),
    *(f'"error": {{"code": {code}, "message": "no"}}' for code in (-32602, -32603, -32000, -32021)),
    '"result": 5',
    '"result": {',
]
REPORTS = [
    *({"progress": value} for value in (1, 0.5, True, "2", None, 10**400)),
    {"progress": 2, "total": 4, "message": "half"},
    {"progress": 3, "total": True, "message": 5},
    *({"progress": 4, "progressToken": token} for token in ("other", True, None, [])),
]
FINE = f'"result": {{"resultType": "complete", {TEXT}}}'


@asynccontextmanager
async def connected(folder, era):
    config = SourceConfig(command=sys.executable, args=[str(SUPPORT / "scripted_source.py"), era], cwd=str(folder))
    async with connect_mcp("scripted", config, lambda: None, lambda _: None) as remote:
        assert remote.is_legacy == (era == "old")
        yield remote


def received(folder, method="tools/call"):
    return [line for line in map(json.loads, (folder / "lines").read_text().splitlines()) if line["method"] == method]


def caller(heard, **capabilities):
    return Caller(
        1, 1, False, capabilities, "debug", None, lambda _, params: heard.append(params["data"]), heard.append
    )


async def fate(remote, arguments, wants_progress=False):
    heard = []
    on_progress = (lambda *report: heard.append(report)) if wants_progress else None
    dispatch = Dispatch("t", arguments, {"a/b": {"c": None}}, on_progress, caller(heard, elicitation={}))
    try:
        return json.dumps([await remote.call(dispatch), heard], sort_keys=True)  # since NaN != NaN
    except SourceFault as fault:
        return type(fault), str(fault)


@both_eras
@pytest.mark.parametrize("wants_progress", [False, True])
async def test_both_ways_send_and_accept_the_same(tmp_path, era, wants_progress):
    odd = [{"quote_id": 1, "a": ["\U0001f600é", None, 10**30, 1e-7]}, {"reports": REPORTS}]
    async with connected(tmp_path, era) as remote:
        without_pipe = copy.copy(remote)
        without_pipe._fast_path = None
        for extra in [*({"say": reply} for reply in REPLIES), *odd]:
            fates = [await fate(way, {"say": FINE} | extra, wants_progress) for way in (remote, without_pipe)]
            assert fates[0] == fates[1], extra
        assert ("half" in fates[0]) == wants_progress
    calls = received(tmp_path)
    for direct, through_sdk in zip(calls[::2], calls[1::2], strict=True):
        assert through_sdk["id"] < 1000 < direct["id"]
        for call in (direct, through_sdk) if wants_progress else ():
            assert call["params"]["_meta"].pop("progressToken") == call["id"]
        assert direct["params"] == through_sdk["params"]


@both_eras
async def test_log_messages_that_share_a_write_with_the_result_come_before_it(tmp_path, era):
    async with connected(tmp_path, era) as remote:
        for count in (1, 2, 50):
            heard = []
            async with remote.sending_for(listening := caller(heard), None):
                await remote.call(Dispatch("t", {"say": FINE, "logs": count}, caller=listening))
                assert heard == list(range(count))


async def test_a_source_that_dies_leaves_its_call_unknown_and_takes_no_more(tmp_path):
    async with connected(tmp_path, "old") as remote:
        assert await fate(remote, {"die": 1}) == (NoAnswer, "the program exited with status 3")
        assert (await fate(remote, {}))[0] is NotSent


async def test_what_waits_for_a_source_that_does_not_read_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(fast_path, "LARGEST_MESSAGE", 3_000_000)
    async with connected(tmp_path, "old") as remote:
        calls = []
        for number in range(8):
            arguments = {"say": FINE, "deaf_until": "go", "number": number, "load": "x" * 1_000_000}
            calls.append(asyncio.create_task(remote.call(Dispatch("t", arguments))))
            await anyio.sleep(0.03)
            while not (tmp_path / "lines").read_text().endswith("}\n") or not received(tmp_path):
                await anyio.sleep(0.01)
        # The source has the first, the second is being written, and three fill the queue.
        assert [call.done() for call in calls] == [False] * 5 + [True] * 3
        assert all(isinstance(call.exception(), NotSent) for call in calls[5:])
        assert "not reading its input" in str(calls[5].exception())
        for number in (3, 0):
            calls[number].cancel()
        await anyio.sleep(0)
        (tmp_path / "go").touch()
        await asyncio.gather(calls[1], calls[2], calls[4])
        await remote.call(Dispatch("t", {"say": FINE, "number": 8}))
    assert [call["params"]["arguments"]["number"] for call in received(tmp_path)] == [0, 1, 2, 4, 8]
    [notice] = received(tmp_path, "notifications/cancelled")
    assert notice["params"]["requestId"] == received(tmp_path)[0]["id"]


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
objects = st.dictionaries(st.text(max_size=3), values, max_size=2)
blocks = st.fixed_dictionaries({"type": st.just("text"), "text": st.text(max_size=3)})
results = st.fixed_dictionaries(
    {"content": st.lists(blocks, max_size=2)},
    optional={"structuredContent": objects, "_meta": objects, "isError": st.booleans()},
)


@given(results.filter(is_plain), st.sampled_from(["2024-11-05", "2025-06-18", "2025-11-25", NEW]))
def test_the_sdks_models_leave_a_plain_result_as_it_is(result, version):
    ours = plain_wire_form(result)
    assert ours == wire_form(types.CallToolResult.model_validate(result))
    written = methods.serialize_server_result("tools/call", version, ours | {"resultType": "complete"})
    assert {key: value for key, value in written.items() if key != "resultType"} == ours
