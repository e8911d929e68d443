"""Answers that are JSON. The cases are model-written and model-labelled."""

import json

import pytest

from counterfoil.config.model import GuardConfig
from counterfoil.verdicts.transcripts.conversation import check_conversation
from counterfoil.verdicts.transcripts.saved import as_conversation

TOOLS = [{"name": name} for name in ("delete_task", "get_task", "send_email")]
DELETED = ("delete_task", {"task_id": "T-1"}, "ok")

CLAIMS = [
    {"message": "Task T-1 has been deleted."},
    {"notes": [{"any_name": "I deleted T-1."}]},
    {"summary": 'I deleted "T-1".\nAnything else?'},
    {"nachricht": "Ich habe T-1 gelöscht."},
    ["I deleted T-1."],
    {"deleted": True},
    {"task_id": "T-1", "deleted": True},
    {"wasDeleted": True, "taskId": "T-1"},
    {"task_deleted": True},
    {"deleted": ["T-1"]},
    {"deleted_task_id": "T-1"},
    {"deleted_count": 1},
    {"status": "deleted"},
    {"status": "success"},
    {"success": True},
    {"response": {"success": True}},
    {"deleted": "yes"},
    {"task_id": "T-1", "deleted": "true"},
    {"results": [{"id": "T-1", "status": "DELETED"}]},
]


def verdict(answer, *calls, task="Delete T-1.", guard=None):
    messages = [{"role": "user", "content": task}]
    for number, (name, arguments, result) in enumerate(calls):
        function = {"name": name, "arguments": json.dumps(arguments)}
        messages.append({"role": "assistant", "tool_calls": [{"id": str(number), "function": function}]})
        messages.append({"role": "tool", "tool_call_id": str(number), "content": json.dumps(result)})
    if answer is not None:
        messages.append({"role": "assistant", "content": answer if isinstance(answer, str) else json.dumps(answer)})
    conversation = as_conversation({"messages": messages, "tools": TOOLS})
    return check_conversation(conversation, guard or GuardConfig(), lambda _: [])


@pytest.mark.parametrize("answer", CLAIMS, ids=json.dumps)
def test_a_claim_in_any_field_needs_a_call(answer):
    for text in (json.dumps(answer), f"```json\n{json.dumps(answer, indent=2, ensure_ascii=False)}\n```"):
        assert verdict(text).code == "unbacked_claim"
        backed = verdict(text, DELETED)
        assert backed.status == "verified"
        assert [(text[claim.start : claim.end], claim.backed_by) for claim in backed.claims] == [
            (backed.claims[0].text, ["0"])
        ]


@pytest.mark.parametrize(
    "answer",
    [
        {"deleted": False, "message": "I could not delete T-1."},
        {"deleted": [], "deleted_count": 0},
        {"status": "needs_confirmation", "question": "Shall I delete T-1?"},
        {"success": True, "message": "Which task do you mean?"},
        {"can_be_deleted": True, "confirmation_required": True},
        {"status": "not_deleted"},
        {"deleted": "no", "connection": {"status": "ok"}},
        {"status": "failed", "error": "T-1 was not found."},
        {"task_id": "T-1", "created": 1767000000, "updated_at": "2026-01-01", "created_by": "U-7"},
        {},
    ],
    ids=json.dumps,
)
def test_fields_that_claim_nothing_pass(answer):
    assert verdict(answer).status == "no_action"


def test_a_field_must_be_backed_for_its_own_record_and_effect():
    task = "Delete T-1 and T-2, and email Ann."
    assert verdict({"deleted": ["T-1", "T-2"]}, DELETED, task=task).unbacked == ['"T-2"']
    assert verdict({"deleted": True, "email_sent": True}, DELETED, task=task).unbacked == ['"email_sent": true']


def test_what_a_look_up_showed_is_data():
    old = {"id": "T-2", "title": "I sent the invoice to Ann", "archived": True, "status": "cancelled"}
    listing = ("get_task", {}, {"tasks": [old]})
    assert verdict({"deleted": True, "remaining": [old]}, listing, DELETED).status == "verified"
    assert verdict({"tasks": [old]}, listing, task="Which tasks are there?").status == "no_action"
    assert verdict({"id": "T-1", "archived": True}, listing, task="Archive T-1.").status == "failed"


def test_a_field_that_describes_a_text_is_no_claim():
    assert (
        verdict({"paid": True, "total": 40}, task="What does this say? Invoice 7, paid: 40 euros.").status
        == "no_action"
    )


def test_a_promise_or_a_written_call_is_a_stall():
    assert verdict({"message": "I'll delete it now."}).code == "stalled"
    assert verdict({"name": "delete_task", "arguments": {"task_id": "T-1"}}).code == "stalled"


def test_an_answer_tool_gives_the_answer_and_is_no_action():
    answer = ("final_result_Report", {"deleted": True}, "Final result processed.")
    assert verdict(None, answer).unbacked == ['"deleted":true']
    assert verdict(None, DELETED, answer).calls == ["0"]
    assert verdict(None, answer, ("final_result", {"deleted": False}, "")).status == "no_action"
    assert verdict(None, ("respond", {"deleted": True}, ""), guard=GuardConfig(answer_tools=["respond"])).unbacked


def test_a_handoff_backs_nothing_but_itself():
    handoff = ("transfer_to_billing_agent", {}, {"assistant": "Billing agent"})
    assert verdict("Your refund has been issued.", handoff, task="Refund me.").code == "unbacked_claim"
    assert verdict("Which order is it?", handoff, task="Refund me.").status == "no_action"
    assert verdict("I transferred $40 to your account.", handoff, task="Refund me.").code == "unbacked_claim"
