"""Grounding with no policy written, in saved conversations."""

import pytest

from tests.support.chat import function
from tests.support.conversations import called, turn, verdict_on


def is_refused(*calls, before=(), task="Go on.", config=None, **fields):
    return verdict_on([*before, *turn(task, "", *calls)], config, **fields).code == "ungrounded_argument"


@pytest.mark.parametrize(
    ("tool", "arguments", "refused"),
    [
        ("delete_task", {"task_id": "T-9"}, True),
        ("updateIssue", {"issue_number": 9, "title": "x"}, True),
        ("archive", {"items": [{"id": 9}]}, True),
        ("refund", {"order_id": "A9"}, True),
        ("create_refund", {"charge_id": "ch_9"}, True),
        ("jira_delete_issue", {"issue_key": "PROJ-9"}, True),
        ("issue_write", {"method": "update", "issue_number": 9}, True),
        ("update_ticket", {"body": {"uid": "x9"}}, True),
        ("delete_task", {"task_id": 0}, True),
        ("move_folder", {"parent_id": 0, "timezone_id": "Europe/Paris"}, False),
        ("update_todos", {"todos": [{"id": "1"}]}, False),
        ("add_label", {"issue_id": "I-9"}, True),
        ("cancel_request", {"request_id": "R-9"}, True),
        ("manage_task", {"action": "delete", "id": 9}, True),
        ("manage_task", {"action": "create", "id": 9}, False),
        ("create_task", {"id": "T-9", "project_id": "P-9"}, False),
        ("save_note", {"note_id": "N-9"}, False),
        ("get_task", {"task_id": "T-9"}, False),
        ("delete_all", {"request_id": "6f1c", "idempotencyId": "x1"}, False),
        ("update_calendar", {"calendar_id": "primary", "user_id": "me", "parent_id": None}, False),
        ("update_settings", {"metadata": {"id": "x1"}, "phone_number": 5551234}, False),
        ("set_volume", {"number": 9}, False),
    ],
)
def test_the_ids_of_an_action_on_an_existing_record_must_have_been_seen(tool, arguments, refused):
    assert is_refused(called(tool, **arguments)) is refused


DELETE = called("delete_task", task_id="T-9")


def test_the_user_a_result_a_definition_or_a_creation_grounds_an_id():
    assert not is_refused(DELETE, task="delete t-9")
    assert not is_refused(called("list_tasks", "id,title\nT-9,Pay rent"), DELETE)
    assert not is_refused(called("create_task", "OK", task_id="T-9"), DELETE)
    assert not is_refused(DELETE, tools=[function("delete_task", task_id={"enum": ["T-9"]})])
    assert is_refused(called("delete_task", task_id=1), tools=[function("delete_task", task_id={"minimum": 1})])
    assert is_refused(called("get_task", "Task T-9 not found", task_id="T-9"), DELETE)


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
        {"role": "user", "content": [{"type": "file", "file": {"file_id": "f"}}]},
        {"role": "assistant", "content": "Summary of the conversation so far: we listed the tasks."},
        {"role": "tool", "tool_call_id": "its call was dropped", "content": "ok"},
    ],
)
def test_only_a_policy_applies_where_the_model_may_have_seen_more(message):
    assert not is_refused(DELETE, before=[message])
    assert is_refused(DELETE, before=[message], config={"tools": {"delete_task": {"grounded": ["task_id"]}}})


def test_asking_for_a_summary_is_no_compaction():
    assert is_refused(DELETE, task="Give me a summary of the conversation, and tidy up.")


def test_a_policy_adds_to_the_default_and_an_empty_one_clears_it():
    assert is_refused(DELETE, config={"tools": {"delete_task": {"grounded": ["path"]}}})
    assert not is_refused(DELETE, config={"tools": {"*": {"grounded": []}}})


@pytest.mark.parametrize(
    "call", [called("delete_task", task_id="000001"), called("delete_task", "Error", task_id="T-9")]
)
def test_an_example_or_a_failed_try_counts_only_where_the_tools_definition_was_saved(call):
    assert not is_refused(call)
    assert is_refused(call, tools=[function("delete_task", task_id={})])
