"""What an action gets when its client has sent the same one before. The first match wins."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from counterfoil.calls.call import Call, CallRequest
from counterfoil.errors import Refusal
from counterfoil.outcomes.states import OPEN, Status

UNKNOWN_BLOCKS_FOR = timedelta(hours=1)
UNDELIVERED_KEPT_FOR = timedelta(minutes=10)
APPROVAL_LASTS = timedelta(hours=24)
KEY_RESULT_KEPT_FOR = timedelta(hours=25)
DUPLICATE_WITHIN = timedelta(minutes=2)
_TIME_TO_READ = timedelta(seconds=1)  # a copy that comes sooner was on its way before the warning


@dataclass(frozen=True)
class Twin:
    """An earlier call with the same tool and source arguments, from the same client and subject."""

    call: Call
    settled: Status | None = None
    acted_since: bool = False
    """The client has sent that source another action after it."""
    decided: bool = False
    """By an approver."""
    record_changed: bool = False
    """A later call of its tool has changed the same record."""


@dataclass(frozen=True)
class Done:
    """An identical call that has taken effect within `DUPLICATE_WITHIN`, and is still its client's last action."""

    call: Call
    turn: str | None
    warned_at: datetime | None


@dataclass(frozen=True)
class Repeat:
    earlier: Call
    refusal: Refusal | None = None
    """Without one, the earlier call's own answer is given."""
    is_duplicate: bool = False
    """The refusal comes with the earlier result."""


def key_conflict(earlier: Call) -> Refusal:
    return Refusal(
        "idempotency_conflict",
        f"This idempotency key belongs to call {earlier.id}, which had another tool or other arguments. "
        "Nothing was sent. Use a new key for a new action.",
    )


def find_repeat(new: Call, twins: Sequence[Twin], now: datetime) -> Repeat | None:
    """None if the call is to run."""
    for twin in twins:
        if twin.call.status is Status.AWAITING_APPROVAL:
            return Repeat(twin.call)
    for twin in twins:
        if twin.call.status in OPEN:
            return Repeat(twin.call, in_progress(twin.call))
    for twin in twins:
        same_run, outcome = new.run is not None and twin.call.run == new.run, twin.settled or twin.call.status
        if same_run or _age(twin.call, now) < UNKNOWN_BLOCKS_FOR:
            if outcome is Status.UNKNOWN:
                return Repeat(twin.call, _still_unknown(twin.call))
            if outcome is Status.SUCCEEDED and twin.call.told_unknown and not twin.call.delivered:
                return Repeat(twin.call)  # to its caller, it is still unknown
    for twin in twins if new.idempotency_key is None else ():
        if _is_owed(twin, now):
            return Repeat(twin.call)
    return None


def _is_owed(twin: Twin, now: datetime) -> bool:
    """Whether its caller has yet to hear what came of it."""
    if twin.call.delivered or twin.call.status is Status.REFUSED:
        return False
    if twin.settled is Status.FAILED:  # that is how an operator says that it may be sent again
        return False
    if twin.decided:
        return not twin.record_changed and _age(twin.call, now) < APPROVAL_LASTS
    return not twin.acted_since and _age(twin.call, now) < UNDELIVERED_KEPT_FOR


def is_duplicate(done: Done, request: CallRequest, now: datetime) -> bool:
    """False once the caller has been warned, or the user has spoken: then it is meant."""
    if request.turn is not None:
        return request.turn == done.turn and not request.was_warned
    return done.warned_at is None or now - done.warned_at <= _TIME_TO_READ


def duplicate(earlier: Call, now: datetime, obstacle: Refusal | None) -> Refusal:
    """`obstacle` is what would stop a second call, so that the caller is not invited to make one."""
    seconds = round(_age(earlier, now).total_seconds())
    if earlier.status is Status.SUCCEEDED:
        outcome = "succeeded. Nothing was sent this time. If you were retrying, it is done: do not call again."
    else:
        outcome = "reported a failure. Nothing was sent this time. Check whether it had any effect before you retry."
    happened = f"This same call was already made {seconds} s ago, as {earlier.id}, and it {outcome}"
    if obstacle is None:
        advice = "If you do want it twice, wait a second and call again: that will do it a second time."
        return Refusal("duplicate_call", f"{happened} {advice}")
    code = obstacle.code if obstacle.code == "rate_limited" else "duplicate_call"
    return Refusal(code, f"{happened} A second one would be refused: {obstacle.message}")


def may_be_told(repeat: Repeat, new: Call) -> bool:
    """A node records that it has answered just after it does so, and a quick caller can reach another node first."""
    earlier = repeat.earlier
    was_answered_elsewhere = earlier.node != new.node and bool(earlier.receipt) and not earlier.was_held
    return not repeat.refusal and (was_answered_elsewhere or earlier.replays > 0)


def in_progress(earlier: Call) -> Refusal:
    message = f"The same call, {earlier.id}, is still running. Nothing was sent. Wait, and then look the record up."
    return Refusal("call_in_progress", message)


def _still_unknown(earlier: Call) -> Refusal:
    return Refusal(
        "outcome_unknown",
        f"The same call was sent before, as {earlier.id}, and it may or may not have taken effect. Do not say that it "
        "worked. It was not sent again. An operator must check the record and settle it: "
        f"counterfoil calls settle {earlier.id} --outcome succeeded|failed --note TEXT",
    )


def _age(call: Call, now: datetime) -> timedelta:
    return now - (call.ended_at or now)
