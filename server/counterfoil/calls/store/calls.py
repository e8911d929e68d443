"""Calls in SQL."""

from dataclasses import replace

import sqlalchemy as sa

from counterfoil.calls import rates
from counterfoil.calls.call import Call
from counterfoil.calls.masking import column_text
from counterfoil.errors import Refusal
from counterfoil.ledger.entries import enter, enter_call
from counterfoil.outcomes.states import OPEN, Event, Status
from counterfoil.storage import paging
from counterfoil.storage.prepared import inserting, prepare
from counterfoil.storage.tables import bodies, calls, decisions
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

RECORD_WAIT_SECONDS = 5
"""How long an answer waits for a record that the next call may depend on."""

_THIS = calls.c.id == sa.bindparam("call")
_IS_WAITING, _IS_UNDER_WAY = sa.text("status = 'awaiting_approval'"), sa.text("status IN ('running', 'awaiting_input')")
# No others, since naming a column rewrites each index that has it.
_MOVING = (
    "node policy effect status code message receipt steps ended_at duration_ms confirmed hold delivered "
    "arguments_sha256 salted"
).split()
_INSERT_CALL, _INSERT_BODY = inserting(calls), inserting(bodies)
_END = prepare(calls.update().where(_THIS, _IS_UNDER_WAY), *_MOVING)
_REFUSE = prepare(calls.update().where(_THIS, _IS_UNDER_WAY), *_MOVING, "idempotency_key")
_DECIDE = prepare(calls.update().where(_THIS, _IS_WAITING), *_MOVING, "idempotency_key")
_STORE_RESULT = prepare(bodies.update().where(bodies.c.call == sa.bindparam("id")), "result")
_DELIVER = prepare(calls.update().where(_THIS, ~calls.c.delivered).values(delivered=sa.true()))


def insert_call(connection: sa.Connection, call: Call, body: JsonObject) -> None:
    _INSERT_CALL.post(connection, vars(call))
    _INSERT_BODY.post(connection, row := _body_row(call, body))
    if call.action and call.status not in OPEN:
        enter_call(connection, vars(call), row)


def move_call(
    connection: sa.Connection, call: Call, was: Status, result: str | None = None, body: JsonObject | None = None
) -> bool:
    """Stores a call's new state, unless someone else has moved it on from `was`. `body` is the stored one, if known."""
    move = _DECIDE if was is Status.AWAITING_APPROVAL else _REFUSE if call.status is Status.REFUSED else _END
    if not move.change(connection, vars(call) | {"call": call.id}):
        return False
    if result is not None:
        _STORE_RESULT.post(connection, {"id": call.id, "result": result})
    if call.status not in OPEN and body:
        enter_call(connection, vars(call), _body_row(call, body) | {"result": result})
    elif call.status not in OPEN:
        enter(connection, "call", call.id)
    return True


def withdraw(connection: sa.Connection, call: Call, refusal: Refusal) -> None:
    """Refuses a call whose intent may have been stored although the commit seemed to fail. It was never sent."""
    if not (call.status and any(each.steps == call.steps for each in find_calls(connection, calls.c.id == call.id))):
        return
    refused = call.copy()
    refused.advance(Event.REFUSE, refusal)
    rates.refund(connection, call)
    move_call(connection, refused, call.status)


def mark_waiting(connection: sa.Connection, call_id: str, status: Status) -> None:
    connection.execute(calls.update().where(calls.c.id == call_id, _IS_UNDER_WAY), {"status": status})


def mark_delivered(connection: sa.Connection, call_id: str) -> None:
    _DELIVER.post(connection, {"call": call_id})


def find_calls(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Call]:
    found = paging.rows(connection, calls.select().where(*conditions))
    return sorted((replace(Call(**row), status=Status(row["status"])) for row in found), key=lambda call: call.id)


def record_decision(
    connection: sa.Connection, call: Call, stage: str, kind: str, actor: str, note: str | None, **more: str
) -> None:
    decision_id = clock.new_id("decision", time := clock.now())
    decision = {"id": decision_id, "call": call.id, "stage": stage, "kind": kind, "actor": actor, "time": time}
    connection.execute(decisions.insert(), decision | {"note": note and column_text(note)} | more)
    enter(connection, "decision", decision_id)


def find_approval(connection: sa.Connection, call_id: str) -> JsonObject | None:
    """The decision on a call that was held."""
    return _find_decision(connection, call_id, "approval")


def find_settlement(connection: sa.Connection, call_id: str) -> JsonObject | None:
    return _find_decision(connection, call_id, "settlement")


def _find_decision(connection: sa.Connection, call_id: str, stage: str) -> JsonObject | None:
    return paging.row(connection, decisions.select().where(decisions.c.call == call_id, decisions.c.stage == stage))


def size_of(*texts: str | None) -> int:
    return sum(len(text) for text in texts if text)


def _body_row(call: Call, body: JsonObject) -> JsonObject:
    return {"call": call.id, "result": None, "preview": None, **body}
