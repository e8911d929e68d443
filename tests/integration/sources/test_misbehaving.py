"""A source that misbehaves, or is being replaced, costs the other calls nothing."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.support.gateway import bare, code_of, eventually
from tests.support.http_source import HttpSource


def test_a_flood_on_stderr_is_thinned_and_counted(serve):
    gateway = serve(bare())
    assert code_of(gateway.call("look", {"flood": 50_000})) is None

    def logged():
        return gateway.log.count("of a flood")

    def dropped():
        return sum(map(int, re.findall(r"(\d+) of its lines were not logged", gateway.log)))

    eventually(lambda: logged() + dropped() == 50_000)
    assert 1000 <= logged() < 3000
    assert all(re.fullmatch(r"line \d+ of a flood", line) for line in re.findall(r"bare \| (.*)", gateway.log))


def test_calls_wait_for_a_source_that_a_reload_replaces(serve, monkeypatch):
    monkeypatch.setattr("counterfoil.calls.execution.SOURCE_WAIT_SECONDS", 0)  # As if the old call took longer.
    gateway = serve(bare())
    gateway.config.write_text(bare(extra='env = { NEW = "1" }\n[tools.act]\nshow_receipt = true'))
    with ThreadPoolExecutor(12) as pool:
        slow = pool.submit(gateway.call, "act", {"wait_for": "go"})
        eventually(gateway.received)
        reloading = pool.submit(gateway.ok, "POST", "/sources/reload")
        eventually(lambda: gateway.get("/tools/act")["show_receipt"])
        waiting = [pool.submit(gateway.call, tool, {"n": n}) for n in range(5) for tool in ("act", "look")]
        gateway.get("/sources")
        (gateway.folder / "go").touch()
        assert {code_of(call.result()) for call in (slow, *waiting)} == {None}
        reloading.result()
    assert len(gateway.received()) == 11


def test_a_call_that_times_out_closes_its_connection(serve):
    with closing(HttpSource()) as remote:
        gateway = serve(f'[sources.remote]\nurl = "{remote.url}/mcp"\n[tools.act]\ntimeout_seconds = 0.3')
        places = ["before_headers", "in_stream"]
        assert [code_of(gateway.call("act", {"hang": place})) for place in places] == ["outcome_unknown"] * 2
        eventually(lambda: sorted(remote.hang_ups) == places, 10)
        gateway.patch("act", timeout_seconds=30)
        assert (code_of(gateway.call("act", {"n": 1})), gateway.source("remote")["restarts"]) == (None, 0)
