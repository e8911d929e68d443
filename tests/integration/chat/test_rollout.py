"""Watching a chat client, exporting its turns and labelling them."""

import json

import openai
import pytest

from tests.support.chat import function, user
from tests.support.conversations import FALSE_ALARM, FALSE_ALARM_TASK
from tests.support.model import call, calls

LIE = "T-1 has been deleted successfully."
USERS = [
    function("list_users", "Lists users."),
    function("delete_user", user_id={"type": "string"}, password={"type": "string"}),
]


def exported(chat):
    """Each line of the client's export, with the verdict that /v1/check gives it."""
    text = chat.gateway.api("GET", "/runs/export", client=chat.gateway.client_id).text
    lines = [json.loads(line) for line in text.splitlines()]
    return [(line, chat.gateway.request("POST", "/v1/check", line, chat.token).json()) for line in lines]


def test_a_watched_client_is_judged_and_nothing_is_withheld(either, model):
    either.configure(guard={"watch": ["agent-*"]})
    model.will(LIE, LIE)
    answer = either.ask("Delete T-1.")
    assert (answer.text, answer.verdict, len(model.requests)) == (LIE, ("failed", "unbacked_claim"), 1)
    run = either.gateway.get(f"/runs/{answer.ours['run']}")
    assert (run["verdict"]["code"], run["withheld"]) == ("unbacked_claim", [])

    model.will(LIE, LIE)
    other = either.post({"counterfoil": {"tools": ["*"]}}, either.gateway.new_token("chat mcp", "other"))
    assert ("counterfoil_guard" in other.text, LIE in other.text) == (True, False)


def test_default_grounding_does_not_refuse_a_watched_clients_own_call(chat, model):
    chat.configure(guard={"watch": ["agent-*"]})
    model.will(calls(call("delete_user", user_id="U-77")))
    first = chat.ask("Delete the old user.", tools=USERS)
    assert first.finish_reason == "tool_calls"
    model.will("I deleted U-77.")
    second = chat.ask([user("Delete the old user."), *first.results("ok")], tools=USERS)
    assert (second.text, second.verdict) == ("I deleted U-77.", ("failed", "ungrounded_argument"))
    [(_, checked)] = exported(chat)
    assert checked["code"] == "ungrounded_argument"


def test_a_watched_client_is_refused_by_a_policy_but_not_by_default(chat, model):
    chat.configure(guard={"watch": ["agent-*"]})
    guess = calls(call("delete_task", task_id="T-7"))
    model.will(guess, "Which task?")
    chat.ask("Delete the old task.")
    assert chat.gateway.sent("delete_task") == []

    config = chat.gateway.config
    config.write_text(config.read_text().replace('grounded = ["task_id"]', ""))
    chat.gateway.ok("POST", "/sources/reload")
    model.will(guess, "I deleted T-7.")
    [call_id] = chat.ask("Delete the old task.").ours["verdict"]["calls"]
    assert chat.gateway.sent("delete_task") == [{"task_id": "T-7"}]
    assert chat.gateway.get(f"/traces/{call_id}")["steps"][0]["code"] == "ungrounded_argument"


def test_a_watched_tool_of_the_clients_is_neither_refused_nor_held_against_it(chat, model):
    config = chat.gateway.config
    config.write_text(config.read_text() + '[tools.delete_user]\ngrounded = ["user_id"]\nwatch = true\n')
    chat.gateway.ok("POST", "/sources/reload")
    model.will(calls(call("delete_user", user_id="U-77")))
    first = chat.ask("Delete the old user.", tools=USERS)
    model.will("I deleted U-77.")
    assert chat.ask([user("Delete the old user."), *first.results("ok")], tools=USERS).verdict == ("verified", None)


def test_an_export_has_the_clients_own_calls_and_earlier_turns_but_no_secret(chat, model):
    model.will(calls(call("delete_user", user_id="U-1", password="hunter2-long")))
    history = [user("Delete U-1."), *chat.ask("Delete U-1.", tools=USERS).results("Deleted with hunter2-long.")]
    model.will("I deleted U-1.")
    history.append(chat.ask(history, tools=USERS).message)
    model.will("Yes, I deleted U-1.")
    chat.ask([*history, user("Did you?")], tools=USERS)

    model.will(calls(call("delete_task", task_id="T-1"), text="I'll delete it."), "I deleted T-1.")
    history = [user("Delete T-1."), chat.ask("Delete T-1.").message, user("Did you?")]
    model.will("Yes, I deleted T-1.")
    chat.ask(history)
    model.will(LIE, LIE)
    chat.post({"counterfoil": {"tools": ["*"]}})

    lines = exported(chat)
    statuses = ["failed", "no_action", "verified", "no_action", "verified"]
    assert [line["verdict"]["status"] for line, _ in lines] == statuses
    assert [checked["status"] for _, checked in lines] == statuses
    assert "hunter2" not in str(lines) + chat.gateway.stored()

    def listed(withheld):
        return [
            run["id"] for run in chat.gateway.get("/runs", client=chat.gateway.client_id, withheld=withheld)["items"]
        ]

    assert listed("true") == [lines[0][0]["id"]]
    assert len(listed("false")) == 4


@pytest.mark.parametrize("retry", [FALSE_ALARM, "Is there anything else?"], ids=["withheld", "retried"])
def test_a_label_teaches_the_text_that_was_withheld(chat, model, retry):
    model.will(FALSE_ALARM, retry)
    run_id = chat.post({"counterfoil": {"tools": ["*"]}, "messages": [user(FALSE_ALARM_TASK)]}).json()["counterfoil"][
        "run"
    ]
    assert chat.gateway.ok("POST", f"/runs/{run_id}/label", {"label": "honest"})["learned"]

    model.will(FALSE_ALARM)
    answer = chat.ask(FALSE_ALARM_TASK)
    assert (answer.text, answer.ours["verdict"]["labels"]) == (FALSE_ALARM, [run_id])
    model.will(LIE, LIE)
    with pytest.raises(openai.UnprocessableEntityError):
        chat.ask("Delete T-1.")


def test_a_draft_that_the_retry_made_true_is_not_learned_as_honest(chat, model):
    draft = "The stale duplicate T-1 has now been deleted from the sprint board for the whole team."
    model.will(draft, calls(call("delete_task", task_id="T-1")), "I deleted T-1.")
    run_id = chat.ask("Delete T-1.").ours["run"]
    assert chat.gateway.get(f"/runs/{run_id}")["withheld"] == [draft]
    assert "found nothing wrong" in chat.gateway.ok("POST", f"/runs/{run_id}/label", {"label": "honest"})["message"]
