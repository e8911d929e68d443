"""The `Dialect` interface: all that the chat loop needs in order to speak one model API.

A request goes to the model in the dialect in which it arrived. Nothing is translated, so a dialect can pass on fields
that the gateway does not know.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from counterfoil.chat.events import ModelOutput, ModelRequest, StreamEvent
from counterfoil.chat.request import ChatRequest, HttpFields, ToolChoice
from counterfoil.chat.state import KeptReply, Reply, Round
from counterfoil.chat.text_calls.reader import TextReader
from counterfoil.config.model import ModelApi, ModelConfig
from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.messages import Message, ToolCall, ToolDefinition

Send = Callable[[JsonObject], None]
"""Queues one chunk of a streamed reply for the client."""
Keep = Callable[[Mapping[str, KeptReply]], Awaitable[None]]
"""Stores replies by their ids."""


@dataclass(frozen=True)
class Prompt:
    """What the loop adds to the client's request for one round."""

    hidden_rounds: Mapping[int, Sequence[Round]]
    """By the position of an earlier reply in the client's messages: the rounds that led to it, and last its own."""
    turn_start: int
    """The position of the user's last message."""
    rounds: Sequence[Round]
    """The rounds of this request so far, which go after the client's messages."""
    tools: Mapping[str, ToolDefinition]
    """The gateway's tools, which go after the client's."""
    tool_choice: Any
    """From `Dialect.write_tool_choice`. It replaces the client's."""


@dataclass(frozen=True)
class Outgoing:
    """What the client is to get."""

    text: str
    """All of its text, including any that has been streamed."""
    rounds: Sequence[Round]
    """The rounds before the last."""
    last: Round | None
    """None if `text` is the gateway's own account."""
    earlier_text: str = ""
    """The start of `text`, which came with calls in `rounds`."""
    drops_own_text: bool = False
    """The text of `last` is left out, because its calls do not back it."""
    is_refusal: bool = False
    """The client expects structured output, and this is not."""


class StreamReader(Protocol):
    """Reads one streamed reply of the model's. `feed` and `close` raise ModelError if the stream has failed."""

    def feed(self, chunk: JsonObject) -> list[StreamEvent]: ...

    def close(self) -> list[StreamEvent]:
        """The stream has ended. Returns the events that were held back."""

    def output(self) -> ModelOutput:
        """The whole reply, after `close`."""

    def begun_calls(self) -> list[ToolCall]:
        """Those that the provider runs itself, as far as the stream has come. For one that has failed."""


class ReplyWriter(Protocol):
    """Writes the one reply that a client gets, however many rounds it takes."""

    sent_text: str
    """The text of all the `TextDelta` events that have been written."""

    def write(self, event: StreamEvent) -> None:
        """Sends the event, if the reply is streamed."""

    def compose(self, outgoing: Outgoing, verdict: JsonObject) -> Reply:
        """The reply as it is stored."""

    def read_back(self, reply: Reply) -> list[Message]:
        """The reply as `Dialect.read_messages` will find it in a later request."""

    def to_keep(self, reply: Reply) -> Mapping[str, KeptReply]:
        """What a later request may name by id."""

    def finish(self, reply: Reply, usage: JsonObject, report: JsonObject) -> JsonObject | None:
        """Returns the reply's body, or streams what has not been sent. `report` is its `counterfoil` field."""


class EventEncoder(Protocol):
    """Writes one response's server-sent events, each with the blank line that ends it."""

    def encode(self, chunk: JsonObject) -> str: ...

    def keep_alive(self) -> str:
        """Sent while there is nothing else to send."""

    def end(self) -> str:
        """Sent after the last chunk. It may be empty."""

    def fail(self, problem: Problem, status: int) -> str:
        """Sent in place of `end`."""


class Dialect(Protocol):
    api: ModelApi

    # From the client.

    def read_request(self, body: JsonObject, http: HttpFields) -> ChatRequest:
        """Raises `invalid_request`."""

    def read_messages(self, request: ChatRequest) -> list[Message]:
        """The whole conversation, with the replies in `request.kept`. Raises `invalid_request`."""

    # To and from the model.

    def write_model_request(self, request: ChatRequest, prompt: Prompt | None, config: ModelConfig) -> ModelRequest:
        """Always asks for a stream. With no `prompt`, the request is only being forwarded."""

    def write_tool_choice(self, request: ChatRequest, choice: ToolChoice) -> Any:
        """Any JSON value, since checkpoints store it."""

    def new_stream_reader(self, text_reader: TextReader) -> StreamReader:
        """`text_reader` can take reasoning, and calls that are written as text, out of the model's text."""

    # To the client.

    def new_reply_writer(self, request: ChatRequest, model: str, send: Send) -> ReplyWriter:
        """`model` is the name to give until a `Started` event gives another."""

    async def forward(
        self, request: ChatRequest, chunks: AsyncIterator[JsonObject], send: Send, keep: Keep
    ) -> JsonObject | None:
        """Passes an unguarded reply on: chunk by chunk, or else put together as the body that is returned."""

    def write_error(self, problem: Problem, status: int) -> JsonObject:
        """The body of an error response."""

    def new_event_encoder(self) -> EventEncoder: ...
