"""A call to a `url` source fares alike with and without the SDK's session, and is posted once."""

import asyncio
import copy
import gzip
import json
from contextlib import asynccontextmanager

import pytest

from counterfoil.config.model import SourceConfig
from counterfoil.sources.base import Caller, Disconnected, Dispatch, NoAnswer, NotSent, SourceFault
from counterfoil.sources.mcp import http
from counterfoil.sources.mcp.connection import connect_mcp

from tests.support.gateway import NEW
from tests.support.scripted_http import END, HANG_UP, chunk, head, scripted_http, until, whole

pytestmark = pytest.mark.anyio
both_eras = pytest.mark.parametrize("era", ["old", "new"])

ABOUT = {"capabilities": {"tools": {}, "logging": {}}}
UNCACHED = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
SCHEMA = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
RESULTS = {
    "server/discover": {"supportedVersions": [NEW], **ABOUT, **UNCACHED},
    "initialize": {"protocolVersion": "2025-11-25", "serverInfo": {"name": "s", "version": "1"}, **ABOUT},
    "tools/list": {"tools": [{"name": "t", "inputSchema": SCHEMA}], **UNCACHED},
}
JSON = "application/json"


def reply(number, text="done"):
    result = f'{{"resultType": "complete", "content": [{{"type": "text", "text": "{text}"}}]}}'
    return f'{{"jsonrpc": "2.0", "id": {json.dumps(number)}, "result": {result}}}'


def error(number, code):
    return json.dumps({"jsonrpc": "2.0", "id": number, "error": {"code": code, "message": "no"}})


def event(data, fields=""):
    return f"{fields}data: {data}\r\n\r\n"


def notice(method, **params):
    return event(json.dumps({"jsonrpc": "2.0", "method": f"notifications/{method}", "params": params}))


def streamed(*parts):
    return [head(), *map(chunk, parts), END]


def chatter(number):
    logs = "".join(notice("message", level="info", data=count) for count in range(3))
    return notice("progress", progressToken=number, progress=1, total=2) + logs


# The steps of each answer, given the call's id, and what the call should come to.
ANSWERS = {
    "json": (lambda n: [whole(reply(n))], "done"),
    "json in parts": (lambda n: [head(200, JSON), chunk(reply(n)[:9]), chunk(reply(n)[9:]), END], "done"),
    "json, then more": (lambda n: [head(200, JSON), chunk(reply(n)), chunk("{"), END], NoAnswer),
    "json, cut short": (lambda n: [head(200, JSON), chunk(reply(n)), HANG_UP], NoAnswer),
    "gzip": (lambda n: [whole(gzip.compress(reply(n).encode()), content_encoding="gzip")], "done"),
    "gzip, cut short": (lambda n: [whole(gzip.compress(reply(n).encode())[:-4], content_encoding="gzip")], NoAnswer),
    "quoted id": (lambda n: [whole(reply(str(n)))], "done"),
    "half an emoji": (lambda n: [whole(reply(n, "\\ud83d"))], "\ufffd"),
    "not UTF-8": (lambda n: streamed(event(reply(n, "\udcff"))), "\ufffd"),
    "not JSON": (lambda n: [whole("{")], NoAnswer),
    "empty": (lambda n: [whole()], NoAnswer),
    "not a result": (lambda n: [whole(reply(n).replace('"text": "done"', '"text": 5'))], NoAnswer),
    "bad arguments": (lambda n: [whole(error(n, -32602))], "no"),
    "crash": (lambda n: streamed(event(error(None, -32603))), NoAnswer),
    "event": (lambda n: streamed(event(reply(n), "event: message\r\n")), "done"),
    "event in parts": (lambda n: streamed(event(reply(n))[:30], event(reply(n))[30:]), "done"),
    "event of another type": (lambda n: streamed(event(reply(n), "event: other\n")), NoAnswer),
    "comment first": (lambda n: streamed(": ping\n\n", event(reply(n))), "done"),
    "chatter": (lambda n: streamed(chatter(n) + event(reply(n))), "done"),
    "stream with no reply": (lambda n: streamed(chatter(n)), NoAnswer),
    "stream that breaks": (lambda n: [head(), HANG_UP], NoAnswer),
    "resumed": (lambda n: [head(), chunk(f"id: {n}\nretry: 1\ndata:\n\n"), HANG_UP], "resumed"),
    "hang up": (lambda n: [HANG_UP], NoAnswer),
    "web page": (lambda n: [whole(reply(n), media_type="text/html")], NoAnswer),
    "accepted": (lambda n: [whole(status=202)], NoAnswer),
    "moved away": (lambda n: [whole(status=307, location="http://127.0.0.1:1/mcp")], NoAnswer),
    "moved": (lambda n: [whole(status=307, location="/moved")], "moved"),
    "unauthorised": (lambda n: [whole(status=401)], NotSent),
    "busy": (lambda n: [whole(reply(n), status=503)], NoAnswer),
}


