"""The REST API, /admin/mcp, the console and the CLI give the same outcome for the same request."""

import asyncio
import html
import json
import secrets
from datetime import datetime, timedelta
from urllib.parse import quote

import pytest

from counterfoil.auth.principal import SCOPES, Principal
from counterfoil.errors import Problem
from counterfoil_admin.api.rest import ENDPOINTS
from counterfoil_admin.operations.base import Context

from tests.support.gateway import bare
from tests.support.oauth import Visitor, fields_of
from tests.support.wire import MCP

TOOL = {"name": "file_report", "inputSchema": {"type": "object", "properties": {"title": {}, "body": {}}}}
FRONTS = ["api", "mcp", "cli", "console"]


@pytest.fixture(scope="module")
def gateway(serve_shared):
    return serve_shared(bare(), files={"bare.tools.json": json.dumps([TOOL])})


# Each of these returns the text of the error, or None if the request succeeded.


def by_api(gateway, method, path, body=None):
    response = gateway.api(method, path, body)
    return None if response.is_success else response.json()["detail"]


def by_mcp(gateway, tool, arguments):
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
    result = gateway.request("POST", "/admin/mcp", request, headers=MCP).json()["result"]
    return result["content"][0]["text"] if result.get("isError") else None


def by_cli(gateway, *words):
    done = gateway.cli(*words)
    return done.stderr if done.returncode else None


def by_console(gateway, path, form):
    visitor = Visitor.operator(gateway)
    csrf = fields_of(visitor.get("/console"))["csrf"]
    response = visitor.send("POST", f"/console{path}", {"Origin": visitor.origin}, data={"csrf": csrf, **form})
    return html.unescape(response.text) if response.is_error else None


def rename(gateway, front, old, new):
    if front == "api":
        return by_api(gateway, "POST", "/tools/file_report/rename-parameter", {"old": old, "new": new})
    if front == "mcp":
        return by_mcp(gateway, "rename_parameter", {"name": "file_report", "old": old, "new": new})
    return by_cli(gateway, "tools", "rename-param", "file_report", old, new)


def create(gateway, front, kind, **fields):
    if front == "api":
        return by_api(gateway, "POST", f"/{kind}s", fields)
    if front == "mcp":
        return by_mcp(gateway, f"create_{kind}", fields)
    if front == "console":
        return by_console(gateway, f"/access/{kind}s", fields)
    name = [fields.pop("name")] if "name" in fields else []
    return by_cli(gateway, kind, "create", *name, *(f"--{option}={value}" for option, value in fields.items()))


def revoke_client(gateway, front, name):
    if front == "api":
        return by_api(gateway, "DELETE", f"/clients/{quote(name)}")
    if front == "mcp":
        return by_mcp(gateway, "revoke_client", {"client_id": name})
    if front == "console":
        return by_console(gateway, "/access/clients", {"intent": "revoke", "target": name})
    return by_cli(gateway, "client", "revoke", name)


@pytest.mark.parametrize("front", ["api", "mcp", "cli"])  # the console edits the whole `rename` map as a form
def test_a_parameter_is_renamed_again_by_its_current_name_and_back_by_its_first(gateway, front):
    def renames():
        return gateway.get("/tools/file_report")["rename"]

    assert rename(gateway, front, "title", "heading") is None
    assert rename(gateway, front, "heading", "subject") is None
    assert renames() == {"title": "subject"}
    assert rename(gateway, front, "title", "name") is None
    assert renames() == {"title": "name"}
    assert "Did you mean 'body'" in rename(gateway, front, "bodu", "text")
    assert rename(gateway, front, "name", "title") is None
    assert renames() == {}


@pytest.mark.parametrize("front", FRONTS)
def test_a_token_lasts_thirty_days_by_default(gateway, front):
    client = f"client-{secrets.token_hex(4)}"
    assert create(gateway, front, "token", scope="mcp", client=client) is None
    [token] = gateway.get("/tokens", client=client)["items"]
    lifetime = datetime.fromisoformat(token["expires_at"]) - datetime.fromisoformat(token["created_at"])
    assert lifetime == timedelta(days=30)


@pytest.mark.parametrize("front", ["api", "mcp", "cli"])  # the console's form always names the scopes
def test_an_operator_gets_the_creators_scopes_by_default(gateway, front):
    assert create(gateway, front, "operator", name=f"made-by-{front}") is None
    scopes = {operator["name"]: operator["scope"] for operator in gateway.get("/operators")["items"]}
    assert scopes[f"made-by-{front}"].split() == list(SCOPES)


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize(
    ("kind", "fields", "reason"),
    [
        ("token", {"scope": "mpc"}, "There is no scope 'mpc'."),
        ("token", {"scope": "mcp", "ttl": "soon"}, ": 'soon' is not a duration"),
        ("client", {"name": "gateway", "scope": "mcp"}, "'gateway' cannot name a client or an operator."),
        ("client", {"name": "ok", "scope": ""}, "Name at least one scope"),
        ("operator", {"name": "two words", "scope": "mcp"}, "'two words' cannot name a client or an operator."),
    ],
)
def test_a_faulty_credential_is_refused_for_the_same_reason(gateway, front, kind, fields, reason):
    assert reason in create(gateway, front, kind, **fields)


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize(
    ("name", "reason"),
    [("a\ab", "Nothing has a name with control characters"), ("x" * 400, "There is no client with that id")],
    ids=["control character", "long"],
)
def test_an_odd_name_is_refused_for_the_same_reason(gateway, front, name, reason):
    assert reason in revoke_client(gateway, front, name)


@pytest.mark.parametrize("operation", [endpoint.operation for endpoint in ENDPOINTS], ids=lambda each: each.name)
def test_an_operation_checks_its_own_scopes_so_that_no_front_can_forget_to(operation):
    holder_of_the_rest = Principal("someone", frozenset(SCOPES) - set(operation.scopes))
    with pytest.raises(Problem) as refusal:
        asyncio.run(operation(Context(node=None, principal=holder_of_the_rest)))
    assert refusal.value.code == "insufficient_scope"


def test_an_operation_needs_no_scope_but_its_own(gateway):
    """Approving answers with the call's trace, and reloading with the list of sources."""
    gateway.patch("act", require_approval=True)
    gateway.call("act")
    [waiting] = gateway.get("/calls")["items"]
    approved = gateway.ok("POST", f"/calls/{waiting['id']}/approve", token=gateway.new_token("calls:decide"))
    assert approved["status"] == "succeeded"
    reloaded = gateway.ok("POST", "/sources/reload", token=gateway.new_token("tools:write"))
    assert [source["name"] for source in reloaded["items"]] == ["bare"]
