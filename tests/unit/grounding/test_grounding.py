import json
from pathlib import Path

import pytest

from counterfoil.catalog.policy import Policy
from counterfoil.grounding.values import Given, may_hold, needed, shown_by_result
from counterfoil.util.values import plain

SEEN = json.loads((Path(__file__).parents[2] / "cases/seen.json").read_text())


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
    assert (plain(value) in shown_by_result(result_of(data), [], None)) is grounded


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
    assert ("T-9" in shown_by_result(result_of(data), [{"q": "find t-9"}], None)) is grounded


def test_an_arguments_key_is_an_echo_too():
    assert "T-9" not in shown_by_result(result_of("No match for T-9"), [{"rows": [{"T-9": True}]}], None)


def test_a_boolean_is_needed_where_it_stands_for_the_id():
    policy = Policy(grounded=["id", "ids", "filter"])
    arguments = {"id": True, "ids": [False], "filter": {"id": 7, "archived": True}}
    assert needed(policy, arguments) == [("id", "true"), ("ids", "false"), ("filter", "7")]


def test_grounds_replaces_the_default_rule():
    data = {"rows": [{"n": 5, "owner": "ann"}], "id": "T-1"}
    assert shown_by_result(result_of(data), [{"n": 5}], "rows[].n") == {"5"}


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


@pytest.mark.parametrize("case", SEEN, ids=lambda case: case["name"])
def test_the_recorded_kinds(case):
    assert (plain(case["value"]) in shown_by_result(result_of(case["result"]), [], None)) is case["grounded"]


@pytest.mark.parametrize(
    "data",
    [
        'title,hours,id\r\n"Pay rent, now",7,41\r\n"Book flight",7,42\r\n',
        "Task ID;Hours\n41;7\n42;7",
        "Found 7 tasks:\n\nid\ttitle\thours\n42\tBook flight\t7",
        "| # | Title | Hours |\n|:-|--|--:|\n| **42** | Book flight | 7 |",
        "| ID | Title | Hours |\n|--|--|--|\n| [42](https://x.example/a) | Book flight | 7 |",
        " id | title | hours\n----+-------+---\n 42 | Book  | 7\n(7 rows)",
        "ID   TITLE         HOURS\n41   Pay rent      7\n42   Book flight   7",
        "id\n41\n42",
        "tasks[7|]{hours|id}:\n  7|42",
        "- id: 42\n  hours: 7",
        "**ID:** 42, **Hours:** 7",
        "<task><id>42</id><hours>7</hours></task>",
        '<task id="42" hours="7"/>',
        "Task(id=42, hours=7)",
        "Result: {'taskId': 42, 'hours': 7}",
        "[(41, 'Pay rent', 7), (42, 'Book flight', 7)]",
        "Created task 42, due in 7 days.",
        "Order 7 items for order no. 42",
        "Book flight (ID 42), 7 hours",
        "Task IDs: 41, 42. Total: 7",
        "[41] Pay rent\n[42] Book flight, 7 hours",
        "41. Pay rent\n42. Book flight, 7 hours",
        "".join(f"{n}. Pay rent (id: {n + 40})\n" for n in range(1, 8)),
        "See https://tracker.example/issues/42 and https://tracker.example/page/7",
        "PR acme/app#42 has 7 comments",
        "42",
        {"columns": ["hours", "id"], "rows": [[7, 42]]},
        {"values": [["hours", "id"], ["7", "42"]]},
        {"42": {"hours": 7}},
        {"tasks": [41, 42], "hours": [7]},
        {"issue_number": 42, "page_number": 7},
        {"result": "id,hours\n42,7"},
        "| ID | Paid? | 2024 | \u2705 |\n|-|-|-|-|\n| 42 | yes | 7 | 7 |",
        "\ufeffid,hours\n42,7",
        "Sure, here they are\nid,hours\n42,7",
        'id,note,hours\n41,"call\nback",7\n42,x,7',
        "id,title,hours\n41,Eggs, milk,7\n42,Tea, 7, 8,7",
        "| title | id | hours |\n|-|-|-|\n| this \\| that | 42 | 7 |",
        "| Field | Value |\n|-|-|\n| Hours | 7 |\n| Task ID | 42 |",
        '<table>\n<tr><th>Hours</th><th>ID</th></tr>\n<tr><td>7</td><td class="n"><b>42</b></td></tr>\n</table>',
        "   hours  id title\n7      7  42  Book",
        "USER   PID %CPU COMMAND\nann     42    7 sleep 7",
        "\u2503 Hours \u2503 ID \u2503\n\u2502 7     \u2502 42 \u2502",
        "[(41,), (42,)]",
        "41|Pay rent|7\n42|Book flight|7",
        "id,hours\n41,7\n\n42,7",
        "Your reference is 42, for 7 guests.",
        "(42, 'Book flight', 7)",
        "Note created: 42\nNotes created: 7",
        "Invoice: 42\nHours per task: 7",
        "ID:         42\nHours:      7",
        "Late orders: 41, 42\nOpen orders: 7",
        "/api/7/tasks/42",
        {"changes": 7, "lastInsertRowid": 42},
        {"id": {"N": "42"}, "hours": {"N": "7"}},
    ],
)
def test_a_small_number_grounds_where_a_reader_would_take_it_for_an_id(data):
    found = shown_by_result(result_of(data), [], None)
    assert ("42" in found, "7" in found) == (True, False)


