"""Checks a stored trace or verdict against its signature and the ledger. A check holds, fails, or cannot be made."""

from pydantic import Field
from sqlalchemy import Connection

from counterfoil.ledger import audit, entries, revocation
from counterfoil.outcomes.states import OPEN, Event, Status
from counterfoil.receipts.digest import digest
from counterfoil.receipts.verify import VERDICT_TYPE, ReceiptError, verified_claims, verify_receipt
from counterfoil.storage import keyring, paging, traces
from counterfoil.storage.engine import keys_of
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.judge import SIGNED_FIELDS, Verdict
from counterfoil_admin.operations.base import Context, operation
from counterfoil_admin.operations.traces import TraceView, read_trace
from counterfoil_admin.operations.views import View


class CheckView(View):
    holds: bool | None = Field(description="None where it cannot be told.")
    message: str


class ProofView(View):
    claims: JsonObject | None = Field(description="Of the receipt or the signed verdict, if it is genuine.")
    checks: list[CheckView]

    @property
    def faults(self) -> list[str]:
        return [check.message for check in self.checks if check.holds is False]


def passed(message: str) -> CheckView:
    return CheckView(holds=True, message=message)


def failed(message: str) -> CheckView:
    return CheckView(holds=False, message=message)


def not_checked(message: str) -> CheckView:
    return CheckView(holds=None, message=message)


# Traces


@operation("traces:read")
async def verify_trace(context: Context, call_id: str) -> ProofView:
    """Check one call's trace against its receipt and against the ledger."""
    trace = await read_trace(context, call_id)

    def check(connection: Connection) -> ProofView:
        keyring.refresh(connection)  # another node may have signed with a key that is new to this one
        return check_trace(connection, trace)

    return await context.node.database.read(check)


def check_trace(connection: Connection, trace: TraceView) -> ProofView:
    receipt = _check_receipt(trace, revocation.jwks_for_record(connection, "call", trace.id))
    in_ledger = paging.unless_damaged(lambda: _check_ledger(connection, trace))
    checks = [
        *find_contradictions(trace),
        *receipt.checks,
        *_check_settlement(connection, trace),
        in_ledger or failed("It cannot be compared with the ledger, since a stored value cannot be read."),
    ]
    return ProofView(claims=receipt.claims, checks=checks)


def find_contradictions(trace: TraceView) -> list[CheckView]:
    """Combinations that the gateway never stores. These need no signature, so they apply to look-ups too."""
    if trace.problem:
        return [failed(trace.problem)]
    was_held = any(step["step"] == Event.HOLD for step in trace.steps)
    looks_like_action = trace.confirmed or was_held or trace.status in (Status.AWAITING_APPROVAL, Status.DENIED)
    if looks_like_action and not trace.action:
        return [failed("It is stored as a look-up, but only an action is ever confirmed or held for approval.")]
    was_decided = any(decision.kind != "settle" for decision in trace.decisions)
    if was_held and trace.status is not Status.AWAITING_APPROVAL and not was_decided:
        return [failed("The decision that ended its wait for approval was deleted.")]
    return []


def _check_receipt(trace: TraceView, jwks: JsonObject) -> ProofView:
    if not trace.receipt:
        return ProofView(claims=None, checks=[])
    try:
        claims = verify_receipt(trace.receipt, jwks, any_outcome=True)
    except ReceiptError as error:
        return ProofView(claims=None, checks=[failed(f"The receipt is not genuine. {error.message}")])
    stored = {
        "jti": trace.id,
        "tool": trace.tool,
        "sub": trace.client,
        "outcome": trace.status,
        "confirmed": trace.confirmed,
    }
    if "approved_by" in claims:  # receipts from version 0.1.0 do not name the approver
        stored["approved_by"] = trace.approved_by
    differing = _differing_names(claims, stored)
    if differing:
        fault = failed(f"The receipt is genuine, but differs from this trace in {differing}.")
        return ProofView(claims=claims, checks=[fault])
    signature = passed("The receipt's signature is valid, and it names this call, client, tool and outcome.")
    return ProofView(claims=claims, checks=[signature, _check_arguments(trace, claims)])


