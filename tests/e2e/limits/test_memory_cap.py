"""A gateway with too little memory for what it is sent stays up, and goes on serving."""

import json
import re
import resource
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.gateway import bare, code_of, eventually, receipt_of
from tests.support.wire import MCP, Wire, answer_on, call_of

MIB = 1024**2
HEADROOM = 400 * MIB
LIMITS = """
[limits]
body_memory = "400 MiB"
requests = 400
sessions = 200
open_runs = 20
calls = 80
calls_per_source = 50
"""
pytestmark = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")


def cap(gateway):
    """RLIMIT_DATA counts what is writable. RLIMIT_AS also counts the 64 MiB that glibc reserves for each thread."""
    used = 1024 * int(re.search(r"VmData:\s+(\d+)", Path(f"/proc/{gateway.process.pid}/status").read_text())[1])
    resource.prlimit(gateway.process.pid, resource.RLIMIT_DATA, (used + HEADROOM, used + HEADROOM))


def test_each_limit_holds_under_a_cap(serve):
    gateway = serve(bare() + bare("other", extra='prefix = "other_"') + LIMITS)
    bystander = gateway.new_token("mcp")
    gateway.patch("other_act", repeat="allow")
    cap(gateway)

    def others_are_served():
        assert receipt_of(gateway.call("other_act", token=bystander))
        assert gateway.http.get(f"{gateway.url}/healthz").is_success

    def statuses(count, path, headers, body):
        """Of that many requests, sent at once by a client of their own."""
        token = gateway.new_token("mcp chat")
        with Wire(gateway) as wire, ThreadPoolExecutor(32) as pool:
            found = Counter(pool.map(lambda _: answer_on(wire.send(path, headers, body, token)).status, range(count)))
        others_are_served()
        return found

    assert statuses(32, "/mcp", *call_of("act", {"text": "x" * 15 * MIB, "size": 1})).keys() == {200, 429}
    assert statuses(4, "/mcp", *call_of("act", {"text": "x" * 17 * MIB})) == {413: 4}
    dense = b'{"known":[%s{}]}' % (b"{}," * 5_000_000)
    for path in ("/mcp", "/v1/runs", "/v1/chat/completions"):
        assert statuses(1, path, MCP, dense) == {413: 1}
        assert statuses(1, path, MCP, b"[" * 100_000) == {400: 1}
    assert statuses(30, "/v1/runs", {}, b"{}") == {201: 20, 429: 10}
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    initialize = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}).encode()
    assert statuses(120, "/mcp", MCP, initialize) == {200: 100, 429: 20}

    with Wire(gateway) as wire:
        for _ in range(200):
            wire.hold()
        assert answer_on(wire.send("/v1/runs")).status == 429
        others_are_served()

    with Wire(gateway) as wire:  # more in results than the cap allows, and nobody reads them
        for _ in range(24):
            assert wire.send("/mcp", *call_of("look", {"size": 20 * MIB})).recv(12) == b"HTTP/1.1 200"
        others_are_served()
        assert answer_on(wire.connect(b"GET /healthz HTTP/1.1\r\nA: " + b"x" * 50 * MIB)).status == 431

    with Wire(gateway) as wire:  # a source that does not answer
        token, before = gateway.new_token("mcp"), len(gateway.received())
        slow = [wire.send("/mcp", *call_of("act", {"n": n, "wait_for": "go"}), token) for n in range(50)]
        eventually(lambda: len(gateway.received()) == before + 50)
        assert code_of(gateway.call("act", token=token)) == "rate_limited"
        others_are_served()
        (gateway.folder / "go").touch()
        assert all("counterfoil/receipt" in answer_on(connection).text for connection in slow)

    assert receipt_of(gateway.call("act"))
    assert "MemoryError" not in gateway.log
    assert "Traceback" not in gateway.log
