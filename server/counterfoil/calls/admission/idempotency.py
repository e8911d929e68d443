"""Stops an action whose idempotency key another call has taken since step 1. The gateway then replays that call."""

from counterfoil.calls import repeats
from counterfoil.calls.admission.check import Candidate, Check
from counterfoil.calls.call import Kind, PreparedCall
from counterfoil.calls.store.repeats import find_by_key
from counterfoil.errors import Refusal


def applies_to(prepared: PreparedCall) -> bool:
    return prepared.kind is Kind.ACTION and prepared.request.key is not None


def check_key_is_free(candidate: Candidate) -> Refusal | None:
    holder = find_by_key(candidate.connection, candidate.prepared.request)
    return repeats.in_progress(holder) if holder else None


CHECK = Check(applies_to, check_key_is_free)
