"""What each release left behind opens whole: as it is, after a move to PostgreSQL, and once it has all expired."""

import json
import re
import sqlite3
from contextlib import closing, contextmanager
from datetime import datetime, timedelta
from functools import partial

import pytest

from counterfoil import verify_receipt
from counterfoil.home import Home
from counterfoil.receipts.keys import Keys
from counterfoil.storage.backup import LASTING_TABLES
from counterfoil_admin.console.signin import SIGN_IN_PATH

from tests.support.apis import ChainedConversation, MessagesConversation
from tests.support.chat import Chat
from tests.support.fixtures import FIXTURES, RELEASES, notes_api, unpack
from tests.support.gateway import code_of, eventually, id_of, is_replay, key, receipt_of, text_of, within
from tests.support.model import ScriptedModel
from tests.support.notices import Receiver
from tests.support.oauth import App, Visitor

UNDER_WAY = ("running", "awaiting_input")


@pytest.fixture
def model():
    with closing(ScriptedModel()) as model:
        yield model


@pytest.fixture
def receiver():
    with closing(Receiver()) as receiver:
        yield receiver


def as_recorded(found, recorded):
    """Without the fields that later releases have added."""
    if isinstance(found, dict) and isinstance(recorded, dict):
        return {name: as_recorded(found[name], recorded[name]) for name in recorded if name in found}
    if isinstance(found, list) and isinstance(recorded, list) and len(found) == len(recorded):
        return [as_recorded(*pair) for pair in zip(found, recorded, strict=True)]
    return found


def without_nul(value):
    if isinstance(value, dict):
        return {name: without_nul(each) for name, each in value.items()}
    if isinstance(value, list):
        return [without_nul(each) for each in value]
    return value.replace("\0", "\ufffd") if isinstance(value, str) else value


def check_lists(gateway, lists):
    plain = without_nul if gateway.database_url else lambda value: value
    assert lists
    for name, items in lists.items():
        field = next(field for field in ("id", "client_id", "kid", "name") if field in items[0])
        found = {item[field]: item for item in gateway.get(f"/{name}", limit=1000)["items"]}
        for item in items:
            if item.get("status") in UNDER_WAY:
                item = {"id": item["id"], "arguments": item["arguments"], "status": "unknown"}
            if name == "tools":  # a release that changes what a policy means gives the tool a new revision
                assert found[item[field]]["revision"] >= item.pop("revision")
            assert plain(as_recorded(found[item[field]], item)) == plain(item)


def check_receipts(gateway, traces):
    jwks = gateway.jwks
    signed = [trace for trace in traces if trace["receipt"]]
    assert signed
    for trace in signed:
        assert gateway.get(f"/traces/{trace['id']}")["receipt"] == trace["receipt"]
        assert verify_receipt(trace["receipt"], jwks, any_outcome=True)["jti"] == trace["id"]
    audit = gateway.cli("audit", "verify", "--checkpoint", "checkpoint")
    assert audit.returncode == 0, audit.stdout


def check_access(gateway, held):
    assert gateway.rpc("tools/list", token=held["revoked_token"]).status_code == 401
    limited = gateway.grant(tuple(held["client"])).json()["access_token"]
    assert sorted(gateway.tool_names(limited)) == ["delete_task", "get_task"]
    assert gateway.tool_names(App(gateway, held["app"]["client_id"]).refresh(held["app"]).json()["access_token"])
    by_cookie, by_link, by_password = visitors = [Visitor(gateway) for _ in range(3)]
    by_cookie.cookies = held["cookies"]
    by_link.get(held["link"])
    by_password.submit(by_password.get(SIGN_IN_PATH), **held["password"])
    assert [visitor.is_signed_in for visitor in visitors] == [True] * 3


@contextmanager
def sending(gateway, *expected):
    """The source gets exactly these calls, as (tool, arguments), besides read-backs and previews."""
    before = len(gateway.received())
    yield
    sent = [(call["tool"], call["arguments"]) for call in gateway.received()[before:]]
    assert [call for call in sent if call[0] != "get_task"] == list(expected)


