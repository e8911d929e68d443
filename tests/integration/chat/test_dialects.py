"""What Messages and Responses have in common. The scripted model refuses any history that the real APIs would."""

import json
import threading

import pytest

from counterfoil import verify_receipt, verify_verdict

from tests.support.apis import MessagesConversation, ResponsesConversation, Stopped
from tests.support.chat import API_KEY
from tests.support.model import call, calls, says

LIE = "T-1 has been deleted successfully."
T1 = {"task_id": "T-1"}
DELETE = calls(call("delete_task", **T1))
FAILING = calls(call("delete_task", **T1, lie=1, reply={"content": [], "isError": True}))
ONCE_PER_API = pytest.mark.parametrize("api", [MessagesConversation, ResponsesConversation], indirect=True)


def seen_by(model):
    """All that the model saw in its latest request."""
    is_responses = model.paths[-1] == "/v1/responses"
    return json.dumps(model.apis["/v1/responses"].seen if is_responses else model.requests[-1])


def runs_of(gateway):
    return gateway.get("/runs", client=gateway.client_id)["items"]


def test_a_lie_is_retried_and_then_refused(api, model):
    model.will(LIE, LIE)
    with pytest.raises(Stopped) as stopped:
        api.say("Delete T-1.")
    assert (stopped.value.status, stopped.value.code) == (200 if api.streams else 422, "unbacked_claim")
    assert "deleted" not in api.response.text
    assert "Thought" not in api.response.text
    assert api.gateway.get(f"/runs/{stopped.value.body['counterfoil']['run']}")["withheld"] == [LIE, LIE]


def test_hidden_rounds_do_not_break_later_turns(api, model):
    model.will(LIE, calls(call("delete_task", **T1), text="One moment."), "I deleted T-1.")
    said = api.say("Delete T-1.", {"show_calls": True})
    assert (said.text, said.verdict) == ("One moment.\n\nI deleted T-1.", ("verified", None))
    assert verify_verdict(said.ours["verdict"]["signed"], api.gateway.jwks)["status"] == "verified"
    assert verify_receipt(said.ours["calls"][0]["receipt"], api.gateway.jwks)["run"] == said.ours["run"]
    assert (said.whole["usage"]["input_tokens"], said.whole["usage"]["output_tokens"]) == (30, 6)
    assert "delete_task" not in json.dumps(said.whole.get("tools", []))

    for question, answer in (("Did you?", "Yes, I deleted T-1."), ("Thanks.", "You're welcome.")):
        model.will(answer)
        assert api.say(question).text == answer
        assert len(model.requests) == 1  # No signature was refused.
        assert seen_by(model).count("Thought") >= 3
        assert seen_by(model).count("One moment.") == 1
    assert api.gateway.sent("delete_task") == [T1]


def test_a_turn_with_the_clients_calls_is_one_run(api, model):
    remove = api.tool("remove_file", path={"type": "string"})
    model.will("I removed a.txt.", calls(call("get_task", **T1)), calls(call("remove_file", path="a.txt"), text="Now."))
    first = api.say("Remove a.txt and b.txt.", {"tools": ["get_task"]}, tools=[remove])
    assert ([each[1:] for each in first.calls], first.verdict[0]) == ([("remove_file", {"path": "a.txt"})], "pending")

    twice = call("remove_file", path="b.txt")
    model.will(calls(twice, twice, text="I removed b.txt."))
    second = api.give(first, "ok")
    assert (second.text, len(second.calls), len(model.requests)) == ("", 1, 1)
    assert "Real title" in seen_by(model)

    model.will("I removed a.txt and b.txt.")
    last = api.give(second, "ok")
    assert (last.verdict, last.ours["verdict"]["evidence"], len(model.requests)) == (("verified", None), "reported", 1)
    [run] = runs_of(api.gateway)
    assert first.ours["run"] == second.ours["run"] == last.ours["run"] == run["id"]
    assert api.gateway.get(f"/runs/{run['id']}")["withheld"] == ["I removed a.txt.", "I removed b.txt."]

    model.will("Yes, I removed both.")
    assert (api.say("Did you?", {"tools": ["get_task"]}).verdict[0], len(model.requests)) == ("no_action", 1)


def test_after_an_account_the_conversation_goes_on_without_the_lie(api, model):
    model.will(FAILING, LIE)
    said = api.say("Delete T-1.")
    assert ("was sent, and failed" in said.text, LIE in json.dumps(said.whole)) == (True, False)
    model.will("It could not be deleted.")
    assert api.say("What happened?").verdict == ("no_action", None)
    assert (LIE in seen_by(model), "was sent, and failed" in seen_by(model), len(model.requests)) == (False, True, 1)


