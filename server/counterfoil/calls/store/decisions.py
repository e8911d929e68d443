"""The `decisions` table: approvals, denials, expiries and settlements."""

from functools import partial

import sqlalchemy as sa

from counterfoil.auth.principal import matches, split_actor
from counterfoil.auth.store import find_operator
from counterfoil.calls.call import Call
from counterfoil.calls.masking import column_text
from counterfoil.calls.repeats import APPROVAL_LASTS
from counterfoil.calls.store.calls import find_call
from counterfoil.ledger.store import add_entry
from counterfoil.outcomes.states import Status
from counterfoil.storage import paging
from counterfoil.storage.prepared import prepare
from counterfoil.storage.tables import calls, clients, decisions
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

_WAITING_CALLERS = prepare(sa.select(calls.c.client).where(sa.text("status = 'awaiting_approval'")).distinct())


def insert_decision(
    connection: sa.Connection, call: Call, stage: str, kind: str, actor: str, note: str | None, **more: str
) -> None:
    """`stage` is "approval" or "settlement". The table allows one decision for each stage of a call."""
    now = clock.now()
    decision_id = clock.new_id("decision", now)
    row = {
        "id": decision_id,
        "call": call.id,
        "stage": stage,
        "kind": kind,
        "actor": actor,
        "time": now,
        "note": note and column_text(note),
    }
    connection.execute(decisions.insert(), row | more)
    add_entry(connection, "decision", decision_id)


def find_approval(connection: sa.Connection, call_id: str) -> JsonObject | None:
    """The decision on a held call, which may be a denial or an expiry."""
    return _find_decision(connection, call_id, "approval")


def find_approver(connection: sa.Connection, call_id: str) -> str | None:
    query = sa.select(decisions.c.actor).where(decisions.c.call == call_id, decisions.c.kind == "approve")
    approver: str | None = connection.scalar(query)
    return approver


def find_settlement(connection: sa.Connection, call_id: str) -> JsonObject | None:
    return _find_decision(connection, call_id, "settlement")


def _find_decision(connection: sa.Connection, call_id: str, stage: str) -> JsonObject | None:
    return paging.row(connection, decisions.select().where(decisions.c.call == call_id, decisions.c.stage == stage))


def find_overdue(connection: sa.Connection) -> list[Call]:
    """The held calls that have waited too long, or whose client has been revoked or has lost their tool."""
    callers = [caller for (caller,) in _WAITING_CALLERS.fetch_text(connection, {})]
    if not callers:
        return []
    is_waiting = calls.c.status == Status.AWAITING_APPROVAL
    revoked = [caller for caller in callers if _is_revoked(connection, caller)]
    is_overdue = calls.c.client.in_(revoked) | (calls.c.started_at < clock.now() - APPROVAL_LASTS)
    held_tools = sa.select(calls.c.client, calls.c.tool).where(is_waiting).distinct()
    for caller, tool in connection.execute(held_tools).all():
        if _has_lost(connection, caller, tool):
            is_overdue |= (calls.c.client == caller) & (calls.c.tool == tool)
    overdue = []
    for call_id in connection.scalars(sa.select(calls.c.id).where(is_waiting, is_overdue)).all():
        # One at a time, so that a damaged row holds up no other decision.
        call = paging.unless_damaged(partial(find_call, connection, call_id))
        if call:
            overdue.append(call)
    return overdue


def _is_revoked(connection: sa.Connection, actor: str) -> bool:
    """Whether the client is revoked, or the operator by whose consent it acts is gone."""
    client_id, operator = split_actor(actor)
    client = paging.row(connection, clients.select().where(clients.c.id == client_id))
    if not client:
        return False
    if client["revoked_at"]:
        return True
    operator = operator or client["operator"]
    return bool(operator) and not find_operator(connection, operator)


def _has_lost(connection: sa.Connection, actor: str, tool: str) -> bool:
    """Whether the tool has been taken off the client's list."""
    client_id, _ = split_actor(actor)
    client = paging.row(connection, sa.select(clients.c.tools).where(clients.c.id == client_id))
    return client is not None and not matches(client["tools"], tool)


def creators_of(connection: sa.Connection, client_id: str) -> list[str]:
    """The client that created this one, and that client's creators in turn."""
    return connection.scalar(sa.select(clients.c.creators).where(clients.c.id == client_id)) or []
