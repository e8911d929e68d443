"""The retention jobs. Each deletes one batch, so that calls are never kept waiting, and says if there may be more."""

from datetime import datetime, timedelta

import sqlalchemy as sa

from counterfoil.calls.store.repeats import KEY_BOUND_FOR
from counterfoil.calls.store.runs import IDLE_LIMIT
from counterfoil.ledger.store import (
    BODIES_EXPIRED,
    CUT,
    expire_messages,
    last_cut_id,
    last_expired_call,
    last_position,
    record_change,
)
from counterfoil.outcomes.states import OPEN, Status
from counterfoil.storage import paging, tables
from counterfoil.storage.tables import bodies, calls, changes, decisions, ledger, originals, run_calls, runs, turns
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

BATCH_ROWS = 500
RECORDS_AT_ONCE = 200
RUNS_AT_ONCE = 50  # Few, since each may have many calls.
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
    if not old_runs:
        return 0
    from counterfoil.verdicts.quotes import NOT_KEPT, without_quotes  # A gateway with no runs never loads the judge.

    for run in old_runs:
        emptied: dict[str, object] = dict.fromkeys(("terms", "shown", "answer", "withheld", "chat", "capturing"))
        emptied["task_reason"] = NOT_KEPT
        emptied["verdict"] = without_quotes(run["verdict"])
        connection.execute(runs.update().where(runs.c.id == run["id"]), emptied)
    return len(old_runs)


# Whole records, for `pruning.py`

_IS_SETTLED = sa.exists().where(decisions.c.call == calls.c.id, decisions.c.stage == "settlement")
_IS_UNSETTLED = calls.c.status.in_(OPEN) | (calls.c.action & (calls.c.status == Status.UNKNOWN) & ~_IS_SETTLED)
_HAS_COPY = sa.or_(
    sa.exists().where(tables.copies.c.call == calls.c.id),
    sa.exists().where(originals.c.call == calls.c.id),
)


def find_old_runs(connection: sa.Connection, before: datetime, after: str) -> list[str]:
    query = sa.select(runs.c.id).where(runs.c.id > after, *_run_is_old(before))
    return list(connection.scalars(query.order_by(runs.c.id).limit(RUNS_AT_ONCE)))


def drop_runs(connection: sa.Connection, before: datetime, run_ids: list[str]) -> int:
    old_ids = set(connection.scalars(sa.select(runs.c.id).where(runs.c.id.in_(run_ids), *_run_is_old(before))))
    old_ids -= _referred_to(connection, run_ids, tables.memories.c.run)
    for column in (run_calls.c.run, turns.c.run, runs.c.id):
        connection.execute(column.table.delete().where(column.in_(old_ids)))
    return len(old_ids)


def _run_is_old(before: datetime) -> list[sa.ColumnElement[bool]]:
    has_live_key = turns.c.key.is_not(None) & (turns.c.saved_at >= clock.now() - KEY_BOUND_FOR)
    can_resume = turns.c.expires_at.is_not(None) | has_live_key
    keeps_its_run = _IS_UNSETTLED | _has_live_key()  # A retry finds its key's subject through the run.
    return [
        runs.c.id < clock.id_floor("run", before),
        sa.func.coalesce(runs.c.closed_at, runs.c.active_at) < before,
        ~sa.exists().where(tables.labels.c.run == runs.c.id),
        ~sa.exists().where(turns.c.run == runs.c.id, can_resume),
        ~sa.exists().where(run_calls.c.run == runs.c.id, run_calls.c.call == calls.c.id, keeps_its_run),
    ]


def find_old_lookups(connection: sa.Connection, before: datetime, after: str) -> list[str]:
    query = sa.select(calls.c.id).where(calls.c.id > after, *_lookup_is_old(before))
    return list(connection.scalars(query.order_by(calls.c.id).limit(RECORDS_AT_ONCE)))


def drop_lookups(connection: sa.Connection, before: datetime, call_ids: list[str]) -> int:
    old_ids = set(connection.scalars(sa.select(calls.c.id).where(calls.c.id.in_(call_ids), *_lookup_is_old(before))))
    old_ids -= _referred_to(connection, call_ids, tables.steps.c.call, tables.duplicates.c.call)
    old_ids -= _needed_by_runs(connection, call_ids)
    for column in (run_calls.c.call, bodies.c.call, calls.c.id):
        connection.execute(column.table.delete().where(column.in_(old_ids)))
    return len(old_ids)


def _lookup_is_old(before: datetime) -> list[sa.ColumnElement[bool]]:
    parents = calls.alias("parents")
    return [
        calls.c.id < clock.id_floor("call", before),
        ~calls.c.action,
        *_call_is_old(before),
        ~sa.exists().where(parents.c.id == calls.c.parent),
        # An action that was edited to look like a look-up stays, as evidence.
        calls.c.receipt.is_(None),
        ~sa.exists().where(ledger.c.kind == "call", ledger.c.record == calls.c.id),
        ~sa.exists().where(decisions.c.call == calls.c.id),
    ]


