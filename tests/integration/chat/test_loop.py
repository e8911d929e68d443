"""The endpoint's protocol, the loop, and what a provider's faults become."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from tests.support.chat import API_KEY, chat_config, function, user
from tests.support.gateway import ROOT, bare, eventually
from tests.support.model import ScriptedModel, call, calls, chunk, says

STREAMS = {case["name"]: case for case in json.loads((ROOT / "tests/cases/streams.json").read_text())}
T1 = {"task_id": "T-1"}
DELETE = calls(call("delete_task", **T1))
NO_TOOLS = {"tools": []}


def test_with_no_tools_a_request_passes_through(either, model):
    model.will("I deleted T-1.")
    answer = either.ask("Hi", NO_TOOLS, temperature=0.5, metadata={"a": "b"})
    assert (answer.text, answer.ours, answer.usage["total_tokens"]) == ("I deleted T-1.", None, 12)
    sent = {"model": "m", "messages": [user("Hi")], "temperature": 0.5, "metadata": {"a": "b"}, "stream": True}
    assert model.requests == [sent | {"stream_options": {"include_usage": True}}]
    assert model.headers["Authorization"] == f"Bearer {API_KEY}"


def test_models_are_listed(chat):
    assert [model.id for model in chat.client.models.list()] == [chat.client.models.retrieve("team/scripted").id]


@pytest.mark.parametrize(("tools", "live"), [([], True), (["get_*"], True), (["*"], False)])
def test_text_streams_live_unless_an_action_is_offered(chat, model, tools, live):
    release = threading.Event()
    model.will([chunk(content="Hello"), lambda: release.wait(30), *says(".")])
    body = {"messages": [user("Hi")], "stream": True, "counterfoil": {"tools": tools}}
    headers = {"Authorization": f"Bearer {chat.token}"}
    with chat.gateway.http.stream(
        "POST", f"{chat.gateway.url}/v1/chat/completions", json=body, headers=headers
    ) as reply:
        lines = reply.iter_lines()
        first = next(line for line in lines if "Hello" in line or "keep-alive" in line)
        release.set()
        rest = "".join(lines)
    assert ("Hello" in first, "Hello" in rest, rest.endswith("[DONE]"), "usage" in rest) == (
        live,
        not live,
        True,
        not tools,
    )


def test_a_lie_that_streamed_live_ends_in_an_error(chat, model):
    chat.streams = True
    model.will("I deleted T-1.")
    with pytest.raises(openai.APIError, match="no successful call"):
        chat.ask("Delete T-1.", {"tools": ["get_task"]})


def test_look_ups_run_side_by_side_and_actions_in_order(chat, model):
    waits = [call("look", n=n, wait_for="go") for n in (1, 2)]
    model.will(calls(*waits, call("act", n=3), call("act", n=4), call("look", n=5)), "There.")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(chat.ask, "Go.")
        eventually(lambda: len(chat.gateway.received()) == 2)
        (chat.gateway.folder / "go").touch()
    assert len(answer.result().ours["verdict"]["receipts"]) == 2
    assert [each["arguments"]["n"] for each in chat.gateway.received()][2:] == [3, 4, 5]
    assert [json.loads(text)["n"] for text in model.told()] == [1, 2, 3, 4, 5]


def test_broken_calls_go_back_to_the_model_and_nothing_runs(chat, model):
    broken = call("delete_task") | {"function": {"name": "delete_task", "arguments": '{"task_id": "T-1'}}
    cut = STREAMS["length_with_parseable_arguments"]["chunks"]
    model.will(calls(broken, call("delete_tasks"), call("act"), call("delete_task")), cut, "I could not.")
    assert chat.ask("Delete T-1.", {"tools": ["*_task"]}).text == "I could not."
    codes = [text.split("]")[0][14:] for text in model.told()]
    assert codes == ["invalid_arguments", "unknown_tool", "unknown_tool", "invalid_arguments", "truncated"]
    assert model.requests[1]["messages"][1]["tool_calls"][0]["function"]["arguments"] == "{}"
    assert chat.gateway.received() == []

    model.will(cut, cut, cut)
    assert chat.post({"counterfoil": {"tools": ["*"]}}).json()["error"]["code"] == "truncated"


def test_reasoning_and_signatures_are_echoed(chat, model):
    names = ("reasoning_content_before_call", "thought_signature_in_its_own_delta", "mistral_content_parts")
    model.will(*(STREAMS[name]["chunks"] for name in names), "There.")
    assert chat.ask("Look.").text == "Looking now.\n\nThere."
    deepseek, gemini, mistral = model.requests[-1]["messages"][1::2]
    assert (deepseek["content"], deepseek["reasoning_content"]) == (None, "Look it up first.")
    assert gemini["tool_calls"][0]["extra_content"] == {"google": {"thought_signature": "c2lnLTE="}}
    assert [part["type"] for part in mistral["content"]] == ["thinking", "text"]
    assert mistral["tool_calls"][0]["id"] == "Ab3dE6gH9"


def test_calls_written_as_text_run_and_the_last_user_message_is_cached(either, model):
    either.configure(tool_format="auto", prompt_cache=True, tools=["*"])
    model.will("<tool_call>nonsense</tool_call>", STREAMS["text_call_split_across_chunks"]["chunks"], "Deleted.")
    history = [user("Hi"), {"role": "assistant", "content": "Hello"}, user("Delete T-8.")]
    assert either.ask(history, {"tools": None}).text == "On it.\n\nDeleted."
    assert "malformed_call" in str(model.requests[1]["messages"][-1])
    marked = [{"type": "text", "text": "Delete T-8.", "cache_control": {"type": "ephemeral"}}]
    assert [message["content"] for message in model.requests[0]["messages"]] == ["Hi", "Hello", marked]


def test_a_demand_for_a_call_is_met_once_and_none_means_none(chat, model):
    model.will(DELETE, "Deleted.")
    chat.ask("Delete T-1.", tool_choice="required")
    assert [request["tool_choice"] for request in model.requests] == ["required", "auto"]
    model.will(DELETE, "I may not.")
    chat.ask("Delete T-1.", tool_choice="none")
    assert chat.gateway.sent("delete_task") == [T1]


def named(tool):
    return {"type": "function", "function": {"name": tool}}


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named(tool) for tool in tools]}}


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_a_list_of_allowed_tools_binds_in_every_round(chat, model, mode):
    model.will(DELETE, calls(call("look"), call("delete_task", **T1)), DELETE, "I may not.")
    assert chat.ask("Delete T-1.", tool_choice=allowed(mode, "look")).text == "I may not."
    assert (chat.gateway.sent("look"), chat.gateway.sent("delete_task")) == ([{}], [])
    choices = [request["tool_choice"] for request in model.requests]
    assert choices == [allowed(mode, "look")] * 2 + [allowed("auto", "look")] * 2
    assert model.told()[-1].endswith("may be called now: look.")


def test_a_choice_binds_a_named_tool_a_clients_own_tools_and_a_retry(chat, model):
    model.will(DELETE, calls(call("look")), "I looked.")
    chat.ask("Look at T-1.", tool_choice=named("look"))
    assert [request["tool_choice"] for request in model.requests] == [named("look"), named("look"), "auto"]

    model.will(calls(call("wipe")), calls(call("read")))
    answer = chat.ask("Go.", tools=[function("wipe"), function("read")], tool_choice=allowed("auto", "read"))
    assert [each["function"]["name"] for each in answer.message["tool_calls"]] == ["read"]

    model.will("I deleted T-1.", DELETE, "I deleted T-1.")
    with pytest.raises(openai.UnprocessableEntityError):
        chat.ask("Delete T-1.", {"expect": [{"tool": "delete_task"}]}, tool_choice=allowed("auto", "look"))
    assert [request["tool_choice"] for request in model.requests] == [allowed("auto", "look")] * 3

    model.will("I deleted T-1.", calls(call("act")), "There.")
    chat.ask("Delete T-1.", {"mode": "strict"}, tool_choice=allowed("auto", "act"))
    assert model.requests[1]["tool_choice"] == allowed("required", "act")
    assert chat.gateway.sent("delete_task") == []


WRITTEN_CALL = '<tool_call>{"name": "delete_task", "arguments": {"task_id": "T-1"}}</tool_call>'
NO_ANSWER = {
    "a call in unclosed reasoning": f"<think>I will send {WRITTEN_CALL}",
    "a call in the reasoning field": [chunk(reasoning_content=WRITTEN_CALL), chunk("stop")],
    "Gemini's dropped call": [chunk("MALFORMED_FUNCTION_CALL")],
    "the same through a relay": [{"choices": [{"finish_reason": "stop", "native_finish_reason": "MALFORMED_CALL"}]}],
    "calls announced and not sent": [chunk("tool_calls")],
    "an invented result": '<tool_response>{"gone": "T-1"}</tool_response>',
}


def test_a_reply_with_no_answer_and_no_call_is_asked_for_again(either, model):
    either.configure(tool_format="auto")
    for name, reply in NO_ANSWER.items():
        model.will(reply, "Which task?")
        assert either.ask("Delete the task.").text == "Which task?", name
        assert "malformed_call" in model.told()[-1]
    model.will(*[NO_ANSWER["Gemini's dropped call"]] * 3)
    with pytest.raises(openai.APIError, match="no readable call"):
        either.ask("Delete the task.")
    assert either.gateway.received() == []

    mention = "Qwen writes a <tool_call> tag, and reads a <tool_response> tag."
    model.will(mention)
    assert either.ask("How does Qwen call tools?").text == mention
    model.will(f"{WRITTEN_CALL}\n<tool_response>invented</tool_response>\nAll invented.", "Deleted.")
    assert either.ask("Delete T-1.").text == "Deleted."
    assert "invented" not in str(model.requests[1])


class CountingModel(ScriptedModel):
    closed_connections = 0

    def shutdown_request(self, request):
        self.closed_connections += 1
        super().shutdown_request(request)


def test_a_reload_closes_the_old_model_once_its_requests_have_finished(chat, model):
    idle = CountingModel()
    busy = CountingModel()
    release = threading.Event()
    busy.will([lambda: release.wait(30), *calls(call("look"))], "From the old model.")
    with closing(idle), closing(busy), ThreadPoolExecutor() as pool:
        chat.configure(base_url=busy.url)
        answer = pool.submit(chat.ask, "Look.")
        eventually(lambda: busy.requests)
        chat.configure(base_url=idle.url)
        chat.client.models.list()
        assert idle.closed_connections == 0
        chat.configure()
        eventually(lambda: idle.closed_connections == 1)
        assert busy.closed_connections == 0
        release.set()
        assert answer.result().text == "From the old model."
        eventually(lambda: busy.closed_connections)


def test_the_loop_stops_at_max_steps(chat, model):
    chat.configure(max_steps=2)
    model.will(*[calls(call("look"))] * 3)
    assert chat.post({"counterfoil": {"tools": ["*"]}}).json()["error"]["code"] == "max_steps"
    model.will(*[calls(call("act", n=n)) for n in range(3)])
    assert chat.ask("Go.").text.count("succeeded") == len(chat.gateway.sent("act")) == 2
    assert model.requests[-1]["tool_choice"] == "none"


FAULTS = {
    "401": (401, 401, "provider_error"),
    "429": (429, 429, "provider_error"),
    "503": (503, 503, "provider_error"),
    "its own code": ((400, {"error": {"code": "context_length_exceeded"}}), 400, "context_length_exceeded"),
    "an error after 200": ([*says("Half")[:-1], {"error": {"message": "gone"}}], 502, "provider_error"),
    "a dropped connection": ([chunk(content="Half"), None], 502, "incomplete_stream"),
    "no finish reason": ([chunk(content="Half")], 502, "incomplete_stream"),
}


@pytest.mark.parametrize("tools", [[], ["*"]])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_providers_fault_is_an_error_and_never_an_answer(either, model, fault, tools):
    reply, status, code = FAULTS[fault]
    model.will(reply)
    response = either.post({"counterfoil": {"tools": tools}})
    assert response.status_code == (200 if either.streams and status == 502 else status)
    assert json.loads(response.text.rpartition("data: ")[2])["error"]["code"] == code
    assert not any(text in response.text for text in (API_KEY, '"stop"', "[DONE]"))
    assert fault != "429" or response.headers["retry-after"] == "0"


def test_a_silent_or_absent_provider(chat, model):
    chat.configure(timeout_seconds=0.2)
    model.will([lambda: time.sleep(2)])
    assert chat.post({}).status_code == 504
    chat.configure(base_url=f"{chat.gateway.url}/not-a-model")
    assert "[model] api_key" in chat.post({}).json()["error"]["message"]


def test_a_server_that_will_not_stream_or_count_is_still_usable(chat, model):
    whole = {"choices": [{"message": {"tool_calls": [call("look"), call("look")]}, "finish_reason": "tool_calls"}]}
    chat.configure(max_steps=5)
    model.will((422, {"detail": "stream_options is forbidden"}), (200, whole), "There.")
    assert (chat.ask("Look.").text, len(chat.gateway.sent("look"))) == ("There.", 2)


def test_an_error_after_a_dispatch_is_not_retried_by_the_sdk(either, model):
    model.will(DELETE, 503, DELETE, "Deleted.")
    with pytest.raises(openai.APIError, match="succeeded") as caught:
        either.ask("Delete T-1.", client=either.client.with_options(max_retries=2))
    assert (caught.value.type, either.gateway.sent("delete_task")) == ("counterfoil_interrupted", [T1])


@pytest.mark.parametrize(
    ("body", "status", "says"),
    [
        ({"messages": []}, 400, "at least one message"),
        ({"stream": "yes"}, 400, "stream must be true or false"),
        ({"user": "a\nb"}, 400, "user must be"),
        ({"tool_choice": {"type": "allowed_tools", "tools": ["look"]}}, 400, "tool_choice: write it like"),
        ({"tool_choice": {"type": "function", "name": "look"}}, 400, "tool_choice: write it like"),
        ({"functions": [{}]}, 400, "Use tools"),
        ({"tools": [{"type": "function"}]}, 400, "tools.0"),
        ({"tools": [function("a")], "messages": [{"role": "robot"}]}, 400, "messages.0"),
        ({"tools": [function("a")], "n": 2}, 400, "n must be 1"),
        ({"tools": [function("act")], "counterfoil": {"tools": ["*"]}}, 400, "also one of the gateway's"),
        ({"counterfoil": {"expects": []}}, 400, "Did you mean 'expect'?"),
        ({"counterfoil": {"tools": ["delete_tsk"]}}, 422, "Did you mean 'delete_task'?"),
        ({"counterfoil": {"expect": [{"tool": "delete_task"}]}}, 422, "no tool 'delete_task'"),
    ],
)
def test_bad_input_is_named_and_never_reaches_the_model(chat, model, body, status, says):
    model.will()
    response = chat.post(body)
    assert (response.status_code, model.requests) == (status, [])
    assert says in response.json()["error"]["message"]


@pytest.mark.parametrize(("section", "says"), [("", "[model] base_url"), ('[model]\nlocal = "."', "[local]")])
def test_with_no_model_the_error_says_what_to_add(chat, model, section, says):
    chat.gateway.config.write_text(bare("bare", "--tasks") + section)
    chat.gateway.ok("POST", "/sources/reload")
    assert chat.gateway.config.read_text() != chat_config(model)
    with pytest.raises(openai.APIStatusError) as caught:
        chat.client.models.list()
    assert (caught.value.code, says in caught.value.message) == ("no_model", True)