@asynccontextmanager
async def connected(era, on_call, **config):
    def answer(request):
        message = request.message
        method = message.get("method")
        if "last-event-id" in request.headers:
            return streamed(event(reply(int(request.headers["last-event-id"]), "resumed")))
        if request.target == "/moved":
            return [whole(reply(message["id"], "moved"))]
        if method == "tools/call":
            return on_call(message["id"], message["params"]["arguments"])
        if not method or "id" not in message:
            return [whole(status=202 if message else 405)]
        if method == "server/discover" and era == "old":
            return [whole(error(message["id"], -32601))]
        result = json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": RESULTS.get(method, {})})
        return [whole(result, mcp_session_id="s1")]

    async with asyncio.timeout(30), scripted_http(answer) as server:
        config = SourceConfig(url=f"{server.url}/mcp", **config)
        async with connect_mcp("scripted", config, lambda: None, lambda _: None) as remote:
            assert remote.is_legacy == (era == "old")
            await remote.list_tools()
            yield remote, server


def sent(server, method="tools/call"):
    return [each for each in server.received if each.message.get("method") == method and each.target == "/mcp"]


async def fate(remote, arguments, ask=None):
    heard = []
    caller = Caller(1, 1, False, {"elicitation": {}}, "debug", ask, lambda _, log: heard.append(log["data"]), print)
    dispatch = Dispatch("t", arguments, {"a/b": 1}, lambda *report: heard.append(report), caller)
    try:
        async with remote.sending_for(caller, None):
            result = await remote.call(dispatch)
    except SourceFault as fault:
        return type(fault), str(fault)
    return result["content"][0]["text"], result, list(heard)


@both_eras
async def test_both_ways_send_and_accept_the_same(era):
    def on_call(number, arguments):
        return ANSWERS[arguments["case"]][0](number)

    async with connected(era, on_call, headers={"X-Key": "k"}) as (remote, server):
        through_sdk = copy.copy(remote)
        through_sdk._fast_path = None
        for case, (_, expected) in ANSWERS.items():
            fates = [await fate(way, {"case": case, "region": "é"}) for way in (remote, through_sdk)]
            assert fates[0] == fates[1], case
            assert fates[0][0] == expected, case
            if case == "chatter":
                assert fates[0][2] == [(1, 2, None), 0, 1, 2]
    calls = sent(server)
    assert len(calls) == 2 * len(ANSWERS)
    assert ("mcp-param-region" in calls[0].headers) == (era == "new")
    for fast, slow in zip(calls[::2], calls[1::2], strict=True):
        assert slow.message["id"] < 1000 < fast.message["id"]
        params = [each.message["params"] for each in (fast, slow)]
        assert [each["_meta"].pop("progressToken") for each in params] == [fast.message["id"], slow.message["id"]]
        assert params[0] == params[1]
        assert fast.headers | {"content-length": 0} == slow.headers | {"content-length": 0}


async def test_a_source_that_is_unavailable_is_not_taken_for_an_old_one():
    async with scripted_http(lambda _: [whole(status=503)]) as server:
        with pytest.raises(Disconnected, match="it answered HTTP 503"):
            async with connect_mcp("down", SourceConfig(url=server.url), lambda: None, lambda _: None):
                pass
    assert [each.message["method"] for each in server.received] == ["server/discover"]


