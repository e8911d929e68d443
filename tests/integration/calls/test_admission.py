"""Grounding, confirmation and approval, judged by the source's own log."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from counterfoil import verify_receipt
from counterfoil.calls import recording

from tests.support.gateway import code_of, eventually, id_of, is_replay, key, receipt_of, text_of, within
from tests.support.monitoring import Scrape

T1 = {"task_id": "T-1"}
LOOK_UP = {"tool": "get_task", "arguments": {"task_id": "arguments.task_id"}}
ERROR = {"reply": {"content": [{"type": "text", "text": "no"}], "isError": True}}


def test_an_id_must_have_reached_this_client_and_subject(tasks):
    assert tasks.patch("delete_task", grounded=["task_id"], rename={"task_id": "record"})["require_receipt"]
    tasks.call("get_task", {"task_id": "T-12"})
    tasks.call("get_task", {"task_id": "X-1"})
    tasks.call("look", {"query": "T-1"})
    tasks.call("get_task", T1, token=tasks.new_token("mcp"))
    tasks.call("get_task", T1, meta={"counterfoil/subject": "ann"})
    for record in ("T-1", "X-1"):
        refused = tasks.call("delete_task", {"record": record})
        assert code_of(refused) == "ungrounded_argument"
        assert "(record)" in text_of(refused)
        assert "T-12" not in text_of(refused)
    assert not tasks.call("delete_task", {"record": "T-12"})["isError"]

    tasks.sql("UPDATE sightings SET expires_at = datetime(expires_at, '-61 minutes')")
    assert code_of(tasks.call("delete_task", {"record": "T-12", "n": 1})) == "ungrounded_argument"
    assert tasks.sent("delete_task") == [{"task_id": "T-12"}]


def test_within_a_run_only_that_runs_results_and_its_user_count(tasks):
    tasks.patch("delete_task", grounded=["task_id"])
    tasks.call("get_task", T1)
    meta = within(tasks.open_run(task="Delete T-2, please.", known=["T-3"]))
    tasks.call("get_task", {"task_id": "T-4"}, meta=meta)
    codes = [code_of(tasks.call("delete_task", {"task_id": f"T-{n}"}, meta=meta)) for n in (1, 2, 3, 4)]
    assert codes == ["ungrounded_argument", None, None, None]


@pytest.mark.parametrize(
    ("that", "arguments", "outcome", "code"),
    [
        ("check.state == 'deleted'", T1, "succeeded", None),
        ("check.state == 'deleted'", T1 | {"lie": 1}, "unknown", "effect_not_confirmed"),
        ("check.state == 'deleted'", T1 | {"lie": 1} | ERROR, "failed", None),
        ("check.state == 'deleted'", T1 | ERROR, "unknown", "outcome_unknown"),
        ("length(check.nothing) == `0`", T1, "unknown", "effect_not_confirmed"),
        ("check.state != 'open'", T1, "succeeded", None),
        ("check.state != 'open'", {"task_id": "X-1"}, "unknown", "effect_not_confirmed"),
        ("check.state != 'open'", {"task_id": "Y-1"}, "unknown", "effect_not_confirmed"),
        ("check_failed || check.state != 'open'", {"task_id": "X-1"}, "succeeded", None),
        ("check_failed", {"task_id": "W-1"}, "unknown", "effect_not_confirmed"),
        ("check_failed", {"task_id": "X-1"}, "succeeded", None),
        ("check_failed", {"task_id": "Z-1"}, "unknown", "effect_not_confirmed"),
    ],
)
def test_a_read_back_decides_the_outcome(tasks, that, arguments, outcome, code):
    tasks.patch("get_task", rename={"task_id": "id"})
    tasks.patch("delete_task", confirm={"that": that, **LOOK_UP})
    token = tasks.grant(tasks.new_client(f"only-{tasks.client_id}", "mcp", ["delete_task"])).json()["access_token"]
    result = tasks.call("delete_task", arguments, token=token)
    claims = verify_receipt(receipt_of(result), tasks.jwks, any_outcome=True)
    assert (claims["outcome"], code_of(result), claims["confirmed"]) == (outcome, code, outcome == "succeeded")
    assert result["isError"] == (outcome != "succeeded")
    assert "Real title" not in str(result)
    assert tasks.get("/traces", tool="get_task", limit=1)["items"][0]["parent"] == id_of(result)
    assert len(tasks.sent("delete_task")) == 1


def test_a_read_back_and_a_preview_are_counted_like_any_look_up(tasks):
    tasks.patch("act", confirm={"that": "check", "tool": "look"})
    tasks.patch("delete_task", require_approval=True, preview={"tool": "look"})
    before = Scrape(tasks)
    tasks.call("act")
    tasks.call("delete_task", T1)
    after = Scrape(tasks)
    labels = {"tool": "look", "status": "succeeded"}
    assert after("counterfoil_calls_total", **labels) - before("counterfoil_calls_total", **labels) == 2


@pytest.mark.parametrize("task_id", ["eu-account-7", "X-eu-account-7"], ids=["in the record", "in an error"])
def test_a_preview_does_not_show_its_look_ups_fixed_values(tasks, task_id):
    tasks.patch("get_task", fixed={"task_id": task_id})
    tasks.patch("act", require_approval=True, preview={"tool": "get_task"})
    preview = tasks.trace(tasks.call("act"))["preview"]
    assert "***" in str(preview)
    assert "eu-account-7" not in str(preview)


def test_a_fault_while_storing_an_outcome_leaves_the_action_unknown_and_not_running(tasks, monkeypatch):
    monkeypatch.setattr(recording, "copy_row", None)
    result = tasks.call("act")
    assert (code_of(result), receipt_of(result)) == ("outcome_unknown", None)
    assert eventually(lambda: tasks.trace(result)["receipt"])
    assert (tasks.trace(result)["status"], len(tasks.sent("act"))) == ("unknown", 1)


def test_a_read_back_carries_its_actions_trace_context_and_nothing_else(tasks):
    tasks.patch("act", confirm={"that": "check", "tool": "look"})
    context = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    tasks.call("act", meta=context | {"other/key": 1})
    assert [(call["tool"], call["meta"]) for call in tasks.received()][1:] == [("look", context)]


def test_an_echoed_id_confirms(tasks):
    tasks.patch("delete_task", confirm={"that": "result.task_id == arguments.task_id"})
    assert verify_receipt(receipt_of(tasks.call("delete_task", T1)), tasks.jwks)["confirmed"]
    said_ok = {"reply": {"content": [{"type": "text", "text": "ok"}]}}
    assert code_of(tasks.call("delete_task", T1 | said_ok)) == "effect_not_confirmed"


@pytest.mark.parametrize(
    ("patch", "code", "says"),
    [
        ({"confirm": {"that": "check.ok", "tool": "act"}}, "invalid_policy", "act requires a receipt"),
        ({"confirm": {"that": "check.ok", "tool": "get_tsk"}}, "invalid_policy", "Did you mean 'get_task'"),
        ({"confirm": {"that": "check.ok", "tool": "get_task"}}, "invalid_policy", "needs 'task_id'"),
        ({"confirm": {"that": "result.id == arguments.taskid"}}, "invalid_policy", "Did you mean 'task_id'"),
        ({"preview": {"tool": "delete_task"}}, "invalid_policy", "requires a receipt"),
        ({"grounded": ["taskid"]}, "unknown_path", "Did you mean 'task_id'"),
        ({"grounded": ["task_id"], "require_receipt": False}, "invalid_policy", "while `grounded` is set"),
        ({"effect": "delet"}, "invalid_policy", "Did you mean 'delete'"),
    ],
)
def test_a_rule_that_could_not_work_is_refused_when_it_is_saved(tasks, patch, code, says):
    problem = tasks.api("PATCH", "/tools/delete_task", patch).json()
    assert (problem["status"], problem["code"]) == (422, code)
    assert says in problem["detail"]


def test_an_action_whose_read_back_became_an_action_is_held(tasks):
    tasks.patch("delete_task", confirm={"that": "check_failed", **LOOK_UP})
    tasks.patch("get_task", require_receipt=True)
    assert (code_of(tasks.call("delete_task", T1)), tasks.received()) == ("definition_changed", [])


@pytest.fixture
def approvals(tasks):
    tasks.patch("delete_task", require_approval=True, preview=LOOK_UP)
    return tasks


def hours_ago(hours):
    return f"{datetime.now(UTC) - timedelta(hours=hours):%Y-%m-%d %H:%M:%S.%f}"


def decide(gateway, result, decision, **how):
    return gateway.api("POST", f"/calls/{id_of(result)}/{decision}", **how)


def test_the_approver_sees_the_real_record_and_exactly_that_call_is_sent(approvals):
    sent = T1 | {"title": "The agent's story", "password": "hunter22", "long": "x" * 300_000}
    waiting = approvals.call("delete_task", sent)
    assert (code_of(waiting), receipt_of(waiting)) == ("approval_pending", None)
    assert id_of(approvals.call("delete_task", sent)) == id_of(waiting)
    approver = approvals.new_token("calls:decide")
    shown = approvals.get("/calls", token=approver)["items"][0]
    assert shown["source_arguments"] == sent | {"password": "***"}
    assert (shown["preview"]["record"]["title"], shown["preview"]["warning"]) == ("Real title", None)
    assert approvals.sent("delete_task") == []

    approvals.patch("delete_task", rename={"task_id": "record"})
    trace = decide(approvals, waiting, "approve", token=approver).json()
    approvals.patch("delete_task", rename=None)
    told = approvals.call("delete_task", sent)
    assert (is_replay(told), told["structuredContent"]) == (True, sent)
    salt = told["_meta"]["counterfoil/salt"]
    claims = verify_receipt(trace["receipt"], approvals.jwks, arguments=sent, result=told, salt=salt)
    assert (claims["sub"], salt in str(trace)) == (approvals.client_id, False)
    assert code_of(approvals.call("delete_task", sent)) == "duplicate_call"
    assert approvals.sent("delete_task") == [sent]


def test_each_of_several_held_calls_gets_its_own_decision(approvals):
    sent = [T1 | {"n": n} for n in range(2)]
    waiting = [approvals.call("delete_task", arguments) for arguments in sent]
    for call in waiting:
        decide(approvals, call, "approve")
    assert [id_of(approvals.call("delete_task", arguments)) for arguments in sent] == list(map(id_of, waiting))
    assert approvals.sent("delete_task") == sent


@pytest.mark.parametrize(("decision", "code"), [("approve", None), ("deny", "approval_denied")])
def test_a_decision_waits_for_its_agent_whatever_else_it_does(approvals, decision, code):
    waiting = approvals.call("delete_task", T1)
    trace = decide(approvals, waiting, decision, body={"note": "Asked Ann."}).json()
    approvals.call("act")
    decide(approvals, approvals.call("delete_task", {"task_id": "T-2"}), "approve")
    approvals.sql("UPDATE calls SET ended_at = ? WHERE id = ?", hours_ago(23), id_of(waiting))
    told = approvals.call("delete_task", T1)
    assert (id_of(told), code_of(told)) == (id_of(waiting), code)
    assert "Asked Ann." in text_of(told)
    assert trace["decisions"][0]["time"][:16].replace("T", " ") in text_of(told)
    assert told["_meta"]["counterfoil/decision"]["kind"] == decision
    assert approvals.sent("delete_task").count(T1) == (decision == "approve")


def test_a_decision_lapses_as_a_request_does(approvals):
    waiting = approvals.call("delete_task", T1)
    decide(approvals, waiting, "deny")
    approvals.sql("UPDATE calls SET ended_at = ? WHERE id = ?", hours_ago(25), id_of(waiting))
    assert code_of(approvals.call("delete_task", T1)) == "approval_pending"


@pytest.mark.parametrize("waited_together", [False, True])
@pytest.mark.parametrize("record", [{}, {"lamp": "hall"}, {"lamp_id": 7, "by": "Ann"}])
def test_on_then_off_then_on_is_a_new_request(tasks, record, waited_together):
    tasks.patch("act", require_approval=True)
    on = tasks.call("act", record | {"power": "on"})
    off = tasks.call("act", record | {"power": "off"}) if waited_together else None
    decide(tasks, on, "approve")
    decide(tasks, off or tasks.call("act", record | {"power": "off"}), "approve")
    again = tasks.call("act", record | {"power": "on"})
    assert code_of(again) == "approval_pending"
    decide(tasks, again, "approve")
    assert id_of(tasks.call("act", record | {"power": "on"})) == id_of(again)
    assert [arguments["power"] for arguments in tasks.sent("act")] == ["on", "off", "on"]


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_new_key_stays_with_the_held_call_that_answered_it(approvals, is_refused):
    waiting, again = (approvals.call("delete_task", T1, meta=key(each)) for each in ("first", "second"))
    assert id_of(again) == id_of(waiting)
    approvals.patch("delete_task", fixed={"task_id": "T-2"} if is_refused else None)
    decide(approvals, waiting, "approve")
    approvals.patch("delete_task", fixed=None)
    later = [id_of(approvals.call("delete_task", T1, meta=key("second"))) for _ in range(2)]
    assert (later[0] == later[1], later[0] == id_of(waiting)) == (True, not is_refused)


def test_a_key_that_came_with_other_words_for_a_held_call_never_conflicts_with_itself(approvals):
    approvals.patch("delete_task", defaults=T1)
    waiting = approvals.call("delete_task", {})
    assert [id_of(approvals.call("delete_task", T1, meta=key("k"))) for _ in range(2)] == [id_of(waiting)] * 2


@pytest.mark.parametrize("task_id", ["X-1", "Z-1"])
def test_a_record_that_cannot_be_fetched_is_a_warning(approvals, task_id):
    preview = approvals.trace(approvals.call("delete_task", {"task_id": task_id}))["preview"]
    assert (preview["record"], preview["warning"][:20]) == (None, "The record could not")


def test_a_preview_grounds_nothing(approvals):
    approvals.patch("delete_task", grounded=["task_id"])
    waiting = approvals.call("delete_task", T1, meta=within(approvals.open_run(known=["T-1"])))
    assert approvals.trace(waiting)["preview"]["record"]["id"] == "T-1"
    assert code_of(approvals.call("delete_task", T1 | {"again": 1})) == "ungrounded_argument"


def test_of_many_racing_decisions_one_wins(approvals):
    waiting = approvals.call("delete_task", T1)
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(lambda n: decide(approvals, waiting, ("approve", "deny")[n % 4 == 3]), range(16)))
    assert sorted(response.status_code for response in responses) == [200] + [409] * 15
    [decision] = approvals.trace(waiting)["decisions"]
    assert len(approvals.sent("delete_task")) == (decision["kind"] == "approve")


def test_a_denial_reaches_the_model_and_its_copy_is_dropped(approvals):
    waiting = approvals.call("delete_task", T1, meta=key("k"))
    assert approvals.cli("calls", "deny", id_of(waiting), "--note", "Wrong task.").returncode == 0
    denied = approvals.call("delete_task", T1, meta=key("k"))
    assert (code_of(denied), "Wrong task." in text_of(denied)) == ("approval_denied", True)
    assert approvals.sql("SELECT * FROM copies WHERE call = ?", id_of(waiting)) == approvals.sent("delete_task") == []


def test_nobody_decides_their_own_calls_or_their_familys(approvals):
    scopes = "mcp calls:decide access:write"
    parent = approvals.new_token(scopes)
    child = approvals.ok("POST", "/tokens", {"scope": scopes}, token=parent)["token"]
    for caller, decider in ((parent, parent), (child, parent), (parent, child)):
        waiting = approvals.call("delete_task", T1, token=caller)
        assert decide(approvals, waiting, "approve", token=decider).status_code == 403


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda gateway, _: gateway.patch("delete_task", fixed={"task_id": "T-2"}), "definition_changed"),
        (lambda gateway, _: gateway.ok("DELETE", f"/clients/{gateway.client_id}"), "approval_expired"),
        (
            lambda g, call: g.sql("UPDATE calls SET started_at = '2020-01-01 00:00:00' WHERE id = ?", call),
            "approval_expired",
        ),
        (lambda g, call: g.sql("UPDATE bodies SET source_arguments = '{}' WHERE call = ?", call), "invalid_arguments"),
    ],
)
def test_approval_checks_again(approvals, change, code):
    waiting = approvals.call("delete_task", T1)
    change(approvals, id_of(waiting))
    response = decide(approvals, waiting, "approve")
    assert (response.status_code, response.json()["code"], approvals.trace(waiting)["code"]) == (409, code, code)
    assert approvals.sent("delete_task") == []


def test_a_call_keeps_waiting_while_its_tool_is_off(approvals):
    waiting = approvals.call("delete_task", T1)
    approvals.patch("delete_task", enabled=False)
    response = decide(approvals, waiting, "approve")
    assert (response.status_code, response.json()["code"]) == (409, "tool_disabled")
    assert (approvals.trace(waiting)["status"], approvals.sent("delete_task")) == ("awaiting_approval", [])
    approvals.patch("delete_task", enabled=True)
    assert decide(approvals, waiting, "approve").json()["status"] == "succeeded"


def test_a_look_up_made_before_grounding_was_switched_on_counts(tasks):
    tasks.call("get_task", T1)
    tasks.call("get_task", {"task_id": "X-1"})
    tasks.patch("delete_task", grounded=["task_id"])
    assert [code_of(tasks.call("delete_task", {"task_id": n})) for n in ("T-1", "X-1")] == [None, "ungrounded_argument"]


def test_approving_checks_a_grounding_rule_that_came_later(tasks):
    tasks.patch("delete_task", require_approval=True)
    held = tasks.call("delete_task", T1)
    tasks.patch("delete_task", grounded=["task_id"])
    assert tasks.api("POST", f"/calls/{id_of(held)}/approve").json()["code"] == "ungrounded_argument"
    assert tasks.sent("delete_task") == []