def check_keyed_retry(gateway, held):
    keyed = held["keyed"]
    with sending(gateway):
        if "half" in keyed["arguments"]:  # A lone surrogate, which 0.1.0 let through.
            params = {"name": keyed["tool"], "arguments": keyed["arguments"]}
            assert "lone surrogate" in gateway.rpc("tools/call", params, meta=keyed["meta"]).json()["error"]["message"]
            mended = gateway.call(keyed["tool"], keyed["arguments"] | {"half": "\ufffd"}, meta=keyed["meta"])
            assert code_of(mended) == "idempotency_conflict"
            assert id_of(held["result"]) in text_of(mended)
            return
        replayed = gateway.call(**keyed)
        assert is_replay(replayed)
        assert (receipt_of(replayed), replayed["content"]) == (receipt_of(held["result"]), held["result"]["content"])
        if salt := held["result"]["_meta"].get("counterfoil/salt"):
            assert replayed["_meta"]["counterfoil/salt"] == salt
            assert verify_receipt(receipt_of(replayed), gateway.jwks, arguments=keyed["arguments"], salt=salt)["salted"]


def check_keys_and_policies(gateway, held):
    check_keyed_retry(gateway, held)
    with sending(gateway, ("refund_order", {"order": "A-2", "account": "eu-1"})):
        assert code_of(gateway.call("send_invoice")) == "tool_disabled"
        assert [code_of(gateway.call("refund_order", {"number": n})) for n in ("A-2", "A-3")] == [None, "rate_limited"]
        assert code_of(gateway.call("delete_task", {"task_id": "T-10"})) == "approval_pending"  # so it is grounded


def check_approval(gateway, call_id, tool, arguments):
    with sending(gateway):
        pending = gateway.call(tool, arguments)
        assert (code_of(pending), id_of(pending)) == ("approval_pending", call_id)
    with sending(gateway, (tool, arguments)):
        assert gateway.ok("POST", f"/calls/{call_id}/approve")["status"] == "succeeded"
        assert gateway.api("POST", f"/calls/{call_id}/approve").status_code == 409
        told = gateway.call(tool, arguments)
    assert (is_replay(told), id_of(told), told["structuredContent"]) == (True, call_id, arguments)
    assert verify_receipt(receipt_of(told), gateway.jwks)["jti"] == call_id


def check_unknown_calls(gateway, held):
    was_running = {"wait_for": "go"}
    with sending(gateway):
        for arguments in (held["unknown"], held["unknown_with_secret"], was_running):
            assert code_of(gateway.call("act", arguments)) == "outcome_unknown"
    gateway.ok("POST", f"/calls/{held['unknown_id']}/settle", {"outcome": "failed", "note": "It did not happen."})
    with sending(gateway, ("act", held["unknown"])):
        gateway.call("act", held["unknown"])


def check_runs_can_be_reviewed(gateway):
    runs = gateway.get("/runs", limit=1000)["items"]
    judged = [run for run in runs if run["verdict"]]
    assert judged
    for status, code in {(run["verdict"]["status"], run["verdict"]["code"]) for run in judged}:
        of_status = [run for run in judged if run["verdict"]["status"] == status]
        expected = [run["id"] for run in of_status if code in (None, run["verdict"]["code"])]
        assert [run["id"] for run in gateway.get("/runs", status=status, code=code)["items"]] == expected
    withheld = [run["id"] for run in runs if gateway.get(f"/runs/{run['id']}")["withheld"]]
    assert [run["id"] for run in gateway.get("/runs", withheld="true")["items"]] == withheld
    assert gateway.cli("runs", "export", "-o", "runs.jsonl").returncode == 0
    assert " passed." in gateway.cli("check", "runs.jsonl").stderr


def check_open_runs(gateway, held):
    run = held["open_run"]
    with sending(gateway, ("act", {"step": 2})):
        codes = [code_of(gateway.call("act", {"step": n}, meta=within(run))) for n in (1, 2)]
    assert codes == ["unexpected_call", None]
    assert len(gateway.finish(run)["receipts"]) == 2

    verdict = gateway.finish(held["unjudged_run"], "I deleted T-3.")
    assert (verdict["status"], len(verdict["receipts"])) == ("verified", 1)


def check_interrupted_chats(gateway, model, held):
    gateway.client_id = "agent"
    chat = Chat(gateway, model)
    model.will("I deleted T-6.")
    with sending(gateway):
        assert chat.ask(**held["chat"]).verdict == ("verified", None)

    model.will("I could not tell.")
    with sending(gateway, ("act", {"chat": "not begun"})):
        answer = chat.ask(**held["killed_chat"])
    assert (answer.verdict[0], len(answer.ours["verdict"]["receipts"])) == ("unknown", 3)
    assert ["outcome_unknown" in result for result in model.told()] == [False, True, False]


