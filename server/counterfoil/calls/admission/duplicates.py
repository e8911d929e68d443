"""Stops an action that is identical to an earlier one of the same client. `calls/repeats.py` has the rules."""

from functools import partial

from counterfoil.calls import repeats
from counterfoil.calls.admission.check import Candidate, Check
from counterfoil.calls.admission.contract import check_contract
from counterfoil.calls.admission.rate_limit import check_rate
from counterfoil.calls.call import Kind, PreparedCall
from counterfoil.calls.repeats import Repeat
from counterfoil.calls.store.repeats import (
    bind_key,
    find_identical,
    find_recent_action,
    may_be_repeat,
    note_warning,
    unblock_repeats,
)
from counterfoil.calls.store.runs import add_to_run, filled_entries


def applies_to(prepared: PreparedCall) -> bool:
    return prepared.kind is Kind.ACTION and prepared.tool.guards_repeats


def check_is_no_repeat(candidate: Candidate) -> Repeat | None:
    call = candidate.call
    if not may_be_repeat(candidate.connection, call):
        call.hold = call.fingerprint
        return None
    identical = find_identical(candidate.connection, call, candidate.now)
    has_key = candidate.prepared.request.has_callers_key
    repeat = repeats.find_repeat(call, identical, candidate.now, has_key=has_key)
    if not repeat and not has_key:
        repeat = _find_duplicate(candidate)
    if repeat and candidate.may_wait and repeats.may_have_been_delivered(repeat, call):
        return repeat  # Admission will look again in a moment, so nothing is written yet.
    if repeat:
        _link_to_earlier(candidate, repeat)
        return repeat

    call.hold = call.fingerprint
    # Only one call can have this value. An unknown call keeps it even once it is too old to block anything.
    outdated = [earlier.call.id for earlier in identical if earlier.call.hold]
    if outdated:
        candidate.if_admitted.append(partial(unblock_repeats, candidate.connection, outdated))
    return None


def _find_duplicate(candidate: Candidate) -> Repeat | None:
    """A likely retry of an action that has just taken effect."""
    connection = candidate.connection
    now = candidate.now
    if not candidate.call.has_effect:
        return None
    recent = find_recent_action(connection, candidate.call, now)
    if not recent or not repeats.is_duplicate(recent, candidate.prepared.request, now):
        return None
    if _contract_asks_for_another(candidate):
        return None
    if recent.warned_at:  # Renewed at once, or a burst of copies could outlast the first warning.
        note_warning(connection, recent.call, now)
    obstacle = check_rate(candidate) or check_contract(candidate)
    return Repeat(recent.call, repeats.duplicate_call(recent.call, now, obstacle), is_duplicate=True)


def _contract_asks_for_another(candidate: Candidate) -> bool:
    run = candidate.run
    if not run or not run.terms.contract:
        return False
    filled = filled_entries(candidate.connection, run.id)
    return run.terms.contract.asks_for(candidate.call.tool, candidate.prepared.request.arguments, filled)


def _link_to_earlier(candidate: Candidate, repeat: Repeat) -> None:
    """The earlier call answers this one, so this call's run and key must lead to it."""
    request = candidate.prepared.request
    earlier = repeat.earlier
    contract = candidate.run.terms.contract if candidate.run else None
    if not contract or contract.allows(earlier.tool) or contract.fits(earlier.tool, request.arguments):
        add_to_run(candidate.connection, candidate.run, earlier, request.arguments)
    if not repeat.refusal:
        bind_key(candidate.connection, request, earlier)


CHECK = Check(applies_to, check_is_no_repeat)
