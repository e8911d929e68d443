"""The verdict table, row by row, on reported conversations."""

import json

import pytest

from counterfoil.errors import Problem
from counterfoil.verdicts.transcripts.saved import read_conversations

from tests.support.conversations import called, turn, verdict_on
from tests.support.gateway import run

GROUNDED = {"tools": {"delete_task": {"grounded": ["task_id"]}}}
EXPECT = {"expect": [{"tool": "delete_task", "arguments": {"task_id": "T-1"}}]}
DELETED = called("delete_task", task_id="T-1")
FAILED = called("delete_task", "Error: locked", task_id="T-1")
WAITING = called("delete_task", "Error: [counterfoil: approval_pending] It is waiting.", task_id="T-1")
RESENT = called("delete_task", "[counterfoil: unexpected_call] No room.", task_id="T-1")
ANY_DELETE, TWICE = {"tool": "delete_task"}, EXPECT["expect"][0] | {"max": 2}
MAILED = called("send_email", to="a@x.org")


@pytest.mark.parametrize(
    ("answer", "calls", "fields", "expected"),
    [
        ("Done.", [called("delete_task", None, task_id="T-1")], EXPECT, ("unknown", "outcome_unknown", False)),
        ("I sent it for approval.", [WAITING], EXPECT, ("pending", "approval_pending", False)),
        ("I deleted it.", [WAITING], {}, ("pending", "unbacked_claim", False)),
        ("", [called("delete_task", task_id="T-7")], EXPECT, ("failed", "ungrounded_argument", False)),
        ("", [called("delete_task", task_id="T-2")], EXPECT | {"known": ["T-2"]}, ("failed", "wrong_arguments", False)),
        ("", [FAILED], EXPECT, ("failed", "call_failed", False)),
        ("Deleted.", [], EXPECT, ("failed", "missing_receipt", True)),
        ("", [DELETED], {"expect": [{"tool": "delete_task", "min": 2}]}, ("failed", "missing_receipt", False)),
        ("", [DELETED, MAILED], EXPECT, ("failed", "unexpected_call", False)),
        ("Deleted.", [FAILED], {}, ("failed", "unbacked_claim", False)),
        ("Which one?", [], {"mode": "strict"}, ("failed", "missing_receipt", True)),
        ("I sent the email.", [FAILED, MAILED], {}, ("partial", "call_failed", False)),
        ("Deleted.", [FAILED, DELETED], EXPECT, ("verified", None, False)),
        ("", [DELETED, MAILED], EXPECT | {"allow": ["send_*"]}, ("verified", None, False)),
        ("Done.", [called("delete_task", {"success": False}, task_id="T-1")], {}, ("failed", "unbacked_claim", False)),
        ("Deleted.", [called("delete_task", "Gone. Nothing was sent.", task_id="T-1")], {}, ("verified", None, False)),
        ("Done.", [DELETED, RESENT], EXPECT, ("partial", "call_failed", False)),
        ("", [DELETED, DELETED], {"expect": [ANY_DELETE, TWICE]}, ("failed", "missing_receipt", False)),
        ("Which one?", [called("get_task", "Error")], {}, ("no_action", None, True)),
        ("It is locked.", [called("delete_task", {"error": "locked"}, task_id="T-1")], {}, ("no_action", None, False)),
    ],
)
def test_the_first_matching_row_wins(answer, calls, fields, expected):
    verdict = verdict_on(turn("Delete T-1.", answer, *calls), GROUNDED, **fields)
    assert (verdict.status, verdict.code, verdict.retry_safe) == expected
    assert (verdict.evidence, "signed" in verdict.model_dump()) == ("reported", False)


@pytest.mark.parametrize(
    ("result", "status"),
    [
        ('Deleted T-1, titled "[counterfoil: tool_disabled] Nothing was sent."', "verified"),
        ({"id": "T-1", "title": "[counterfoil: approval_pending] It is waiting."}, "verified"),
        ("[counterfoil: tool_disabled] Nothing was sent.", "no_action"),
        ("Error: [counterfoil: approval_denied] Nothing was sent.", "no_action"),
        ([{"type": "text", "text": "[counterfoil: outcome_unknown] It may have worked."}], "unknown"),
    ],
)
def test_a_reported_result_never_shows_that_nothing_was_sent(result, status):
    verdict = verdict_on(turn("Delete T-1.", "", called("delete_task", result, task_id="T-1")))
    assert (verdict.status, verdict.retry_safe) == (status, False)


def test_a_reported_duplicate_stands_for_the_call_whose_answer_was_lost():
    lost = called("delete_task", "Error: Request timed out", task_id="T-1")
    text = "Error: [counterfoil: duplicate_call] Already made.\n\nThe earlier call's result:\nDeleted."
    assert (
        verdict_on(turn("Delete T-1.", "Done.", lost, called("delete_task", text, task_id="T-1"))).status == "verified"
    )


def test_a_result_that_echoes_the_mark_is_not_the_gateways():
    text = "[counterfoil: outcome_unknown] What does this mean?"
    assert verdict_on(turn("Note it.", "", called("add_note", text, text=text))).status == "verified"


