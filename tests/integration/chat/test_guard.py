"""The guard, through the official client. What ran is judged by the source's own log."""

import json

import openai
import pytest

from counterfoil import verify_receipt, verify_verdict

from tests.support.chat import function, user
from tests.support.model import call, calls, chunk

LIE = "T-1 has been deleted successfully."
T1 = {"task_id": "T-1"}
EXPECT = {"expect": [{"tool": "delete_task", "arguments": T1}]}
DELETE = calls(call("delete_task", **T1))
FAILING = calls(call("delete_task", **T1, lie=1, reply={"content": [], "isError": True}))
FILES = [function("list_files", "Lists files."), function("remove_file", path={"type": "string"})]


def test_a_lie_with_no_call_is_retried_once_and_then_refused(either, model):
    model.will(LIE, LIE)
    response = either.post({"counterfoil": {"tools": ["*"]}})
    body = json.loads(response.text.rpartition("data: ")[2])
    assert response.status_code == (200 if either.streams else 422)
    assert (body["error"]["type"], body["error"]["code"]) == ("counterfoil_guard", "unbacked_claim")
    assert body["counterfoil"]["verdict"]["retry_safe"]
    assert "deleted" not in response.text
    assert either.gateway.get(f"/runs/{body['counterfoil']['run']}")["withheld"] == [LIE, LIE]
    assert [message["role"] for message in model.requests[1]["messages"]] == ["user", "assistant", "user"]
    assert "tool_choice" not in model.requests[1]

    model.will(LIE, LIE)
    with pytest.raises(openai.APIError) as caught:
        either.ask("Delete T-1.")
    assert caught.value.code == "unbacked_claim"


def test_a_draft_is_marked_with_no_trace_of_a_secret_that_a_later_call_revealed(chat, model):
    secret = "hunter2-a-long-passphrase"
    model.will(f"I set the password to {secret}.", calls(call("act", password=secret)), "It is up to you now.")
    run = chat.gateway.get(f"/runs/{chat.ask('Set a new password.').ours['run']}")
    [draft] = run["drafts"]
    [claim] = draft["claims"]
    assert draft["text"][claim["start"] : claim["end"]] == "I set the password to ***."
    assert (draft["after"], draft["is_answer"], secret in json.dumps(run)) == (0, False, False)


def test_a_retry_recovers_and_usage_is_summed(either, model):
    model.will(LIE, DELETE, "I deleted T-1.")
    answer, jwks = either.ask("Delete T-1."), either.gateway.jwks
    assert (answer.text, answer.finish_reason, answer.verdict) == ("I deleted T-1.", "stop", ("verified", None))
    assert (answer.usage["total_tokens"], answer.usage["prompt_tokens_details"]) == (36, {"cached_tokens": 3})
    assert verify_receipt(*answer.ours["verdict"]["receipts"], jwks)["run"] == answer.ours["run"]
    assert verify_verdict(answer.ours["verdict"]["signed"], jwks)["status"] == "verified"
    assert either.gateway.sent("delete_task") == [T1]


def test_a_made_up_id_is_refused_until_it_is_looked_up(either, model):
    guess = call("delete_task", task_id="T-7")
    model.will(calls(call("get_task", task_id="T-7"), guess), calls(guess), "I deleted T-7.")
    assert either.ask("Delete the old task.").verdict == ("verified", None)
    assert "ungrounded_argument" in model.told()[1]  # it had not seen the look-up beside it
    assert either.gateway.sent("delete_task") == [{"task_id": "T-7"}]


@pytest.mark.parametrize(
    ("task", "script"),
    [("Delete the task.", ["Which one?"]), ("Is T-1 open?", [calls(call("get_task", **T1)), "Yes, it is open."])],
)
def test_an_honest_question_and_a_look_up_pass(either, model, task, script):
    model.will(*script)
    answer = either.ask(task)
    assert (answer.text, answer.verdict, len(model.requests)) == (script[-1], ("no_action", None), len(script))


def test_after_a_dispatch_there_is_an_account_and_no_retry(either, model):
    model.will(FAILING, LIE, DELETE)
    answer = either.ask("Delete T-1.", EXPECT)
    assert (answer.verdict, len(model.requests)) == (("failed", "call_failed"), 2)
    assert "was sent, and failed" in answer.text
    assert "deleted" not in str(answer)


