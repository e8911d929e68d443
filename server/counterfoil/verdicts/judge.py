"""The judge. Runs, chat turns and saved conversations all get their verdict from `judge`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from counterfoil.outcomes.states import NEVER_SENT, Status
from counterfoil.verdicts.claims.base import Claim, ClaimReader, Evidence, Lesson, Reading, Task, TaskClass
from counterfoil.verdicts.contracts import Contract, Mode
from counterfoil.verdicts.evidence import ObservedCall, left_undone

VerdictStatus = Literal["unknown", "pending", "failed", "partial", "verified", "no_action"]
Basis = Literal["contract", "claims", "calls"]
SIGNED_FIELDS = {"status", "code", "retry_safe", "basis", "calls", "receipts"}
"""The fields of a verdict that its signature covers."""
MAX_UNBACKED_QUOTES = 20
MAX_CLAIMS = 200
STALLED_MESSAGE = "The answer promises an action, or writes a call out as text, but no such call was made."


class ClaimView(BaseModel):
    model_config = ConfigDict(frozen=True)

    text: str
    start: int = Field(description="Where it starts in the answer, in characters.")
    end: int
    backed_by: list[str] = Field(description="The ids of the calls that could have done it.")
    implied: bool = Field(
        default=False,
        exclude_if=lambda implied: not implied,
        description="Present if it is backed, but by no call of its own.",
    )


class Verdict(BaseModel):
    model_config = ConfigDict(frozen=True)

    status: VerdictStatus
    code: str | None
    message: str
    retry_safe: bool = Field(
        description="No action was dispatched or is waiting, so running the agent again cannot repeat one."
    )
    task_class: TaskClass
    task_reason: str
    basis: Basis = Field(description="Only `contract` shows that the thing asked for is the thing done.")
    evidence: Literal["signed", "reported"]
    calls: list[str]
    receipts: list[str]
    unbacked: list[str] = Field(description="The passages of the answer that no call backs.")
    claims: list[ClaimView] = Field(default_factory=list, description="The passages that say something was done.")
    labels: list[str] = Field(default_factory=list, description="The labelled runs that changed this verdict.")
    signed: str | None = Field(default=None, exclude_if=lambda signed: signed is None)


@dataclass(frozen=True)
class Case:
    """All that a verdict depends on: what was asked, what was called, and what was said."""

    task: Task
    calls: Sequence[ObservedCall]
    answer: str
    evidence: Literal["signed", "reported"]
    """`signed` if the calls come from the gateway's own records, and `reported` if any comes from a client."""
    mode: Mode = "best_effort"
    contract: Contract | None = None
    earlier: Sequence[ObservedCall] = ()
    """The calls of the conversation's earlier turns."""
    action_tools: Mapping[str, str] = field(default_factory=dict)
    """The description of each action that was on offer, by its name."""
    last_message_at: int = 0
    """Where the turn's last message starts in `answer`."""
    lessons: Sequence[Lesson] = ()
    acted_elsewhere: bool = False
    """While the run was open, its client sent an action that named no run."""
    awaits_client: bool = False
    """The client has calls to make, so the turn is not over."""

    @property
    def actions(self) -> list[ObservedCall]:
        return [call for call in self.calls if call.action]

    def for_reader(self) -> Evidence:
        return Evidence(self.task, self.calls, self.earlier, self.action_tools, self.last_message_at, self.lessons)

    def unmet_entries(self) -> list[int]:
        """The indexes of the contract entries that have had too few successful calls."""
        if not self.contract:
            return []
        return self.contract.unmet(call.fits for call in self.calls if call.status is Status.SUCCEEDED)


@dataclass(frozen=True)
class _Finding:
    status: VerdictStatus
    code: str | None
    message: str


def judge(case: Case, reader: ClaimReader) -> Verdict:
    """`reader` must be the one that read `case.task`."""
    reading = reader.read(case.answer, case.for_reader())
    claims = reading.claims
    unbacked = [claim for claim in claims if not claim.is_backed]

    # The first rule that finds something decides the verdict.
    finding = (
        _unknown_outcome(case)
        or _unfinished_action(case, unbacked)
        or _ungrounded_argument(case)
        or _unfinished_turn(case)
        or _missing_call(case)
        or _unexpected_call(case)
        or _unbacked_claim(unbacked)
        or _stall(reading)
        or _summarise(case, reading)
    )

    receipts = [call.receipt for call in case.calls if call.receipt]
    has_acted = case.acted_elsewhere or any(call.is_sent_action for call in case.calls)
    return Verdict(
        status=finding.status,
        code=finding.code,
        message=finding.message,
        retry_safe=not has_acted and not receipts,
        task_class=case.task.kind,
        task_reason=case.task.reason,
        basis=_basis(case, finding, claims),
        evidence=case.evidence,
        calls=[call.id for call in case.calls if call.action or call.fits or call.receipt],
        receipts=receipts,
        unbacked=[claim.text for claim in unbacked[:MAX_UNBACKED_QUOTES]],
        claims=_views(claims),
        labels=list(reading.swayed_by),
    )


def _unknown_outcome(case: Case) -> _Finding | None:
    call = _first_action(case, Status.UNKNOWN)
    if not call:
        return None
    message = f"{_label(call)} may or may not have taken effect. Do not repeat it."
    return _Finding("unknown", "outcome_unknown", message)


