"""Operators and their sessions."""

from contextlib import closing

import pytest

from counterfoil.auth.principal import OWNER
from counterfoil.home import Home
from counterfoil.storage.database import Database
from counterfoil_admin.accounts import operators

from tests.support.gateway import bare, id_of
from tests.support.oauth import App, Visitor, age

PASSWORD = "correct hörse"


@pytest.fixture(scope="module")
def gateway(serve_shared):
    return serve_shared(bare("bare", "--tasks") + "[tools.delete_task]\nrequire_approval = true")


@pytest.fixture(scope="module")
def ada(gateway):
    """What `operator create` printed."""
    return gateway.cli("operator", "create", "ada", "--password-stdin", stdin=f"{PASSWORD}\r\n").stdout


def test_a_link_signs_in_once_and_in_time(gateway, ada):
    [link], visitor = ada.splitlines(), Visitor(gateway)
    visitor.send("HEAD", link)
    entered = visitor.get(link)
    assert entered.headers["location"] == "/console"
    assert {"HttpOnly", "SameSite=lax"} <= set(entered.headers["set-cookie"].split("; "))
    assert visitor.get("/console/access").status_code == 200
    assert Visitor(gateway).get(link).status_code == 403
    late = gateway.ok("POST", "/operators/ada/link")["link"]
    age(gateway, "links")
    assert Visitor(gateway).get(late).status_code == 403


def test_a_link_returns_to_the_request_that_was_waiting(gateway, ada):
    visitor, app = Visitor(gateway), App(gateway)
    visitor.get(visitor.get(app.url()).headers["location"])
    before = visitor.cookies["counterfoil_session"]
    assert visitor.get(gateway.ok("POST", "/operators/ada/link")["link"]).headers["location"] == app.url()
    assert visitor.cookies["counterfoil_session"] != before
    assert visitor.get(gateway.ok("POST", "/operators/ada/link")["link"]).headers["location"] == "/console"


def test_each_way_of_ending_a_session_works(gateway):
    def change_password(visitor):
        with closing(Database(Home(gateway.home, gateway.database_url))) as database:
            database.write_now(lambda connection: operators.set_password(connection, OWNER, visitor.name, "a hash"))

    for way in (
        change_password,
        lambda visitor: visitor.submit(visitor.get("/console")),
        lambda visitor: gateway.ok("DELETE", f"/operators/{visitor.name}"),
        lambda _: age(gateway, "sessions"),
    ):
        visitor, copy = Visitor.operator(gateway), Visitor(gateway)
        copy.cookies = dict(visitor.cookies)
        assert visitor.submit(visitor.get("/console"), csrf="é").status_code == 403
        assert copy.is_signed_in
        way(visitor)
        assert not copy.is_signed_in


def test_a_token_is_no_session_and_a_session_is_no_token(gateway):
    assert gateway.request("GET", "/console").status_code == 303
    visitor = Visitor.operator(gateway)
    assert visitor.get("/admin/v1/tools").status_code == 401
    assert visitor.get("/console", headers={"Host": "other.example"}).status_code == 421


def test_passwords_are_throttled_and_forms_must_be_ours(gateway, ada):
    visitor = Visitor(gateway)
    form = visitor.get("/console/signin")
    assert "form-action 'self'" in form.headers["content-security-policy"]

    def attempt(name="ada", password=PASSWORD, who=visitor, **more):
        return who.submit(form, name=name, password=password, **more)

    assert {attempt(origin="null").status_code, attempt(who=Visitor(gateway)).status_code} == {403}
    wrong, unknown = attempt(password="wrong"), attempt("eve")
    assert (wrong.status_code, wrong.text) == (403, unknown.text.replace('"eve"', '"ada"'))
    for full in ("SET attempts = 5 WHERE key LIKE 'sign-in:%'", "SET attempts = 60 WHERE key = 'sign-in'"):
        gateway.sql(f"UPDATE throttles {full}")
        assert (attempt().status_code, "retry-after" in attempt("eve").headers) == (429, True)
        age(gateway, "throttles", where="key != 'sign-in'")
    age(gateway, "throttles")
    assert attempt(next="//other.example").headers["location"] == "/console"
    assert visitor.is_signed_in


def test_nobody_gets_more_through_an_operator(gateway, ada):
    scope = "access:write mcp"
    token = gateway.grant(gateway.new_client("granter", scope, ["git_*"]), scope=scope).json()["access_token"]

    def post(path, **body):
        return gateway.api("POST", path, body, token=token)

    made = post("/operators", name="bo").json()
    assert (made["scope"], made["tools"], made["creators"]) == ("mcp access:write", ["git_*"], ["granter", "local"])
    assert post("/operators/bo/link").status_code == 201
    for response in (
        post("/operators", name="wider", scope="mcp tools:write"),
        post("/operators", name="wider", tools=["*"]),
        post("/operators/ada/link"),
    ):
        assert (response.status_code, response.json()["code"]) == (403, "forbidden")
    assert (post("/operators/local/link").status_code, post("/operators", name="local").status_code) == (404, 422)
    assert post("/operators", name="granter").status_code == post("/clients", name="bo", scope="mcp").status_code == 409
    listed = {operator["name"]: operator for operator in gateway.get("/operators")["items"]}
    assert (listed["ada"]["has_password"], "scrypt" in str([listed, gateway.get("/changes")])) == (True, False)


def test_a_client_cannot_decide_its_calls_through_an_operator(gateway):
    maker = gateway.new_token("mcp calls:decide access:write", "maker")
    child = gateway.ok("POST", "/tokens", {"scope": "mcp"}, token=maker)["token"]
    puppet, person = Visitor.operator(gateway, token=maker), Visitor.operator(gateway)

    def token(operator, scope):
        return App(gateway).connect(operator, scope=scope)["access_token"]

    for caller in (maker, child, token(puppet, "mcp")):
        path = f"/calls/{id_of(gateway.call('delete_task', {'task_id': 'T-1'}, token=caller))}/deny"
        for decider in (maker, token(puppet, "calls:decide")):
            assert gateway.api("POST", path, token=decider).json()["code"] == "forbidden"
        gateway.ok("POST", path, token=token(person, "calls:decide"))
    held = gateway.call("delete_task", {"task_id": "T-1"}, token=token(person, "mcp"))
    gateway.ok("POST", f"/calls/{id_of(held)}/deny", token=token(person, "calls:decide"))
