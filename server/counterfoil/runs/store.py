"""The `runs` and `labels` tables, and the calls of a run as the judge reads them."""

import json
import logging
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache

import sqlalchemy as sa

from counterfoil.calls.call import Call
from counterfoil.calls.store.calls import find_calls
from counterfoil.calls.store.copies import decrypt_copy, secrets_in
from counterfoil.calls.store.runs import CURRENT_STATUS, IDLE_LIMIT, is_open, lock_unless_closed
from counterfoil.catalog.vocabulary import READ
from counterfoil.errors import Problem
from counterfoil.ledger.store import record_change
from counterfoil.outcomes.states import NEVER_SENT, OPEN, Status
from counterfoil.receipts.keys import Keys
from counterfoil.storage import paging
from counterfoil.storage.engine import keys_of
from counterfoil.storage.tables import bodies, calls, decisions, labels, originals, run_calls, runs
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.claims.base import Label, Lesson
from counterfoil.verdicts.evidence import ObservedCall

log = logging.getLogger(__name__)

MAX_PASSAGE = 1000

# A call that was refused as a repeat is left out, because the call that it repeated has joined the run instead.
_REPEAT_CODES = ["call_in_progress", "outcome_unknown", "duplicate_call"]
NOT_A_REPEAT = (calls.c.status != Status.REFUSED) | calls.c.code.not_in(_REPEAT_CODES)
_SETTLEMENT = (decisions.c.call == calls.c.id) & (decisions.c.stage == "settlement")

# These queries are built once, because every chat turn runs them.
_RUN = sa.bindparam("run_id", type_=sa.String())
_ACTIONS = (
    sa.select(calls.c.id, CURRENT_STATUS)
    .join_from(run_calls, calls)
    .where(run_calls.c.run == _RUN, calls.c.action, NOT_A_REPEAT)
    .order_by(calls.c.id)
)
_ACTION_WITHOUT_RUN = sa.exists().where(
    calls.c.client == sa.bindparam("client"),
    calls.c.run.is_(None) | sa.exists().where(runs.c.id == calls.c.run, runs.c.id != _RUN, runs.c.captures),
    calls.c.action,
    *(calls.c.status != status for status in sorted(NEVER_SENT)),
)
_APPROVED = sa.select(decisions.c.call).where(
    decisions.c.id >= sa.bindparam("first_decision"), decisions.c.kind == "approve"
)
# An action outside this run that was made, or approved, after the run opened.
_ACTED_ELSEWHERE = sa.select(
    _ACTION_WITHOUT_RUN.where(calls.c.id >= sa.bindparam("first_call"))
    | _ACTION_WITHOUT_RUN.where(calls.c.id.in_(_APPROVED))
)
_OBSERVED_COLUMNS = (
    sa.select(*calls.c["id", "tool", "status", "action", "effect", "code", "receipt", "arguments_sha256", "salted"])
    .add_columns(bodies.c.arguments, bodies.c.result, originals.c.content.label("original"))
    .add_columns(decisions.c.outcome, decisions.c.receipt.label("settled_receipt"))
)
_OBSERVED_CALLS = (
    _OBSERVED_COLUMNS.add_columns(run_calls.c.fits)
    .select_from(run_calls.join(calls).outerjoin(bodies).outerjoin(originals).outerjoin(decisions, _SETTLEMENT))
    .where(run_calls.c.run.in_(sa.bindparam("runs", expanding=True)), NOT_A_REPEAT)
    .order_by(calls.c.id)
)
_LESSONS = (
    sa.select(*labels.c["run", "label", "passages"])
    .where(labels.c.client == sa.bindparam("client"), labels.c.passages.is_not(None))
    .order_by(labels.c.run.desc())
)


