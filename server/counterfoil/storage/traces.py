"""Reads traces."""

import json
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from counterfoil import clock
from counterfoil.jsontext import JsonObject
from counterfoil.storage import paging
from counterfoil.storage.rows.calls import UNDECIDED
from counterfoil.storage.tables import bodies, calls, decisions, run_calls

BODY_COLUMNS = tuple(column.name for column in bodies.columns if column.name != "call")
_Page = tuple[list[JsonObject], str | None]
_TRACES = sa.select(calls, *bodies.c[BODY_COLUMNS]).outerjoin_from(calls, bodies)
_UNDECIDED = (sa.text(UNDECIDED), ~sa.exists().where(decisions.c.call == calls.c.id, decisions.c.stage == "settlement"))


def find_trace(connection: sa.Connection, call_id: str) -> JsonObject | None:
    return next(iter(_completed(connection, paging.rows(connection, _TRACES.where(calls.c.id == call_id)))), None)


def page_traces(connection: sa.Connection, filters: Mapping[str, Any], limit: int, cursor: str | None) -> _Page:
    return _page(connection, _TRACES.where(*_conditions(filters)), limit, cursor)


def page_undecided(connection: sa.Connection, status: str | None, limit: int, cursor: str | None) -> _Page:
    return _page(connection, _TRACES.where(*_UNDECIDED, *_conditions({"status": status})), limit, cursor)


def count_undecided(connection: sa.Connection) -> dict[str, int]:
    query = sa.select(calls.c.status, sa.func.count()).where(*_UNDECIDED).group_by(calls.c.status)
    return dict(connection.execute(query).tuples().all())


def traces_of_run(connection: sa.Connection, run_id: str) -> list[JsonObject]:
    """Oldest first."""
    joined = sa.select(run_calls.c.call).where(run_calls.c.run == run_id)
    return _completed(connection, paging.rows(connection, _TRACES.where(calls.c.id.in_(joined)).order_by(calls.c.id)))


def count_calls(connection: sa.Connection, filters: Mapping[str, Any]) -> list[JsonObject]:
    groups = (calls.c.tool, calls.c.status, calls.c.code)
    query = sa.select(*groups, sa.func.count().label("calls")).where(*_conditions(filters)).group_by(*groups)
    return paging.rows(connection, query)


def _page(connection: sa.Connection, query: sa.Select[Any], limit: int, cursor: str | None) -> _Page:
    found, cursor = paging.page(connection, query, calls.c.id, limit, cursor)
    return _completed(connection, found), cursor


def _conditions(filters: Mapping[str, Any]) -> list[sa.ColumnElement[bool]]:
    conditions = [calls.c[name] == filters[name] for name in ("tool", "status", "client") if filters.get(name)]
    if run := filters.get("run"):  # as a list of ids, or SQLite may walk a far larger index
        conditions.append(calls.c.id.in_(sa.select(calls.c.id).where(calls.c.run == run).correlate(None)))
    if since := filters.get("since"):
        conditions.append(calls.c.id >= clock.id_floor("call", since))
    if until := filters.get("until"):
        conditions.append(calls.c.id < clock.id_floor("call", until))
    return conditions


def _completed(connection: sa.Connection, found: list[JsonObject]) -> list[JsonObject]:
    """With their bodies parsed, and their decisions."""
    traces: dict[str, JsonObject] = {trace["id"]: trace | {"decisions": [], "settled": None} for trace in found}
    decided = [trace["id"] for trace in found if trace["action"]]
    for decision in paging.rows(
        connection, decisions.select().where(decisions.c.call.in_(decided)).order_by(decisions.c.id)
    ):
        trace = traces[decision["call"]]
        trace.update(decisions=[*trace["decisions"], decision], settled=decision["outcome"])
    return [trace | {name: json.loads(trace[name] or "null") for name in BODY_COLUMNS} for trace in traces.values()]
