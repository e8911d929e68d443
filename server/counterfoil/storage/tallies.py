"""Hourly counts of what has ended, kept up off the call path, so that a summary never reads the whole history."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from counterfoil.storage import paging
from counterfoil.storage.engine import adding, upsert
from counterfoil.storage.tables import calls, runs, tallies, tally_marks
from counterfoil.util import clock

LATENCY_BOUNDS_MS = (2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 10_000)
NOT_TIMED = -1
_SETTLES_IN = timedelta(seconds=10)  # a trace is written a moment after its call has ended
_BATCH = 5000
_START = datetime(1970, 1, 1, tzinfo=UTC)


class Key(NamedTuple):
    kind: str
    hour: datetime
    status: str
    code: str
    latency: int
    """Which of LATENCY_BOUNDS_MS it was within; one past the last for slower."""


@dataclass(frozen=True)
class Batch:
    kind: str
    after: datetime
    until: datetime
    counts: Counter[Key]
    is_full: bool


def _call(status: str, code: str | None, duration_ms: float | None) -> tuple[str, str, int]:
    is_timed = duration_ms is not None and status in ("succeeded", "failed")
    return status, code or "", bisect_left(LATENCY_BOUNDS_MS, duration_ms or 0) if is_timed else NOT_TIMED


def _run(verdict: dict[str, Any], withheld: list[str] | None) -> tuple[str, str, int]:
    if withheld and verdict["status"] != "failed":
        return "failed", "answer_withheld", NOT_TIMED
    return verdict["status"], verdict["code"] or "", NOT_TIMED


_KINDS: dict[str, tuple[sa.Select[Any], Callable[..., tuple[str, str, int]]]] = {
    "call": (sa.select(*calls.c["ended_at", "status", "code", "duration_ms"]), _call),
    "run": (sa.select(*runs.c["closed_at", "verdict", "withheld"]), _run),
}


def due(connection: sa.Connection) -> list[Batch]:
    return [batch for batch in _uncounted(connection, clock.now() - _SETTLES_IN) if batch.counts]


def add(connection: sa.Connection, batch: Batch) -> None:
    """Of two nodes that counted the same batch, one moves the mark."""
    connection.execute(upsert(connection, tally_marks, "kind"), {"kind": batch.kind, "until": _START})
    mark = tally_marks.update().where(tally_marks.c.kind == batch.kind, tally_marks.c.until == batch.after)
    if connection.execute(mark, {"until": batch.until}).rowcount:
        rows = [key._asdict() | {"count": count} for key, count in batch.counts.items()]
        connection.execute(adding(connection, tallies, "count"), rows)


def totals(connection: sa.Connection, since: datetime) -> tuple[Counter[Key], bool]:
    """Up to this moment, and whether that is all. Counts by hour, and by code and latency, come under separate keys."""
    found: Counter[Key] = Counter()
    recent, total = tallies.c.hour >= since, sa.func.sum(tallies.c["count"])

    def summed(*names: str) -> Iterable[Any]:
        return connection.execute(sa.select(*tallies.c[names], total).where(recent).group_by(*tallies.c[names]))

    for kind, hour, status, count in summed("kind", "hour", "status"):
        found[Key(kind, hour, status, "", NOT_TIMED)] += count
    for kind, status, code, latency, count in summed("kind", "status", "code", "latency"):
        found[Key(kind, _START, status, code, latency)] += count
    batches = list(_uncounted(connection, clock.now()))
    for key, count in (item for batch in batches for item in batch.counts.items() if item[0].hour >= since):
        found.update({key._replace(code="", latency=NOT_TIMED): count, key._replace(hour=_START): count})
    return found, not any(batch.is_full for batch in batches)


def _uncounted(connection: sa.Connection, before: datetime) -> Iterator[Batch]:
    marks: dict[str, datetime] = dict(connection.execute(tally_marks.select()).tuples().all())
    for kind, (query, classify) in _KINDS.items():
        ended, after = query.selected_columns[0], marks.get(kind, _START)
        # A batch ends at a moment, not at a row, so that rows which ended together are never parted.
        last = connection.scalar(
            sa.select(ended).where(ended > after, ended <= before).order_by(ended).offset(_BATCH).limit(1)
        )
        in_batch = query.where(ended > after, ended <= (last or before))
        names = query.selected_columns.keys()
        counts = Counter[Key]()
        for row in paging.salvaged_rows(connection, in_batch.add_columns(ended.table.c.id), ended.table.c.id):
            at, *rest = (row[name] for name in names)
            with suppress(AttributeError, LookupError, TypeError):  # a damaged row is left out, and lists mark it
                status, code, latency = classify(*rest)
                counts[Key(kind, at.replace(minute=0, second=0, microsecond=0), str(status), str(code), latency)] += 1
        yield Batch(kind, after, last or before, counts, last is not None)
