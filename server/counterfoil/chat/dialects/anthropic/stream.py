"""Reads a model's Messages stream."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from typing import Any

from counterfoil.chat.dialects.base import Send
from counterfoil.chat.dialects.wire import clean, object_at, objects_at, without
from counterfoil.chat.events import (
    MALFORMED,
    TRUNCATED,
    ModelError,
    ModelOutput,
    Original,
    OtherDelta,
    ProposedCall,
    Started,
    StreamEvent,
    TextDelta,
    failed_stream,
    incomplete_stream,
    read_arguments,
)
from counterfoil.errors import Problem
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.anthropic import CALL_BLOCKS, read_messages
from counterfoil.verdicts.transcripts.messages import ToolCall

STOP_FIELDS = ("stop_reason", "stop_sequence", "stop_details", "container")
"""The fields of a message that its `message_delta` event sets."""

_ENDS_WHOLE = ("end_turn", "tool_use", "stop_sequence", "pause_turn")
_STATUS_OF_ERROR = {"overloaded_error": 529, "rate_limit_error": 429, "invalid_request_error": 400}


class MessageBuilder:
    """Puts a message together from its events."""

    def __init__(self) -> None:
        self.start: JsonObject = {}
        """The message of `message_start`."""
        self.end: JsonObject = {}
        """The `message_delta` event."""
        self._blocks: dict[Any, JsonObject] = {}
        self._pieces: defaultdict[Any, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))

    def add(self, event: JsonObject) -> None:
        """Raises ModelError if the event reports a failure."""
        if event.get("error") or event.get("type") == "error":
            raise _failure(event)
        index = str(event.get("index"))
        match event.get("type"):
            case "message_start":
                self.start = without(object_at(event, "message"), ("counterfoil",)) | {"content": []}
            case "content_block_start":
                self._blocks[index] = {"type": "text"} | object_at(event, "content_block")
                self._pieces.pop(index, None)
            case "content_block_delta" if index in self._blocks:
                self._add_delta(index, object_at(event, "delta"))
            case "message_delta":
                self.end = without(event, ("counterfoil",)) | {"delta": self.delta | object_at(event, "delta")}

    @property
    def delta(self) -> JsonObject:
        return object_at(self.end, "delta")

    @property
    def stop_reason(self) -> str:
        return str(self.delta.get("stop_reason") or "")

    def block_of(self, event: JsonObject) -> JsonObject:
        """As its `content_block_start` had it. Empty for an event that belongs to no block."""
        return self._blocks.get(str(event.get("index")), {})

    def blocks(self) -> list[tuple[JsonObject, bool]]:
        """Each block, and whether its input, if it has any, is one whole object."""
        return [self._whole_block(index) for index in self._blocks]

    def _add_delta(self, index: str, delta: JsonObject) -> None:
        block = self._blocks[index]
        for name, value in without(delta, ("type",)).items():
            if name == "citation":
                block["citations"] = [*objects_at(block, "citations"), value]
            elif isinstance(value, str):
                self._pieces[index][name].append(value)
            elif name != "estimated_tokens":
                block[name] = value

    def _whole_block(self, index: str) -> tuple[JsonObject, bool]:
        block = dict(self._blocks[index])
        texts = {name: clean("".join(pieces)) for name, pieces in self._pieces[index].items()}
        written = texts.pop("partial_json", "")
        for name, text in texts.items():
            block[name] = str(block.get(name) or "") + text
        if block["type"] not in CALL_BLOCKS:
            return block, True
        arguments = read_arguments(written or block.get("input"))
        return block | {"input": arguments or {}}, arguments is not None


class EventReader:
    """Implements `StreamReader`."""

    def __init__(self) -> None:
        self._message = MessageBuilder()

    def feed(self, chunk: JsonObject) -> list[StreamEvent]:
        return [event for each in _spread(chunk) for event in self._read(each)]

    def close(self) -> list[StreamEvent]:
        if not self._message.stop_reason:
            raise incomplete_stream()
        return []

    def output(self) -> ModelOutput:
        message = self._message
        found = message.blocks()
        if message.stop_reason == "refusal":  # Asking again would not help, so the client is told.
            found = [(block, is_whole) for block, is_whole in found if block["type"] != "tool_use"]
        blocks = [block for block, _ in found]
        calls = [
            ProposedCall(
                name=str(block.get("name") or ""),
                arguments=block["input"] if is_whole else None,
                id=str(block.get("id") or ""),
                echo={"part": position},
            )
            for position, (block, is_whole) in enumerate(found)
            if is_checked_call(block)
        ]
        others = [block for block in blocks if not is_checked_call(block)]
        text, provider_calls = _read_blocks(others)
        has_unchecked_call = any(block["type"] == "tool_use" for block in others)
        return ModelOutput(
            text=text,
            calls=calls,
            finish_reason=message.stop_reason,
            original=Original(parts=blocks, extra={"start": message.start, "end": message.end}),
            provider_calls=provider_calls,
            awaits_client=has_unchecked_call or message.stop_reason == "pause_turn",
            usage=usage_of(message.start, message.end),
            fault=_fault(message.stop_reason, has_calls=bool(calls) or has_unchecked_call),
        )

    def begun_calls(self) -> list[ToolCall]:
        _, calls = _read_blocks([block for block, _ in self._message.blocks() if block["type"] != "tool_use"])
        return calls

    def _read(self, chunk: JsonObject) -> list[StreamEvent]:
        self._message.add(chunk)
        chunk = without(chunk, ("counterfoil",))
        if chunk.get("type") == "message_start":
            return [Started(str(self._message.start.get("model") or ""), self._message.start)]
        block = self._message.block_of(chunk)
        if not block or block["type"] == "tool_use":  # A call is passed on only once it has been checked.
            return []
        text = (object_at(chunk, "delta") or object_at(chunk, "content_block")).get("text")
        if block["type"] == "text" and text:
            return [TextDelta(str(text), chunk)]
        return [OtherDelta(chunk)]


def is_checked_call(block: JsonObject) -> bool:
    """A request does not list the tools of a toolset, so there is nothing to check their calls against."""
    return block["type"] == "tool_use" and not block.get("toolset_name")


async def forward_events(events: AsyncIterator[JsonObject], send: Send | None) -> JsonObject:
    """Gives each event to `send`, if there is one, and returns them all as one message."""
    message = MessageBuilder()
    async for event in (each async for sent in events for each in _spread(sent)):
        message.add(event)
        if send and event.get("type") == "message_start":
            send(without(event, ("counterfoil",)) | {"message": message.start})
        elif send and event.get("type") not in ("message_delta", "message_stop"):  # An error can still follow these.
            send(without(event, ("counterfoil",)))  # A provider must not be able to forge a verdict.
    if not message.stop_reason:
        raise incomplete_stream()
    if send:
        send(message.end)
        send({"type": "message_stop"})
    return whole_message(message.start, [block for block, _ in message.blocks()], message.end)


def whole_message(start: JsonObject, blocks: list[JsonObject], end: JsonObject) -> JsonObject:
    """As the provider would have sent it without streaming."""
    ending = object_at(end, "delta") | without(end, ("type", "delta"))
    return start | ending | {"content": blocks, "usage": usage_of(start, end)}


def usage_of(start: JsonObject, end: JsonObject) -> JsonObject:
    final = {name: count for name, count in object_at(end, "usage").items() if count is not None}
    return {"input_tokens": 0, "output_tokens": 0} | object_at(start, "usage") | final


def as_events(message: JsonObject) -> list[JsonObject]:
    """A whole message, as the events that would have streamed it."""
    if message.get("error"):
        return [message]
    start: JsonObject = message | {"content": [], "stop_reason": None}
    events = [{"type": "message_start", "message": start}]
    for index, block in enumerate(objects_at(message, "content")):
        events += block_events(index, block)
    delta = {name: message[name] for name in STOP_FIELDS if name in message}
    return [*events, {"type": "message_delta", "delta": delta, "usage": usage_of(message, {})}]


def block_events(index: int, block: JsonObject) -> Iterator[JsonObject]:
    """Clients read a known block's content from its deltas only."""
    empty: JsonObject = {}
    deltas: list[JsonObject] = []
    if block.get("type") == "text":
        empty = {"text": "", "citations": []} if block.get("citations") else {"text": ""}
        deltas = [{"type": "citations_delta", "citation": each} for each in objects_at(block, "citations")]
        deltas.append({"type": "text_delta", "text": block.get("text") or ""})
    elif block.get("type") == "thinking":
        empty = {"thinking": "", "signature": ""}
        deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty if block.get(name)]
    elif block.get("type") in CALL_BLOCKS:
        empty = {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": jsontext.dumps(block.get("input") or {})}]
    elif block.get("type") == "compaction":
        content: JsonObject = {name: block[name] for name in ("content", "encrypted_content") if name in block}
        empty = dict.fromkeys(content)
        deltas = [{"type": "compaction_delta", **content}]

    yield {"type": "content_block_start", "index": index, "content_block": block | empty}
    yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": index}


def _spread(event: JsonObject) -> list[JsonObject]:
    """`message_start` may hold blocks already, or the whole message. They are given as events of their own."""
    message = object_at(event, "message")
    if event.get("type") != "message_start" or not message.get("content"):
        return [event]
    events = as_events(message)
    return events if message.get("stop_reason") else events[:-1]


def _read_blocks(blocks: list[JsonObject]) -> tuple[str, list[ToolCall]]:
    """Their text and their calls. After a pause, a result can come without its call, and then has no name."""
    try:
        messages = read_messages([{"role": "assistant", "content": blocks}])
    except Problem as problem:
        raise failed_stream(problem.message) from None
    text = "\n\n".join(message.text for message in messages if message.role == "assistant" and message.text)
    calls = [call for message in messages for call in message.calls]
    late = [message for message in messages if message.role == "tool" and not message.result_of]
    calls += [ToolCall(message.call_id, "", {}, message.text, message.is_error) for message in late]
    return text, calls


def _fault(stop_reason: str, *, has_calls: bool) -> Problem | None:
    if has_calls and stop_reason not in _ENDS_WHOLE:
        return TRUNCATED
    if not has_calls and stop_reason == "tool_use":
        return MALFORMED
    return None


def _failure(event: JsonObject) -> ModelError:
    error = object_at(event, "error")
    return failed_stream(event, _STATUS_OF_ERROR.get(str(error.get("type")), 502))
