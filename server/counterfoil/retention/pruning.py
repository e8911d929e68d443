"""Drops whole records that are older than `keep_lookups` and `keep_actions`.

1. Old runs go first, since a run keeps its calls.
2. The ledger's cut moves on, over records that are both old and intact. That deletes no record yet.
3. Records from before the cut go with their entries, unless something still needs them.
4. Old look-ups go last, since an action keeps its read-backs.

A read finds each batch, so that calls never wait for a search. A short write checks it again and deletes it.
"""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import TypeVar

import sqlalchemy as sa

from counterfoil.calls.repeats import KEY_RESULT_KEPT_FOR
from counterfoil.errors import Problem
from counterfoil.ledger import audit, entries, sealing
from counterfoil.ledger import store as ledger_store
from counterfoil.ledger.cuts import Cut
from counterfoil.retention import store
from counterfoil.storage.database import Database
from counterfoil.storage.engine import keys_of
from counterfoil.storage.hourly_counts import WRITE_DELAY
from counterfoil.util import clock

ACTIONS_KEPT_AT_LEAST = KEY_RESULT_KEPT_FOR
"""The longest that a new action is compared with earlier ones. Idempotency keys and chat turns keep theirs longer."""

_Key = TypeVar("_Key", str, int)
_Given = TypeVar("_Given")
_Result = TypeVar("_Result")


async def prune(database: Database, keep_lookups: timedelta | None, keep_actions: timedelta | None) -> None:
    """None keeps all. Raises Problem rather than drop the evidence of tampering."""
    now = clock.now()
    dropped = 0
    fault = None
    try:
        if keep_actions:
            before = now - max(keep_actions, ACTIONS_KEPT_AT_LEAST)
            dropped += await _in_batches(database, store.find_old_runs, store.drop_runs, before, "")
            await _move_cut(database, before)
            dropped += await _in_batches(database, store.find_old_entries, _drop_entries, before, 0)
    except entries.Tampered as error:
        fault = error
    if keep_lookups:
        before = now - max(keep_lookups, WRITE_DELAY)  # The hourly counts must have had them.
        dropped += await _in_batches(database, store.find_old_lookups, store.drop_lookups, before, "")
    if dropped:
        await database.erase_deleted_text(vacuum=True)
    if fault:
        message = f"No more actions are dropped, since the ledger is not intact: {fault.message}"
        raise Problem("ledger_broken", f"{message} Run `counterfoil audit verify`.")


async def _in_batches(
    database: Database,
    find: Callable[[sa.Connection, datetime, _Key], list[_Key]],
    drop: Callable[[sa.Connection, datetime, list[_Key]], int],
    before: datetime,
    after: _Key,
) -> int:
    dropped = 0
    while True:
        batch = await database.read(_job(find, before, after))
        if not batch:
            return dropped
        dropped += await database.write(_job(drop, before, batch))
        after = batch[-1]


def _job(
    step: Callable[[sa.Connection, datetime, _Given], _Result], before: datetime, given: _Given
) -> Callable[[sa.Connection], _Result]:
    return lambda connection: step(connection, before, given)


async def _move_cut(database: Database, before: datetime) -> None:
    while True:
        old, new = await database.read(partial(_plan_cut, before=before))
        if new == old or not await database.write(partial(_store_cut, old=old, new=new)):
            return


def _plan_cut(connection: sa.Connection, before: datetime) -> tuple[Cut, Cut]:
    """The present cut, and one at the last checkpoint of the next page that has only old records before it."""
    old = audit.read_cut(connection)
    page = audit.ChainWalk(keys_of(connection)).next_page(connection, limit=sealing.BATCH)
    times = ledger_store.times_of(connection, page)
    until = old.until
    new = old
    for entry in page:
        time = times[entry["record"]]
        if time >= before:
            break
        until = max(until or time, time)
        if entry["checkpoint"]:
            new = replace(old, size=entry["position"], head=entry["head"], until=until)
    return old, new.keeping(page[: new.size - old.size])


def _store_cut(connection: sa.Connection, old: Cut, new: Cut) -> bool:
    """False if another node is pruning."""
    if audit.read_cut(connection) != old or not ledger_store.can_record_cut(connection):
        return False
    ledger_store.record_cut(connection, new)
    sealing.seal(connection)
    return True


def _drop_entries(connection: sa.Connection, before: datetime, positions: list[int]) -> int:
    cut = audit.read_cut(connection)
    if not ledger_store.can_record_cut(connection):
        return 0
    found = store.entries_to_drop(connection, before, positions, cut.size)
    if not found:
        return 0
    audit.check_sealed_entries(connection, found)
    store.drop_records(connection, found)
    ledger_store.record_cut(connection, cut.without(found))
    return len(found)
