"""What an action gets when its client has sent the same one before. The first match wins."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from counterfoil.calls.call import Call
from counterfoil.calls.states import OPEN, Status
from counterfoil.errors import Refusal

UNKNOWN_BLOCKS_FOR = timedelta(hours=1)
UNDELIVERED_KEPT_FOR = timedelta(minutes=10)
KEY_RESULT_KEPT_FOR = timedelta(hours=25)


@dataclass(frozen=True)
class Twin:
    """An earlier call with the same tool and source arguments, from the same client and subject."""

    call: Call
    settled: Status | None = None
    acted_since: bool = False
    """The client has sent that source another action after it."""


@dataclass(frozen=True)
class Repeat:
    earlier: Call
    refusal: Refusal | None = None
    """Without one, the earlier call's own answer is given."""


def check_key(earlier: Call, tool: str, arguments_sha256: str) -> None:
    if (earlier.tool, earlier.arguments_sha256) != (tool, arguments_sha256):
        raise Refusal(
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
        untold = not twin.call.delivered and twin.call.status is not Status.REFUSED
        # Settling an unknown call as failed is how an operator says that it may be sent again.
        if (
            untold
            and twin.settled is not Status.FAILED
            and not twin.acted_since
            and _age(twin.call, now) < UNDELIVERED_KEPT_FOR
        ):
            return Repeat(twin.call)
    return None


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
