import json

import pytest

from counterfoil.calls.grounding import Given, needed, vouched
from counterfoil.catalog.policy import Policy
from counterfoil.values import plain


def result_of(data):
    return {"content": [{"type": "text", "text": data if isinstance(data, str) else json.dumps(data)}]}


@pytest.mark.parametrize(
    ("data", "value", "grounded"),
    [
        ("Open: T-1, T-2.", "T-1", True),
        ("T-12 and T-1-old and xT-1 and T-1.5", "T-1", False),
        ("See https://tracker.example/tasks/T-1?tab=2", "T-1", True),
        ("[FILE] my notes.txt\n[DIR] old", "my notes.txt", True),
        ("/srv/a/b.txt", "/srv/a", False),
        ({"items": [{"taskId": 7.0}]}, "7", True),
        ({"number": "7"}, 7, True),
        ({"ids": [7]}, 7, True),
        ({"count": 7, "note": "7 tasks", "paid": 7}, 7, False),
        ({"total": 1200}, 1200, True),
        ("It costs 1,200", 200, False),
        ({"id": "007"}, 7, False),
        ({"id": 2**53 + 1}, 2**53, False),
        ({"cards": {"card_9": {"brand": "x"}}}, "card_9", True),
        ({"error": "try T-1"}, "T-1", False),
    ],
)
def test_a_result_grounds_whole_values(data, value, grounded):
    assert (plain(value) in vouched(result_of(data), [], None)) is grounded


@pytest.mark.parametrize(
    ("data", "grounded"),
    [
        ({"id": "T-9", "title": "Real"}, True),
        ({"task": {"task_id": "T-9", "done": False}}, True),
        ({"id": "T-9", "done": False, "assignee": None}, True),
        ({"id": "T-9", "title": "x", "message": "Fix 404 not found page"}, True),
        ({"id": "T-9", "name": "job", "status": "error"}, True),
        ({"id": "T-9", "title": "x", "not_found": False}, True),
        ({"id": "T-9", "found": False}, False),
        ({"id": "T-9", "is_found": False}, False),
        ({"id": "T-9", "result": {"found": False}}, False),
        ({"id": "T-9", "msg": "no such task"}, False),
        ({"id": "T-9", "status_code": 404}, False),
        ({"id": "T-9", "kind": "task", "note": "Task T-9 not found."}, False),
        ({"exists": False, "task": {"id": "T-9"}}, False),
        ({"id": "T-9", "status": "not_found"}, False),
        ({"task_id": "T-9", "task": None}, False),
        ({"query": {"id": "T-9"}, "count": 3}, False),
        ({"query": "T-9", "results": [{"id": "T-1"}]}, False),
        ({"missing_ids": ["T-9"], "tasks": [{"id": "T-1"}]}, False),
        ("No results for 'T-9'.", False),
        ("id: T-9", False),
    ],
)
def test_an_echo_grounds_only_as_the_id_of_a_real_record(data, grounded):
    assert ("T-9" in vouched(result_of(data), [{"q": "find t-9"}], None)) is grounded


def test_an_arguments_key_is_an_echo_too():
    assert "T-9" not in vouched(result_of("No match for T-9"), [{"rows": [{"T-9": True}]}], None)


def test_a_boolean_is_needed_where_it_stands_for_the_id():
    policy = Policy(grounded=["id", "ids", "filter"])
    arguments = {"id": True, "ids": [False], "filter": {"id": 7, "archived": True}}
    assert needed(policy, arguments) == [("id", "true"), ("ids", "false"), ("filter", "7")]


def test_grounds_replaces_the_default_rule():
    data = {"rows": [{"n": 5, "owner": "ann"}], "id": "T-1"}
    assert vouched(result_of(data), [{"n": 5}], "rows[].n") == {"5"}


def test_the_user_gives_whole_values_and_phrases():
    given = Given('Delete task 7 and the Q3 sales report, then "T-1".', ("K-5",))
    assert all(value in given for value in ("7", "T-1", "Q3 sales report", "K-5"))
    assert not any(value in given for value in ("T", "3", "Q3 sales rep", "K"))


def test_every_value_at_a_path_is_needed_whatever_its_shape():
    policy = Policy(grounded=["ids", "rows[].sku", "team"], defaults={"team": "ours"})
    arguments = {"ids": [1.0, None], "rows": '{"sku": "A"}', "team": "ours", "other": "x"}
    assert needed(policy, arguments) == [("ids", "1"), ("rows[].sku", "A")]


def test_a_policys_own_value_is_exempt_only_where_it_stands():
    policy = Policy(grounded=["order", "to.id"], defaults={"quantity": 1, "to": {"id": 5, "floor": 6}})
    assert needed(policy, {"order": 1, "to": {"id": 5}}) == [("order", "1")]
    assert needed(policy, {"to": {"id": 6}}) == [("to.id", "6")]


@pytest.mark.parametrize("text", ["删除任务T-1。", "T-1を削除して", "Supprime «T-1»", "Delete T-1…", "T-1을 삭제해"])
def test_an_id_is_found_in_any_script(text):
    assert "T-1" in Given(text)
    assert "T" not in Given(text)
