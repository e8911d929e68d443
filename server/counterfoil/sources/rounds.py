"""Carries a request through a source's `input_required` rounds."""

from collections.abc import Awaitable, Callable

import anyio

from counterfoil.jsontext import JsonObject
from counterfoil.sources.caller import Caller, Unanswered, check_askable
from counterfoil.sources.connection import NoAnswer, NotSent

_MOST_ROUNDS = 50


async def through_rounds(
    send: Callable[[JsonObject], Awaitable[JsonObject]], caller: Caller | None, responses: JsonObject | None
) -> JsonObject:
    """`send` takes the round's own params. Raises Unanswered where the source waits for an answer."""
    result = await send({"inputResponses": responses} if responses else {})
    for _ in range(_MOST_ROUNDS):
        if result.get("resultType") != "input_required":
            return result
        params = {"requestState": state} if (state := result.get("requestState")) is not None else {}
        if questions := result.get("inputRequests"):
            params["inputResponses"] = await check_askable(caller, questions).ask(questions)
        else:
            await anyio.sleep(0.1)  # it only wants to be asked again
        try:
            result = await send(params)
        except NotSent as fault:
            raise _unfinished(result, f"the next round could not be sent: {fault}") from None
    raise _unfinished(result, f"it was still asking after {_MOST_ROUNDS} rounds")


def _unfinished(result: JsonObject, reason: str) -> Exception:
    """A source that has a question is waiting. One that only wants to be asked again may be at work."""
    return Unanswered(reason) if result.get("inputRequests") else NoAnswer(reason)
