"""How a run's calls stand in SQL, and closing it on that basis."""

import json
from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa

from counterfoil.calls.store import runs as store
from counterfoil.calls.store.copies import decrypt_copy
from counterfoil.catalog.vocabulary import READ
from counterfoil.outcomes.states import NEVER_SENT, Status
from counterfoil.receipts.keys import Keys
from counterfoil.storage.engine import keys_of
from counterfoil.storage.tables import bodies, calls, decisions, originals, run_calls, runs
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.facts import Fact

# Such a refusal only points at an earlier call, which has joined the run in its place.
_REPEAT_CODES = ["call_in_progress", "outcome_unknown", "duplicate_call"]
_NOT_A_REPEAT = (calls.c.status != Status.REFUSED) | calls.c.code.not_in(_REPEAT_CODES)
_SETTLEMENT = (decisions.c.call == calls.c.id) & (decisions.c.stage == "settlement")

# Built once: every chat turn runs these.
_RUN = sa.bindparam("run_id", type_=sa.String())
_ACTIONS = (
    sa.select(calls.c.id, store.CURRENT_STATUS)
    .join_from(run_calls, calls)
    .where(run_calls.c.run == _RUN, calls.c.action, _NOT_A_REPEAT)
    .order_by(calls.c.id)
)
_NAMES_NO_RUN = sa.exists().where(
    calls.c.client == sa.bindparam("client"),
    calls.c.run.is_(None) | sa.exists().where(runs.c.id == calls.c.run, runs.c.id != _RUN, runs.c.captures),
    calls.c.action,
    *(calls.c.status != status for status in sorted(NEVER_SENT)),
)
_APPROVED = sa.select(decisions.c.call).where(
    decisions.c.id >= sa.bindparam("first_decision"), decisions.c.kind == "approve"
)
_ELSEWHERE = sa.select(
    _NAMES_NO_RUN.where(calls.c.id >= sa.bindparam("first_call")) | _NAMES_NO_RUN.where(calls.c.id.in_(_APPROVED))
)
_FACTS = (
    sa.select(*calls.c["id", "tool", "status", "action", "effect", "code", "receipt", "arguments_sha256", "salted"])
    .add_columns(run_calls.c.fits, bodies.c.arguments, bodies.c.result, originals.c.content.label("original"))
    .add_columns(decisions.c.outcome, decisions.c.receipt.label("settled_receipt"))
    .select_from(run_calls.join(calls).outerjoin(bodies).outerjoin(originals).outerjoin(decisions, _SETTLEMENT))
    .where(run_calls.c.run.in_(sa.bindparam("runs", expanding=True)), _NOT_A_REPEAT)
    .order_by(calls.c.id)
)


@dataclass(frozen=True)
class Standing:
    """What a verdict depends on that can change."""

    actions: tuple[tuple[str, str], ...] = ()
    acted_elsewhere: bool = False


def standing_of(connection: sa.Connection, run: JsonObject) -> Standing:
    actions = tuple((call_id, status) for call_id, status in connection.execute(_ACTIONS, {"run_id": run["id"]}))
    floors = {f"first_{kind}": clock.id_floor(kind, run["created_at"]) for kind in ("call", "decision")}
    return Standing(
        actions, bool(connection.scalar(_ELSEWHERE, {"run_id": run["id"], "client": run["client"], **floors}))
    )


def facts_of(connection: sa.Connection, run_ids: Collection[str]) -> list[Fact]:
    rows = connection.execute(_FACTS, {"runs": list(run_ids)}).mappings() if run_ids else ()
    return list({row["id"]: _fact(keys_of(connection), dict(row)) for row in rows}.values())


def close_run(connection: sa.Connection, run: JsonObject, judged: Standing, ending: JsonObject, *, waits: bool) -> bool:
    """Stores the verdict unless a call has moved since it was judged. A run that `waits` stays open."""
    this = runs.update().where(runs.c.id == run["id"], runs.c.closed_at.is_(None))
    if not connection.execute(this, {"closed_at": None}).rowcount or standing_of(connection, run) != judged:  # locks it
        return False
    if waits:
        connection.execute(this.where(store.is_open()), {"active_at": clock.now()})
    connection.execute(this, ending | {"shown": None} if waits else closed(ending))
    return True


def closed(row: JsonObject) -> JsonObject:
    return row | {"closed_at": clock.now(), "capturing": None, "terms": None}


def _fact(keys: Keys, row: JsonObject) -> Fact:
    masked_arguments = json.loads(row["arguments"] or "{}")
    original = decrypt_copy(keys, row["id"], row["original"]) or {}
    result = original.get("result") or json.loads(row["result"] or "{}")
    if "start" in result:  # capped, and its original has expired
        result = {"content": [{"type": "text", "text": result["start"]}]}
    return Fact(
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