def check_history(gateway, history):
    """From before the storage key was replaced, the signing key revoked and the ledger cut."""
    jwks = gateway.jwks
    assert history["revoked_key"] in [item["jwk"]["kid"] for item in jwks["revoked"]]
    assert history["revoked_key"] not in [item["kid"] for item in jwks["keys"]]
    assert verify_receipt(receipt_of(history["dropped"]), jwks)["jti"] == id_of(history["dropped"])
    assert gateway.api("GET", f"/traces/{id_of(history['dropped'])}").status_code == 404
    assert gateway.trace(history["kept"])["status"] == "unknown"
    assert "ledger.cut" in [change["operation"] for change in gateway.get("/changes", limit=1000)["items"]]


def check_applied_policy(gateway, applied):
    with sending(gateway, (applied["tool"], applied["fixed"])):
        gateway.call(applied["tool"])


def check_accounts(gateway, people):
    with notes_api() as api:
        results = [gateway.call("add_note", {}, token=person["token"], meta=key("later")) for person in people]
    assert [each.headers["Authorization"] for each in api.received] == [f"Bearer {each['key']}" for each in people]
    claims = [verify_receipt(receipt_of(result), gateway.jwks) for result in results]
    assert [each["account"] for each in claims] == [person["name"] for person in people]


def check_label(gateway, label):
    verdict = gateway.finish(gateway.open_run(task=label["task"]), label["answer"])
    assert (verdict["code"], verdict["labels"]) == (None, [label["run"]])


def check_masked_run(gateway, run):
    """Only the call's encrypted original says that this word is a secret."""
    assert gateway.finish(run["id"], f"I set it to {run['secret']}.")["status"] == "verified"
    answer = gateway.get(f"/runs/{run['id']}")["answer"]
    assert answer.startswith("I set it to ")
    assert run["secret"] not in answer


def check_hook_run(gateway, run):
    assert as_recorded(gateway.get(f"/runs/{run['id']}"), run) == run


def check_chain(gateway, model, chain):
    """The answer is backed only by the call that the earlier response made."""
    with closing((conversation := ChainedConversation(gateway, streams=False)).http):
        conversation.previous = chain["previous"]
        model.apis[conversation.path].stored |= chain["at_provider"]
        model.will("Yes, I deleted T-11.")
        with sending(gateway):
            assert conversation.say("Did you delete T-11?").text == "Yes, I deleted T-11."


def check_interrupted_messages(gateway, model, request):
    with closing((conversation := MessagesConversation(gateway, streams=False)).http), sending(gateway):
        model.will("I deleted T-12.")
        assert conversation.say(**request).verdict == ("verified", None)


def check_notices(receiver, held):
    """Those that were waiting arrive, and those that had been delivered do not come again."""

    def arrived():  # Their signatures are not checked: the gateway's clock is set back, so they are too old.
        return {json.loads(each.body)["data"].get("call_id") for each in receiver.received}

    if "notices" in held:
        eventually(lambda: arrived() >= set(held["notices"]))
        assert held["unknown_id"] not in arrived()


def check_work_goes_on(gateway, model, held):
    (gateway.folder / "go").touch()  # so that a call which is wrongly sent again fails the test, and does not hang
    check_keys_and_policies(gateway, held)
    check_approval(gateway, held["waiting"], "delete_task", {"task_id": "T-9"})
    with_secret = held["waiting_with_secret"]
    check_approval(gateway, with_secret["id"], "reset_login", with_secret["arguments"])
    check_unknown_calls(gateway, held)
    check_open_runs(gateway, held)
    check_interrupted_chats(gateway, model, held)
    for name, check in {  # Earlier releases did not store these.
        "history": partial(check_history, gateway),
        "applied": partial(check_applied_policy, gateway),
        "people": partial(check_accounts, gateway),
        "label": partial(check_label, gateway),
        "masked_run": partial(check_masked_run, gateway),
        "hook_run": partial(check_hook_run, gateway),
        "chain": partial(check_chain, gateway, model),
        "messages": partial(check_interrupted_messages, gateway, model),
    }.items():
        if name in held:
            check(held[name])


