import pytest

from counterfoil.sources.base import Caller, NoAnswer, NotSent, Unanswered, through_rounds

QUESTION = {"inputRequests": {"q": {"method": "elicitation/create", "params": {"message": "Sure?"}}}}


@pytest.mark.anyio
@pytest.mark.parametrize(("asked", "fault"), [(QUESTION, Unanswered), ({}, NoAnswer)])
async def test_a_source_that_is_lost_between_rounds_may_have_acted_unless_it_had_a_question(asked, fault):
    async def send(params):
        if params:
            raise NotSent("it is not running")
        return {"resultType": "input_required", "requestState": "s", **asked}

    async def answer(_):
        return {"q": {"action": "accept"}}

    with pytest.raises(fault, match="it is not running"):
        await through_rounds(send, Caller(1, 1, False, {"elicitation": {}}, None, answer, print, print), None)
