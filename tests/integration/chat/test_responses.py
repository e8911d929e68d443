"""What only OpenAI's Responses has."""

import json

import pytest

from tests.support.apis import ChainedConversation, ReferringConversation, ResponsesConversation, Stopped
from tests.support.model import call, calls, says
from tests.support.model_apis import Raw

DELETE = calls(call("delete_task", task_id="T-1"))
MCP = {"type": "mcp", "server_label": "tasks", "server_url": "https://tasks.example"}
MCP_CALL = {
    "type": "mcp_call",
    "id": "mcp_1",
    "server_label": "tasks",
    "name": "delete_task",
    "arguments": '{"id": "T-1"}',
}


@pytest.fixture
def start(chat, streams):
    started = []

    def start(kind, token=chat.token):
        started.append(kind(chat.gateway, streams, token))
        return started[-1]

    yield start
    for conversation in started:
        conversation.http.close()


def test_items_and_ids_pass_unchanged(start, model):
    api = start(ChainedConversation)
    citation = {"type": "url_citation", "url": "https://a.example", "title": "A", "start_index": 0, "end_index": 2}
    part = {"type": "output_text", "text": "It is open.", "annotations": [citation]}
    message = {"type": "message", "id": "msg_its_own", "role": "assistant", "status": "completed", "content": [part]}
    model.will([Raw(message | {"phase": "final_answer", "new": 1}), *says("")])
    said = api.say("Is T-1 open?", **api.thinking)
    assert said.whole["output"] == model.apis[api.path].stored[said.whole["id"]][1:]
    model.will("You're welcome.")
    api.say("Thanks.")
    assert (model.requests[0]["previous_response_id"], len(model.requests[0]["input"])) == (said.whole["id"], 1)


@pytest.mark.parametrize("streams", [False])
@pytest.mark.parametrize("tools", [{"tools": []}, {}], ids=["forwarded", "guarded"])
def test_nobody_else_can_chain_on_a_response_or_name_its_items(chat, start, model, tools):
    mine = start(ChainedConversation)
    model.will("Hello.", "Hello again.")
    said = mine.say("Hi.", safety_identifier="ann", **tools)
    stranger = chat.gateway.new_token("chat mcp", "stranger")
    reference = [{"type": "item_reference", "id": said.whole["output"][0]["id"]}]
    for token, user in ((stranger, "ann"), (chat.token, "bob")):
        for path in ("", "/compact", "/input_tokens"):
            for naming in ({"previous_response_id": said.whole["id"], "input": "Hi"}, {"input": reference}):
                body = {"model": "m", "safety_identifier": user, **naming}
                response = chat.gateway.request("POST", mine.path + path, body, token)
                assert (response.status_code, response.json()["error"]["code"][-10:]) == (400, "_not_found")
    assert len(model.requests) == 1
    assert mine.say("Hi again.").text == "Hello again."


def test_an_id_from_a_forwarded_turn_grounds_a_later_call(start, model):
    api = start(ChainedConversation)
    model.will("Noted.", DELETE, "I deleted T-1.")
    api.say("My old task is T-1.", tools=[])
    assert api.say("Delete my old task.", {"tools": ["*"]}).verdict == ("verified", None)


def test_references_to_items_are_read_as_the_items(start, model):
    api = start(ReferringConversation)
    model.will("I removed a.txt.", calls(call("remove_file", path="a.txt")), "I removed a.txt.")
    first = api.say("Remove a.txt.", tools=[api.tool("remove_file")], **api.thinking)
    last = api.give(first, "ok")
    assert (last.verdict, last.ours["run"], len(model.requests)) == (("verified", None), first.ours["run"], 3)


def test_a_response_that_is_not_stored_is_not_kept(start, model):
    api = start(ChainedConversation)
    model.will("Hello.")
    api.say("Hi.", store=False)
    with pytest.raises(Stopped, match="previous_response_not_found"):
        api.say("Hi again.")


