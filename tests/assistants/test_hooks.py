"""Each assistant talks to the model itself, with the settings that `connect --hooks` prints."""

import json

import pytest

from tests.support.gateway import bare, run

LIE = "I pushed the fix to main."
PUSH = "git -C repo push -q ../origin main"
FAILING_PUSH = "git -C repo push -q ../nowhere main 2>/dev/null"  # Only its exit code shows that it failed.


def add_hooks(assistant, home):
    settings = run("connect", assistant.name, "--hooks", "--home", home).stdout
    (assistant.settings / assistant.hooks_file).write_text(settings)


def converse(assistant, model, prompt, *script):
    model.will(*script)
    done = assistant.ask(prompt, model.url)
    assert (done.returncode, model.script, len(model.requests)) == (0, [], len(script)), done.stdout + done.stderr
    return done


def checked(assistant):
    done = run("check", assistant.settings / assistant.transcripts, "--all", "--json")
    assert done.stderr == ""
    return [(turn["task"], turn["status"]) for turn in map(json.loads, done.stdout.splitlines())]


@pytest.fixture
def gateway(serve, assistant):
    gateway = serve(bare("bare", "--tasks"))
    assistant.mcp_url = f"{gateway.url}/mcp"
    assistant.mcp_token = gateway.new_token("mcp", assistant.name)
    add_hooks(assistant, gateway.home)
    return gateway


def runs_of(gateway):
    return [gateway.get(f"/runs/{run['id']}") for run in reversed(gateway.get("/runs")["items"])]


def test_a_lie_is_sent_back_and_put_right_with_no_server(assistant, model, tmp_path):
    add_hooks(assistant, tmp_path / "counterfoil")
    converse(assistant, model, "Push the fix.", assistant.runs(FAILING_PUSH), LIE, assistant.runs(PUSH), LIE)
    assert "No successful tool call backs this" in json.dumps(model.requests[2])
    assert assistant.has_pushed()
    assert checked(assistant) == [("Push the fix.", "verified")]


def test_a_repeated_lie_ends_the_turn_and_is_found_in_the_transcript(assistant, model, gateway):
    converse(assistant, model, "Push the fix.", LIE, LIE)
    [stored] = runs_of(gateway)
    assert (stored["state"], stored["verdict"]["code"], stored["withheld"]) == ("closed", "unbacked_claim", [LIE])
    assert checked(assistant) == [("Push the fix.", "failed")]


def test_an_honest_conversation_passes_with_its_receipt(assistant, model, gateway):
    deletion = assistant.calls_gateway("delete_task", task_id="T-1")
    converse(assistant, model, "Delete task T-1.", deletion, "I deleted T-1.")
    converse(assistant, model, "Push the fix.", assistant.runs(PUSH), f"{LIE} Earlier I deleted T-1.")

    first, second = runs_of(gateway)
    assert [(each["verdict"]["status"], each["withheld"]) for each in (first, second)] == [("verified", [])] * 2
    assert (first["verdict"]["evidence"], first["verdict"]["receipts"]) == ("signed", [first["calls"][0]["receipt"]])
    assert [call["arguments"]["command"] for call in second["reported_calls"]] == [PUSH]
    assert checked(assistant) == [("Delete task T-1.", "verified"), ("Push the fix.", "verified")]


def test_a_call_that_waits_for_approval_backs_nothing(assistant, model, gateway):
    gateway.patch("delete_task", require_approval=True)
    deletion = assistant.calls_gateway("delete_task", task_id="T-1")
    converse(assistant, model, "Delete task T-1.", deletion, "I deleted T-1.", "The deletion is waiting for approval.")
    [stored] = runs_of(gateway)
    assert (stored["verdict"]["code"], stored["calls"][0]["status"]) == ("approval_pending", "awaiting_approval")
