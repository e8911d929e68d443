"""What the gateway needs from a source, whatever its kind, and what a source may ask of the caller."""

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Protocol

import anyio
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from counterfoil.catalog.tool import Offer
from counterfoil.util.jsontext import JsonObject

QUESTIONS = {"elicitation/create": "elicitation", "sampling/createMessage": "sampling", "roots/list": "roots"}
"""Each request that a source can make of a client, and the capability that it needs."""


class Unanswered(Exception):
    """Its text says why a source's question gets no answer, in a phrase."""


@dataclass(frozen=True)
class Caller:
    identity: Hashable
    """Equal only where one person stands behind both: in one session, or one request."""
    party: Hashable
    """The client and its subject, which outlast a session or a request."""
    is_legacy: bool
    capabilities: JsonObject
    log_level: str | None
    """None if it has not chosen one."""
    ask: Callable[[JsonObject], Awaitable[JsonObject]]
    """Takes requests by key, and returns their results by key. Raises Unanswered."""
    notify: Callable[[str, JsonObject], None]
    """Takes a notification's method and params. It must not block."""
    fail: Callable[[JsonObject], None]
    """Takes a JSON-RPC error that the client can act on, and so must get as one."""

    @property
    def takes_questions(self) -> bool:
        return "elicitation" in self.capabilities or "sampling" in self.capabilities


def check_askable(caller: Caller | None, questions: JsonObject) -> Caller:
    if caller is None:
        raise Unanswered("no client is connected to this call")
    for question in questions.values():
        needed = QUESTIONS.get(question["method"], question["method"])
        if (declared := caller.capabilities.get(needed)) is None:
            raise Unanswered(f"this client does not support {needed}")
        if needed == "elicitation" and (mode := question.get("params", {}).get("mode") or "form") not in (
            declared or ["form"]
        ):
            raise Unanswered(f"this client does not support {mode} elicitation")
    return caller


LARGEST_MESSAGE = 64 * 1024 * 1024
_PLAIN_FIELDS = {"content", "structuredContent", "isError", "resultType", "_meta"}

OnProgress = Callable[[float, float | None, str | None], None]
"""Takes progress, total and message. It must not block."""


class SourceFault(Exception):
    """Its text says what went wrong, in a phrase."""


class NotSent(SourceFault):
    """The source certainly did not run the call."""


class NoAnswer(SourceFault):
    """The call was sent, and may or may not have had its effect."""


class WrongEra(NoAnswer):
    """The source seems to have put a question in a way that its connection's protocol cannot carry."""


class Disconnected(SourceFault):
    """The connection is of no more use."""


class PartialListing(SourceFault):
    """These tools exist; whether others do is not known."""

    def __init__(self, reason: str, offers: list[Offer]) -> None:
        super().__init__(reason)
        self.offers = offers


@dataclass(frozen=True)
class Dispatch:
    name: str
    arguments: JsonObject
    meta: JsonObject = field(default_factory=dict)
    on_progress: OnProgress | None = None
    caller: Caller | None = None
    round: JsonObject = field(default_factory=dict)
    """`inputResponses` and `requestState`, after the source has asked for input."""
    last_check: Callable[[], Awaitable[None]] | None = None
    """Awaited once the call's turn has come. It may raise NotSent."""
    party: tuple[str, str] | None = None
    """The client and subject, for a call with no `caller`. Without either, it counts as another client's."""


@dataclass(frozen=True)
class Ask:
    """Any request but a tool call."""

    method: str
    params: JsonObject
    caller: Caller | None = None
    on_progress: OnProgress | None = None


class Connection(Protocol):
    async def list_tools(self) -> list[Offer]:
        """All of them, or a SourceFault."""

    async def call(self, dispatch: Dispatch) -> JsonObject:
        """Sends the call once, and returns the result in its wire form. Raises NotSent or NoAnswer."""


def wire_form(model: BaseModel) -> JsonObject:
    return model.model_dump(by_alias=True, mode="json", exclude_none=True, exclude={"result_type"})


def is_plain(result: JsonObject) -> bool:
    """Whether a tool's result is of the commonest shape, which is valid in either era without asking the SDK.

    That is text blocks, perhaps an object as structured content, and no null in `_meta`.
    """
    content, meta = result.get("content"), result.get("_meta", {})
    return (
        result.keys() <= _PLAIN_FIELDS
        and result.get("resultType", "complete") == "complete"
        and isinstance(result.get("isError", False), bool)
        and isinstance(result.get("structuredContent", {}), dict)
        and isinstance(meta, dict)
        and None not in meta.values()
        and isinstance(content, list)
        and all(map(_is_plain_text, content))
    )


def _is_plain_text(block: object) -> bool:
    return (
        isinstance(block, dict)
        and len(block) == 2
        and block.get("type") == "text"
        and isinstance(block.get("text"), str)
    )


def plain_wire_form(result: JsonObject) -> JsonObject:
    """What `wire_form` would make of a plain result's model."""
    fields = {key: value for key, value in result.items() if key != "resultType"}
    fields.setdefault("isError", False)
    return dict(to_jsonable_python(fields, inf_nan_mode="null"))


def error_result(text: str) -> JsonObject:
    return {"content": [{"type": "text", "text": text}], "isError": True}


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
