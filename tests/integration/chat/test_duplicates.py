"""A model that makes the same call twice."""

import pytest

from tests.support.chat import function, user
from tests.support.model import call, calls

PAY = call("act", to="ann")


def test_identical_calls_in_one_message_are_sent_once(chat, model):
    model.will(calls(PAY, call("act", to="bob"), *[PAY] * 8), "There.")
    answer = chat.ask("Go.")
    assert (answer.verdict, chat.gateway.sent("act")) == (("verified", None), [{"to": "ann"}, {"to": "bob"}])
    first, _, *copies = model.told()
    assert [text.startswith("[counterfoil: duplicate_call]") and text.endswith(first) for text in copies] == [True] * 8


@pytest.mark.parametrize(
    ("rounds", "sent"),
    [
        ([[PAY], [PAY]], 1),
        ([[PAY], [PAY], [PAY]], 2),
        ([[PAY, PAY], [PAY, PAY]], 2),
        ([[PAY], [PAY, PAY], [PAY], [PAY]], 2),
    ],
)
def test_a_model_that_has_read_the_warning_may_do_it_again(chat, model, rounds, sent):
    model.will(*(calls(*each) for each in rounds), "There.")
    assert chat.ask("Go.").verdict == ("verified", None)
    assert len(chat.gateway.sent("act")) == sent


def test_a_request_that_is_sent_again_does_not_act_again_but_the_user_may_ask_again(chat, model):
    for messages, sent in (([], 1), ([], 1), ([user("Pay."), {"role": "assistant", "content": "Done."}], 2)):
        model.will(calls(PAY), "Done.")
        assert chat.ask([*messages, user("Pay.")]).verdict == ("verified", None)
        assert len(chat.gateway.sent("act")) == sent


def test_a_contracts_min_and_repeat_allow_let_copies_through(chat, model):
    model.will(calls(PAY, PAY, PAY), "There.")
    assert chat.ask("Go.", {"expect": [{"tool": "act", "min": 2}]}).verdict == ("verified", None)
    assert len(chat.gateway.sent("act")) == 2
    chat.gateway.patch("act", repeat="allow")
    model.will(calls(PAY, PAY), "There.")
    chat.ask("Go on.")
    assert len(chat.gateway.sent("act")) == 4


def test_a_client_is_given_one_of_several_identical_actions(chat, model):
    model.will(calls(*[call("send_email", to="ann")] * 3, call("send_email", to="bob")))
    handed = chat.ask("Mail them.", tools=[function("send_email", to={})]).message["tool_calls"]
    assert [each["function"]["arguments"] for each in handed] == ['{"to":"ann"}', '{"to":"bob"}']
