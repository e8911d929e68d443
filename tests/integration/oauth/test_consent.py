"""Registration, consent, codes and refresh tokens, over plain HTTP."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from counterfoil.home import Home
from counterfoil.retention.store import drop_expired
from counterfoil.storage.database import Database

from tests.support.gateway import bare, id_of, is_replay, key
from tests.support.oauth import CALLBACK, App, Visitor, age, answer_of, register, settings
from tests.support.outside import WebSite


@pytest.fixture(scope="module")
def gateway(serve_shared):
    return serve_shared(bare())


@pytest.fixture(scope="module")
def admin(gateway):
    return Visitor.operator(gateway)


@pytest.fixture
def app(gateway):
    gateway.sql("DELETE FROM throttles")
    return App(gateway)


def error_of(response):
    return response.status_code, response.json().get("error")


def works(gateway, tokens):
    return gateway.rpc("tools/list", token=tokens["access_token"]).status_code == 200


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_the_issuer_is_one_string_everywhere(gateway, admin, app, host):
    base = f"http://{host}:{gateway.port}"
    visitor = Visitor(gateway, base)
    visitor.cookies = admin.cookies
    server = visitor.get("/.well-known/oauth-authorization-server").json()
    [named] = visitor.get("/.well-known/oauth-protected-resource/mcp").json()["authorization_servers"]
    approved, denied = app.authorize(visitor), answer_of(visitor.submit(visitor.get(app.url()), decision="deny"))
    assert server["issuer"] == named == approved["iss"] == denied["iss"] == base
    assert server["code_challenge_methods_supported"] == ["S256"]
    assert (denied["error"], "code" in denied) == ("access_denied", False)
    assert approved["state"] == denied["state"] == 'a "b"\n&é'


@pytest.mark.parametrize("method", ["none", "client_secret_post", "client_secret_basic", None])
def test_registration_keeps_the_method_and_fills_in_the_rest(gateway, admin, method):
    app = App(
        gateway, token_endpoint_auth_method=method, logo_uri="data:image/png;base64,AA", tos_uri=None, unheard_of=1
    )
    assert None not in app.info.values()
    assert app.info["token_endpoint_auth_method"] == (method or "client_secret_basic")
    assert (app.info["grant_types"], app.info["response_types"]) == (["authorization_code", "refresh_token"], ["code"])
    assert ("client_secret" in app.info) == (method != "none")
    tokens = app.connect(admin)
    assert error_of(App(gateway, app.id).refresh(tokens)) == (
        (200, None) if method == "none" else (401, "invalid_client")
    )
    assert works(gateway, app.refresh(tokens).json())


def test_a_client_that_registers_itself_gets_nothing_without_consent(gateway):
    grants = ["client_credentials", "authorization_code"]
    app = App(gateway, token_endpoint_auth_method="client_secret_post", grant_types=grants, scope="access:write openid")
    assert (app.info["grant_types"], app.info["scope"]) == (["authorization_code"], "access:write")
    assert error_of(app.post("token", grant_type="client_credentials")) == (400, "unauthorized_client")
    assert gateway.api("POST", "/tokens", {"scope": "mcp", "client": app.id}).status_code == 403
    for metadata in ({"grant_types": grants[:1]}, {"token_endpoint_auth_method": "é"}, {"client_name": 7}):
        assert error_of(register(gateway, **metadata)) == (400, "invalid_client_metadata")
    for uris in (["javascript:alert(1)"], [], None, [7], CALLBACK):
        assert error_of(register(gateway, redirect_uris=uris)) == (400, "invalid_redirect_uri")


def test_registration_is_limited_and_unused_clients_expire(gateway, admin, app):
    tokens, unused = app.connect(admin), App(gateway)
    gateway.sql("UPDATE throttles SET attempts = 59")
    allowed, refused = register(gateway), register(gateway)
    assert (allowed.status_code, refused.status_code, int(refused.headers["retry-after"]) <= 60) == (201, 429, True)
    age(gateway, "throttles")
    assert register(gateway).status_code == 201
    age(gateway, "clients")
    assert admin.get(unused.url()).status_code == 400
    with closing(Database(Home(gateway.home, gateway.database_url))) as database:
        database.write_now(drop_expired)
        assert gateway.sql("SELECT id FROM clients WHERE id IN (?, ?)", app.id, unused.id) == [(app.id,)]
        assert works(gateway, tokens)
        age(gateway, "grants")
        database.write_now(drop_expired)
    assert gateway.sql("SELECT * FROM refresh_tokens") == []


def test_registration_and_metadata_documents_can_be_switched_off(gateway, admin):
    with settings(gateway, "[oauth]\nregistration = false\nmetadata_documents = false"):
        server = gateway.http.get(f"{gateway.url}/.well-known/oauth-authorization-server").json()
        assert ("registration_endpoint" in server, server["client_id_metadata_document_supported"]) == (False, False)
        assert register(gateway).status_code == 403
        assert "metadata_documents is off" in admin.get(App(gateway, "https://127.0.0.1:1/client").url()).text


@pytest.mark.parametrize(
    ("registered", "asked"),
    [("http://localhost/cb", "http://localhost:5151/cb"), ("cursor://anysphere.cursor-mcp/oauth/callback",) * 2],
)
def test_loopback_ports_and_application_schemes_work(gateway, admin, registered, asked):
    app = App(gateway, redirect_uris=[registered], application_type="web")
    approved = admin.submit(admin.get(app.url(redirect_uri=asked)), decision="approve")
    assert approved.headers["location"].startswith(f"{asked}?code=")
    assert error_of(app.redeem(answer_of(approved)["code"])) == (400, "invalid_grant")
    assert works(gateway, app.redeem(answer_of(approved)["code"], redirect_uri=asked).json())


@pytest.mark.parametrize("is_document", [True, False])
def test_a_client_that_prefers_private_key_jwt_and_supports_none_signs_in(gateway, admin, is_document):
    as_chatgpt = {
        "client_name": "ChatGPT",
        "client_uri": "https://app.example/",
        "redirect_uris": [CALLBACK],
        "token_endpoint_auth_method": "private_key_jwt",
        "token_endpoint_auth_methods_supported": ["none", "private_key_jwt"],
        "token_endpoint_auth_signing_alg": "RS256",
        "jwks_uri": "https://app.example/oauth/jwks.json",
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
    }
    with closing(WebSite()) as site, settings(gateway, "[oauth]\nallow_private_addresses = true"):
        app = App(gateway, f"{site.url}/client.json") if is_document else App(gateway, **as_chatgpt)
        site.pages["/client.json"] = {"client_id": app.id, **as_chatgpt}
        assert works(gateway, app.refresh(app.connect(admin)).json())


def test_a_faulty_request_is_sent_back_only_where_that_is_safe(gateway, admin, app):
    for changes, error in [
        ({"code_challenge": None, "code_challenge_method": None}, "invalid_request"),
        ({"code_challenge_method": "plain"}, "invalid_request"),
        ({"code_challenge_method": None}, "invalid_request"),
        ({"response_type": "token"}, "unsupported_response_type"),
        ({"scope": 'mcp é"'}, "invalid_scope"),
        ({"resource": "https://other.example/mcp"}, "invalid_target"),
    ]:
        assert app.authorize(admin, **changes)["error"] == error
    assert (
        answer_of(admin.get(f"{app.url(resource=gateway.url)}&resource={gateway.url}/v1"))["error"] == "invalid_target"
    )
    confidential = App(gateway, token_endpoint_auth_method="client_secret_basic")
    assert confidential.authorize(admin, code_challenge=None, code_challenge_method=None)["error"] == "invalid_request"
    web = App(gateway, redirect_uris=["https://app.example/cb"])
    for visitor, url in [
        (admin, app.url(redirect_uri=f"{CALLBACK}/other")),
        (admin, app.url(client_id="agent")),
        (admin, app.url(client_id="no\0body")),
        (admin, app.url() + "&scope=mcp&scope=chat"),
        (Visitor(gateway), web.url(redirect_uri=None, scope="nonsense")),
    ]:
        refused = visitor.get(url)
        assert (refused.status_code, "location" in refused.headers) == (400, False)


def test_the_consent_page_shows_everything_as_text_and_needs_its_own_form(gateway, admin):
    app = App(gateway, client_name="<b>Trusted</b>\u202e")
    page = admin.get(app.url(scope="mcp traces:read"))
    for text in ("&lt;b&gt;Trusted&lt;/b&gt;</bdi>", "unverified", app.id, CALLBACK, "<code>traces:read</code>"):
        assert text in page.text
    assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
    assert admin.submit(page, decision="approve", csrf="").status_code == 403
    assert admin.submit(page, decision="approve", origin="http://127.0.0.1:1").status_code == 403
    assert Visitor.operator(gateway).submit(page, decision="approve").status_code == 403
    assert answer_of(admin.submit(page))["error"] == "access_denied"
    assert gateway.sql("SELECT * FROM grants WHERE client = ?", app.id) == []


def test_a_token_has_at_most_what_the_operator_holds(gateway, admin, app):
    assert app.connect(admin)["scope"] == "mcp chat"
    assert app.connect(admin, scope=" tools:write  offline_access mcp")["scope"] == "mcp tools:write"
    limited = Visitor.operator(gateway, "mcp traces:read", tools=["look"])
    assert "<code>access:write</code>, which you do not hold" in limited.get(app.url(scope="mcp access:write")).text
    tokens = app.connect(limited, scope="mcp access:write")
    assert (tokens["scope"], gateway.tool_names(tokens["access_token"])) == ("mcp", ["look"])
    assert error_of(app.refresh(tokens, scope="mcp traces:read")) == (400, "invalid_scope")
    assert app.refresh(tokens, scope="mcp offline_access").json()["scope"] == "mcp"
    assert app.authorize(limited, scope="access:write")["error"] == "invalid_scope"


def test_a_consent_is_for_its_resource_alone(gateway, admin, app):
    code = app.authorize(admin, scope="mcp tools:read", resource=f"{gateway.url}/mcp/")["code"]
    assert error_of(app.redeem(code, resource=gateway.url)) == (400, "invalid_target")
    tokens = app.redeem(code).json()
    assert error_of(app.refresh(tokens, resource=f"{gateway.url}/admin/mcp")) == (400, "invalid_target")
    tokens = app.refresh(tokens).json()
    assert (works(gateway, tokens), gateway.api("GET", "/tools", token=tokens["access_token"]).status_code) == (
        True,
        401,
    )
    assert not works(gateway, app.connect(admin, resource=f"{gateway.url}/admin/mcp"))
    assert works(
        gateway, app.redeem(app.authorize(admin, resource=gateway.url)["code"], resource=f"{gateway.url}/").json()
    )


def test_a_code_works_once_in_time_for_its_client_with_its_verifier(gateway, admin, app):
    code = app.authorize(admin)["code"]
    assert error_of(app.redeem(code, code_verifier="x" * 43)) == (400, "invalid_grant")
    assert error_of(app.redeem(code, code_verifier="")) == (400, "invalid_request")
    assert error_of(app.redeem(code, client_id=App(gateway).id)) == (400, "invalid_grant")
    tokens = app.redeem(code).json()
    assert works(gateway, tokens)
    assert error_of(app.redeem(code)) == error_of(app.refresh(tokens)) == (400, "invalid_grant")
    assert not works(gateway, tokens)
    raced, late = app.authorize(admin)["code"], app.authorize(admin)["code"]
    with ThreadPoolExecutor(4) as pool:
        assert sorted(response.status_code for response in pool.map(app.redeem, [raced] * 4)) == [200, 400, 400, 400]
    age(gateway, "grants", where="redeemed_at IS NULL")
    assert error_of(app.redeem(late)) == (400, "invalid_grant")


def test_a_rotated_token_has_a_grace_period_and_then_ends_its_grant(gateway, admin, app):
    first, bystander = app.connect(admin), app.connect(admin)
    assert error_of(App(gateway).refresh(first)) == (400, "invalid_grant")
    with ThreadPoolExecutor(3) as pool:
        renewed = [response.json() for response in pool.map(app.refresh, [first] * 3)]
    assert len({tokens["refresh_token"] for tokens in (first, *renewed)}) == 4
    assert all(works(gateway, tokens) for tokens in renewed)
    age(gateway, "refresh_tokens", "rotated_at")
    assert error_of(app.refresh(first)) == error_of(app.refresh(renewed[0])) == (400, "invalid_grant")
    assert [works(gateway, tokens) for tokens in (*renewed, bystander)] == [False, False, False, True]
    assert gateway.get("/changes", limit=1)["items"][0]["after"]["why"] == "refresh_token_reused"


@pytest.mark.parametrize("kept", [0, 1])
def test_parallel_refreshes_do_not_fork_a_grant(gateway, admin, app, kept):
    first = app.connect(admin)
    siblings = [app.refresh(first).json() for _ in range(2)]
    age(gateway, "refresh_tokens", "rotated_at")
    newest = app.refresh(siblings.pop(kept)).json()
    age(gateway, "refresh_tokens", "rotated_at")
    assert works(gateway, newest := app.refresh(newest).json())
    assert error_of(app.refresh(siblings[0])) == (400, "invalid_grant")
    assert not works(gateway, newest)


def test_each_way_of_ending_a_consent_works_at_once(gateway, app):
    for way in (
        lambda tokens, _: app.post("revoke", token=tokens["refresh_token"]).raise_for_status(),
        lambda *_: gateway.ok("DELETE", f"/tokens/{gateway.get('/tokens', limit=1)['items'][0]['id']}"),
        lambda _, operator: gateway.ok("DELETE", f"/operators/{operator.name}"),
        lambda *_: gateway.ok("DELETE", f"/clients/{app.id}"),
    ):
        tokens = app.connect(operator := Visitor.operator(gateway))
        assert works(gateway, tokens)
        way(tokens, operator)
        assert (works(gateway, tokens), app.refresh(tokens).status_code) == (False, 400)


def test_introspection_tells_a_client_of_its_own_tokens_and_an_admin_of_all(gateway, admin):
    app, other = (App(gateway, token_endpoint_auth_method="client_secret_basic") for _ in range(2))
    tokens = app.connect(admin, scope="mcp", resource=f"{gateway.url}/mcp")
    other.connect(admin, scope="access:write")
    token, endpoint = tokens["access_token"], f"{gateway.url}/oauth/introspect"
    told = app.post("introspect", token=token).json()
    expected = {"active": True, "client_id": app.id, "sub": admin.name, "scope": "mcp", "aud": f"{gateway.url}/mcp"}
    assert (told.items() >= expected.items(), told["exp"] - told["iat"]) == (True, 3600)
    assert (
        gateway.http.post(endpoint, data={"token": token}, auth=gateway.new_client("rs", "access:write")).json() == told
    )
    assert app.post("introspect", token=tokens["refresh_token"]).json()["active"]
    assert gateway.http.post(endpoint, data={"token": token}).status_code == 401
    assert other.post("introspect", token=token).json() == {"active": False}
    app.post("revoke", token=token)
    assert app.post("introspect", token=token).json() == app.post("introspect", token="x").json() == {"active": False}


def test_a_url_can_be_a_client_id(gateway, admin):
    with closing(WebSite()) as site:
        app = App(gateway, f"{site.url}/client.json")
        site.pages["/client.json"] = {"client_id": app.id, "client_name": "Code", "redirect_uris": [CALLBACK]}
        assert admin.get(app.url()).status_code == 400
        with settings(gateway, "[oauth]\nallow_private_addresses = true"):
            assert Visitor(gateway).get(app.url()).headers["location"].startswith("/console/signin")
            assert site.requests == []
            tokens = app.refresh(app.connect(admin)).json()
            assert (
                gateway.trace(gateway.call("act", token=tokens["access_token"]))["client"] == f"{app.id}#{admin.name}"
            )
            site.pages["/client.json"]["redirect_uris"] = ["http://localhost/moved"]
            assert admin.get(app.url()).status_code == 400
            gateway.ok("DELETE", f"/clients/{app.id}")
            assert admin.get(app.url(redirect_uri=None)).status_code == 400
    assert not works(gateway, tokens)


@pytest.mark.parametrize("is_document", [True, False])
def test_operators_who_share_a_client_id_are_separate_actors(gateway, app, is_document):
    people = [Visitor.operator(gateway) for _ in range(2)]
    with closing(WebSite()) as site, settings(gateway, "[oauth]\nallow_private_addresses = true"):
        app = App(gateway, f"{site.url}/shared.json") if is_document else app
        site.pages["/shared.json"] = {"client_id": app.id, "redirect_uris": [CALLBACK]}
        alice, bob, alice_again = (
            app.connect(person, scope="mcp access:write calls:decide")["access_token"]
            for person in (*people, people[0])
        )
    bot = gateway.ok("POST", "/tokens", {"scope": "mcp"}, token=alice)["client"]
    actor = f"{app.id}#{people[0].name}" if is_document else app.id
    assert gateway.get("/changes", target=bot)["items"][0]["actor"] == actor
    run = gateway.open_run(alice)
    gateway.call("act", token=alice, meta=key("once"))
    for token, is_hers in ((bob, False), (alice_again, True)):
        assert gateway.api("POST", f"/clients/{bot}/rotate", token=token).is_success == is_hers
        assert gateway.api("POST", "/tokens", {"scope": "mcp", "client": bot}, token=token).is_success == is_hers
        assert gateway.request("GET", f"/v1/runs/{run}", token=token).is_success == is_hers
        assert is_replay(gateway.call("act", token=token, meta=key("once"))) == is_hers
    gateway.patch("act", require_approval=True)
    held = gateway.call("act", {"n": 1}, token=bob)
    gateway.ok("DELETE", "/tools/act/overrides")
    for token in (alice, bob):
        assert gateway.api("POST", f"/calls/{id_of(held)}/approve", token=token).status_code == 403
    gateway.ok("DELETE", f"/clients/{app.id}")
    assert gateway.trace(held)["code"] == "approval_expired"


def test_revoking_an_operator_expires_the_calls_that_they_have_waiting(gateway, app):
    people = [Visitor.operator(gateway) for _ in range(3)]
    gateway.patch("act", require_approval=True)
    held = [gateway.call("act", token=app.connect(person)["access_token"]) for person in people]
    gateway.ok("DELETE", "/tools/act/overrides")
    for person, call in zip(people[:2], held, strict=False):
        gateway.ok("DELETE", f"/operators/{person.name}")
        assert gateway.trace(call)["code"] == "approval_expired"
        assert gateway.api("POST", f"/calls/{id_of(call)}/approve").status_code == 409
    assert gateway.ok("POST", f"/calls/{id_of(held[2])}/approve")["status"] == "succeeded"


def test_no_secret_is_stored_or_logged(gateway, admin):
    app = App(gateway, token_endpoint_auth_method="client_secret_post")
    tokens = app.redeem(code := app.authorize(admin)["code"]).json()
    link = gateway.ok("POST", f"/operators/{admin.name}/link")["link"].rpartition("/")[2]
    kept = gateway.stored() + gateway.log
    issued = [code, link, app.info["client_secret"], tokens["access_token"], tokens["refresh_token"]]
    assert [secret for secret in (*issued, admin.cookies["counterfoil_session"]) if secret in kept] == []
    assert "Traceback" not in gateway.log
