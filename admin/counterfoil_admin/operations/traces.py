"""Reading traces, statistics and the change log."""

import json
import re
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal

import sqlalchemy as sa
from pydantic import BeforeValidator, Field, WithJsonSchema

from counterfoil import clock
from counterfoil.calls.states import Status
from counterfoil.errors import Problem
from counterfoil.jsontext import JsonObject
from counterfoil.models import Input
from counterfoil.storage import traces
from counterfoil.storage.tables import changes
from counterfoil_admin.operations.base import Context, Label, Page, Paging, View, needs, page_from

_FIRST_BATCH, _LARGEST_BATCH = 16, 100
_BATCH_BYTES, _PAGE_BYTES = 1024 * 1024, 8 * 1024 * 1024
_Fetch = Callable[[sa.Connection, int, str | None], tuple[list[JsonObject], str | None]]


def _read_moment(text: Any) -> datetime:
    with suppress(ValueError):
        # In a query string, the + of an offset arrives as a space.
        moment = datetime.fromisoformat(re.sub(r"(?<=:[0-9]{2})(\.[0-9]+)? ([0-9:]{2,5})$", r"\1+\2", str(text)))
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    if str(text)[-1:].isalpha():
        with suppress(ValueError):
            return clock.now() - clock.parse_duration(str(text))
    raise ValueError("write a time like 2026-01-31T09:00:00Z, a date, or how long ago, like 15m or 7d")


Moment = Annotated[datetime, BeforeValidator(_read_moment), WithJsonSchema({"type": "string"})]


class TraceFilter(Input):
    tool: Label | None = None
    status: Status | None = None
    client: Label | None = None
    run: Label | None = None
    since: Moment | None = None
    """Calls that started at or after this: an ISO 8601 time (UTC if it names no zone), or an age such as 15m."""
    until: Moment | None = None
    """Calls that started before this."""


class TracePaging(Paging):
    cursor: str | None = Field(default=None, pattern=r"^call_[0-9a-f]{28}$")
    """The `next_cursor` of the page before."""


class TraceQuery(TraceFilter, TracePaging):
    pass


class ChangeQuery(Paging):
    target: Label | None = None
    """A tool's name, or the id of a client, token or key."""


class DecisionView(View):
    id: str
    kind: Literal["approve", "deny", "expire", "settle"]
    actor: str
    time: datetime
    note: str | None
    outcome: Status | None
    receipt: str | None


class TraceView(View):
    id: str
    started_at: datetime
    duration_ms: float | None
    tool: str
    source: str | None
    client: str
    subject: str
    run: str | None
    action: bool
    """Whether the tool required a receipt."""
    policy: int | None
    status: Status
    code: str | None
    message: str | None
    arguments: Any
    """As the caller sent them. Bodies are masked, capped, and null once they have expired."""
    source_arguments: Any
    result: Any
    receipt: str | None
    confirmed: bool
    settled: Status | None
    """What an operator found an unknown call to have come to."""
    decisions: list[DecisionView]
    preview: dict[str, Any] | None
    """For an approver: the `record` as the source has it, or a `warning`."""
    idempotency_key: str | None
    replays: int
    """How often its outcome was given again in place of a second dispatch."""
    parent: str | None
    steps: list[dict[str, Any]]


class ChangeView(View):
    id: str
    time: datetime
    actor: str
    operation: str
    target: str
    before: dict[str, Any] | None
    after: dict[str, Any] | None


class StatsView(View):
    calls: int
    by_status: dict[str, int]
    by_code: dict[str, int]
    by_tool: dict[str, int]


@needs("traces:read")
async def list_traces(context: Context, query: TraceQuery) -> Page[TraceView]:
    """List traces, newest first."""
    await context.catch_up()
    return await page_of_traces(context, _matching(query), query)


@needs("traces:read")
async def all_traces(context: Context, query: TraceFilter) -> AsyncIterator[list[TraceView]]:
    """Every matching trace, newest first, a page at a time."""
    await context.catch_up()
    cursor, count = None, _FIRST_BATCH
    while True:
        batch = await context.report(partial(_read_batch, fetch=_matching(query), count=count, cursor=cursor))
        yield batch.items
        if not (cursor := batch.cursor):
            return
        count = batch.next_count


@needs("traces:read")
async def get_trace(context: Context, call_id: str) -> TraceView:
    """Read one trace."""
    await context.catch_up()
    if not (trace := await context.node.database.read(partial(traces.find_trace, call_id=call_id))):
        raise Problem("not_found", "There is no call with that id. `counterfoil traces list` shows them.")
    return TraceView.model_validate(trace)


@needs("traces:read")
async def get_stats(context: Context, query: TraceFilter) -> StatsView:
    """Count calls by status, code and tool."""
    await context.catch_up()
    groups = await context.report(partial(traces.count_calls, filters=dict(query)))

    def total_by(key: str) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for group in groups:
            totals[group[key]] += group["calls"]
        return {name: total for name, total in totals.most_common() if name}

    calls = sum(group["calls"] for group in groups)
    return StatsView(calls=calls, by_status=total_by("status"), by_code=total_by("code"), by_tool=total_by("tool"))


@needs("traces:read")
async def list_changes(context: Context, query: ChangeQuery) -> Page[ChangeView]:
    """List changes to tools, clients, tokens and keys, newest first."""
    select = changes.select().where(changes.c.target == query.target) if query.target else changes.select()
    return await page_from(context, ChangeView, select, query)


async def page_of_traces(context: Context, fetch: _Fetch, query: Paging) -> Page[TraceView]:
    """A page of large traces ends before its `limit`."""

    def read(connection: sa.Connection) -> Page[TraceView]:
        items: list[TraceView] = []
        cursor, count, size = query.cursor, _FIRST_BATCH, 0
        while True:
            batch = _read_batch(connection, fetch, min(count, query.limit - len(items)), cursor)
            items, cursor, count, size = items + batch.items, batch.cursor, batch.next_count, size + batch.size
            if not cursor or len(items) == query.limit or size > _PAGE_BYTES:
                return Page(items=items, next_cursor=cursor)

    return await context.report(read)


@dataclass(frozen=True)
class _Batch:
    items: list[TraceView]
    cursor: str | None
    size: int

    @property
    def next_count(self) -> int:
        """Traces differ a thousandfold in size, so each batch goes by the one before."""
        return min(_LARGEST_BATCH, 1 + len(self.items) * _BATCH_BYTES // self.size)


def _read_batch(connection: sa.Connection, fetch: _Fetch, count: int, cursor: str | None) -> _Batch:
    rows, cursor = fetch(connection, count, cursor)
    bodies = [row[name] for row in rows for name in traces.BODY_COLUMNS]
    return _Batch([TraceView.model_validate(row) for row in rows], cursor, len(json.dumps(bodies)))


def _matching(filters: TraceFilter) -> _Fetch:
    return lambda connection, count, cursor: traces.page_traces(connection, dict(filters), count, cursor)
