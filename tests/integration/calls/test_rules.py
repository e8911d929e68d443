"""Rules on a real gateway. Whether a call ran is judged by what its source received."""

from contextlib import closing

import pytest

from tests.support.chat import chat_config, user
from tests.support.gateway import code_of, id_of, text_of
from tests.support.model import ScriptedModel, call, calls
from tests.support.rest import RestApi, body, document, parameter

REFUND = {"type": "object", "properties": {"amount": {"type": "number"}, "password": {"type": "string"}}}
DOCUMENT = document(
    {
        "/refunds": {"post": {"operationId": "refund", "requestBody": body(REFUND)}},
        "/files/{name}": {"get": {"operationId": "read_file", "parameters": [parameter("name")]}},
    }
)
POLICIES = """
[[tools."*".rules]]
when = "arguments.amount > 1000"
then = "deny"

[[tools."*".rules]]
when = "subject == 'intern'"
then = "approve"

[[tools."*".rules]]
when = "arguments.name.endsWith('.env')"
then = "deny"
reason = "Those hold secrets."

[tools.refund]
rename = { amount = "sum" }
repeat = "allow"
rules = [{ when = "arguments.amount > 100", then = "approve", reason = "Large refunds need a second look." }]
"""
INTERN = {"headers": {"Counterfoil-Subject": "intern"}}


@pytest.fixture(scope="module")
def served(serve_shared):
    with closing(RestApi()) as api:
        api.fixed["/openapi.json"] = (200, DOCUMENT)
        yield serve_shared(f'[sources.shop]\nopenapi = "{api.url}/openapi.json"\n{POLICIES}'), api


@pytest.fixture
def gateway(served):
    gateway, api = served
    gateway.shop = api
    api.will()
    yield gateway
    gateway.ok("DELETE", "/tools/refund/overrides")


def rule_in(gateway, result):
    step = [step for step in gateway.trace(result)["steps"] if step["step"] == "rule"][-1]
    return step["layer"], step["number"], step["then"]


def test_a_refund_is_sent_held_or_denied_by_its_amount(gateway):
    sent, held, denied, unclear = [
        gateway.call("refund", each) for each in ({"sum": 9}, {"sum": 101}, {"sum": 1001}, {})
    ]
    assert [code_of(each) for each in (sent, held, denied, unclear)] == [
        None,
        "approval_pending",
        *["denied_by_rule"] * 2,
    ]
    assert (rule_in(gateway, held), rule_in(gateway, denied)) == (
        ("tools.refund", "1", "approve"),
        ("tools.*", "1", "deny"),
    )
    assert ("Large refunds need" in text_of(held), "Give sum and call again" in text_of(unclear)) == (True, True)
    assert len(gateway.shop.received) == 1

    assert gateway.ok("POST", f"/calls/{id_of(held)}/approve", {})["status"] == "succeeded"
    assert gateway.shop.received[1].body == b'{"amount":101}'


def test_a_look_up_can_be_denied_but_is_never_held(gateway):
    denied = gateway.call("read_file", {"name": "prod.env"}, **INTERN)
    assert (code_of(denied), "Those hold secrets." in text_of(denied)) == ("denied_by_rule", True)
    assert code_of(gateway.call("read_file", {"name": "a.txt"}, **INTERN)) is None
    assert gateway.shop.requests == ["GET /files/a.txt"]


def test_an_override_adds_rules_and_lifts_none(gateway):
    held = gateway.call("refund", {"sum": 500})
    rules = [{"when": "arguments.amount == 500", "then": "deny"}, {"when": "true", "then": "allow"}]
    tool = gateway.patch("refund", rules=rules)
    assert [rule["layer"] for rule in tool["rules_by_layer"]] == [*["tools.*"] * 2, "tools.refund", *["override"] * 2]
    assert code_of(gateway.call("refund", {"sum": 200})) == "approval_pending"

    assert gateway.api("POST", f"/calls/{id_of(held)}/approve", {}).json()["code"] == "denied_by_rule"
    assert (rule_in(gateway, held), gateway.shop.received) == (("override", "1", "deny"), [])
    assert gateway.patch("refund", rules=[])["overridden"] == []


