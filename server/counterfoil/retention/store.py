"""The retention jobs. Each deletes one batch, so that calls are never kept waiting, and says if there may be more."""

from datetime import datetime, timedelta

import sqlalchemy as sa

from counterfoil.calls.store.runs import IDLE_LIMIT
from counterfoil.ledger.store import BODIES_EXPIRED, expire_messages, record_change
from counterfoil.outcomes.states import OPEN
from counterfoil.storage import paging, tables
from counterfoil.storage.tables import bodies, calls, originals, runs, turns
from counterfoil.util import clock
from counterfoil.verdicts.quotes import NOT_KEPT, without_quotes

BATCH_ROWS = 500
EXPIRED_TOKENS_KEPT_FOR = timedelta(days=1)

# A row of these is deleted once its `expires_at` has passed. Each comes before the tables that it refers to.
_EXPIRING_TABLES = (
    tables.seen_values,
    tables.copies,
    tables.duplicates,
    tables.hits,
    tables.cancels,
    tables.rounds,
    tables.steps,
    tables.memories,
    tables.replies,
    tables.tokens,
    tables.links,
    tables.sessions,
    tables.refresh_tokens,
    tables.grants,
    tables.clients,
    tables.throttles,
    tables.notices,
    tables.oauth_values,
)


def drop_expired(connection: sa.Connection) -> bool:
    """Deletes the rows that have their own time of expiry."""
    now = clock.now()
    counts = []
    for table in _EXPIRING_TABLES:
        before = now - EXPIRED_TOKENS_KEPT_FOR if table is tables.tokens else now
        counts.append(_delete_batch(connection, table, table.c.expires_at < before))
    counts.append(_drop_originals(connection, originals.c.expires_at < now))
    counts.append(_drop_chat_checkpoints(connection, now))
    return BATCH_ROWS in counts


def drop_bodies(connection: sa.Connection, keep: timedelta) -> bool:
    """Deletes the arguments, results, tasks and answers that are older than `keep`, and all that quotes them."""
    now = clock.now()
    first_kept_call = clock.id_floor("call", now - keep)
    counts = [
        _drop_call_bodies(connection, first_kept_call),
        _drop_run_texts(connection, now, keep),
        _drop_originals(connection, originals.c.call < first_kept_call),
    ]
    return BATCH_ROWS in counts


def drop_texts_stored_without_server(connection: sa.Connection, keep: timedelta) -> bool:
    """For a hook that runs with no server. It may not have the server's config, so it leaves all else alone."""
    by_hook = runs.c.chat["without_server"].as_boolean()
    return _drop_run_texts(connection, clock.now(), keep, by_hook) == BATCH_ROWS


def _delete_batch(connection: sa.Connection, table: sa.Table, *conditions: sa.ColumnElement[bool]) -> int:
    (key,) = table.primary_key
    batch = sa.select(key).where(*conditions).limit(BATCH_ROWS)
    return connection.execute(table.delete().where(key.in_(batch))).rowcount


def _drop_originals(connection: sa.Connection, is_old: sa.ColumnElement[bool]) -> int:
    """Except those of a run that can still be finished, since its verdict will need them."""
    is_needed = sa.exists().where(runs.c.id == originals.c.run, runs.c.terms.is_not(None))
    return _delete_batch(connection, originals, is_old, ~is_needed)


def _drop_chat_checkpoints(connection: sa.Connection, now: datetime) -> int:
    """The turn's row stays, so that its idempotency key is never run again."""
    batch = sa.select(turns.c.id).where(turns.c.expires_at < now).limit(BATCH_ROWS)
    update = turns.update().where(turns.c.id.in_(batch))
    return connection.execute(update, {"checkpoint": None, "expires_at": None}).rowcount


def _drop_call_bodies(connection: sa.Connection, first_kept_call: str) -> int:
    query = (
        sa.select(bodies.c.call)
        .join_from(bodies, calls)
        .where(calls.c.status.not_in(OPEN), bodies.c.call < first_kept_call)
        .order_by(bodies.c.call)
        .limit(BATCH_ROWS)
    )
    call_ids = list(connection.scalars(query))
    if not call_ids:
        return 0
    connection.execute(bodies.delete().where(bodies.c.call.in_(call_ids)))
    expire_messages(connection, call_ids)
    # This goes in the ledger, so that an audit can tell these from bodies that someone else deleted.
    record_change(connection, "gateway", BODIES_EXPIRED, call_ids[-1], after={"dropped": len(call_ids)})
    return len(call_ids)


def _drop_run_texts(
    connection: sa.Connection, now: datetime, keep: timedelta, *conditions: sa.ColumnElement[bool]
) -> int:
    is_old = (runs.c.closed_at < now - keep) | (runs.c.active_at < now - max(keep, IDLE_LIMIT))
    has_texts = runs.c.shown.is_not(None) | runs.c.terms.is_not(None)
    query = sa.select(runs.c.id, runs.c.verdict).where(has_texts, is_old, *conditions).limit(BATCH_ROWS)
    old_runs = paging.salvaged_rows(connection, query, runs.c.id)  # One damaged row must not stop all expiry.
    for run in old_runs:
        emptied: dict[str, object] = dict.fromkeys(("terms", "shown", "answer", "withheld", "chat", "capturing"))
        emptied["task_reason"] = NOT_KEPT
        emptied["verdict"] = without_quotes(run["verdict"])
        connection.execute(runs.update().where(runs.c.id == run["id"]), emptied)
    return len(old_runs)
