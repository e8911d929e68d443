import asyncio
import re
from contextlib import closing

import pytest
from mcp import Client
from mcp.client.oauth import ClientCredentialsAuth

from counterfoil.auth.principal import Principal
from counterfoil.auth.scopes import SCOPES
from counterfoil.config.loading import EXAMPLE, load_config
from counterfoil.home import Home
from counterfoil.mcp.door import McpDoor
from counterfoil.node import Node
from counterfoil_admin.app import create_app
from counterfoil_admin.site import Site

from tests.support.gateway import bare, eventually

PUBLIC = {
    "/healthz",
    "/readyz",
    "/admin/v1/openapi.json",
    "/.well-known/receipt-keys.json",
    "/.well-known/oauth-authorization-server",
    "/.well-known/oauth-protected-resource",
    "/.well-known/oauth-protected-resource/mcp",
    "/oauth/token",
    "/oauth/revoke",
}


@pytest.fixture(scope="module")
def gateway(serve_shared):
    return serve_shared(bare())


def test_every_route_is_closed_unless_listed_as_public(gateway, tmp_path):
    node = Node(Home(tmp_path), load_config(EXAMPLE), "http://127.0.0.1")
    with closing(node.database):
        routes = create_app(node, McpDoor(node), Site("127.0.0.1", 1)).routes
    assert {route.path for route in routes} > PUBLIC
    for route in routes:
        path = re.sub(r"\{.*?\}", "x", route.path)
        for method in route.methods - {"HEAD"}:
            response = gateway.http.request(method, gateway.url + path)
            assert (response.status_code == 401) == (route.path not in PUBLIC), (method, path)
            if route.path not in PUBLIC:
                assert "resource_metadata=" in response.headers["www-authenticate"]
                all_others = gateway.new_token(" ".join(SCOPES.keys() - route.scopes))
                response = gateway.request(method, path, token=all_others)
                assert (response.status_code, response.json()["code"]) == (403, "insufficient_scope"), (method, path)
                assert f'error="insufficient_scope", scope="{route.scopes[0]}"' in response.headers["www-authenticate"]
    assert gateway.http.get(f"{gateway.url}/not/a/route").status_code == 401


@pytest.mark.anyio
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_the_sdk_gets_from_a_bare_url_to_a_call(gateway, host):
    client_id, secret = gateway.new_client(f"sdk-{host}", "mcp tools:write")
    base = f"http://{host}:{gateway.port}"
    auth = ClientCredentialsAuth(f"{base}/mcp", issuer=base, client_id=client_id, client_secret=secret, scopes=["mcp"])
    async with asyncio.timeout(30), Client(f"{base}/mcp", auth=auth) as client:
        assert not (await client.call_tool("look")).is_error
    [token] = gateway.get("/tokens", client=client_id)["items"]
    assert (token["scope"], token["audience"]) == ("mcp", "/mcp")


def test_the_token_endpoint(gateway):
    client = gateway.new_client("grants", "mcp traces:read")

    def error(credentials=client, **form):
        response = gateway.grant(credentials, **form)
        return response.status_code, response.json().get("error")

    granted = gateway.grant(client, scope=" traces:read  offline_access ")
    assert granted.json() | {"access_token": ""} == {
        "token_type": "Bearer",
        "access_token": "",
        "expires_in": 3600,
        "scope": "traces:read",
    }
    assert granted.headers["cache-control"] == "no-store"
    assert gateway.grant(None, client_id=client[0], client_secret=client[1]).json()["scope"] == "mcp"
    assert error(scope="mcp tools:write") == error(scope='é"') == (400, "invalid_scope")
    assert error(("grants", "wrong")) == error(("agent", "x")) == error(("a\0", "x")) == (401, "invalid_client")
    assert error(grant_type="password") == error(grant_type='é"') == (400, "unsupported_grant_type")
    assert error(resource="https://other.example/mcp") == error(resource="http://[") == (400, "invalid_target")
    assert error(scope=["mcp", "traces:read"]) == (400, "invalid_request")


@pytest.mark.parametrize(
    ("resource", "mcp", "admin"), [(None, 200, 200), ("/", 200, 200), ("/mcp/", 200, 401), ("/admin/v1", 401, 200)]
)
def test_a_token_works_only_at_its_resource(gateway, resource, mcp, admin):
    client = gateway.new_client(f"audience-{len(resource or '')}", "mcp tools:read")
    form = {"resource": gateway.url + resource} if resource else {}
    token = gateway.grant(client, scope="mcp tools:read", **form).json()["access_token"]
    assert gateway.rpc("tools/list", token=token).status_code == mcp
    assert gateway.api("GET", "/tools", token=token).status_code == admin


