"""Calls in SQL."""

from dataclasses import replace

import sqlalchemy as sa

from counterfoil.calls.call import Call
from counterfoil.calls.states import Status
from counterfoil.jsontext import JsonObject
from counterfoil.storage import paging
from counterfoil.storage.tables import bodies, calls


def insert_call(connection: sa.Connection, call: Call, body: JsonObject) -> None:
    connection.execute(calls.insert(), vars(call))
    connection.execute(bodies.insert(), {"call": call.id, "result": None, **body})


def move_call(connection: sa.Connection, call: Call, was: Status, result: str | None = None) -> bool:
    """Stores a call's new state, unless someone else has moved it on from `was`."""
    if not connection.execute(calls.update().where(calls.c.id == call.id, calls.c.status == was), vars(call)).rowcount:
        return False
    if result is not None:
        connection.execute(bodies.update().where(bodies.c.call == call.id), {"result": result})
    return True


def find_calls(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Call]:
    found = paging.rows(connection, calls.select().where(*conditions).order_by(calls.c.id))
    return [replace(Call(**row), status=Status(row["status"])) for row in found]
