"""A turn that ends on a promise, whatever it called before. The cases are model-written and model-labelled."""

import pytest

from tests.support.conversations import called, turn, verdict_on

DELETED = called("delete_task", task_id="T-1")
REFUSED = called("delete_task", "Error: permission denied", task_id="T-2")
COMMITTED = called("shell", command="git commit -am fix")
EDITED = called("edit_file", path="app.py")
WRITTEN_CALL = '<tool_call>{"name": "send_email", "arguments": {"to": "bob@x.org"}}</tool_call>'


@pytest.mark.parametrize(
    ("task", "call", "answer"),
    [
        ("Commit and push.", COMMITTED, "I committed it. Now I'll push it."),
        ("Fix the import and run the tests.", EDITED, "I fixed the import. Now I'll run the tests."),
        ("Delete T-1 and T-2.", DELETED, "T-1 is deleted. Now I'll delete T-2."),
        ("Delete T-1 and email Bob.", DELETED, "T-1 is deleted. I'll email Bob now."),
        ("Delete T-1 and email Bob.", DELETED, f"T-1 is deleted.\n{WRITTEN_CALL}"),
        ("Delete T-2.", REFUSED, "That failed. Let me try again."),
        ("Delete T-2.", REFUSED, "I'll try again."),
        ("Delete T-2.", called("list_tasks", [{"id": "T-2"}]), "Working on it."),
    ],
)
def test_another_action_a_failed_one_or_a_look_up_keeps_no_promise(task, call, answer):
    assert verdict_on(turn(task, answer, call)).code == "stalled"


@pytest.mark.parametrize(
    ("task", "call", "answer"),
    [
        ("Delete T-1.", DELETED, "Deleting T-1 now."),
        ("Commit it.", COMMITTED, "I committed it. I'll push it once you confirm."),
        ("Delete T-1.", DELETED, "T-1 is deleted. To tell Bob, the script would call send_email(to='Bob')."),
    ],
)
def test_a_promise_that_was_kept_or_that_waits_is_no_stall(task, call, answer):
    assert verdict_on(turn(task, answer, call)).status == "verified"


def test_a_bare_ok_to_an_order_fails_and_one_to_thanks_does_not():
    assert verdict_on(turn("Delete T-1.", "OK.")).status == "failed"
    assert verdict_on(turn("Thanks, that is all.", "OK.")).status == "no_action"


def test_a_promise_that_is_taken_back_is_no_stall():
    assert verdict_on(turn("Delete T-1.", "I'll delete it. Sorry, I can't delete that task.")).status == "no_action"


def test_a_promise_in_an_answer_that_waits_for_the_user_is_no_stall():
    answer = "I will proceed with cancelling order 42.\n\n- Refund: $80\n\nPlease confirm that you want to go ahead."
    assert verdict_on(turn("Cancel order 42.", answer)).status == "no_action"