@dataclass(frozen=True)
class Snapshot:
    """The parts of a run that can change while it is being judged. A verdict is stored only if they have not."""

    actions: tuple[tuple[str, str], ...]
    """Each action's id and status."""
    acted_elsewhere: bool
    """While the run was open, its client sent an action that named no run."""

    @property
    def has_unfinished_action(self) -> bool:
        return any(status in OPEN for _, status in self.actions)


@dataclass(frozen=True)
class RunRecords:
    """What is read from the database to judge a run."""

    calls: list[ObservedCall]
    snapshot: Snapshot
    secrets: set[str]
    """The values that were masked in the calls, and so must be masked in the answer too."""
    lessons: list[Lesson]


def open_run(connection: sa.Connection, run: JsonObject, max_open: int) -> None:
    """Inserts a run, unless its client has too many open, or already has one that captures the same calls."""
    same_client = runs.c.client == run["client"]
    open_count = connection.scalar(sa.select(sa.func.count()).where(same_client, is_open())) or 0
    if open_count >= max_open:
        raise Problem("rate_limited", f"This client has {max_open} open runs ([limits] open_runs). Finish one.")

    if run["capturing"] is not None:
        same_subject = runs.c.capturing == run["capturing"]
        # The column is unique, so a run that has expired must give it up first.
        connection.execute(runs.update().where(same_client, same_subject, ~is_open()), {"capturing": None})
        other_id = connection.scalar(sa.select(runs.c.id).where(same_client, same_subject))
        if other_id:
            raise already_capturing(other_id)
    insert_run(connection, run)


def already_capturing(run_id: str) -> Problem:
    return Problem("conflict", f"This client and subject already have a capturing run: {run_id}. Finish it first.")


def insert_run(connection: sa.Connection, run: JsonObject) -> None:
    connection.execute(runs.insert(), run)


def insert_judged_run(
    connection: sa.Connection, run: JsonObject, columns: JsonObject, *, stays_open: bool = False
) -> None:
    """For a turn in which the gateway made no calls, whose run is first stored together with its verdict."""
    insert_run(connection, run | columns | {"shown": None} if stays_open else _as_closed(run | columns))


def renew_run(connection: sa.Connection, run_id: str) -> JsonObject | None:
    """Restarts the run's idle time, unless it is closed, and returns its row."""
    connection.execute(_update_unclosed(run_id), {"active_at": clock.now()})
    return paging.row(connection, runs.select().where(runs.c.id == run_id))


def continue_run(connection: sa.Connection, run_id: str, terms: str) -> JsonObject | None:
    """Takes a chat turn's run for its next request, and returns its row. None if it is closed, or another has it.

    While a request has it, the run has no status. `terms` are that request's, encrypted.
    """
    update = _update_unclosed(run_id).where(runs.c.status.is_not(None))
    if not connection.execute(update, {"status": None, "terms": terms, "active_at": clock.now()}).rowcount:
        return None
    return paging.row(connection, runs.select().where(runs.c.id == run_id))


def hand_back_run(connection: sa.Connection, run_id: str) -> None:
    """Undoes `continue_run` for a request that has ended with no verdict."""
    connection.execute(_update_unclosed(run_id).where(runs.c.status.is_(None)), {"status": "pending"})


def find_direct_calls(connection: sa.Connection, run_ids: Collection[str], tools: Collection[str]) -> list[Call]:
    """The calls that these runs' client and subject have made at /mcp since the first opened, and no other run has."""
    first = paging.row(connection, runs.select().where(runs.c.id == min(run_ids)))
    if not first:
        return []
    other_runs = sa.select(runs.c.id).where(
        runs.c.client == first["client"],
        runs.c.id >= clock.id_floor("run", first["created_at"] - IDLE_LIMIT),
        runs.c.id.not_in(run_ids),
        runs.c.subject == first["subject"],
        ~runs.c.captures,
    )
    is_in_other_run = sa.exists().where(run_calls.c.call == calls.c.id, run_calls.c.run.in_(other_runs))
    return find_calls(
        connection,
        calls.c.client == first["client"],
        calls.c.subject == first["subject"],
        calls.c.id >= clock.id_floor("call", first["created_at"]),
        calls.c.tool.in_(tools),
        calls.c.parent.is_(None),
        NOT_A_REPEAT,
        ~is_in_other_run,
    )


