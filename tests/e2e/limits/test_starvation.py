"""A client that does not read, or a source that does not answer, holds up nobody else."""

import json
import socket
import threading
from contextlib import closing

import pytest

from tests.support.chat import chat_config, user
from tests.support.gateway import eventually, receipt_of
from tests.support.model import ScriptedModel, chunk
from tests.support.wire import Wire, answer_on, call_of

MIB = 1024**2
WAITING = """
import pathlib, time, counterfoil

@counterfoil.tool(require_receipt=False)
def wait(n: int) -> str:
    pathlib.Path(f"{n}.waiting").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.1)
    return "done"
"""


@pytest.fixture(scope="module")
def model():
    with closing(ScriptedModel()) as model:
        yield model


@pytest.fixture(scope="module")
def gateway(serve_shared, model):
    return serve_shared(chat_config(model) + '[sources.slow]\npython = "slow.py"', files={"slow.py": WAITING})


def others_are_served(gateway):
    """With a token that is not cached, so that it takes a reader, the writer and a thread."""
    token = gateway.new_token("mcp")
    run = gateway.open_run(token)
    assert receipt_of(gateway.call("act", token=token, headers={"Counterfoil-Run": run}, timeout=10))
    assert gateway.finish(run, "Done.", token)["status"] == "verified"
    assert gateway.get("/traces", limit=1)["items"]


def has_begun(connection):
    return connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"


def test_unread_exports(gateway):
    for _ in range(40):
        gateway.call("look", {"size": 250_000})
    with Wire(gateway) as wire:
        exports = [wire.send("/admin/v1/traces/export?tool=look", method="GET") for _ in range(8)]
        assert all(map(has_begun, exports))
        others_are_served(gateway)
        assert len(answer_on(exports[0]).text.splitlines()) == 40


def test_unread_results(gateway):
    with Wire(gateway) as wire:
        results = [wire.send("/mcp", *call_of("look", {"size": 6 * MIB})) for _ in range(3)]
        headers, body = call_of("look", {"progress": 5000, "size": 6 * MIB})
        results.append(wire.send("/mcp", headers, body.replace(b'"_meta": {', b'"_meta": {"progressToken": 1, ')))
        assert all(map(has_begun, results))
        others_are_served(gateway)
        assert all("x" * 6 * MIB in answer_on(connection).text for connection in results)


def test_an_unread_chat_stream(gateway, model):
    has_said_all = threading.Event()
    model.will([*[chunk(content="x" * 100_000)] * 100, chunk("stop"), has_said_all.set], "Hello.")
    body = {"messages": [user("Hello.")]}
    with Wire(gateway) as wire:
        stream = wire.send("/v1/chat/completions", body=json.dumps(body | {"stream": True}).encode())
        assert has_said_all.wait(20)
        others_are_served(gateway)
        assert "Hello." in gateway.request("POST", "/v1/chat/completions", body).text
        assert answer_on(stream).text.count("x" * 100_000) == 100


def test_python_tools_that_do_not_return(gateway):
    with Wire(gateway) as wire:
        calls = [wire.send("/mcp", *call_of("wait", {"n": n})) for n in range(50)]
        try:
            eventually(lambda: len(list(gateway.folder.glob("*.waiting"))) == 32)
            others_are_served(gateway)
        finally:
            (gateway.folder / "go").touch()
        assert all("done" in answer_on(connection).text for connection in calls)
