"""Reads traces."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from counterfoil import clock
from counterfoil.jsontext import JsonObject
from counterfoil.storage import paging
from counterfoil.storage.tables import bodies, calls

_BODY_COLUMNS = [column for column in bodies.columns if column.name != "call"]
_TRACES = sa.select(calls, *_BODY_COLUMNS).outerjoin_from(calls, bodies)


def find_trace(connection: sa.Connection, call_id: str) -> JsonObject | None:
    found = paging.row(connection, _TRACES.where(calls.c.id == call_id))
    return found and _with_bodies(found)


def page_traces(
    connection: sa.Connection, filters: Mapping[str, Any], limit: int, cursor: str | None
) -> tuple[list[JsonObject], str | None]:
    found, cursor = paging.page(connection, _TRACES.where(*_conditions(filters)), calls.c.id, limit, cursor)
    return [_with_bodies(trace) for trace in found], cursor


def count_calls(connection: sa.Connection, filters: Mapping[str, Any]) -> list[JsonObject]:
    groups = (calls.c.tool, calls.c.status, calls.c.code)
    query = sa.select(*groups, sa.func.count().label("calls")).where(*_conditions(filters)).group_by(*groups)
    return paging.rows(connection, query)


def drop_bodies(connection: sa.Connection, before: datetime, most: int) -> int:
    oldest = sa.select(bodies.c.call).where(bodies.c.call < clock.id_floor("call", before)).limit(most)
    return connection.execute(bodies.delete().where(bodies.c.call.in_(oldest))).rowcount


def _conditions(filters: Mapping[str, Any]) -> list[sa.ColumnElement[bool]]:
    conditions = [calls.c[name] == filters[name] for name in ("tool", "status", "client", "run") if filters.get(name)]
    if since := filters.get("since"):
        conditions.append(calls.c.id >= clock.id_floor("call", since))
    if until := filters.get("until"):
        conditions.append(calls.c.id < clock.id_floor("call", until))
    return conditions


def _with_bodies(trace: JsonObject) -> JsonObject:
    return trace | {column.name: json.loads(trace[column.name] or "null") for column in _BODY_COLUMNS}
