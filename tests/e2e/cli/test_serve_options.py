"""`serve --no-auth` and `serve --public-url`."""

import asyncio

from mcp import Client

from tests.support.gateway import bare
from tests.support.oauth import App, Visitor


def test_no_auth_opens_mcp_alone(serve):
    gateway = serve(bare(), "--no-auth")

    async def call():
        async with Client(f"{gateway.url}/mcp") as client:
            return await client.call_tool("act")

    assert gateway.get(f"/traces/{asyncio.run(call()).meta['counterfoil/call']}")["client"] == "anonymous"
    assert gateway.http.get(f"{gateway.url}/admin/v1/tools").status_code == 401
    assert gateway.http.post(f"{gateway.url}/admin/mcp").status_code == 401


def test_behind_a_proxy_everything_names_the_public_url(serve):
    gateway = serve(bare(), "--public-url", "https://Tools.example.com:443/")
    public = "https://tools.example.com"
    resource = gateway.http.get(f"{gateway.url}/.well-known/oauth-protected-resource/mcp").json()
    issuer = gateway.http.get(f"{gateway.url}/.well-known/oauth-authorization-server").json()["issuer"]
    assert (resource["resource"], resource["authorization_servers"], issuer) == (f"{public}/mcp", [public], public)
    token = gateway.grant(gateway.new_client("far", "mcp"), resource=f"{public}/mcp").json()["access_token"]
    assert gateway.rpc("tools/list", token=token, headers={"Host": "tools.example.com"}).status_code == 200

    visitor = Visitor(gateway, public)
    link = gateway.cli("console", "--url", "http://localhost:1").stdout.strip()
    assert link.startswith(f"{public}/console/link/")
    cookie = visitor.get(link).headers["set-cookie"]
    assert (cookie.startswith("__Host-"), "; Secure" in cookie) == (True, True)
    app = App(gateway)
    answer = app.authorize(visitor, resource=f"{public}/mcp")
    assert answer["iss"] == public
    assert gateway.rpc("tools/list", token=app.redeem(answer["code"]).json()["access_token"]).status_code == 200
