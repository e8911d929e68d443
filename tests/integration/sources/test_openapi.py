"""A REST API behind a real gateway. What was sent is judged by the API's own record."""

import json
import uuid
from base64 import b64encode
from contextlib import closing

import pytest

from counterfoil import verify_receipt

from tests.support.gateway import code_of, eventually, receipt_of, text_of
from tests.support.rest import RestApi, body, document, parameter

TOKEN = "the-apis-own-token"
QUERY_KEY = "the-apis-query-key"
PATHS = {
    "/tasks": {"post": {"operationId": "create_task", "requestBody": body({"properties": {"title": {}}})}},
    "/tasks/{id}": {
        "parameters": [parameter("id")],
        "get": {"operationId": "get_task", "responses": {"200": body({"type": "object", "required": ["id"]})}},
        "delete": {"operationId": "delete_task"},
    },
    "/broken": {"get": {"operationId": "broken", "parameters": [{"$ref": "other.json#/p"}]}},
}
CONFIRM = {"tool": "get_task", "arguments": {"id": "arguments.id"}}


@pytest.fixture(scope="module")
def api():
    with closing(RestApi()) as api:
        api.fixed["/openapi.json"] = (200, document(PATHS, servers=[{"url": "/v2"}]))
        yield api


@pytest.fixture(scope="module")
def shared(serve_shared, api):
    source = f'[sources.tasks]\nopenapi = "{api.url}/openapi.json"\nquery = {{ api_key = "{QUERY_KEY}" }}\n'
    return serve_shared(source + f'headers = {{ Authorization = "Bearer {TOKEN}" }}\n')


@pytest.fixture
def gateway(shared, api):
    api.will()
    shared.token = shared.new_token("mcp", f"agent-{uuid.uuid4().hex[:8]}")
    yield shared
    shared.ok("DELETE", "/tools/delete_task/overrides")


def outcome(gateway, result):
    return verify_receipt(receipt_of(result), gateway.jwks, any_outcome=True)["outcome"]


