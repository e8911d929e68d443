"""Real processes die and real writes fail, on the database under test. The judge is the source's own log."""

import json
import os
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.support.gateway import bare, code_of, eventually, id_of, is_replay, key, receipt_of
from tests.support.load import Load, kill_under_load

# The real command, which stalls and is killed just before it writes one answer. Left to chance, one kill in 100 does.
DIES_ANSWERING = f"""#!{sys.executable}
import os, time
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle as Cycle
from counterfoil_admin.cli.main import main

async def send(self, message, send=Cycle.send):
    if b"last words" in message.get("body", b""):
        time.sleep(0.5)
        os.kill(os.getpid(), 9)
    await send(self, message)

Cycle.send = send
main()
"""


@pytest.fixture(scope="module")
def gateway(serve_shared):
    return serve_shared(bare("bare", "--tasks"))


def signal_source(gateway, how):
    os.kill(json.loads((gateway.folder / "bare.pids").read_text())[0], how)


def revive_source(gateway):
    gateway.ok("POST", "/sources/reload")  # skips the back-off
    eventually(lambda: not gateway.call("look")["isError"])


def test_sigkill_under_load(gateway):
    """`python -m scripts.crash` does this a hundred times."""
    assert kill_under_load(gateway, kills=2)["broken"] >= 2


def test_an_answer_that_dies_with_the_gateway_is_replayed_to_a_caller_with_no_key(gateway, tmp_path, monkeypatch):
    (program := tmp_path / "counterfoil").write_text(DIES_ANSWERING)
    program.chmod(0o700)
    with monkeypatch.context() as patch:
        patch.setattr(gateway, "program", program)
        gateway.restart(signal.SIGKILL)
    with pytest.raises(httpx2.TransportError):
        gateway.call("act", arguments := {"text": "last words"})
    retried = gateway.restart(signal.SIGKILL).call("act", arguments)
    assert (gateway.sent("act").count(arguments), is_replay(retried)) == (1, True)


@pytest.mark.parametrize("moment", ["before", "during", "after"])
def test_a_source_that_is_killed_leaves_unknown_and_is_not_asked_again(gateway, moment):
    task = {"task_id": moment} | {"before": {}, "during": {"wait_for": "never"}, "after": {"linger": 60}}[moment]
    effect = gateway.folder / f"{moment}.deleted"
    has_come = {
        "before": lambda: gateway.get("/traces", status="running")["items"] and not time.sleep(0.1),
        "during": lambda: task in gateway.sent("delete_task"),
        "after": effect.exists,
    }
    if moment == "before":
        signal_source(gateway, signal.SIGSTOP)  # so that the request stays unread in its pipe
    with ThreadPoolExecutor() as pool:
        calling = pool.submit(gateway.call, "delete_task", task, meta=key(moment))
        eventually(has_come[moment])
        signal_source(gateway, signal.SIGKILL)
    lost = calling.result()
    revive_source(gateway)
    keyed, keyless = gateway.call("delete_task", task, meta=key(moment)), gateway.call("delete_task", task)

    assert [(code_of(result), result["isError"]) for result in (lost, keyed, keyless)] == [
        ("outcome_unknown", True)
    ] * 3
    assert is_replay(keyed)
    assert receipt_of(keyed) == receipt_of(lost) == gateway.trace(lost)["receipt"] is not None
    assert (gateway.sent("delete_task").count(task), effect.exists()) == (moment != "before", moment == "after")


def test_a_source_that_is_killed_under_load(gateway):
    with Load(gateway).running() as load, load.holding(gateway):
        signal_source(gateway, signal.SIGKILL)
        eventually(lambda: load.codes()["outcome_unknown"])
        revive_source(gateway)
        load.goes_on()
    assert load.judge()["unknown"]


@pytest.mark.sqlite
def test_a_full_disk_refuses_actions_and_loses_no_outcome(gateway):
    """The system refuses every write that the gateway makes to a file."""
    _, hard = before = resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE)
    with Load(gateway).running() as load, load.holding(gateway) as (held, release):
        try:
            resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (0, hard))
            refused = load.send(unsent := load.action())
            release()
            looked = gateway.call("look")
            time.sleep(0.5)
            assert not held.done()
        finally:
            resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, before)
        load.goes_on()
    assert (code_of(refused), looked["isError"], held.result()["isError"]) == ("storage_unavailable", False, False)
    assert unsent not in gateway.sent("act")
    assert (gateway.trace(refused)["status"], gateway.trace(looked)["status"]) == ("refused", "succeeded")
    assert not load.judge()["unknown"]


def test_sigterm_under_load_answers_and_traces_every_call(gateway):
    with Load(gateway).running() as load, load.holding(gateway) as (held, release):
        looked = [id_of(gateway.call("look")) for _ in range(20)]  # these are traced behind their answers
        gateway.process.terminate()
        eventually(lambda: load.codes()["source_unavailable"])
        release()
        assert gateway.process.wait(30) == 0
        answered = {id_of(result) for results in list(load.answers.values()) for result in results}
        assert {*looked, *answered} <= {call for (call,) in gateway.sql("SELECT id FROM calls")}
        assert not gateway.sql("SELECT id FROM calls WHERE status = 'running'")
        gateway.start()
    assert not held.result()["isError"]
    assert not load.judge()["unknown"]
