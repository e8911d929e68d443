"""What passes between the loop and a model, in no API's format: stream events, a whole output, and errors.

A field named `echo` holds what a provider wants back unchanged, such as reasoning and its signatures. Only the dialect
that filled it looks inside.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, Field

from counterfoil.errors import Problem
from counterfoil.search.tools import Wrapper
from counterfoil.telemetry import logs
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.messages import ToolCall

MAX_ERROR_TEXT = 1000
MAX_JOINED_VALUES = 4


@dataclass(frozen=True)
class ModelRequest:
    """What a dialect asks a backend to send."""

    path: str
    """Under `[model] base_url`."""
    body: JsonObject
    as_chunks: Callable[[JsonObject], list[JsonObject]]
    """Turns a whole reply into chunks, for a server that does not stream although it was asked to."""
    optional_fields: tuple[str, ...] = ()
    """Fields of `body` that may be left out for a server that refuses them."""
    other_body: Callable[[JsonObject, str], JsonObject | None] = lambda body, error: None
    """Given a body and the text of the 400 that it got, another that the server may accept."""
    headers: Mapping[str, str] = field(default_factory=dict)
    query: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Started:
    """The model has begun to reply, so the client's stream can open."""

    model: str
    """Empty if the server has not said. The event comes again if the name changes."""
    echo: JsonObject = field(default_factory=dict)


@dataclass(frozen=True)
class TextDelta:
    """More of the answer, without reasoning or call markup."""

    text: str
    echo: JsonObject = field(default_factory=dict)


@dataclass(frozen=True)
class OtherDelta:
    """More of the reply that is neither answer nor call, such as reasoning. It is passed on unread."""

    echo: JsonObject


@dataclass(frozen=True)
class CallMade:
    """The gateway has made a call, and the client asked to be told (`show_calls`)."""

    report: JsonObject


StreamEvent = Started | TextDelta | OtherDelta | CallMade


@dataclass(frozen=True)
class ProposedCall:
    """A call as the model wrote it."""

    name: str
    arguments: JsonObject | None
    """None if they are not one JSON object."""
    id: str = ""
    """The model's own id, which may be empty or repeated."""
    echo: JsonObject = field(default_factory=dict)
    wrapper: Wrapper | None = None
    """Set once planning has taken `name` and `arguments` out of a call to `call_tool`."""

    @property
    def written_name(self) -> str:
        return self.wrapper.name if self.wrapper else self.name


class Original(BaseModel):
    """What a reply holds besides its text and calls. Only the dialect reads it. It is stored, so keep the names."""

    # For an API whose reply is one message with fields.
    echo: JsonObject = Field(default_factory=dict)
    thinking: list[JsonObject] = Field(default_factory=list)
    """Reasoning that came as parts of the content."""
    inline_reasoning: str = ""
    """Reasoning that came in the text, with its tags."""

    # For an API whose reply is a list of blocks or items.
    parts: list[JsonObject] = Field(default_factory=list)

    extra: JsonObject = Field(default_factory=dict)
    """Fields that the client gets, and the provider does not want back."""


@dataclass(frozen=True)
class ModelOutput:
    """One whole reply of the model's."""

    text: str
    """Without reasoning or call markup."""
    calls: list[ProposedCall]
    finish_reason: str
    """As the provider gave it."""
    original: Original
    provider_calls: list[ToolCall] = field(default_factory=list)
    """Calls to built-in tools, which the gateway cannot check. One that the provider has run has its result."""
    awaits_client: bool = False
    """The client must send another request although `calls` is empty: it has a built-in tool to run, say."""
    usage: JsonObject = field(default_factory=dict)
    """Token counts, under the provider's names."""
    fault: Problem | None = None
    """Why none of its calls may run. It is one of the faults below."""


# Faults in a reply that did arrive whole. The model is told the message, and asked again.
TRUNCATED = Problem(
    "truncated", "Your output was cut off inside its tool calls, so none was run. Send them again, shorter."
)
MALFORMED = Problem(
    "malformed_call", "A tool call could not be read, so none was run. Send it again, exactly in the format."
)
ONLY_REASONING = Problem(
    "malformed_call",
    "Your reply ended inside or just after your reasoning, where no call is run and the user reads nothing. "
    "Close the reasoning, then write your answer or any call that is still needed.",
)
INVENTED_RESULT = Problem(
    "malformed_call",
    "You wrote a tool's result yourself, so it was discarded with all that followed it. "
    "Call the tool and wait for its result, or answer from the results that you were given.",
)


class ModelError(Problem):
    """The model gave no whole reply. Nothing in it may be run, or shown as an answer."""

    def __init__(
        self, code: str, message: str, status: int = 502, headers: Mapping[str, str] | None = None, body: Any = None
    ) -> None:
        """`headers` are those that tell a client when to retry. `body` is the provider's error, masked."""
        super().__init__(code, message)
        self.status = status
        self.headers = headers or {}
        self.body = body
        self.provider_calls: list[ToolCall] = []
        """The calls that the provider had begun to run itself in that reply. The loop sets this."""


def incomplete_stream() -> ModelError:
    return ModelError("incomplete_stream", "The model's reply ended before it was finished.")


def failed_stream(error: Any, status: int = 502) -> ModelError:
    """For a failure that a provider reports after its status of 200."""
    message = f"The model failed in the middle of its reply: {error_message(error)}"
    return ModelError("provider_error", message, status, body=jsontext.map_strings(error, logs.masked))


def error_message(error: Any) -> str:
    """The text of a provider's error, however deeply it is wrapped."""
    while error and isinstance(error, dict | list):
        if isinstance(error, list):
            inner = error[0]
        else:
            inner = error.get("error") or error.get("message") or error.get("detail")
        error = inner or jsontext.dumps(error)
    return str(error)[:MAX_ERROR_TEXT]


def read_arguments(written: Any) -> JsonObject | None:
    """A call's arguments, or None unless they are one object. Nothing is ever completed or guessed."""
    if written is None:
        return {}
    if isinstance(written, dict):
        return written
    if not isinstance(written, str):
        return None
    try:
        values = _joined_json_values(written)
    except (ValueError, RecursionError):
        return None

    # Some proxies put a "{}" before the real object, or send it twice.
    values = [value for value in values if value not in ({}, None, "")]
    if not values:
        return {}
    first = values[0]
    if isinstance(first, dict) and all(value == first for value in values):
        return first
    return None


def _joined_json_values(text: str) -> list[Any]:
    """Parses JSON values that follow each other. Raises ValueError for anything else."""
    decoder = json.JSONDecoder()
    values: list[Any] = []
    rest = text.strip()
    while rest:
        if len(values) == MAX_JOINED_VALUES:
            raise ValueError("there are too many values")
        _, end = decoder.raw_decode(rest)
        value = jsontext.loads(rest[:end])
        if value and isinstance(value, str):  # It was encoded twice.
            value = jsontext.loads(value)
        values.append(value)
        rest = rest[end:].lstrip()
    return values