@pytest.mark.parametrize(
    ("when", "cause"), [("arguments.sum > 1", "so write 'amount'"), ("arguments.amount >> 1", "column 19")]
)
def test_a_faulty_rule_is_not_saved(gateway, when, cause):
    refused = gateway.api("PATCH", "/tools/refund", {"rules": [{"when": when, "then": "deny"}]})
    assert (refused.status_code, cause in refused.text) == (422, True)
    assert gateway.get("/tools/refund")["overridden"] == []


def test_watch_sends_the_call_and_notes_the_rule(gateway):
    gateway.patch("refund", watch=True)
    for amount, code in ((500, "approval_pending"), (5000, "denied_by_rule")):
        trace = gateway.trace(gateway.call("refund", {"sum": amount}))
        assert trace["status"] == "succeeded"
        assert [step["code"] for step in trace["steps"] if step["step"] == "watch"] == [code]


def test_a_dry_run_says_what_a_rule_would_have_done(gateway):
    made = [gateway.call("refund", {"sum": amount, "password": "hunter2-long"}) for amount in (5, 50, 500, 5000)]

    def dry_run(when):
        tried = gateway.ok("POST", "/tools/refund/dry-run", {"rules": [{"when": when, "then": "deny"}], "limit": 4})
        return [(each["id"], each["outcome"]) for each in tried["items"]]

    ids = [id_of(each) for each in reversed(made)]
    assert dry_run("arguments.amount == 50") == list(zip(ids, ["deny", "approve", "deny"], strict=False))
    assert {outcome for _, outcome in dry_run("arguments.password.startsWith('h')")} == {"unknown"}
    shown = gateway.cli("tools", "dry-run", "refund", "--when", "arguments.amount < 9", "--limit", "4")
    assert "Of 4 calls: 2 denied, 1 held, 1 passed, 0 unknown." in shown.stderr
    assert "Of 1 call: 1 denied," in gateway.cli("tools", "dry-run", "refund", "--limit", "1").stderr
    assert gateway.api("POST", "/tools/refund/dry-run", {}, token=gateway.new_token("tools:write")).status_code == 403
    assert (gateway.get("/tools/refund")["overridden"], len(gateway.shop.received)) == ([], 2)


def test_a_reload_with_a_misspelt_argument_in_a_glob_changes_nothing(gateway):
    before = gateway.config.read_text()
    gateway.config.write_text(before.replace("arguments.amount > 1000", "arguments.amout > 1000"))
    refused = gateway.api("POST", "/sources/reload")
    gateway.config.write_text(before)
    assert "Did you mean 'amount'" in refused.text
    assert code_of(gateway.call("refund", {"sum": 5000})) == "denied_by_rule"


PYTHON_TOOL = """
import counterfoil

@counterfoil.tool(rules=[{"when": "arguments.branch == 'main' && arguments.remote == 'origin'", "then": "deny"}])
def push(branch: str, remote: str) -> str:
    return "Pushed."
"""
RESHAPED = """
[sources.git]
python = "git_tools.py"

[tools.push]
rename = { branch = "ref" }
fixed = { remote = "origin" }
rules = [{ when = "true", then = "allow" }]
"""


def test_a_decorators_rule_holds_in_chat_and_through_call_tool(serve):
    with closing(ScriptedModel()) as model:
        gateway = serve(RESHAPED + chat_config(model), files={"git_tools.py": PYTHON_TOOL})
        model.will(calls(call("push", ref="main")), calls(call("push", ref="fix")), "I pushed fix.")
        request = {"model": "scripted", "messages": [user("Push.")], "counterfoil": {"tools": ["push"]}}
        gateway.request("POST", "/v1/chat/completions", request, token=gateway.new_token("chat mcp"))
    assert [each["code"] for each in gateway.get("/traces", tool="push")["items"]] == [None, "denied_by_rule"]

    gateway.ok("POST", "/clients", {"name": "searcher", "scope": "mcp", "tool_search": True})
    wrapped = {"name": "push", "arguments": {"ref": "main"}}
    assert code_of(gateway.call("call_tool", wrapped, token=gateway.new_token("mcp", "searcher"))) == "denied_by_rule"
