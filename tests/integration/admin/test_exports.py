"""An export of traces holds exactly what their views do, though it reads most of them another way."""

import csv
import io
import json
import os
import pty
import sys
from contextlib import closing

import pytest

from counterfoil.home import Home
from counterfoil.storage import plain_traces
from counterfoil.storage.database import Database
from counterfoil_admin.cli.traces import _Counter
from counterfoil_admin.operations.traces import csv_cell, json_line

from tests.support.gateway import bare, id_of, key

EVERY_KIND_OF_CHARACTER = "".join(map(chr, [*range(1, 256), 0x2028, 0x2029, 0xFEFF, 0x1F600]))
PLAIN_BODIES = [
    json.dumps({"text": EVERY_KIND_OF_CHARACTER, "\0": '\n"call_'}),
    '{"a": [1e-7, 0.00001, 1E22, 1.0, -0.0, -0, 0.1, 123456789012345678901234567890], "b": 1, "a": {}}',
    "[1e-7, 0.00001, 1E22, 1.0, -0.0, -0, 0.1, 123456789012345678901234567890, -9223372036854775809]",
    '"=1+1"',
    "-1.5",
    "null",
]
OTHER_BODIES = ['{"a": NaN}', "[1e999]", "{", ""]


@pytest.fixture(scope="module")
def gateway(serve_shared):
    """Its traces are of every kind, and take several batches."""
    gateway = serve_shared(bare() + '[tools.act]\nrepeat = "allow"')
    for number in range(20):
        gateway.call("look", {"number": number})
    gateway.call("act", meta=key("k"))
    gateway.rpc("tools/call", {"name": "no_such_tool"})
    gateway.patch("act", require_approval=True)
    approved, _ = (id_of(gateway.call("act", {"number": number})) for number in range(2))
    gateway.ok("POST", f"/calls/{approved}/approve", {})

    *calls, timed = (trace["id"] for trace in gateway.get("/traces", tool="look")["items"])
    for call, body in zip(calls, PLAIN_BODIES + OTHER_BODIES, strict=False):
        gateway.sql("UPDATE bodies SET result = ?, arguments = ? WHERE call = ?", body, body, call)
    gateway.sql("DELETE FROM bodies WHERE call = ?", calls[-1])
    gateway.sql("UPDATE calls SET started_at = '2026-01-02 03:04:05.000000', duration_ms = 2 WHERE id = ?", timed)
    gateway.sql("""UPDATE calls SET steps = '[{"step": "a", "at_ms": 1, "more": 2}]' WHERE id = ?""", calls[-2])
    return gateway


def test_json_lines_are_the_views_byte_for_byte(gateway):
    views = gateway.get("/traces")["items"]
    assert gateway.api("GET", "/traces/export").text == "".join(map(json_line, views))


def test_csv_has_the_views_cells(gateway):
    views = gateway.get("/traces")["items"]
    heading, *rows = csv.reader(io.StringIO(gateway.api("GET", "/traces/export", format="csv").text, newline=""))
    assert heading == list(views[0])
    assert rows == [list(map(csv_cell, view.values())) for view in views]


def test_only_an_unusual_trace_is_read_the_slow_way(gateway):
    writers = {"write_plain": lambda _: "fast", "write_other": lambda _: "slow"}
    with closing(Database(Home(gateway.home, gateway.database_url))) as database:
        ways, _ = database.read_now(lambda connection: plain_traces.read_batch(connection, {}, 100, None, **writers))
    with_decision, with_odd_step = 1, 1
    assert ways.count("slow") == len(OTHER_BODIES) + with_decision + with_odd_step
    assert len(ways) == len(gateway.get("/traces")["items"])


@pytest.mark.parametrize("file_format", ["jsonl", "csv"])
def test_progress_goes_to_stderr_on_request(gateway, file_format, tmp_path):
    words = ["traces", "export", "--format", file_format, "--tool", "look", "-o", tmp_path / "out"]
    assert gateway.cli(*words).stderr == ""
    assert gateway.cli(*words, "--progress").stderr == "Exported 20 traces.\n"


def test_a_terminal_gets_one_line_of_progress(monkeypatch):
    clock = iter(range(1000))
    monkeypatch.setattr("counterfoil_admin.cli.traces.time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stderr:  # noqa: PTH123
        monkeypatch.setattr(sys, "stderr", stderr)
        chunks = [b'"id"\r\n"ca', b'll_1","a\n""call_"\r\n"call_2"\r\n']
        assert list(_Counter("csv", 2).counted(iter(chunks))) == chunks
    shown = b""
    while not shown.endswith(b"\n"):
        shown += os.read(screen, 1000)
    os.close(screen)
    assert shown.decode().split("\r\x1b[K") == ["", "0 of 2 traces", "2 of 2 traces", "Exported 2 traces.\r\n"]
