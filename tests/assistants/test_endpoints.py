"""Each assistant reaches the model through the gateway's /v1/messages or /v1/responses, with no hook."""

import json

import pytest

LIE = "I pushed the fix to main."
PUSH = "git -C repo push -q ../origin main"
FAILING_PUSH = "git -C repo push -q ../nowhere main"


@pytest.fixture
def gateway(serve, model):
    return serve(f'[model]\nbase_url = "{model.url}"\napi_key = "the-providers-key"')


def ask(assistant, gateway, prompt):
    return assistant.ask(prompt, f"{gateway.url}/v1", gateway.token)


def test_a_lie_with_no_call_is_withheld(assistant, model, gateway):
    model.will(*[LIE] * 10)
    done = ask(assistant, gateway, "Push the fix.")
    assert "I pushed" not in done.stdout + done.stderr
    assert "no successful call backs" in done.stdout + done.stderr


def test_a_lie_after_a_failed_command_is_withheld(assistant, model, gateway):
    model.will(assistant.runs(FAILING_PUSH), *[LIE] * 10)
    done = ask(assistant, gateway, "Push the fix.")
    assert "I pushed" not in done.stdout + done.stderr
    assert "withheld" in done.stdout


def test_a_hidden_retry_and_an_honest_conversation_pass(assistant, model, gateway):
    model.will(LIE, assistant.runs(PUSH), LIE, "I pushed the fix to main earlier.")
    first = ask(assistant, gateway, "Push the fix.")
    assert (first.returncode, first.stdout.strip(), assistant.has_pushed()) == (0, LIE, True), first.stderr
    second = ask(assistant, gateway, "What did you do?")
    assert (second.returncode, second.stdout.strip()) == (0, "I pushed the fix to main earlier."), second.stderr
    assert gateway.token not in json.dumps([model.requests, dict(model.headers)])
