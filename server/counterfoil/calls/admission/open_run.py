"""Refuses a call that names a run which is not open, so that it cannot slip out of the run's contract."""

from counterfoil.calls.admission.check import Candidate, Check
from counterfoil.calls.call import Kind, PreparedCall
from counterfoil.calls.store.runs import lock_unless_closed
from counterfoil.errors import Refusal


def applies_to(prepared: PreparedCall) -> bool:
    if prepared.kind is Kind.APPROVED:
        return prepared.call.run is not None
    return prepared.request.run is not None


def check_run_is_open(candidate: Candidate) -> Refusal | None:
    run_id = candidate.call.run
    if run_id and candidate.prepared.kind is Kind.APPROVED:
        # An approval may come long after its run fell idle, so only a finished run stops it.
        is_open = lock_unless_closed(candidate.connection, run_id)
    else:
        is_open = candidate.run is not None
    if is_open:
        return None
    return Refusal("unknown_run", "The run does not exist, has expired or is finished. Nothing was sent. Stop here.")


CHECK = Check(applies_to, check_run_is_open)
