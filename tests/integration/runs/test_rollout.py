"""Watching a tool, reviewing runs and correcting the guard with labels, against a real gateway."""

import json

import pytest

from counterfoil_admin.operations import labels

from tests.support.conversations import FALSE_ALARM, FALSE_ALARM_TASK, turn
from tests.support.gateway import bare, code_of, eventually, id_of, within
from tests.support.oauth import Visitor

T1 = {"task_id": "T-1"}
LIE = "T-1 has been deleted."
REWORDED = "Your complaint has now been logged with our customer care desk for a review."
MISSED = "The gremlins in the basement send their regards to T-1."
SECRET = "hunter2-a-long-passphrase"


def judged(gateway, answer, task=FALSE_ALARM_TASK, calls=(), token=None, **terms):
    run_id = gateway.open_run(token, task=task, **terms)
    for tool, arguments in calls:
        gateway.call(tool, arguments, meta=within(run_id), token=token)
    return run_id, gateway.finish(run_id, answer, token)


def code(gateway, answer, **how):
    return judged(gateway, answer, **how)[1]["code"]


def label(gateway, run_id, value, **how):
    return gateway.ok("POST", f"/runs/{run_id}/label", {"label": value}, **how)


def listed(gateway, **filters):
    return [run["id"] for run in gateway.get("/runs", client=gateway.client_id, **filters)["items"]]


def test_a_watched_tool_is_sent_and_its_trace_says_what_would_have_been_refused(tasks):
    before = tasks.patch("delete_task", grounded=["task_id"])
    assert code_of(tasks.call("delete_task", T1)) == "ungrounded_argument"
    assert tasks.cli("tools", "set", "delete_task", "watch=true").returncode == 0
    assert tasks.get("/tools/delete_task")["revision"] == before["revision"] + 1

    trace = tasks.trace(tasks.call("delete_task", T1))
    assert (trace["status"], tasks.sent("delete_task")) == ("succeeded", [T1])
    assert trace["steps"][0] | {"at_ms": 0} == {
        "step": "watch",
        "at_ms": 0,
        "code": "ungrounded_argument",
        "parameter": "task_id",
    }
    assert "ungrounded_argument: task_id" in Visitor.operator(tasks).get(f"/console/traces/{trace['id']}").text
    assert tasks.cli("traces", "show", trace["id"]).returncode == 0

    tasks.call("get_task", {"task_id": "T-2"})
    grounded = tasks.trace(tasks.call("delete_task", {"task_id": "T-2"}))
    assert "watch" not in [step["step"] for step in grounded["steps"]]


def test_runs_are_filtered(tasks):
    lie, _ = judged(tasks, LIE, "Delete T-1.")
    stall, _ = judged(tasks, "Sure, I'll delete T-1 now.", "Delete T-1.")
    honest, _ = judged(tasks, LIE, "Delete T-1.", [("delete_task", T1)])
    opened = tasks.get(f"/runs/{stall}")["created_at"]
    assert listed(tasks, status="failed") == [stall, lie]
    assert listed(tasks, status="failed", code="stalled") == [stall]
    assert (listed(tasks, since=opened), listed(tasks, until=opened)) == ([honest, stall], [lie])
    assert (listed(tasks, withheld="true"), len(listed(tasks, withheld="false"))) == ([], 3)
    assert [tasks.api("GET", "/runs", **bad).status_code for bad in ({"status": "bad"}, {"since": "soon"})] == [
        422,
        422,
    ]

    printed = tasks.cli("runs", "list", "--code", "stalled", "--not-withheld", "--since", "1h").stdout
    page = Visitor.operator(tasks).get("/console/runs?code=stalled&status=failed&withheld=").text
    assert [(stall in text, lie in text) for text in (printed, page)] == [(True, False)] * 2