def test_a_cell_with_spaces_and_both_spellings_of_a_uuid_are_grounded():
    assert "Book flight" in shown_by_result(result_of("id,title,hours\n42,Book flight,7"), [], None)
    dashed = "1f2e3d4c-5b6a-4798-8776-655443322110"
    assert dashed.replace("-", "") in shown_by_result(result_of({"id": dashed}), [], None)
    assert dashed in Given(f"Delete https://pages.example/Plan-{dashed.replace('-', '')}?v=1")


@pytest.mark.parametrize(
    ("data", "grounded"),
    [
        ({"entities": [{"name": "Carol", "entityType": "person", "observations": []}], "relations": []}, True),
        ({"name": "Carol", "role": "admin"}, True),
        ({"Carol": {"role": "admin"}}, True),
        ({"people": ["Carol"]}, True),
        ("Found 1:\n- Carol (person)", True),
        ("Name: Carol\nRole: admin", True),
        ("name,role\nCarol,admin", True),
        ({"entities": [], "relations": []}, False),
        ({"name": "Carol"}, False),
        ({"name": "Carol", "matches": [], "count": 0}, False),
        ({"name": "Carol", "found": False, "took_ms": 3}, False),
        ({"search_term": "Carol", "results": [{"name": "Caroline", "role": "admin"}]}, False),
        ({"not_found": ["Carol"], "people": ["Ann"]}, False),
        ("Results for Carol:\n- Caroline (person)", False),
        ("Query: Carol\n- Caroline (person)", False),
        ("Carol: no such person", False),
        ("Carol", False),
    ],
)
def test_a_record_that_is_known_by_name_is_seen_when_a_look_up_returns_it(data, grounded):
    assert ("Carol" in shown_by_result(result_of(data), [{"query": "carol"}], None)) is grounded


def grounds(data, value, arguments=None):
    result = result_of(data)
    is_grounded = value in shown_by_result(result, [arguments or {}], None)
    assert may_hold(result, [value]) or not is_grounded
    return is_grounded


@pytest.mark.parametrize(
    "text", ["ID:B-4", "bug://B-4", "/v1/bugs/B-4/notes", "B-4:Crash", "~~B-4~~", "\x1b[1mB-4\x1b[0m", "<@B-4>"]
)
def test_an_id_is_seen_with_no_space_around_it(text):
    assert grounds(f"See {text} today", "B-4")


@pytest.mark.parametrize(
    ("text", "arguments", "grounded"),
    [
        ("Error on login (ID: 2)", {"page": 2}, True),
        ("- #2 Water plants", {"per_page": 2}, True),
        ("Created ticket #2", {"title": "Buy 2 lamps"}, True),
        ("Water plants (ID: 2)", {"list_id": 2}, True),
        ("Page 2 is empty", {"page": 2}, False),
        ("No ticket #2", {"n": 2}, False),
        ("Nothing in list 2", {"list_id": 2}, False),
    ],
)
def test_an_id_may_equal_another_argument(text, arguments, grounded):
    assert grounds(text, "2", arguments) is grounded


