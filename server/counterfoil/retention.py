"""Drops what has had its time, a little at once, so that calls are never kept waiting."""

from datetime import timedelta

import sqlalchemy as sa

from counterfoil.calls.store.runs import IDLE_LIMIT
from counterfoil.ledger.audit import BODIES_EXPIRED
from counterfoil.ledger.changes import record_change
from counterfoil.ledger.entries import expire_messages
from counterfoil.outcomes.states import OPEN
from counterfoil.storage import paging, tables
from counterfoil.storage.tables import bodies, calls, copies, memories, originals, runs, sightings, steps, tokens, turns
from counterfoil.util import clock
from counterfoil.verdicts.quotes import NOT_KEPT, without_quotes

_AT_ONCE = 500


def drop_expired(connection: sa.Connection) -> bool:
    """Returns whether there may be more."""
    now = clock.now()
    expired = (
        (sightings.c.key, now),
        (copies.c.call, now),
        (tables.duplicates.c.fingerprint, now),
        (tables.hits.c.call, now),
        (tables.cancels.c.key, now),
        (tables.rounds.c.id, now),
        (steps.c.key, now),
        (memories.c.key, now),
        (tokens.c.id, now - timedelta(days=1)),
        *((table.c.sha256, now) for table in (tables.links, tables.sessions, tables.refresh_tokens)),
        *((key, now) for key in (tables.grants.c.id, tables.clients.c.id, tables.throttles.c.key)),
    )
    counts = []
    for key, before in expired:
        some = sa.select(key).where(key.table.c.expires_at < before).limit(_AT_ONCE)
        counts.append(connection.execute(sa.delete(key.table).where(key.in_(some))).rowcount)
    counts.append(_drop_originals(connection, originals.c.expires_at < now))
    stale = sa.select(turns.c.run).where(turns.c.expires_at < now)
    counts.append(
        connection.execute(
            turns.update().where(turns.c.run.in_(stale.limit(_AT_ONCE))), dict.fromkeys(("checkpoint", "expires_at"))
        ).rowcount
    )
    return _AT_ONCE in counts


def drop_bodies(connection: sa.Connection, keep: timedelta) -> bool:
    """Drops old arguments, results, tasks and answers, and all that quotes them. Returns whether there may be more."""
    now = clock.now()
    ended = sa.select(bodies.c.call).join_from(bodies, calls).where(calls.c.status.not_in(OPEN))
    old = ended.where(bodies.c.call < clock.id_floor("call", now - keep)).order_by(bodies.c.call).limit(_AT_ONCE)
    if dropped := list(connection.scalars(old)):
        connection.execute(bodies.delete().where(bodies.c.call.in_(dropped)))
        expire_messages(connection, dropped)
        # In the ledger, so that an audit can tell these from bodies that someone else deleted.
        record_change(connection, "gateway", BODIES_EXPIRED, dropped[-1], after={"dropped": len(dropped)})
    is_old = (runs.c.closed_at < now - keep) | (runs.c.active_at < now - max(keep, IDLE_LIMIT))
    has_bodies = runs.c.shown.is_not(None) | runs.c.terms.is_not(None)
    query = sa.select(runs.c.id, runs.c.verdict).where(has_bodies, is_old).limit(_AT_ONCE)
    stale = paging.salvaged_rows(connection, query, runs.c.id)  # one damaged row must not stop all expiry
    emptied = dict.fromkeys(("terms", "shown", "answer", "withheld", "capturing")) | {"task_reason": NOT_KEPT}
    for run in stale:
        verdict = without_quotes(run["verdict"])
        connection.execute(runs.update().where(runs.c.id == run["id"]), emptied | {"verdict": verdict})
    originals_dropped = _drop_originals(connection, originals.c.call < clock.id_floor("call", now - keep))
    return _AT_ONCE in (len(dropped), len(stale), originals_dropped)


def _drop_originals(connection: sa.Connection, is_old: sa.ColumnElement[bool]) -> int:
    """Except those of a run that can still be finished."""
    is_needed = sa.exists().where(runs.c.id == originals.c.run, runs.c.terms.is_not(None))
    some = sa.select(originals.c.call).where(is_old, ~is_needed).limit(_AT_ONCE)
    return connection.execute(originals.delete().where(originals.c.call.in_(some))).rowcount
