import asyncio
import re
import secrets
from contextlib import closing

import pytest
from mcp import Client
from mcp.client.oauth import ClientCredentialsAuth

from counterfoil.auth.principal import SCOPES
from counterfoil.config.loading import EXAMPLE, load_config
from counterfoil.home import Home
from counterfoil.mcp.endpoint import McpEndpoint
from counterfoil.node import Node
from counterfoil_admin.app import create_app
from counterfoil_admin.http.lazy import LazyRoutes
from counterfoil_admin.http.urls import ServerAddress

from tests.support.gateway import NEW, bare, eventually
from tests.support.oauth import settings
from tests.support.outside import IdentityProvider

PUBLIC = {
    "/healthz",
    "/readyz",
    "/admin/v1/openapi.json",
    "/.well-known/receipt-keys.json",
    "/.well-known/oauth-authorization-server",
    "/.well-known/oauth-protected-resource",
    "/.well-known/oauth-protected-resource/mcp",
    "/.well-known/oauth-protected-resource/mcp/",
    "/.well-known/oauth-protected-resource/admin/mcp",
    "/.well-known/oauth-protected-resource/admin/mcp/",
    "/oauth/authorize",
    "/oauth/register",
    "/oauth/token",
    "/oauth/revoke",
    "/oauth/introspect",
    "/console/signin",
    "/console/link/{secret}",
    "/console/static/console.css",
    "/console/static/console.js",
}
CALLBACKS = {"/console/accounts/callback/{rest:path}", "/console/accounts/signed-in"}
PAGE = "https://inspector.example"


@pytest.fixture(scope="module")
def gateway(serve_shared):
    return serve_shared(f'{bare()}[server]\nallowed_origins = ["{PAGE}"]\n')


def test_every_route_is_closed_unless_listed_as_public(gateway, tmp_path):
    node = Node(Home(tmp_path), load_config(EXAMPLE), "http://127.0.0.1")
    with closing(node.database):
        parts = create_app(node, McpEndpoint(node), ServerAddress("127.0.0.1", 1)).routes
        routes = [route for part in parts for route in (part.load() if isinstance(part, LazyRoutes) else [part])]
    assert {route.path for route in routes} > PUBLIC
    for route in routes:
        path = re.sub(r"\{.*?\}", "x", route.path)
        for method in route.methods - {"HEAD"}:
            response = gateway.http.request(method, gateway.url + path)
            if route.path in CALLBACKS:
                assert response.status_code == 403
                continue
            if path.startswith("/console") and route.path not in PUBLIC:
                assert response.headers["location"].startswith("/console/signin"), (method, path)
                continue
            assert (response.status_code == 401) == (route.path not in PUBLIC), (method, path)
            if route.path not in PUBLIC:
                assert "resource_metadata=" in response.headers["www-authenticate"]
                all_others = gateway.new_token(" ".join(SCOPES.keys() - route.scopes))
                response = gateway.request(method, path, token=all_others)
                assert (response.status_code, response.json()["code"]) == (403, "insufficient_scope"), (method, path)
                assert f'error="insufficient_scope", scope="{route.scopes[0]}"' in response.headers["www-authenticate"]
    assert gateway.http.get(f"{gateway.url}/not/a/route").status_code == 401
    for path in ("/.well-known/openid-configuration", "/oauth/userinfo"):
        assert gateway.http.get(gateway.url + path).status_code == 404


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
    assert error(resource=[f"{gateway.url}/mcp", f"{gateway.url}/v1"]) == (400, "invalid_target")
    assert error(resource=[f"{gateway.url}/mcp"] * 2) == (200, None)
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


