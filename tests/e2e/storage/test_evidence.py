"""Evidence and keys with a gateway that is busy, is killed, or runs on another home."""

import itertools
import shutil
import signal
import threading
from contextlib import suppress

import httpx2

from counterfoil import verify_receipt
from counterfoil.ledger.bundle_check import check_bundle

from tests.support.gateway import bare, calling, eventually, id_of, run


def test_the_approver_is_named_after_a_crash_and_in_the_settlement(serve):
    gateway = serve(bare() + "[tools.act]\nrequire_approval = true\n")
    alice = gateway.new_token("calls:decide", "alice")
    call_id = id_of(gateway.call("act", {"wait_for": "never"}))

    def approve():
        with suppress(httpx2.HTTPError):
            gateway.api("POST", f"/calls/{call_id}/approve", token=alice)

    approving = threading.Thread(target=approve)
    approving.start()
    eventually(gateway.received)
    gateway.stop(signal.SIGKILL)
    approving.join()
    (gateway.folder / "never").touch()
    gateway.start().ok("POST", f"/calls/{call_id}/settle", {"outcome": "failed", "note": "It did not happen."})

    trace = gateway.get(f"/traces/{call_id}")
    receipts = [trace["receipt"], trace["decisions"][-1]["receipt"]]
    claims = [verify_receipt(receipt, gateway.jwks, any_outcome=True) for receipt in receipts]
    assert [(each["outcome"], each["approved_by"]) for each in claims] == [("unknown", "alice"), ("failed", "alice")]


def test_the_storage_key_is_not_rotated_under_a_node_elsewhere(serve, postgres, tmp_path):
    gateway = serve(bare(), database_url=postgres.new_database())
    gateway.call("act")
    shutil.copy(gateway.home / "keys.json", tmp_path)
    words = ["keys", "rotate-storage", "--home", tmp_path]
    assert "A node is running on" in run(*words, env=gateway.env).stderr

    gateway.stop(signal.SIGKILL)  # which leaves its lease behind
    assert run(*words, env=gateway.env).returncode == 0
    assert "other keys" in gateway.cli("audit", "verify").stderr
    shutil.copy(tmp_path / "keys.json", gateway.home)
    assert gateway.start().cli("audit", "verify").returncode == 0


def test_bundles_from_a_busy_gateway_hold_each_action_once(serve):
    gateway = serve(bare(), "--workers", "2")
    numbers = itertools.count()
    since = "1h"
    exported = 0
    with calling(*[lambda: gateway.call("act", {"n": next(numbers)})] * 4):
        for _ in range(4):
            report = check_bundle(gateway.api("GET", "/ledger/export", since=since).text.splitlines(), gateway.jwks)
            exported += report.calls.total()
            since = report.until
    report = check_bundle(gateway.api("GET", "/ledger/export", since=since).text.splitlines(), gateway.jwks)
    assert exported > 0
    assert exported + report.calls.total() == len(gateway.received())
