"""A gateway's memory does not grow with the changes that are made to a tool."""

import json
import subprocess

import pytest

from tests.support.gateway import ROOT, bare

CASES = json.loads((ROOT / "tests/cases/schemas.json").read_text())
TOOLS = [{"name": case["name"], "inputSchema": case["schema"]} for case in CASES]
TOOL = "required_name_beside_a_ref"


@pytest.fixture
def gateway(serve):
    config = bare() + f'[tools.{TOOL}]\ndescription = "From the file."\n'
    return serve(config, files={"bare.tools.json": json.dumps(TOOLS)})


def test_1000_toggles_leave_no_growth(gateway):
    def toggle(times):
        for n in range(times):
            gateway.patch(TOOL, enabled=bool(n % 2), rename={"task_id": None if n % 2 else "record"})
        shown = gateway.rpc("tools/list").text, gateway.get(f"/tools/{TOOL}") | {"revision": 0}
        memory = int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(gateway.process.pid)]))
        return *shown, memory  # Read last, since a first request loads code.

    *before, memory_before = toggle(1000)  # These fill the caches.
    *after, memory_after = toggle(1000)
    assert after == before
    assert memory_after - memory_before < 2048  # KiB
