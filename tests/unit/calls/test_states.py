import pytest

from counterfoil.outcomes.states import OUTCOMES, TRANSITIONS, Event, IllegalTransition, Status, advance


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
