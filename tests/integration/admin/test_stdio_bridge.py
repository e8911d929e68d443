"""Which server `counterfoil stdio` uses, and how it ends."""

import asyncio
import json

import httpx2
import pytest

from counterfoil.config.loading import EXAMPLE
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil_admin.cli.assistants import connect, stdio
from counterfoil_admin.runtime.bridge import Bridge, Target

pytestmark = pytest.mark.anyio


@pytest.fixture
def running(monkeypatch, tmp_path):
    configs = {"http://first": tmp_path / "a.toml"}
    configs["http://first"].write_text("")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(stdio, "_RESTART_SECONDS", 0)
    for module in (stdio, connect):
        monkeypatch.setattr(module, "running_configs", lambda _: configs)
    return configs


def session_for(folder, config=None):
    return stdio._StdioSession(Home(folder), None, "token", "stdio", config)


async def test_the_example_never_stands_in_for_a_server_that_has_stopped(running, tmp_path):
    session = session_for(tmp_path)
    await session.locate()
    config = running.pop("http://first")
    with pytest.raises(Problem, match=r"a\.toml has stopped. Nothing was sent"):
        await session.locate()
    running["http://example"] = EXAMPLE
    with pytest.raises(Problem, match=r"not .*a\.toml"):
        await session.locate()
    running["http://second"] = config
    assert ((await session.locate()).url, session.wake_main_thread.is_set()) == ("http://second", False)


async def test_it_takes_over_the_same_config_if_it_can_read_it(running, tmp_path):
    session = session_for(tmp_path, tmp_path / "a.toml")
    await session.locate()
    config = running.pop("http://first")
    config.write_text('[sources.a]\ncommand = "${UNSET_IN_THE_ASSISTANT}"')
    with pytest.raises(Problem, match="UNSET_IN_THE_ASSISTANT is not set"):
        await session.locate()
    config.write_text("")
    session.start_server()
    assert session.wake_main_thread.is_set()


def test_a_server_with_another_config_is_refused(running, tmp_path):
    with pytest.raises(Problem, match=r"serves .*a\.toml, not .*b\.toml.* its own --home"):
        session_for(tmp_path, tmp_path / "b.toml").find_server()


def test_connect_names_the_running_servers_config(running, tmp_path):
    entry = connect._stdio_entry(connect.Assistant.CLAUDE_DESKTOP, Home(tmp_path), None, None, None)
    assert entry["args"][-2:] == ["--config", str(tmp_path / "a.toml")]


@pytest.mark.parametrize("closes_first", [True, False])
async def test_a_question_is_declined_once_the_input_has_closed(closes_first):
    asked, answers, written = asyncio.Event(), asyncio.Queue(), []

    async def events():
        yield b'data: {"jsonrpc": "2.0", "id": "q", "method": "elicitation/create"}\n\n'
        yield f"data: {json.dumps({'jsonrpc': '2.0', 'id': 1, 'result': await answers.get()})}\n\n".encode()

    def gateway(request):
        if "method" in (message := json.loads(request.content)):
            return httpx2.Response(200, headers={"Content-Type": "text/event-stream"}, content=events())
        answers.put_nowait(message)
        return httpx2.Response(202)

    async def lines():
        yield b'{"jsonrpc": "2.0", "id": 1, "method": "tools/call"}'
        if not closes_first:
            await asked.wait()

    async def locate():
        return Target("http://gateway", "token")

    async def write(text):
        written.append(json.loads(text))
        asked.set()

    async with asyncio.timeout(10), httpx2.AsyncClient(transport=httpx2.MockTransport(gateway)) as http:
        await Bridge(http, locate, write).run(lines())
    assert (written[-1]["result"]["id"], "error" in written[-1]["result"]) == ("q", True)
