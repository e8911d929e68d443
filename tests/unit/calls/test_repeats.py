"""When a call counts as a repeat of an earlier one."""

from datetime import UTC, datetime, timedelta

import pytest

from counterfoil.auth.principal import Principal
from counterfoil.calls.call import Call, CallRequest
from counterfoil.calls.repeats import IdenticalCall, RecentAction, Repeat, find_repeat, is_duplicate
from counterfoil.outcomes.states import Status
from counterfoil.util import clock

PAY = {"to": "ann"}


def test_only_a_call_that_comes_over_a_second_after_the_last_warning_is_meant():
    now = datetime.now(UTC)
    request = CallRequest(Principal("agent", frozenset()), "act", PAY)
    warnings = [None, now - timedelta(seconds=0.9), now - timedelta(seconds=1.1)]
    assert [is_duplicate(RecentAction(None, None, each), request, now) for each in warnings] == [True, True, False]


@pytest.mark.parametrize(
    ("changes", "is_replayed"),
    [
        ({}, True),
        ({"told_unknown": None}, False),
        ({"delivered": True}, False),
        ({"status": Status.FAILED}, False),
        ({"ended_at": clock.now() - timedelta(minutes=61)}, False),
    ],
)
def test_a_success_that_was_reported_as_unknown_holds_a_repeat_back_as_unknown_would(changes, is_replayed):
    now = clock.now()
    ended = {"status": Status.SUCCEEDED, "ended_at": now - timedelta(minutes=30), "told_unknown": True}
    earlier = Call("earlier", "node", "a", "", "t", now, **ended | changes)
    new = Call("new", "node", "a", "", "t", now, idempotency_key="fresh")
    repeat = find_repeat(new, [IdenticalCall(earlier, acted_since=True)], now, has_key=True)
    assert repeat == (Repeat(earlier) if is_replayed else None)
