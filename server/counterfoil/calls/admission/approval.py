"""Holds an action for a person's approval, and says who may decide it. `calls/decisions.py` takes their answer."""

import sqlalchemy as sa

from counterfoil.auth.principal import OWNER, Principal, split_actor
from counterfoil.auth.store import clients_behind
from counterfoil.calls.admission.check import Candidate, Check
from counterfoil.calls.call import Approval, Call, Kind, PreparedCall
from counterfoil.calls.store.calls import find_call, update_call
from counterfoil.calls.store.copies import drop_copy
from counterfoil.calls.store.decisions import creators_of, find_overdue, insert_decision
from counterfoil.errors import Problem, Refusal
from counterfoil.outcomes.states import Event, Status
from counterfoil.util.jsontext import JsonObject


def applies_to(prepared: PreparedCall) -> bool:
    return prepared.kind is Kind.ACTION and prepared.tool.policy.require_approval


def hold(candidate: Candidate) -> None:
    candidate.needs_approval = True


CHECK = Check(applies_to, hold)


def held_copy(prepared: PreparedCall, shown: JsonObject) -> JsonObject:
    """All that is needed to send a held call later. It is stored encrypted, under these names."""
    return {
        "sent": prepared.request.arguments,
        "arguments": prepared.arguments,
        "meta": prepared.request.meta,
        "shown": shown,
        "grounded": prepared.tool.policy.grounded,
        "person": prepared.request.person,
    }


def approval_pending(call: Call) -> Problem:
    later = " The same call, made later, gets the decision." if call.hold else ""
    why = f" The rule says: {call.reason_for_hold}" if call.reason_for_hold else ""
    return Problem(
        "approval_pending",
        f"{call.tool} has not been done: call {call.id} is waiting for a person's approval. Tell the user that it is "
        f"waiting, and do not say that it is done.{later}{why}",
    )


def approval_expired(call: Call) -> Refusal:
    return Refusal("approval_expired", f"The request to approve {call.tool} has expired. Nothing was sent.")


def find_to_decide(connection: sa.Connection, call_id: str, decider: Principal, status: Status) -> Call:
    """Raises a Problem unless the action has that status, and `decider` is independent of whoever made it."""
    call = find_call(connection, call_id)
    if not call or not call.action:
        raise Problem("not_found", "There is no action with that id. `counterfoil calls list` shows those that wait.")
    _check_is_independent(connection, decider, call)
    if call.status is not status:
        code = "approval_expired" if call.code == "approval_expired" else "already_decided"
        detail = f" ({call.code})" if call.code else ""
        raise Problem(code, f"Call {call_id} is {call.status}{detail}, not {status}.")
    return call


def decide_approved(
    connection: sa.Connection, call: Call, approval: Approval, event: Event, refusal: Refusal | None = None
) -> None:
    """Records an approval. `event` is DISPATCH, or REFUSE for a call that no longer passes its policy."""
    find_to_decide(connection, call.id, approval.approver, Status.AWAITING_APPROVAL)
    if any(overdue.id == call.id for overdue in find_overdue(connection)):
        expired = approval_expired(call)
        raise Problem(expired.code, expired.message)
    insert_decision(connection, call, "approval", "approve", approval.approver.client, approval.note)
    end_hold(connection, call, event, refusal)


def end_hold(connection: sa.Connection, call: Call, event: Event, problem: Problem | None) -> None:
    call.advance(event, problem)
    if not update_call(connection, call, was=Status.AWAITING_APPROVAL):
        raise Problem("already_decided", f"Call {call.id} has just been decided by someone else.")
    drop_copy(connection, call.id)


def _check_is_independent(connection: sa.Connection, decider: Principal, call: Call) -> None:
    # Compared by client id alone, since one program may hold the tokens of all the operators who share that id.
    caller = _client_id(call.client)
    caller_and_creators = {caller, *map(_client_id, creators_of(connection, caller))}
    is_related = _client_id(decider.client) in caller_and_creators or caller in map(_client_id, decider.creators)
    if is_related and decider != OWNER:
        message = f"{decider.client} cannot decide a call of its own, of a client that it created, or of its creator."
        raise Problem("forbidden", message)
    for name in clients_behind(connection, decider):
        if _client_id(name) in caller_and_creators:
            message = f"{decider.operator} cannot decide this call: {name} is behind both the operator and the caller."
            raise Problem("forbidden", f"{message} Ask an operator made with `counterfoil operator create`.")


def _client_id(actor: str) -> str:
    client_id, _operator = split_actor(actor)
    return client_id
