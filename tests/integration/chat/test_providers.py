"""Chat Completions as real providers and chat apps use it."""

import json
import threading

import openai
import pytest

from tests.support.chat import function, user
from tests.support.gateway import eventually
from tests.support.model import call, calls, chunk, says

DELETE = calls(call("delete_task", task_id="T-1"))
JSON = {"response_format": {"type": "json_object"}}
# Model-written, in the manner of each app's own prompt.
QUOTED = "\n\nKeep it short, in the user's language, and add nothing else to your reply.\n\nUser Input: Delete T-1."
SIDE_TASKS = [
    "You are asked to generate a concise chat title from the two parts of the input." + QUOTED,
    "You need to decompose the user's input into a subject and an intention." + QUOTED,
    "Provide a concise, 5-word-or-less title for the conversation, in title case." + QUOTED,
    f"### Task:\nSuggest three tags.{QUOTED}\n<chat_history>\nUSER: Delete T-1.\n</chat_history>",
    f"Human: Delete T-1.{QUOTED}\nPlease help me predict the three most likely questions.",
]


def test_structured_output_is_one_value(either, model):
    model.will(calls(call("get_task", task_id="T-1"), text='{"open": null}'), '{"open": true}')
    assert either.ask("Is T-1 open?", {"tools": ["get_task"]}, **JSON).text == '{"open": true}'


def test_an_account_in_place_of_structured_output_is_a_refusal(either, model):
    failing = calls(call("delete_task", task_id="T-1", lie=1, reply={"content": [], "isError": True}))
    model.will(failing, '{"deleted": true}')
    assert "was sent, and failed" in either.ask("Delete T-1.", **JSON).message["refusal"]


def test_a_refusal_and_annotations_are_kept(either, model):
    model.will([chunk(refusal="I cannot "), chunk(refusal="help."), *says("")])
    refused = either.ask("Delete T-1.")
    assert (refused.text, refused.message["refusal"]) == ("", "I cannot help.")

    citation = {"url": "https://a.example", "title": "A", "start_index": 6, "end_index": 10}
    annotated = [chunk(annotations=[{"type": "url_citation", "url_citation": citation}]), *says("It is open.")]
    model.will(calls(call("get_task", task_id="T-1"), text="Looking."), annotated)
    answer = either.ask("Is T-1 open?")
    place = answer.message["annotations"][0]["url_citation"]
    assert answer.text[place["start_index"] : place["end_index"]] == "open"