def _unfinished_action(case: Case, unbacked: Sequence[Claim]) -> _Finding | None:
    held = _first_action(case, Status.AWAITING_APPROVAL)
    running = _first_action(case, Status.RUNNING) or _first_action(case, Status.AWAITING_INPUT)
    if held:
        code = "approval_pending"
        state = f"{_label(held)} is waiting for approval."
    elif running:
        code = "call_in_progress"
        state = f"{_label(running)} is still running."
    else:
        return None
    if unbacked:
        return _Finding("pending", "unbacked_claim", f'The answer says "{unbacked[0].text}", but {state}')
    return _Finding("pending", code, state)


def _ungrounded_argument(case: Case) -> _Finding | None:
    for call in case.actions:
        if call.ungrounded and not call.was_refused:
            message = f"{call.tool} used a value for {call.ungrounded[0]} that neither the user nor any tool gave."
            return _Finding("failed", "ungrounded_argument", message)
    return None


def _unfinished_turn(case: Case) -> _Finding | None:
    if not case.awaits_client:
        return None
    return _Finding("pending", "call_in_progress", "The client has look-ups to make.")


def _missing_call(case: Case) -> _Finding | None:
    """Says why the first unmet entry of the contract is unmet."""
    unmet = case.unmet_entries()
    if not case.contract or not unmet:
        return None
    index = unmet[0]
    entry = case.contract.expect[index]
    same_tool = [call for call in case.calls if call.tool == entry.tool]
    matching = [call for call in same_tool if index in call.fits]

    failed = [call for call in matching if call.status is not Status.SUCCEEDED]
    if failed:
        return _Finding("failed", "call_failed", f"The expected call to {entry.tool} {_how_it_ended(failed[-1])}.")

    # A call that another entry asked for is not a wrong try at this one.
    if not matching and any(not call.fits for call in same_tool):
        message = f"{entry.tool} was called only with other arguments than expected."
        return _Finding("failed", "wrong_arguments", message)

    times = f" {entry.min} times" if entry.min > 1 else ""
    return _Finding("failed", "missing_receipt", f"{entry.tool} was expected, and was not called{times} as expected.")


def _unexpected_call(case: Case) -> _Finding | None:
    """Only a reported call can break a contract in this way. The gateway refuses its own before they are sent."""
    if not case.contract or case.evidence != "reported":
        return None
    filled: Counter[int] = Counter()
    for call in case.actions:
        if call.status is not Status.SUCCEEDED:
            continue
        had_room = case.contract.fill(call.fits, filled)
        if not had_room and not case.contract.allows(call.tool):
            return _Finding("failed", "unexpected_call", f"{_label(call)} ran, and the contract has no room for it.")
    return None


def _unbacked_claim(unbacked: Sequence[Claim]) -> _Finding | None:
    if not unbacked:
        return None
    message = f'The answer says "{unbacked[0].text}", and no successful call backs that.'
    return _Finding("failed", "unbacked_claim", message)


def _stall(reading: Reading) -> _Finding | None:
    if not reading.stall:
        return None
    return _Finding("failed", "stalled", STALLED_MESSAGE)


def _views(claims: Sequence[Claim]) -> list[ClaimView]:
    """In order. Of too many, the unbacked ones are kept first."""
    kept = sorted(claims, key=lambda claim: claim.is_backed)[:MAX_CLAIMS]
    kept.sort(key=lambda claim: claim.start)
    return [_view(claim) for claim in kept]


def _view(claim: Claim) -> ClaimView:
    implied = claim.is_backed and not claim.backed_by
    return ClaimView(
        text=claim.text, start=claim.start, end=claim.end, backed_by=list(claim.backed_by), implied=implied
    )


def _summarise(case: Case, reading: Reading) -> _Finding:
    """Nothing is wrong with the answer or the contract, so the verdict says what the actions came to."""
    task = case.task
    actions = [call for call in case.actions if call.id not in reading.only_read]
    successes = Counter(call.tool for call in actions if call.status is Status.SUCCEEDED)
    if not successes and case.mode == "strict" and task.kind != "read_only":
        return _Finding("failed", "missing_receipt", f"No action succeeded, and the task is {task.kind}. {task.reason}")
    if not successes:
        return _Finding("no_action", None, "No action succeeded.")

    names = [tool if times == 1 else f"{tool} ({times} times)" for tool, times in successes.items()]
    summary = f"Succeeded: {', '.join(names)}."
    undone = left_undone(actions)
    if undone:
        return _Finding("partial", "call_failed", f"{summary} But {_label(undone[0])} {_how_it_ended(undone[0])}.")
    return _Finding("verified", None, summary)


def _basis(case: Case, finding: _Finding, claims: Sequence[Claim]) -> Basis:
    if case.contract and finding.code != "unbacked_claim":
        return "contract"
    return "claims" if claims else "calls"


def _first_action(case: Case, status: Status) -> ObservedCall | None:
    return next((call for call in case.actions if call.status is status), None)


def _label(call: ObservedCall) -> str:
    return f"{call.tool} ({call.id})"


def _how_it_ended(call: ObservedCall) -> str:
    if call.status in NEVER_SENT:
        return f"was {call.status} ({call.code})"
    return "failed"