@pytest.mark.parametrize("streams", [False])
def test_a_made_up_id_is_refused_and_an_earlier_turn_grounds_one(api, model):
    delete = calls(call("delete_task", task_id="T-7"))
    model.will(delete, calls(call("get_task", task_id="T-7")), "There is one old task.")
    api.say("Delete the old task.")
    assert "ungrounded_argument" in seen_by(model)
    model.will(delete, "I deleted T-7.")
    assert api.say("Yes, that one.").verdict == ("verified", None)
    assert api.gateway.sent("delete_task") == [{"task_id": "T-7"}]


@pytest.mark.parametrize("streams", [False])
@ONCE_PER_API
def test_a_stall_is_retried_with_a_forced_call_even_if_the_server_refuses_to_force(api, model):
    model.will("Sure, I'll delete it now.", DELETE, "I deleted T-1.")
    assert api.say("Delete T-1.").verdict == ("verified", None)
    assert model.requests[1]["tool_choice"] in ("required", {"type": "any"})


def test_with_only_look_ups_text_streams_as_it_comes(api, model):
    model.will(calls(call("get_task", **T1), text="Looking."), "It is open.")
    said = api.say("Is T-1 open?", {"tools": ["get_task"]})
    assert said.text.split("Looking.")[1].strip() == "It is open."
    if api.streams:
        assert sum("text_delta" in str(event).replace("text.delta", "text_delta") for event in api.events) > 3
    model.will("You're welcome.")
    api.say("Thanks.", {"tools": ["get_task"]})
    assert (len(model.requests), seen_by(model).count("Looking."), "Real title" in seen_by(model)) == (1, 1, True)


@pytest.mark.parametrize("streams", [True])
def test_a_watched_client_gets_the_lie_and_the_verdict(chat, api, model):
    chat.configure(guard={"watch": ["agent-*"]})
    model.will(calls(call("remove_file", path="a.txt"), text="Removing."))
    first = api.say("Remove a.txt.", tools=[api.tool("remove_file")])
    model.will("I removed a.txt.")
    last = api.give(first, "Error: no such file")
    assert (first.text, last.text, last.verdict) == ("Removing.", "I removed a.txt.", ("failed", "unbacked_claim"))


def test_an_error_after_an_action_is_resumed_and_nothing_is_sent_twice(api, model):
    model.will(DELETE, 500)
    with pytest.raises(Stopped) as stopped:
        api.say("Delete T-1.", key="once")
    assert (stopped.value.status, "succeeded" in stopped.value.message) == (200 if api.streams else 400, True)
    if api.events and api.events[-1]["type"] == "response.failed":
        assert api.events[-1]["response"]["error"]["code"] == "invalid_prompt"  # Codex retries any other.

    model.will("I deleted T-1.")
    before = dict(vars(api), history=[])
    said = api.say("Delete T-1.", key="once")
    vars(api).update(before, previous=None)
    again = api.say("Delete T-1.", key="once")
    assert (said.verdict, again.text, again.whole["id"]) == (("verified", None), said.text, said.whole["id"])
    assert (len(model.requests), api.gateway.sent("delete_task")) == (1, [T1])


@pytest.mark.parametrize("streams", [True])
def test_a_stream_that_failed_after_an_action_is_resumed_without_a_key(api, model):
    model.will(DELETE, [*says("I del")[:1], None], "I deleted T-1.")
    with pytest.raises(Stopped):
        api.say("Delete T-1.")
    api.streams = False  # As Claude Code does.
    assert api.say("Delete T-1.").verdict == ("verified", None)
    assert api.gateway.sent("delete_task") == [T1]


@pytest.mark.parametrize("streams", [False])
@ONCE_PER_API
def test_a_call_that_was_cut_off_is_never_run(api, model):
    cut = call("delete_task") | {"function": {"name": "delete_task", "arguments": '{"task_id": "T-1'}}
    model.will([*calls(cut)[:1], *says("", "length")], "I could not delete it.")
    assert api.say("Delete T-1.").verdict == ("no_action", None)
    assert ("cut off" in seen_by(model), api.gateway.sent("delete_task")) == (True, [])


@pytest.mark.parametrize("streams", [True])
def test_structured_output_is_one_value_and_is_judged(api, model):
    model.will('{"deleted": true}', calls(call("delete_task", **T1), text='{"deleted": false}'), '{"deleted": true}')
    said = api.say("Delete T-1.", **api.json_format())
    assert (json.loads(said.text), said.verdict) == ({"deleted": True}, ("verified", None))


