"""The `calls` and `bodies` tables, and the cancellations that decide whether a result counts as delivered."""

from dataclasses import replace
from datetime import datetime, timedelta

import sqlalchemy as sa

from counterfoil.calls.call import Call, CancelKey
from counterfoil.calls.store.rates import refund_rate
from counterfoil.errors import Refusal
from counterfoil.ledger.store import add_call_entry, add_entry
from counterfoil.notices.store import queue_notice
from counterfoil.outcomes.states import OPEN, UNDER_WAY, Event, Status
from counterfoil.storage import paging
from counterfoil.storage.engine import keys_of, upsert
from counterfoil.storage.prepared import prepare, prepare_insert
from counterfoil.storage.tables import bodies, calls, cancels
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

RECORD_WAIT_SECONDS = 5
"""How long a result waits for a write that the caller's next call may depend on."""
CANCEL_KEPT_FOR = timedelta(hours=25)  # Longer than any call's timeout.
CLOCK_SKEW = timedelta(seconds=1)

_THIS_CALL = calls.c.id == sa.bindparam("call")
_IS_WAITING = sa.text("status = 'awaiting_approval'")
_IS_UNDER_WAY = sa.text("status IN ('running', 'awaiting_input')")
# An update names only the columns that can change, since naming one rewrites every index that has it.
_CHANGING = (
    "node policy effect status code message receipt steps ended_at duration_ms confirmed hold delivered "
    "arguments_sha256 salted"
).split()
_INSERT_CALL = prepare_insert(calls)
_INSERT_BODY = prepare_insert(bodies)
_END = prepare(calls.update().where(_THIS_CALL, _IS_UNDER_WAY), *_CHANGING)
_REFUSE = prepare(calls.update().where(_THIS_CALL, _IS_UNDER_WAY), *_CHANGING, "idempotency_key")
_DECIDE = prepare(calls.update().where(_THIS_CALL, _IS_WAITING), *_CHANGING, "idempotency_key")
_STORE_OUTPUT = prepare(bodies.update().where(bodies.c.call == sa.bindparam("id")), "result")
_DELIVER = prepare(calls.update().where(_THIS_CALL, ~calls.c.delivered).values(delivered=sa.true()))
_NODES_UNDER_WAY = prepare(sa.select(calls.c.node).where(_IS_UNDER_WAY).distinct())
_FIND_CANCEL = prepare(
    sa.select(cancels.c.key).where(cancels.c.key == sa.bindparam("key"), cancels.c.time >= sa.bindparam("since"))
)


def insert_call(connection: sa.Connection, call: Call, body: JsonObject) -> None:
    """An action that has already ended enters the ledger in the same transaction."""
    body_row = _body_row(call, body)
    _INSERT_CALL.enqueue(connection, vars(call))
    _INSERT_BODY.enqueue(connection, body_row)
    if call.action and call.status not in OPEN:
        add_call_entry(connection, vars(call), body_row)
    if call.status is Status.AWAITING_APPROVAL:
        queue_notice(connection, "approval_pending", call.id, **_for_notice(call), reason=call.reason_for_hold)


def update_call(
    connection: sa.Connection, call: Call, was: Status, output: str | None = None, body: JsonObject | None = None
) -> bool:
    """Stores an action's new state, and enters it in the ledger if it has ended.

    Returns False if someone else has moved it on from `was`. Passing the stored `body` saves reading it back.
    """
    if was is Status.AWAITING_APPROVAL:
        statement = _DECIDE
    elif call.status is Status.REFUSED:
        statement = _REFUSE
    else:
        statement = _END
    if not statement.execute(connection, vars(call) | {"call": call.id}):
        return False
    if output is not None:
        _STORE_OUTPUT.enqueue(connection, {"id": call.id, "result": output})
    if call.status in OPEN:
        return True
    if call.status is Status.UNKNOWN:
        queue_notice(connection, "outcome_unknown", call.id, **_for_notice(call))
    if body:
        add_call_entry(connection, vars(call), _body_row(call, body) | {"result": output})
    else:
        add_entry(connection, "call", call.id)
    return True


