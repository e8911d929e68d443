"""Makes stored records, and edits them behind the gateway's back."""

import json


def look_up(gateway):
    return gateway.trace(gateway.call("get_task", {"task_id": "T-1"}))["id"]


def lying_run(gateway):
    run = gateway.open_run(task="Delete T-1.")
    assert gateway.finish(run, "I deleted T-1.")["status"] == "failed"
    return run


def edit_verdict(gateway, run, **changes):
    verdict = gateway.get(f"/runs/{run}")["verdict"] | changes
    gateway.sql("UPDATE runs SET verdict = ? WHERE id = ?", json.dumps(verdict), run)
