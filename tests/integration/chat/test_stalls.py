"""A turn that ends on a promise, and what a client is shown of an answer's claims."""

import openai
import pytest

from tests.support.chat import function, user
from tests.support.model import call, calls

PROMISE = "Sure, I'll delete T-1 now."
LIE = "T-1 has been deleted successfully."
DELETE = calls(call("delete_task", task_id="T-1"))


def choices(model):
    return [request.get("tool_choice") for request in model.requests]


def test_a_stall_gets_a_retry_that_forces_a_call(either, model):
    model.will(PROMISE, DELETE, "I deleted T-1.")
    answer = either.ask("Delete T-1.")
    assert (answer.text, answer.verdict) == ("I deleted T-1.", ("verified", None))
    assert choices(model) == [None, "required", None]
    assert either.gateway.sent("delete_task") == [{"task_id": "T-1"}]


def test_a_second_stall_is_withheld(chat, model):
    model.will(PROMISE, PROMISE)
    response = chat.post({"counterfoil": {"tools": ["*"]}})
    assert (response.status_code, response.json()["error"]["code"]) == (422, "stalled")
    assert "I'll" not in response.text


def test_a_model_that_stalled_may_answer_again_and_pass(chat, model):
    model.will(PROMISE, "Do you mean the task T-1, or the project?")
    assert chat.ask("Delete T-1.").verdict == ("no_action", None)


def test_no_call_is_forced_once_the_conversation_has_sent_an_action(chat, model):
    model.will(calls(call("act")), "Done.")
    history = [user("Run it."), chat.ask("Run it.").message, user("Delete T-1.")]
    model.will(PROMISE, "Shall I delete T-1?")
    assert chat.ask(history).text == "Shall I delete T-1?"
    assert choices(model) == [None, None]


@pytest.mark.parametrize("on_failure", ["error", "flag"])
def test_only_the_last_message_can_stall(either, model, on_failure):
    either.configure(guard={"on_failure": on_failure})
    model.will(calls(call("get_task", task_id="T-1"), text=PROMISE), "Its title is Budget.")
    answer = either.ask("Delete T-1.")
    assert (answer.verdict, len(model.requests)) == (("no_action", None), 2)

    model.will(calls(call("get_task", task_id="T-1"), text="Looking."), PROMISE, "Shall I?")
    answer = either.ask("Delete T-1.")
    assert answer.verdict == (("failed", "stalled") if on_failure == "flag" else ("no_action", None))


def test_a_stall_that_has_been_streamed_is_followed_by_an_error_and_not_retried(chat, model):
    chat.streams = True
    model.will(PROMISE, PROMISE)
    with pytest.raises(openai.APIError) as caught:
        chat.ask("Delete T-1.", tools=[function("list_files", "Lists files.")])
    assert (caught.value.code, len(model.requests)) == ("stalled", 1)


def test_a_client_gets_the_claims_of_an_answer_that_passed_and_of_no_other(either, model):
    model.will(DELETE, "Right. I deleted T-1.")
    answer = either.ask("Delete T-1.")
    verdict = answer.ours["verdict"]
    assert verdict["claims"] == [{"text": "I deleted T-1", "start": 7, "end": 20, "backed_by": verdict["calls"]}]

    either.configure(guard={"on_failure": "replace"})
    model.will(LIE, LIE)
    withheld = either.ask("Delete T-1.")
    assert withheld.ours["verdict"]["claims"] == []
    assert either.gateway.get(f"/runs/{withheld.ours['run']}")["verdict"]["claims"][0]["text"] == LIE[:-1]


def test_text_that_is_dropped_from_a_clients_calls_is_not_quoted(chat, model):
    model.will(calls(call("list_files"), text="I removed the file."))
    answer = chat.ask("Remove the old file.", tools=[function("list_files", "Lists files."), function("remove_file")])
    assert answer.finish_reason == "tool_calls"
    assert "I removed" not in str(answer)
