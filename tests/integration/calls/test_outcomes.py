"""The three outcomes, judged by the source's own log."""

from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from counterfoil import verify_receipt

from tests.support.gateway import bare, code_of, eventually, id_of, key, receipt_of, text_of, within


@pytest.fixture(scope="module")
def shared(serve_shared):
    return serve_shared(bare())


@pytest.fixture
def gateway(shared):
    eventually(lambda: shared.source("bare")["state"] == "up")
    (shared.folder / "bare.log").unlink(missing_ok=True)
    yield shared
    shared.ok("DELETE", "/tools/act/overrides")


def claims_of(gateway, receipt):
    return verify_receipt(receipt, gateway.jwks, any_outcome=True)


def latest(gateway):
    return gateway.get("/traces", limit=1)["items"][0]


@pytest.mark.parametrize(
    ("arguments", "outcome", "code"),
    [
        ({"n": 1}, "succeeded", None),
        ({"reply": {"content": [{"type": "text", "text": "no"}], "isError": True}}, "failed", None),
        ({"rpc_error": -32602}, "failed", None),
        ({"rpc_error": -32603}, "unknown", "outcome_unknown"),
        ({"reply": {"content": "not a list"}}, "unknown", "outcome_unknown"),
        ({"reply": "not an object"}, "unknown", "outcome_unknown"),
        ({"die": True}, "unknown", "outcome_unknown"),
    ],
)
def test_every_dispatch_gets_one_receipt_with_its_outcome(gateway, arguments, outcome, code):
    result = gateway.call("act", arguments)
    claims, trace = claims_of(gateway, receipt_of(result)), gateway.trace(result)
    assert (claims["outcome"], trace["status"], code_of(result), trace["code"]) == (outcome, outcome, code, code)
    assert (claims["jti"], trace["receipt"]) == (id_of(result), receipt_of(result))
    assert result["isError"] == (outcome != "succeeded")
    assert (claims["result_sha256"] is None) == (outcome == "unknown")
    eventually(lambda: not gateway.call("look")["isError"])
    assert [call["arguments"] for call in gateway.received() if call["tool"] == "act"] == [arguments]


@pytest.mark.parametrize(
    ("text", "outcome", "code"),
    [('{"ok": false}', "failed", None), ("Error: 504 Gateway Timeout", "unknown", "outcome_unknown")],
)
def test_a_failure_in_the_body_reaches_the_caller_as_an_error(gateway, text, outcome, code):
    run_id = gateway.open_run()
    result = gateway.call("act", {"spell": list(text)}, meta=within(run_id) | key(text))
    assert (text_of(result), result["isError"], code_of(result)) == (text, True, code)
    assert verify_receipt(receipt_of(result), gateway.jwks, result=result, any_outcome=True)["outcome"] == outcome
    assert gateway.call("act", {"spell": list(text)}, meta=key(text))["content"] == result["content"]
    assert gateway.finish(run_id)["status"] == {"failed": "no_action", "unknown": "unknown"}[outcome]
    assert not gateway.call("look", {"spell": list(text)})["isError"]


def test_failed_if_decides_what_the_body_means(gateway):
    gateway.patch("act", failed_if="result.rows == `0`")
    results = [gateway.call("act", {"spell": list(text)}) for text in ('{"rows": 0}', '{"rows": 1, "error": "late"}')]
    assert [gateway.trace(result)["status"] for result in results] == ["failed", "succeeded"]


def test_a_timeout_is_unknown_and_tells_the_model_not_to_resend(gateway):
    gateway.patch("act", timeout_seconds=0.2)
    result = gateway.call("act", {"wait_for": "never"})
    assert claims_of(gateway, receipt_of(result))["outcome"] == "unknown"
    assert "do not send it again" in text_of(result)
    assert len(eventually(gateway.received)) == 1


def test_the_intent_is_stored_first_and_a_caller_who_hangs_up_loses_nothing(gateway):
    with pytest.raises(httpx2.ReadTimeout):
        gateway.call("act", {"wait_for": "hung-up"}, timeout=0.5)
    eventually(gateway.received)
    assert latest(gateway)["status"] == "running"
    (gateway.folder / "hung-up").touch()
    assert claims_of(gateway, eventually(lambda: latest(gateway)["receipt"]))["outcome"] == "succeeded"


def test_refusals_are_traced_and_never_sent(gateway):
    gateway.patch("act", rate_limit="1/hour")
    assert not gateway.call("act")["isError"]
    limited = gateway.call("act")
    assert not gateway.call("act", token=gateway.new_token("mcp"))["isError"]
    gateway.patch("act", enabled=False)
    for result, code in ((limited, "rate_limited"), (gateway.call("act"), "tool_disabled")):
        trace = gateway.trace(result)
        assert (code_of(result), trace["code"], trace["status"]) == (code, code, "refused")
        assert result["isError"]
        assert not receipt_of(result)
    assert len(gateway.received()) == 2


def test_a_shown_receipt_still_verifies_against_the_result(gateway):
    gateway.patch("act", show_receipt=True)
    result = gateway.call("act", {"n": 2})
    assert id_of(result) in result["content"][-1]["text"]
    assert verify_receipt(receipt_of(result), gateway.jwks, arguments={"n": 2}, result=result)["sub"] == "agent"


def test_without_storage_an_action_is_not_sent_but_a_look_up_is_answered(gateway):
    with gateway.database_locked():
        refused, looked = gateway.call("act"), gateway.call("look")
    assert (code_of(refused), code_of(looked)) == ("storage_unavailable", None)
    assert [call["tool"] for call in gateway.received()] == ["look"]
    eventually(lambda: gateway.api("GET", f"/traces/{id_of(looked)}").is_success)
    assert gateway.trace(refused)["status"] == "refused"


def test_an_outcome_that_cannot_be_stored_yet_is_kept(gateway):
    with ThreadPoolExecutor() as pool:
        calling = pool.submit(gateway.call, "act", {"wait_for": "locked"})
        eventually(gateway.received)
        with gateway.database_locked():
            (gateway.folder / "locked").touch()
            assert code_of(gateway.call("act", {"n": 3})) == "storage_unavailable"
            assert not calling.done()
        assert gateway.trace(calling.result())["receipt"] == receipt_of(calling.result())
    assert claims_of(gateway, receipt_of(calling.result()))["outcome"] == "succeeded"
