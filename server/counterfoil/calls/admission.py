"""Step 3 for an action, in the transaction that commits its intent: rate, repeats, contract, grounding, approval.

The passage's locks hold these rules across nodes. The unique keys on `idempotency_key` and `hold` stand behind them.
"""

from dataclasses import replace
from datetime import datetime

import sqlalchemy as sa

from counterfoil.calls import answers, rates, repeats, twins
from counterfoil.calls.call import Call, Passage
from counterfoil.calls.copies import copy_row, store_copy
from counterfoil.calls.idempotency import bind_key, find_by_key
from counterfoil.calls.repeats import Repeat, Twin
from counterfoil.calls.store import calls as store
from counterfoil.calls.store import runs as runs
from counterfoil.calls.store.originals import original_row, store_original
from counterfoil.calls.store.runs import OpenRun
from counterfoil.calls.store.seen_values import was_shown
from counterfoil.catalog.tool import Tool
from counterfoil.errors import Refusal
from counterfoil.grounding import values
from counterfoil.outcomes.states import Event
from counterfoil.storage.engine import keys_of
from counterfoil.storage.tables import calls
from counterfoil.util import clock


def admit(connection: sa.Connection, passage: Passage, *, patient: bool) -> Call | Repeat | Refusal | None:
    """The stored call, running or waiting; or why there is none. Raising would undo the whole batch.

    With `patient`, None asks to be tried again in a moment.
    """
    request, now = passage.request, clock.now()
    if request.key is not None and (holder := find_by_key(connection, request)):
        return repeats.in_progress(holder)  # it has taken the key a moment ago, and the caller will look again
    try:
        run = runs.find_run(connection, passage.call, request.run, lock=True)
    except Refusal as refusal:
        return refusal
    call = passage.call.copy()
    call.run = run.id if run else None

    # Repeats come first, so that no later refusal hides what came of an earlier call.
    identical: list[Twin] = []
    if passage.tool.guards_repeats:
        identical = twins.find_twins(connection, call, now)
        as_meant = replace(call, idempotency_key=None) if request.own_key else call
        repeat = repeats.find_repeat(as_meant, identical, now)
        if repeat and patient and repeats.may_be_told(repeat, call):
            return None
        if repeat := repeat or _duplicate(connection, as_meant, run, passage, now):
            return _repeated(connection, repeat, run, passage)
        call.hold = call.fingerprint
    obstacle = _over_a_limit(connection, run, passage, now) or _ungrounded(connection, call, run, passage)
    if obstacle:
        return obstacle

    if spent := [twin.call.id for twin in identical if twin.call.hold]:  # an unknown call that no longer blocks
        connection.execute(calls.update().where(calls.c.id.in_(spent)), {"hold": None})
    if passage.rate:
        rates.count(connection, call, passage.rate, now)
    _store_intent(connection, call, run, passage)
    return call


def _store_intent(connection: sa.Connection, call: Call, run: OpenRun | None, passage: Passage) -> None:
    request, policy, keys = passage.request, passage.tool.policy, keys_of(connection)
    if policy.require_approval:
        call.advance(Event.HOLD, answers.pending(call))
    else:
        call.advance(Event.DISPATCH)
    store.insert_call(connection, call, passage.body)
    store_original(connection, original_row(keys, call, passage.masker, passage.body, request.arguments))
    if policy.require_approval:
        content = {
            "sent": request.arguments,
            "arguments": passage.arguments,
            "meta": request.meta,
            "shown": passage.body,
            "grounded": policy.grounded,
        }
        store_copy(connection, copy_row(keys, call.id, content, repeats.APPROVAL_LASTS * 2))
    runs.join(connection, run, call, request.arguments)
    bind_key(connection, request, call)


def _duplicate(
    connection: sa.Connection, call: Call, run: OpenRun | None, passage: Passage, now: datetime
) -> Repeat | None:
    if call.idempotency_key is not None or not call.has_effect:
        return None
    done = twins.find_done(connection, call, now)
    if not done or not repeats.is_duplicate(done, passage.request, now):
        return None
    contract = run.terms.contract if run else None
    if (
        run
        and contract
        and contract.asks_for(call.tool, passage.request.arguments, runs.filled_entries(connection, run.id))
    ):
        return None
    if done.warned_at:  # at once, or a burst of copies could outlast the first warning
        twins.note_warning(connection, done.call, now)
    obstacle = _over_a_limit(connection, run, passage, now)
    return Repeat(done.call, repeats.duplicate(done.call, now, obstacle), is_duplicate=True)


def _repeated(connection: sa.Connection, repeat: Repeat, run: OpenRun | None, passage: Passage) -> Repeat:
    earlier = repeat.earlier
    sent, contract = passage.request.arguments, run.terms.contract if run else None
    if not contract or contract.allows(earlier.tool) or contract.fits(earlier.tool, sent):
        runs.join(connection, run, earlier, sent)  # the run's verdict now rests on that call
    if not repeat.refusal:
        bind_key(connection, passage.request, earlier)
    return repeat


def _over_a_limit(connection: sa.Connection, run: OpenRun | None, passage: Passage, now: datetime) -> Refusal | None:
    """The rate limit, or the run's contract."""
    too_soon = rates.why_too_soon(connection, passage.call, passage.rate, now) if passage.rate else None
    return too_soon or _outside_contract(connection, run, passage)


def _outside_contract(connection: sa.Connection, run: OpenRun | None, passage: Passage) -> Refusal | None:
    name = passage.tool.name
    if not run or not (contract := run.terms.contract) or contract.allows(name):
        return None
    return contract.why_not(name, passage.request.arguments, runs.filled_entries(connection, run.id))


def _ungrounded(connection: sa.Connection, call: Call, run: OpenRun | None, passage: Passage) -> Refusal | None:
    tool, vouched = passage.tool, passage.request.vouched
    needed = values.needed(tool.applied, passage.arguments)
    if vouched is None:
        return why_ungrounded(connection, call, run, tool, needed)
    # The policy may have changed since the model wrote the call.
    found = passage.request.ungrounded or next(((path, value) for path, value in needed if value not in vouched), None)
    return answers.ungrounded(tool.advertised_path(found[0]), found[1]) if found else None


def why_ungrounded(
    connection: sa.Connection, call: Call, run: OpenRun | None, tool: Tool, needed: list[tuple[str, str]]
) -> Refusal | None:
    given = run.terms.given(run.terms.task or "") if run else values.Given()
    for path, value in dict.fromkeys(needed):
        if not was_shown(connection, call, value) and value not in given:
            return answers.ungrounded(tool.advertised_path(path), value)
    return None