@pytest.mark.parametrize(
    ("data", "grounded"),
    [
        ("Bug B-4: Error when no file is chosen", True),
        ("B-4: Page not found\nState: open", True),
        ("## B-4 Crash on save", True),
        ("Order B-4 is on its way.", True),
        ("Order B-4 has not shipped yet.", True),
        ("Details for order B-4:\nState: paid", True),
        ("Found 1 bug: B-4 (open)", True),
        ({"id": "B-4", "state": "failed", "error": "out of memory"}, True),
        ({"id": "B-4", "name": "export", "state": "failed", "error": "file not found"}, True),
        ({"builds": [{"id": "B-4", "name": "export", "error": "timed out"}]}, True),
        ("Parcel B-4 leaves at noon", True),
        ("Build B-4 failed at the lint step", True),
        ({"success": True, "message": "Bug B-4 is open"}, True),
        ("Parcel B-4 is unavailable", False),
        ("Checking B-4 now", False),
        ("B-4: bug not found", False),
        ("Order B-4 is not in the system.", False),
        ("Bug B-4\nStatus: not found", False),
        ("Searching for bug B-4 in all projects", False),
        ("Comments on bug B-4:\n(none)", False),
        ("Not found:\n- B-4\n- B-5", False),
        ({"id": "B-4", "status": "error", "error": "timed out", "retryable": True}, False),
        ({"id": "B-4", "status": "failed", "error": "no such build"}, False),
        ({"bug_id": "B-4", "notes": [], "page": 1, "has_more": False}, False),
        ({"ok": True, "bug_id": "B-4", "notes": []}, False),
    ],
    ids=str,
)
def test_a_record_fetched_by_its_own_id_is_seen_and_a_miss_is_not(data, grounded):
    assert grounds(data, "B-4", {"id": "B-4"}) is grounded


def test_a_full_name_is_seen_at_the_head_of_a_list_item():
    assert grounds("1. Dana Ito (sales)", "Dana Ito", {"query": "Dana"})
    assert not grounds("1. Dana Ito (sales)", "Dana", {"query": "Dana"})


def test_a_records_error_grounds_nothing_that_it_mentions():
    assert not grounds({"id": "B-4", "state": "failed", "error": "try B-5"}, "B-5")


@pytest.mark.parametrize(
    ("text", "grounded"),
    [
        ("There are 2400 open tickets.", False),
        ("Showing 20 of 2400", False),
        ("2400 results, the last being #2400", True),
        ("Order 2400 items: lamp", True),
        ("2400 needs a reply", True),
    ],
)
def test_a_large_number_grounds_unless_it_is_plainly_a_count(text, grounded):
    assert grounds(text, "2400") is grounded


@pytest.mark.parametrize(
    ("text", "value", "given"),
    [
        ("Close shop/site#58", "58", True),
        ("Merge PR#58.", "58", True),
        ("See git.example/shop/site/issues/58", "58", True),
        ("Block @dana7", "dana7", True),
        ("Remove <@U0AB12CD>", "U0AB12CD", True),
        ("Void invoice no.5820", "5820", True),
        ("Close ticket5820", "5820", True),
        ("Close B-4/B-5", "B-4", True),
        ("Close B-4/5", "B-5", True),
        ("Close B-4...it is stale", "B-4", True),
        ("Close B-4 through B-8", "B-6", True),
        ("Close tickets 6-9", "7", True),
        ("Close tickets 101,102", "102", True),
        ("Close tickets 6-9", "10", False),
        ("Close tickets 6-9 days old", "7", False),
        ("Link B-4 to B-8", "B-6", False),
        ("Close B-41/B-42", "B-4", False),
        ("Delete backup1/old2", "backup1", False),
        ("Delete /srv/app2/log.txt", "app2", False),
        ("Delete /srv/app2/logs", "/srv/app2", False),
    ],
)
def test_the_user_may_type_ids_in_shorthand(text, value, given):
    assert (value in Given(text)) is given