@pytest.mark.parametrize("version", [NEW, "2025-06-18"])
def test_revoking_a_token_ends_its_stream_of_notices(gateway, version):
    revoked = gateway.ok("POST", "/tokens", {"scope": "mcp"})
    url, headers = f"{gateway.url}/mcp", {"Accept": "application/json, text/event-stream"}

    def message(method, **params):
        return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}

    def listen(token):
        headers.update({"Authorization": f"Bearer {token}", "MCP-Protocol-Version": version})
        if version == NEW:
            meta = {"io.modelcontextprotocol/protocolVersion": NEW, "io.modelcontextprotocol/clientCapabilities": {}}
            body = message("subscriptions/listen", _meta=meta, notifications={"toolsListChanged": True})
            assert gateway.http.post(url, headers=headers, json=body).status_code == 400  # the gate goes by the header
            return gateway.http.stream("POST", url, headers=headers | {"Mcp-Method": body["method"]}, json=body)
        if "Mcp-Session-Id" not in headers:
            hello = message(
                "initialize", protocolVersion=version, capabilities={}, clientInfo={"name": "", "version": ""}
            )
            headers["Mcp-Session-Id"] = gateway.http.post(url, headers=headers, json=hello).headers["mcp-session-id"]
            gateway.http.post(url, headers=headers, json={"jsonrpc": "2.0", "method": "notifications/initialized"})
            body = message("subscriptions/listen", notifications={"toolsListChanged": True})
            assert '"error"' in gateway.http.post(url, headers=headers, json=body).text
        return gateway.http.stream("GET", url, headers=headers)

    def hears(stream):
        gateway.patch("look", description=secrets.token_hex(4))
        return any("tools/list_changed" in line for line in stream.iter_lines())

    with listen(revoked["token"]) as stream:
        assert stream.status_code == 200
        gateway.ok("DELETE", f"/tokens/{revoked['id']}")
        assert not hears(stream)
    with listen(gateway.new_token("mcp", revoked["client"])) as stream:
        assert hears(stream)
    assert "Traceback" not in gateway.log


def test_a_token_alone_revokes_itself_unless_its_client_has_a_secret(gateway):
    plain, granted = (
        gateway.new_token("mcp"),
        gateway.grant(gateway.new_client("secretive", "mcp")).json()["access_token"],
    )
    for token, named, answer, afterwards in [
        (granted, {}, 401, 200),
        (granted, {"client_id": "secretive"}, 401, 200),
        (plain, {"client_id": "agent"}, 401, 200),
        (plain, {}, 200, 401),
    ]:
        assert gateway.http.post(f"{gateway.url}/oauth/revoke", data={"token": token, **named}).status_code == answer
        assert gateway.rpc("tools/list", token=token).status_code == afterwards
    assert gateway.grant(None, client_id="agent").status_code == 401


def test_tokens_expire_and_rotated_secrets_stop(gateway):
    token = gateway.ok("POST", "/tokens", {"scope": "mcp", "ttl": "1s"})["token"]
    eventually(lambda: gateway.rpc("tools/list", token=token).status_code == 401, 10)
    old = gateway.new_client("rotated", "mcp")
    new = gateway.ok("POST", "/clients/rotated/rotate")["client_secret"]
    assert (gateway.grant(old).status_code, gateway.grant(("rotated", new)).status_code) == (401, 200)
    assert new not in gateway.stored()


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


@pytest.mark.parametrize("slash", ["", "/"])
@pytest.mark.parametrize(("path", "scope"), [("/mcp", "mcp"), ("/admin/mcp", "tools:read tools:write traces:read")])
def test_each_mcp_endpoint_leads_a_client_or_a_page_to_its_metadata(gateway, path, scope, slash):
    url, metadata = gateway.url + path + slash, f"{gateway.url}/.well-known/oauth-protected-resource"
    refused = gateway.http.post(url, headers={"Origin": PAGE})
    assert refused.headers["www-authenticate"] == f'Bearer resource_metadata="{metadata}{path}", scope="{scope}"'
    assert refused.headers["access-control-allow-origin"] == PAGE
    assert {"WWW-Authenticate", "Mcp-Session-Id"} <= set(refused.headers["access-control-expose-headers"].split(", "))
    resource = gateway.http.get(metadata + path + slash).json()
    assert (resource["resource"], resource["scopes_supported"]) == (gateway.url + path, scope.split())
    assert resource["authorization_servers"] == gateway.http.get(metadata).json()["authorization_servers"]
    assert gateway.http.post(url, headers={"Host": "other.example"}).status_code == 421
    assert gateway.http.post(url, headers={"Origin": "https://other.example"}).status_code == 403


