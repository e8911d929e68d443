"""Step 3 for an action, in the transaction that commits its intent: repeats, the contract, grounding, approval.

The unique keys on `idempotency_key` and `hold`, and the lock on the run's row, hold these rules across nodes.
"""

from dataclasses import replace
from datetime import datetime, timedelta

import sqlalchemy as sa

from counterfoil import clock
from counterfoil.calls import answers, grounding, repeats, store
from counterfoil.calls.call import Call, CallRequest, Passage
from counterfoil.calls.copies import copy_row, store_copy
from counterfoil.calls.repeats import Repeat, Twin
from counterfoil.calls.sightings import was_shown
from counterfoil.calls.states import OPEN, OUTCOMES, Event, Status
from counterfoil.catalog.tool import Tool
from counterfoil.errors import Refusal
from counterfoil.runs import store as runs
from counterfoil.runs.store import OpenRun
from counterfoil.storage.engine import keys_of
from counterfoil.storage.tables import calls, steps

APPROVAL_LASTS = timedelta(hours=24)
_STEP_LASTS = timedelta(days=30)


def admit(connection: sa.Connection, passage: Passage) -> Call | Repeat | Refusal:
    """The stored call, running or waiting; or why there is none. Raising would undo the whole batch."""
    request, policy = passage.request, passage.tool.policy
    try:
        run = runs.find_run(connection, passage.call, request.run, lock=True)
    except Refusal as refusal:
        return refusal
    call = replace(passage.call, run=run.id if run else None)
    if policy.repeat == "guard":
        as_meant = replace(call, idempotency_key=None) if request.own_key else call
        if repeat := repeats.find_repeat(as_meant, _twins(connection, call), clock.now()):
            return _repeated(connection, repeat, run, passage)
        call.hold = call.fingerprint
    if refusal_found := _outside_contract(connection, run, passage) or _ungrounded(connection, call, run, passage):
        return refusal_found

    if call.hold:  # an unknown call that no longer blocks
        connection.execute(
            calls.update().where(calls.c.hold == call.hold, calls.c.status == Status.UNKNOWN), {"hold": None}
        )
    if policy.require_approval:
        call.advance(Event.HOLD, answers.pending(call))
    else:
        call.advance(Event.DISPATCH)
    store.insert_call(connection, call, passage.body)
    if policy.require_approval:
        content = {
            "sent": request.arguments,
            "arguments": passage.arguments,
            "meta": request.meta,
            "shown": passage.body,
            "grounded": policy.grounded,
        }
        store_copy(connection, copy_row(keys_of(connection), call.id, content, APPROVAL_LASTS * 2))
    runs.join(connection, run, call, request.arguments)
    _bind_key(connection, request, call)
    return call


def _twins(connection: sa.Connection, call: Call) -> list[Twin]:
    same, recently = calls.c.fingerprint == call.fingerprint, clock.now() - repeats.UNDELIVERED_KEPT_FOR
    open_or_unknown = store.find_calls(connection, same, calls.c.status.in_([*OPEN, Status.UNKNOWN]))
    ended = calls.c.status.in_([Status.SUCCEEDED, Status.FAILED, Status.DENIED])
    untold = store.find_calls(connection, same, ended, calls.c.ended_at > recently, ~calls.c.delivered)
    return [_twin(connection, twin, recently) for twin in (*open_or_unknown, *untold)]


def _twin(connection: sa.Connection, call: Call, recently: datetime) -> Twin:
    settlement = store.find_settlement(connection, call.id) if call.status is Status.UNKNOWN else None
    later = sa.exists().where(
        calls.c.client == call.client,
        calls.c.id > call.id,
        calls.c.subject == call.subject,
        calls.c.source == call.source,
        calls.c.action,
        calls.c.status.in_([*OUTCOMES, Status.RUNNING]),
    )
    matters = not call.delivered and call.ended_at is not None and call.ended_at > recently
    return Twin(
        call,
        Status(settlement["outcome"]) if settlement else None,
        matters and bool(connection.scalar(sa.select(later))),
    )


def _repeated(connection: sa.Connection, repeat: Repeat, run: OpenRun | None, passage: Passage) -> Repeat:
    earlier = repeat.earlier
    sent, contract = passage.request.arguments, run.terms.contract if run else None
    if not contract or contract.allows(earlier.tool) or contract.fits(earlier.tool, sent):
        runs.join(connection, run, earlier, sent)  # the run's verdict now rests on that call
    if not repeat.refusal and earlier.status not in OPEN and not store.mark_delivered(connection, earlier):
        return Repeat(earlier, repeats.in_progress(earlier))  # another node has just given it
    if not repeat.refusal:
        _bind_key(connection, passage.request, earlier)
    return repeat


def _bind_key(connection: sa.Connection, request: CallRequest, call: Call) -> None:
    """A step of a chat stays with the call that answered it, be that another step's or refused after approval."""
    if request.own_key:
        connection.execute(
            steps.insert(), {"key": request.key, "call": call.id, "expires_at": clock.now() + _STEP_LASTS}
        )


def _outside_contract(connection: sa.Connection, run: OpenRun | None, passage: Passage) -> Refusal | None:
    name = passage.tool.name
    if not run or not (contract := run.terms.contract) or contract.allows(name):
        return None
    return contract.why_not(name, passage.request.arguments, runs.filled_entries(connection, run.id))


def _ungrounded(connection: sa.Connection, call: Call, run: OpenRun | None, passage: Passage) -> Refusal | None:
    tool, vouched = passage.tool, passage.request.vouched
    needed = grounding.needed(tool.applied, passage.arguments)
    if vouched is None:
        return why_ungrounded(connection, call, run, tool, needed)
    return next(
        (answers.ungrounded(tool.advertised_path(at), value) for at, value in needed if value not in vouched), None
    )


def why_ungrounded(
    connection: sa.Connection, call: Call, run: OpenRun | None, tool: Tool, needed: list[tuple[str, str]]
) -> Refusal | None:
    given = run.terms.given(run.terms.task or "") if run else grounding.Given()
    for path, value in dict.fromkeys(needed):
        if not was_shown(connection, call, value) and value not in given:
            return answers.ungrounded(tool.advertised_path(path), value)
    return None
