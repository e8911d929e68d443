"""The official SDKs get from a bare URL to a call, through sign-in and consent."""

import json
import shutil
import subprocess

import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth

from tests.support.browser import browser, page  # noqa: F401 (fixtures)
from tests.support.gateway import ROOT, bare, receipt_of
from tests.support.oauth import CALLBACK, Visitor, answer_of

PASSWORD = "correct hörse"


@pytest.fixture(scope="module")
def gateway(serve_shared):
    return serve_shared(bare("bare", "--tasks") + "[tools.delete_task]\nrequire_approval = true")


@pytest.fixture(scope="module")
def ada(gateway):
    """What `operator create` printed."""
    return gateway.cli("operator", "create", "ada", "--password-stdin", stdin=f"{PASSWORD}\r\n").stdout


@pytest.mark.anyio
async def test_the_python_sdk_gets_from_a_bare_url_to_a_call_a_refresh_and_a_revocation(gateway, ada, page):  # noqa: F811
    async def sign_in_and_approve(url):
        await page.goto(url)
        await page.get_by_label("Name").fill("ada")
        await page.get_by_label("Password").fill(PASSWORD)
        await page.keyboard.press("Enter")
        await page.get_by_text("Notebook").wait_for()
        await page.get_by_role("button", name="Approve").click()

    url = f"{gateway.url}/mcp"
    auth = BrowserAuth("Notebook", open_url=sign_in_and_approve).for_server(url)
    async with Client(url, auth=auth) as client:
        assert (await client.call_tool("act")).meta["counterfoil/receipt"]
        first, second = await auth.get_tokens(), await auth.refresh()
        assert first.refresh_token != second.refresh_token
        assert not (await client.call_tool("look")).is_error
    await auth.delete_tokens(revoke=True)
    assert {gateway.rpc("tools/list", token=tokens.access_token).status_code for tokens in (first, second)} == {401}


@pytest.mark.skipif(
    not shutil.which("node") or not (ROOT / "tests/node/node_modules/@modelcontextprotocol/sdk").exists(),
    reason="needs Node, and the packages that scripts/test installs",
)
def test_the_typescript_sdk_gets_from_a_bare_url_to_a_call(gateway):
    command = ["node", ROOT / "tests/node/sign_in.mjs", f"{gateway.url}/mcp", CALLBACK, "act"]
    visitor = Visitor.operator(gateway)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
        try:
            approved = visitor.submit(visitor.get(node.stdout.readline().strip()), decision="approve")
            assert receipt_of(json.loads(node.communicate(answer_of(approved)["code"] + "\n", 60)[0]))
        finally:
            node.kill()
