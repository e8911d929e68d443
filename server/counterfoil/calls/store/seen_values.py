"""The values that each client has been shown, in the `sightings` table. A check is one read by primary key."""

from collections.abc import Collection, Iterable, Iterator
from datetime import datetime, timedelta
from itertools import islice

import sqlalchemy as sa

from counterfoil.calls.call import Call
from counterfoil.calls.store.calls import call_from_row
from counterfoil.outcomes.states import Status
from counterfoil.receipts.keys import Keys
from counterfoil.storage import paging
from counterfoil.storage.engine import keys_of, upsert
from counterfoil.storage.tables import bodies, calls, seen_values
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

SeenRow = dict[str, object]

SEEN_OUTSIDE_A_RUN = timedelta(hours=1)
SEEN_WITHIN_A_RUN = timedelta(days=7)
MAX_VALUES_PER_OUTPUT = 100_000
MAX_BACKFILLED_CALLS = 500
_KEYS_PER_QUERY = 500


def seen_rows(keys: Keys, call: Call, values: Iterable[str], seen_at: datetime) -> list[SeenRow]:
    """A value is remembered for the call's subject and, for longer, for its run."""
    lifetimes: dict[str | None, timedelta] = {None: SEEN_OUTSIDE_A_RUN}
    if call.run:
        lifetimes[call.run] = SEEN_WITHIN_A_RUN
    return [
        {"key": _key(keys, call.client, call.subject, run, value), "expires_at": seen_at + lifetime}
        for value in islice(values, MAX_VALUES_PER_OUTPUT)
        for run, lifetime in lifetimes.items()
    ]


def typed_rows(keys: Keys, client: str, subject: str, values: Iterable[str]) -> list[SeenRow]:
    """For values from a chat's messages, which the client is about to use at /mcp."""
    expires_at = clock.now() + SEEN_OUTSIDE_A_RUN
    return [{"key": _key(keys, client, subject, None, value), "expires_at": expires_at} for value in set(values)]


def store_seen(connection: sa.Connection, rows: list[SeenRow], *, renew: bool = True) -> None:
    """Without `renew`, a value that is stored already keeps its expiry."""
    if rows:
        connection.execute(upsert(connection, seen_values, "expires_at" if renew else "key"), rows)


def was_seen(connection: sa.Connection, call: Call, value: str) -> bool:
    key = _key(keys_of(connection), call.client, call.subject, call.run, value)
    return bool(connection.scalar(sa.select(seen_values.c.expires_at > clock.now()).where(seen_values.c.key == key)))


def seen_in_runs(connection: sa.Connection, client: str, run_ids: Iterable[str], values: Collection[str]) -> set[str]:
    """Those of `values` that a result in any of these runs has shown."""
    keys = keys_of(connection)
    found: set[str] = set()
    for run in run_ids:
        value_by_key = {_key(keys, client, "", run, value): value for value in values if value not in found}
        wanted = list(value_by_key)
        for start in range(0, len(wanted), _KEYS_PER_QUERY):
            batch = wanted[start : start + _KEYS_PER_QUERY]
            query = sa.select(seen_values.c.key).where(
                seen_values.c.key.in_(batch), seen_values.c.expires_at > clock.now()
            )
            found.update(value_by_key[key] for key in connection.scalars(query))
    return found


def delivered_successes(
    connection: sa.Connection, client: str, subject: str, until: datetime
) -> Iterator[tuple[Call, JsonObject]]:
    """The last hour's calls whose output reached this client and subject, each with its body."""
    earliest = clock.id_floor("call", clock.now() - SEEN_OUTSIDE_A_RUN)
    query = (
        sa.select(calls, bodies)
        .join_from(calls, bodies)
        .where(calls.c.client == client, calls.c.subject == subject)
        .where(calls.c.id.between(earliest, clock.id_floor("call", until)))
        .where(calls.c.status == Status.SUCCEEDED, calls.c.parent.is_(None), calls.c.delivered | ~calls.c.action)
        .order_by(calls.c.id.desc())
        .limit(MAX_BACKFILLED_CALLS)
    )
    for row in paging.rows(connection, query):
        call = call_from_row({column.name: row[column.name] for column in calls.c})
        yield call, row


def _key(keys: Keys, client: str, subject: str, run: str | None, value: str) -> str:
    """A keyed hash, since an output's values include its secrets."""
    return keys.fingerprint([client, run or f"subject {subject}", value])[:32]
