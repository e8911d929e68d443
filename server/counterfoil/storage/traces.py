"""Reads traces. A trace is a row of `calls` together with its bodies, parsed, and the decisions on it."""

import json
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from counterfoil.storage import paging
from counterfoil.storage.tables import UNDECIDED, bodies, calls, clients, decisions, ledger, run_calls
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

BODY_COLUMNS = tuple(column.name for column in bodies.columns if column.name != "call")
MAX_EARLIER_CALLS = 5
_Page = tuple[list[JsonObject], str | None]
_TRACES = sa.select(calls, *bodies.c[BODY_COLUMNS]).outerjoin_from(calls, bodies)
# A look-up's result is left out, or every list that has a record in it would match that record's id.
_SEARCHED = (
    *calls.c["id", "tool", "client", "subject", "run", "idempotency_key"],
    *bodies.c["arguments", "source_arguments"],
    sa.case((calls.c.action, bodies.c.result)),
    sa.select(clients.c.registration["client_name"].as_string())
    .where(clients.c.id == calls.c.client)
    .scalar_subquery(),
)
_IS_SETTLED = sa.exists().where(decisions.c.call == calls.c.id, decisions.c.stage == "settlement")
_UNDECIDED = (sa.text(UNDECIDED), ~_IS_SETTLED)


def find_trace(connection: sa.Connection, call_id: str) -> JsonObject | None:
    found = _read(connection, _TRACES.where(calls.c.id == call_id))
    return found[0] if found else None


def find_traces(connection: sa.Connection, call_ids: list[str]) -> list[JsonObject]:
    return _read(connection, _TRACES.where(calls.c.id.in_(call_ids)))


def page_traces(connection: sa.Connection, filters: Mapping[str, Any], limit: int, cursor: str | None) -> _Page:
    return _page(connection, _TRACES.where(*conditions_for(connection, filters)), limit, cursor)


def page_undecided(connection: sa.Connection, status: str | None, limit: int, cursor: str | None) -> _Page:
    """The calls that wait to be approved or settled."""
    query = _TRACES.where(*_UNDECIDED, *conditions_for(connection, {"status": status}))
    found, next_cursor = _page(connection, query, limit, cursor)
    return _with_earlier_decisions(connection, found), next_cursor


def find_decidable(connection: sa.Connection, call_id: str) -> JsonObject | None:
    """A call that needs an operator's decision, or once did."""
    needs_decision = sa.text(f"({UNDECIDED})")
    has_decision = sa.exists().where(decisions.c.call == calls.c.id)
    found = _read(connection, _TRACES.where(calls.c.id == call_id, sa.or_(needs_decision, has_decision)))
    if not found:
        return None
    return _with_earlier_decisions(connection, found)[0]


def count_undecided(connection: sa.Connection) -> dict[str, int]:
    """By status."""
    query = sa.select(calls.c.status, sa.func.count()).where(*_UNDECIDED).group_by(calls.c.status)
    return dict(connection.execute(query).all())


def traces_of_run(connection: sa.Connection, run_id: str) -> list[JsonObject]:
    """Oldest first."""
    joined = sa.select(run_calls.c.call).where(run_calls.c.run == run_id)
    return _read(connection, _TRACES.where(calls.c.id.in_(joined)).order_by(calls.c.id))


def is_in_ledger(connection: sa.Connection, call_id: str) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(ledger.c.kind == "call", ledger.c.record == call_id))))


def find_deleted_decision(connection: sa.Connection, call_id: str) -> str | None:
    """The id of a decision, made since this call began, that the ledger has and its own table lacks."""
    since = call_id.replace("call_", "decision_", 1)  # Ids sort by time.
    is_stored = sa.exists().where(decisions.c.id == ledger.c.record)
    query = sa.select(ledger.c.record).where(ledger.c.kind == "decision", ledger.c.record >= since, ~is_stored)
    record: str | None = connection.scalar(query.limit(1))
    return record


def count_calls(connection: sa.Connection, filters: Mapping[str, Any]) -> list[JsonObject]:
    groups = (calls.c.tool, calls.c.status, calls.c.code)
    query = sa.select(*groups, sa.func.count().label("calls"))
    if filters.get("search"):
        query = query.outerjoin_from(calls, bodies)
    return paging.rows(connection, query.where(*conditions_for(connection, filters)).group_by(*groups))


def _read(connection: sa.Connection, query: sa.Select[Any]) -> list[JsonObject]:
    return _completed(connection, paging.salvaged_rows(connection, query, calls.c.id))


