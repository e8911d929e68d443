"""Reads a model's Responses stream."""

from collections import defaultdict
from collections.abc import Iterator

from counterfoil.chat.dialects.responses.items import awaited_items
from counterfoil.chat.dialects.wire import clean, object_at, objects_at, without
from counterfoil.chat.events import (
    TRUNCATED,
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
from counterfoil.verdicts.transcripts.messages import Message, ToolCall
from counterfoil.verdicts.transcripts.responses import NAMED_CALLS, full_name, read_messages, type_of

FINAL_EVENTS = ("response.completed", "response.incomplete")

_TEXT_EVENTS = ("response.output_text.delta", "response.refusal.delta")


class ResponseBuilder:
    """Puts a response together from its events."""

    def __init__(self) -> None:
        self.final: JsonObject = {}
        """The response of the last event. Empty until that has come."""
        self.done: dict[str, JsonObject] = {}
        """The finished items, by their index."""
        self.begun: dict[str, JsonObject] = {}
        """Each item as it began, by its index."""

    def add(self, event: JsonObject) -> None:
        """Raises ModelError if the event reports a failure."""
        kind = event.get("type")
        response = object_at(event, "response")
        if kind == "response.failed" or response.get("status") in ("failed", "cancelled"):
            raise failed_stream({"error": response.get("error") or response.get("status")})
        if kind == "error" or event.get("error"):
            raise failed_stream({"error": event.get("error") or without(event, ("type", "sequence_number"))})
        if kind == "response.output_item.done" and object_at(event, "item"):
            self.done[str(event.get("output_index", len(self.done)))] = event["item"]
        elif kind == "response.output_item.added" and object_at(event, "item"):
            self.begun[str(event.get("output_index", len(self.begun)))] = event["item"]
        elif kind in FINAL_EVENTS:
            is_whole = kind == "response.completed" and response.get("status") != "incomplete"
            self.final = without(response, ("counterfoil",)) | {"status": "completed" if is_whole else "incomplete"}

    def unstreamed(self) -> list[JsonObject]:
        """Some servers give an item only in the last event."""
        streamed = {_identity(item) for item in self.done.values()}
        return [item for item in objects_at(self.final, "output") if _identity(item) not in streamed]

    def items(self) -> list[JsonObject]:
        """Some servers leave them out of the last event."""
        return objects_at(self.final, "output") if self.unstreamed() else list(self.done.values())


class EventReader:
    """Implements `StreamReader`."""

    def __init__(self) -> None:
        self._response = ResponseBuilder()
        self._held: set[str] = set()
        self._added: dict[str, str] = {}  # The index of each item that has begun, by its identity.
        self._texts: defaultdict[str, list[str]] = defaultdict(list)

    def feed(self, chunk: JsonObject) -> list[StreamEvent]:
        self._response.add(chunk)
        if chunk.get("type") == "response.created":
            response = without(object_at(chunk, "response"), ("counterfoil",))
            return [Started(str(response.get("model") or ""), response)]
        return self._events_of_item(without(chunk, ("counterfoil",)))

    def close(self) -> list[StreamEvent]:
        if not self._response.final:
            raise incomplete_stream()
        events: list[StreamEvent] = []
        for number, item in enumerate(self._response.unstreamed()):
            index = self._added.get(_identity(item))
            chunks = list(item_events(index or f"late {number}", item))
            for chunk in chunks[-1:] if index else chunks:
                events += self._events_of_item(chunk)
        return events

    def output(self) -> ModelOutput:
        final = self._response.final
        items = [{"type": type_of(item)} | item for item in jsontext.map_strings(self._response.items(), clean)]
        is_whole = final["status"] == "completed"
        if object_at(final, "incomplete_details").get("reason") == "content_filter":
            # Asking again would not help, so the client is told.
            items = [item for item in items if item not in awaited_items(items)]
        awaited = awaited_items(items)
        messages = _read_items([item for item in items if item["type"] not in NAMED_CALLS])
        return ModelOutput(
            text="\n\n".join(message.text for message in messages if message.role == "assistant" and message.text),
            calls=[_proposed(item, position) for position, item in enumerate(items) if item["type"] in NAMED_CALLS],
            finish_reason=final["status"],
            original=Original(parts=items, extra=without(final, ("output", "tools", "instructions"))),
            provider_calls=[call for message in messages for call in message.calls],
            awaits_client=any(item["type"] not in NAMED_CALLS for item in awaited),
            usage=object_at(final, "usage"),
            fault=TRUNCATED if awaited and not is_whole else None,
        )

    def begun_calls(self) -> list[ToolCall]:
        items = (self._response.begun | self._response.done).values()
        messages = _read_items([item for item in items if type_of(item).endswith("_call") and not may_be_awaited(item)])
        return [call for message in messages for call in message.calls]

    def _events_of_item(self, chunk: JsonObject) -> list[StreamEvent]:
        item = object_at(chunk, "item")
        if "output_index" not in chunk:
            return []
        index = str(chunk["output_index"])
        if may_be_awaited(item):  # A call is passed on only once it has been checked.
            self._held.add(index)
        if index in self._held:
            return []
        if chunk.get("type") == "response.output_item.added":
            self._added[_identity(item)] = index

        text = ""
        if chunk.get("type") in _TEXT_EVENTS:
            text = str(chunk.get("delta") or "")
        elif chunk.get("type") == "response.output_item.done" and type_of(item) == "message":
            # Clients may take the text from this event alone, so what no delta had is judged too.
            whole = "".join(message.text for message in _read_items([item]))
            text = clean(whole).removeprefix(clean("".join(self._texts[index])))
        if not text:
            return [OtherDelta(chunk)]
        starts_paragraph = not self._texts[index] and any(self._texts.values())
        self._texts[index].append(text)
        return [TextDelta(f"\n\n{text}" if starts_paragraph else text, chunk)]


def may_be_awaited(item: JsonObject) -> bool:
    """Whether the client may have to answer it, or it is the output of such an item."""
    return type_of(item) in (*NAMED_CALLS, "mcp_approval_request") or bool(item.get("call_id"))


def as_events(response: JsonObject) -> list[JsonObject]:
    """A whole response, as the events that would have streamed it."""
    if response.get("error") or "output" not in response:
        return [{"type": "response.failed", "response": response}]
    events = [{"type": "response.created", "response": response | {"status": "in_progress", "output": []}}]
    for index, item in enumerate(objects_at(response, "output")):
        events += item_events(index, item)
    status = "incomplete" if response.get("status") == "incomplete" else "completed"
    return [*events, {"type": f"response.{status}", "response": response}]


def item_events(index: int | str, item: JsonObject) -> Iterator[JsonObject]:
    """Many clients read a known item's content from its deltas only."""
    place = {"output_index": index, "item_id": item.get("id") or ""}
    kind = type_of(item)
    empty: JsonObject = {}
    inner: list[JsonObject] = []
    if kind == "message":
        empty = {"content": [], "status": "in_progress"}
        for number, part in enumerate(objects_at(item, "content")):
            inner += _part_events(part, place | {"content_index": number})
    elif kind == "reasoning":
        empty = {"summary": [], "content": []} if item.get("content") else {"summary": []}
        for number, part in enumerate(objects_at(item, "summary")):
            inner += _summary_events(part, place | {"summary_index": number})
        for number, part in enumerate(objects_at(item, "content")):
            inner += _text_events("reasoning_text", "text", part, place | {"content_index": number})
    elif kind in NAMED_CALLS:
        field = "arguments" if kind == "function_call" else "input"
        empty = {field: ""}
        inner += _text_events(f"{kind}_{field}", field, item, place)

    yield {"type": "response.output_item.added", "output_index": index, "item": item | empty}
    yield from inner
    yield {"type": "response.output_item.done", "output_index": index, "item": item}


def _part_events(part: JsonObject, place: JsonObject) -> Iterator[JsonObject]:
    if part.get("type") == "refusal":
        yield {"type": "response.content_part.added", **place, "part": part | {"refusal": ""}}
        yield from _text_events("refusal", "refusal", part, place)
    else:
        yield {"type": "response.content_part.added", **place, "part": part | {"text": "", "annotations": []}}
        delta, done = _text_events("output_text", "text", part, place | {"logprobs": []})
        yield delta
        for number, annotation in enumerate(objects_at(part, "annotations")):
            fields = {"annotation_index": number, "annotation": annotation}
            yield {"type": "response.output_text.annotation.added", **place, **fields}
        yield done
    yield {"type": "response.content_part.done", **place, "part": part}


def _summary_events(part: JsonObject, place: JsonObject) -> Iterator[JsonObject]:
    yield {"type": "response.reasoning_summary_part.added", **place, "part": part | {"text": ""}}
    yield from _text_events("reasoning_summary_text", "text", part, place)
    yield {"type": "response.reasoning_summary_part.done", **place, "part": part}


def _text_events(name: str, field: str, holder: JsonObject, place: JsonObject) -> list[JsonObject]:
    text = holder.get(field) or ""
    return [
        {"type": f"response.{name}.delta", **place, "delta": text},
        {"type": f"response.{name}.done", **place, field: text},
    ]


def _proposed(item: JsonObject, position: int) -> ProposedCall:
    arguments = read_arguments(item.get("arguments"))
    if item["type"] == "custom_tool_call":
        arguments = {"input": item.get("input")}
    name = full_name(item.get("namespace"), item.get("name") or "")
    return ProposedCall(name, arguments, str(item.get("call_id") or ""), {"part": position})


def _read_items(items: list[JsonObject]) -> list[Message]:
    try:
        return read_messages(
            [{"role": "assistant"} | item if item.get("type") == "message" else item for item in items]
        )
    except Problem as problem:
        raise failed_stream(problem.message) from None


def _identity(item: JsonObject) -> str:
    return f"{item.get('type')} {item.get('call_id') or item.get('id')}"
