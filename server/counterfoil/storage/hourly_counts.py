"""Counts of ended calls and runs by hour, so that statistics never have to read the whole history.

A periodic task adds to the `tallies` table, off the call path. `tally_marks` says how far it has got.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from counterfoil.storage import paging
from counterfoil.storage.engine import insert_or_increment, upsert
from counterfoil.storage.tables import calls, runs, tallies, tally_marks
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

LATENCY_BOUNDS_MS = (2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 10_000)
NOT_TIMED = -1
WRITE_DELAY = timedelta(seconds=10)  # A trace is written a moment after its call has ended.
BATCH_ROWS = 5000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MARKS = tally_marks.select()
_ENDED_CALLS = sa.select(*calls.c["ended_at", "id", "status", "code", "duration_ms"])
_CLOSED_RUNS = sa.select(*runs.c["closed_at", "id", "verdict", "withheld"])


class Key(NamedTuple):
    kind: str
    """`call` or `run`."""
    hour: datetime
    status: str
    code: str
    latency: int
    """The index of the first of LATENCY_BOUNDS_MS that it was within, or one past the last."""


@dataclass(frozen=True)
class Batch:
    """The counts of the rows that ended in one period."""

    kind: str
    after: datetime
    until: datetime
    counts: Counter[Key]
    is_full: bool
    """More rows may be waiting."""


def pending_batches(connection: sa.Connection) -> list[Batch]:
    batches = _uncounted(connection, clock.now() - WRITE_DELAY)
    return [batch for batch in batches if batch.counts]


def add_batch(connection: sa.Connection, batch: Batch) -> None:
    """If two nodes have counted the same batch, only the one that moves the mark adds it."""
    connection.execute(upsert(connection, tally_marks, "kind"), {"kind": batch.kind, "until": _EPOCH})
    move_mark = tally_marks.update().where(tally_marks.c.kind == batch.kind, tally_marks.c.until == batch.after)
    if not connection.execute(move_mark, {"until": batch.until}).rowcount:
        return
    rows = [key._asdict() | {"count": count} for key, count in batch.counts.items()]
    connection.execute(insert_or_increment(connection, tallies, "count"), rows)


def totals(connection: sa.Connection, since: datetime) -> tuple[Counter[Key], bool]:
    """The counts up to this moment, and whether they are complete.

    Everything is counted twice: under its hour with no code or latency, and under its code and latency with no hour.
    """
    found: Counter[Key] = Counter()
    is_recent = tallies.c.hour >= since
    for kind, hour, status, count in _sums(connection, is_recent, "kind", "hour", "status"):
        found[Key(kind, hour, status, "", NOT_TIMED)] += count
    for kind, status, code, latency, count in _sums(connection, is_recent, "kind", "status", "code", "latency"):
        found[Key(kind, _EPOCH, status, code, latency)] += count

    batches = _uncounted(connection, clock.now())
    for batch in batches:
        for key, count in batch.counts.items():
            if key.hour >= since:
                found[key._replace(code="", latency=NOT_TIMED)] += count
                found[key._replace(hour=_EPOCH)] += count
    is_complete = not any(batch.is_full for batch in batches)
    return found, is_complete


def count_verdicts(connection: sa.Connection) -> dict[tuple[str, str], int]:
    """Of all runs that have been counted, by status and code."""
    sums = _sums(connection, tallies.c.kind == "run", "status", "code")
    return {(status, code): int(count) for status, code, count in sums}


def _sums(connection: sa.Connection, condition: sa.ColumnElement[bool], *group_by: str) -> Iterable[Any]:
    columns = tallies.c[group_by]
    query = sa.select(*columns, sa.func.sum(tallies.c["count"])).where(condition).group_by(*columns)
    return connection.execute(query)


def _uncounted(connection: sa.Connection, before: datetime) -> list[Batch]:
    """The next batch of calls, and the next of runs."""
    marks = {mark.kind: mark.until for mark in connection.execute(_MARKS)}
    return [
        _count(connection, "call", _ENDED_CALLS, _key_of_call, marks.get("call", _EPOCH), before),
        _count(connection, "run", _CLOSED_RUNS, _key_of_run, marks.get("run", _EPOCH), before),
    ]


def _count(
    connection: sa.Connection,
    kind: str,
    query: sa.Select[Any],
    key_of: Callable[[JsonObject], Key],
    after: datetime,
    before: datetime,
) -> Batch:
    """The query's first column is when a row ended, and its second is the row's id."""
    ended_at = query.selected_columns[0]
    row_id = query.selected_columns[1]
    # A batch ends at a time and not at a row, so that rows which ended at the same time stay together.
    end_times = sa.select(ended_at).where(ended_at > after, ended_at <= before).order_by(ended_at)
    cut_off = connection.scalar(end_times.offset(BATCH_ROWS).limit(1))
    until = cut_off or before

    counts: Counter[Key] = Counter()
    for row in paging.salvaged_rows(connection, query.where(ended_at > after, ended_at <= until), row_id):
        with suppress(AttributeError, LookupError, TypeError):  # A damaged row is left out. Lists show it as damaged.
            counts[key_of(row)] += 1
    return Batch(kind, after, until, counts, is_full=cut_off is not None)


def _key_of_call(call: JsonObject) -> Key:
    latency = NOT_TIMED
    if call["duration_ms"] is not None and call["status"] in ("succeeded", "failed"):
        latency = bisect_left(LATENCY_BOUNDS_MS, call["duration_ms"] or 0)
    return Key("call", _hour_of(call["ended_at"]), str(call["status"]), str(call["code"] or ""), latency)


def _key_of_run(run: JsonObject) -> Key:
    hour = _hour_of(run["closed_at"])
    verdict = run["verdict"]
    if run["withheld"] and verdict["status"] != "failed":
        return Key("run", hour, "failed", "answer_withheld", NOT_TIMED)
    return Key("run", hour, str(verdict["status"]), str(verdict["code"] or ""), NOT_TIMED)


def _hour_of(time: datetime) -> datetime:
    return time.replace(minute=0, second=0, microsecond=0)
