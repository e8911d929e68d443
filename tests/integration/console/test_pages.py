"""The console over plain HTTP: what its forms do, and what they refuse."""

import html
import re

import pytest

from counterfoil_admin.console import policy_form
from counterfoil_admin.console.routes import console_routes
from counterfoil_admin.operations.tools import ToolView

from tests.support import showcase
from tests.support.gateway import bare, eventually, id_of
from tests.support.oauth import Visitor, fields_of


@pytest.fixture(scope="module")
def gateway(serve_shared):
    gateway = serve_shared(showcase.CONFIG)
    gateway.pages = showcase.play(gateway)
    return gateway


@pytest.fixture
def admin(gateway):
    return Visitor.operator(gateway)


def post(visitor, path, origin=None, **fields):
    form = {"csrf": fields_of(visitor.get("/console"))["csrf"]} | fields
    return visitor.send("POST", path, {"Origin": origin or visitor.origin}, data=form)


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def form_of(gateway, name):
    form = policy_form.form_of(ToolView(**gateway.get(f"/tools/{name}")))
    return {key: form.getlist(key) for key in form} | {"intent": "save"}


def undecided(gateway, status):
    return gateway.get("/calls", status=status)["items"][0]["id"]


@pytest.mark.parametrize(
    ("page", "shown"),
    [
        ("overview", "2 calls wait for approval"),
        ("overview", "1 action may or may not have taken effect"),
        ("overview", "send_invoice : its source changed its definition"),
        ("overview", "An id that nobody had given it 1"),
        ("overview", "An answer claimed what no call backs 1"),
        ("overview", "not sent again 1"),
        ("approvals", "The real record was not found."),
        ("changed", '+ "description": "E-mail an order\'s invoice to any address."'),
        ("trace", 'as sent { "task": "T-2" } Arguments as dispatched { "task_id": "T-2" }'),
        ("trace", "It covers exactly the arguments shown."),
        ("run", "I deleted T-1 ✓ backed delete_task . I have also deleted T-2 ✕ unbacked . Is there"),
    ],
)
def test_a_page_shows_what_happened(gateway, admin, page, shown):
    assert shown in words(admin.get(gateway.pages[page]))


@pytest.mark.parametrize("scope", ["mcp", "tools:read", "tools:write", "traces:read", "calls:decide", "access:write"])
def test_a_page_opens_only_for_its_scope(gateway, scope):
    visitor = Visitor.operator(gateway, scope)
    answers = {name: visitor.get(path) for name, path in gateway.pages.items()}
    opens = {
        "tools:read": "tools tool changed",
        "traces:read": "traces trace runs run review approvals decision",
        "calls:decide": "approvals decision",
        "access:write": "access tokens consents operators",
    }
    expected = {name: 200 if name in ["overview", *opens.get(scope, "").split()] else 403 for name in answers}
    assert {name: answer.status_code for name, answer in answers.items()} == expected
    assert "Connect an assistant" not in answers["overview"].text
    for answer in answers.values():
        assert "default-src 'none'" in answer.headers["content-security-policy"]
        assert "frame-ancestors 'none'" in answer.headers["content-security-policy"]


def test_no_post_works_without_the_scope_the_token_and_our_origin(gateway, admin):
    reader, before = Visitor.operator(gateway, "tools:read traces:read"), gateway.get("/changes")
    waiting, revision = undecided(gateway, "awaiting_approval"), gateway.get("/tools/look")["revision"]
    form = {"revision": revision, "field": "enabled", "decision": "approve", "name": "new", "scope": "tools:read"}
    paths = [route.path for route in console_routes() if "POST" in route.methods and "/sign" not in route.path]
    paths.remove("/console/accounts")  # It needs no scope. test_per_user.py checks its token.
    paths.remove("/console/password")  # Nor does this. test_signing_in.py checks its token.
    assert len(paths) == 7
    for path in (path.format(name="look", call_id=waiting, kind="clients", run_id="run_1") for path in paths):
        assert post(reader, path, **form).status_code == 403, path
        assert post(admin, path, **form, csrf="wrong").status_code == 403, path
        assert post(admin, path, "https://elsewhere.example", **form).status_code == 403, path
    assert (gateway.get("/changes"), undecided(gateway, "awaiting_approval")) == (before, waiting)


def test_a_form_saves_only_what_was_changed(gateway, admin):
    gateway.patch("create_task", fixed={"title": "Not to be shown"}, redact=["title"])
    assert "Not to be shown" not in admin.get("/console/tools/create_task").text
    form = form_of(gateway, "create_task") | {"rate_limit": "5/minute"}
    assert post(admin, "/console/tools/create_task", **form).status_code == 303
    origins = gateway.get("/tools/create_task")["origins"]
    assert {name for name, origin in origins.items() if origin == "override"} == {"fixed", "redact", "rate_limit"}
    assert gateway.call("create_task")["structuredContent"]["title"] == "Not to be shown"


def test_a_stale_form_overwrites_nothing(gateway, admin):
    form = form_of(gateway, "get_task") | {"description": "Mine", "field": "enabled"}
    theirs = gateway.patch("get_task", description="Theirs")
    for path, intent in [("", "save"), ("", "reset"), ("", "accept"), ("/switch", "")]:
        answer = post(admin, f"/console/tools/get_task{path}", **form | {"intent": intent})
        assert (answer.status_code, "Conflict" in answer.text) == (409, True), intent
    assert gateway.get("/tools/get_task") == theirs


