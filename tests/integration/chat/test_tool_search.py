"""A model that is offered `search_tools` and `call_tool` is guarded as if it had the tools themselves."""

import json

import openai
import pytest

from tests.support.chat import function, user
from tests.support.model import call, calls

T1 = {"task_id": "T-1"}
CLAIM = "I deleted T-1."
SEARCH = calls(call("search_tools", query="delete T-1"))
THEIRS = "mcp__counterfoil__call_tool"


def wrapped(tool, arguments, outer="call_tool"):
    written = json.dumps({"name": tool, "arguments": arguments})
    return {"id": "", "type": "function", "function": {"name": outer, "arguments": written}}


DELETE = calls(wrapped("delete_task", T1))


@pytest.fixture(autouse=True)
def searching(chat):
    chat.gateway.ok("PATCH", f"/clients/{chat.gateway.client_id}", {"tool_search": True})


def offered(request):
    return [tool.get("function", tool)["name"] for tool in request["tools"]]


def last_result(model):
    return model.requests[-1]["messages"][-1]["content"]


def test_a_search_and_a_wrapped_call_verify_an_answer(either, model):
    model.will(SEARCH, DELETE, CLAIM)
    answer = either.ask("Delete T-1.", {"expect": [{"tool": "delete_task", "arguments": T1}]})
    assert (answer.verdict, answer.ours["verdict"]["evidence"]) == (("verified", None), "signed")
    [made] = either.gateway.get("/traces", run=answer.ours["run"])["items"]
    assert (made["tool"], made["status"]) == ("delete_task", "succeeded")

    assert offered(model.requests[-1]) == ["search_tools", "call_tool"]
    _, _, found, written, _ = model.requests[-1]["messages"]
    assert json.loads(found["content"])["tools"][0]["name"] == "delete_task"
    assert written["tool_calls"][0]["function"]["name"] == "call_tool"
    assert json.loads(written["tool_calls"][0]["function"]["arguments"]) == {"name": "delete_task", "arguments": T1}


def test_hidden_rounds_go_back_as_the_model_wrote_them(api, model):
    model.will(SEARCH, calls(wrapped("delete_task", json.dumps(T1))), CLAIM)
    assert api.say("Delete T-1.").verdict == ("verified", None)
    assert offered(model.requests[0]) == ["search_tools", "call_tool"]

    model.will("Yes, I deleted T-1.")
    assert api.say("Did you?").text == "Yes, I deleted T-1."
    assert len(model.requests) == 1  # No signature was refused.
    seen = model.apis["/v1/responses"].seen if model.paths[-1] == "/v1/responses" else model.requests[-1]
    assert '"name": "call_tool"' in json.dumps(seen)
    assert api.gateway.sent("delete_task") == [T1]


@pytest.mark.parametrize("made", [SEARCH, calls(wrapped("get_task", T1))])
def test_neither_a_search_nor_a_wrapped_look_up_backs_a_claim(chat, model, made):
    model.will(made, CLAIM, CLAIM)
    with pytest.raises(openai.UnprocessableEntityError, match="no successful call backs"):
        chat.ask("Delete T-1.")


def test_default_grounding_refuses_a_made_up_id_that_was_only_searched_for(chat, model):
    chat.gateway.config.write_text(chat.gateway.config.read_text().replace('grounded = ["task_id"]', ""))
    chat.gateway.ok("POST", "/sources/reload")
    model.will(SEARCH, DELETE, "Which task do you mean?")
    chat.ask("Delete the old task.")
    assert "ungrounded_argument" in last_result(model)
    assert chat.gateway.sent("delete_task") == []


def test_a_wrapped_copy_of_a_direct_call_is_sent_once(chat, model):
    model.will(calls(call("delete_task", **T1), wrapped("delete_task", T1)), CLAIM)
    assert chat.ask("Delete T-1.").verdict == ("verified", None)
    assert "duplicate_call" in last_result(model)
    assert chat.gateway.sent("delete_task") == [T1]


def test_a_retry_forces_call_tool_for_what_a_contract_expects(chat, model):
    model.will(CLAIM, DELETE, CLAIM)
    assert chat.ask("Delete T-1.", {"expect": [{"tool": "delete_task"}]}).verdict == ("verified", None)
    assert model.requests[1]["tool_choice"]["function"]["name"] == "call_tool"


def test_a_search_does_not_use_up_a_demand_for_a_call(chat, model):
    model.will(SEARCH, DELETE, CLAIM)
    chat.ask("Delete T-1.", tool_choice="required")
    assert [request["tool_choice"] for request in model.requests] == ["required", "required", "auto"]

    model.will("I'll delete it now.", SEARCH, calls(wrapped("delete_task", {"task_id": "T-2"})), "I deleted T-2.")
    assert chat.ask("Delete T-2.").verdict == ("verified", None)
    assert [request.get("tool_choice") for request in model.requests] == [None, "required", "required", None]


def test_a_tool_that_tool_choice_names_is_offered_and_enforced(chat, model):
    model.will(DELETE, calls(call("get_task", **T1)), "It is open.")
    chat.ask("Look at T-1.", tool_choice={"type": "function", "function": {"name": "get_task"}})
    assert offered(model.requests[0]) == ["get_task", "search_tools", "call_tool"]
    assert chat.gateway.sent("delete_task") == []


@pytest.mark.parametrize(
    ("made", "told"),
    [
        (wrapped("delete_task", T1), "unknown_tool"),
        (wrapped("get_task", [1]), "one JSON object"),
        (call("call_tool"), "needs `name`"),
        (call("search_tools"), "needs `query`"),
        (call("search_tools", query="delete"), "No tool matches"),
    ],
)
def test_only_selected_tools_are_reached_and_mistakes_are_explained(chat, model, made, told):
    model.will(calls(made), "I can't do that.")
    chat.ask("Delete T-1.", {"tools": ["get_*"]})
    assert told in last_result(model)
    assert chat.gateway.sent("delete_task") == []


def test_the_model_table_turns_it_on_for_every_client_and_tool(chat, model):
    chat.gateway.ok("PATCH", f"/clients/{chat.gateway.client_id}", {"tool_search": False})
    chat.configure(tool_search=True)
    model.will(DELETE, CLAIM)
    assert chat.post({}).json()["counterfoil"]["verdict"]["status"] == "verified"
    assert offered(model.requests[0]) == ["search_tools", "call_tool"]


def test_the_clients_own_call_tool_is_checked_and_returned_as_written(chat, model):
    tools = [function(THEIRS, arguments={"type": "object"})]
    terms = {"expect": [{"tool": "delete_task"}]}
    model.will(calls(wrapped("delete_task", {"task_id": "T-9"}, THEIRS)), calls(wrapped("delete_task", T1, THEIRS)))
    first = chat.ask("Delete T-1.", terms, tools=tools)
    assert "ungrounded_argument" in last_result(model)
    [returned] = first.message["tool_calls"]
    arguments = json.loads(returned["function"]["arguments"])
    assert (returned["function"]["name"], arguments) == (THEIRS, {"name": "delete_task", "arguments": T1})

    result = chat.gateway.call("call_tool", arguments, token=chat.token)
    assert not result["isError"]
    model.will(CLAIM)
    second = chat.ask([user("Delete T-1."), *first.results("Deleted.")], terms, tools=tools)
    assert (second.verdict, second.ours["run"]) == (("verified", None), first.ours["run"])
    assert second.ours["verdict"]["evidence"] == "signed"