def _check_arguments(trace: TraceView, claims: JsonObject) -> CheckView:
    if claims.get("salted"):
        return not_checked("It cannot be matched to the arguments shown: only the caller has the salt of its digests.")
    if digest(trace.arguments) == claims["arguments_sha256"]:
        return passed("It covers exactly the arguments shown.")
    return not_checked("It cannot be matched to the arguments shown, which may be masked, cut or expired.")


def _check_settlement(connection: Connection, trace: TraceView) -> list[CheckView]:
    settlement = next((decision for decision in trace.decisions if decision.kind == "settle"), None)
    if not settlement:
        return []
    jwks = revocation.jwks_for_record(connection, "decision", settlement.id)
    try:
        claims = verify_receipt(settlement.receipt or "", jwks, any_outcome=True)
    except ReceiptError as error:
        return [failed(f"The settlement's receipt is not genuine. {error.message}")]
    stored = {"jti": trace.id, "outcome": settlement.outcome, "settled_by": settlement.actor}
    differing = _differing_names(claims, stored)
    if differing:
        return [failed(f"The settlement's receipt is genuine, but differs from the settlement in {differing}.")]
    return [passed("The settlement's signature is valid, and it names this call, the outcome and who settled it.")]


def _check_ledger(connection: Connection, trace: TraceView) -> CheckView:
    if trace.problem:
        return not_checked("A damaged record cannot be compared with the ledger.")
    # The ledger is asked even about a look-up or an open call, since those very fields may have been edited.
    try:
        entry = audit.check_call(connection, trace.id)
    except entries.Tampered as fault:
        return failed(fault.message)
    if trace.status in OPEN:
        return not_checked("It has not ended, so it has no receipt and is not in the ledger yet.")
    if not entry:
        return not_checked("Only actions are signed and enter the ledger, so an edit to this trace would not show.")
    if entry["position"] is not None and entry["position_tag"] != entries.position_tag(keys_of(connection), entry):
        return failed("Its entry was moved to another place in the ledger.")
    if trace.status is Status.UNKNOWN and not trace.settled:
        # An entry does not name its decision's call, so any deleted decision could be this call's settlement.
        deleted = traces.find_deleted_decision(connection, trace.id)
        if deleted:
            return failed(f"The decision {deleted} was deleted, and may have settled this call.")
    subject = "This trace and its decisions are as they" if trace.decisions else "This trace is as it"
    place = f"as record {entry['position']:,}" if entry["position"] else "and it is about to be sealed"
    return passed(f"{subject} entered the ledger, {place}.")


# Verdicts


def check_verdict(verdict: Verdict, run_id: str, client: str, jwks: JsonObject) -> ProofView:
    if verdict.signed is None and verdict.evidence == "reported":
        check = not_checked("This verdict rests on what the client reported. It is not signed, and cannot be checked.")
        return ProofView(claims=None, checks=[check])
    if verdict.signed is None:
        return ProofView(claims=None, checks=[failed("The verdict is stored as signed, but has no signature.")])
    try:
        claims = verified_claims(verdict.signed, jwks, VERDICT_TYPE)
    except ReceiptError as error:
        return ProofView(claims=None, checks=[failed(f"The verdict's signature is not genuine. {error.message}")])
    stored = {"run": run_id, "sub": client, **verdict.model_dump(include=SIGNED_FIELDS)}
    differing = _differing_names(claims, stored)
    if differing:
        fault = failed(f"The stored verdict differs from the one that was signed, in {differing}.")
        return ProofView(claims=claims, checks=[fault])
    signature = passed("The verdict's signature is valid, and it names this run, client, status, code and calls.")
    return ProofView(claims=claims, checks=[signature])


def check_answer(answer: str | None, claims: JsonObject) -> CheckView:
    if answer is not None and digest(answer) == claims["answer_sha256"]:
        return passed("It covers exactly the answer shown.")
    return not_checked("It cannot be matched to the answer shown, which may be masked, cut or expired.")


def _differing_names(claims: JsonObject, stored: JsonObject) -> str:
    return ", ".join(name for name, value in stored.items() if claims.get(name) != value)