def _needed_by_runs(connection: sa.Connection, call_ids: list[str]) -> set[str]:
    """The look-ups that a verdict names, and those of a run that may yet be judged, exported or continued."""
    is_of_call = run_calls.c.call.in_(call_ids)
    links = connection.execute(sa.select(run_calls.c.run, run_calls.c.call).where(is_of_call)).all()
    run_ids = list({run_id for run_id, _ in links})
    can_resume = sa.exists().where(turns.c.run == runs.c.id, turns.c.expires_at.is_not(None))
    is_done = (runs.c.terms.is_(None), runs.c.shown.is_(None), ~can_resume)
    query = sa.select(runs.c.id, runs.c.verdict).where(runs.c.id.in_(run_ids), *is_done)
    remembered = _referred_to(connection, run_ids, tables.memories.c.run)
    named_calls = {}
    for run in paging.salvaged_rows(connection, query, runs.c.id):
        verdict = run["verdict"] or {}
        if paging.UNREADABLE not in run and isinstance(verdict, dict) and run["id"] not in remembered:
            named_calls[run["id"]] = verdict.get("calls") or ()
    return {call_id for run_id, call_id in links if run_id not in named_calls or call_id in named_calls[run_id]}


def find_old_entries(connection: sa.Connection, before: datetime, after: int) -> list[int]:
    """The positions of calls and changes that may be due. A decision goes with its call."""
    is_call = sa.exists().where(ledger.c.kind == "call", calls.c.id == ledger.c.record, *_action_is_old(before))
    is_change = sa.exists().where(
        ledger.c.kind == "change", changes.c.id == ledger.c.record, *_change_is_replaced(connection, before)
    )
    # The oldest checkpoint that is left is the cut's.
    cut_size = sa.select(sa.func.min(tables.checkpoints.c.size)).scalar_subquery()
    query = sa.select(ledger.c.position).where(ledger.c.position > after, ledger.c.position <= cut_size)
    query = query.where(is_call | is_change).order_by(ledger.c.position).limit(RECORDS_AT_ONCE)
    return list(connection.scalars(query))


def entries_to_drop(
    connection: sa.Connection, before: datetime, positions: list[int], cut_size: int
) -> list[JsonObject]:
    """Those at these positions whose records nothing needs, and the entries of their calls' decisions."""
    # The last entry stays, since sealing goes on from it.
    is_cut_off = ledger.c.position <= min(cut_size, last_position(connection) - 1)
    found = paging.rows(connection, ledger.select().where(ledger.c.position.in_(positions), is_cut_off))
    record_ids = [entry["record"] for entry in found]

    its_entry = (ledger.c.kind == "decision") & (ledger.c.record == decisions.c.id)
    has_cut_entry = sa.exists().where(its_entry, is_cut_off)
    has_later_decision = sa.exists().where(decisions.c.call == calls.c.id, ~has_cut_entry)
    old_calls = sa.select(calls.c.id).where(calls.c.id.in_(record_ids), *_action_is_old(before), ~has_later_decision)
    call_ids = set(connection.scalars(old_calls))
    call_ids -= _referred_to(connection, record_ids, run_calls.c.call, tables.steps.c.call, tables.duplicates.c.call)
    replaced = sa.select(changes.c.id).where(changes.c.id.in_(record_ids), *_change_is_replaced(connection, before))
    old_ids = call_ids | set(connection.scalars(replaced))

    of_decisions = sa.select(ledger).join_from(decisions, ledger, its_entry).where(decisions.c.call.in_(call_ids))
    return [entry for entry in found if entry["record"] in old_ids] + paging.rows(connection, of_decisions)


def drop_records(connection: sa.Connection, entries: list[JsonObject]) -> None:
    record_ids = [entry["record"] for entry in entries]
    for column in (decisions.c.id, bodies.c.call, calls.c.id, changes.c.id):
        connection.execute(column.table.delete().where(column.in_(record_ids)))
    connection.execute(ledger.delete().where(ledger.c.id.in_([entry["id"] for entry in entries])))


def _action_is_old(before: datetime) -> list[sa.ColumnElement[bool]]:
    return [*_call_is_old(before), ~sa.exists().where(decisions.c.call == calls.c.id, decisions.c.time >= before)]


def _call_is_old(before: datetime) -> list[sa.ColumnElement[bool]]:
    return [calls.c.ended_at < before, ~_IS_UNSETTLED, ~_has_live_key(), ~_HAS_COPY]


def _has_live_key() -> sa.ColumnElement[bool]:
    return calls.c.action & calls.c.idempotency_key.is_not(None) & (calls.c.ended_at >= clock.now() - KEY_BOUND_FOR)


def _change_is_replaced(connection: sa.Connection, before: datetime) -> list[sa.ColumnElement[bool]]:
    """Only retention's own notes go, once a later one says as much. The other changes hold state, and are few."""
    is_old_expiry = (changes.c.operation == BODIES_EXPIRED) & (changes.c.target < last_expired_call(connection))
    is_old_cut = (changes.c.operation == CUT) & (changes.c.id < (last_cut_id(connection) or ""))
    return [changes.c.time < before, is_old_expiry | is_old_cut]


def _referred_to(connection: sa.Connection, ids: list[str], *columns: sa.ColumnElement[str]) -> set[str]:
    return {found for column in columns for found in connection.scalars(sa.select(column).where(column.in_(ids)))}
