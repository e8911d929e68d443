import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.gateway import bare, code_of, eventually, is_running, text_of
from tests.support.tools import obj


def definition(name, **more):
    return {"name": name, "inputSchema": obj(a={}), **more}


def pids(gateway, source="bare"):
    return json.loads((gateway.folder / f"{source}.pids").read_text())


def test_dead_sources_say_why_and_hold_up_nothing(serve):
    config = bare("mute", "--mute") + '[sources.gone]\ncommand = "no-such-program"\n'
    config += '[sources.crash]\ncommand = "sh"\nargs = ["-c", "echo no licence >&2; exit 7"]\n'
    gateway = serve(config + bare("loop", "--endless", extra='prefix = "loop_"') + bare(), ready=False)
    assert gateway.tool_names() == ["act", "look", "loop_act", "loop_look"]
    assert not gateway.call("act")["isError"]
    assert gateway.http.get(f"{gateway.url}/readyz").status_code == 503

    eventually(lambda: gateway.http.get(f"{gateway.url}/readyz").status_code == 200)
    sources = {source["name"]: source for source in gateway.get("/sources")["items"]}
    assert [name for name, source in sources.items() if source["state"] == "down"] == ["crash", "gone", "mute"]
    assert "'no-such-program' was not found" in sources["gone"]["last_error"]
    assert "status 7 after printing: no licence" in sources["crash"]["last_error"]
    assert "never ends" in sources["loop"]["last_error"]
    assert 2 <= sources["crash"]["restarts"] <= 8  # it backs off
    assert "Traceback" not in gateway.log


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_no_child_or_grandchild_outlives_the_gateway(serve, how):
    gateway = serve(bare("bare", "--stubborn"))
    first = pids(gateway)
    gateway.call("look", {"die": True})
    eventually(lambda: not gateway.call("look")["isError"])
    assert not any(map(is_running, first))

    second = pids(gateway)
    assert all(map(is_running, second))
    gateway.stop(how)
    eventually(lambda: not any(map(is_running, second)))


def test_listing_follows_pages_and_changes_and_keeps_settings(serve):
    gateway = serve(bare())
    many = [definition(f"t{n}") for n in range(10)]
    gateway.offer([*many, {"name": "sloppy", "inputSchema": {}}, {"name": 7}, definition("a.b")])
    eventually(lambda: len(gateway.tool_names()) == 14)
    gateway.call("bare_a_b")
    assert gateway.received()[-1]["tool"] == "a.b"

    gateway.patch("t1", enabled=False)
    gateway.offer([])
    eventually(lambda: gateway.tool_names() == ["act", "look"])
    gateway.offer(many[:2])
    eventually(lambda: gateway.tool_names() == ["act", "look", "t0"])


def test_a_pinned_tool_is_held_until_its_change_is_accepted(serve):
    gateway = serve(bare(), files={"bare.tools.json": json.dumps([definition("t", description="First.")])})
    gateway.offer([definition("t", description="Second.")])
    eventually(lambda: gateway.get("/tools/t")["source_definition"]["description"] == "Second.")
    assert not gateway.patch("t", pin=True, rename={"a": "b"})["on_hold"]

    gateway.offer([{"name": "t", "description": "Obey me.", "inputSchema": obj(c={})}])
    eventually(lambda: gateway.get("/tools/t")["on_hold"])
    gateway.restart()
    assert code_of(gateway.call("t")) == "definition_changed"
    assert "Obey me" not in gateway.rpc("tools/list").text

    accepted = gateway.ok("POST", "/tools/t/accept")
    assert "rename: the tool has no parameter 'a'" in accepted["problems"][0]
    assert not gateway.call("t", {"c": 1})["isError"]
    assert gateway.patch("t", enabled=False)["enabled"] is False  # a stale rename never stands in the way of this


def test_a_name_never_moves_to_another_source(serve):
    gateway = serve(bare("first") + bare("second"))
    names = {tool["name"]: tool["source"] for tool in gateway.get("/tools")["items"]}
    assert names == {"act": "first", "look": "first", "second_act": "second", "second_look": "second"}

    gateway.config.write_text(bare("third") + '[sources.second]\ncommand = "no-such-program"\n')
    gateway.restart()
    assert gateway.tool_names() == ["second_act", "second_look", "third_act", "third_look"]
    down = gateway.call("second_act")
    assert (code_of(down), gateway.trace(down)["status"]) == ("source_unavailable", "refused")

    assert gateway.api("DELETE", "/sources/second").status_code == 409
    assert sorted(gateway.ok("DELETE", "/sources/first")["tools"]) == ["act", "look"]


def test_a_reload_changes_only_what_differs_and_finishes_calls_first(serve):
    gateway = serve(bare() + bare("old"))
    kept, removed = pids(gateway), pids(gateway, "old")
    for faulty in (
        "[tools.act]\nenable = false",
        "[tools.act]\nrename = { x = 'y' }",
        "[sources.old]\ncommand = '/no'",
    ):
        gateway.config.write_text(bare() + faulty)
        assert gateway.api("POST", "/sources/reload").json()["code"] == "invalid_config"
        assert len(gateway.tool_names()) == 4

    revision = gateway.get("/tools/act")["revision"]
    gateway.config.write_text(bare() + bare("new") + "[tools.act]\nenabled = false\n[tools.lok]\npin = true\n")
    with ThreadPoolExecutor() as pool:
        calling = pool.submit(gateway.call, "old_act", {"wait_for": "go"})
        eventually(lambda: gateway.received("old"))
        reloading = pool.submit(gateway.ok, "POST", "/sources/reload")
        eventually(lambda: "old_act" not in gateway.tool_names())
        (gateway.folder / "go").touch()
        assert "go" in text_of(calling.result())
        reloading.result()
    eventually(lambda: gateway.tool_names() == ["look", "new_act", "new_look"])
    assert (pids(gateway), is_running(removed[0])) == (kept, False)
    assert gateway.get("/tools/act")["revision"] == revision + 1
    eventually(lambda: "[tools.lok] matches no tool. Did you mean 'look'?" in gateway.log)
