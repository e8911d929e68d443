"""A chat turn that a crash cut short runs only what has not run, judged by the source's own log."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from tests.support.chat import Chat, chat_config
from tests.support.crashes.dying import restart_to_die_answering
from tests.support.gateway import eventually
from tests.support.model import ScriptedModel, call, calls

IDS = {
    "empty": ["", "", ""],
    "repeated": ["a", "a", "a"],
    "key-like": ["0.1", "{run}/0.0", "0.1"],
    "unique": ["a", "b", "c"],
}


@pytest.fixture(scope="module")
def model():
    with closing(ScriptedModel()) as scripted:
        yield scripted


@pytest.fixture(scope="module")
def tasks_gateway(serve_shared, model):
    return serve_shared(chat_config(model))


def test_after_sigkill_only_what_had_not_run_is_run(tasks, model):
    """Eight turns die together, each with one call done, one in flight and one to go."""
    gateway, turns = tasks, [(ids, streams) for ids in IDS for streams in (False, True)]
    seen = {}

    def reply(request):
        name, *_ = request["messages"][0]["content"].split()
        if len(request["messages"]) > 1:
            seen[name] = request["messages"]
            return "I could not tell."
        [(run,)] = gateway.sql("SELECT run FROM turns WHERE key = ?", name)
        first, second, third = (each.format(run=run) for each in IDS[name.partition("/")[0]])
        return calls(
            call("act", first, of=name), call("act", second, of=name, wait_for="go"), call("act", third, of=name, n=3)
        )

    def ask(turn):
        name = f"{turn[0]}/{turn[1]}"
        return Chat(gateway, model, turn[1]).ask(f"{name} go", key=name)

    model.will(*[reply] * 16)
    with ThreadPoolExecutor(8) as pool:
        dying = [pool.submit(ask, turn) for turn in turns]
        eventually(lambda: len(gateway.sent("act")) == 16)
        gateway.restart(signal.SIGKILL)
        assert all(future.exception() for future in dying)
        answers = list(pool.map(ask, turns))

    sent = [json.dumps(arguments) for arguments in gateway.sent("act")]
    assert len(sent) == len(set(sent)) == 24
    assert {(answer.verdict[0], len(answer.ours["verdict"]["receipts"])) for answer in answers} == {("unknown", 3)}
    assert len(seen) == len(turns)
    for name, (_, asked, *results) in seen.items():
        ids = [each["id"] for each in asked["tool_calls"]]
        assert [result["tool_call_id"] for result in results] == ids
        assert len(set(ids) - {""}) == 3
        assert ["outcome_unknown" in result["content"] for result in results] == [False, True, False]
        assert ids == IDS["unique"] or not name.startswith("unique")
    assert len(seen) == 8


def takes_two_steps(request):
    """After the second, the first is no longer the client's latest action, so it would not count as a duplicate."""
    made = sum(message["role"] == "tool" for message in request["messages"])
    return calls(call("act", step=made)) if made < 2 else "These are my last words."


def test_with_no_key_a_turn_whose_reply_dies_with_the_gateway_is_not_run_again(tasks, model):
    model.will(*[takes_two_steps] * 6)
    restart_to_die_answering(tasks)
    chat = Chat(tasks, model)
    with pytest.raises(openai.APIConnectionError):
        chat.ask("Go.")
    tasks.restart(signal.SIGKILL)
    assert chat.ask("Go.").text == "These are my last words."
    assert tasks.sent("act") == [{"step": 0}, {"step": 1}]


def test_with_no_key_a_retry_on_another_node_waits_for_the_dead_ones_lease(serve, postgres, model):
    config, url = chat_config(model) + "[server]\nlease_seconds = 3\n", postgres.new_database()
    first = serve(config, database_url=url)
    second = serve(config, database_url=url, env={"COUNTERFOIL_KEYS_FILE": str(first.home / "keys.json")})
    first.client_id = second.client_id = "agent"

    def kill(_):
        first.stop(signal.SIGKILL)
        return 500

    model.will(takes_two_steps, takes_two_steps, kill, *[takes_two_steps] * 3)
    with pytest.raises(openai.APIConnectionError):
        Chat(first, model).ask("Go.")
    assert Chat(second, model).ask("Go.").verdict == ("verified", None)
    assert (first.sent("act"), second.sent("act")) == ([{"step": 0}, {"step": 1}], [])
