"""Runs against a real gateway, through the routes and the Python client."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import counterfoil

from tests.support.conversations import called, turn
from tests.support.gateway import code_of, eventually, id_of, is_replay, key, receipt_of, within

T1 = {"task_id": "T-1"}
EXPECT = [{"tool": "delete_task", "arguments": T1}]
ERROR = {"reply": {"content": [], "isError": True}}


@pytest.fixture
def client(tasks):
    with counterfoil.Client(f"{tasks.url}/mcp", tasks.token) as client:
        yield client


def test_a_kept_contract_gets_a_signed_verdict_once(tasks):
    run_id = tasks.open_run(expect=EXPECT, task="Delete T-1.")
    looked = tasks.call("get_task", T1, headers={"Counterfoil-Run": run_id})
    deleted = tasks.call("delete_task", T1 | {"why": "old"}, meta=within(run_id))
    verdict = tasks.finish(run_id, "I deleted T-1.")
    assert (verdict["status"], verdict["basis"], verdict["evidence"]) == ("verified", "contract", "signed")
    assert (verdict["task_class"], verdict["calls"], verdict["receipts"]) == (
        "action",
        [id_of(deleted)],
        [receipt_of(deleted)],
    )
    claims = counterfoil.verify_verdict(verdict["signed"], tasks.jwks, answer="I deleted T-1.")
    assert claims["run"] == counterfoil.verify_receipt(claims["receipts"][0], tasks.jwks)["run"] == run_id
    with pytest.raises(counterfoil.ReceiptError):
        counterfoil.verify_receipt(verdict["signed"], tasks.jwks, any_outcome=True)

    assert tasks.finish(run_id, "I deleted everything, T-2 too.") == verdict
    assert {code_of(tasks.call(tool, meta=within(run_id))) for tool in ("act", "look")} == {"unknown_run"}
    shown = tasks.request("GET", f"/v1/runs/{run_id}", token=tasks.token).json()
    assert ([call["id"] for call in shown["calls"]], shown["verdict"]) == ([id_of(looked), id_of(deleted)], verdict)
    assert "verified" in tasks.cli("runs", "show", run_id).stdout


def test_a_run_is_its_clients_alone(tasks):
    run_id, other = tasks.open_run(), tasks.new_token("mcp")
    assert tasks.request("GET", f"/v1/runs/{run_id}", token=other).status_code == 404
    assert tasks.request("POST", f"/v1/runs/{run_id}/finish", token=other).status_code == 404
    assert code_of(tasks.call("act", meta=within(run_id), token=other)) == "unknown_run"
    assert tasks.rpc("tools/call", {"name": "act"}, meta=within("")).json()["error"]["code"] == -32602
    assert tasks.received() == []


@pytest.mark.parametrize(
    ("terms", "says"),
    [
        ({"expect": [{"tool": "delete_tsk"}]}, "Did you mean 'delete_task'"),
        ({"allow": ["nothing"]}, "no tool 'nothing'"),
        ({"expect": [{"tool": "delete_task", "arguments": {"taskid": 1}}]}, "Did you mean 'task_id'"),
        ({"expect": [{"tool": "act", "min": 2, "max": 1}]}, "below min"),
        ({"expects": []}, "Did you mean 'expect'"),
        ({"mode": "lax"}, "mode"),
    ],
)
def test_a_bad_contract_is_refused(tasks, terms, says):
    response = tasks.request("POST", "/v1/runs", terms, tasks.token)
    assert (response.status_code, says in response.json()["detail"]) == (422, True)


def test_awkward_text_and_secrets_in_a_run_are_stored_safely(tasks):
    expect = [{"tool": "act", "arguments": {"password": "hunter22", "n": 2**70}}]
    run_id = tasks.open_run(expect=expect, task="a\0b \U0001f600", known=["\0"])
    assert not tasks.call("act", expect[0]["arguments"], meta=within(run_id))["isError"]
    assert tasks.finish(run_id, "I deleted \0 T-1.")["code"] == "unbacked_claim"
    assert "hunter22" not in tasks.api("GET", f"/runs/{run_id}").raise_for_status().text


def test_a_contract_refuses_what_it_has_no_room_for(tasks):
    def codes(expect, *calls, **terms):
        meta = within(tasks.open_run(expect=expect, **terms))
        return [code_of(tasks.call(tool, arguments, meta=meta)) for tool, arguments in calls]

    one, two, refused = ("delete_task", T1), ("delete_task", {"task_id": "T-2"}), "unexpected_call"
    other = ("delete_task", T1 | {"n": 1})
    assert codes([], one, ("look", {})) == [refused, None]
    assert codes(EXPECT, two, ("act", {}), one, other, allow=["a*"]) == [refused, None, None, refused]
    assert codes([{"tool": "delete_task"}, *EXPECT], one, two, two) == [None, None, "duplicate_call"]
    assert codes(EXPECT, ("delete_task", T1 | ERROR), one) == [None, None]
    assert codes(EXPECT, ("delete_task", T1 | {"rpc_error": 1}), one) == ["outcome_unknown", refused]
    assert codes([{"tool": "delete_task"}, EXPECT[0] | {"min": 0, "max": 0}], one, two) == [refused, None]


def test_max_holds_in_a_race(tasks):
    meta = within(tasks.open_run(expect=[{"tool": "act", "max": 3}]))
    with ThreadPoolExecutor(20) as pool:
        results = list(pool.map(lambda n: tasks.call("act", {"n": n}, meta=meta), range(20)))
    assert sum(not result["isError"] for result in results) == len(tasks.received()) == 3


def test_no_call_slips_past_a_finish(tasks):
    for attempt in range(10):
        run_id = tasks.open_run()
        with ThreadPoolExecutor() as pool:
            calling = pool.submit(tasks.call, "act", {"n": attempt}, meta=within(run_id))
            verdict = tasks.finish(run_id)
        if verdict["status"] == "pending":
            verdict = tasks.finish(run_id)
        assert (verdict["status"], code_of(calling.result())) in (("verified", None), ("no_action", "unknown_run"))


def test_capture_takes_calls_that_name_no_run(tasks):
    run_id, ann = tasks.open_run(capture=True, expect=EXPECT), {"Counterfoil-Subject": "ann"}
    conflict = tasks.request("POST", "/v1/runs", {"capture": True}, tasks.token)
    assert (conflict.status_code, run_id in conflict.text) == (409, True)
    assert tasks.request("POST", "/v1/runs", {"capture": True}, tasks.token, ann).status_code == 201
    assert (code_of(tasks.call("act")), code_of(tasks.call("act", headers=ann))) == ("unexpected_call", None)
    assert tasks.trace(tasks.call("delete_task", T1))["run"] == run_id
    assert tasks.finish(run_id)["status"] == "partial"
    assert tasks.trace(tasks.call("act"))["run"] is None


def test_a_call_that_names_only_its_run_is_made_for_the_runs_subject(tasks):
    runs = [tasks.open_run(subject=subject) for subject in ("first", "second")]
    results = [tasks.call("act", meta=key("k") | within(run_id)) for run_id in runs]
    assert ([tasks.trace(result)["subject"] for result in results], len(tasks.received())) == (["first", "second"], 2)
    tasks.finish(runs[0])
    for labels in (within(runs[0]), {"counterfoil/subject": "first"}):
        assert id_of(tasks.call("act", meta=key("k") | labels)) == id_of(results[0])


def test_a_body_with_a_lone_surrogate_is_refused_with_the_cause(tasks):
    response = tasks.request("POST", "/v1/runs", {"task": "cut \ud83d"}, tasks.token)
    assert response.status_code == 400
    assert "lone surrogate" in response.json()["detail"]


def test_a_header_that_is_not_utf_8_is_refused_with_the_cause(tasks):
    headers = {"Counterfoil-Subject": "zoë".encode("latin-1")}
    opened = tasks.request("POST", "/v1/runs", {}, tasks.token, headers)
    called = tasks.rpc("tools/call", {"name": "act"}, headers=headers)
    assert "header is not UTF-8" in opened.json()["detail"]
    assert "header is not UTF-8" in called.json()["error"]["message"]
    assert tasks.sent("act") == []


def test_a_subject_and_a_key_are_the_same_in_a_header_as_in_meta(tasks):
    headers = {"Counterfoil-Subject": "zoë".encode(), "Idempotency-Key": "clé".encode()}
    run_id = tasks.request("POST", "/v1/runs", {"capture": True}, tasks.token, headers).json()["id"]
    first = tasks.call("act", meta=key("clé") | {"counterfoil/subject": "zoë"})
    assert (tasks.trace(first)["run"], id_of(tasks.call("act", headers=headers))) == (run_id, id_of(first))


def test_an_idle_run_expires(tasks):
    run_id = tasks.open_run(capture=True)
    tasks.sql("UPDATE runs SET active_at = datetime(active_at, '-61 minutes') WHERE id = ?", run_id)
    assert code_of(tasks.call("act", meta=within(run_id))) == "unknown_run"
    assert tasks.get(f"/runs/{run_id}")["state"] == "expired"
    assert tasks.open_run(capture=True) != run_id


def test_a_retry_is_not_safe_once_the_client_has_acted_outside_the_run(tasks):
    assert tasks.finish(tasks.open_run(expect=EXPECT))["retry_safe"]
    run_id = tasks.open_run(expect=EXPECT)
    tasks.call("delete_task", T1)
    verdict = tasks.finish(run_id)
    assert (verdict["code"], verdict["retry_safe"]) == ("missing_receipt", False)


def test_a_second_run_answers_for_the_earlier_call_that_it_repeats(tasks):
    tasks.call("delete_task", T1, meta=key("k"))
    run_id = tasks.open_run(expect=EXPECT)
    assert is_replay(tasks.call("delete_task", T1, meta=key("k") | within(run_id)))
    assert tasks.finish(run_id, "Deleted.")["status"] == "verified"

    lost = tasks.call("act", {"rpc_error": 1})
    run_id = tasks.open_run()
    tasks.call("act", {"rpc_error": 1}, meta=within(run_id))
    verdict = tasks.finish(run_id)
    assert (verdict["status"], verdict["calls"], verdict["retry_safe"]) == ("unknown", [id_of(lost)], False)


def test_a_pending_run_stays_open_for_its_approval(tasks, client):
    tasks.patch("delete_task", require_approval=True)
    with client.run(expect=EXPECT) as run:
        waiting = run.call("delete_task", T1)
        with pytest.raises(counterfoil.UnbackedClaim):
            run.finish("T-1 has been deleted.")
        with pytest.raises(counterfoil.ApprovalPending):
            run.finish("I have sent it for approval.")
        assert tasks.cli("calls", "approve", id_of(waiting)).returncode == 0
        assert run.finish("T-1 has been deleted.").status == "verified"


def test_a_settled_call_counts_as_settled(tasks, client):
    with client.run(expect=EXPECT) as run:
        lost = run.call("delete_task", T1 | {"rpc_error": 1})
        tasks.ok("POST", f"/calls/{id_of(lost)}/settle", {"outcome": "failed", "note": "Still there."})
        assert not run.call("delete_task", T1)["isError"]
    assert run.verdict.status == "verified"


@pytest.mark.parametrize(
    ("terms", "calls", "answer", "error"),
    [
        ({"expect": EXPECT}, [], "", counterfoil.MissingReceipt),
        ({"mode": "strict", "task": "Lösche T-1."}, [], "", counterfoil.MissingReceipt),
        ({"expect": EXPECT}, [{"task_id": "T-2"}], "", counterfoil.WrongArguments),
        ({"expect": EXPECT}, [T1 | ERROR], "", counterfoil.CallFailed),
        ({}, [T1], "T-2 is deleted.", counterfoil.UnbackedClaim),
        ({}, [T1 | {"rpc_error": 1}], "", counterfoil.OutcomeUnknown),
        ({}, [T1, {"task_id": "T-2"} | ERROR], "", counterfoil.PartlyDone),
    ],
)
def test_each_way_to_fail_has_its_exception(client, terms, calls, answer, error):
    def agent():
        with client.run(**terms) as run:
            for arguments in calls:
                run.call("delete_task", arguments)
            run.answer = answer

    with pytest.raises(error) as caught:
        agent()
    assert str(caught.value) == caught.value.verdict.message


def test_a_running_call_is_reported(tasks, client):
    with ThreadPoolExecutor() as pool, client.run() as run:
        pool.submit(run.call, "act", {"wait_for": "go"})
        eventually(tasks.received)
        with pytest.raises(counterfoil.CallInProgress):
            run.finish()
        (tasks.folder / "go").touch()


def test_the_client_reads_a_slow_calls_result_from_its_event_stream(client, monkeypatch):
    monkeypatch.setattr("counterfoil.mcp.fast_path.PING_SECONDS", 0.001)
    content_types = []
    client._http.event_hooks["response"].append(lambda response: content_types.append(response.headers["content-type"]))
    with client.run() as run:
        result = run.call("delete_task", T1)
    assert not result["isError"]
    assert receipt_of(result)
    assert "text/event-stream" in content_types


def test_the_scripts_own_error_wins_and_the_run_is_closed(tasks, client):
    with pytest.raises(KeyError), client.run(expect=EXPECT, capture=True) as run:
        raise KeyError
    assert tasks.get(f"/runs/{run.id}")["state"] == "closed"
    with pytest.raises(counterfoil.GatewayError, match="no tool 'nothing'"), client.run(allow=["nothing"]):
        pass


@pytest.mark.anyio
async def test_an_agents_own_mcp_client_joins_with_the_runs_headers(tasks, client):
    with client.run(expect=EXPECT, subject="ann") as run:
        async with tasks.client("legacy", headers=run.headers) as agent:
            await agent.call_tool("delete_task", T1)
    assert run.verdict.status == "verified"


def test_check_uses_the_servers_policies(tasks, client):
    messages = turn("Delete the old task.", "Deleted.", called("delete_task", task_id="T-1"))
    tasks.patch("delete_task", grounded=[])
    assert client.check(messages).status == "verified"
    tasks.patch("delete_task", grounded=["task_id"])
    with pytest.raises(counterfoil.UngroundedArgument):
        client.check(messages)
    assert tasks.request("POST", "/v1/check", {"messages": [1]}, tasks.new_token("chat")).status_code == 422


def test_an_action_that_another_run_captured_or_an_approver_sent_makes_a_retry_unsafe(tasks):
    watching, capturing = tasks.open_run(), tasks.open_run(capture=True)
    tasks.call("act", {"n": 1})
    tasks.finish(capturing)
    assert not tasks.finish(watching)["retry_safe"]

    tasks.patch("act", require_approval=True)
    held, watching = tasks.call("act"), tasks.open_run()
    tasks.ok("POST", f"/calls/{id_of(held)}/approve")
    assert not tasks.finish(watching)["retry_safe"]

    forbidding = tasks.open_run(expect=[])
    assert is_replay(tasks.call("act", meta=within(forbidding)))
    assert tasks.finish(forbidding)["status"] == "no_action"


def test_a_secret_in_the_contract_is_masked_throughout_its_run(tasks):
    expect = [{"tool": "act", "arguments": {"password": "hunter2!"}}]
    run_id = tasks.open_run(expect=expect, task="Set it to hunter2!", known=["hunter2!"])
    tasks.finish(run_id, "I set it to hunter2!")
    assert "hunter2" not in tasks.api("GET", f"/runs/{run_id}").text
