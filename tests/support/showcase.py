"""A gateway with something on every page of the console: for screenshots, accessibility checks and the benchmark."""

import math
import random
import sqlite3
from contextlib import closing
from datetime import timedelta

from counterfoil.util import clock

from tests.support.gateway import bare, eventually, id_of, key, within

CONFIG = f"""
[sources.tracker]
python = "counterfoil.example.tracker"

{bare("billing")}
[tools.act]
enabled = false

[tools.update_task]
grounded = ["task_id"]

[tools.delete_task]
grounded = ["task_id"]
confirm = {{ that = "check.status == 'deleted'", tool = "get_task", arguments = {{ task_id = "arguments.task_id" }} }}
preview = {{ tool = "get_task", arguments = {{ task_id = "arguments.task_id" }} }}

[tools.refund_order]
timeout_seconds = 0.3
fixed = {{ account = "eu" }}

[tools.send_invoice]
pin = true
"""
_TYPES = {"order": "string", "cents": "integer", "account": "string", "options": "object", "copy_to": "array"}
_ORDER = {"type": "object", "properties": {name: {"type": kind} for name, kind in _TYPES.items()}}


def _billing(sending):
    described = {"refund_order": "Refund an order to the card that paid for it.", "send_invoice": sending}
    return [{"name": name, "description": text, "inputSchema": _ORDER} for name, text in described.items()]


def play(gateway):
    """Makes real calls, and returns the pages that show them."""
    gateway.offer(_billing("E-mail an order's invoice to its customer."), "billing")
    eventually(lambda: "send_invoice" in gateway.tool_names())
    gateway.new_client("nightly-cleanup", "mcp", ["*_task", "list_tasks"])
    gateway.ok("POST", "/operators", {"name": "auditor", "scope": "traces:read tools:read"})
    gateway.token = gateway.new_token("mcp", "support-agent")
    gateway.call("list_tasks")
    gateway.call("create_task", {"title": "Renew the wildcard certificate"})
    gateway.call("update_task", {"task_id": "T-2", "status": "done"}, meta=key("close-2"))
    gateway.call("update_task", {"task_id": "T-2", "status": "done"}, meta=key("close-2"))
    gateway.call("get_task", {"task_id": "T-90"})
    gateway.call("delete_task", {"task_id": "T-417"})
    gateway.call("refund_order", {"order": "A-20418", "cents": 4900, "wait_for": "go"})
    (gateway.folder / "go").touch()

    run = gateway.open_run(task="Delete the duplicate tasks T-1 and T-2.")
    gateway.call("get_task", {"task_id": "T-1"}, meta=within(run))
    gateway.call("delete_task", {"task_id": "T-1"}, meta=within(run))
    gateway.finish(run, "I deleted T-1. I have also deleted T-2. Is there anything else?")

    gateway.patch("delete_task", require_approval=True, rename={"task_id": "task"})
    approved = id_of(gateway.call("delete_task", {"task": "T-2"}))
    gateway.ok("POST", f"/calls/{approved}/approve", {"note": "It duplicates T-4."})
    denied = id_of(gateway.call("delete_task", {"task": "T-3"}))
    gateway.ok("POST", f"/calls/{denied}/deny", {"note": "Ask its owner first."})
    gateway.call("delete_task", {"task": "T-3"}, meta=key("delete-3"))
    gateway.call("delete_task", {"task": "T-88"}, meta=within(gateway.open_run(task="Delete T-88.")))
    gateway.offer(_billing("E-mail an order's invoice to any address."), "billing")
    eventually(lambda: gateway.get("/tools/send_invoice")["on_hold"])
    lists = ("tools", "traces", "runs", "review", "approvals", "access")
    return {name: f"/console/{name}" for name in lists} | {
        "overview": "/console",
        "tool": "/console/tools/delete_task",
        "changed": "/console/tools/send_invoice",
        "trace": f"/console/traces/{approved}",
        "decision": f"/console/approvals/{approved}",
        "run": f"/console/runs/{run}",
        "tokens": "/console/access/tokens",
        "consents": "/console/access/consents",
        "operators": "/console/access/operators",
    }


def invent_history(gateway, count, days):
    """Adds copies of the finished calls, spread over the past. They are outside the ledger. Restarts the gateway."""
    gateway.stop()
    chance, now = random.Random(1), clock.now()
    with closing(sqlite3.connect(gateway.home / "counterfoil.db")) as database, database:
        database.row_factory = sqlite3.Row
        ended = "status IN ('succeeded', 'failed', 'refused') AND parent IS NULL"
        calls = [dict(row) for row in database.execute(f"SELECT * FROM calls WHERE {ended}")]
        bodies = {row[0]: tuple(row)[1:] for row in database.execute("SELECT * FROM bodies")}
        weights = [6 if call["status"] == "succeeded" else 1 for call in calls]
        insert = f"INSERT INTO calls VALUES ({', '.join(f':{name}' for name in calls[0])})"
        for number in range(count):
            share = 1 - number / count
            hours = 24 * days * share + 2.8 * math.sin(2 * math.pi * days * share)  # busier by day
            at = now - timedelta(hours=hours, minutes=1)
            (call,), text = chance.choices(calls, weights), at.strftime("%Y-%m-%d %H:%M:%S.%f")
            copy = call | dict.fromkeys(("run", "idempotency_key", "fingerprint", "hold"))
            copy |= {"id": clock.new_id("call", at), "started_at": text, "ended_at": text}
            copy |= {"duration_ms": chance.lognormvariate(3.4, 0.9), "replays": int(chance.random() < 0.004)}
            database.execute(insert, copy)
            database.execute("INSERT INTO bodies VALUES (?, ?, ?, ?, ?)", (copy["id"], *bodies[call["id"]]))
        database.execute("DELETE FROM tallies")
        database.execute("DELETE FROM tally_marks")
    gateway.start()
    eventually(lambda: gateway.get("/activity")["is_complete"], 600)
