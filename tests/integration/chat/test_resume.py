"""A repeated request runs only what has not run, judged by the source's own log."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from counterfoil.home import Home
from counterfoil.receipts.keys import Keys

from tests.support.chat import user
from tests.support.model import call, calls

T1, T2 = {"task_id": "T-1"}, {"task_id": "T-2"}
DELETE = calls(call("delete_task", **T1))


def test_after_a_providers_error_the_turn_resumes_and_then_replays(either, model):
    model.will(calls(call("get_task", **T1), call("delete_task", **T1)), 500, "Deleted.")
    with pytest.raises(openai.APIError, match="Idempotency-Key"):
        either.ask("Delete T-1.", key="k")
    resumed = either.ask("Delete T-1.", key="k")
    either.streams = not either.streams
    replayed = either.ask("Delete T-1.", key="k")
    assert (resumed.text, resumed.ours, resumed.usage["total_tokens"]) == (replayed.text, replayed.ours, 24)
    assert (len(model.requests), len(either.gateway.received())) == (3, 2)
    with pytest.raises(openai.ConflictError, match="another request"):
        either.ask("Delete T-2.", key="k")


def test_one_twin_is_approved_and_the_other_denied(either, model):
    gateway = either.gateway
    gateway.patch("delete_task", require_approval=True)
    same_id = [call("delete_task", "same", **arguments) for arguments in (T1, T2, T1)]
    model.will(calls(*same_id), "Both have been deleted.", "I deleted T-1. T-2 was denied.")
    for _ in range(2):
        waiting = either.ask("Delete T-1 and T-2.", key="k")
        assert (waiting.verdict, "waiting for approval" in waiting.text) == (("pending", "unbacked_claim"), True)
    first, second = waiting.ours["verdict"]["calls"]
    gateway.ok("POST", f"/calls/{first}/approve")
    gateway.ok("POST", f"/calls/{second}/deny")
    gateway.sql("UPDATE runs SET active_at = datetime(active_at, '-2 hours')")

    done = either.ask("Delete T-1 and T-2.", key="k")
    assert (done.text, done.ours["run"]) == ("I deleted T-1. T-2 was denied.", waiting.ours["run"])
    assert ["approval_denied" in text for text in model.told()] == [False, True, False]
    assert (gateway.sent("delete_task"), gateway.get("/traces", status="awaiting_approval")["items"]) == ([T1], [])


def test_a_later_turn_gets_an_approved_calls_outcome_and_does_not_ask_again(chat, model):
    chat.gateway.patch("delete_task", require_approval=True)
    model.will(DELETE, "It is waiting for approval.", DELETE, "I deleted T-1.")
    waiting = chat.ask("Delete T-1.")
    assert (waiting.text, waiting.verdict) == ("It is waiting for approval.", ("pending", "approval_pending"))
    chat.gateway.ok("POST", f"/calls/{waiting.ours['verdict']['calls'][0]}/approve")
    assert chat.ask("And now, T-1?").verdict == ("verified", None)
    assert chat.gateway.sent("delete_task") == [T1]


def test_copies_of_a_request_that_race_share_one_turn(chat, model):
    model.will(DELETE, "Deleted.")
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda _: chat.ask("Delete T-1.", key="k"), range(6)))
    assert len({answer.ours["run"] for answer in answers}) == len(chat.gateway.sent("delete_task")) == 1


def test_with_no_key_a_timed_out_request_resumes_and_a_deliberate_one_runs(chat, model):
    slow = calls(call("act", wait_for="go"))
    model.will(slow, "There.", slow, "Again.")
    with pytest.raises(openai.APITimeoutError):
        chat.ask("Go.", timeout=1.5)
    (chat.gateway.folder / "go").touch()
    assert (chat.ask("Go.").text, len(chat.gateway.sent("act"))) == ("There.", 1)
    again = [user("Go."), {"role": "assistant", "content": "There."}, user("Go.")]
    assert (chat.ask(again).text, len(chat.gateway.sent("act"))) == ("Again.", 2)


def test_a_refused_answer_does_not_use_up_its_key(chat, model):
    model.will("Deleted.", "Deleted.", DELETE, "Deleted.")
    with pytest.raises(openai.UnprocessableEntityError):
        chat.ask("Delete T-1.", key="k")
    assert chat.ask("Delete T-1.", key="k").verdict == ("verified", None)


@pytest.mark.parametrize("damage", ["format", "garbled", "expired", "ambiguous"])
def test_an_unknown_or_ambiguous_checkpoint_fails_before_any_dispatch(chat, model, damage):
    gateway, keys = chat.gateway, Keys(Home(chat.gateway.home))
    model.will(calls(call("act", n=1), call("act", n=2)), 500, calls(call("act", n=3)))
    with pytest.raises(openai.BadRequestError):
        chat.ask("Go.", key=damage)
    [(stored,)] = gateway.sql("SELECT checkpoint FROM turns WHERE key = ?", damage)
    checkpoint = keys.decrypt(stored)
    checkpoint["rounds"][0]["steps"][1] |= {"key": checkpoint["rounds"][0]["steps"][0]["key"], "result": None}
    column, value = {
        "format": ("format", 99),
        "garbled": ("checkpoint", stored[:-9]),
        "expired": ("checkpoint", None),
        "ambiguous": ("checkpoint", keys.encrypt(checkpoint)),
    }[damage]
    gateway.sql(f"UPDATE turns SET {column} = ? WHERE key = ?", value, damage)
    with pytest.raises(openai.ConflictError) as caught:
        chat.ask("Go.", key=damage)
    assert (caught.value.code, len(gateway.sent("act")), len(model.requests)) == ("invalid_checkpoint", 2, 2)


def test_a_turn_that_acted_and_was_never_answered_is_remembered(chat, model):
    model.will(DELETE, 500, "Yes, I deleted T-1.")
    with pytest.raises(openai.BadRequestError):
        chat.ask("Delete T-1.")
    assert chat.ask([user("Delete T-1."), user("Did it work?")]).text == "Yes, I deleted T-1."


def test_a_denial_is_not_asked_for_again(chat, model):
    chat.gateway.patch("delete_task", require_approval=True)
    model.will(DELETE, "It is waiting for approval.", "It was denied.", DELETE)
    ours = {"expect": [{"tool": "delete_task"}]}
    waiting = chat.ask("Delete T-1.", ours, key="k")
    chat.gateway.ok("POST", f"/calls/{waiting.ours['verdict']['calls'][0]}/deny")
    with pytest.raises(openai.UnprocessableEntityError, match="denied"):
        chat.ask("Delete T-1.", ours, key="k")
    assert (waiting.text, len(model.requests)) == ("It is waiting for approval.", 3)