def test_each_way_of_revoking_works_at_once(gateway):
    client, other = gateway.new_client("revoked", "mcp"), gateway.new_client("bystander", "mcp")

    def revoke(token, credentials):
        return gateway.http.post(f"{gateway.url}/oauth/revoke", data={"token": token}, auth=credentials)

    for way in (
        lambda token: revoke(token, client).raise_for_status(),
        lambda _: gateway.ok("DELETE", f"/tokens/{gateway.get('/tokens', limit=1)['items'][0]['id']}"),
        lambda _: gateway.ok("DELETE", "/clients/revoked"),
    ):
        token = gateway.grant(client).json()["access_token"]
        assert revoke(token, other).status_code == 400
        assert gateway.rpc("tools/list", token=token).status_code == 200
        way(token)
        assert 'error="invalid_token"' in gateway.rpc("tools/list", token=token).headers["www-authenticate"]
    assert gateway.grant(client).status_code == 401


def test_tokens_expire_and_rotated_secrets_stop(gateway):
    token = gateway.ok("POST", "/tokens", {"scope": "mcp", "ttl": "1s"})["token"]
    eventually(lambda: gateway.rpc("tools/list", token=token).status_code == 401, 10)
    old = gateway.new_client("rotated", "mcp")
    new = gateway.ok("POST", "/clients/rotated/rotate")["client_secret"]
    assert (gateway.grant(old).status_code, gateway.grant(("rotated", new)).status_code) == (401, 200)
    assert not any(new.encode() in path.read_bytes() for path in gateway.home.glob("counterfoil.db*"))


def test_nobody_grants_more_than_they_hold(gateway):
    scope = "access:write mcp"
    token = gateway.grant(gateway.new_client("granter", scope, ["git_*"]), scope=scope).json()["access_token"]

    def post(path, **body):
        return gateway.api("POST", path, body, token=token)

    assert post("/clients", name="child", scope="mcp").json()["tools"] == ["git_*"]
    assert post("/tokens", scope="mcp", client="child").status_code == 201
    for response in (
        post("/clients", name="wider", scope="mcp tools:write"),
        post("/clients", name="wider", scope="mcp", tools=["*"]),
        post("/tokens", scope="traces:read"),
        post("/tokens", scope="mcp", client="agent"),
        post("/clients/agent/rotate"),
    ):
        assert (response.status_code, response.json()["code"]) == (403, "forbidden")
    assert post("/clients", name="local", scope="mcp").status_code == 422
    assert post("/clients", name="child", scope="mcp").status_code == 409


@pytest.mark.parametrize(
    ("own", "wanted", "covered"),
    [("git_*", "git_a*", True), ("git_*", "git_add", True), ("git_*", "g*", False), ("git_?", "git_*", False)],
)
def test_a_glob_is_covered_only_where_that_is_certain(own, wanted, covered):
    assert Principal("a", frozenset(), (own,)).covers(wanted) is covered


def test_no_auth_opens_mcp_alone(serve):
    gateway = serve(bare(), "--no-auth")

    async def call():
        async with Client(f"{gateway.url}/mcp") as client:
            return await client.call_tool("act")

    assert gateway.get(f"/traces/{asyncio.run(call()).meta['counterfoil/call']}")["client"] == "anonymous"
    assert gateway.http.get(f"{gateway.url}/admin/v1/tools").status_code == 401


def test_behind_a_proxy_everything_names_the_public_url(serve):
    gateway = serve(bare(), "--public-url", "https://Tools.example.com:443/")
    public = "https://tools.example.com"
    resource = gateway.http.get(f"{gateway.url}/.well-known/oauth-protected-resource/mcp").json()
    issuer = gateway.http.get(f"{gateway.url}/.well-known/oauth-authorization-server").json()["issuer"]
    assert (resource["resource"], resource["authorization_servers"], issuer) == (f"{public}/mcp", [public], public)
    token = gateway.grant(gateway.new_client("far", "mcp"), resource=f"{public}/mcp").json()["access_token"]
    assert gateway.rpc("tools/list", token=token, headers={"Host": "tools.example.com"}).status_code == 200
