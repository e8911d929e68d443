"""What the gateway needs from a source, whatever its kind, and what a source may ask of the caller."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field

import anyio
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from counterfoil.catalog.tool import Offer
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

LARGEST_MESSAGE = 64 * 1024 * 1024
MAX_ROUNDS = 50
QUESTIONS = {"elicitation/create": "elicitation", "sampling/createMessage": "sampling", "roots/list": "roots"}
"""Each request that a source can make of a client, and the capability that the client needs for it."""
_PLAIN_FIELDS = {"content", "structuredContent", "isError", "resultType", "_meta"}

OnProgress = Callable[[float, float | None, str | None], None]
"""Takes progress, total and message. It must not block."""


class SourceFault(Exception):
    """Its text says what went wrong, in a phrase."""


class NotSent(SourceFault):
    """The source certainly did not run the call, so the call is refused and may be tried again."""


class UnsendableArguments(NotSent):
    """They fit the tool's schema, but cannot be written as a request. Trying again would not help."""


class AccountRefused(NotSent):
    """The source answered 401 to a person's key or token."""


class NoAnswer(SourceFault):
    """The call was sent and may have had its effect, so its outcome is unknown."""


class Disconnected(SourceFault):
    """The connection is of no more use. The supervisor will open another."""


class PartialListing(SourceFault):
    """These tools exist; whether others do is not known."""

    def __init__(self, reason: str, offers: list[Offer]) -> None:
        super().__init__(reason)
        self.offers = offers


class HttpResult(JsonObject):
    """A result that was an HTTP answer. It is a class so that no other kind of source can claim a status."""

    def __init__(self, status: int, **fields: object) -> None:
        super().__init__(fields)
        self.status = status


class Unanswered(Exception):
    """A source's question gets no answer. Its text says why, in a phrase."""


@dataclass(slots=True)
class Caller:
    """The client behind a request, as far as a source may reach it."""

    identity: Hashable
    """Equal for two callers only if one person is behind both: they share a session, or a request."""
    party: Hashable
    """The client and its subject, which outlast a session or a request."""
    is_legacy: bool
    capabilities: JsonObject
    log_level: str | None
    """None if it has not chosen one."""
    ask: Callable[[JsonObject], Awaitable[JsonObject]]
    """Takes questions by key, and returns their answers by key. Raises Unanswered."""
    notify: Callable[[str, JsonObject], None]
    """Takes a notification's method and params. It must not block."""
    fail: Callable[[JsonObject], None]
    """Takes a JSON-RPC error that the client can act on, and so must get as one."""

    @property
    def takes_questions(self) -> bool:
        return "elicitation" in self.capabilities or "sampling" in self.capabilities


@dataclass(frozen=True)
class SignIn:
    """Where people connect their accounts at a `per_user` source."""

    address: str
    """Where their keys and tokens are sent. If it changes, they must connect again."""
    has_oauth: bool = True
    authorization_url: str | None = None
    token_url: str | None = None
    """Both are None for an MCP server, which publishes them."""


@dataclass(frozen=True)
class Account:
    """A person's own account at a source, with a key or token that is ready to send."""

    id: str
    person: str
    address: str
    key: str = field(repr=False)
    is_oauth: bool = False


@dataclass(slots=True)
class Dispatch:
    """A call as its source gets it: under the source's own tool and parameter names."""

    name: str
    arguments: JsonObject
    meta: JsonObject = field(default_factory=dict)
    on_progress: OnProgress | None = None
    caller: Caller | None = None
    round: JsonObject = field(default_factory=dict)
    """`inputResponses` and `requestState`, after the source has asked for input."""
    last_check: Callable[[], Awaitable[None]] | None = None
    """The supervisor awaits this just before it sends. It may raise NotSent."""
    party: tuple[str, str] | None = None
    """The client and subject, for a call that has no `caller`."""
    call_id: str = ""
    key: str | None = None
    """The caller's idempotency key."""
    account: Account | None = None
    """Set exactly if the source is `per_user`."""


@dataclass(slots=True)
class Request:
    """Any MCP request to a source, such as `resources/read`."""

    method: str
    params: JsonObject
    caller: Caller | None = None
    on_progress: OnProgress | None = None