def test_a_bad_form_comes_back_as_typed_with_the_cause(gateway, admin):
    answer = post(admin, "/console/tools/list_tasks", **form_of(gateway, "list_tasks") | {"defaults": "{limit: 5"})
    assert answer.is_client_error
    assert "defaults: this is not valid JSON" in answer.text
    assert ">{limit: 5</textarea>" in answer.text
    assert "Since: write a time" in words(answer := admin.get("/console/traces?since=soon"))
    assert answer.is_client_error


def test_an_unknown_is_settled_once_and_a_definition_is_accepted(gateway, admin):
    path = f"/console/approvals/{(call := undecided(gateway, 'unknown'))}"
    assert post(admin, path, decision="succeeded").is_client_error
    assert post(admin, path, decision="succeeded", note="The bank shows it.").status_code == 303
    assert post(admin, path, decision="failed", note="From an old tab.").status_code == 409
    assert gateway.get(f"/traces/{call}")["settled"] == "succeeded"

    post(admin, "/console/tools/send_invoice", **form_of(gateway, "send_invoice") | {"intent": "accept"})
    assert not gateway.get("/tools/send_invoice")["on_hold"]


def test_a_secret_is_shown_once(gateway, admin):
    made = post(admin, "/console/access/tokens", client="from-the-console", scope="tools:read", ttl="1d")
    token = re.search(r'id="secret">(.*?)<', made.text)[1]
    assert made.headers["cache-control"] == "no-store"
    assert gateway.api("GET", "/tools", token=token).status_code == 200
    assert token not in admin.get("/console/access/tokens").text + gateway.log
    post(admin, "/console/access/clients", intent="revoke", target="from-the-console")
    assert gateway.api("GET", "/tools", token=token).status_code == 401


@pytest.mark.parametrize(
    "edit",
    [
        "UPDATE calls SET client = 'other' WHERE id = ?",
        "UPDATE calls SET action = false, receipt = NULL WHERE id = ?",
        "UPDATE calls SET status = 'running', receipt = NULL WHERE id = ?",
        "UPDATE bodies SET result = '{}' WHERE call = ?",
        "UPDATE decisions SET actor = 'other' WHERE call = ?",
        "DELETE FROM decisions WHERE call = ?",
        "DELETE FROM ledger WHERE record IN (SELECT id FROM decisions WHERE call = ?)",
    ],
)
def test_an_edited_trace_is_not_shown_as_verified(gateway, admin, edit):
    gateway.patch("update_task", require_approval=True)
    call = id_of(gateway.call("update_task", {"task_id": "T-3", "title": edit}))
    gateway.ok("POST", f"/calls/{call}/approve", {})
    assert "its decisions are as they entered the ledger" in admin.get(f"/console/traces/{call}").text
    gateway.sql(edit, call)
    assert "Do not trust this trace." in admin.get(f"/console/traces/{call}").text


def test_a_form_loses_no_hidden_value(gateway, admin):
    def save(**fields):
        return post(admin, "/console/tools/refund_order", **form_of(gateway, "refund_order") | fields).status_code

    defaults = {"copy_to": [{"name": "a", "password": "hunter2hunter2"}]}
    before = gateway.patch("refund_order", defaults=defaults, fixed={"options": {"a": 1}})
    assert save(defaults='{"copy_to": [{"name": "b", "password": "***"}]}') == 422
    assert save(fixed='{"account": "***", "options": {"b": 2}}') == 422
    assert save(fixed="[]") == 422
    assert gateway.get("/tools/refund_order") == before
    assert save(fixed="") == 303
    assert gateway.get("/tools/refund_order")["fixed"] == {}


def test_an_approver_is_told_when_something_is_hidden(gateway, admin):
    gateway.patch("act", enabled=True, require_approval=True)
    assert "Part of this is hidden." not in admin.get("/console/approvals?status=awaiting_approval").text
    gateway.call("act", {"to": "other@example.test", "password": "other@example.test"})
    assert "Part of this is hidden." in admin.get("/console/approvals?status=awaiting_approval").text


@pytest.mark.sqlite
def test_tallies_agree_with_the_traces(gateway):
    showcase.invent_history(gateway, 6000, days=3)  # more than one batch
    eventually(lambda: gateway.sql("SELECT coalesce(sum(count), 0) FROM tallies")[0][0] >= 6000)
    counted = gateway.get("/activity", period="7d")["calls"]
    ended = gateway.sql("SELECT status, count(*) FROM calls WHERE ended_at NOT NULL GROUP BY status")
    assert {status: sum(counts) for status, counts in counted.items()} == dict(ended)


def test_a_call_edited_back_to_running_is_reported_and_does_not_stop_a_start(serve):
    gateway = serve(bare("bare"))
    call = id_of(gateway.call("act"))
    gateway.stop()
    gateway.sql("UPDATE calls SET status = 'running', receipt = NULL WHERE id = ?", call)
    gateway.start()
    assert f"Call {call} is stored as running" in gateway.log
