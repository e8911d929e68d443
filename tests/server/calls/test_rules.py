import pytest

from counterfoil.calls.rates import Rates
from counterfoil.calls.states import OUTCOMES, TRANSITIONS, Event, IllegalTransition, Status, advance
from counterfoil.errors import Refusal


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


def test_the_rate_window_slides_and_refusals_do_not_count():
    rates = Rates()
    for now in (0, 30):
        rates.admit("a", "t", "2/minute", now)
    with pytest.raises(Refusal, match="in 1 s"):
        rates.admit("a", "t", "2/minute", 59)
    rates.admit("b", "t", "2/minute", 59)
    rates.admit("a", "t", "2/minute", 60)
    with pytest.raises(Refusal, match="in 29 s"):
        rates.admit("a", "t", "2/minute", 61)
