"""The rules for an action that its client has sent before. They take values, and do no I/O."""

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
TIME_TO_READ_WARNING = timedelta(seconds=1)  # A copy that comes sooner was on its way before the warning.


@dataclass(frozen=True)
class IdenticalCall:
    """An earlier call with the same client, subject, tool and arguments, which is open, unknown or undelivered."""

    call: Call
    settled: Status | None = None
    """The outcome that an operator has found for it, if it was unknown."""
    acted_since: bool = False
    """The client has sent that source another action after it."""
    decided: bool = False
    """An approver has approved or denied it."""
    record_changed: bool = False
    """A later call of its tool has changed the same record."""


@dataclass(frozen=True)
class RecentAction:
    """An identical call that took effect within `DUPLICATE_WITHIN`, and is still its client's latest action."""

    call: Call
    turn: str | None
    """The chat turn that it was made in."""
    warned_at: datetime | None
    """When a repeat of it last got `duplicate_call`."""


@dataclass(frozen=True)
class Repeat:
    """The finding that a call repeats `earlier`, and so is not sent."""

    earlier: Call
    refusal: Refusal | None = None
    """Without one, the earlier call's result is replayed."""
    is_duplicate: bool = False
    """The refusal is a warning, which comes with the earlier result."""


def find_repeat(new: Call, identical: Sequence[IdenticalCall], now: datetime, *, has_key: bool) -> Repeat | None:
    """The first rule that matches wins. None means that the call may run."""
    for earlier in identical:
        if earlier.call.status is Status.AWAITING_APPROVAL:
            return Repeat(earlier.call)

    for earlier in identical:
        if earlier.call.status in OPEN:
            return Repeat(earlier.call, in_progress(earlier.call))

    for earlier in identical:
        is_same_run = new.run is not None and earlier.call.run == new.run
        if not is_same_run and _age(earlier.call, now) >= UNKNOWN_BLOCKS_FOR:
            continue
        outcome = earlier.settled or earlier.call.status
        if outcome is Status.UNKNOWN:
            return Repeat(earlier.call, _still_unknown(earlier.call))
        if outcome is Status.SUCCEEDED and earlier.call.told_unknown and not earlier.call.delivered:
            return Repeat(earlier.call)  # As far as its caller knows, it is still unknown.

    if has_key:  # A new key says that the caller means a new action.
        return None
    for earlier in identical:
        if _caller_awaits_result(earlier, now):
            return Repeat(earlier.call)
    return None


def _caller_awaits_result(earlier: IdenticalCall, now: datetime) -> bool:
    if earlier.call.delivered or earlier.call.status is Status.REFUSED:
        return False
    if earlier.settled is Status.FAILED:  # That is how an operator says that it may be sent again.
        return False
    if earlier.decided:
        return not earlier.record_changed and _age(earlier.call, now) < APPROVAL_LASTS
    return not earlier.acted_since and _age(earlier.call, now) < UNDELIVERED_KEPT_FOR


def is_duplicate(recent: RecentAction, request: CallRequest, now: datetime) -> bool:
    """False once the caller has read a warning, or the user has spoken since: then the second call is meant."""
    if request.chat:
        return request.chat.turn == recent.turn and not request.chat.was_warned
    return recent.warned_at is None or now - recent.warned_at <= TIME_TO_READ_WARNING


def may_have_been_delivered(repeat: Repeat, new: Call) -> bool:
    """Whether a result that looks undelivered may in fact have arrived.

    A node records a delivery just after it answers, and a quick caller's next call can reach another node first.
    """
    if repeat.refusal:
        return False
    earlier = repeat.earlier
    was_answered_elsewhere = earlier.node != new.node and bool(earlier.receipt) and not earlier.was_held
    return was_answered_elsewhere or earlier.replays > 0


def duplicate_call(earlier: Call, now: datetime, obstacle: Refusal | None) -> Refusal:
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
    code = "rate_limited" if obstacle.code == "rate_limited" else "duplicate_call"
    return Refusal(code, f"{happened} A second one would be refused: {obstacle.message}")


def key_conflict(earlier: Call) -> Refusal:
    return Refusal(
        "idempotency_conflict",
        f"This idempotency key belongs to call {earlier.id}, which had another tool or other arguments. "
        "Nothing was sent. Use a new key for a new action.",
    )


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
