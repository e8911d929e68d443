"""A call's statuses, and the events that change them. Any change that is not in the table is a bug."""

from enum import StrEnum


class Status(StrEnum):
    REFUSED = "refused"
    AWAITING_APPROVAL = "awaiting_approval"
    DENIED = "denied"
    RUNNING = "running"
    AWAITING_INPUT = "awaiting_input"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    UNKNOWN = "unknown"


class Event(StrEnum):
    REFUSE = "refuse"
    """It certainly never left."""
    HOLD = "hold"
    DENY = "deny"
    """An approver said no, or nobody said yes in time."""
    DISPATCH = "dispatch"
    ASK = "ask"
    """The source has a question for the caller."""
    ANSWER = "answer"
    SUCCEED = "succeed"
    FAIL = "fail"
    """The source answered with a tool error."""
    LOSE = "lose"
    """It was sent, and we cannot tell what came of it."""


OUTCOMES = frozenset({Status.SUCCEEDED, Status.FAILED, Status.UNKNOWN})
OPEN = frozenset({Status.AWAITING_APPROVAL, Status.RUNNING, Status.AWAITING_INPUT})
UNDER_WAY = frozenset({Status.RUNNING, Status.AWAITING_INPUT})
NEVER_SENT = frozenset({Status.REFUSED, Status.DENIED})

# None is a call that has only just arrived. Nothing that has ended runs again: that is "sent at most once".
TRANSITIONS: dict[tuple[Status | None, Event], Status] = {
    (None, Event.REFUSE): Status.REFUSED,
    (None, Event.DISPATCH): Status.RUNNING,
    (None, Event.HOLD): Status.AWAITING_APPROVAL,
    (Status.AWAITING_APPROVAL, Event.DISPATCH): Status.RUNNING,
    (Status.AWAITING_APPROVAL, Event.DENY): Status.DENIED,
    (Status.AWAITING_APPROVAL, Event.REFUSE): Status.REFUSED,
    (Status.RUNNING, Event.REFUSE): Status.REFUSED,
    (Status.RUNNING, Event.ASK): Status.AWAITING_INPUT,
    (Status.AWAITING_INPUT, Event.ANSWER): Status.RUNNING,
    (Status.AWAITING_INPUT, Event.LOSE): Status.UNKNOWN,
    (Status.RUNNING, Event.SUCCEED): Status.SUCCEEDED,
    (Status.RUNNING, Event.FAIL): Status.FAILED,
    (Status.RUNNING, Event.LOSE): Status.UNKNOWN,
}


class IllegalTransition(Exception):
    pass


def advance(status: Status | None, event: Event) -> Status:
    if (status, event) not in TRANSITIONS:
        raise IllegalTransition(f"a call that is {status or 'new'} cannot {event}")
    return TRANSITIONS[status, event]
