"""Reading traces, statistics and the change log."""

import re
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal

import sqlalchemy as sa
from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, StrictFloat, StrictStr, WithJsonSchema

from counterfoil.errors import Problem
from counterfoil.outcomes.states import Status
from counterfoil.storage import traces
from counterfoil.storage.tables import changes
from counterfoil.util import clock
from counterfoil.util.models import Input
from counterfoil_admin.operations.base import Context, Label, View, needs
from counterfoil_admin.operations.pages import Fetch, Page, Paging, fetch_all, fetch_page, page_from
from counterfoil_admin.operations.stored import RowProblem, StoredView, shaped_like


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


class _Step(View):
    step: StrictStr
    at_ms: Annotated[StrictFloat, Field(allow_inf_nan=False)]


class _Preview(View):
    tool: StrictStr
    time: Annotated[StrictStr, AfterValidator(datetime.fromisoformat)]
    record: Any
    warning: StrictStr | None


class TraceView(StoredView):
    id: str
    started_at: datetime | None
    duration_ms: FiniteFloat | None
    tool: str
    source: str | None
    client: str
    subject: str
    run: str | None
    action: bool
    """Whether the tool required a receipt."""
    policy: int | None
    status: Status | None
    """Null, like `started_at`, only where there is a `problem`."""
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
    preview: Annotated[dict[str, Any], shaped_like(_Preview)] | None
    """For an approver: the `record` as the source has it, or a `warning`."""
    idempotency_key: str | None
    replays: int
    """How often its outcome was given again in place of a second dispatch."""
    parent: str | None
    steps: list[Annotated[dict[str, Any], shaped_like(_Step)]]
    problem: RowProblem = None


class ChangeView(StoredView):
    id: str
    time: datetime | None
    actor: str
    operation: str
    target: str
    before: dict[str, Any] | None
    after: dict[str, Any] | None
    problem: RowProblem = None


class StatsView(View):
    calls: int
    by_status: dict[str, int]
    by_code: dict[str, int]
    by_tool: dict[str, int]


@needs("traces:read")
async def list_traces(context: Context, query: TraceQuery) -> Page[TraceView]:
    """List traces, newest first."""
    await context.catch_up()
    return await fetch_page(context, TraceView, _matching(query), query)


@needs("traces:read")
async def all_traces(context: Context, query: TraceFilter) -> AsyncIterator[list[TraceView]]:
    """Every matching trace, newest first, a page at a time."""
    await context.catch_up()
    async for batch in fetch_all(context, TraceView, _matching(query)):
        yield batch


@needs("traces:read")
async def get_trace(context: Context, call_id: str) -> TraceView:
    """Read one trace."""

    def read(connection: sa.Connection) -> TraceView:
        trace = traces.find_trace(connection, call_id)
        if trace:
            return TraceView.model_validate(trace)
        if traces.is_in_ledger(connection, call_id):
            message = "The ledger has this call, but its trace was deleted. Run `counterfoil audit verify`."
            raise Problem("not_found", message)
        raise Problem("not_found", "There is no call with that id. `counterfoil traces list` shows them.")

    await context.catch_up()
    return await context.node.database.read(read)


@needs("traces:read")
async def get_stats(context: Context, query: TraceFilter) -> StatsView:
    """Count calls by status, code and tool."""
    await context.catch_up()
    groups = await context.report(partial(traces.count_calls, filters=dict(query)))

    def total_by(key: str) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for group in groups:
            totals[str(group[key] or "")] += group["calls"]
        return {name: total for name, total in totals.most_common() if name}

    calls = sum(group["calls"] for group in groups)
    return StatsView(calls=calls, by_status=total_by("status"), by_code=total_by("code"), by_tool=total_by("tool"))


@needs("traces:read")
async def list_changes(context: Context, query: ChangeQuery) -> Page[ChangeView]:
    """List changes to tools, clients, tokens and keys, newest first."""
    select = changes.select().where(changes.c.target == query.target) if query.target else changes.select()
    return await page_from(context, ChangeView, select, query)


def _matching(filters: TraceFilter) -> Fetch:
    return lambda connection, count, cursor: traces.page_traces(connection, dict(filters), count, cursor)