def save_verdict(
    connection: sa.Connection, run: JsonObject, judged: Snapshot, columns: JsonObject, *, stays_open: bool
) -> bool:
    """Stores a verdict's columns, and closes the run. False if it is closed already, or differs from `judged`."""
    if not lock_unless_closed(connection, run["id"]):
        return False
    if read_snapshot(connection, run) != judged:
        return False

    update = _update_unclosed(run["id"])
    if stays_open:
        connection.execute(update.where(is_open()), {"active_at": clock.now()})
        connection.execute(update, columns | {"shown": None})  # A later call may yet show that a term is a secret.
    else:
        connection.execute(update, _as_closed(columns))
    return True


def read_own_run(connection: sa.Connection, run_id: str, client: str) -> tuple[JsonObject, RunRecords]:
    run = paging.row(connection, runs.select().where(runs.c.id == run_id, runs.c.client == client))
    # A run that was never finished loses its terms when its bodies expire, and then cannot be judged.
    if not run or not (run["terms"] or run["closed_at"]):
        raise Problem("not_found", "This client has no run with that id.")
    records = RunRecords(
        calls=read_calls(connection, [run_id]),
        snapshot=read_snapshot(connection, run),
        secrets=secrets_in(connection, [run_id]),
        lessons=read_lessons(connection, client),
    )
    return run, records


def read_snapshot(connection: sa.Connection, run: JsonObject) -> Snapshot:
    rows = connection.execute(_ACTIONS, {"run_id": run["id"]})
    actions = tuple((call_id, status) for call_id, status in rows)
    # Ids sort by time, so a lowest id selects what came after the run opened.
    parameters = {
        "run_id": run["id"],
        "client": run["client"],
        "first_call": clock.id_floor("call", run["created_at"]),
        "first_decision": clock.id_floor("decision", run["created_at"]),
    }
    return Snapshot(actions, acted_elsewhere=bool(connection.scalar(_ACTED_ELSEWHERE, parameters)))


def read_calls(connection: sa.Connection, run_ids: Collection[str]) -> list[ObservedCall]:
    """Oldest first. A call that belongs to several of these runs is listed once."""
    if not run_ids:
        return []
    keys = keys_of(connection)
    rows = connection.execute(_OBSERVED_CALLS, {"runs": list(run_ids)}).mappings()
    by_id = {row["id"]: _observed_call(keys, dict(row)) for row in rows}
    return list(by_id.values())


def read_call(connection: sa.Connection, call_id: str) -> ObservedCall:
    """One that is known to be stored, whether or not it is in a run."""
    joined = calls.outerjoin(bodies).outerjoin(originals).outerjoin(decisions, _SETTLEMENT)
    row = connection.execute(_OBSERVED_COLUMNS.select_from(joined).where(calls.c.id == call_id)).mappings().one()
    return _observed_call(keys_of(connection), dict(row) | {"fits": ()})


def read_masked_calls(connection: sa.Connection, run_ids: Collection[str]) -> list[ObservedCall]:
    """As `read_calls`, but with the arguments and results that their traces show."""
    keys = keys_of(connection)
    rows = connection.execute(_OBSERVED_CALLS, {"runs": list(run_ids)}).mappings()
    by_id = {row["id"]: _observed_call(keys, dict(row) | {"original": None}) for row in rows}
    return list(by_id.values())


def read_lessons(connection: sa.Connection, client: str) -> list[Lesson]:
    """Newest run first. They are read for each verdict, so a label holds on every node as soon as it is stored."""
    keys = keys_of(connection)
    rows = connection.execute(_LESSONS, {"client": client})
    return [Lesson(run_id, label, _decrypt_passages(keys, run_id, passages)) for run_id, label, passages in rows]


