"""Operations that summarise: counts of calls, the ledger and its bundles, and the log of admins' changes."""

import asyncio
from bisect import bisect_right
from collections import Counter
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Literal

from pydantic import Field
from sqlalchemy import Connection

from counterfoil.errors import Problem
from counterfoil.ledger import bundle, sealing
from counterfoil.ledger.export import Export
from counterfoil.receipts.verify import ReceiptError
from counterfoil.storage import hourly_counts, traces
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil_admin.operations import store
from counterfoil_admin.operations.base import Context, Label, operation
from counterfoil_admin.operations.traces import EXPORT_MEDIA_TYPES, Time, TraceFilter
from counterfoil_admin.operations.views import Download, Page, Paging, RowProblem, StoredView, View, fetch_page

# For each period, the number of intervals and the length of one.
_INTERVALS = {"24h": (24, timedelta(hours=1)), "7d": (28, timedelta(hours=6)), "30d": (30, timedelta(days=1))}


class StatsView(View):
    calls: int
    by_status: dict[str, int]
    by_code: dict[str, int]
    by_tool: dict[str, int]


@operation("traces:read")
async def get_stats(context: Context, query: TraceFilter) -> StatsView:
    """Count calls by status, code and tool."""
    await context.flush_writes()
    groups = await context.slow_read(partial(traces.count_calls, filters=dict(query)))
    return StatsView(
        calls=sum(group["calls"] for group in groups),
        by_status=_total_by("status", groups),
        by_code=_total_by("code", groups),
        by_tool=_total_by("tool", groups),
    )


