"""The `Dialect` interface: all that the chat loop needs in order to speak one model API.

A request goes to the model in the dialect in which it arrived. Nothing is translated, so a dialect can pass on fields
that the gateway does not know.
"""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from counterfoil.chat.events import ModelOutput, ModelRequest, StreamEvent
from counterfoil.chat.request import ChatRequest, ToolChoice
from counterfoil.chat.state import Reply, Round
from counterfoil.chat.text_calls.reader import TextReader
from counterfoil.config.model import ModelConfig
from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.messages import Message, ToolDefinition

Send = Callable[[JsonObject], None]
"""Queues one chunk of a streamed reply for the client."""


@dataclass(frozen=True)
class Prompt:
    """What the loop adds to the client's request for one round."""

    hidden_rounds: Mapping[int, Sequence[Round]]
    """By the position of an earlier reply in the client's messages: the rounds that led to it, and last its own."""
    rounds: Sequence[Round]
    """The rounds of this request so far, which go after the client's messages."""
    tools: Mapping[str, ToolDefinition]
    """The gateway's tools, which go after the client's."""
    tool_choice: Any
    """From `Dialect.write_tool_choice`. It replaces the client's."""


class StreamReader(Protocol):
    """Reads one streamed reply of the model's. `feed` and `close` raise ModelError if the stream has failed."""

    def feed(self, chunk: JsonObject) -> list[StreamEvent]: ...

    def close(self) -> list[StreamEvent]:
        """The stream has ended. Returns the events that were held back."""

    def output(self) -> ModelOutput:
        """The whole reply, after `close`."""


class ReplyWriter(Protocol):
    """Writes the one reply that a client gets, however many rounds it takes."""

    sent_text: str
    """The text of all the `TextDelta` events that have been written."""

    def write(self, event: StreamEvent) -> None:
        """Sends the event, if the reply is streamed."""

    def compose(self, text: str, verdict: JsonObject, last: Round | None) -> Reply:
        """The reply as it is stored, with `last`'s reasoning and calls. `last` is None for the gateway's own text."""

    def finish(self, reply: Reply, usage: JsonObject, report: JsonObject) -> JsonObject | None:
        """Returns the reply's body, or streams what has not been sent. `report` is its `counterfoil` field."""


class Dialect(Protocol):
    # From the client.

    def read_request(self, body: JsonObject, key: str | None, subject: str | None) -> ChatRequest:
        """`key` and `subject` come from the headers. Raises `invalid_request`."""

    def read_messages(self, request: ChatRequest) -> list[Message]:
        """Not called for a request that is only forwarded. Raises `invalid_request`."""

    # To and from the model.

    def write_model_request(self, request: ChatRequest, prompt: Prompt | None, config: ModelConfig) -> ModelRequest:
        """Always asks for a stream. With no `prompt`, the request is only being forwarded."""

    def write_tool_choice(self, request: ChatRequest, choice: ToolChoice) -> Any:
        """Any JSON value, since checkpoints store it."""

    def new_stream_reader(self, text_reader: TextReader) -> StreamReader:
        """The model's text goes through `text_reader`, which takes out reasoning and calls that are written as text."""

    # To the client.

    def new_reply_writer(self, request: ChatRequest, model: str, send: Send) -> ReplyWriter:
        """`model` is the name to give until a `Started` event gives another."""

    async def forward(self, request: ChatRequest, chunks: AsyncIterator[JsonObject], send: Send) -> JsonObject | None:
        """Passes an unguarded reply on: chunk by chunk, or else put together as the body that is returned."""

    def write_error(self, problem: Problem, status: int) -> JsonObject:
        """The body of an error response, or the last chunk of a stream that has failed."""

    def write_event(self, chunk: JsonObject) -> str:
        """A chunk as a server-sent event, without the blank line that ends it."""

    keep_alive_event: str
    """Sent while a stream has nothing else to send."""
    final_event: str
    """Sent after the last chunk of a stream that has not failed. It may be empty."""
