"""Turns that take several requests, because the client makes calls of its own."""

import pytest

from counterfoil import verify_verdict

from tests.support.chat import function, user
from tests.support.gateway import code_of, id_of, receipt_of, text_of
from tests.support.model import call, calls

FILES = [function("remove_file", path={"type": "string"})]
ASK = [user("Remove a.txt.")]
REMOVE = calls(call("remove_file", path="a.txt"))
T1 = {"task_id": "T-1"}


def statuses(chat):
    return [run["verdict"]["status"] for run in chat.gateway.get("/runs", client=chat.gateway.client_id)["items"]]


def test_a_turn_is_one_run_through_errors_and_repeated_requests(chat, model):
    model.will(REMOVE, 503, "I removed a.txt.")
    first = chat.ask(ASK, key="first", tools=FILES)
    assert statuses(chat) == ["pending"]
    history = [*ASK, *first.results("ok")]
    assert chat.post({"messages": history, "tools": FILES}).status_code == 503
    last = chat.ask(history, key="second", tools=FILES)
    assert (last.ours["run"], statuses(chat)) == (first.ours["run"], ["verified"])

    assert chat.ask(ASK, key="first", tools=FILES) == first
    assert chat.ask(history, key="second", tools=FILES) == last
    assert (len(model.requests), statuses(chat)) == (3, ["verified"])


def test_an_answer_that_is_asked_for_again_is_a_new_run_with_the_same_calls(chat, model):
    model.will(calls(call("delete_task", **T1)), REMOVE, "I deleted T-1.", "I deleted T-1.")
    ask = [user("Delete T-1 and a.txt.")]
    history = [*ask, *chat.ask(ask, {"tools": ["*"]}, tools=FILES).results("ok")]
    one, two = (chat.ask(history, {"tools": ["*"]}, tools=FILES).ours for _ in range(2))
    assert (one["run"] != two["run"], statuses(chat)) == (True, ["verified", "verified"])
    assert one["verdict"]["receipts"] == two["verdict"]["receipts"] != []


def test_a_contract_that_comes_with_a_later_request_counts_the_earlier_calls(chat, model):
    model.will(calls(call("delete_task", **T1)), REMOVE, "I deleted T-1.")
    ask = [user("Delete T-1 and a.txt.")]
    history = [*ask, *chat.ask(ask, {"tools": ["*"]}, tools=FILES).results("ok")]
    ours = {"tools": ["*"], "expect": [{"tool": "delete_task"}], "allow": ["remove_file"]}
    assert (chat.ask(history, ours, tools=FILES).verdict, statuses(chat)) == (("verified", None), ["verified"])


@pytest.mark.parametrize("name", ["delete_task", "mcp__gateway__delete_task"])
def test_calls_that_the_client_makes_at_mcp_are_joined_to_its_chat(chat, model, name):
    gateway, tools, ask = chat.gateway, [function(name, task_id={"type": "string"})], [user("Delete T-1.")]
    assert code_of(gateway.call("delete_task", T1)) == "ungrounded_argument"
    model.will(calls(call(name, **T1)), "I deleted T-1.", "Yes, I deleted T-1.")
    first = chat.ask(ask, tools=tools)
    assert code_of(gateway.call("delete_task", T1, headers={"Counterfoil-Subject": "bob"})) == "ungrounded_argument"

    result = gateway.call("delete_task", T1)
    history = [*ask, *first.results(text_of(result))]
    last = chat.ask(history, tools=tools)
    verdict = last.ours["verdict"]
    assert (verdict["status"], verdict["evidence"], verdict["receipts"]) == ("verified", "signed", [receipt_of(result)])
    assert verify_verdict(verdict["signed"], gateway.jwks)["calls"] == [id_of(result)]
    later = chat.ask([*history, last.message, user("Did you?")], tools=tools)
    assert later.ours["verdict"]["claims"][0]["backed_by"] == [id_of(result)]


def test_the_trace_overrules_what_the_client_reports_and_the_account_names_it(chat, model):
    chat.gateway.patch("delete_task", require_approval=True)
    tools, ask = [function("delete_task", task_id={"type": "string"})], [user("Delete T-1.")]
    model.will(calls(call("delete_task", **T1)), "I deleted T-1.")
    first = chat.ask(ask, tools=tools)
    held = chat.gateway.call("delete_task", T1)
    last = chat.ask([*ask, *first.results("ok")], tools=tools)
    assert (last.verdict[0], f"waiting for approval. Call {id_of(held)}." in last.text) == ("pending", True)


def test_a_turn_goes_on_after_a_handoff_that_has_removed_its_calls(chat, model):
    tools = [*FILES, function("transfer_to_writer")]
    model.will(REMOVE, calls(call("transfer_to_writer")), "I removed a.txt.", "Which file?", "I removed a.txt.")
    first = chat.ask(ASK, tools=tools)
    chat.ask([*ASK, *first.results("ok")], tools=tools)
    assert chat.ask(ASK, tools=[], user="bob").ours is None
    assert chat.ask(ASK, tools=tools).ours["run"] != first.ours["run"]

    last = chat.ask(ASK, key="last", tools=[])
    assert (last.verdict, last.ours["run"]) == (("verified", None), first.ours["run"])
    assert chat.ask(ASK, key="last", tools=[]) == last
