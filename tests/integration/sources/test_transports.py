"""An SDK server behind the gateway, over each transport and in each protocol era."""

import socket
import subprocess
import sys

import pytest
from mcp import types

from tests.support.gateway import SUPPORT, code_of, eventually, free_port, program_source, receipt_of, text_of

pytestmark = pytest.mark.slow

OVER_HTTP = ["mcp", "old", "sse"]


class HttpSource:
    def __init__(self):
        self.port = free_port()
        self.start()

    def start(self):
        self.process = subprocess.Popen([sys.executable, SUPPORT / "sdk_source.py", str(self.port)])
        eventually(self._listening)

    def _listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def remote():
    source = HttpSource()
    yield source
    source.kill()


@pytest.fixture(scope="module")
def gateway(serve_shared, remote):
    def source(name, path, extra=""):
        return f'[sources.{name}]\nurl = "http://127.0.0.1:{remote.port}/{path}"\nprefix = "{name}_"\n{extra}\n'

    config = "".join(source(path, path) for path in OVER_HTTP) + source("stranger", "locked") + source("cut", "cut")
    config += source("member", "locked", 'headers = { Authorization = "Bearer ${SOURCE_TOKEN}" }')
    config += program_source("stdio", "sdk_source.py", extra='prefix = "stdio_"')
    return serve_shared(config, env={"SOURCE_TOKEN": "source-secret"})


@pytest.mark.anyio
@pytest.mark.parametrize("source", [*OVER_HTTP, "stdio"])
async def test_progress_large_results_and_list_changes(gateway, source):
    heard = []

    async def on_progress(progress, total, message):
        heard.append((progress, total))

    async with gateway.client() as client:
        await client.call_tool(f"{source}_count", {"to": 2}, progress_callback=on_progress)
        assert len((await client.call_tool(f"{source}_big", {"size": 3_000_000})).content[0].text) == 3_000_000
        await client.call_tool(f"{source}_grow", {"name": f"by_{source}"})
    assert heard == [(0, 2), (1, 2)]
    eventually(lambda: f"{source}_by_{source}" in gateway.tool_names(), 15)  # sooner than the routine check


@pytest.mark.anyio
@pytest.mark.parametrize(("era", "tool"), [("auto", "mcp_ask_old"), ("legacy", "mcp_ask_new")])
async def test_over_http_a_tool_that_asks_in_the_other_era_fails_only_once(gateway, era, tool):
    async def accept(*_):
        return types.ElicitResult(action="accept", content={})

    async with gateway.client(era, elicitation_callback=accept) as client:
        first = await client.call_tool(tool)
        second = await client.call_tool(tool, meta={"counterfoil/subject": "another"})
    assert first.meta["counterfoil/error"]["code"] == "outcome_unknown"
    assert ("From now on" in first.content[0].text, second.content[0].text) == (True, "accept")


def test_a_source_gets_its_own_credentials_and_never_the_callers(gateway):
    result = gateway.call("member_headers")
    assert result["structuredContent"]["authorization"] == "Bearer source-secret"
    assert "source-secret" not in str(gateway.trace(result))
    assert gateway.token not in text_of(gateway.call("mcp_headers"))
    assert "HTTP 401" in gateway.source("stranger")["last_error"]


def test_an_answer_that_cannot_be_resumed_is_unknown_and_not_refused(gateway):
    result = gateway.call("cut_big", {"size": 1})
    assert (code_of(result), bool(receipt_of(result))) == ("outcome_unknown", True)


def test_a_source_that_goes_away_is_refused_and_then_found_again(gateway, remote):
    remote.kill()
    eventually(lambda: all(gateway.source(source)["state"] == "down" for source in OVER_HTTP))
    for source in OVER_HTTP:
        result = gateway.call(f"{source}_big", {"size": 1})
        assert (code_of(result), receipt_of(result)) == ("source_unavailable", None)
    remote.start()
    for source in OVER_HTTP:
        eventually(lambda source=source: text_of(gateway.call(f"{source}_big", {"size": 1})) == "x")
    assert "Traceback" not in gateway.log
