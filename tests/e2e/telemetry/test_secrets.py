"""A secret reaches its source, and no log, trace or response."""

import json

import pytest

from tests.support.gateway import bare, eventually, text_of
from tests.support.tools import obj

TOOLS = [{"name": "login", "inputSchema": obj(password={}, pin={}, tenant={}, page_token={}, print={}, note={})}]
CONFIG = bare(extra='env = { API_KEY = "config-secret" }')


@pytest.fixture(scope="module")
def gateway(serve_shared):
    return serve_shared(CONFIG, files={"bare.tools.json": json.dumps(TOOLS)})


def test_no_secret_is_stored_logged_or_shown(gateway):
    secrets = ["config-secret", "fixed-secret", "typed-secret", "98765432", gateway.token]
    gateway.patch("login", fixed={"tenant": "fixed-secret"}, redact=["pin"], rename={"password": "word"})
    sent = {"word": "typed-secret", "pin": 98765432, "page_token": "page-2", "note": "config-secret", "print": 1}
    result = gateway.call("login", sent)
    gateway.call("login", {"password": "typed-secret"})
    gateway.rpc("tools/call", {"name": "no_such_tool", "arguments": {"password": "typed-secret"}})
    assert gateway.received()[-1]["arguments"]["tenant"] == "fixed-secret"
    assert "typed-secret" in text_of(result)
    assert gateway.trace(result)["arguments"] == sent | dict.fromkeys(["word", "pin", "note"], "***")
    eventually(lambda: gateway.log.count("called with") == 2)

    shown = [gateway.api("GET", path).text for path in ("/traces", "/tools", "/changes", "/sources", "/tokens")]
    everything = "".join([gateway.log, gateway.rpc("tools/list").text, *shown, gateway.stored()])
    assert [secret for secret in secrets if secret in everything] == []
