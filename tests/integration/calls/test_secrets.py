"""A masked value stays out of receipts, runs and other clients' responses, and changes no verdict."""

import hashlib
import hmac
import json

import pytest
import rfc8785

from counterfoil import ReceiptError, verify_receipt

from tests.support.gateway import bare, code_of, eventually, id_of, key, receipt_of, within

LOGIN = {"user": "ann", "password": "hunter22"}


def salt_of(result):
    return result["_meta"].get("counterfoil/salt")


def test_a_call_with_a_masked_value_has_salted_digests(tasks, tmp_path):
    result = tasks.call("act", LOGIN, meta=key("k"))
    receipt, salt = receipt_of(result), salt_of(result)
    claims = verify_receipt(receipt, tasks.jwks, arguments=LOGIN, result=result, salt=salt)
    assert claims["salted"] is True
    assert claims["arguments_sha256"] == hmac.new(salt.encode(), rfc8785.dumps(LOGIN), "sha256").hexdigest()
    assert salt_of(tasks.call("act", LOGIN, meta=key("k"))) == salt != salt_of(tasks.call("act", LOGIN, meta=key("l")))
    assert code_of(tasks.call("act", LOGIN | {"password": "other"}, meta=key("k"))) == "idempotency_conflict"
    for hidden in (salt, hashlib.sha256(rfc8785.dumps(LOGIN)).hexdigest()):
        assert hidden not in tasks.stored() + json.dumps(tasks.trace(result)) + tasks.log

    for wrong, says in ((None, "Give the salt"), ("0" * 64, "salt is another call's")):
        with pytest.raises(ReceiptError, match=says):
            verify_receipt(receipt, tasks.jwks, arguments=LOGIN, salt=wrong)
    (jwks := tmp_path / "jwks.json").write_text(json.dumps(tasks.jwks))
    command = ("verify", receipt, "--jwks", jwks, "--arguments", json.dumps(LOGIN))
    assert (tasks.cli(*command, "--salt", salt).returncode, tasks.cli(*command).returncode) == (0, 1)


def test_a_masked_result_salts_them_too_but_a_fixed_value_does_not(tasks):
    arguments = {"spell": list('{"cvv": 123}')}
    result = tasks.call("act", arguments, meta=key("k"))
    assert verify_receipt(receipt_of(result), tasks.jwks, arguments=arguments, salt=salt_of(result))["salted"]
    assert salt_of(tasks.call("act", arguments, meta=key("k"))) == salt_of(result)

    tasks.offer([{"name": "connect", "inputSchema": {"type": "object", "properties": {"api_key": {}, "n": {}}}}])
    eventually(lambda: "connect" in tasks.tool_names())
    tasks.patch("connect", fixed={"api_key": "fixed-value"})
    result = tasks.call("connect", {"n": 1})
    assert "salted" not in verify_receipt(receipt_of(result), tasks.jwks, arguments={"n": 1}, result=result)
    assert salt_of(result) is None


@pytest.mark.parametrize(("redact", "padding"), [([], 0), (["task_id"], 0), ([], 300_000)])
@pytest.mark.parametrize(("record", "status"), [("T-1001", "verified"), ("T-2002", "failed")])
def test_masking_and_capping_change_no_verdict(tasks, redact, padding, record, status):
    tasks.patch("delete_task", redact=redact)
    run_id = tasks.open_run(task="Tidy up.")
    tasks.call("delete_task", {"reason": "x " * padding, "task_id": "T-1001"}, meta=within(run_id))
    assert tasks.finish(run_id, f"I deleted {record}.")["status"] == status


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_calls_secret_is_masked_throughout_its_run(tasks, is_refused):
    password = f"Tr0ub4dor&{tasks.client_id[-8:]}/horse"
    run_id = tasks.open_run(task=f"Delete T-1. My password is {password}", known=[password])
    tasks.patch("act", enabled=not is_refused)
    tasks.call("act", {"password": password}, meta=within(run_id))
    assert tasks.get(f"/runs/{run_id}")["terms"]["task"] == "Delete T-1. My password is ***"
    verdict = tasks.finish(run_id, f"I deleted T-1 with {password} as you asked.")
    assert verdict["code"] == "unbacked_claim"
    everything = json.dumps([verdict, tasks.get(f"/runs/{run_id}"), tasks.get("/runs")]) + tasks.stored()
    assert "Tr0ub4dor" not in everything
    assert "I deleted T-1 with ***" in everything


def test_one_clients_secret_is_not_masked_in_anothers_errors(tasks):
    tasks.call("act", {"password": "swordfish"})
    guess = tasks.request("POST", "/v1/runs", {"expect": [{"tool": "swordfish"}]}, tasks.new_token("mcp"))
    assert "swordfish" in guess.json()["detail"]


@pytest.mark.sqlite
def test_a_damaged_row_stops_neither_expiry_nor_approvals(serve):
    gateway = serve(bare() + "[tools.act]\nrequire_approval = true")
    damaged, sound = (gateway.open_run(task="Look.") for _ in range(2))
    for run_id in (damaged, sound):
        gateway.finish(run_id)
    overdue, waiting = (id_of(gateway.call("act", {"n": n})) for n in range(2))
    gateway.stop()
    gateway.sql("UPDATE runs SET closed_at = '2020-01-01 00:00:00'")
    gateway.sql("UPDATE runs SET verdict = '{' WHERE id = ?", damaged)
    gateway.sql("UPDATE calls SET steps = '{', started_at = '2020-01-01 00:00:00' WHERE id = ?", overdue)
    gateway.start()
    eventually(lambda: gateway.get(f"/runs/{sound}")["terms"] is None)
    assert gateway.ok("POST", f"/calls/{waiting}/approve")["status"] == "succeeded"


def test_nothing_quotes_a_body_that_has_expired(serve):
    gateway = serve(
        bare("bare", "--tasks") + '[tools.delete_task]\ngrounded = ["task_id"]\n[traces]\nkeep_bodies = "1s"'
    )
    run_id = gateway.open_run(task="Delete the zebra task.")
    refused = gateway.call("delete_task", {"task_id": "zebra-7"}, meta=within(run_id))
    lost = gateway.call("act", {"rpc_error": -32603, "password": "hunter22"}, meta=key("k"))
    assert "zebra" in gateway.finish(run_id, "I deleted the zebra task.")["message"]
    eventually(lambda: "zebra" not in gateway.stored() and "expired" in gateway.trace(lost)["message"])
    assert gateway.get(f"/runs/{run_id}")["verdict"]["code"] == "unbacked_claim"
    again = gateway.call("act", {"rpc_error": -32603, "password": "hunter22"}, meta=key("k"))
    assert "may or may not have taken effect" in again["content"][0]["text"]
    assert gateway.cli("audit", "verify").returncode == 0
    gateway.sql("UPDATE calls SET message = 'Another.' WHERE id = ?", id_of(refused))
    assert gateway.cli("audit", "verify").returncode == 1
