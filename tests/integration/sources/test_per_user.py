"""Each person's own account at a source. Whose account acted is judged by what the source received."""

import json
from contextlib import closing
from urllib.parse import parse_qsl, urlsplit

import pytest

from counterfoil import verify_receipt
from counterfoil.config.model import SourceConfig
from counterfoil.errors import Problem

from tests.support.gateway import bare, code_of, id_of, key, receipt_of, text_of
from tests.support.oauth import App, Visitor, settings
from tests.support.outside import IdentityProvider
from tests.support.people import Person, link_in, mcp_source, press, sign_in
from tests.support.rest import RestApi, document, parameter

TASK = {"parameters": [parameter("id")]}
DOCUMENT = document(
    {"/tasks/{id}": {"get": TASK | {"operationId": "get_task"}, "delete": TASK | {"operationId": "delete_task"}}},
    components={"securitySchemes": {"key": {"type": "apiKey", "in": "header", "name": "X-Api-Key"}}},
)


def rest_source(api, more=""):
    return f"""
        [sources.tasks]
        openapi = "{api.url}/openapi.json"
        per_user = true
        headers = {{ Authorization = "Bearer shared-by-all", Accept-Language = "en" }}
        {more}
        [tools.delete_task]
        confirm = {{ tool = "get_task", arguments = {{ id = "arguments.id" }}, that = "check_status == `404`" }}
    """


def keys_sent(api):
    return [each.headers["X-Api-Key"] for each in api.received]


@pytest.fixture(scope="module")
def api():
    with closing(RestApi()) as api:
        api.fixed["/openapi.json"] = (200, DOCUMENT)
        yield api


@pytest.fixture(scope="module")
def gateway(serve_shared, api):
    return serve_shared(rest_source(api))


def test_two_people_of_one_application_act_with_their_own_keys(gateway, api):
    app = App(gateway)
    ann = Person(gateway, app).paste("tasks", "  Bearer key-of-ann\n")
    bob = Person(gateway, app).paste("tasks", "key-of-bob")
    api.will((200, {}), (404, {}), (200, {}), (404, {}))
    receipts = [receipt_of(each.call("delete_task", {"id": "1"}, meta=key("same"))) for each in (ann, bob)]

    assert keys_sent(api) == ["key-of-ann"] * 2 + ["key-of-bob"] * 2
    assert {(each.headers["Authorization"], each.headers["Accept-Language"]) for each in api.received} == {(None, "en")}
    claims = [verify_receipt(receipt, gateway.jwks) for receipt in receipts]
    assert [(each["account"], each["confirmed"]) for each in claims] == [(ann.name, True), (bob.name, True)]


def test_only_the_person_can_use_their_link(gateway, api):
    ann, bob = Person(gateway), Person(gateway)
    api.will()
    link = link_in(ann.call("get_task", {"id": "1"}))
    assert Visitor(gateway).get(link).headers["location"].startswith("/console/signin")
    assert bob.visitor.get(link).status_code == 403
    page = ann.visitor.get(link)
    assert press(bob.visitor, page, "key", "tasks", key="key-of-bob").status_code == 403
    assert (
        press(Visitor(gateway), page, "key", "tasks", key="key-of-bob")
        .headers["location"]
        .startswith("/console/signin")
    )
    assert press(ann.visitor, page, "key", "tasks", key="key-of-ann", csrf="other").status_code == 403
    assert code_of(ann.call("get_task", {"id": "1"})) == "account_not_connected"
    assert api.received == []

    assert press(ann.visitor, page, "key", "tasks", key="key-of-ann").status_code == 303
    assert code_of(ann.call("get_task", {"id": "1"})) is None
    assert code_of(bob.call("get_task", {"id": "1"})) == "account_not_connected"
    assert keys_sent(api) == ["key-of-ann"]


def test_naming_a_person_as_the_subject_gets_nothing(gateway, api):
    ann = Person(gateway).paste("tasks", "key-of-ann")
    api.will()
    for token in (gateway.new_token("mcp"), Person(gateway).token):
        refused = gateway.call("get_task", {"id": "1"}, token=token, headers={"Counterfoil-Subject": ann.name})
        assert code_of(refused) == "account_not_connected"
    assert "http" not in text_of(gateway.call("get_task", {"id": "1"}, token=gateway.new_token("mcp")))
    assert api.received == []


