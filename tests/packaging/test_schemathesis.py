"""Schemathesis against our own OpenAPI document. FUZZ_SECONDS and FUZZ_SEED give a longer or another run."""

import json
import os
import subprocess
from collections import Counter

from starlette.routing import compile_path

from counterfoil_admin.api.rest import ENDPOINTS

from tests.support.gateway import bare, environment, within
from tests.support.installing import install

SCHEMATHESIS = "schemathesis==4.32.5"
CHECKS = "not_a_server_error,response_schema_conformance,content_type_conformance"


def operation_of(request):
    path = "/" + request["url"].partition("?")[0].split("/", 3)[3]
    matching = (e for e in ENDPOINTS if e.method == request["method"] and compile_path(e.path)[0].match(path))
    return next((endpoint.operation.name for endpoint in matching), None)


def test_no_request_gets_a_server_error_or_an_undocumented_answer(serve, tmp_path):
    programs = install(tmp_path / "env", SCHEMATHESIS, pinned=False)
    gateway = serve(bare("bare", "--tasks") + "[tools.delete_task]\nrequire_approval = true")
    run = gateway.open_run()
    for n in range(3):
        gateway.call("act", {"n": n}, meta=within(run))
        gateway.call("act", {"n": n, "rpc_error": -32603})
        gateway.call("delete_task", {"task_id": f"T-{n}"})

    # The owner's token is in no table, so nothing that the run revokes can shut it out.
    options = {
        "--header": f"Authorization: Bearer {gateway._owner}",
        "--checks": CHECKS,
        "--seed": os.environ.get("FUZZ_SEED", "1"),
        "--generation-database": "none",
        "--suppress-health-check": "all",
        "--report-har-path": "report.har",
    }
    if seconds := os.environ.get("FUZZ_SECONDS"):
        options["--max-time"] = seconds
    else:  # by count, so that a busy machine tries as much
        options |= {"--phases": "fuzzing", "--max-examples": "15"}
    document = f"{gateway.url}/admin/v1/openapi.json"
    command = [programs / "st", "run", document, "--no-shrink", *(f"{k}={v}" for k, v in options.items())]
    done = subprocess.run(command, cwd=tmp_path, env=environment(NO_PROXY="*"), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr + gateway.log
    assert "Traceback" not in gateway.log

    entries = json.loads((tmp_path / "report.har").read_text())["log"]["entries"]
    statuses = [(operation_of(entry["request"]), entry["response"]["status"]) for entry in entries]
    print(len(statuses), "requests:", Counter(status for _, status in statuses))
    assert {name for name, status in statuses if status != 401} >= {e.operation.name for e in ENDPOINTS}
    assert len({name for name, status in statuses if status < 300}) > len(ENDPOINTS) / 2
