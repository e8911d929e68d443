"""Step 3 for an action, in the transaction that commits its intent: rate, repeats, contract, grounding, approval.

The passage's locks hold these rules across nodes. The unique keys on `idempotency_key` and `hold` stand behind them.
"""

from dataclasses import replace
from datetime import datetime, timedelta

import sqlalchemy as sa

from counterfoil import clock
from counterfoil.calls import answers, grounding, rates, repeats, store
from counterfoil.calls.call import Call, Passage
from counterfoil.calls.copies import copy_row, store_copy
from counterfoil.calls.idempotency import bind_key, find_by_key
from counterfoil.calls.repeats import Repeat, Twin
from counterfoil.calls.sightings import was_shown
from counterfoil.calls.states import OUTCOMES, Event, Status
from counterfoil.catalog.tool import Tool
from counterfoil.errors import Refusal
from counterfoil.runs import store as runs
from counterfoil.runs.store import OpenRun
from counterfoil.storage.engine import keys_of
from counterfoil.storage.prepared import prepare
from counterfoil.storage.rows.calls import TWINS
from counterfoil.storage.tables import calls

APPROVAL_LASTS = timedelta(hours=24)
_TWINS = prepare(
    sa.select(calls.c.id).where(
        calls.c.fingerprint == sa.bindparam("fingerprint"),
        sa.text(TWINS),
        sa.or_(
            sa.text("status NOT IN ('succeeded', 'failed', 'denied')"),
            calls.c.told_unknown,
            calls.c.ended_at > sa.bindparam("recently"),
        ),
    )
)


def admit(connection: sa.Connection, passage: Passage, *, patient: bool) -> Call | Repeat | Refusal | None:
    """The stored call, running or waiting; or why there is none. Raising would undo the whole batch.

    With `patient`, None asks to be tried again in a moment.
    """
    request, policy, now = passage.request, passage.tool.policy, clock.now()
    if request.key is not None and (holder := find_by_key(connection, request)):
        return repeats.in_progress(holder)  # it has taken the key a moment ago, and the caller will look again
    if passage.rate and (too_soon := rates.why_too_soon(connection, passage.call, passage.rate, now)):
        return too_soon
    try:
        run = runs.find_run(connection, passage.call, request.run, lock=True)
    except Refusal as refusal:
        return refusal
    call, twins = passage.call.copy(), []
    call.run = run.id if run else None
    if policy.repeat == "guard":
        as_meant = replace(call, idempotency_key=None) if request.own_key else call
        if repeat := repeats.find_repeat(as_meant, twins := _twins(connection, call, now), now):
            return (
                None if patient and repeats.may_be_told(repeat, call) else _repeated(connection, repeat, run, passage)
            )
        call.hold = call.fingerprint
    if refusal_found := _outside_contract(connection, run, passage) or _ungrounded(connection, call, run, passage):
        return refusal_found

    if spent := [twin.call.id for twin in twins if twin.call.hold]:  # an unknown call that no longer blocks
        connection.execute(calls.update().where(calls.c.id.in_(spent)), {"hold": None})
    if passage.rate:
        rates.count(connection, call, passage.rate, now)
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
    bind_key(connection, request, call)
    return call


def _twins(connection: sa.Connection, call: Call, now: datetime) -> list[Twin]:
    recently = now - repeats.UNDELIVERED_KEPT_FOR
    ids = [each for (each,) in _TWINS.texts(connection, {"fingerprint": call.fingerprint, "recently": recently})]
    return (
        [_twin(connection, twin, recently) for twin in store.find_calls(connection, calls.c.id.in_(ids))] if ids else []
    )


def _twin(connection: sa.Connection, call: Call, recently: datetime) -> Twin:
    settlement = store.find_settlement(connection, call.id) if call.status is Status.UNKNOWN else None
    # While a call waits for approval, its client is free to go on with other work.
    since = clock.id_floor("call", call.ended_at) if call.was_held and call.ended_at else call.id
    later = sa.exists().where(
        calls.c.client == call.client,
        calls.c.id > since,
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
    if not repeat.refusal:
        bind_key(connection, passage.request, earlier)
    return repeat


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
