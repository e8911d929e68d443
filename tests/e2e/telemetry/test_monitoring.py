"""Metrics, spans and JSON logs of one gateway that has them all on. The last test of the shared gateway stops it."""

import json
import secrets
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx2
import pytest

from tests.support.gateway import bare, code_of, eventually, id_of, key, run
from tests.support.model import ScriptedModel, call, calls, says
from tests.support.monitoring import Receiver, Scrape, attributes_of

SECRET, COLLECTOR_KEY, PARENT = 'sésame"\\open-4711', "collector-key-0815", "00f067aa0ba902b7"
CALLS = "counterfoil_calls_total"
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Look it up."}], "counterfoil": {"tools": ["look"]}}
NOISY = """
import os, sys, threading, warnings, counterfoil

@counterfoil.tool
def noisy(password: str):
    print("printed", password, file=sys.stderr)
    os.write(2, b"below Python \\xff\\n" + b"x" * 70_000 + b"\\n")
    warnings.warn(f"warned {password}")
    thread = threading.Thread(target=lambda: int(password))
    thread.start()
    thread.join()
    raise RuntimeError(f"raised {password}")
"""


@pytest.fixture(scope="module")
def receiver():
    with closing(Receiver()) as started:
        yield started


@pytest.fixture(scope="module")
def model():
    with closing(ScriptedModel()) as started:
        yield started