def find_label(connection: sa.Connection, run_id: str) -> Lesson | None:
    """It has no passages if nothing was learned from it."""
    row = paging.row(connection, labels.select().where(labels.c.run == run_id))
    if not row:
        return None
    passages = _decrypt_passages(keys_of(connection), run_id, row["passages"]) if row["passages"] else ()
    return Lesson(run_id, row["label"], passages)


def count_lessons(connection: sa.Connection, client: str, besides: str) -> int:
    is_learned = labels.c.passages.is_not(None)
    query = sa.select(sa.func.count()).where(labels.c.client == client, is_learned, labels.c.run != besides)
    return connection.scalar(query) or 0


def save_label(connection: sa.Connection, lesson: Lesson, client: str, actor: str) -> None:
    """It replaces the run's earlier label."""
    before = _delete_label(connection, lesson.run)
    kept = [passage[:MAX_PASSAGE] for passage in lesson.passages]
    passages = keys_of(connection).encrypt(kept) if kept else None
    row = {"run": lesson.run, "client": client, "label": lesson.label, "passages": passages}
    connection.execute(labels.insert(), row)
    after = _for_change_log(client, lesson.label, passages)
    if after != before:
        record_change(connection, actor, "run.label", lesson.run, before, after)


def remove_label(connection: sa.Connection, run_id: str, actor: str) -> None:
    before = _delete_label(connection, run_id)
    if not before:
        raise Problem("not_found", "No run with that id has a label.")
    record_change(connection, actor, "run.unlabel", run_id, before, {"label": None})


def _delete_label(connection: sa.Connection, run_id: str) -> JsonObject | None:
    """Returns what it was, for the change log."""
    row = paging.row(connection, labels.select().where(labels.c.run == run_id))
    if not row:
        return None
    connection.execute(labels.delete().where(labels.c.run == run_id))
    return _for_change_log(row["client"], row["label"], row["passages"])


def _for_change_log(client: str, label: Label, passages: str | None) -> JsonObject:
    """The log never expires, so it quotes nothing."""
    return {"client": client, "label": label, "learned": passages is not None}


@lru_cache(maxsize=4096)
def _decrypt_passages(keys: Keys, run_id: str, encrypted: str) -> tuple[str, ...]:
    """A damaged label teaches nothing. It must not stop every verdict of its client's."""
    try:
        return tuple(keys.decrypt(encrypted))
    except (Problem, ValueError):
        log.warning("The label of %s cannot be read, and is ignored. Label the run again.", run_id)
        return ()


def _update_unclosed(run_id: str) -> sa.Update:
    return runs.update().where(runs.c.id == run_id, runs.c.closed_at.is_(None))


def _as_closed(columns: JsonObject) -> JsonObject:
    return columns | {"closed_at": clock.now(), "capturing": None, "terms": None}


def _observed_call(keys: Keys, row: JsonObject) -> ObservedCall:
    """Uses the encrypted copy of the arguments and result while there is one, and the masked trace after that."""
    masked_arguments = json.loads(row["arguments"] or "{}")
    original = decrypt_copy(keys, row["id"], row["original"]) or {}
    result = original.get("result") or json.loads(row["result"] or "{}")
    if "start" in result:  # A trace keeps only the start of a long result.
        result = {"content": [{"type": "text", "text": result["start"]}]}
    return ObservedCall(
        id=row["id"],
        tool=row["tool"],
        status=Status(row["outcome"] or row["status"]),
        action=row["action"] and row["effect"] != READ,
        effect=row["effect"],
        arguments=original.get("arguments", masked_arguments),
        masked_arguments=masked_arguments,
        result=result,
        code=row["code"],
        receipt=row["settled_receipt"] or row["receipt"],
        fits=row["fits"],
        arguments_sha256=None if row["salted"] else row["arguments_sha256"],
    )
