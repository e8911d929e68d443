"""Grounding in chat with no policy written."""

import pytest

from tests.support.chat import Chat, function, user
from tests.support.gateway import bare
from tests.support.model import call, calls

LIST = calls(call("look", spell=list("| id | title |\n|--|--|\n| 41 | Pay rent |")))


@pytest.fixture(scope="module")
def tasks_gateway(serve_shared, model):
    return serve_shared(bare("bare", "--tasks") + f'[model]\nbase_url = "{model.url}"')


@pytest.fixture
def chat(tasks, model):
    return Chat(tasks, model)


def delete(task_id):
    return calls(call("delete_task", task_id=task_id))


def test_a_made_up_id_is_refused_and_one_from_a_table_is_sent(chat, model):
    model.will(delete("41"), LIST, delete("42"), delete("41"), "Deleted.")
    assert chat.ask("Delete the rent task.").verdict == ("verified", None)
    assert ["ungrounded_argument" in text for text in model.told()] == [True, False, True, False]
    assert chat.gateway.sent("delete_task") == [{"task_id": "41"}]
    assert not chat.gateway.call("delete_task", {"task_id": "43"})["isError"]  # /mcp cannot see what the user typed


def test_an_earlier_turns_result_grounds_although_the_history_holds_only_text(chat, model):
    model.will(LIST, "There is one, about the rent.")
    first = chat.ask("What is open?")
    model.will(delete("41"), "Deleted.")
    assert chat.ask([user("What is open?"), first.message, user("Delete it.")]).verdict == ("verified", None)


def test_a_clients_own_tool_is_checked_too(chat, model):
    model.will(calls(call("close_ticket", id=7)), "Which ticket?")
    assert chat.ask("Close my ticket.", tools=[function("close_ticket", id={})]).text == "Which ticket?"
    assert "ungrounded_argument" in model.told()[0]


@pytest.mark.parametrize("why", ["an image", "the provider's search", "grounded = []"])
def test_the_default_is_off_with(chat, model, why):
    content = [{"type": "text", "text": "Delete this task."}]
    if why == "an image":
        content.append({"type": "image_url", "image_url": {"url": "data:,"}})
    elif why == "grounded = []":
        chat.gateway.patch("delete_task", grounded=[])
    model.will(delete("41"), "Deleted.")
    fields = {"web_search_options": {}} if why == "the provider's search" else {}
    assert chat.ask([user(content)], **fields).verdict == ("verified", None)
