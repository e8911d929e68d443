"""`serve --workers`, through real processes. The tests of the shared server run in order, and the last one stops it."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import anyio
import httpx2
import pytest
from mcp import MCPError

from counterfoil.cluster.node_files import running_servers
from counterfoil.home import Home

from tests.support.gateway import bare, calling, code_of, eventually, is_replay, is_running, key, run
from tests.support.monitoring import Scrape

ANEW = {"Connection": "close"}
WHOAMI = '[sources.own]\npython = "own.py"\n[tools.whoami]\nrequire_receipt = false\n'
FILES = {"own.py": "import os, counterfoil\n@counterfoil.tool\ndef whoami():\n    return {'pid': os.getpid()}\n"}


@pytest.fixture(scope="module")
def gateway(serve_shared):
    return serve_shared(bare() + WHOAMI, "--workers", "2", files=FILES)


def workers_of(gateway):
    """Those that answer eight new connections."""
    return {gateway.call("whoami", headers=ANEW)["structuredContent"]["pid"] for _ in range(8)}


def descendants(pid):
    table = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True).stdout
    pairs, found = [tuple(map(int, line.split())) for line in table.splitlines()], [pid]
    for each in found:
        found += [child for child, parent in pairs if parent == each]
    return found[1:]


def test_workers_share_a_port_a_banner_and_the_owners_token(gateway):
    assert len(workers_of(gateway) - {gateway.process.pid}) == 2
    assert (gateway.folder / "stdout").read_text().count("MCP URL") == 1
    assert "statelessly" in gateway.log
    assert "own stdio children" in gateway.log
    [token] = running_servers(Home(gateway.home)).values()
    assert [gateway.api("GET", "/tools", token=token, headers=ANEW).status_code for _ in range(4)] == [200] * 4
    children = descendants(gateway.process.pid)
    assert children
    for pid in children if Path("/proc").exists() else ():
        assert token[4:].encode() not in b"".join(Path(f"/proc/{pid}/{n}").read_bytes() for n in ("cmdline", "environ"))


def test_a_key_is_sent_once_whichever_worker_gets_it(gateway):
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda _: gateway.call("act", {"n": 1}, meta=key("k"), headers=ANEW), range(6)))
    assert sorted(map(is_replay, results)) == [False] + [True] * 5
    assert gateway.sent("act") == [{"n": 1}]


@pytest.mark.anyio
async def test_an_old_client_may_change_worker_with_each_request(gateway):
    async with gateway.client("legacy", headers=ANEW) as client:
        assert len({(await client.call_tool("whoami", {})).structured_content["pid"] for _ in range(8)}) == 2


def test_an_old_client_that_opens_a_stream_hears_of_a_change(gateway):
    headers = {"Authorization": f"Bearer {gateway.token}", "Accept": "text/event-stream"} | ANEW
    with gateway.http.stream("GET", f"{gateway.url}/mcp", headers=headers) as stream:
        gateway.ok("PATCH", "/tools/whoami", {"description": "Changed."}, headers=ANEW)
        notice = next(line for line in stream.iter_lines() if line.startswith("data:"))
    assert json.loads(notice[5:])["method"] == "notifications/tools/list_changed"


def test_with_spans_off_a_source_gets_the_callers_trace_context(gateway):
    given = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    gateway.call("look", headers=given)
    assert gateway.received()[-1]["meta"]["traceparent"] == given["traceparent"]


@pytest.mark.anyio
async def test_an_old_client_that_times_out_and_retries_gets_the_first_outcome(gateway):
    async with gateway.client("legacy") as client:
        with pytest.raises(MCPError):
            await client.call_tool("act", arguments := {"wait_for": "timed-out"}, read_timeout_seconds=0.5)
        eventually(lambda: arguments in gateway.sent("act"))
        while not gateway.sql("SELECT * FROM cancels"):
            await anyio.sleep(0.02)
        (gateway.folder / "timed-out").touch()
        eventually(lambda: not gateway.get("/traces", status="running")["items"])
        await anyio.sleep(0.2)  # for the answer that nobody reads
        retried, repeated = [(await client.call_tool("act", arguments)).meta for _ in range(2)]
    assert (retried.get("counterfoil/replayed"), repeated["counterfoil/error"]["code"]) == (True, "duplicate_call")
    assert gateway.sent("act").count(arguments) == 1


def test_one_subjects_cancel_does_not_pass_for_anothers(gateway):
    def post(subject, **message):
        headers = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
        headers |= {"MCP-Protocol-Version": "2025-11-25", "Counterfoil-Subject": subject}
        return gateway.request("POST", "/mcp", {"jsonrpc": "2.0", **message}, gateway.token, headers).raise_for_status()

    arguments = {"wait_for": "cancelled"}
    call = partial(post, "first", id=2, method="tools/call", params={"name": "act", "arguments": arguments})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(call)
        eventually(lambda: arguments in gateway.sent("act"))
        post("second", method="notifications/cancelled", params={"requestId": 2})
        (gateway.folder / "cancelled").touch()
    assert "counterfoil/replayed" not in running.result().text
    assert "duplicate_call" in call().text


def test_a_policy_a_revocation_and_a_trace_are_on_every_worker_at_once(gateway):
    for enabled in (False, True) * 3:
        gateway.ok("PATCH", "/tools/look", {"enabled": enabled}, headers=ANEW)
        for _ in range(2):
            result = gateway.call("look", headers=ANEW)
            assert result["isError"] is not enabled
            gateway.get(f"/traces/{result['_meta']['counterfoil/call']}", headers=ANEW)
        made = gateway.ok("POST", "/tokens", {"scope": "mcp"})
        assert [gateway.rpc("tools/list", token=made["token"], headers=ANEW).status_code for _ in range(2)] == [200] * 2
        gateway.ok("DELETE", f"/tokens/{made['id']}")
        assert [gateway.rpc("tools/list", token=made["token"], headers=ANEW).status_code for _ in range(2)] == [401] * 2


def test_no_worker_refuses_a_call_while_a_reload_changes_its_policy(gateway):
    with calling(partial(gateway.call, "look", headers=ANEW)) as codes:
        for seconds in (50, 51, 52):
            gateway.config.write_text(f"{bare()}{WHOAMI}[tools.look]\ntimeout_seconds = {seconds}\n")
            gateway.ok("POST", "/sources/reload")
    assert set(codes) == {None}


def test_a_reload_reaches_every_worker(gateway):
    gateway.config.write_text(bare() + WHOAMI + bare("second", extra='prefix = "second_"'))
    gateway.ok("POST", "/sources/reload")
    for _ in range(4):
        assert "second" in [source["name"] for source in gateway.get("/sources", headers=ANEW)["items"]]


def test_a_dead_worker_is_replaced_on_the_same_config_and_no_counter_goes_back(gateway):
    gateway.config.write_text("an edit that has not been reloaded")
    earlier = Scrape(gateway)
    dead, survivor = workers_of(gateway)
    before = Scrape(gateway)
    assert before("counterfoil_calls_total", tool="whoami") == earlier("counterfoil_calls_total", tool="whoami") + 8
    assert before("counterfoil_workers") == 2
    os.kill(dead, signal.SIGKILL)
    eventually(lambda: "was killed by signal 9" in gateway.log)
    gateway.http.close()  # its idle connections may be to the dead one
    gateway.http = httpx2.Client(timeout=60, trust_env=False)
    assert survivor in workers_of(gateway)
    during = Scrape(gateway)
    eventually(lambda: len(workers_of(gateway)) == 2)
    after = Scrape(gateway)
    for first, second in ((before, during), (during, after)):
        assert [name for name, value in first.counters().items() if second.counters()[name] < value] == []
    assert (after("counterfoil_workers"), after("counterfoil_worker_restarts_total")) == (2, 1)
    assert [code_of(gateway.call("second_look", headers=ANEW)) for _ in range(4)] == [None] * 4


def test_a_signal_to_every_process_counts_once_and_drains_them_all(gateway):
    workers, held = workers_of(gateway), [{"wait_for": "go", "n": n} for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(gateway.call, "look" if each["n"] < 3 else "act", each, headers=ANEW) for each in held]
        eventually(lambda: sum(call["arguments"] in held for call in gateway.received()) == 4)
        for pid in (*workers, gateway.process.pid):  # as a terminal does on Ctrl-C
            os.kill(pid, signal.SIGINT)
        eventually(lambda: all(gateway.request("GET", "/readyz", headers=ANEW).status_code == 503 for _ in range(4)))
        assert code_of(gateway.call("act", {"late": True})) == "source_unavailable"
        (gateway.folder / "go").touch()
        assert [call.result()["structuredContent"] for call in calls] == held
    assert gateway.process.wait(30) == 0
    assert not any(map(is_running, workers))
    assert "Traceback" not in gateway.log


def test_a_worker_that_hangs_is_replaced_and_its_action_is_unknown(serve):
    gateway = serve(f"{bare()}{WHOAMI}[server]\nworker_timeout_seconds = 6\n", "--workers", "2", files=FILES)
    hung = gateway.call("whoami")["structuredContent"]["pid"]  # the connection is kept, so the action goes there too
    with ThreadPoolExecutor() as pool:
        action = pool.submit(gateway.call, "act", {"wait_for": "never"})
        eventually(gateway.received)
        os.kill(hung, signal.SIGSTOP)
        assert hung not in workers_of(gateway)
        assert not action.done()  # so those did not wait for it to be killed
        assert isinstance(action.exception(), httpx2.TransportError)
    eventually(lambda: "did not answer for 6 s" in gateway.log and len(workers_of(gateway) - {hung}) == 2)
    eventually(lambda: code_of(gateway.call("act", {"wait_for": "never"})) == "outcome_unknown")
    assert len(gateway.sent("act")) == 1


def test_killing_the_parent_leaves_nothing_behind(serve):
    gateway = serve(bare(), "--workers", "2", "--log-format", "json")
    family = descendants(gateway.process.pid)
    assert len(family) >= 4
    gateway.call("look")
    gateway.stop(signal.SIGKILL)
    eventually(lambda: not any(map(is_running, family)), 15)
    [call] = [line for line in map(json.loads, gateway.log.splitlines()) if line["message"] == "call"]
    assert call["worker"] in (1, 2)


def test_a_home_that_cannot_be_used_is_reported_once(tmp_path):
    (tmp_path / "file").touch()
    done = run("serve", "--workers", 2, "--port", 0, "--home", tmp_path / "file", cwd=tmp_path)
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    assert "Cannot keep state" in line
