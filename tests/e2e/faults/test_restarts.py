"""What a stop or a crash leaves of a call, judged by the source's own log."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx2

from counterfoil import verify_receipt

from tests.support.gateway import Gateway, bare, eventually, id_of, receipt_of, text_of

PAY = {"to": "ann"}


def latest(gateway):
    return gateway.get("/traces", limit=1)["items"][0]


def test_a_crash_leaves_unknown_but_a_live_neighbour_is_left_alone(serve):
    gateway = serve(bare())
    neighbour = Gateway(gateway.folder, None, database_url=gateway.database_url)
    with ThreadPoolExecutor() as pool, closing(neighbour):
        calling = pool.submit(gateway.call, "act", {"wait_for": "never"})
        eventually(gateway.received)
        assert latest(neighbour.start())["status"] == "running"
        neighbour.patch("look", enabled=False)
        eventually(lambda: gateway.tool_names() == ["act"])
        neighbour.stop()
        gateway.restart(signal.SIGKILL)
        assert isinstance(calling.exception(), httpx2.TransportError)
    trace = latest(gateway)
    assert (trace["status"], trace["code"]) == ("unknown", "outcome_unknown")
    assert verify_receipt(trace["receipt"], gateway.jwks, arguments={"wait_for": "never"}, any_outcome=True)
    assert len(gateway.received()) == 1


def test_sigterm_lets_an_action_finish_and_flushes_traces(serve):
    gateway = serve(bare())
    with ThreadPoolExecutor() as pool:
        calling = pool.submit(gateway.call, "act", {"wait_for": "go"})
        eventually(gateway.received)
        gateway.process.terminate()
        eventually(lambda: "Stopping" in gateway.log)
        late = gateway.call("act", {"n": 1})
        (gateway.folder / "go").touch()
        assert json.loads(text_of(calling.result())) == {"wait_for": "go"}
    assert gateway.process.wait(30) == 0
    assert "Traceback" not in gateway.log
    gateway.start()
    assert [gateway.trace(result)["status"] for result in (calling.result(), late)] == ["succeeded", "refused"]


def warned_at(gateway, earlier):
    return gateway.sql("SELECT warned_at FROM duplicates WHERE call = ?", id_of(earlier))[0][0]


def test_the_rule_holds_across_a_crash(tasks):
    first = tasks.call("act", PAY)
    eventually(lambda: tasks.sql("SELECT 1 FROM calls WHERE id = ? AND delivered", id_of(first)))
    tasks.restart(signal.SIGKILL)
    assert text_of(first) in text_of(tasks.call("act", PAY))
    eventually(lambda: warned_at(tasks, first))
    tasks.restart(signal.SIGKILL)
    time.sleep(1)
    assert receipt_of(tasks.call("act", PAY))
    assert tasks.sent("act") == [PAY] * 2
