"""Calls in SQL."""

from dataclasses import replace

import sqlalchemy as sa

from counterfoil.calls.call import Call
from counterfoil.calls.states import OPEN, UNDER_WAY, Status
from counterfoil.jsontext import JsonObject
from counterfoil.ledger.entries import enter
from counterfoil.storage import paging
from counterfoil.storage.tables import bodies, calls, decisions


def insert_call(connection: sa.Connection, call: Call, body: JsonObject) -> None:
    connection.execute(calls.insert(), vars(call))
    connection.execute(bodies.insert(), {"call": call.id, "result": None, "preview": None, **body})
    _enter_if_ended(connection, call)


def move_call(connection: sa.Connection, call: Call, was: Status, result: str | None = None) -> bool:
    """Stores a call's new state, unless someone else has moved it on from `was`."""
    alike = UNDER_WAY if was in UNDER_WAY else [was]
    if not connection.execute(
        calls.update().where(calls.c.id == call.id, calls.c.status.in_(alike)), vars(call)
    ).rowcount:
        return False
    if result is not None:
        connection.execute(bodies.update().where(bodies.c.call == call.id), {"result": result})
    _enter_if_ended(connection, call)
    return True


def mark_waiting(connection: sa.Connection, call_id: str, status: Status) -> None:
    connection.execute(calls.update().where(calls.c.id == call_id, calls.c.status.in_(UNDER_WAY)), {"status": status})


def mark_delivered(connection: sa.Connection, call: Call) -> bool:
    """Returns whether this is the first time that its outcome reaches the caller."""
    untold = calls.update().where(calls.c.id == call.id, ~calls.c.delivered)
    return bool(connection.execute(untold, {"delivered": True}).rowcount)


def find_calls(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Call]:
    found = paging.rows(connection, calls.select().where(*conditions))
    return sorted((replace(Call(**row), status=Status(row["status"])) for row in found), key=lambda call: call.id)


def find_settlement(connection: sa.Connection, call_id: str) -> JsonObject | None:
    return paging.row(
        connection, decisions.select().where(decisions.c.call == call_id, decisions.c.stage == "settlement")
    )


def _enter_if_ended(connection: sa.Connection, call: Call) -> None:
    if call.action and call.status not in OPEN:
        enter(connection, "call", call.id)