def test_a_get_is_a_look_up_and_an_answer_that_does_not_fit_still_arrives(gateway, api):
    api.will((200, [1, 2]), (200, {"next": f"/tasks?api_key={QUERY_KEY}", "echo": TOKEN}), (404, {"message": "No."}))
    listed, linked, missing = (gateway.call("get_task", {"id": "T 1"}) for _ in range(3))
    assert (text_of(listed), receipt_of(listed), listed["_meta"]["counterfoil/http-status"]) == ("[1, 2]", None, 200)
    assert (list(linked["structuredContent"]), TOKEN in str(linked), QUERY_KEY in str(linked)) == (
        ["next", "echo"],
        False,
        False,
    )
    assert (missing["isError"], text_of(missing)) == (True, 'HTTP 404 Not Found\n{"message": "No."}')
    assert (api.requests[0], api.received[0].headers["Authorization"]) == (
        f"GET /v2/tasks/T%201?api_key={QUERY_KEY}",
        f"Bearer {TOKEN}",
    )
    assert gateway.token not in str(api.received[0].headers)
    assert not any(secret in gateway.log + gateway.stored() for secret in (TOKEN, QUERY_KEY))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ((204, b""), "succeeded"),
        ((200, {"id": "T-1"}), "succeeded"),
        ((200, b"\x89PNG\0", {"Content-Type": "image/png"}), "succeeded"),
        ((200, {"ok": False}), "failed"),
        ((404, {}), "failed"),
        ((408, {"error": "The request timed out."}), "failed"),
        ((429, {}, {"Retry-After": "0"}), "failed"),
        ((307, b"", {"Location": "/v2/elsewhere"}), "failed"),
        ((303, b"", {"Location": "/v2/elsewhere"}), "unknown"),
        ((500, {"error": "Not found."}), "unknown"),
        ((503, {}, {"Retry-After": "0"}), "unknown"),
        ((200, b"{", {"Content-Length": 99, "Connection": "close"}), "unknown"),
        ((200, b"x" * (16 * 1024**2 + 1)), "unknown"),
        (None, "unknown"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_status_decides_the_outcome_and_nothing_is_sent_twice(gateway, api, reply, expected):
    api.will(reply)
    result = gateway.call("delete_task", {"id": "T-1"})
    assert (outcome(gateway, result), result["isError"]) == (expected, expected != "succeeded")
    if expected == "unknown":
        assert code_of(gateway.call("delete_task", {"id": "T-1"})) == "outcome_unknown"
    assert len(api.received) == 1


@pytest.mark.parametrize(
    ("rule", "replies", "expected"),
    [
        ("check_status == `404`", [(204, b""), (404, {})], "succeeded"),
        ("check_status == `404`", [(204, b""), (200, {"id": "T-1"})], "unknown"),
        ("check_status == `404`", [(204, b""), (403, {})], "unknown"),
        ("check_status == `404`", [(404, {})], "failed"),
        ("check_status == `404` || check.deleted == `true`", [(204, b""), (200, {"deleted": True})], "succeeded"),
        ("check_status != `200`", [(204, b""), (500, {})], "unknown"),
        ("check_failed", [(204, b""), (410, {})], "succeeded"),
        ("check_failed", [(204, b""), (401, {})], "unknown"),
    ],
)
def test_confirm_sees_the_read_backs_status(gateway, api, rule, replies, expected):
    gateway.patch("delete_task", confirm=CONFIRM | {"that": rule})
    api.will(*replies)
    receipt = verify_receipt(receipt_of(gateway.call("delete_task", {"id": "T-1"})), gateway.jwks, any_outcome=True)
    assert (receipt["outcome"], receipt["confirmed"], len(api.received)) == (
        expected,
        expected == "succeeded",
        len(replies),
    )


def test_arguments_that_cannot_be_sent_are_refused(gateway, api):
    for arguments in ({"id": "../users/1"}, {"id": ""}, {"id": "T-1", "forse": True}):
        result = gateway.call("delete_task", arguments)
        assert (code_of(result), receipt_of(result), api.requests) == ("invalid_arguments", None, [])


def test_no_redirect_is_followed_and_no_cookie_is_kept(gateway, api):
    api.will((302, b"", {"Location": f"{api.url}/elsewhere", "Set-Cookie": "session=ann"}))
    assert "follows no redirect" in text_of(gateway.call("get_task", {"id": "T-1"}))
    gateway.call("get_task", {"id": "T-1"})
    assert [each.headers["Cookie"] for each in api.received] == [None, None]


def test_a_large_answer_is_refused_with_the_limit(gateway, api):
    api.will((200, b"x" * (16 * 1024**2 + 1)))
    assert "larger than 16 MiB" in text_of(gateway.call("get_task", {"id": "T-1"}))


def test_what_cannot_be_served_is_named(gateway):
    assert sorted(gateway.tool_names()) == ["create_task", "delete_task", "get_task"]
    for said in (gateway.cli("sources", "list").stderr, gateway.cli("doctor").stdout, gateway.log):
        assert "cannot serve broken (GET /broken)" in said


def test_a_reload_reads_a_file_again_and_an_api_that_is_down_refuses_calls(serve):
    stopped = RestApi()
    stopped.close()
    config = f'[sources.tasks]\nopenapi = "api.json"\nbase_url = "{stopped.url}"\n'
    gateway = serve(config, files={"api.json": json.dumps(document({"/tasks": PATHS["/tasks"]}))})
    assert code_of(gateway.call("create_task")) == "source_unavailable"
    (gateway.folder / "api.json").write_text(json.dumps(document(PATHS)))
    gateway.ok("POST", "/sources/reload")
    eventually(lambda: "delete_task" in gateway.tool_names())


def test_the_document_gets_credentials_only_from_the_apis_own_host_and_only_if_it_asks(serve, api):
    def guarded(request):
        return (200, document(PATHS)) if request.headers["X-Key"] else (401, {})

    with closing(RestApi()) as other:
        other.will(*[guarded] * 50)
        api.fixed["/guarded.json"] = guarded
        api.fixed["/moved.json"] = (302, b"", {"Location": f"{other.url}/openapi.json"})
        urls = {"own": f"{api.url}/guarded.json", "foreign": f"{other.url}/a.json", "moved": f"{api.url}/moved.json"}
        rest = f'base_url = "{api.url}"\nheaders = {{ X-Key = "{TOKEN}" }}\n'
        gateway = serve("".join(f'[sources.{name}]\nopenapi = "{url}"\n{rest}' for name, url in urls.items()))
        assert [gateway.source(name)["state"] for name in urls] == ["up", "down", "down"]
        assert gateway.source("foreign")["last_error"] == "its document's address answered HTTP 401"
        assert {each.headers["X-Key"] for each in other.received} == {None}


def test_client_credentials_get_a_token_and_a_refused_action_is_not_sent_again(serve, api):
    granted = []

    def grant(request):
        assert (request.headers["Authorization"], request.body) == (
            f"Basic {b64encode(b'me:client-secret').decode()}",
            b"grant_type=client_credentials&scope=tasks",
        )
        granted.append(f"access-token-{len(granted)}")
        return 200, {"access_token": granted[-1], "token_type": "Bearer", "expires_in": 3600}

    schemes = {
        "securitySchemes": {"machine": {"type": "oauth2", "flows": {"clientCredentials": {"tokenUrl": "/token"}}}}
    }
    api.fixed |= {"/token": grant, "/oauth.json": (200, document(PATHS, components=schemes))}
    oauth = 'oauth = { client_id = "me", client_secret = "client-secret", scope = "tasks" }'
    gateway = serve(f'[sources.tasks]\nopenapi = "{api.url}/oauth.json"\n{oauth}\n')
    api.will((401, {}), (200, {}), (401, {}))
    assert not gateway.call("get_task", {"id": "T-1"})["isError"]
    assert outcome(gateway, gateway.call("delete_task", {"id": "T-1"})) == "failed"
    assert outcome(gateway, gateway.call("delete_task", {"id": "T-1"})) == "succeeded"
    assert [each.headers["Authorization"][-1] for each in api.received] == ["0", "1", "1", "2"]