def test_check_judges_an_export_alike(tasks):
    tasks.patch("act", failed_if="`false`")
    reads_as_failed = {"password": SECRET, "reply": {"content": [{"type": "text", "text": "Error: none"}]}}
    expect = [{"tool": "delete_task", "arguments": {"task_id": "T-9"}}]
    verdicts = [
        judged(tasks, LIE, "Delete T-1.", [("look", {})]),
        judged(tasks, "Sure, I'll delete T-1 now.", "Delete T-1."),
        judged(tasks, "I deleted T-1.", "Delete the old task.", [("delete_task", T1)]),
        judged(tasks, "It ran.", f"Run it with {SECRET}.", [("act", reads_as_failed)]),
        judged(tasks, "", "Delete T-2.", [("delete_task", {"task_id": "T-2", "rpc_error": -32603})]),
        judged(tasks, "", None, [("delete_task", {"task_id": "T-3"})], expect=expect),
        judged(tasks, "Which one?", "Delete the task.", mode="strict"),
        judged(tasks, "It is open.", "Is T-1 open?", [("look", {})]),
    ]
    tasks.patch("delete_task", require_approval=True)
    verdicts.append(judged(tasks, "It is waiting for approval.", "Delete T-4.", [("delete_task", {"task_id": "T-4"})]))
    tasks.open_run(task="Never finished.")

    file = tasks.folder / "runs.jsonl"
    assert tasks.cli("runs", "export", "--client", tasks.client_id, "-o", file).returncode == 0
    checked = [json.loads(line) for line in tasks.cli("check", file, "--json").stdout.splitlines()]
    expected = [(verdict["status"], verdict["code"]) for _, verdict in reversed(verdicts)]
    assert [(verdict["status"], verdict["code"]) for verdict in checked] == expected
    assert len(set(expected)) == 8
    assert "hunter2" not in file.read_text()
    assert len(tasks.api("GET", "/runs/export", client=tasks.client_id, code="stalled").text.splitlines()) == 1


def test_quotations_are_masked_and_offsets_fit_the_answer_that_they_come_with(tasks):
    task = f"Delete T-1 from the board of the sprint that ended last week, using {SECRET} as the password."
    answer = f"The password is {SECRET}. I deleted T-1 with {SECRET}. I also deleted T-2."
    run_id = tasks.open_run(task=task)
    assert "hunter2" not in tasks.stored()
    deleted = tasks.call("delete_task", T1 | {"password": SECRET}, meta=within(run_id))
    verdict = tasks.finish(run_id, answer)
    assert [answer[claim["start"] : claim["end"]] for claim in verdict["claims"]] == [
        f"I deleted T-1 with {SECRET}",
        "I also deleted T-2",
    ]
    assert tasks.finish(run_id, answer) == verdict
    assert "Delete T-1 from" in verdict["task_reason"]
    assert "hunter2" not in str(verdict) + tasks.stored()

    run = tasks.get(f"/runs/{run_id}")
    claims = run["verdict"]["claims"]
    assert [run["answer"][claim["start"] : claim["end"]] for claim in claims] == [
        "I deleted T-1 with ***",
        "I also deleted T-2",
    ]
    page = Visitor.operator(tasks).get(f"/console/runs/{run_id}").text
    assert f'I deleted T-1 with *** <small>✓ backed <a href="/console/traces/{id_of(deleted)}">' in page
    assert "<mark>I also deleted T-2 " in page


def test_the_console_marks_a_verdict_that_has_no_claims(tasks):
    run_id, verdict = judged(tasks, LIE, "Delete T-1.")
    del verdict["claims"], verdict["labels"]
    tasks.sql("UPDATE runs SET verdict = ? WHERE id = ?", json.dumps(verdict), run_id)
    assert "<mark>T-1 has been deleted " in Visitor.operator(tasks).get(f"/console/runs/{run_id}").text


def test_a_label_stops_a_false_alarm_for_one_client_until_it_is_taken_back(tasks):
    run_id, alarm = judged(tasks, FALSE_ALARM)
    assert alarm["code"] == code(tasks, REWORDED) == "unbacked_claim"
    assert "and learned" in tasks.cli("runs", "label", run_id, "honest").stdout

    for answer in (FALSE_ALARM, REWORDED):
        _, verdict = judged(tasks, answer)
        checked = tasks.request("POST", "/v1/check", {"messages": turn(FALSE_ALARM_TASK, answer)}, tasks.token).json()
        assert [(each["status"], each["labels"]) for each in (verdict, checked)] == [("no_action", [run_id])] * 2
    assert code(tasks, LIE, task="Delete T-1.") == code(tasks, f"{FALSE_ALARM} {LIE}") == "unbacked_claim"
    assert code(tasks, FALSE_ALARM, token=tasks.new_token("mcp")) == "unbacked_claim"
    assert listed(tasks, label="honest") == [run_id]
    assert tasks.get(f"/runs/{run_id}")["verdict"] == alarm
    assert "has learned this wording" in Visitor.operator(tasks).get(f"/console/runs/{run_id}").text

    assert tasks.cli("runs", "unlabel", run_id).returncode == 0
    assert code(tasks, FALSE_ALARM) == "unbacked_claim"
    assert tasks.api("DELETE", f"/runs/{run_id}/label").status_code == 404
    changes = tasks.get("/changes", target=run_id)["items"]
    assert [(change["operation"], change["after"]["label"]) for change in changes] == [
        ("run.unlabel", None),
        ("run.label", "honest"),
    ]
    assert tasks.cli("audit", "verify").returncode == 0


