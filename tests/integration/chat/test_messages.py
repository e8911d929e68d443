"""What only Anthropic's Messages has."""

import json

import pytest

from tests.support.apis import MessagesConversation, Stopped
from tests.support.chat import API_KEY, chat_config
from tests.support.model import ScriptedModel, call, calls, says
from tests.support.model_apis import Raw

DELETE = calls(call("delete_task", task_id="T-1"))
MCP = {"extra_body": {"mcp_servers": [{"type": "url", "name": "tasks", "url": "https://tasks.example"}]}, "tools": []}


@pytest.fixture
def api(chat, streams):
    conversation = MessagesConversation(chat.gateway, streams, chat.token)
    with conversation.http:
        yield conversation


def server_call(name, **arguments):
    return Raw({"type": "server_tool_use", "id": "srvtoolu_1", "name": name, "input": arguments})


def bash_result(return_code):
    content = {
        "type": "bash_code_execution_result",
        "content": [],
        "stdout": "",
        "stderr": "",
        "return_code": return_code,
    }
    return Raw({"type": "bash_code_execution_tool_result", "tool_use_id": "srvtoolu_1", "content": content})


def test_blocks_ids_and_unknown_fields_pass_unchanged(api, model):
    citation = {
        "type": "char_location",
        "cited_text": "x",
        "document_index": 0,
        "start_char_index": 0,
        "end_char_index": 1,
    }
    blocks = [
        {"type": "thinking", "thinking": "", "signature": "s", "new": 1},
        {"type": "redacted_thinking", "data": "d"},
        {"type": "text", "text": "It is open.", "citations": [citation]},
    ]
    whole = {"id": "msg_its_own", "type": "message", "role": "assistant", "model": "x", "content": blocks, "new": 2}
    model.will((200, whole | {"stop_reason": "end_turn", "usage": {"input_tokens": 1, "output_tokens": 1}}))
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    said = api.say("Is T-1 open?", system=system, extra_body={"new": 3})
    assert {name: said.whole[name] for name in whole} == whole
    assert (model.requests[0]["system"], model.requests[0]["new"], "counterfoil" in model.requests[0]) == (
        system,
        3,
        False,
    )
    assert (model.headers["x-api-key"], model.headers["anthropic-version"]) == (
        API_KEY,
        api.response.request.headers["anthropic-version"],
    )


def test_thinking_is_left_out_once_its_hidden_rounds_have_expired(api, model):
    model.will(DELETE, "I deleted T-1.")
    api.say("Delete T-1.", **api.thinking)
    api.gateway.sql("DELETE FROM memories")
    model.will("You're welcome.")
    assert api.say("Thanks.").text == "You're welcome."
    assert ["signature" in json.dumps(request) for request in model.requests] == [True, False]


def test_an_identical_conversation_is_not_shown_anothers_results(api, model):
    model.will(calls(call("get_task", task_id="T-1")), "Done looking.")
    api.say("Look at my task.", **api.thinking)
    api.history[1] = {"role": "assistant", "content": "Done looking."}
    model.will("You're welcome.")
    api.say("Thanks.")
    assert "Real title" not in json.dumps(model.requests)


@pytest.mark.parametrize(("is_error", "status"), [(False, "verified"), (True, "failed")])
def test_a_call_that_the_provider_runs_is_a_reported_call(chat, model, is_error, status):
    use = {"type": "mcp_tool_use", "id": "mcp_1", "name": "delete_task", "server_name": "tasks", "input": {"id": "T-1"}}
    result = {"type": "mcp_tool_result", "tool_use_id": "mcp_1", "is_error": is_error, "content": "ok"}
    model.will([Raw(use), Raw(result), *says("I deleted T-1.")])
    body = {"model": "m", "messages": [{"role": "user", "content": "Delete T-1."}], **MCP["extra_body"]}
    reply = chat.gateway.request("POST", "/v1/messages?beta=true", body, chat.token).json()
    verdict = reply["counterfoil"]["verdict"]
    assert (verdict["status"], verdict["evidence"], verdict["calls"], verdict["retry_safe"]) == (
        status,
        "reported",
        ["mcp_1"],
        False,
    )
    assert (reply["content"][:2] == [use, result], model.paths) == (not is_error, ["/v1/messages?beta=true"])


def test_a_lie_is_stopped_where_the_only_tools_are_the_providers(api, model):
    model.will("I deleted T-1.", "I deleted T-1.")
    with pytest.raises(Stopped, match="unbacked_claim"):
        api.say("Delete T-1.", **MCP)
    assert "deleted" not in api.response.text


@pytest.mark.parametrize(("return_code", "status"), [(0, "verified"), (1, "failed")])
def test_a_paused_turn_goes_on_in_the_same_run(api, model, return_code, status):
    model.will(
        [*says("I'll push it.")[:2], server_call("bash_code_execution", command="git push"), *says("", "pause_turn")]
    )
    paused = api.say("Push it.", tools=[{"type": "code_execution_20260120", "name": "code_execution"}])
    assert (paused.whole["stop_reason"], paused.verdict[0]) == ("pause_turn", "pending")
    model.will([bash_result(return_code), *says("I pushed it.")])
    last = api.send([])
    assert (last.verdict[0], last.ours["run"]) == (status, paused.ours["run"])


@pytest.mark.parametrize("streams", [False])
def test_tokens_are_counted_with_the_gateways_tools(api, model):
    model.will()
    fields = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    plain = api.client.messages.count_tokens(**fields)
    with_tools = api.client.messages.count_tokens(**fields, extra_body={"counterfoil": {"tools": ["*"]}})
    assert with_tools.input_tokens > plain.input_tokens
    assert (model.requests[0], model.paths[0]) == (fields, "/v1/messages/count_tokens")
    assert [each.display_name for each in api.client.models.list()] == ["team/scripted"]


@pytest.mark.parametrize("streams", [False])
def test_another_server_can_be_named_and_does_not_get_the_first_ones_key(api, model):
    other = ScriptedModel()
    try:
        own_table = f'[model.messages]\nbase_url = "{other.url}"\napi_key = "sk-the-other-key"\n'
        api.gateway.config.write_text(chat_config(model) + own_table + '[model.headers]\nX-Key = "first-secret"\n')
        api.gateway.ok("POST", "/sources/reload")
        other.will("Hello.", 500)
        assert api.say("Hi.").text == "Hello."
        assert (other.headers["x-api-key"], API_KEY in str(other.headers), other.headers["X-Key"]) == (
            "sk-the-other-key",
            False,
            None,
        )
        with pytest.raises(Stopped) as stopped:
            api.say("Hi.")
        assert "sk-the-other-key" not in stopped.value.message
    finally:
        other.close()
