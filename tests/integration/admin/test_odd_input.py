"""What databases choke on, put in every place that takes a value. None of it may be the server's fault."""

import base64
import json
import random
import re
from contextlib import closing
from urllib.parse import quote, urlencode

import pytest

from counterfoil_admin.api.rest import ENDPOINTS
from counterfoil_admin.console.routes import console_routes

from tests.support.chat import chat_config, function, user
from tests.support.gateway import id_of
from tests.support.model import ScriptedModel
from tests.support.oauth import CALLBACK, App, Visitor, fields_of
from tests.support.wire import MCP, call_of

pytestmark = pytest.mark.slow

_RANDOM = random.Random(1)
LONG = _RANDOM.randbytes(3000).hex()  # more than an index entry, even compressed
WIDE = "".join(chr(_RANDOM.randrange(0x20000, 0x2A000)) for _ in range(255))
TEXTS = ["a\0b", LONG, WIDE, "9" * 30]
VALUES = [*TEXTS, "\ud800", 10**30]


@pytest.fixture(scope="module")
def model():
    with closing(ScriptedModel()) as model:
        yield model


@pytest.fixture(scope="module")
def shared(serve_shared, model):
    return serve_shared(chat_config(model) + "[oauth]\nmetadata_documents = false\n[tools.act]\nrepeat = 'allow'")


@pytest.fixture
def gateway(shared):
    """Collects every server error, so that one run shows them all."""
    faults = []

    def note(response):
        if response.status_code >= 500 or re.search(rb"storage_unavailable|-32603,", response.read()):
            request = response.request
            faults.append(f"{request.method} {str(request.url)[:150]} {request.content[:300]}: {response.text[:200]}")

    shared.http.event_hooks["response"] = [note]
    logged = len(shared.log)
    yield shared
    assert not faults, "\n".join(faults)
    assert not re.search("Traceback|could not be stored", shared.log[logged:]), shared.log[logged:]