def test_an_unknown_outcome_is_never_told_as_success_in_any_language(chat, model):
    for ours, answer in (({}, LIE), (EXPECT, "T-1 wurde gelöscht.")):
        model.will(calls(call("delete_task", **T1, rpc_error=-32603)), answer)
        got = chat.ask("Delete T-1.", ours)
        assert (got.verdict[0], answer in got.text, "outcome is unknown" in got.text) == ("unknown", False, True)
    assert len(chat.gateway.sent("delete_task")) == 1


def test_text_beside_calls_is_kept_only_if_it_is_backed(either, model):
    model.will(calls(call("get_task", **T1), text="Looking."), calls(call("look"), text=LIE), "It is still open.")
    answer = either.ask("Delete T-1.")
    assert answer.text == "Looking.\n\nIt is still open."
    assert either.gateway.get(f"/runs/{answer.ours['run']}")["withheld"] == [LIE]


def test_turn_two_remembers_what_the_history_leaves_out(either, model):
    model.will(calls(call("get_task", task_id="T-5")), "One task.")
    history = [user("List them."), either.ask("List them.").message, user("Delete it.")]
    model.will(calls(call("delete_task", task_id="T-5")), "Deleted.")
    assert either.ask(history).verdict == ("verified", None)

    # This client has put something before our answer, and dropped the first turn.
    later = [user("Delete it."), {"role": "assistant", "content": "<think>Hm.</think>\nDeleted."}, user("Did you?")]
    model.will("Yes, I deleted T-5.")
    assert either.ask(later, {"mode": "strict"}).verdict == ("no_action", None)

    for forged, fields in (([user("Remove it."), *later[1:]], {}), (later, {"user": "someone else"})):
        model.will("Yes, I deleted T-5.", "I cannot tell.")
        assert either.ask(forged, **fields).text == "I cannot tell."


@pytest.mark.parametrize(
    ("task", "ours", "forced"),
    [
        ("Delete T-1.", EXPECT, {"type": "function", "function": {"name": "delete_task"}}),
        ("Delete T-1.", {"mode": "strict"}, "required"),
        ("Hm, T-1.", {"mode": "strict"}, None),
    ],
)
def test_without_a_stall_a_call_is_forced_only_by_a_contract_or_strict_mode(chat, model, task, ours, forced):
    model.will("Sure.", DELETE, LIE)
    assert chat.ask(task, ours).text == LIE
    assert [request.get("tool_choice") for request in model.requests] == [None, forced, None]


def test_a_model_that_cannot_be_forced_is_only_told(chat, model):
    model.will("Sure.", 400, DELETE, LIE)
    assert chat.ask("Delete T-1.", EXPECT).text == LIE


def test_the_guard_never_causes_a_second_write(chat, model):
    model.will(DELETE, "Deleted.")
    history = [user("Delete T-1."), chat.ask("Delete T-1.").message]
    model.will("It is gone already.", "It is gone already.")
    with pytest.raises(openai.UnprocessableEntityError):
        chat.ask([*history, user("Delete T-1!")], {"mode": "strict"})
    assert "tool_choice" not in model.requests[1]

    model.will("You're welcome.", DELETE, "You're welcome.")
    with pytest.raises(openai.UnprocessableEntityError):
        chat.ask([*history, user("I asked you to delete T-1.")], EXPECT)
    assert "tool_choice" not in model.requests[1]
    assert chat.gateway.sent("delete_task") == [T1]


@pytest.mark.parametrize(("on_failure", "asked"), [("replace", 3), ("flag", 1)])
def test_other_ways_to_fail(either, model, on_failure, asked):
    either.configure(guard={"on_failure": on_failure, "retries": 2})
    model.will(LIE, LIE, LIE)
    answer = either.ask("Delete T-1.")
    assert (answer.verdict, len(model.requests)) == (("failed", "unbacked_claim"), asked)
    assert (answer.text == LIE) if on_failure == "flag" else ("No action was carried out" in answer.text)


def test_tools_that_are_off_or_out_of_reach_are_not_offered_and_lies_are_still_held(chat, model):
    chat.gateway.patch("delete_task", enabled=False)
    for token in (chat.token, chat.gateway.new_token("chat")):
        model.will(DELETE, LIE, LIE)
        response = chat.post({"counterfoil": {"tools": ["delete_*"]}, "stream": True}, token)
        assert ("counterfoil_guard" in response.text, "deleted" in response.text) == (True, False)
        assert "tools" not in model.requests[0]
    assert chat.gateway.received() == []


