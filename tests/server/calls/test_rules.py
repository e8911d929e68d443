from datetime import timedelta

import pytest

from counterfoil.calls import rates
from counterfoil.calls.call import Call
from counterfoil.calls.repeats import Repeat, Twin, find_repeat
from counterfoil.outcomes.states import OUTCOMES, TRANSITIONS, Event, IllegalTransition, Status, advance
from counterfoil.util import clock


def histories(status=None, past=()):
    yield past
    for (before, event), after in TRANSITIONS.items():
        if before is status and event is not Event.ANSWER:  # that carries on with the call, and sends no new one
            assert after not in past, "the table has a loop"
            yield from histories(after, (*past, after))


def test_no_history_has_an_outcome_without_exactly_one_dispatch():
    ended = [history for history in histories() if history and history[-1] in OUTCOMES]
    assert {history[-1] for history in ended} == OUTCOMES
    assert {history.count(Status.RUNNING) for history in ended} == {1}


def test_an_unknown_call_cannot_be_sent_again():
    with pytest.raises(IllegalTransition):
        advance(Status.UNKNOWN, Event.DISPATCH)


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
    assert find_repeat(new, [Twin(earlier, acted_since=True)], now) == (Repeat(earlier) if is_replayed else None)


def test_the_rate_window_slides_and_refusals_do_not_count(database):
    start = clock.now()

    def attempt(client, second):
        now = start + timedelta(seconds=second)
        call = Call(clock.new_id("call"), "node", client, "", "t", now)
        refusal = database.read_now(lambda connection: rates.why_too_soon(connection, call, "2/minute", now))
        if not refusal:
            database.write_now(lambda connection: rates.count(connection, call, "2/minute", now))
        return refusal and refusal.message.rpartition(" in ")[2]

    attempts = [("a", 0), ("a", 30), ("a", 59), ("b", 59), ("a", 60), ("a", 61)]
    assert [attempt(*each) for each in attempts] == [None, None, "1 s.", None, None, "29 s."]
