"""Summaries of the calls and of the ledger."""

from bisect import bisect_right
from collections import Counter
from datetime import UTC, datetime, timedelta
from typing import Literal

import sqlalchemy as sa

from counterfoil.ledger import sealing
from counterfoil.receipts.verify import ReceiptError, verified_claims
from counterfoil.storage import tallies
from counterfoil.storage.tables import calls, ledger
from counterfoil.util import clock
from counterfoil.util.models import Input
from counterfoil_admin.operations.base import Context, View, needs

_STEPS = {"24h": (24, timedelta(hours=1)), "7d": (28, timedelta(hours=6)), "30d": (30, timedelta(days=1))}


class ActivityQuery(Input):
    period: Literal["24h", "7d", "30d"] = "24h"


class LatencyView(View):
    up_to_ms: int | None
    calls: int


class ActivityView(View):
    starts: list[datetime]
    """Of each interval."""
    calls: dict[str, list[int]]
    """For each status, how many calls ended so in each interval."""
    latency: list[LatencyView]
    """Of the calls that their source answered, with any wait for a person."""
    refusals: dict[str, int]
    """By code."""
    failed_verdicts: dict[str, int]
    """By code. `answer_withheld` counts chats in which text was withheld although the verdict held."""
    replays: int
    """Repeats that got a stored outcome in place of a second dispatch."""
    is_complete: bool
    """False while a backlog is being counted."""


class LedgerView(View):
    sealed: int
    sealed_at: datetime | None
    waiting: int
    problem: str | None
    """About its latest checkpoint. `counterfoil audit verify` checks every record."""


@needs("traces:read")
async def get_activity(context: Context, query: ActivityQuery) -> ActivityView:
    """Count calls by outcome over time and by latency, and what the guards stopped."""
    count, step = _STEPS[query.period]
    now = clock.now()
    latest = now - (now - now.replace(hour=0, minute=0, second=0, microsecond=0)) % step
    starts = [latest - step * back for back in reversed(range(count))]
    replayed = (calls.c.replays > sa.literal_column("0"), calls.c.id >= clock.id_floor("call", starts[0]))

    def read(connection: sa.Connection) -> ActivityView:
        totals, is_complete = tallies.totals(connection, starts[0])
        series: dict[str, list[int]] = {}
        latency, stopped = Counter[int](), {"call": Counter[str](), "run": Counter[str]()}
        for key, number in totals.items():
            if key.hour < starts[0]:
                latency[key.latency] += number
                if key.status in (("refused", "denied") if key.kind == "call" else ("failed",)):
                    stopped[key.kind][key.code] += number
            elif key.kind == "call":
                series.setdefault(key.status, [0] * count)[bisect_right(starts, key.hour) - 1] += number
        return ActivityView(
            starts=starts,
            calls=series,
            latency=[
                LatencyView(up_to_ms=ms, calls=latency[n]) for n, ms in enumerate([*tallies.LATENCY_BOUNDS_MS, None])
            ],
            refusals=dict(stopped["call"].most_common()),
            failed_verdicts=dict(stopped["run"].most_common()),
            replays=connection.scalar(sa.select(sa.func.sum(sa.cast(calls.c.replays, sa.Integer))).where(*replayed))
            or 0,
            is_complete=is_complete,
        )

    await context.catch_up()
    return await context.report(read)


@needs("traces:read")
async def get_ledger(context: Context) -> LedgerView:
    """Read the ledger's latest checkpoint, and check its signature."""

    def read(connection: sa.Connection) -> LedgerView:
        size = connection.scalar(sa.select(sa.func.max(ledger.c.position))) or 0
        if not isinstance(size, int):
            return LedgerView(sealed=0, sealed_at=None, waiting=0, problem="An entry's position cannot be read.")
        waiting = connection.scalar(sa.select(sa.func.count()).where(ledger.c.position.is_(None))) or 0
        try:
            claims = verified_claims(
                sealing.latest_checkpoint(connection), context.node.keys.jwks, sealing.CHECKPOINT_TYPE
            )
        except ReceiptError:
            return LedgerView(
                sealed=size, sealed_at=None, waiting=waiting, problem="Its last checkpoint is not genuine."
            )
        problem = None if claims["size"] == size else "It does not end at its last checkpoint."
        sealed_at = datetime.fromtimestamp(claims["iat"], UTC) if size else None
        return LedgerView(sealed=size, sealed_at=sealed_at, waiting=waiting, problem=problem)

    return await context.node.database.read(read)
