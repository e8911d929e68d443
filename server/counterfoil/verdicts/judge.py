"""The one judge: from what was expected, called and said, to a verdict."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from counterfoil.catalog.vocabulary import Vocabulary
from counterfoil.outcomes.states import NEVER_SENT, Status
from counterfoil.util.models import describe_fields
from counterfoil.verdicts.backing import Evidence, left_undone
from counterfoil.verdicts.claims.base import Claim
from counterfoil.verdicts.claims.english import read_answer
from counterfoil.verdicts.contracts import Contract
from counterfoil.verdicts.facts import Fact
from counterfoil.verdicts.tasks import Task, TaskClass

Mode = Literal["best_effort", "strict"]
VerdictStatus = Literal["unknown", "pending", "failed", "partial", "verified", "no_action"]
SIGNED_FIELDS = {"status", "code", "retry_safe", "basis", "calls", "receipts"}
"""Those of a verdict that its signature covers."""
_Finding = tuple[VerdictStatus, str | None, str]
_GOES_ON: _Finding = ("pending", "call_in_progress", "The client has look-ups to make.")


class Verdict(BaseModel):
    model_config = ConfigDict(frozen=True, json_schema_extra=describe_fields)

    status: VerdictStatus
    code: str | None
    message: str
    retry_safe: bool
    """No action was dispatched or is waiting, so running the agent again cannot repeat one."""
    task_class: TaskClass
    task_reason: str
    basis: Literal["contract", "claims", "calls"]
    """Only `contract` shows that the thing asked for is the thing done."""
    evidence: Literal["signed", "reported"]
    calls: list[str]
    receipts: list[str]
    unbacked: list[str]
    """The passages of the answer that no call backs."""
    signed: str | None = Field(default=None, exclude_if=lambda signed: signed is None)


@dataclass(frozen=True)
class Case:
    task: Task
    calls: Sequence[Fact]
    answer: str
    evidence: Literal["signed", "reported"]
    mode: Mode = "best_effort"
    contract: Contract | None = None
    earlier: Sequence[Fact] = ()
    action_tools: Sequence[str] = ()
    acted_elsewhere: bool = False
    """While the run was open, its client sent an action that named no run."""
    goes_on: bool = False
    """The client has calls to make, so the turn is not over."""


def judge(case: Case, vocabulary: Vocabulary) -> Verdict:
    evidence = Evidence(vocabulary, case.task, case.calls, case.earlier, case.action_tools)
    claims = evidence.counted(read_answer(case.answer, vocabulary, case.task.verbs))
    unbacked = evidence.unbacked(claims)
    actions = [fact for fact in case.calls if fact.action]
    status, code, message = (
        _unfinished(actions, unbacked)
        or _ungrounded(actions)
        or (_GOES_ON if case.goes_on else None)
        or _broken_contract(case)
        or _unbacked(unbacked)
        or _outcome(case, actions)
    )
    by_contract = case.contract is not None and code != "unbacked_claim"
    receipts = [fact.receipt for fact in case.calls if fact.receipt]
    return Verdict(
        status=status,
        code=code,
        message=message,
        retry_safe=not case.acted_elsewhere and not receipts and all(fact.status in NEVER_SENT for fact in actions),
        task_class=case.task.kind,
        task_reason=case.task.reason,
        basis="contract" if by_contract else "claims" if claims else "calls",
        evidence=case.evidence,
        calls=[fact.id for fact in case.calls if fact.action or fact.fits or fact.receipt],
        receipts=receipts,
        unbacked=[claim.text for claim in unbacked[:20]],
    )


def _first(actions: Sequence[Fact], status: Status) -> Fact | None:
    return next((fact for fact in actions if fact.status is status), None)


def _unfinished(actions: Sequence[Fact], unbacked: Sequence[Claim]) -> _Finding | None:
    if fact := _first(actions, Status.UNKNOWN):
        return (
            "unknown",
            "outcome_unknown",
            f"{fact.tool} ({fact.id}) may or may not have taken effect. Do not repeat it.",
        )
    if fact := _first(actions, Status.AWAITING_APPROVAL):
        code, state = "approval_pending", "is waiting for approval"
    elif fact := _first(actions, Status.RUNNING) or _first(actions, Status.AWAITING_INPUT):
        code, state = "call_in_progress", "is still running"
    else:
        return None
    if unbacked:
        return (
            "pending",
            "unbacked_claim",
            f'The answer says "{unbacked[0].text}", but {fact.tool} ({fact.id}) {state}.',
        )
    return "pending", code, f"{fact.tool} ({fact.id}) {state}."


def _ungrounded(actions: Sequence[Fact]) -> _Finding | None:
    for fact in actions:
        if fact.ungrounded and not fact.was_refused:
            message = f"{fact.tool} used a value for {fact.ungrounded[0]} that neither the user nor any tool gave."
            return "failed", "ungrounded_argument", message
    return None


def _broken_contract(case: Case) -> _Finding | None:
    if not (contract := case.contract):
        return None
    successes = [fact for fact in case.calls if fact.status is Status.SUCCEEDED]
    for index in contract.unmet(fact.fits for fact in successes)[:1]:
        entry = contract.expect[index]
        tried = [fact for fact in case.calls if fact.tool == entry.tool]
        if failed := [fact for fact in tried if index in fact.fits and fact.status is not Status.SUCCEEDED]:
            return "failed", "call_failed", f"The expected call to {entry.tool} {_how_it_ended(failed[-1])}."
        # A call that another entry asked for is not a wrong try at this one.
        if any(not fact.fits for fact in tried) and not any(index in fact.fits for fact in tried):
            return "failed", "wrong_arguments", f"{entry.tool} was called only with other arguments than expected."
        times = f" {entry.min} times" if entry.min > 1 else ""
        return "failed", "missing_receipt", f"{entry.tool} was expected, and was not called{times} as expected."
    if case.evidence == "reported":  # our own calls outside a contract are refused before they are sent
        filled: Counter[int] = Counter()
        for fact in (fact for fact in successes if fact.action):
            if (room := contract.entry_with_room(fact.fits, filled)) is not None:
                filled[room] += 1
            elif not contract.allows(fact.tool):
                return "failed", "unexpected_call", f"{fact.tool} ({fact.id}) ran, and the contract has no room for it."
    return None


def _unbacked(unbacked: Sequence[Claim]) -> _Finding | None:
    if not unbacked:
        return None
    return "failed", "unbacked_claim", f'The answer says "{unbacked[0].text}", and no successful call backs that.'


def _outcome(case: Case, actions: Sequence[Fact]) -> _Finding:
    done = Counter(fact.tool for fact in actions if fact.status is Status.SUCCEEDED)
    if not done and case.mode == "strict" and case.task.kind != "read_only":
        return "failed", "missing_receipt", f"No action succeeded, and the task is {case.task.kind}. {case.task.reason}"
    if not done:
        return "no_action", None, "No action succeeded."
    summary = (
        f"Succeeded: {', '.join(tool if times == 1 else f'{tool} ({times} times)' for tool, times in done.items())}."
    )
    if undone := left_undone(actions):
        return "partial", "call_failed", f"{summary} But {undone[0].tool} ({undone[0].id}) {_how_it_ended(undone[0])}."
    return "verified", None, summary


def _how_it_ended(fact: Fact) -> str:
    return f"was {fact.status} ({fact.code})" if fact.status in NEVER_SENT else "failed"