@pytest.mark.parametrize(
    "path",
    ["/mcp", "/admin/mcp/", "/v1/runs", "/admin/v1/tools", "/oauth/token", "/.well-known/oauth-authorization-server"],
)
def test_a_preflight_is_answered_before_authentication_for_allowed_origins(gateway, path):
    needed = "Authorization Content-Type MCP-Protocol-Version Mcp-Session-Id Last-Event-ID Mcp-Method Mcp-Name".split()
    needed.append("mcp-param-region")

    def preflight(origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": ", ".join(needed)}
        return gateway.http.options(gateway.url + path, headers={"Origin": origin, **asked})

    allowed = preflight(PAGE)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, PAGE)
    assert set(needed) <= set(allowed.headers["access-control-allow-headers"].split(", "))
    assert "access-control-allow-credentials" not in allowed.headers
    assert "access-control-allow-origin" not in preflight("https://other.example").headers


@pytest.mark.parametrize("path", ["/console", "/console/signin", "/oauth/authorize"])
def test_no_other_origin_may_read_a_page(gateway, path):
    asked = {"Origin": PAGE, "Access-Control-Request-Method": "GET"}
    for method in ("GET", "OPTIONS"):
        response = gateway.http.request(method, gateway.url + path, headers=asked)
        assert "access-control-allow-origin" not in response.headers


def test_an_outside_providers_tokens_work_beside_ours(gateway):
    with closing(IdentityProvider()) as provider, settings(gateway, provider.config(f"{gateway.url}/mcp")):
        resource = gateway.http.get(f"{gateway.url}/.well-known/oauth-protected-resource/mcp").json()
        assert (resource["authorization_servers"][0], resource["scopes_supported"]) == (provider.url, ["gateway.use"])
        token = provider.token(sub="local", scope="gateway.use access:write")
        assert gateway.trace(gateway.call("act", token=token))["client"] == "idp:local"
        assert gateway.api("GET", "/clients", token=token).json()["code"] == "insufficient_scope"
        assert gateway.api("GET", "/tools", token=provider.token(groups=["platform"])).status_code == 200
        for lacking, named in ((provider.token(scope="profile"), "gateway.use"), (gateway.new_token("chat"), "mcp")):
            assert f'scope="{named}"' in gateway.rpc("tools/list", token=lacking).headers["www-authenticate"]
        for_mcp = provider.token(groups=["platform"], scope="gateway.use", aud=f"{gateway.url}/mcp")
        assert gateway.rpc("tools/list", token=for_mcp).status_code == 200
        assert gateway.api("GET", "/tools", token=for_mcp).status_code == 401
        assert gateway.rpc("tools/list", token=provider.token(scope="gateway.use", aud="other")).status_code == 401
        assert gateway.rpc("tools/list").status_code == 200
    assert gateway.rpc("tools/list", token=token).status_code == 401


def test_a_provider_that_names_a_scope_in_two_ways_and_gives_id_tokens_the_same_audience(gateway):
    entra = 'scopes.scp = { use = "mcp" }\n'
    entra += 'advertised_scopes = { "api://app/use" = "mcp", "api://app/read" = "tools:read" }'
    with closing(IdentityProvider()) as provider, settings(gateway, provider.config() + entra):
        resource = gateway.http.get(f"{gateway.url}/.well-known/oauth-protected-resource/mcp").json()
        assert resource["scopes_supported"] == ["api://app/use"]
        assert 'scope="api://app/use"' in gateway.http.post(f"{gateway.url}/mcp").headers["www-authenticate"]
        token = provider.token(iat=1, scp="use")
        assert "act" in gateway.tool_names(token)
        assert 'scope="api://app/read"' in gateway.api("GET", "/tools", token=token).headers["www-authenticate"]
        assert gateway.rpc("tools/list", token=provider.token(iat=1, scp="api://app/use")).status_code == 403

        admin = {"iat": 1, "groups": ["platform"]}
        assert gateway.api("GET", "/tools", token=provider.token(**admin, scp="use")).status_code == 200
        refused = gateway.api("GET", "/tools", token=provider.token(**admin))
        assert (refused.status_code, "ID token" in refused.text) == (401, True)
