"""What a team relies on across processes: a notice outlives a crash, and applied policies reach every worker."""

import json
import signal
import threading
from contextlib import closing

import pytest

from tests.support.browser import browser, tab  # noqa: F401 (fixtures)
from tests.support.gateway import bare, code_of, eventually, id_of, run
from tests.support.notices import Receiver

REFUNDS = '[tools.act]\nrules = [{ when = "arguments.amount > 100", then = "approve" }]\n'


@pytest.mark.anyio
async def test_a_large_refund_is_told_after_a_crash_and_approved_on_a_phone(serve, browser, tmp_path):  # noqa: F811
    killed = threading.Event()
    with closing(Receiver()) as receiver:
        gateway = serve(bare() + REFUNDS + receiver.config())
        receiver.will(lambda _: killed.wait(30) and None)
        held = gateway.call("act", {"amount": 250})
        receiver.notices(1)
        gateway.stop(signal.SIGKILL)
        killed.set()
        gateway.start()
        notice = receiver.notices(2)[1]
        assert receiver.ids[0] == receiver.ids[1]

    gateway.cli("operator", "create", "ann", "--scope", "calls:decide", "--password-stdin", stdin="a-long-password")
    async with tab(browser, viewport={"width": 390, "height": 800}) as page:
        await page.goto(notice["data"]["link"])
        await page.fill("#name", "ann")
        await page.fill("#password", "a-long-password")
        await page.press("#password", "Enter")
        await page.get_by_role("button", name="Approve").click()
        eventually(lambda: gateway.get(f"/traces/{id_of(held)}")["status"] == "succeeded")
    assert len(gateway.sent("act")) == 1

    (tmp_path / "keys.json").write_text(json.dumps(gateway.jwks))
    assert gateway.cli("audit", "export", "--since", "1d", "--output", tmp_path / "day.jsonl").returncode == 0
    nowhere = {"COUNTERFOIL_HOME": str(tmp_path / "no-home")}
    verified = run("audit", "verify", "--bundle", "day.jsonl", "--jwks", "keys.json", cwd=tmp_path, env=nowhere)
    assert (verified.returncode, "ann" in verified.stdout.split()) == (0, True), verified.stdout
    assert not (tmp_path / "no-home").exists()


def test_applied_policies_hold_at_once_on_every_worker_and_one_sends_each_notice(serve):
    with closing(Receiver()) as receiver:
        gateway = serve(bare() + receiver.config(), "--workers", "2")
        (gateway.folder / "in_git.toml").write_text(REFUNDS)
        assert gateway.cli("config", "apply", gateway.folder / "in_git.toml").returncode == 0
        results = [gateway.call("act", {"amount": 101 + n}, headers={"Connection": "close"}) for n in range(20)]
        assert {code_of(result) for result in results} == {"approval_pending"}
        eventually(lambda: not gateway.sql("SELECT id FROM notices WHERE due_at IS NOT NULL"))
        assert sorted(each["data"]["call_id"] for each in receiver.notices(20)) == sorted(map(id_of, results))