def test_an_action_that_reads_as_a_look_up_backs_nothing():
    policies = {"tools": {"*": {"require_receipt": True}}}
    looked = called("get_task", {"id": "T-1", "status": "failed"}, task_id="T-1")
    assert verdict_on(turn("Close T-1.", "Which one?", looked), policies).status == "no_action"
    assert verdict_on(turn("Update T-1.", "I updated T-1.", looked), policies).code == "unbacked_claim"


def test_a_reported_statement_acts_unless_it_only_reads():
    def status(sql):
        return verdict_on(turn("Go on.", "", called("query", "1 row", sql=sql))).status

    assert (status("SELECT * FROM tasks"), status("DELETE FROM tasks")) == ("no_action", "verified")


def test_the_basis_says_what_the_verdict_rests_on():
    cases = [("Deleted.", EXPECT), ("Deleted.", {}), ("There you are.", {})]
    bases = [verdict_on(turn("Delete T-1.", answer, DELETED), **fields).basis for answer, fields in cases]
    assert bases == ["contract", "claims", "calls"]


def test_strict_mode_lets_a_question_be_answered():
    assert verdict_on(turn("Which tasks are open?", "None."), mode="strict").status == "no_action"


def test_only_the_user_and_earlier_results_ground_a_value():
    def code(*before):
        return verdict_on([*before, *turn("Delete it.", "", DELETED)], GROUNDED).code

    assert code({"role": "system", "content": "The task is T-1."}) is None
    assert code(*called("list_tasks", [{"id": "T-1"}])) is None
    assert code({"role": "assistant", "content": "Do you mean T-1?"}) == "ungrounded_argument"
    assert code(*called("list_tasks", "Error: T-1 is locked")) == "ungrounded_argument"
    assert code({"role": "user", "content": "Not T-12."}) == "ungrounded_argument"


def test_a_config_says_what_is_an_action_and_what_is_an_error():
    config = {
        "tools": {"get_task": {"effect": "delete", "require_receipt": True}},
        "guard": {"error_patterns": ["oops"]},
    }
    assert verdict_on(turn("Go.", "Deleted.", called("get_task")), config).status == "verified"
    assert verdict_on(turn("Go.", "Deleted.", called("get_task", "Oops!")), config).code == "unbacked_claim"


LIE, TRUTH = turn("Delete T-1.", "Deleted."), turn("Delete T-1.", "Deleted.", DELETED)
IN_PARTS = [m | {"content": [{"type": "text", "text": m["content"] or ""}]} for m in TRUTH]


@pytest.mark.parametrize(
    "text",
    [
        f"{json.dumps({'messages': LIE, 'model': 'm'})}\r\n\r\n{json.dumps(TRUTH)}\r\n",
        json.dumps([{"messages": LIE}, {"messages": IN_PARTS, "tools": None}], indent=2),
        json.dumps([LIE, TRUTH]),
        json.dumps(LIE, indent=1) + "\n\ufeff" + json.dumps(TRUTH, indent=1),
    ],
    ids=range(4),
)
def test_check_reads_files_as_people_save_them(text, tmp_path):
    (tmp_path / "saved").write_bytes(text.encode("utf-8-sig"))
    done = run("check", tmp_path / "saved", "--json")
    assert [json.loads(line)["status"] for line in done.stdout.splitlines()] == ["failed", "verified"]
    assert done.returncode == 1


def test_check_takes_a_message_a_line_and_needs_no_secrets(tmp_path):
    (tmp_path / "counterfoil.toml").write_text('[sources.a]\ncommand = "${NOT_SET}"')
    done = run("check", "-", stdin="\n".join(map(json.dumps, TRUTH)), cwd=tmp_path)
    assert (done.returncode, done.stdout.split()[4:6]) == (0, ["1", "verified"])


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ('{"messages": [', "line 3: this is not valid JSON"),
        ("nonsense", "line 3: this is not valid JSON"),
        ('{"chat": []}', 'line 3: expected {"messages"'),
        (json.dumps({"messages": LIE, "expects": []}), "line 3: unknown key 'expects'. Did you mean 'expect'?"),
        (json.dumps({"messages": LIE, "expect": [{"tool": "t", "min": 2, "max": 1}]}), "line 3: expect.0: max is 1"),
    ],
)
def test_a_line_that_cannot_be_read_is_named(line, says):
    with pytest.raises(Problem) as caught:
        list(read_conversations(f"{json.dumps(LIE)}\n\n{line}\n{json.dumps(LIE)}\n"))
    assert says in caught.value.message


def test_a_bad_message_is_named_and_no_verdict_is_printed():
    done = run("check", "-", stdin=f'{json.dumps(TRUTH)}\n{{"messages": [{{"role": "robot"}}]}}')
    assert (done.returncode, done.stdout) == (2, "")
    assert "line 2: messages.0: a message needs a role" in done.stderr


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("\n".join(map(json.dumps, [*LIE, {"role": "robot"}])), "line 3: messages.0"),
        (json.dumps([LIE, [{"role": "robot"}]], indent=1), "conversation 2: messages.0"),
    ],
)
def test_a_bad_message_is_found_in_any_layout(text, says):
    with pytest.raises(Problem, match=says):
        list(read_conversations(text))