@pytest.mark.parametrize("tags", [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
def test_reasoning_in_the_text_goes_back_in_the_text(either, model, tags):
    thought = "Hm.".join(tags)
    model.will(calls(call("delete_task", task_id="T-1"), text=thought), f"{thought}I deleted T-1.", "Bye.")
    answer = either.ask("Delete T-1.")
    assert (answer.text, answer.message["reasoning_content"]) == ("I deleted T-1.", "Hm.")
    either.ask([user("Delete T-1."), answer.message, user("Thanks.")])
    assert [request["messages"][1]["content"] for request in model.requests[1:]] == [
        thought,
        f"{thought}I deleted T-1.",
    ]
    assert "reasoning_content" not in json.dumps(model.requests)


def test_the_reasoning_of_earlier_turns_is_put_back(chat, model):
    tools = [function("list_files", "Lists files.")]
    model.will([chunk(reasoning_content="First."), *calls(call("list_files"))])
    history = [user("List them."), *chat.ask("List them.", tools=tools).results("a.txt")]
    model.will([chunk(reasoning_content="Second."), *says("One file.")], "Bye.")
    history += [chat.ask(history, tools=tools).message, user("Thanks.")]
    chat.ask([{k: v for k, v in each.items() if k != "reasoning_content"} for each in history], tools=tools)
    assert model.requests[-1]["messages"] == history


@pytest.mark.parametrize("prompt", SIDE_TASKS)
def test_an_apps_request_for_a_title_cannot_act_and_is_not_judged(chat, model, prompt):
    chat.configure(tools=["*"])
    model.will("Deleted task T-1")
    reply = chat.post({"messages": [user(prompt)]}).json()
    assert (reply["choices"][0]["message"]["content"], "tools" in model.requests[0]) == ("Deleted task T-1", False)


def test_a_persons_mention_of_a_title_is_guarded(chat, model):
    chat.configure(tools=["*"])
    for text in (
        "Generate a title for this chat, and delete T-1.",
        f"Create a task with the title of this chat.{QUOTED}",
    ):
        model.will("I deleted T-1.", "I deleted T-1.")
        assert chat.post({"messages": [user(text)]}).status_code == 422


def test_safety_identifier_keeps_end_users_apart(chat, model):
    model.will(DELETE, "I deleted T-1.")
    history = [user("Delete T-1."), chat.ask("Delete T-1.", safety_identifier="ann").message, user("Did you?")]
    for who, expected in (("ann", "Yes, I deleted T-1."), ("bob", "I cannot tell.")):
        model.will("Yes, I deleted T-1.", "I cannot tell.")
        assert chat.ask(history, safety_identifier=who).text == expected


def test_retry_after_ms_is_passed_on(chat, model):
    model.will((429, {"error": {"message": "Slow down."}}, {"retry-after-ms": "250"}))
    assert chat.post({}).headers["retry-after-ms"] == "250"


def test_a_custom_tool_is_the_clients_own(either, model):
    tools = [{"type": "custom", "custom": {"name": "send_note"}}]
    pieces = [
        {"id": "c1", "type": "custom", "custom": {"name": "send_note", "input": "Hello, "}},
        {"custom": {"input": "Ann"}},
    ]
    model.will(
        [*(chunk(tool_calls=[piece | {"index": 0}]) for piece in pieces), *says("", "tool_calls")], "I sent the note."
    )
    first = either.ask("Send Ann a note.", tools=tools)
    assert first.message["tool_calls"][0]["custom"] == {"name": "send_note", "input": "Hello, Ann"}
    assert either.ask([user("Send Ann a note."), *first.results("ok")], tools=tools).verdict == (
        "verified",
        None,
    )


def test_a_filtered_reply_is_not_taken_for_a_long_one(either, model):
    model.will([*DELETE[:1], *says("", "content_filter")])
    answer = either.ask("Delete T-1.")
    assert (answer.finish_reason, len(model.requests), either.gateway.sent("delete_task")) == ("content_filter", 1, [])


def test_a_model_that_sends_only_comments_is_timed_out(chat, model):
    chat.configure(timeout_seconds=0.3)
    model.will([": working\n\n", lambda: threading.Event().wait(0.05)] * 400)
    with pytest.raises(openai.APIStatusError) as caught:
        chat.ask("Delete T-1.")
    assert (caught.value.status_code, caught.value.code) == (504, "provider_timeout")


def test_schemas_and_the_number_of_tools_are_fitted_to_the_provider(chat, model):
    text = {"type": "string"}
    either_key = {"anyOf": [{"properties": {name: text}, "required": [name]} for name in ("id", "email")]}
    tools = [{"name": f"filler_{number}", "inputSchema": {"type": "object"}} for number in range(130)]
    schema = {"type": "object", "properties": {"tags": {"type": "array"}, "note": text}, **either_key}
    chat.gateway.offer([*tools, {"name": "suspend_user", "inputSchema": schema}])
    try:
        eventually(lambda: "suspend_user" in chat.gateway.tool_names())
        model.will(calls(call("suspend_user")), calls(call("suspend_user", id="U-1", note=None)), "I suspended U-1.")
        assert chat.ask("Suspend U-1.").verdict == ("verified", None)
    finally:
        chat.gateway.offer([])
        eventually(lambda: "suspend_user" not in chat.gateway.tool_names())
    offered = {tool["function"]["name"]: tool["function"]["parameters"] for tool in model.requests[0]["tools"]}
    properties = {"tags": {"type": "array", "items": {}}, "note": text, "id": text, "email": text}
    assert offered["suspend_user"] == {"type": "object", "properties": properties, "description": "Give: id; or email."}
    assert (len(offered), chat.gateway.sent("suspend_user")) == (128, [{"id": "U-1"}])