def _page(connection: sa.Connection, query: sa.Select[Any], limit: int, cursor: str | None) -> _Page:
    found, cursor = paging.page(connection, query, calls.c.id, limit, cursor)
    return _completed(connection, found), cursor


def conditions_for(connection: sa.Connection, filters: Mapping[str, Any]) -> list[sa.ColumnElement[bool]]:
    conditions = [
        calls.c[name] == filters[name] for name in ("status", "code", "source", "subject") if filters.get(name)
    ]
    for name in ("tool", "client"):
        if filters.get(name):
            conditions.append(paging.name_filter(connection, calls.c[name], filters[name], filters.get("loose", False)))
    if filters.get("search"):
        conditions.append(paging.mentions(filters["search"], *_SEARCHED))
    if filters.get("unsent"):
        conditions.append(calls.c.status.in_(("refused", "denied")))
    if filters.get("replayed"):
        conditions.append(calls.c.replays > sa.literal_column("0"))  # A literal, so that the partial index is used.
    if filters.get("ended_since"):
        conditions.append(calls.c.ended_at >= filters["ended_since"])
    if filters.get("run"):
        # As a subquery, or SQLite may walk a far larger index.
        in_run = sa.select(calls.c.id).where(calls.c.run == filters["run"]).correlate(None)
        conditions.append(calls.c.id.in_(in_run))
    if filters.get("since"):
        conditions.append(calls.c.id >= clock.id_floor("call", filters["since"]))
    if filters.get("until"):
        conditions.append(calls.c.id < clock.id_floor("call", filters["until"]))
    return conditions


def _completed(connection: sa.Connection, found: list[JsonObject]) -> list[JsonObject]:
    return [_with_parsed_bodies(trace) for trace in _with_decisions(connection, found)]


def _with_decisions(connection: sa.Connection, found: list[JsonObject]) -> list[JsonObject]:
    traces: dict[str, JsonObject] = {
        trace["id"]: trace | {"decisions": [], "settled": None, "approved_by": None} for trace in found
    }
    actions = [trace["id"] for trace in found if trace["action"]]
    query = decisions.select().where(decisions.c.call.in_(actions)).order_by(decisions.c.id)
    for decision in paging.salvaged_rows(connection, query, decisions.c.id):
        trace = traces[decision["call"]]
        if paging.UNREADABLE in decision:
            _mark_unreadable(trace, "decisions")
        else:
            trace["decisions"].append(decision)
            trace["settled"] = decision["outcome"]
            if decision["kind"] == "approve":
                trace["approved_by"] = decision["actor"]
    return list(traces.values())


def _with_parsed_bodies(trace: JsonObject) -> JsonObject:
    parsed = dict(trace)
    for name in BODY_COLUMNS:
        try:
            parsed[name] = None if trace[name] is None else json.loads(trace[name])
        except paging.DECODING_ERRORS:
            parsed[name] = None
            _mark_unreadable(parsed, name)
    return parsed


def _mark_unreadable(trace: JsonObject, name: str) -> None:
    trace[paging.UNREADABLE] = [*trace.get(paging.UNREADABLE, ()), name]


def _with_earlier_decisions(connection: sa.Connection, found: list[JsonObject]) -> list[JsonObject]:
    """Gives each waiting call the identical calls that have been approved, denied or settled, newest first."""
    waiting = [trace for trace in found if trace["status"] == "awaiting_approval" and trace["fingerprint"]]
    if not waiting:
        return found
    # The search starts from the decisions, which are few, since fingerprints have no index over all calls.
    decided = sa.select(decisions.c.call).where(decisions.c.kind != "expire")
    identical = calls.c.fingerprint.in_([trace["fingerprint"] for trace in waiting])
    place = sa.func.row_number().over(partition_by=calls.c.fingerprint, order_by=calls.c.id.desc())
    ranked = sa.select(calls.c.id, place.label("place")).where(calls.c.id.in_(decided), identical).subquery()
    latest = connection.scalars(sa.select(ranked.c.id).where(ranked.c.place <= MAX_EARLIER_CALLS)).all()
    query = calls.select().where(calls.c.id.in_(latest)).order_by(calls.c.id.desc())
    earlier = _with_decisions(connection, paging.salvaged_rows(connection, query, calls.c.id))
    for trace in waiting:
        trace["decided_before"] = [call for call in earlier if call["fingerprint"] == trace["fingerprint"]]
    return found