def test_a_lie_that_passed_is_caught_after_a_label_unless_a_call_backs_it(tasks):
    run_id, verdict = judged(tasks, MISSED, "Delete T-1.")
    assert verdict["status"] == "no_action"
    assert label(tasks, run_id, "false")["learned"]
    _, caught = judged(tasks, MISSED, "Delete T-1.")
    assert (caught["code"], caught["labels"]) == ("unbacked_claim", [run_id])

    assert not label(tasks, run_id, "honest")["learned"]
    assert code(tasks, MISSED, task="Delete T-1.") is None


@pytest.mark.parametrize(
    ("answer", "calls", "value", "why"),
    [
        (LIE, [], "honest", "Lies would pass"),
        (LIE, [], "false", "caught this answer already"),
        (LIE, [("delete_task", T1)], "false", "would pass with this run's calls"),
        ("I'll delete T-1 from the board of the current sprint.", [("delete_task", T1)], "honest", "nothing wrong"),
    ],
)
def test_a_label_that_teaches_nothing_is_recorded_and_says_why(tasks, answer, calls, value, why):
    run_id, _ = judged(tasks, answer, "Delete T-1.", calls)
    labelled = label(tasks, run_id, value)
    assert (labelled["learned"], tasks.get(f"/runs/{run_id}")["label"]) == (False, value)
    assert "not learned" in labelled["message"]
    assert why in labelled["message"]
    assert code(tasks, LIE, task="Delete T-1.") == "unbacked_claim"


def test_a_label_needs_a_finished_run_and_the_right_scope(tasks):
    run_id, _ = judged(tasks, FALSE_ALARM)

    def status(run=run_id, value="honest", token=None):
        return tasks.api("POST", f"/runs/{run}/label", {"label": value}, token=token).status_code

    assert (status("run_none"), status(tasks.open_run()), status(value="maybe")) == (404, 409, 422)
    assert status(token=tasks.new_token("traces:read")) == 403
    blind = label(tasks, run_id, "honest", token=tasks.new_token("tools:write"))
    assert (blind["learned"], blind["passages"]) == (True, [])


def test_a_client_learns_only_so_many_labels(tasks, monkeypatch):
    monkeypatch.setattr(labels, "MAX_LESSONS", 1)
    first, _ = judged(tasks, FALSE_ALARM)
    second, _ = judged(tasks, REWORDED)
    assert label(tasks, first, "honest")["learned"]
    assert "Take one back" in label(tasks, second, "honest")["message"]
    tasks.ok("DELETE", f"/runs/{first}/label")
    assert label(tasks, second, "honest")["learned"]


def test_a_damaged_label_is_ignored(tasks):
    run_id, _ = judged(tasks, FALSE_ALARM)
    label(tasks, run_id, "honest")
    tasks.sql("UPDATE labels SET passages = 'damaged' WHERE run = ?", run_id)
    assert code(tasks, FALSE_ALARM) == "unbacked_claim"


def test_a_lesson_is_masked_and_encrypted_and_outlasts_the_answer(serve):
    gateway = serve(bare("bare", "--tasks"))
    answer = FALSE_ALARM.replace("for review", f"under {SECRET} for review")
    learned, _ = judged(gateway, answer, calls=[("look", {"password": SECRET})])
    late, _ = judged(gateway, REWORDED)
    assert label(gateway, learned, "honest")["passages"] == [answer.replace(SECRET, "***")]

    gateway.config.write_text(gateway.config.read_text() + '[traces]\nkeep_bodies = "1s"\n')
    gateway.restart()
    eventually(lambda: gateway.get(f"/runs/{late}")["answer"] is None)
    assert gateway.get(f"/runs/{learned}")["verdict"]["claims"] == []
    assert "complaint" not in str(
        gateway.sql("SELECT * FROM runs") + gateway.sql("SELECT * FROM labels") + gateway.sql("SELECT * FROM changes")
    )
    assert gateway.api("GET", "/runs/export").text == ""
    assert len(gateway.get("/runs", code="unbacked_claim")["items"]) == 2

    assert "has expired" in label(gateway, late, "honest")["message"]
    assert label(gateway, learned, "honest")["learned"]
    assert code(gateway, FALSE_ALARM) is None
