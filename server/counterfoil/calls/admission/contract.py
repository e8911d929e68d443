"""Refuses an action for which its run's contract has no room."""

from counterfoil.calls.admission.check import Candidate, Check
from counterfoil.calls.call import Kind, PreparedCall
from counterfoil.calls.store.runs import filled_entries
from counterfoil.errors import Refusal


def applies_to(prepared: PreparedCall) -> bool:
    return prepared.kind is Kind.ACTION  # An approved call took its place in the contract when it was held.


def check_contract(candidate: Candidate) -> Refusal | None:
    run = candidate.run
    tool = candidate.prepared.tool.name
    if not run:
        return None
    contract = run.terms.contract
    if not contract or contract.allows(tool):
        return None
    filled = filled_entries(candidate.connection, run.id)
    return contract.why_not(tool, candidate.prepared.request.arguments, filled)


CHECK = Check(applies_to, check_contract)
