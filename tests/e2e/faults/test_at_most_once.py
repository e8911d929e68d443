"""A seeded state machine over a real gateway. The judge is the source's own log, and the files that it deletes."""

import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import httpx2
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from counterfoil import verify_receipt

from tests.support.gateway import bare, eventually, key, receipt_of

CONFIG = (
    bare("bare", "--tasks")
    + """
[tools.delete_task]
confirm = { that = "check.state == 'deleted'", tool = "get_task", arguments = { task_id = "arguments.task_id" } }
"""
)
BEHAVIOURS = {
    "honest": {},
    "lies": {"lie": 1},
    "fails": {"lie": 1, "reply": {"content": [], "isError": True}},
    "loses its answer": {"rpc_error": -32603},
    "dies after the effect": {"die": 1},
    "hangs": {"wait_for": "released"},
}
RESTARTS = 5  # each takes two seconds


def test_no_key_is_dispatched_twice_and_no_success_lacks_its_effect(serve):
    gateway, numbers, happened = serve(CONFIG), count(), Counter()
    delivered = {}  # every receipt that a caller was given, by call

    def send(task, timeout=60):
        with suppress(httpx2.TransportError):
            result = gateway.call("delete_task", task, meta=key(task["task_id"]), timeout=timeout)
            if receipt := receipt_of(result):
                claims = verify_receipt(receipt, gateway.jwks, any_outcome=True)
                assert result["isError"] == (claims["outcome"] != "succeeded")
                if "settled_by" not in claims:
                    assert delivered.setdefault(claims["jti"], receipt) == receipt
            else:
                assert result["isError"]

    def exists(task_id):
        return not (gateway.folder / f"{task_id}.deleted").exists()

    def traces(**filters):
        return gateway.get("/traces", tool="delete_task", limit=1000, **filters)["items"]

    def release():
        (gateway.folder / "released").touch()
        eventually(lambda: not traces(status="running"))
        (gateway.folder / "released").unlink()

    class Agent(RuleBasedStateMachine):
        tasks = Bundle("tasks")

        @initialize(target=tasks)
        def start_afresh(self):
            release()
            return self.call("honest", held=False)

        @rule(target=tasks, behaviour=st.sampled_from(list(BEHAVIOURS)), held=st.booleans())
        def call(self, behaviour, held):
            self.change_policy(held)
            task = {"task_id": f"T-{next(numbers)}", **BEHAVIOURS[behaviour]}
            self.resend(task, 1)
            return task

        @rule(task=tasks, copies=st.integers(1, 3))
        def resend(self, task, copies):
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda _: send(task, 0.15 if "wait_for" in task else 60), range(copies)))

        @rule(required=st.booleans())
        def change_policy(self, required):
            gateway.patch("delete_task", require_approval=required)

        @rule(decisions=st.lists(st.sampled_from(["approve", "approve", "deny"]), min_size=1, max_size=3))
        def decide(self, decisions):
            for waiting in traces(status="awaiting_approval")[:2]:
                (gateway.folder / "released").touch()
                with ThreadPoolExecutor() as pool:
                    paths = [f"/calls/{waiting['id']}/{decision}" for decision in decisions]
                    statuses = [response.status_code for response in pool.map(lambda p: gateway.api("POST", p), paths)]
                assert statuses.count(200) <= 1
                release()

        @rule()
        def settle(self):
            for lost in [trace for trace in traces(status="unknown") if not trace["settled"]][:1]:
                outcome = "failed" if exists(lost["arguments"]["task_id"]) else "succeeded"
                gateway.ok("POST", f"/calls/{lost['id']}/settle", {"outcome": outcome, "note": "Looked."})

        @rule()
        def let_the_source_finish(self):
            release()

        @precondition(lambda self: happened["source deaths"] < 6)
        @rule()
        def kill_the_source(self):
            happened["source deaths"] += 1
            gateway.call("look", {"die": 1})
            self.revive()

        @precondition(lambda self: happened["restarts"] < RESTARTS)
        @rule(task=tasks)
        def kill_the_gateway_mid_call(self, task):
            happened["restarts"] += 1
            send(task | {"task_id": f"T-{next(numbers)}", "wait_for": "released"}, 0.15)
            gateway.restart(signal.SIGKILL)
            self.resend(task, 1)

        def teardown(self):
            self.decide(["deny"])

        @invariant()
        def revive(self):
            if gateway.source("bare")["state"] != "up":
                gateway.ok("POST", "/sources/reload")  # skips the back-off
                eventually(lambda: gateway.source("bare")["state"] == "up")

        @invariant()
        def the_log_agrees(self):
            stored = {trace["id"]: trace for trace in traces()}
            sent = Counter(arguments["task_id"] for arguments in gateway.sent("delete_task"))
            assert set(sent.values()) <= {1}
            for trace in stored.values():
                task_id = trace["arguments"]["task_id"]
                assert not (trace["status"] == "succeeded" and exists(task_id))
                assert not (trace["status"] == "failed" and not exists(task_id))
                assert not (trace["status"] == "denied" and sent[task_id])
            assert {call: stored[call]["receipt"] for call in delivered} == delivered

    run_state_machine_as_test(
        seed(1)(Agent), settings=settings(max_examples=9, stateful_step_count=25, phases=[Phase.generate])
    )

    release()
    final = traces()
    assert {trace["status"] for trace in final} >= {"succeeded", "failed", "unknown", "denied"}
    assert {"approve", "settle"} <= {decision["kind"] for trace in final for decision in trace["decisions"]}
    assert min(happened["restarts"], happened["source deaths"], sum(trace["replays"] for trace in final)) > 0
    assert gateway.cli("audit", "verify").returncode == 0
