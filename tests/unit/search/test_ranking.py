import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterfoil.search.ranking import ToolIndex

STATUS = {"status": {"enum": ["available", "sold"]}}
TOOLS = {
    "delete_task_template": "Delete a task template.",
    "delete_task": "Delete a task.",
    "get_task": "Returns one task, with all of its fields.",
    "createTask": "Create a task.",
    "add_comment": "Add a comment to a task.",
    "loginUser": "Logs a user into the system.",
    "search": "Full text search.",
    "findPets": "Finds pets.",
    "getHTTPLog": "",
    "weather": "查询城市的天气",
    "rechnung": "Storniert eine Rechnung für Müller.",
}


@pytest.fixture(scope="module")
def index():
    return ToolIndex(
        [
            {"name": name, "description": text, "inputSchema": {"properties": STATUS if name == "findPets" else {}}}
            for name, text in TOOLS.items()
        ]
    )


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("deleting tasks", "delete_task"),
        ("get rid of that ticket", "delete_task"),
        ("remove the template", "delete_task_template"),
        ("open a new issue", "createTask"),
        ("leave a note on the bug", "add_comment"),
        ("which task is it?", "get_task"),
        ("sign me in", "loginUser"),
        ("anything still available?", "findPets"),
        ("http", "getHTTPLog"),
        ("I want DELETE_TASK_TEMPLATE, to delete a task", "delete_task_template"),
        ("search", "search"),
        ("北京天气", "weather"),
        ("muller", "rechnung"),
    ],
)
def test_the_best_match_is_first(index, query, best):
    assert index.rank(query)[0] == best


def test_no_words_match_all_and_other_words_match_none(index):
    assert index.rank("") == index.rank("*") == list(TOOLS)
    assert index.rank("the zebra") == []
    assert ToolIndex([]).rank("task") == []


@given(st.text() | st.lists(st.sampled_from(['"', "NEAR(", "OR", "text0:", "*", "-", "\0", "task", " "])).map("".join))
def test_any_query_is_only_text(index, query):
    found = index.rank(query)
    assert len(set(found)) == len(found)
    assert set(found) <= TOOLS.keys()