@pytest.fixture(scope="module")
def gateway(serve_shared, receiver, model):
    config = f"""{bare("bare", "--tasks")}
        [sources.own]
        python = "noisy.py"
        [tools.delete_task]
        require_approval = true
        [model]
        base_url = "{model.url}"
        [telemetry]
        spans = true
    """
    variables = {
        "COUNTERFOIL_LOG_FORMAT": "json",
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url,
        "OTEL_EXPORTER_OTLP_HEADERS": f"x-key={COLLECTOR_KEY}",
        "OTEL_SERVICE_NAME": "gateway-under-test",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    return serve_shared(config, files={"noisy.py": NOISY}, env=variables)


def new_trace(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{PARENT}-{flags}"}


def logged(gateway):
    return [json.loads(line) for line in gateway.log.splitlines()]


def test_calls_are_counted_and_timed_by_outcome(gateway):
    before = Scrape(gateway)
    gateway.call("look")
    gateway.call("get_task", {"task_id": "X-1"})
    gateway.call("get_task", {"task_id": 1})
    for _ in range(2):
        gateway.call("act", meta=key("counted"))
    after = Scrape(gateway)

    def grew(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert grew(CALLS) == 5
    assert grew(CALLS, tool="look", source="bare", status="succeeded", code="") == 1
    assert grew(CALLS, tool="get_task", status="failed") == 1
    assert grew(CALLS, tool="get_task", status="refused", code="invalid_arguments") == 1
    assert [grew(CALLS, tool="act", status=status) for status in ("succeeded", "replayed")] == [1, 1]
    assert grew("counterfoil_call_duration_seconds_count") == 3
    assert grew("counterfoil_call_duration_seconds_bucket", le="60.0") == 3
    assert 0 < grew("counterfoil_call_duration_seconds_sum") < 60
    assert grew("process_cpu_seconds_total") > 0
    assert after("process_resident_memory_bytes") > 50e6 or sys.platform != "linux"


def test_a_caller_cannot_make_up_labels(gateway):
    forged = {"content": [], "_meta": {"counterfoil/error": {"code": "minted"}}}
    gateway.call("look", {"reply": forged})
    for number in range(3):
        gateway.rpc("tools/call", {"name": f"minted_{number}"})
    scrape = Scrape(gateway)
    assert scrape(CALLS, tool="", source="", status="refused", code="unknown_tool") == 3
    assert "minted" not in scrape.text


def test_calls_in_flight_unsettled_and_restarts(gateway):
    with ThreadPoolExecutor(1) as pool:
        dying = pool.submit(gateway.call, "act", {"wait_for": "die", "die": True})
        eventually(lambda: Scrape(gateway)("counterfoil_calls_in_flight") == 1)
        (gateway.folder / "die").touch()
    assert code_of(dying.result()) == "outcome_unknown"
    eventually(lambda: Scrape(gateway)("counterfoil_source_restarts_total", source="bare") == 1)
    eventually(lambda: Scrape(gateway)("counterfoil_source_up", source="bare") == 1)
    scrape = Scrape(gateway)
    assert (scrape("counterfoil_calls_in_flight"), scrape("counterfoil_calls_unsettled")) == (0, 1)
    gateway.ok("POST", f"/calls/{id_of(dying.result())}/settle", {"outcome": "failed", "note": "checked"})
    assert Scrape(gateway)("counterfoil_calls_unsettled") == 0

    config = gateway.config.read_text()
    gateway.config.write_text(config.replace('"--tasks"', '"--tasks", "--new"') + '[sources.gone]\ncommand = "false"\n')
    gateway.ok("POST", "/sources/reload")
    scrape = Scrape(gateway)
    assert scrape("counterfoil_source_restarts_total", source="bare") == 1
    assert 'counterfoil_source_up{source="gone"} 0.0' in scrape.text


def test_a_caller_who_hangs_up_leaves_no_call_in_flight(gateway):
    with pytest.raises(httpx2.ReadTimeout):
        gateway.call("look", {"wait_for": "never"}, timeout=0.5)
    eventually(lambda: Scrape(gateway)(CALLS, tool="look", status="cancelled") == 1)
    assert Scrape(gateway)("counterfoil_calls_in_flight") == 0


def test_a_database_fault_leaves_the_other_metrics(gateway):
    gateway.sql("ALTER TABLE tallies RENAME TO away")
    try:
        scrape = Scrape(gateway)
    finally:
        gateway.sql("ALTER TABLE away RENAME TO tallies")
    assert (scrape("counterfoil_database_up"), scrape("counterfoil_workers")) == (0, 1)
    assert "\ncounterfoil_calls_unsettled" not in scrape.text
    assert Scrape(gateway)("counterfoil_database_up") == 1


def test_a_decided_call_is_counted_and_stays_in_its_trace(gateway, receiver):
    trace_id, meta = new_trace()
    approved, denied = (id_of(gateway.call("delete_task", {"task_id": name}, meta=meta)) for name in ("T-1", "T-2"))
    assert Scrape(gateway)("counterfoil_calls_awaiting_approval") == 2
    gateway.ok("POST", f"/calls/{approved}/approve", {})
    gateway.ok("POST", f"/calls/{denied}/deny", {})
    scrape, statuses = Scrape(gateway), ("awaiting_approval", "succeeded", "denied")
    assert scrape("counterfoil_calls_awaiting_approval") == 0
    assert [scrape(CALLS, tool="delete_task", status=status) for status in statuses] == [2, 1, 1]
    eventually(lambda: len(receiver.of_trace(trace_id)) == 3)
    held, _, sent = receiver.of_trace(trace_id)
    assert (sent.parent_span_id, attributes_of(sent)["counterfoil.status"]) == (held.span_id, "succeeded")


def test_runs_are_counted_by_verdict(gateway):
    run_id = gateway.open_run(expect=[{"tool": "act"}])
    assert gateway.finish(run_id, "Done.")["code"] == "missing_receipt"
    gateway.sql("UPDATE runs SET closed_at = '2026-01-01 00:00:00.000000'")  # or it is tallied only after 10 s
    eventually(lambda: Scrape(gateway)("counterfoil_runs_total", status="failed", code="missing_receipt") == 1)


@pytest.mark.parametrize(("tool", "carrier"), [("look", "meta"), ("act", "headers")])
def test_a_span_continues_the_callers_trace_and_is_the_sources_parent(gateway, receiver, tool, carrier):
    trace_id, given = new_trace()
    result = gateway.call(tool, {"text": "an-argument"}, **{carrier: given | {"tracestate": "vendor=1"}})
    [span] = eventually(lambda: receiver.of_trace(trace_id))
    assert (span.name, span.parent_span_id.hex(), span.status.code) == (f"tools/call {tool}", PARENT, 0)
    assert attributes_of(span) == {
        "mcp.method.name": "tools/call",
        "gen_ai.tool.name": tool,
        "counterfoil.call": id_of(result),
        "counterfoil.client": "agent",
        "counterfoil.tool": tool,
        "counterfoil.source": "bare",
        "counterfoil.status": "succeeded",
    }
    passed = gateway.received()[-1]["meta"]
    assert (passed["traceparent"], passed["tracestate"]) == (f"00-{trace_id}-{span.span_id.hex()}-01", "vendor=1")
    [line] = [line for line in logged(gateway) if line.get("call") == id_of(result)]
    assert (line["trace_id"], line["client"], line["tool"], line["status"]) == (trace_id, "agent", tool, "succeeded")
    assert line["duration_ms"] > 0
    assert "an-argument" not in gateway.log
    assert (receiver.resource["service.name"], receiver.headers["x-key"]) == ("gateway-under-test", COLLECTOR_KEY)


def test_spans_hold_no_bodies_and_follow_the_callers_sampling(gateway, receiver):
    (unsampled, quiet), (trace_id, meta) = new_trace("00"), new_trace()
    gateway.call("look", meta=quiet)
    gateway.call("look", {"rpc_error": -32603, "text": "an-argument"}, meta=meta)
    [span] = eventually(lambda: receiver.of_trace(trace_id))
    assert (span.status.code, attributes_of(span)["counterfoil.code"]) == (2, "outcome_unknown")
    assert receiver.of_trace(unsampled) == []
    assert [
        text for text in ("an-argument", "it went wrong", "cft_", "mcp-python-sdk") if text.encode() in receiver.bodies
    ] == []


@pytest.mark.parametrize("traceparent", ["nonsense", 7, {"a": 1}, f"00-{'0' * 32}-{PARENT}-01"])
def test_a_malformed_traceparent_starts_a_new_trace(gateway, receiver, traceparent):
    call_id = id_of(gateway.call("look", meta={"traceparent": traceparent}))
    [span] = eventually(lambda: [s for s in receiver.spans if attributes_of(s).get("counterfoil.call") == call_id])
    assert span.parent_span_id == b""


def test_a_chat_request_is_the_parent_of_its_calls(gateway, receiver, model):
    trace_id, headers = new_trace()
    model.will(calls(call("look")), "There is nothing.")
    gateway.request("POST", "/v1/chat/completions", CHAT, gateway.token, headers).raise_for_status()
    eventually(lambda: len(receiver.of_trace(trace_id)) == 2)
    look, chat = receiver.of_trace(trace_id)
    assert (look.parent_span_id, chat.parent_span_id.hex()) == (chat.span_id, PARENT)
    assert attributes_of(chat)["http.response.status_code"] == 200


def test_all_that_is_written_to_stderr_is_json_without_secrets(gateway):
    gateway.call("look", {"print": gateway.token, "key": COLLECTOR_KEY, "password": SECRET})
    gateway.call("noisy", {"password": SECRET})
    with closing(socket.create_connection(("127.0.0.1", gateway.port))) as connection:
        connection.sendall(b"not HTTP\r\n\r\n")
    wanted = ["bare | called with", "printed ***", "below Python", "too long to log", "warned ***"]
    wanted += ["RuntimeError: raised ***", "ValueError: invalid literal", "Invalid HTTP request"]

    def text():
        return "\n".join(line["message"] + line.get("exception", "") for line in logged(gateway))

    eventually(lambda: all(piece in text() for piece in wanted), 10)
    assert [secret for secret in ("open-4711", gateway.token, COLLECTOR_KEY) if secret in gateway.log] == []
    assert json.loads(gateway.banner)["url"] == gateway.url


def test_a_stop_waits_for_look_ups_and_chat_and_then_sends_their_spans(gateway, receiver, model):
    (trace_id, meta), go = new_trace(), threading.Event()
    model.will([lambda: go.wait(30), *says("Late, but whole.")])
    with ThreadPoolExecutor(2) as pool:
        look = pool.submit(gateway.call, "look", {"wait_for": "go"}, meta=meta)
        chat = pool.submit(gateway.request, "POST", "/v1/chat/completions", CHAT, gateway.token, meta)
        eventually(lambda: model.requests and {"wait_for": "go"} in gateway.sent("look"))
        gateway.process.terminate()
        eventually(lambda: gateway.request("GET", "/readyz").json() == {"status": "stopping"})
        assert gateway.request("POST", "/v1/chat/completions", CHAT, gateway.token).status_code == 503
        (gateway.folder / "go").touch()
        assert look.result()["structuredContent"] == {"wait_for": "go"}
        time.sleep(0.5)
        assert gateway.request("GET", "/readyz").status_code == 503, "it is still waiting for the chat"
        go.set()
        assert chat.result().json()["choices"][0]["message"]["content"] == "Late, but whole."
    assert gateway.process.wait(30) == 0
    assert len(receiver.of_trace(trace_id)) == 2


def test_spans_without_the_extra_say_what_to_install(tmp_path):
    (tmp_path / "counterfoil.toml").write_text("[telemetry]\nspans = true\n")
    script = "import sys; sys.modules['opentelemetry.sdk'] = None; import counterfoil_admin.__main__"
    done = run(
        "-c",
        script,
        "serve",
        "--port",
        0,
        "--home",
        tmp_path / "home",
        "--log-format",
        "json",
        cwd=tmp_path,
        program=sys.executable,
    )
    assert done.returncode == 2
    assert 'pip install ".[otel]"' in json.loads(done.stderr)["message"]


def test_serving_imports_neither_library_until_it_is_needed():
    script = "import sys, counterfoil_admin.runtime.server; print(*sys.modules)"
    modules = set(run("-c", script, program=sys.executable).stdout.split())
    assert "counterfoil.telemetry.metrics" in modules
    assert not modules & {"prometheus_client", "opentelemetry.sdk"}
