"""A chat request in no API's format. A dialect reads it from the wire."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from counterfoil.chat.state import KeptReply
from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.contracts import Terms
from counterfoil.verdicts.transcripts.messages import ToolDefinition, invalid

MAX_LABEL = 255
LONG_REQUEST = 100_000
MANY_KEPT_REPLIES = 10


class ChatError(Problem):
    """An error of the chat endpoint whose HTTP status and type are already decided."""

    def __init__(self, code: str, message: str, status: int, kind: str, report: JsonObject | None = None) -> None:
        """`report` is the error's `counterfoil` field."""
        super().__init__(code, message)
        self.status = status
        self.kind = kind
        self.report = report


class ChatOptions(Terms):
    """The request's `counterfoil` field."""

    tools: list[str] | None = None
    """Globs over the gateway's tools. By default, `[model] tools`."""
    show_calls: bool = False
    """Report each call that the gateway makes, with its receipt."""


@dataclass(frozen=True)
class ToolChoice:
    """Whether the model may or must call a tool, and which. Many servers ignore this, so the gateway enforces it."""

    mode: Literal["unset", "auto", "none", "required", "other"] = "unset"
    """`other` is a value that only the model's server knows."""
    tool: str | None = None
    """The one tool that must be called."""
    allowed: tuple[str, ...] | None = None
    """The only tools that may be called, in every round."""

    @property
    def permitted(self) -> tuple[str, ...] | None:
        """The tools that may be called, or None if any may."""
        if self.mode == "none":
            return ()
        if self.tool:
            return (self.tool,)
        return self.allowed

    def permits(self, tool: str) -> bool:
        return self.permitted is None or tool in self.permitted


@dataclass(frozen=True)
class HttpFields:
    """What an HTTP request has besides its body."""

    key: str | None = None
    """The idempotency key."""
    subject: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    """Only those that are meant for the provider, by their names in lower case."""
    query: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ChatRequest:
    body: JsonObject
    """As the client sent it. Only its dialect looks inside."""
    http: HttpFields
    identity: JsonObject
    """Equal for a request and its retry, whether either is streamed or not."""
    options: ChatOptions
    subject: str
    """The end user, where several share one client."""
    model: str
    streams: bool
    tools: Mapping[str, ToolDefinition]
    """The client's own tools, by name."""
    tool_choice: ToolChoice
    has_provider_tools: bool
    """The model's server runs a tool itself, such as a web search, whose results the gateway never sees."""
    wants_json: bool
    """The answer must be one JSON value, so no other text may be joined to it."""
    built_in_tools: Sequence[str] = ()
    """The tools that the API defines and that are not in `tools`, whether the provider or the client runs them."""
    listed_tools: int | None = None
    """How many tools count towards `[model] max_tools` already. None if the API has no such limit."""
    references: Sequence[str] = ()
    """The ids of the earlier replies that it names and does not hold."""
    kept: Mapping[str, KeptReply] = field(default_factory=dict)
    """Those replies, and the ones before them, as far as they belong to this client and subject."""
    why_unguardable: str | None = None
    """Set if the request can only be forwarded. It is the error to give if there is anything to guard."""

    @property
    def key(self) -> str | None:
        return self.http.key or None

    @cached_property
    def identity_text(self) -> str:
        return json.dumps(self.identity, sort_keys=True)

    @property
    def is_long(self) -> bool:
        """Whether reading its messages would hold up the event loop."""
        return len(self.identity_text) >= LONG_REQUEST or len(self.kept) >= MANY_KEPT_REPLIES


def read_options(sent: JsonObject | None) -> ChatOptions:
    """Reads the `counterfoil` field, which is the same in every dialect. A null stands for the default."""
    given = {name: value for name, value in (sent or {}).items() if value is not None}
    try:
        return ChatOptions.parse(given, "invalid_request")
    except Problem as problem:
        raise invalid(f"counterfoil: {problem.message}") from None


def check_label(name: str, label: str) -> None:
    """For a subject or an idempotency key, which are stored as they are."""
    if len(label) > MAX_LABEL or not label.isprintable():
        raise invalid(f"{name} must be up to {MAX_LABEL} printable characters.")
