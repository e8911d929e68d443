"""Reads traces for an export, at a fraction of the cost of `traces.py` and a view.

A plain trace is undamaged, and has no decision and no preview, as nearly all do. It is read straight into the form that
its view has as JSON. Any other is left to `traces.py`. A test compares the two ways.
"""

import math
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar

import msgspec
import sqlalchemy as sa

from counterfoil.outcomes.states import Status
from counterfoil.storage import paging, traces
from counterfoil.storage.tables import bodies, calls, decisions
from counterfoil.util.jsontext import JsonObject

_Line = TypeVar("_Line")
_ROWS_PER_FETCH = 25
_Milliseconds = Annotated[float, msgspec.Meta(ge=0, lt=1e16)]


class _PlainRow(msgspec.Struct, array_like=True, gc=False):
    """The first columns of the query, with the types that they have in a plain trace."""

    id: str
    started_at: datetime
    duration_ms: _Milliseconds | None
    tool: str
    source: str | None
    client: str
    subject: str
    run: str | None
    action: bool
    policy: int | None
    status: Status
    code: str | None
    message: str | None
    arguments: str | None
    source_arguments: str | None
    result: str | None
    receipt: str | None
    confirmed: bool
    preview: None
    idempotency_key: str | None
    replays: int
    parent: str | None
    steps: str
    decision: None
    ended_at: datetime | None


class _Step(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    step: str
    at_ms: int | _Milliseconds


def _spelt(digits: str) -> msgspec.Raw:
    """As Python's `json` writes a float. msgspec would write 1e-07 as 1e-7."""
    value = float(digits)
    if not math.isfinite(value):
        raise ValueError("it is not a JSON number")
    return msgspec.Raw(repr(value))


def _query() -> sa.Select[Any]:
    """The columns that a trace does not show come last. They are read because damage to them is reported too."""
    decision = sa.select(decisions.c.id).where(decisions.c.call == calls.c.id).limit(1).scalar_subquery()
    columns: dict[str, Any] = {column.name: column for column in (*calls.c, *bodies.c[traces.BODY_COLUMNS])}
    for name in ("started_at", "ended_at"):  # msgspec parses a time far faster.
        columns[name] = sa.type_coerce(calls.c[name], sa.types.NullType())
    columns["steps"] = sa.cast(calls.c.steps, sa.Text)
    columns["decision"] = sa.case((calls.c.action, decision))
    shown = [columns.pop(name) for name in _PlainRow.__struct_fields__]
    return sa.select(*shown, *columns.values()).outerjoin_from(calls, bodies).order_by(calls.c.id.desc())


_QUERY = _query()
_parse = msgspec.json.Decoder(float_hook=_spelt).decode
_parse_steps = msgspec.json.Decoder(list[_Step]).decode


def read_batch(
    connection: sa.Connection,
    filters: Mapping[str, Any],
    limit: int,
    cursor: str | None,
    *,
    write_plain: Callable[[JsonObject], _Line],
    write_other: Callable[[JsonObject], _Line],
) -> tuple[list[_Line], str | None]:
    """A line for each trace, newest first, and the cursor for the next batch of the same filters.

    A plain trace must be encoded with msgspec. Each is written as soon as it is read, while it is in the CPU's cache.
    """
    query = _QUERY.limit(limit)
    if cursor:
        query = query.where(calls.c.id < cursor)
        filters = {**filters, "until": None}  # Given two upper bounds, SQLite may start each batch at the higher.
    query = query.where(*traces.conditions_for(connection, filters))
    lines = paging.unless_damaged(lambda: _plain_lines(connection, query, write_plain))
    if lines is None:
        found, next_cursor = traces.page_traces(connection, filters, limit, cursor)
        return [write_other(trace) for trace in found], next_cursor

    others = [call_id for call_id, line in lines.items() if line is None]
    for trace in traces.find_traces(connection, others) if others else ():
        lines[trace["id"]] = write_other(trace)
    next_cursor = next(reversed(lines)) if len(lines) == limit else None
    return [line for line in lines.values() if line is not None], next_cursor  # One may just have been pruned.


def _plain_lines(
    connection: sa.Connection, query: sa.Select[Any], write: Callable[[JsonObject], _Line]
) -> dict[str, _Line | None]:
    """By id, with None for a trace that is not plain."""
    lines: dict[str, _Line | None] = {}
    with connection.execute(query) as result:
        # SQLite lets go of the interpreter at each fetch, so small ones keep live calls from waiting.
        for rows in result.partitions(_ROWS_PER_FETCH):
            for row in rows:
                trace = _plain(row)
                lines[row[0]] = write(trace) if trace else None
    return lines


def _plain(columns: sa.Row[Any]) -> JsonObject | None:
    try:
        row = msgspec.convert(tuple(columns), _PlainRow)
        started_at = row.started_at
        if started_at.tzinfo:  # SQLite's are in UTC, and name no zone.
            started_at = started_at.astimezone(UTC).replace(tzinfo=None)
        arguments = None if row.arguments is None else _parse(row.arguments)
        source_arguments = arguments
        if row.source_arguments != row.arguments:
            source_arguments = None if row.source_arguments is None else _parse(row.source_arguments)
        return {
            "id": row.id,
            "started_at": f"{msgspec.to_builtins(started_at)}Z",
            "duration_ms": row.duration_ms,
            "tool": row.tool,
            "source": row.source,
            "client": row.client,
            "subject": row.subject,
            "run": row.run,
            "action": row.action,
            "policy": row.policy,
            "status": row.status,
            "code": row.code,
            "message": row.message,
            "arguments": arguments,
            "source_arguments": source_arguments,
            "result": None if row.result is None else _parse(row.result),
            "receipt": row.receipt,
            "confirmed": row.confirmed,
            "settled": None,
            "decisions": [],
            "preview": None,
            "idempotency_key": row.idempotency_key,
            "replays": row.replays,
            "parent": row.parent,
            "steps": _parse_steps(row.steps),
            "approved_by": None,
            "problem": None,
        }
    except paging.DECODING_ERRORS:
        return None
