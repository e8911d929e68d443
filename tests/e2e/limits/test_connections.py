"""Clients that send too much, too slowly, or do not read."""

import json
import time
from contextlib import suppress

import pytest

from tests.support.gateway import BIN, Gateway, bare, eventually, receipt_of
from tests.support.wire import Wire, answer_on, call_of

MIB = 1024**2
PROBE = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """With leave to open few files."""
    folder = tmp_path_factory.mktemp("gateway")
    (program := folder / "start").write_text(f'#!/bin/sh\nulimit -n 400\nulimit -Sn 100\nexec "{BIN}/counterfoil" "$@"')
    program.chmod(0o755)
    gateway = Gateway(folder, bare() + "[limits]\nclient_timeout_seconds = 1", program=program)
    try:
        yield gateway.start()
        assert "Traceback" not in gateway.log
    finally:
        gateway.close()


@pytest.fixture
def wire(gateway):
    with Wire(gateway) as wire:
        yield wire


def rest_of(connection):
    data = b""
    with suppress(ConnectionError):
        while piece := connection.recv(MIB):
            data += piece
    return data


def test_headers_are_limited_in_size_and_number(wire):
    assert answer_on(wire.connect(PROBE + b"A: %s\r\n\r\n" % (b"x" * 32_000))).status == 200
    for head in (PROBE + b"A: %s\r\n\r\n" % (b"x" * 33_000), PROBE + b"A:\r\n" * 200 + b"\r\n", b"GET /" + b"x" * MIB):
        answer = answer_on(wire.connect(head))
        assert (answer.status, json.loads(answer.text)["code"]) == (431, "headers_too_large")
    assert json.loads(answer_on(wire.send("/mcp", {"A": "x" * 33_000})).text)["error"]["code"] == -32600


def test_trailers_and_pipelines_are_limited(wire):
    connection = wire.send("/v1/runs", {"Transfer-Encoding": "chunked"})
    with suppress(ConnectionError):
        connection.sendall(b"2\r\n{}\r\n0\r\nA: %s\r\n\r\n" % (b"x" * 100_000))
    assert rest_of(connection) == b""
    last = PROBE + b"Connection: close\r\n\r\n"
    assert rest_of(wire.connect((PROBE + b"\r\n") * 9 + last)).count(b"200 OK") == 10
    assert rest_of(wire.connect((PROBE + b"\r\n") * 99 + last)).count(b"200 OK") < 100


def test_slow_headers_are_given_up_but_not_an_idle_connection_or_a_slow_call(gateway, wire):
    idle, silent, slow = wire.connect(PROBE + b"\r\n"), wire.connect(), wire.connect(PROBE)
    call = wire.send("/mcp", *call_of("act", {"wait_for": "go"}))
    assert answer_on(idle).status == 200
    for _ in range(3):
        time.sleep(0.2)
        slow.sendall(b"A: b\r\n")
    answer = answer_on(slow)
    assert (answer.status, "[limits] client_timeout_seconds" in answer.text) == (408, True)
    assert rest_of(silent) == b""
    idle.sendall(PROBE + b"\r\n")
    assert answer_on(idle).status == 200
    (gateway.folder / "go").touch()
    assert "counterfoil/receipt" in answer_on(call).text


def test_a_client_that_does_not_read_is_cut_off(gateway, wire):
    connection = wire.send("/mcp", *call_of("look", {"size": 16 * MIB}))
    eventually(lambda: "its answer was not read" in gateway.log)
    assert 0 < len(rest_of(connection)) < 16 * MIB


def test_idle_connections_give_way(gateway, wire):
    assert "There is room for only 200 connections" in gateway.log
    call = wire.send("/mcp", *call_of("act", {"wait_for": "later"}))
    eventually(lambda: {"wait_for": "later"} in gateway.sent("act"))
    idle = []
    for _ in range(450):
        idle.append(wire.connect(PROBE + b"\r\n"))
        assert answer_on(idle[-1]).status == 200
    assert rest_of(idle[0]) == b""
    (gateway.folder / "later").touch()
    assert "counterfoil/receipt" in answer_on(call).text
    assert receipt_of(gateway.call("act"))