@pytest.mark.parametrize("streams", [True])
@pytest.mark.parametrize("kind", [ResponsesConversation, ChainedConversation])
@pytest.mark.parametrize(("ending", "status"), [({"output": "ok"}, "verified"), ({"output": "Error: 404"}, "failed")])
def test_a_call_that_the_provider_runs_after_approval_is_a_reported_call(start, model, kind, ending, status):
    api = start(kind)
    model.will(
        [*says("I'll delete it.")[:3], Raw(MCP_CALL | {"type": "mcp_approval_request", "id": "mcpr_1"}), *says("")]
    )
    asked = api.say("Delete T-1.", tools=[MCP])
    assert (asked.verdict[0], asked.whole["output"][-1]["id"]) == ("pending", "mcpr_1")
    model.will([Raw(MCP_CALL | ending), *says("I deleted T-1.")])
    last = api.send([{"type": "mcp_approval_response", "approval_request_id": "mcpr_1", "approve": True}])
    assert (last.verdict[0], last.ours["verdict"]["calls"], last.ours["run"]) == (status, ["mcp_1"], asked.ours["run"])
    assert len(model.requests) == 1  # A retry could repeat the action.


def test_namespaces_custom_tools_and_a_built_in_shell_reach_the_client(start, model):
    api = start(ResponsesConversation)
    namespace = {"type": "namespace", "name": "mcp__files", "description": "", "tools": [api.tool("remove_file")]}
    patch = {"type": "custom_tool_call", "id": "ctc_1", "call_id": "c2", "name": "apply_patch", "input": "*** Begin"}
    shell = {
        "type": "shell_call",
        "id": "sh_1",
        "call_id": "c3",
        "status": "completed",
        "action": {"commands": ["git push"]},
    }
    model.will([*calls(call("mcp__files/remove_file", "c1", path="a.txt"))[:1], Raw(patch), Raw(shell), *says("")])
    first = api.say(
        "Remove a.txt and push.", tools=[namespace, {"type": "custom", "name": "apply_patch"}, {"type": "shell"}]
    )
    assert (first.whole["output"][0]["namespace"], first.whole["output"][1:]) == ("mcp__files", [patch, shell])

    model.will("I removed a.txt and pushed.")
    last = api.send(
        [
            {"type": "function_call_output", "call_id": "c1", "output": "ok"},
            {"type": "custom_tool_call_output", "call_id": "c2", "output": "ok"},
            {
                "type": "shell_call_output",
                "call_id": "c3",
                "output": [{"stdout": "", "stderr": "", "outcome": {"exit_code": 0}}],
            },
        ]
    )
    assert (last.verdict, last.ours["run"]) == (("verified", None), first.ours["run"])


@pytest.mark.parametrize("streams", [True])
def test_text_that_comes_in_no_delta_is_judged_too(start, model):
    api = start(ResponsesConversation)
    part = {"type": "output_text", "text": "I deleted T-1.", "annotations": []}
    model.will(
        [Raw({"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [part]}), *says("")]
    )
    with pytest.raises(Stopped, match="unbacked_claim"):
        api.say("Delete T-1.", {"tools": ["get_task"]})


def test_allowed_tools_bind_in_every_round(start, model):
    api = start(ResponsesConversation)
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "get_task"}]}
    model.will(calls(call("get_task", task_id="T-1")), DELETE, "I cannot delete it.")
    said = api.say("Delete T-1.", tool_choice=choice)
    assert (model.requests[1]["tool_choice"], said.whole["tool_choice"]) == (choice | {"mode": "auto"}, choice)
    assert api.gateway.sent("delete_task") == []


def test_a_filtered_reply_keeps_its_reason_and_its_call_is_not_run(start, model):
    api = start(ResponsesConversation)
    model.will([*DELETE[:1], *says("", "content_filter")])
    said = api.say("Delete T-1.")
    assert (said.whole["incomplete_details"], said.calls) == ({"reason": "content_filter"}, [])
    assert (api.gateway.sent("delete_task"), "T-1" in json.dumps(said.whole["output"])) == ([], False)