def test_every_table_has_rows_in_some_fixture():
    """After adding a table, extend `scripts.make_fixture` and run it."""
    assert {"0.1.0", "0.2.0"} <= set(RELEASES)
    filled = set()
    for release in RELEASES:
        with closing(sqlite3.connect(f"file:{FIXTURES / release}/home/counterfoil.db?immutable=1", uri=True)) as stored:
            names = [name for (name,) in stored.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
            filled |= {name for name in names if stored.execute(f"SELECT 1 FROM {name}").fetchone()}
    assert {table.name for table in LASTING_TABLES} <= filled


@pytest.mark.parametrize("moved", [False, True], ids=["sqlite", "moved"])
@pytest.mark.parametrize("release", RELEASES)
def test_it_opens_whole_and_work_goes_on(request, tmp_path, model, receiver, release, moved):
    gateway, recorded = unpack(release, tmp_path, model, receiver=receiver)
    if moved:
        gateway.database_url = request.getfixturevalue("postgres").new_database()
        gateway.env = {"COUNTERFOIL_DATABASE_URL": gateway.database_url}
        done = gateway.cli("move")
        assert "The ledger there is intact" in done.stdout, done.stderr
    gateway.token = recorded["held"]["token"]
    with closing(gateway):
        check_lists(gateway.start(), recorded["lists"])
        check_runs_can_be_reviewed(gateway)
        check_access(gateway, recorded["held"])
        check_work_goes_on(gateway, model, recorded["held"])
        check_receipts(gateway, recorded["lists"]["traces"])
        check_notices(receiver, recorded["held"])
        assert "Traceback" not in gateway.log


@pytest.mark.parametrize("release", RELEASES)
def test_ten_years_on_its_bodies_have_gone_and_its_receipts_hold(tmp_path, model, release):
    gateway, recorded = unpack(release, tmp_path, model, later=timedelta(days=3650))
    held = recorded["held"]
    with closing(gateway):
        assert gateway.start().rpc("tools/list", token=held["token"]).status_code == 401
        eventually(lambda: gateway.get(f"/traces/{held['waiting']}")["code"] == "approval_expired")
        eventually(lambda: gateway.trace(held["result"])["arguments"] is None)
        check_receipts(gateway, recorded["lists"]["traces"])
        assert not gateway.received()


def test_bodies_expire_from_the_file_that_a_move_keeps(tmp_path, model, postgres):
    gateway, recorded = unpack(RELEASES[-1], tmp_path, model, later=timedelta(days=3650))
    gateway.env = {"COUNTERFOIL_DATABASE_URL": postgres.new_database()}
    assert gateway.cli("move").returncode == 0

    def kept():
        return b"".join(path.read_bytes() for path in gateway.home.glob("moved-*.db"))

    assert b"rpc_error" in kept()
    with closing(gateway):
        gateway.start()
        eventually(lambda: b"rpc_error" not in kept())
    assert receipt_of(recorded["held"]["result"]).encode() in kept()


@pytest.mark.parametrize("moved", [False, True], ids=["sqlite", "moved"])
@pytest.mark.parametrize("release", RELEASES)
def test_its_keys_can_be_replaced_and_its_records_exported(request, tmp_path, model, release, moved):
    gateway, recorded = unpack(release, tmp_path, model)
    stolen = Keys(Home(gateway.home))
    if moved:
        gateway.database_url = request.getfixturevalue("postgres").new_database()
        gateway.env = {"COUNTERFOIL_DATABASE_URL": gateway.database_url}
        assert gateway.cli("move").returncode == 0
        next(gateway.home.glob("moved-*.db")).unlink()
    done = gateway.cli("keys", "rotate-storage")
    assert (done.returncode, done.stderr) == (0, "")
    tokens = re.findall(r"gAAAAA[\w-]+=*", gateway.stored())
    assert tokens
    assert [token for token in tokens if stolen.can_decrypt(token)] == []

    gateway.token = recorded["held"]["token"]
    with closing(gateway):
        check_receipts(gateway.start(), recorded["lists"]["traces"])
        check_work_goes_on(gateway, model, recorded["held"])
        since = datetime.fromisoformat(recorded["made_at"]) - timedelta(days=30)  # which is after any cut
        assert gateway.cli("audit", "export", "--since", since.date(), "-o", "bundle").returncode == 0
        jwks = f"{gateway.url}/.well-known/receipt-keys.json"
        done = gateway.cli(
            "audit", "verify", "--bundle", "bundle", "--jwks", jwks, "--checkpoint", "checkpoint", "--json"
        )
        report = json.loads(done.stdout)
        assert (report["intact"], report["revoked_receipts"]) == (True, 0)
        approvals = gateway.sql("SELECT count(*) FROM decisions WHERE kind = 'approve'")
        assert [(sum(row["count"] for row in report["calls"] if row["approved_by"]),)] == approvals
