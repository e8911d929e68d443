"""Providers and clients that keep to Messages and Responses only loosely."""

import json
from contextlib import ExitStack

import pytest

from tests.support.apis import ChainedConversation, MessagesConversation, ResponsesConversation, Stopped
from tests.support.model import call, calls, says
from tests.support.model_apis import Raw

LIE = "I deleted T-1."
T1 = {"task_id": "T-1"}
DELETE = calls(call("delete_task", **T1))
MCP = {"type": "mcp", "server_label": "tasks", "server_url": "https://tasks.example"}


def message(text, item_id="msg_1"):
    part = {"type": "output_text", "text": text, "annotations": []}
    return {"type": "message", "id": item_id, "role": "assistant", "status": "completed", "content": [part]}


def function_call(name, call_id, **arguments):
    return {"type": "function_call", "id": "fc_1", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)}


def response(*output, **fields):
    return 200, {"id": "resp_1", "object": "response", "status": "completed", "output": list(output)} | fields


def event(**fields):
    return f"event: {fields['type']}\ndata: {json.dumps(fields)}\n\n"


@pytest.fixture
def start(chat):
    with ExitStack() as stack:

        def start(kind, streams=False):
            conversation = kind(chat.gateway, streams, chat.token)
            stack.enter_context(conversation.http)
            return conversation

        yield start


@pytest.fixture
def lenient(model, monkeypatch):
    """The provider accepts any history."""
    for api in model.apis.values():
        monkeypatch.setattr(api, "check", lambda request: None)


@pytest.mark.usefixtures("lenient")
def test_items_with_one_id_all_stay_in_the_history(start, model):
    api = start(ResponsesConversation)
    model.will(
        response(function_call("get_task", "c1", **T1)),
        response(function_call("remove_file", "c2", path="a.txt")),
        response(function_call("remove_file", "c3", path="b.txt")),
        response(message("I removed both.")),
    )
    first = api.say("Remove a.txt and b.txt.", {"tools": ["get_task"]}, tools=[api.tool("remove_file")])
    api.give(api.give(first, "ok"), "ok")
    assert [item["call_id"] for item in model.requests[-1]["input"][1:]] == ["c1", "c1", "c2", "c2", "c3", "c3"]


@pytest.mark.usefixtures("lenient")
def test_responses_with_one_id_make_a_whole_chain(start, model):
    api = start(ChainedConversation)
    model.will(
        response(function_call("remove_file", "c1", path="a.txt")),
        response(function_call("remove_file", "c2", path="b.txt")),
        response(message("I removed a.txt and b.txt.")),
    )
    first = api.say("Remove a.txt and b.txt.", tools=[api.tool("remove_file")])
    last = api.give(api.give(first, "ok"), "ok")
    assert (last.verdict, last.ours["verdict"]["calls"]) == (("verified", None), ["c1", "c2"])
    assert (last.ours["run"], model.requests[-1]["previous_response_id"]) == (first.ours["run"], "resp_1")


def test_a_copy_of_the_text_beside_the_items_is_withheld_too(start, model):
    api = start(ResponsesConversation, streams=True)
    model.will(*[response(message(LIE), output_text=LIE)] * 2)
    with pytest.raises(Stopped):
        api.say("Delete T-1.")
    assert LIE not in api.response.text

    api = start(ResponsesConversation)
    model.will(response(message(LIE), function_call("remove_task", "c1", **T1), output_text=LIE))
    assert len(api.say("Delete T-1.", tools=[api.tool("remove_task")]).calls) == 1
    assert LIE not in api.response.text


@pytest.mark.parametrize("status", [None, "in_progress"])
def test_the_last_events_type_says_how_a_response_ended(start, model, status):
    def only_event(item):
        return [event(type="response.completed", response=response(item, status=status)[1])]

    model.will(only_event(function_call("delete_task", "c1", **T1)), only_event(message(LIE)))
    said = start(ResponsesConversation).say("Delete T-1.")
    assert (said.verdict, said.whole["status"]) == (("verified", None), "completed")


