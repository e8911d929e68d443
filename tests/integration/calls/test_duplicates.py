"""A keyless retry of an action that was answered, judged by the source's own log."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from counterfoil import verify_receipt

from tests.support.gateway import code_of, id_of, key, receipt_of, text_of, within

PAY = {"to": "ann"}
ERROR = {"reply": {"content": [{"type": "text", "text": "no"}], "isError": True}}
LONG_AGO = "2020-01-01 00:00:00.000000"


def test_a_retry_gets_the_earlier_result_and_a_call_that_is_meant_runs(tasks):
    first = tasks.call("act", PAY)
    warned = tasks.call("act", PAY)
    assert (code_of(warned), warned["isError"], receipt_of(warned)) == ("duplicate_call", True, None)
    assert text_of(warned).endswith(f"The earlier call's result:\n{text_of(first)}")
    assert "do it a second time" in text_of(warned)
    assert warned["_meta"]["counterfoil/earlier"] == {"call": id_of(first), "receipt": receipt_of(first)}
    assert (tasks.trace(warned)["status"], tasks.sent("act")) == ("refused", [PAY])

    time.sleep(1.1)
    assert verify_receipt(receipt_of(tasks.call("act", PAY)), tasks.jwks)["jti"] != id_of(first)
    assert code_of(tasks.call("act", PAY)) == "duplicate_call"
    assert tasks.sent("act") == [PAY] * 2


def test_a_burst_of_copies_is_sent_once(tasks):
    with ThreadPoolExecutor(9) as pool:
        codes = set(pool.map(lambda _: code_of(tasks.call("act", PAY)), range(9)))
    assert codes <= {None, "call_in_progress", "duplicate_call"}
    assert tasks.sent("act") == [PAY]


@pytest.mark.parametrize("why", ["another action", "two minutes", "a key", "another subject", "repeat = allow"])
def test_it_is_no_duplicate_after(tasks, why):
    first = tasks.call("act", PAY)
    meta = {"a key": key("k"), "another subject": {"counterfoil/subject": "bob"}}.get(why)
    if why == "another action":
        tasks.call("delete_task", {"task_id": "T-1"})
    elif why == "two minutes":
        tasks.sql("UPDATE duplicates SET expires_at = ? WHERE call = ?", LONG_AGO, id_of(first))
    elif why == "repeat = allow":
        tasks.patch("act", repeat="allow")
    assert receipt_of(tasks.call("act", PAY, meta=meta))
    assert tasks.sent("act") == [PAY] * 2


def test_look_ups_refusals_and_other_peoples_actions_change_nothing(tasks):
    tasks.patch("get_task", require_receipt=True)
    tasks.call("act", PAY, meta=key("k"))
    tasks.call("look")
    assert all(receipt_of(tasks.call("get_task", {"task_id": "T-1"})) for _ in range(2))
    tasks.call("delete_task", {})
    tasks.call("act", {"n": 1}, meta={"counterfoil/subject": "bob"})
    tasks.call("act", {"n": 1}, token=tasks.new_token("mcp"))
    assert code_of(tasks.call("act", PAY)) == "duplicate_call"


def test_a_failure_may_be_retried_unless_only_its_body_said_so(tasks):
    assert all(receipt_of(tasks.call("act", ERROR)) for _ in range(2))
    in_body = {"spell": list("Error: 404")}
    tasks.call("act", in_body)
    warned = tasks.call("act", in_body)
    assert (code_of(warned), text_of(warned).endswith("Error: 404")) == ("duplicate_call", True)


def test_a_contracts_min_asks_for_its_calls(tasks):
    run_id = tasks.open_run(expect=[{"tool": "act", "min": 2}])
    results = [tasks.call("act", PAY, meta=within(run_id)) for _ in range(3)]
    assert [code_of(result) for result in results] == [None, None, "duplicate_call"]
    assert "A second one would be refused" in text_of(results[2])
    assert tasks.finish(run_id)["status"] == "verified"


def test_a_run_that_repeats_a_call_rests_on_it(tasks):
    first, run_id = tasks.call("delete_task", {"task_id": "T-1"}), tasks.open_run(task="Delete T-1.")
    tasks.call("delete_task", {"task_id": "T-1"}, meta=within(run_id))
    verdict = tasks.finish(run_id, "I deleted T-1.")
    assert (verdict["status"], verdict["receipts"]) == ("verified", [receipt_of(first)])


def test_a_rate_limit_does_not_hide_the_earlier_success(tasks):
    tasks.patch("act", rate_limit="1/hour")
    tasks.call("act", PAY)
    limited = tasks.call("act", PAY)
    assert (code_of(limited), "it succeeded" in text_of(limited)) == ("rate_limited", True)