def test_a_row_that_is_given_to_someone_else_is_not_believed(gateway):
    ann, bob = Person(gateway).paste("tasks", "key-of-ann"), Person(gateway)
    gateway.sql(f"UPDATE accounts SET person = '{bob.name}' WHERE person = '{ann.name}'")
    assert code_of(bob.call("get_task", {"id": "1"})) == "account_not_connected"


def test_a_key_is_never_shown_or_stored_in_the_clear(gateway, api):
    ann = Person(gateway).paste("tasks", "key-that-is-echoed")
    api.will(lambda request: (200, {"seen": request.headers["X-Api-Key"]}))
    answer = ann.call("get_task", {"id": "1"})
    shown = [answer, gateway.trace(answer), gateway.get("/accounts"), gateway.get("/changes")]
    assert "seen" in text_of(answer)
    assert "key-that-is-echoed" not in json.dumps(shown) + ann.visitor.get("/console/accounts").text + gateway.log
    assert "key-that-is-echoed" not in gateway.stored()


@pytest.mark.parametrize("pasted", ["", "two words", "clé", "a\r\nX-Other:b", "k" * 8001], ids=range(5))
def test_a_key_that_cannot_be_sent_is_refused(gateway, pasted):
    refused = Person(gateway).press("key", "tasks", key=pasted)
    assert (refused.status_code, "Copy it again" in refused.text) == (422, True)


def test_a_refused_key_gets_the_link_and_no_second_try(gateway, api):
    ann = Person(gateway).paste("tasks", "key-of-ann")
    api.will((401, {}))
    assert link_in(ann.call("delete_task", {"id": "1"}))
    assert api.requests == ["DELETE /tasks/1"]


@pytest.mark.parametrize("by", ["person", "admin", "operator"])
def test_an_account_can_be_revoked(gateway, by):
    ann = Person(gateway).paste("tasks", "key-of-ann")
    (account,) = [each for each in gateway.get("/accounts")["items"] if each["person"] == ann.name]
    assert gateway.api("DELETE", f"/accounts/{account['id']}", token=ann.token).status_code in (401, 403)
    if by == "person":
        assert [ann.press("disconnect", "tasks").status_code for _ in range(2)] == [303, 303]
    elif by == "admin":
        assert ann.name in gateway.cli("account", "list").stdout
        assert gateway.cli("account", "revoke", account["id"]).returncode == 0
    else:
        gateway.ok("DELETE", f"/operators/{ann.name}")
    assert account not in gateway.get("/accounts")["items"]
    assert by == "operator" or link_in(ann.call("get_task", {"id": "1"}))


def test_the_preview_and_the_approved_call_use_the_requesters_account(gateway, api):
    ann = Person(gateway).paste("tasks", "key-of-ann")
    with settings(
        gateway, 'require_approval = true\npreview = { tool = "get_task", arguments = { id = "arguments.id" } }'
    ):
        api.will((200, {"title": "Old"}), (200, {}), (404, {}))
        held = ann.call("delete_task", {"id": "7"})
        approve = f"/calls/{id_of(held)}/approve"
        ann.press("disconnect", "tasks")
        assert "still waiting" in gateway.api("POST", approve, {}).text

        ann.paste("tasks", "new-key-of-ann")
        done = gateway.ok("POST", approve, {})
    assert keys_sent(api) == ["key-of-ann", "new-key-of-ann", "new-key-of-ann"]
    assert verify_receipt(done["receipt"], gateway.jwks)["account"] == ann.name


def test_a_key_goes_where_the_config_says_and_never_to_a_new_address(serve, api):
    place = 'account = { query = { token = "{key}" }, headers = { X-App-Key = "of-the-team" } }'
    gateway = serve(rest_source(api, place))
    ann = Person(gateway).paste("tasks", "key&of=ann")
    api.will()
    ann.call("get_task", {"id": "1"})
    assert (api.requests, api.received[0].headers["X-App-Key"]) == (
        ["GET /tasks/1?token=key%26of%3Dann"],
        "of-the-team",
    )

    with closing(RestApi()) as other:
        gateway.config.write_text(rest_source(api, f'base_url = "{other.url}"'))
        gateway.ok("POST", "/sources/reload")
        assert link_in(ann.call("get_task", {"id": "1"}))
        assert other.received == []


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"command": "x"}, "'per_user' goes with 'url' or 'openapi'"),
        ({"url": "https://team:secret@example.com/mcp"}, "must hold no credential"),
        ({"url": "https://example.com/mcp?api_key=x"}, "must hold no credential"),
        ({"url": "https://example.com/mcp", "account": {"headers": {"X-Key": "x"}}}, "say where the key goes"),
    ],
)
def test_a_config_that_cannot_keep_people_apart_is_refused(fields, cause):
    with pytest.raises(Problem, match=cause):
        SourceConfig.parse(fields | {"per_user": True}, "invalid_config")