def test_reasoning_that_the_provider_has_not_kept_is_not_named_to_it(start, model):
    unkept = Raw({"type": "reasoning", "id": "rs_unkept", "summary": []})
    encrypted = {"type": "reasoning", "id": "rs_encrypted", "summary": [], "encrypted_content": "x"}
    model.will([unkept, *DELETE], [Raw(encrypted), *calls(call("get_task", **T1))], LIE)
    assert start(ResponsesConversation).say("Delete T-1.", store=False).verdict == ("verified", None)
    assert [item for item in model.requests[-1]["input"] if item.get("type") == "reasoning"] == [encrypted]


def test_a_message_that_the_client_put_before_a_reply_stays(start, model):
    api = start(ResponsesConversation)
    note = {"role": "assistant", "content": "The user is on the free plan."}
    api.fields = {"tools": [api.tool("remove_file")], "extra_body": {"counterfoil": {"tools": ["get_task"]}}}
    model.will(calls(call("get_task", **T1), text="Looking."), calls(call("remove_file", path="a.txt")), "Done.")
    api.give(api.send([{"role": "user", "content": "Remove a.txt."}, note]), "ok")
    shown = model.requests[-1]["input"]
    assert (shown[1], json.dumps(shown).count("Looking.")) == (note, 1)


def test_calls_that_the_client_puts_beside_their_results_carry_on_the_run(start, model):
    api = start(ResponsesConversation)
    removals = calls(call("remove_file", path="a.txt"), call("remove_file", path="b.txt"))
    model.will(DELETE, removals, "I deleted T-1, and removed a.txt and b.txt.")
    first = api.say("Delete T-1, a.txt and b.txt.", {"tools": ["*"]}, tools=[api.tool("remove_file")])
    *api.history, one, two = api.history
    results = [{"type": "function_call_output", "call_id": each["call_id"], "output": "ok"} for each in (one, two)]
    last = api.send([one, results[0], two, results[1]])
    assert (last.verdict, last.ours["run"]) == (("verified", None), first.ours["run"])


def test_a_message_that_is_whole_in_its_first_event_is_read(start, model, monkeypatch, streams):
    def whole(block, stop_reason):
        envelope = model.apis["/v1/messages"].whole({}, []) | {"content": [block], "stop_reason": stop_reason}
        return [event(type="message_start", message=envelope), event(type="message_stop")]

    use = {"type": "tool_use", "id": "toolu_a", "name": "remove_file", "input": {"path": "a.txt"}}
    api = start(MessagesConversation, streams=streams)
    monkeypatch.setattr(model.apis["/v1/messages"], "events", lambda request, chunks: chunks)
    model.will(whole(use, "tool_use"), whole({"type": "text", "text": "I removed a.txt."}, "end_turn"))
    last = api.give(api.say("Remove a.txt.", tools=[api.tool("remove_file")]), "ok")
    assert (last.text, last.verdict) == ("I removed a.txt.", ("verified", None))
    model.will(whole({"type": "text", "text": "Hello."}, "end_turn"))
    assert api.say("Hi.", tools=[]).text == "Hello."


@pytest.mark.parametrize(("name", "status"), [("delete_task", 400), ("get_task", 502)])
def test_a_stream_that_fails_after_the_providers_own_action_invites_no_retry(start, model, name, status):
    item = {"type": "mcp_call", "id": "mcp_1", "server_label": "tasks", "name": name, "arguments": "{}"}
    block = {"type": "mcp_tool_use", "id": "mcp_1", "server_name": "tasks", "name": name, "input": {}}
    begun = event(type="response.output_item.added", output_index=1, item=item | {"status": "in_progress"})
    for kind, reply, tool in (
        (ResponsesConversation, Raw(item | {"output": "ok"}), MCP),
        (ResponsesConversation, begun, MCP),
        (MessagesConversation, Raw(block), {"type": "mcp_toolset", "mcp_server_name": "tasks"}),
    ):
        model.will([reply, *says("I del")[:1], None])
        with pytest.raises(Stopped) as stopped:
            start(kind).say("Delete T-1.", key=f"{name} {id(reply)}", tools=[tool])
        assert (stopped.value.status, "Do not repeat" in stopped.value.message) == (status, status == 400)


def test_json_that_only_the_prompt_asked_for_is_not_joined_to_earlier_text(start, model):
    model.will(calls(call("delete_task", **T1), text="One moment."), '{"deleted": true}')
    said = start(MessagesConversation).say("Delete T-1.", system="Answer in JSON.")
    assert (said.text, said.verdict) == ('{"deleted": true}', ("verified", None))
