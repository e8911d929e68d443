"""The evidence for one call or one run: its signatures, and its place in the ledger."""

import sqlalchemy as sa

from counterfoil.ledger import audit, entries
from counterfoil.outcomes.states import OPEN, Status
from counterfoil.storage import keyring, paging, traces
from counterfoil.storage.engine import keys_of
from counterfoil_admin.operations import checks
from counterfoil_admin.operations.base import Context, needs
from counterfoil_admin.operations.checks import CheckView, ProofView, failed, not_checked, passed
from counterfoil_admin.operations.runs import RunView, get_run
from counterfoil_admin.operations.traces import TraceView, get_trace

_MOST_CALLS_CHECKED = 200  # each takes several queries
_OUTSIDE_THE_SIGNATURE = "The task, the contract, drafts, look-ups and the verdict's wording are not signed."


@needs("traces:read")
async def verify_trace(context: Context, call_id: str) -> ProofView:
    """Check one call's trace against its receipt and against the ledger."""
    trace = await get_trace(context, call_id)

    def check(connection: sa.Connection) -> ProofView:
        keyring.refresh(connection)  # another node may have signed with a key that is new to this one
        return _check_trace(connection, trace)

    return await context.node.database.read(check)


@needs("traces:read")
async def verify_run(context: Context, run_id: str) -> ProofView:
    """Check one run's verdict against its signature, and its actions against their receipts and the ledger."""
    return await check_run(context, await get_run(context, run_id))


@needs("traces:read")
async def check_run(context: Context, run: RunView) -> ProofView:
    def check(connection: sa.Connection) -> ProofView:
        keyring.refresh(connection)
        proof = _check_verdict(connection, run)
        found = [*proof.checks, *_check_calls(connection, run)]
        if run.problem and run.problem not in proof.faults:
            found.insert(0, failed(run.problem))
        return ProofView(claims=proof.claims, checks=found)

    return await context.report(check)


def _check_verdict(connection: sa.Connection, run: RunView) -> ProofView:
    if not run.verdict:
        return ProofView(claims=None, checks=[not_checked("There is no verdict to check.")])
    proof = checks.check_verdict(run.verdict, run.id, run.client, keys_of(connection).jwks)
    if proof.faults or not proof.claims:
        return proof
    shown = {call.id for call in run.calls}
    missing = [call_id for call_id in run.verdict.calls if call_id not in shown]
    found = [*proof.checks, checks.check_answer(run.answer, proof.claims), not_checked(_OUTSIDE_THE_SIGNATURE)]
    if missing:
        found.append(failed(f"The verdict rests on {missing[0]}, which is no longer among the run's calls."))
    return ProofView(claims=proof.claims, checks=found)


def _check_calls(connection: sa.Connection, run: RunView) -> list[CheckView]:
    rested_on = set(run.verdict.calls if run.verdict else ())
    ended = [call for call in run.calls if call.action and call.status not in OPEN]
    wanted = rested_on | {call.id for call in ended}
    to_check = [call for call in run.calls if call.id in wanted or checks.find_contradictions(call)]
    found = [
        failed(f"{call.tool} ({call.id}): {fault}")
        for call in to_check[:_MOST_CALLS_CHECKED]
        for fault in _check_trace(connection, call).faults[:1]
    ]
    if len(to_check) > _MOST_CALLS_CHECKED:
        message = f"Only its first {_MOST_CALLS_CHECKED} calls were checked. `counterfoil audit verify` checks all."
        return [*found, not_checked(message)]
    if ended and not found:
        return [passed("Its actions that have ended are as they entered the ledger.")]
    return found


def _check_trace(connection: sa.Connection, trace: TraceView) -> ProofView:
    jwks = keys_of(connection).jwks
    receipt = checks.check_receipt(trace, jwks)
    in_ledger = paging.unless_damaged(lambda: _check_ledger(connection, trace))
    found = [
        *checks.find_contradictions(trace),
        *receipt.checks,
        *checks.check_settlement(trace, jwks),
        in_ledger or failed("It cannot be compared with the ledger, since a stored value cannot be read."),
    ]
    return ProofView(claims=receipt.claims, checks=found)


def _check_ledger(connection: sa.Connection, trace: TraceView) -> CheckView:
    if trace.problem:
        return not_checked("A damaged record cannot be compared with the ledger.")
    try:  # whatever the trace says of itself, since that may be what was edited
        entry = audit.check_call(connection, trace.id)
    except audit.Tampered as fault:
        return failed(fault.message)
    if trace.status in OPEN:
        return not_checked("It has not ended, so it has no receipt and is not in the ledger yet.")
    if not entry:
        return not_checked("Only actions are signed and enter the ledger, so an edit to this trace would not show.")
    if entry["position"] is not None and entry["position_tag"] != entries.position_tag(keys_of(connection), entry):
        return failed("Its entry was moved to another place in the ledger.")
    if trace.status is Status.UNKNOWN and not trace.settled:
        # An entry does not name its decision's call, so a deleted one could be this call's settlement.
        deleted = traces.find_deleted_decision(connection, trace.id)
        if deleted:
            return failed(f"The decision {deleted} was deleted, and may have settled this call.")
    what = "This trace and its decisions are as they" if trace.decisions else "This trace is as it"
    where = f"as record {entry['position']:,}" if entry["position"] else "and it is about to be sealed"
    return passed(f"{what} entered the ledger, {where}.")