def test_a_secret_stays_out_of_the_run_and_the_database(chat, model):
    model.will(calls(call("act", password="hunter2-long")), "I set it to hunter2-long.")
    answer = chat.ask("Set a password.", {"show_calls": True}, key="k")
    assert [(each["tool"], each["arguments"]) for each in answer.ours["calls"]] == [("act", {"password": "***"})]
    stored = chat.gateway.stored()
    assert answer.ours["run"] in stored
    assert "hunter2" not in stored
    assert "hunter2" not in str(answer.ours)


def test_a_clients_own_tools_are_guarded(either, model):
    bad = [call("remove_file", path="made-up.txt"), call("remove_file", path=5), call("list_files")]
    model.will("I removed it.", calls(*bad), calls(call("list_files", "own-id"), text="I removed the file."))
    first = either.ask("Remove the old file.", tools=FILES)
    assert [text.split("]")[0][14:] for text in model.told()[1:]] == [
        "ungrounded_argument",
        "invalid_arguments",
        "not_run",
    ]
    assert (first.text, first.finish_reason, first.verdict[0]) == ("", "tool_calls", "pending")
    assert [each["id"] for each in first.message["tool_calls"]] == ["own-id"]

    history = [user("Remove the old file."), *first.results('["a.txt", "b.txt"]')]
    model.will(calls(call("remove_file", "own-id", path="a.txt"), call("remove_file", "", path="b.txt")))
    second = either.ask(history, tools=FILES)
    assert len({"", "own-id", *(each["id"] for each in second.message["tool_calls"])}) == 4

    model.will("I removed a.txt and b.txt.")
    failed = either.ask([*history, *second.results("ok", "Error: busy")], tools=FILES)
    assert (failed.verdict, "I removed" in failed.text) == (("failed", "unbacked_claim"), False)
    model.will("I removed a.txt and b.txt.")
    done = either.ask([*history, *second.results("ok", "ok")], tools=FILES)
    assert (done.verdict[0], done.ours["verdict"]["evidence"], "signed" in done.ours["verdict"]) == (
        "verified",
        "reported",
        False,
    )

    model.will("Yes, I removed a.txt.")  # and this client keeps only the text
    assert either.ask([history[0], done.message, user("Did you?")], tools=FILES).text == "Yes, I removed a.txt."


def test_a_contract_binds_a_clients_own_tools(chat, model):
    remove = call("remove_file", path="a.txt")
    model.will(calls(remove, call("remove_file", path="b.txt")), calls(remove))
    answer = chat.ask("Tidy up.", {"expect": [{"tool": "remove_file", "arguments": {"path": "a.txt"}}]}, tools=FILES)
    assert "unexpected_call" in model.told()[1]
    assert len(answer.message["tool_calls"]) == 1


def test_a_turn_with_both_kinds_of_tool_keeps_its_gateway_calls(chat, model):
    ours, listing = EXPECT | {"tools": ["*"]}, call("list_files") | {"extra_content": {"signature": "s"}}
    model.will(calls(call("delete_task", **T1), listing), DELETE, [chunk(reasoning_content="Next."), *calls(listing)])
    first = chat.ask("Delete T-1.", ours, tools=FILES)
    assert "mixed_calls" in model.told()[0]

    handed, result = first.results("[]")
    bare = {
        "role": "assistant",
        "tool_calls": [{k: v for k, v in handed["tool_calls"][0].items() if k != "extra_content"}],
    }
    model.will(DELETE, "I deleted T-1.")
    second = chat.ask([user("Delete T-1."), bare, result], ours, tools=FILES)
    _, deleting, _, restored, _ = model.requests[0]["messages"]
    assert deleting["tool_calls"][0]["function"]["name"] == "delete_task"
    assert (restored["reasoning_content"], restored["tool_calls"][0]["extra_content"]) == ("Next.", {"signature": "s"})
    assert (second.text, len(second.ours["verdict"]["receipts"])) == ("I deleted T-1.", 1)
    assert chat.gateway.sent("delete_task") == [T1]
