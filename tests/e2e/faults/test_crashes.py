"""Real processes die and real writes fail, on the database under test. The judge is the source's own log."""

import json
import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest import mock

import httpx2
import pytest

from tests.support.crashes.deployment import Deployment
from tests.support.crashes.dying import restart_to_die_answering
from tests.support.crashes.killing import Trial
from tests.support.gateway import bare, code_of, eventually, id_of, is_replay, key, receipt_of
from tests.support.load import Load


@pytest.fixture(scope="module")
def gateway(serve_shared):
    return serve_shared(bare("bare", "--tasks"))


def signal_source(gateway, how):
    os.kill(json.loads((gateway.folder / "bare.pids").read_text())[0], how)


def revive_source(gateway):
    gateway.ok("POST", "/sources/reload")  # skips the back-off
    eventually(lambda: not gateway.call("look")["isError"])


@contextmanager
def edited(path, edit):
    text = path.read_text()
    path.write_text("".join(edit(text.splitlines(keepends=True))))
    try:
        yield
    finally:
        path.write_text(text)


@contextmanager
def altered(node, call, column, value):
    [(before,)] = node.sql(f"SELECT {column} FROM calls WHERE id = ?", call)
    update = f"UPDATE calls SET {column} = ? WHERE id = ?"
    node.sql(update, value, call)
    try:
        yield
    finally:
        node.sql(update, before, call)


def check_the_judge_can_fail(trial):
    node, logs, received = trial.load.nodes[0], trial.deployment.logs, trial.deployment.receiver.log
    n, call = next((n, id_of(got[0])) for n, got in trial.load.answers.items() if not got[0]["isError"])
    log = next(log for log in logs if log.exists() and n in log.read_text())
    verified = next(verdict for _, _, verdict in trial.chat.turns if verdict and verdict["status"] == "verified")
    lie = [("act", trial.load.action())], "I created it.", verified
    false_notice = json.dumps({"id": "made-up", "event": "outcome_unknown", "about": call}) + "\n"
    faults = {
        "A second effect": edited(log, lambda lines: lines + [line for line in lines if n in line]),
        "A false success is stored": edited(log, lambda lines: [line for line in lines if n not in line]),
        "A false failure": altered(node, call, "status", "failed"),
        "A false success in chat": mock.patch.object(trial.chat, "turns", [lie]),
        "A delivered receipt is lost": altered(node, call, "receipt", None),
        "A receipt that chat delivered is lost": altered(node, verified["calls"][-1], "receipt", None),
        "A call is left running": altered(node, call, "status", "running"),
        "A notice is lost": edited(received, lambda lines: [line for line in lines if line != lines[0]]),
        "A false notice": edited(received, lambda lines: [*lines, false_notice]),
        "The ledger does not verify": altered(node, call, "tool", "another"),
    }
    for message, fault in faults.items():
        with fault, pytest.raises(AssertionError, match=message):
            trial.judge(patience=0)


def test_sigkill_under_load(request, tmp_path):
    """`python -m scripts.crash` does this as often as it is told to."""
    postgres = request.getfixturevalue("postgres") if request.config.option.database == "postgresql" else None
    with ExitStack() as stack:
        trial = Trial(Deployment(stack, tmp_path, postgres))
        trial.run(list(trial.victims) * 2)
        counts = trial.judge()
        assert len(trial.tally()) == (4 if postgres else 3)
        assert all(counts[name] for name in ("broken", "unknown", "notices", "chat turns verified")), counts
        check_the_judge_can_fail(trial)


def test_an_answer_that_dies_with_the_gateway_is_replayed_to_a_caller_with_no_key(gateway):
    restart_to_die_answering(gateway)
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