class Connection(ABC):
    """One open connection to a source. A kind of source that has only tools needs only the first two methods."""

    ended: str | None = None
    """Why the connection is of no more use, once that is known."""
    is_polled = True
    """Whether the supervisor lists the tools now and then. If not, it does so only at a reload."""
    skipped: Sequence[str] = ()
    """What the source has and cannot offer as a tool, each with the reason."""
    sign_in: SignIn | None = None
    """Set if the source is `per_user`."""

    @abstractmethod
    async def list_tools(self) -> list[Offer]:
        """All of the source's tools. Raises a SourceFault. The supervisor also uses this as its health check."""

    @abstractmethod
    async def call(self, dispatch: Dispatch) -> JsonObject:
        """Sends the call once, and never again. Returns `content`, `isError` and perhaps `structuredContent`.

        Raises NotSent if the source certainly did not run it, and otherwise NoAnswer. The supervisor times it.
        """

    def supports(self, capability: str) -> bool:
        """Whether the source has "resources", "prompts" or "completions"."""
        return False

    async def request(self, request: Request) -> JsonObject:
        """For what it `supports`. Raises the source's own MCPError, NotSent or NoAnswer."""
        raise NotSent("it has only tools")

    async def subscribe(self, uri: str) -> None:
        """Asks for updates to a resource."""
        return

    def unsubscribe(self, uri: str) -> None:
        return

    def sending_for(self, caller: Caller | None, party: Hashable) -> AbstractAsyncContextManager[object]:
        """Wraps each call. Entering it may wait, and that wait does not count towards the call's timeout."""
        return nullcontext()


def check_askable(caller: Caller | None, questions: JsonObject) -> Caller:
    """Raises Unanswered unless the caller has declared that it can answer these."""
    if caller is None:
        raise Unanswered("no client is connected to this call")
    for question in questions.values():
        capability = QUESTIONS.get(question["method"], question["method"])
        declared = caller.capabilities.get(capability)
        if declared is None:
            raise Unanswered(f"this client does not support {capability}")
        if capability != "elicitation":
            continue
        mode = question.get("params", {}).get("mode") or "form"
        if mode not in (declared or ["form"]):
            raise Unanswered(f"this client does not support {mode} elicitation")
    return caller


async def through_rounds(
    send: Callable[[JsonObject], Awaitable[JsonObject]], caller: Caller | None, responses: JsonObject | None
) -> JsonObject:
    """Sends a request, and sends it again with the caller's answers for as long as the source says `input_required`.

    `send` takes the params that differ between rounds. Raises Unanswered if the source is left waiting for an answer.
    """
    result = await send({"inputResponses": responses} if responses else {})
    for _ in range(MAX_ROUNDS):
        if result.get("resultType") != "input_required":
            return result
        params = {}
        if result.get("requestState") is not None:
            params["requestState"] = result["requestState"]
        questions = result.get("inputRequests")
        if questions:
            params["inputResponses"] = await check_askable(caller, questions).ask(questions)
        else:
            await anyio.sleep(0.1)  # It has no question, and only wants to be asked again.
        try:
            result = await send(params)
        except NotSent as fault:
            raise _unfinished(result, f"the next round could not be sent: {fault}") from None
    raise _unfinished(result, f"it was still asking after {MAX_ROUNDS} rounds")


def _unfinished(result: JsonObject, reason: str) -> Exception:
    """A source that has a question is waiting, and has done nothing. One with no question may be at work."""
    return Unanswered(reason) if result.get("inputRequests") else NoAnswer(reason)


def wire_form(model: BaseModel) -> JsonObject:
    """One of the SDK's models, as the JSON that MCP sends."""
    return model.model_dump(by_alias=True, mode="json", exclude_none=True, exclude={"result_type"})


def is_plain(result: JsonObject) -> bool:
    """Whether a tool's result has the commonest shape, which is valid in every protocol version without asking the SDK.

    That is text blocks, perhaps an object as structured content, and no null in `_meta`.
    """
    content = result.get("content")
    meta = result.get("_meta", {})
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
    """What `wire_form` would make of a plain result, without building the SDK's model."""
    fields = dict(result)
    fields.pop("resultType", None)
    fields.setdefault("isError", False)
    if b"null" not in jsontext.encode(fields):  # So it has no NaN, which is all that the copy below would change.
        return fields
    return dict(to_jsonable_python(fields, inf_nan_mode="null"))