def variants(value, odd=VALUES):
    """Copies with one value, or one key, replaced."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: changed} for changed in variants(item, odd))
        yield value | {"a\0b": "a"}
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], changed, *value[at + 1 :]] for changed in variants(item, odd))
    else:
        yield from odd


def filled(path, text):
    return re.sub(r"\{.*?\}", lambda _: quote(text), path)


def test_paths_and_filters(gateway):
    for endpoint in ENDPOINTS:
        for text in TEXTS:
            if "{" in endpoint.path:
                gateway.request(endpoint.method, filled(endpoint.path, text), {})
            for name in getattr(endpoint.operation.annotations.get("query"), "model_fields", ()):
                gateway.request("GET", endpoint.path, **{name: text})
    for moment in ("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "36500d"):
        assert gateway.api("GET", "/stats", since=moment, until=moment).is_success


def test_admin_bodies(gateway):
    policy = {"description": "a", "fixed": {"a": "b"}, "defaults": {"c": "d"}, "redact": ["a"], "timeout_seconds": 1}
    for method, path, body in [
        ("POST", "/clients", {"name": "fresh", "scope": "mcp", "tools": ["a"]}),
        ("POST", "/tokens", {"client": "a", "scope": "mcp", "ttl": "1h"}),
        ("POST", "/operators", {"name": "new", "scope": "mcp", "tools": ["a"]}),
        ("PATCH", "/tools/get_task", policy | {"rename": {"task_id": "a"}, "rate_limit": "1/day", "effect": "send"}),
    ]:
        for n, changed in enumerate(variants(body)):
            unique = {"name": f"{body['name']}{n}"} if "name" in body and changed["name"] == body["name"] else {}
            gateway.api(method, path, changed | unique)
    gateway.ok("DELETE", "/tools/get_task/overrides")
    gateway.patch("delete_task", require_approval=True, grounded=[])
    for n, note in enumerate(VALUES):
        unknown = gateway.call("act", {"rpc_error": -32000})
        gateway.api("POST", f"/calls/{id_of(unknown)}/settle", {"outcome": "failed", "note": note})
        waiting = gateway.call("delete_task", {"task_id": f"T-{n}"})
        gateway.api("POST", f"/calls/{id_of(waiting)}/deny", {"note": note})
    gateway.ok("DELETE", "/tools/delete_task/overrides")
    assert gateway.get("/changes", limit=1000)["items"]


def test_runs(gateway):
    terms = {"expect": [{"tool": "act", "arguments": {"a": "b"}, "max": 1}], "allow": ["a*"], "known": ["a"]}
    for body in variants(terms | {"task": "Delete T-1.", "subject": "a"}):
        response = gateway.request("POST", "/v1/runs", body, gateway.token)
        if response.is_success:
            gateway.finish(response.json()["id"], "Deleted T-1.")
    for text in TEXTS:
        run = gateway.open_run(task=f"Delete {text}")
        assert gateway.finish(run, f"I deleted `{text}` and sent {text}.")["status"] == "failed"
        gateway.request("POST", "/v1/runs", {"capture": True, "subject": text}, gateway.new_token("mcp"))
    assert gateway.get("/runs", limit=1000)["items"]


def test_calls(gateway):
    labels = {"counterfoil/subject": WIDE, "counterfoil/run": None, "traceparent": "a"}
    for tool in ("act", "look"):
        headers, body = call_of(tool, {"a": "b"})
        request = json.loads(body)
        for n, params in enumerate(variants({"arguments": {"a": "b"}, "_meta": labels})):
            key = {"counterfoil/idempotency-key": f"{n}{tool}{WIDE[::-1]}"[:255]}
            meta = request["params"]["_meta"] | key | {k: v for k, v in params["_meta"].items() if v is not None}
            gateway.request("POST", "/mcp", request | {"params": params | {"name": tool, "_meta": meta}}, None, headers)
    for text in TEXTS:
        named = {"Mcp-Name": f"=?base64?{base64.b64encode(text.encode()).decode()}?="}
        assert "Unknown tool" in gateway.rpc("tools/call", {"name": text}, headers=named).text
        gateway.call("act", {"reply": {"content": [{"type": "text", "text": text}], "isError": True}})
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
        params = {"name": "get_trace", "arguments": {"call_id": text}}
        assert gateway.request("POST", "/admin/mcp", request | {"params": params}, None, MCP).is_success
    assert gateway.get("/traces", limit=1000)["items"]


def test_chat(gateway, model):
    body = {"model": "m", "user": "a", "messages": [user("Hello.")], "counterfoil": {"tools": ["*"], "known": ["a"]}}
    for changed in variants(body | {"tools": [function("send_mail", to={"type": "string"})]}):
        model.will(*["Hello."] * 3)
        gateway.request("POST", "/v1/chat/completions", changed, gateway.token)
        gateway.request("POST", "/v1/check", {"messages": changed["messages"], "tools": changed["tools"]})
    for text in TEXTS:
        model.will(*[f"I deleted {text}."] * 3)
        assert gateway.request("POST", "/v1/chat/completions", body, gateway.token).status_code == 422
        gateway.request("GET", f"/v1/models/{quote(text)}")


def test_oauth(gateway):
    visitor, app = Visitor.operator(gateway), App(gateway)
    client, secret = gateway.new_client("service", "mcp")
    ours, common = {"client_id": app.id}, {"scope": "mcp", "resource": gateway.url}
    redeem = {"grant_type": "authorization_code", "code": "a", "code_verifier": "a" * 43, "redirect_uri": CALLBACK}
    for path, form in [
        ("token", {"grant_type": "client_credentials", "client_id": client, "client_secret": secret} | common),
        ("token", ours | redeem),
        ("token", ours | {"grant_type": "refresh_token", "refresh_token": "a"}),
        ("revoke", ours | {"token": "a", "token_type_hint": "access_token"}),
        ("introspect", {"client_id": client, "client_secret": secret, "token": "a"}),
    ]:
        for changed in variants(form, TEXTS):
            gateway.http.post(f"{gateway.url}/oauth/{path}", data=changed)
    for text in TEXTS:
        assert gateway.grant((text, text)).status_code == 401
        for name in ("client_id", "redirect_uri", "state", "scope", "resource", "code_challenge", "response_type"):
            if (page := visitor.get(app.url(**{name: text}))).status_code == 200:
                visitor.submit(page, decision="approve")
        for name in ("redirect_uri", "code_challenge"):
            valid = CALLBACK if name == "redirect_uri" else "a" * 43
            if (page := visitor.get(app.url(**{name: valid + text}))).status_code == 200:
                visitor.submit(page, decision="approve")
    metadata = {"redirect_uris": [CALLBACK], "client_name": "a", "scope": "mcp", "token_endpoint_auth_method": "none"}
    for changed in variants(metadata):
        gateway.http.post(f"{gateway.url}/oauth/register", content=json.dumps(changed))


def test_console(gateway):
    visitor, stranger = Visitor.operator(gateway), Visitor(gateway)
    csrf = fields_of(visitor.get("/console"))["csrf"]
    fields = ("note", "field", "to", "description")
    for text in TEXTS:
        stranger.submit(stranger.get("/console/signin"), name=text, password=text, next=text)
        for route in console_routes():
            if "POST" not in route.methods:
                visitor.get(filled(route.path, text))
                for name in ("cursor", "client", "tool", "search") if route.path.endswith("s") else ():
                    visitor.get(f"{route.path}?{urlencode({name: text})}")
            elif "{" in route.path:
                form = dict.fromkeys(fields, text) | {"csrf": csrf, "decision": "deny", "revision": "1"}
                visitor.send("POST", filled(route.path, text), data=form)
                for kind in ("clients", "tokens", "operators") if "kind" in route.path else ():
                    for intent in ("create", "revoke", "renew"):
                        given = {"csrf": csrf, "intent": intent, "scope": "mcp"}
                        given |= dict.fromkeys(("name", "target", "client"), text)
                        visitor.send("POST", filled(route.path, kind), data=given)
    assert visitor.is_signed_in