def _total_by(column: str, groups: list[JsonObject]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for group in groups:
        if group[column]:
            totals[str(group[column])] += group["calls"]
    return dict(totals.most_common())


class ActivityQuery(Input):
    period: Literal["24h", "7d", "30d"] = "24h"


class LatencyView(View):
    up_to_ms: int | None
    calls: int


class ActivityView(View):
    starts: list[datetime] = Field(description="Of each interval.")
    calls: dict[str, list[int]] = Field(description="For each status, how many calls ended so in each interval.")
    latency: list[LatencyView] = Field(
        description="Of the calls that their source answered, with any wait for a person."
    )
    refusals: dict[str, int] = Field(description="By code.")
    failed_verdicts: dict[str, int] = Field(
        description="By code. `answer_withheld` counts chats in which text was withheld although the verdict held."
    )
    withheld: int = Field(description="Runs in which some text was kept from the client, whatever their verdict.")
    replays: int = Field(description="Repeats that got a stored outcome in place of a second dispatch.")
    replayed_calls: int = Field(description="The calls that those repeated.")
    is_complete: bool = Field(description="False while a backlog is being counted.")


@operation("traces:read")
async def get_activity(context: Context, query: ActivityQuery) -> ActivityView:
    """Count calls by outcome over time and by latency, and what the guards stopped."""
    starts = _interval_starts(query.period, clock.now())
    await context.flush_writes()
    return await context.slow_read(partial(_read_activity, starts=starts))


def _interval_starts(period: str, now: datetime) -> list[datetime]:
    """Oldest first. They are aligned to midnight, and the last one holds `now`."""
    count, length = _INTERVALS[period]
    midnight = now.replace(hour=0, minute=0, second=0, microsecond=0)
    latest = now - (now - midnight) % length
    return [latest - length * back for back in reversed(range(count))]


def _read_activity(connection: Connection, starts: list[datetime]) -> ActivityView:
    totals, is_complete = hourly_counts.totals(connection, starts[0])
    calls: dict[str, list[int]] = {}
    latency: Counter[int] = Counter()
    refusals: Counter[str] = Counter()
    for key, count in totals.items():
        is_for_whole_period = key.hour < starts[0]  # only these totals are broken down by code and latency
        if is_for_whole_period:
            latency[key.latency] += count
            if key.kind == "call" and key.status in ("refused", "denied"):
                refusals[key.code] += count
        elif key.kind == "call":
            interval = bisect_right(starts, key.hour) - 1
            calls.setdefault(key.status, [0] * len(starts))[interval] += count
    withheld = store.count_withheld_runs(connection, since=starts[0])
    failed_verdicts = Counter(store.count_failed_runs(connection, since=starts[0]))
    failed_verdicts += Counter(answer_withheld=sum(withheld.values()) - withheld.get("failed", 0))
    replays, replayed_calls = store.count_replays(connection, since=starts[0])
    bounds = [*hourly_counts.LATENCY_BOUNDS_MS, None]
    return ActivityView(
        starts=starts,
        calls=calls,
        latency=[LatencyView(up_to_ms=bound, calls=latency[bucket]) for bucket, bound in enumerate(bounds)],
        refusals=dict(refusals.most_common()),
        failed_verdicts=dict(failed_verdicts.most_common()),
        withheld=sum(withheld.values()),
        replays=replays,
        replayed_calls=replayed_calls,
        is_complete=is_complete,
    )


class LedgerView(View):
    sealed: int
    sealed_at: datetime | None
    waiting: int
    problem: str | None = Field(
        description="About its latest checkpoint. `counterfoil audit verify` checks every record."
    )


@operation("traces:read")
async def get_ledger(context: Context) -> LedgerView:
    """Read the ledger's latest checkpoint, and check its signature."""

    def read(connection: Connection) -> LedgerView:
        size = store.last_ledger_position(connection)
        if not isinstance(size, int):
            return LedgerView(sealed=0, sealed_at=None, waiting=0, problem="An entry's position cannot be read.")
        waiting = store.count_unsealed_entries(connection)
        try:
            checkpoint = sealing.latest_checkpoint(connection)
            claims = sealing.checkpoint_claims(context.node.keys, checkpoint)
        except ReceiptError:
            forged = "Its last checkpoint is not genuine."
            return LedgerView(sealed=size, sealed_at=None, waiting=waiting, problem=forged)
        problem = None if claims["size"] == size else "It does not end at its last checkpoint."
        sealed_at = datetime.fromtimestamp(claims["iat"], UTC) if size else None
        return LedgerView(sealed=size, sealed_at=sealed_at, waiting=waiting, problem=problem)

    return await context.node.database.read(read)


class Period(Input):
    since: Time = Field(
        description="Records that entered the ledger at or after this: an ISO 8601 time (UTC if it names no zone), "
        "or an age such as 7d."
    )
    until: Time | None = Field(default=None, description="And before this. Default: now.")


@operation("traces:read")
async def export_bundle(context: Context, query: Period) -> Download:
    """Stream a period's actions, decisions and changes as a signed bundle, if the whole ledger is intact."""
    database = context.node.database
    export = Export(context.node.keys, query.since, query.until)
    await asyncio.sleep(export.seconds_to_wait)
    await context.flush_writes()
    while await database.read(sealing.is_due):
        if await database.write(sealing.seal, ["ledger"]) < sealing.BATCH:
            break
    first_text = await context.slow_read(export.next_text)  # before the download starts, so a fault gets a status

    async def chunks() -> AsyncIterator[str]:
        yield first_text
        try:
            while not export.is_done:
                # JSON allows a space before a line's value. It keeps the connection open while other pages are checked.
                yield await context.slow_read(export.next_text) or " "
        except Problem as problem:
            yield bundle.as_text({"type": "error", "code": problem.code, "message": problem.message})

    return Download("audit.jsonl", EXPORT_MEDIA_TYPES["jsonl"], chunks())


class ChangeQuery(Paging):
    target: Label | None = Field(default=None, description="A tool's name, or the id of a client, token or key.")


class ChangeView(StoredView):
    id: str
    time: datetime | None
    actor: str
    operation: str
    target: str
    before: dict[str, Any] | None
    after: dict[str, Any] | None
    problem: RowProblem = None


@operation("traces:read")
async def list_changes(context: Context, query: ChangeQuery) -> Page[ChangeView]:
    """List changes to tools, clients, tokens and keys, newest first."""
    return await fetch_page(context, ChangeView, partial(store.page_changes, target=query.target), query)
