"""Messages, calls and tool definitions, in no API's format. The chat loop and the judge read only these."""

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from counterfoil.errors import Problem
from counterfoil.search.tools import is_reported_search, reported_call
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

Role = Literal["system", "user", "assistant", "tool"]

# How clients start the summary that replaces a history.
_SUMMARY = re.compile(
    r"\W*(?:(?:here|this|below|the following) is an? (?:\w+ )?|previous |earlier |prior )?"
    r"(?:summary of (?:the |our )?(?:\w+ )?(?:conversation|messages|chat|history|turns)|(?:conversation|chat) summary)"
    r"|\W*(?:this session is being continued|another language model started|old tool result content cleared)"
    r"|\s*<(?:\w+_)?(?:summary|snapshot)>",
    re.IGNORECASE,
)
# How clients mark a gap in a history.
_GAP = re.compile(
    r"\b(?:conversation|context|history|messages|turns) (?:(?:was|were|has been|have been) )?"
    r"(?:compacted|summari[sz]ed|truncated|omitted)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ToolDefinition:
    """A tool that the client runs itself."""

    description: str = ""
    schema: JsonObject = field(default_factory=dict)
    document: JsonObject = field(default_factory=dict)
    """The whole definition, with the schema under `parameters`. The model has seen any id that is in it."""


@dataclass
class ToolCall:
    """A call that a client's messages report. Chat memories store these, so the fields' names must not change."""

    id: str
    name: str
    arguments: JsonObject
    result: str | None = None
    """None if no message gives it."""
    is_error: bool = False

    @property
    def is_search(self) -> bool:
        """Whether it only looked for a tool. What that finds describes actions, and is evidence of none."""
        return is_reported_search(self.name, self.result)


@dataclass
class Message:
    role: Role
    text: str
    position: int
    """Its index in the list that the client sent. Some formats put several of these messages in one item."""
    has_media: bool = False
    """It has a part that is not text, such as an image or a file."""
    calls: list[ToolCall] = field(default_factory=list)
    marks: list[str] = field(default_factory=list)
    """Signatures and ids that the provider gave to this reply, and to no other."""

    # Only for the role `tool`, which gives one call's result.
    call_id: str = ""
    is_error: bool = False
    result_of: ToolCall | None = None
    """Set by `pair_results`."""

    def add_mark(self, mark: object) -> None:
        if mark and isinstance(mark, str):
            self.marks.append(mark)

    @property
    def hides_something(self) -> bool:
        """Whether the model may have seen values that no message shows."""
        if self.has_media or _SUMMARY.match(self.text):
            return True
        if self.role == "tool":
            return not self.result_of  # Its call was cut from the history.
        return bool(_GAP.search(self.text[:2000]) or _GAP.search(self.text[-500:]))


def pair_results(messages: Sequence[Message]) -> None:
    """Gives each call its result, and an id if it has none. Every format's reader ends with this.

    A call to `call_tool` becomes a call to the tool that it names.

    Models repeat ids and leave them empty, so a result goes to the latest message that used its id, in order.
    """
    unanswered: defaultdict[str, deque[ToolCall]] = defaultdict(deque)
    for message in messages:
        for call in message.calls:
            unanswered[call.id].clear()
        for number, call in enumerate(message.calls):
            call.name, call.arguments = reported_call(call.name, call.arguments) or (call.name, call.arguments)
            unanswered[call.id].append(call)
            call.id = call.id or f"messages.{message.position}.{number}"

        if message.role == "tool" and unanswered[message.call_id]:
            call = unanswered[message.call_id].popleft()
            call.result = message.text
            call.is_error = message.is_error
            message.result_of = call


def answer_text(arguments: Sequence[JsonObject]) -> str:
    """The answer that a message gives by calling answer tools."""
    return jsontext.dumps(arguments[0] if len(arguments) == 1 else arguments)


def user_text(messages: Sequence[Message]) -> str:
    """All that people, and not the model or a tool, have written."""
    return "\n".join(message.text for message in messages if message.role in ("user", "system"))


def show_everything(messages: Sequence[Message]) -> bool:
    """Whether they show all that the model saw. If not, an id that is missing from them proves nothing."""
    return not any(message.hides_something for message in messages)


def invalid(message: str) -> Problem:
    return Problem("invalid_request", message)