# An MCP server with OAuth. Another gateway plays it: it registers clients, and revokes a refresh token that is reused.


@pytest.fixture(scope="module")
def upstream(serve_shared):
    return serve_shared(bare("bare", "--tasks"))


def grants_of(upstream, name):
    return upstream.sql(f"SELECT count(*) FROM grants WHERE operator = '{name}' AND revoked_at IS NULL")[0][0]


def test_people_sign_in_at_an_mcp_server_that_lists_nothing_before(serve, upstream):
    gateway = serve(mcp_source(upstream))
    assert (gateway.tool_names(), gateway.source("team")["state"]) == ([], "up")
    ann, bob = Person(gateway), Person(gateway)
    name_there, back = sign_in(ann, upstream)
    assert bob.visitor.get(back).status_code == 403
    assert ann.visitor.get(back).status_code == 303
    assert "look" in gateway.tool_names()

    assert "refused that key" in bob.press("key", "team", key="cft_not-a-token").text
    assert link_in(bob.call("look"))
    bob.paste("team", upstream.new_token("mcp", "bob-there"))
    gateway.restart()
    assert [code_of(each.call("look")) for each in (ann, bob)] == [None, None]
    newest, before = [trace["client"] for trace in upstream.get("/traces", limit=2)["items"]]
    assert (newest, before) == (
        "bob-there",
        upstream.sql(f"SELECT client FROM grants WHERE operator = '{name_there}'")[0][0],
    )

    ann.press("disconnect", "team")
    assert ann.visitor.get(back).status_code == 303  # As by the browser's back button.
    assert link_in(ann.call("look"))
    assert grants_of(upstream, name_there) == 0


def test_a_refused_sign_in_connects_nothing(serve, upstream):
    gateway = serve(mcp_source(upstream))
    ann = Person(gateway)
    _, back = sign_in(ann, upstream, "deny")
    assert "did not work" in ann.visitor.get(back).text
    assert gateway.get("/accounts")["items"] == []


def test_shared_headers_only_list_the_tools(serve, upstream):
    shared = upstream.new_token("mcp", "for-listing")
    gateway = serve(mcp_source(upstream) + f'headers = {{ Authorization = "Bearer {shared}" }}')
    assert link_in(Person(gateway).call("look"))
    assert code_of(Person(gateway).paste("team", upstream.new_token("mcp", "carol")).call("look")) is None
    assert upstream.get("/traces", client="for-listing")["items"] == []


# People of an identity provider


def test_a_person_of_the_identity_provider_signs_in_there(serve, api):
    with closing(IdentityProvider()) as provider, closing(RestApi()) as endpoints:
        metadata = provider.pages["/.well-known/openid-configuration"]
        metadata |= {"authorization_endpoint": f"{endpoints.url}/authorize", "token_endpoint": f"{endpoints.url}/token"}
        gateway = serve(rest_source(api) + provider.config() + 'client_id = "gateway"')
        token = provider.token(sub="ada", scope="gateway.use")
        link = link_in(gateway.call("get_task", {"id": "1"}, token=token))

        def signed_in_as(subject):
            visitor = Visitor(gateway)
            asked = dict(parse_qsl(urlsplit(visitor.get(link).headers["location"]).query))
            back = f"{asked['redirect_uri']}?code=c&state={asked['state']}"
            endpoints.will((200, {"access_token": provider.token(sub=subject, scope="gateway.use")}))
            assert Visitor(gateway).get(back).status_code == 403
            assert visitor.get(back).status_code == 303
            assert (asked["code_challenge_method"], b"code_verifier=" in endpoints.received[0].body) == ("S256", True)
            return visitor

        assert signed_in_as("eve").get(link).status_code == 403
        assert Visitor.operator(gateway).get(link).headers["location"].startswith(endpoints.url)
        ada = signed_in_as("ada")
        assert press(ada, ada.get(link), "key", "tasks", key="key-of-ada").status_code == 303
        assert not ada.is_signed_in  # To the rest of the console.

        api.will((200, {}), (404, {}))
        deleted = gateway.call("delete_task", {"id": "1"}, token=token)
        assert verify_receipt(receipt_of(deleted), gateway.jwks)["account"] == "idp:ada"
        assert keys_sent(api) == ["key-of-ada"] * 2