def withdraw_intent(connection: sa.Connection, call: Call, refusal: Refusal) -> None:
    """Refuses a call whose commit seemed to fail, in case it went through after all. The call was never sent."""
    stored = find_call(connection, call.id)
    if not call.status or not stored or stored.steps != call.steps:
        return
    refused = call.copy()
    refused.advance(Event.REFUSE, refusal)
    refund_rate(connection, call)
    update_call(connection, refused, was=call.status)


def set_status(connection: sa.Connection, call_id: str, status: Status) -> None:
    """Between `running` and `awaiting_input`. A call that has ended is left alone."""
    connection.execute(calls.update().where(calls.c.id == call_id, _IS_UNDER_WAY), {"status": status})


def update_preview(connection: sa.Connection, call_id: str, preview: str) -> None:
    """Only while the call still waits: once it has ended, the ledger covers its body."""
    is_waiting = sa.exists().where(calls.c.id == call_id, calls.c.status == Status.AWAITING_APPROVAL)
    connection.execute(bodies.update().where(bodies.c.call == call_id, is_waiting), {"preview": preview})


def mark_delivered(connection: sa.Connection, call_id: str) -> None:
    _DELIVER.enqueue(connection, {"call": call_id})


def mark_told_unknown(connection: sa.Connection, call_id: str) -> None:
    connection.execute(calls.update().where(calls.c.id == call_id), {"told_unknown": True})


def count_replay(connection: sa.Connection, call_id: str) -> None:
    connection.execute(calls.update().where(calls.c.id == call_id).values(replays=calls.c.replays + 1))


def find_call(connection: sa.Connection, call_id: str) -> Call | None:
    found = find_calls(connection, calls.c.id == call_id)
    return found[0] if found else None


def find_calls(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Call]:
    """Oldest first."""
    rows = paging.rows(connection, calls.select().where(*conditions))
    return sorted(map(call_from_row, rows), key=lambda call: call.id)


def call_from_row(row: JsonObject) -> Call:
    return replace(Call(**row), status=Status(row["status"]))


def find_body(connection: sa.Connection, call_id: str) -> JsonObject | None:
    return paging.row(connection, bodies.select().where(bodies.c.call == call_id))


def nodes_with_calls_under_way(connection: sa.Connection, except_node: str) -> list[str]:
    return [node for (node,) in _NODES_UNDER_WAY.fetch_text(connection, {}) if node != except_node]


def find_under_way(connection: sa.Connection, nodes: list[str]) -> list[Call]:
    return find_calls(connection, calls.c.status.in_(UNDER_WAY), calls.c.node.in_(nodes))


def record_cancel(connection: sa.Connection, cancel_key: CancelKey) -> None:
    """A client on a 2025 protocol cancels in a separate request, which may reach another node.

    It leaves the first request open, so that node writes a result which is never read.
    """
    now = clock.now()
    row = {"key": keys_of(connection).fingerprint(cancel_key), "time": now, "expires_at": now + CANCEL_KEPT_FOR}
    connection.execute(upsert(connection, cancels, "time", "expires_at"), row)


def was_cancelled(connection: sa.Connection, cancel_key: CancelKey, since: datetime) -> bool:
    key = keys_of(connection).fingerprint(cancel_key)
    return bool(_FIND_CANCEL.fetch_text(connection, {"key": key, "since": since - CLOCK_SKEW}))


def size_of(*texts: str | None) -> int:
    """Roughly how much memory a write holds while it is queued."""
    return sum(map(len, filter(None, texts)))


def _for_notice(call: Call) -> dict[str, str | None]:
    return {"call_id": call.id, "tool": call.tool, "source": call.source, "client": call.client, "run": call.run}


def _body_row(call: Call, body: JsonObject) -> JsonObject:
    return {"call": call.id, "result": None, "preview": None, **body}