async def test_a_reply_to_another_request_is_not_taken_for_this_one():
    async with connected("old", lambda number, _: [whole(reply(number + 1))]) as (remote, _):
        assert (await fate(remote, {}))[0] is NoAnswer


async def test_a_lost_session_means_that_the_call_was_not_sent():
    async with connected("old", lambda number, _: [whole(error(number, -32601), 404)]) as (remote, server):
        assert await fate(remote, {}) == (NotSent, "it no longer knows our session")
    assert len(sent(server)) == 1


async def test_a_cookie_that_keeps_a_session_on_one_server_is_sent_back():
    async with connected("old", lambda number, _: [whole(reply(number), set_cookie="node=2")]) as (remote, server):
        assert [(await fate(remote, {}))[0] for _ in range(2)] == ["done"] * 2
    assert [each.headers.get("cookie") for each in sent(server)] == [None, "node=2"]


@pytest.mark.parametrize("answer", ["event", "chatter"])
async def test_calls_share_a_connection_though_each_stream_ends_after_its_reply(answer):
    async with connected("new", lambda number, _: ANSWERS[answer][0](number)) as (remote, server):
        for _ in range(20):
            await fate(remote, {})
    assert len({each.connection for each in sent(server)}) < 10


async def test_a_stream_that_stays_open_after_its_reply_delays_nothing_and_is_closed():
    async with connected("new", lambda number, _: [head(), chunk(event(reply(number)))]) as (remote, server):
        assert (await fate(remote, {}))[0] == "done"
        assert not server.closed
        await until(lambda: sent(server)[0].connection in server.closed)


@both_eras
@pytest.mark.parametrize("steps", [[], [head()], [head(), chunk("id: 1\ndata:\n\n")]])
async def test_a_cancelled_call_closes_its_connection_and_on_the_old_protocol_says_so(era, steps):
    async with connected(era, lambda *_: steps) as (remote, server):
        call = asyncio.create_task(fate(remote, {}))
        await until(lambda: sent(server))
        await asyncio.sleep(0.02)
        call.cancel()
        [posted] = sent(server)
        await until(lambda: posted.connection in server.closed)
        await remote.list_tools()
    cancelled = [each.message["params"]["requestId"] for each in sent(server, "notifications/cancelled")]
    assert cancelled == ([posted.message["id"]] if era == "old" else [])
    assert not any("last-event-id" in each.headers for each in server.received)


@pytest.mark.parametrize("steps", [[], [head()], [head(), chunk(": ping\n\n")]])
async def test_a_call_in_flight_ends_with_its_connection(steps):
    async with asyncio.timeout(5), connected("old", lambda *_: steps) as (_, server):
        async with connect_mcp("s", SourceConfig(url=f"{server.url}/mcp"), lambda: None, lambda _: None) as remote:
            call = asyncio.create_task(fate(remote, {}))
            await until(lambda: sent(server))
            await asyncio.sleep(0.02)
        assert (await call)[0] is NoAnswer
    assert len(sent(server)) == 1


async def test_a_question_on_a_calls_stream_reaches_its_caller():
    params = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
    question = json.dumps({"jsonrpc": "2.0", "id": "q", "method": "elicitation/create", "params": params})
    asked = asyncio.Event()

    async def ask(questions):
        asked.set()
        return {"question": {"action": "decline"}}

    def on_call(number, _):
        return [head(), chunk(event(question)), asked, chunk(event(reply(number))), END]

    async with connected("old", on_call) as (remote, server):
        assert (await fate(remote, {}, ask))[0] == "done"
        await until(lambda: any(each.message.get("result") == {"action": "decline"} for each in server.received))


@pytest.mark.parametrize("media_type", [JSON, "text/event-stream"])
async def test_an_answer_that_never_ends_is_given_up(media_type, monkeypatch):
    monkeypatch.setattr(http, "LARGEST_MESSAGE", 1000)
    part = chunk(" \n" * 200 if media_type == JSON else "x" * 400)
    async with connected("new", lambda *_: [head(200, media_type), part, part, part]) as (remote, server):
        assert (await fate(remote, {}))[0] is NoAnswer
        await until(lambda: sent(server)[0].connection in server.closed)