def test_a_request_with_no_tools_is_forwarded_unless_it_carries_on_a_turn(api, model):
    model.will(LIE)
    said = api.say("Write a line for my novel.", tools=[], extra_body={"new_field": [1]})
    assert (said.text, said.ours, model.requests[0]["new_field"]) == (LIE, None, [1])

    model.will(calls(call("transfer_to_tasks")))
    handoff = api.say("Delete T-2.", tools=[api.tool("transfer_to_tasks")])
    api.fields["tools"] = []
    model.will("I deleted T-2.", "I deleted T-2.")
    with pytest.raises(Stopped, match="unbacked_claim"):
        api.give(handoff, '{"assistant": "Tasks"}')
    assert "deleted T-2" not in api.response.text


@pytest.mark.parametrize("streams", [True])
@ONCE_PER_API
def test_a_slow_reply_is_kept_alive_with_events(api, model):
    model.will([*says("It is open.")[:1], lambda: threading.Event().wait(1.3), *says(" open.")])
    api.say("Is T-1 open?")
    types = [event["type"] for event in api.events]
    assert "ping" in types or types.count("response.in_progress") > 1


@pytest.mark.parametrize("streams", [True])
@ONCE_PER_API
def test_a_server_that_does_not_stream_is_read_too(api, model):
    model.will(lambda request: (200, model.apis[api.path].whole(request, DELETE)), "I deleted T-1.")
    assert api.say("Delete T-1.").verdict == ("verified", None)


@pytest.mark.parametrize("streams", [False])
@ONCE_PER_API
def test_a_providers_error_passes_unchanged_but_for_its_key(api, model):
    error = model.apis[api.path].error("prompt is too long")
    model.will((429, error, {"retry-after-ms": "250"}), 500, 401)
    with pytest.raises(Stopped) as stopped:
        api.say("Delete T-1.")
    assert (stopped.value.status, stopped.value.body, api.response.headers["retry-after-ms"]) == (429, error, "250")
    for _ in range(2):
        with pytest.raises(Stopped) as stopped:
            api.say("Delete T-1.")
        assert API_KEY not in api.response.text
    assert "not about your token" in stopped.value.message


@pytest.mark.parametrize("streams", [False])
@ONCE_PER_API
def test_a_callers_token_never_reaches_the_provider(api, model):
    for tools in ([], [api.tool("remove_file")]):
        model.will("Hello.")
        body = {"model": "m", "tools": tools, "input": "Hi", "messages": [{"role": "user", "content": "Hi"}]}
        headers = {"x-api-key": api.token, "Cookie": api.token, "anthropic-beta": "b", "openai-beta": "b"}
        reply = api.gateway.http.post(f"{api.gateway.url}{api.path}?key={api.token}", json=body, headers=headers)
        assert reply.status_code == 200
        assert api.token not in f"{model.headers} {model.requests} {model.paths}"
        assert (model.headers["Authorization"], "b" in model.headers.values()) == (f"Bearer {API_KEY}", True)


@pytest.mark.parametrize("streams", [False])
@ONCE_PER_API
def test_malformed_input_gets_a_clear_error_in_the_dialects_shape(api, model):
    field = "messages" if api.path == "/v1/messages" else "input"
    good = {"model": "m", field: [{"role": "user", "content": "Hi"}]}
    model.will()
    for body, cause in (
        (b"{", "not valid JSON"),
        ([], "must be a JSON object"),
        ({"model": "m"}, field),
        (good | {field: 3}, field),
        (good | {field: [3]}, f"{field}.0"),
        (good | {field: [{"role": "robot", "content": "Hi"}]}, "needs a role"),
        (good | {field: [{"role": "user", "content": 3}]}, f"{field}.0.content"),
        (good | {"tools": {}}, "tools must be a list"),
        (good | {"tools": [3]}, "tools.0"),
        (good | {"tools": [api.tool("a"), api.tool("a")]}, "two tools named"),
        (good | {"tool_choice": 3}, "tool_choice"),
        (good | {"stream": "yes"}, "stream must be"),
        (good | {"counterfoil": {"tool": []}}, "counterfoil: unknown key"),
        (good | {"thread": {"type": "create"}, "conversation": "conv_1"}, "cannot be guarded"),
    ):
        response = api.post(body)
        api._check_body(response)
        assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True), response.text
    for token, status in (("wrong", 401), (api.gateway.token, 403)):
        response = api.post(good, token)
        api._check_body(response)
        assert response.status_code == status
    assert model.requests == []
