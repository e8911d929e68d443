"""Reads a model's Chat Completions stream. Compatible servers differ in many details, all handled here."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from counterfoil.chat.dialects.base import Send
from counterfoil.chat.dialects.wire import clean, join_surrogates, object_at, objects_at
from counterfoil.chat.events import (
    MALFORMED,
    ONLY_REASONING,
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
from counterfoil.chat.text_calls.reader import TextReader
from counterfoil.errors import Problem
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.messages import ToolCall

REASONING_TEXT_FIELDS = ("reasoning_content", "reasoning")
_ECHOED_FIELDS = (*REASONING_TEXT_FIELDS, "reasoning_details", "thinking_blocks", "extra_content")
_FIELDS_FOR_CLIENT = ("refusal", "annotations")
_GROWING_FIELDS = frozenset(
    "arguments data reasoning reasoning_content refusal summary text thinking transcript".split()
)

# Finish reasons.
_ENDS_IN_CALLS = frozenset("tool_calls tool_call tool_use function_call".split())
_ENDS_WHOLE = _ENDS_IN_CALLS | frozenset("stop end_turn eos eos_token stop_sequence complete".split())
_ENDS_IN_FAILURE = frozenset("error abort aborted cancelled insufficient_system_resource network_error".split())
# Gemini's and Bedrock's reasons for a call that the provider could not read, and has left out of the reply.
_CALL_WAS_DROPPED = re.compile(r"malformed|unexpected_tool_call|too_many_tool_calls", re.IGNORECASE)


class ChunkReader:
    """Implements `StreamReader`."""

    def __init__(self, text_reader: TextReader) -> None:
        self._text_reader = text_reader
        self._choice = _Choice()
        self._model: str | None = None
        self._usage: JsonObject = {}
        self._answer: list[str] = []
        self._reasoning_in_text: list[str] = []

    def feed(self, chunk: JsonObject) -> list[StreamEvent]:
        choices = _choices_in(chunk)
        events: list[StreamEvent] = []
        model = str(chunk.get("model") or self._model or "")
        if model != self._model:
            self._model = model
            events.append(Started(model))
        if isinstance(chunk.get("usage"), dict):
            self._usage = chunk["usage"]

        for choice in choices:
            content = self._choice.add(choice)
            answer, reasoning = self._text_reader.feed(content)
            events += self._release(answer, reasoning, object_at(choice, "delta"))
        return events

    def close(self) -> list[StreamEvent]:
        if not self._choice.finish_reason:
            raise incomplete_stream()
        answer, reasoning = self._text_reader.close()
        return self._release(answer, reasoning, {})

    def begun_calls(self) -> list[ToolCall]:
        return []

    def output(self) -> ModelOutput:
        choice = self._choice
        calls = choice.calls.proposed()
        fault = None
        if not calls:  # A server that has parsed the calls itself may leave their markup in the text as well.
            calls = self._text_reader.calls
            fault = self._text_reader.fault

        original = self._original()
        text = clean("".join(self._answer) or str(original.extra.get("refusal") or ""))

        # A proxy such as OpenRouter keeps the provider's own reason beside a standard one.
        reasons = f"{choice.finish_reason} {choice.other_fields.get('native_finish_reason')}"
        if _CALL_WAS_DROPPED.search(reasons):
            fault = MALFORMED
        elif choice.finish_reason == "content_filter":  # Asking again would not help, so the client is told.
            calls = []
            fault = None
        elif (calls or fault) and choice.finish_reason.lower() not in _ENDS_WHOLE:
            fault = TRUNCATED  # A call that was cut just after its name can look whole.
        elif not (calls or fault or text.strip()):
            fault = self._why_empty(original)

        return ModelOutput(
            text=text,
            calls=calls,
            finish_reason=choice.finish_reason,
            original=original,
            usage=self._usage,
            fault=fault,
        )

    def _original(self) -> Original:
        fields = jsontext.map_strings(self._choice.message_fields, clean)
        original = Original(
            echo={name: fields[name] for name in _ECHOED_FIELDS if name in fields},
            thinking=self._choice.thinking,
            extra={name: fields[name] for name in _FIELDS_FOR_CLIENT if fields.get(name)},
        )
        reasoning = clean("".join(self._reasoning_in_text))
        if reasoning.strip():
            opener, closer = self._text_reader.reasoning_tags
            original.inline_reasoning = f"{opener}{reasoning}{closer}"
            original.extra["reasoning_content"] = reasoning.strip()
        return original

    def _release(self, answer: str, reasoning: str, delta: JsonObject) -> list[StreamEvent]:
        """Keeps what the text reader has released, and makes events of that and of the delta's own reasoning."""
        self._answer.append(answer)
        self._reasoning_in_text.append(reasoning)
        echo = {name: delta[name] for name in REASONING_TEXT_FIELDS if delta.get(name)}
        if reasoning:
            echo["reasoning_content"] = reasoning

        events: list[StreamEvent] = []
        if echo:
            events.append(OtherDelta(echo))
        if answer:
            events.append(TextDelta(answer))
        return events

    def _why_empty(self, original: Original) -> Problem | None:
        """For a reply with no text and no call. One that hit a limit or a filter is passed on with that reason."""
        reason = self._choice.finish_reason.lower()
        if reason in _ENDS_IN_CALLS:
            return MALFORMED
        has_reasoning = (
            original.thinking or original.inline_reasoning or any(map(original.echo.get, REASONING_TEXT_FIELDS))
        )
        if reason in _ENDS_WHOLE and has_reasoning:
            return ONLY_REASONING
        return None


async def forward_chunks(chunks: AsyncIterator[JsonObject], send: Send | None) -> JsonObject:
    """Gives each chunk to `send`, if there is one, and returns them all as one completion."""
    completion: JsonObject = {}
    choices: defaultdict[int, _Choice] = defaultdict(_Choice)
    is_finished = False
    held: list[JsonObject] = []
    async for chunk in chunks:
        chunk.pop("counterfoil", None)  # A provider must not be able to forge a verdict.
        for choice in _choices_in(chunk):
            index = choice.get("index")
            choices[index if isinstance(index, int) else 0].add(choice)
        completion |= {key: value for key, value in chunk.items() if value not in (None, "")}

        # A client that has seen a finish reason takes the answer for whole, but an error can still follow one.
        is_finished = bool(choices) and all(choice.finish_reason for choice in choices.values())
        held.append(chunk)
        if not is_finished:
            _flush(held, send)
    if not is_finished:
        raise incomplete_stream()
    _flush(held, send)

    whole_choices = [choices[index].as_whole(index) for index in sorted(choices)]
    return completion | {"object": "chat.completion", "choices": whole_choices}


def as_chunks(completion: JsonObject) -> list[JsonObject]:
    """A whole completion, as the one chunk that would have streamed it."""
    choices = []
    for choice in objects_at(completion, "choices"):
        message = choice.pop("message", None)
        if not isinstance(message, dict):
            continue
        for index, call in enumerate(objects_at(message, "tool_calls")):
            call["index"] = index
        choices.append(choice | {"delta": message})
    return [completion | {"object": "chat.completion.chunk", "choices": choices}]


class _Choice:
    """One choice of a reply, put together from its chunks."""

    def __init__(self) -> None:
        self.finish_reason = ""
        self.calls = _Calls()
        self.thinking: list[JsonObject] = []
        """Reasoning that came as parts of the content."""
        self.message_fields: JsonObject = {}
        """The message's fields other than its role, content and calls."""
        self.other_fields: JsonObject = {}
        """The choice's fields other than its message, such as log probabilities."""
        self._content: list[str] = []

    def add(self, choice: JsonObject) -> str:
        """Returns the new text."""
        delta = object_at(choice, "delta")
        self.finish_reason = str(choice.get("finish_reason") or self.finish_reason)
        for fragment in objects_at(delta, "tool_calls"):
            self.calls.add(fragment)
        _merge(self.message_fields, delta, skip=("role", "content", "tool_calls"))
        _merge(self.other_fields, choice, skip=("index", "delta", "finish_reason"))

        content = delta.get("content")
        parts = content if isinstance(content, list) else [content]
        text = ""
        for part in parts:
            if isinstance(part, str):
                text += part
            elif isinstance(part, dict) and part.get("type") == "thinking":
                _merge_items(self.thinking, [part])
            elif isinstance(part, dict) and isinstance(part.get("text"), str):
                text += part["text"]
        self._content.append(text)
        return text

    def as_whole(self, index: int) -> JsonObject:
        """As the provider would have sent it without streaming."""
        calls = self.calls.as_written()
        text = clean("".join(self._content))
        message: JsonObject = {"role": "assistant", "content": text, **self.message_fields}
        if not text and (calls or self.message_fields.get("refusal")):
            message["content"] = None
        if calls:
            message["tool_calls"] = calls
        return {"index": index, "message": message, "finish_reason": self.finish_reason, **self.other_fields}


@dataclass
class _PartialCall:
    index: Any
    id: str
    name: str
    is_custom: bool = False
    """Its tool takes free text, and not JSON."""
    argument_pieces: list[str] = field(default_factory=list)
    echo: JsonObject = field(default_factory=dict)

    @property
    def arguments(self) -> str:
        self.argument_pieces = [join_surrogates("".join(self.argument_pieces))]
        return self.argument_pieces[0]

    def proposed(self) -> ProposedCall:
        if self.is_custom:
            return ProposedCall(self.name, {"input": self.arguments}, self.id, self.echo | {"type": "custom"})
        return ProposedCall(self.name, read_arguments(self.arguments), self.id, self.echo)

    def as_written(self) -> JsonObject:
        if self.is_custom:
            return {
                "id": self.id,
                "type": "custom",
                "custom": {"name": self.name, "input": self.arguments},
                **self.echo,
            }
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function, **self.echo}

    @property
    def is_whole(self) -> bool:
        return self.arguments.rstrip().endswith("}") and read_arguments(self.arguments) is not None


class _Calls:
    """Joins the fragments of streamed calls. Providers misuse indexes, ids and names, so none of them decides alone."""

    def __init__(self) -> None:
        self._calls: list[_PartialCall] = []

    def add(self, fragment: JsonObject) -> None:
        function = object_at(fragment, "function") or object_at(fragment, "custom")
        index = fragment.get("index")
        call_id = str(fragment.get("id") or "")
        name = str(function.get("name") or "")

        call = self._find(index, call_id)
        if not call and not name and self._calls:
            # Under a new index, this is either the rest of a call that had no index, or a signature on its own.
            last = self._calls[-1]
            if last.index is None or not (function or call_id):
                call = last
        if not call or _starts_new_call(call, fragment, call_id, name):
            call = _PartialCall(index, call_id, name)
            self._calls.append(call)

        if name != call.name:
            call.name += name
        call.id = call.id or call_id
        call.is_custom = call.is_custom or bool(object_at(fragment, "custom"))
        arguments = function.get("input" if call.is_custom else "arguments")
        if isinstance(arguments, str):
            call.argument_pieces.append(arguments)
        elif arguments is not None:
            call.argument_pieces.append(jsontext.dumps(arguments))
        _merge(call.echo, fragment, skip=("index", "id", "type", "function", "custom"))

    def as_written(self) -> list[JsonObject]:
        """With the arguments as they came."""
        return [call.as_written() for call in self._calls]

    def proposed(self) -> list[ProposedCall]:
        """With the arguments parsed, and without calls that are empty or were only sent twice."""
        kept: list[_PartialCall] = []
        for call in self._calls:
            if kept and _is_resent(kept[-1], call):
                kept[-1].argument_pieces += call.argument_pieces
                _merge(kept[-1].echo, call.echo)
            elif call.name or call.arguments:
                kept.append(call)
        self._calls = kept
        return [call.proposed() for call in kept]

    def _find(self, index: Any, call_id: str) -> _PartialCall | None:
        """The latest call with this index and id, or else the latest with this index."""
        same_index = [call for call in self._calls if index is None or call.index == index]
        same_id = [call for call in same_index if call_id and call.id == call_id]
        candidates = same_id or same_index
        return candidates[-1] if candidates else None


def _starts_new_call(call: _PartialCall, fragment: JsonObject, call_id: str, name: str) -> bool:
    if not name or not call.name:
        return False
    if call.is_whole:
        return True
    if name != call.name:
        is_rest_of_name = not call.arguments and fragment.get("id") is None and fragment.get("index") is not None
        return not is_rest_of_name
    return bool(call_id) and call_id != call.id and not call.arguments


def _is_resent(first: _PartialCall, second: _PartialCall) -> bool:
    """Some proxies repeat a call's id and name, with a placeholder or a second copy of the arguments."""
    if first.index != second.index or first.name != second.name or second.id not in ("", first.id):
        return False
    if first.id:
        return read_arguments(first.arguments + second.arguments) is not None
    if not second.arguments:
        return True
    placeholders = [call for call in (first, second) if call.arguments.strip() == "{}"]
    return first.index is not None and len(placeholders) == 1


def _choices_in(chunk: JsonObject) -> list[JsonObject]:
    """Raises ModelError for a failure that a provider reports after its status of 200."""
    error = chunk.get("error")
    if not error and chunk.get("object") == "error":
        error = chunk
    choices = objects_at(chunk, "choices")
    for choice in choices:
        if not error and str(choice.get("finish_reason")).lower() in _ENDS_IN_FAILURE:
            error = choice.get("error") or choice["finish_reason"]
    if error:
        raise failed_stream(error)
    return choices


def _flush(held: list[JsonObject], send: Send | None) -> None:
    if send:
        for chunk in held:
            send(chunk)
    held.clear()


def _merge(whole: JsonObject, delta: JsonObject, skip: Sequence[str] = ()) -> None:
    """Merges fields that are only passed on. Known texts and all lists grow, and any other value is replaced."""
    for key, value in delta.items():
        if key in skip or value is None:
            continue
        before = whole.get(key)
        if isinstance(value, str) and isinstance(before, str) and (key in _GROWING_FIELDS or not value):
            whole[key] = before + value
        elif isinstance(value, dict):
            whole[key] = before if isinstance(before, dict) else {}
            _merge(whole[key], value)
        elif isinstance(value, list):
            whole[key] = before if isinstance(before, list) else []
            _merge_items(whole[key], value)
        else:
            whole[key] = value


def _merge_items(items: list[Any], new_items: list[Any]) -> None:
    for item in new_items:
        if items and _continues_block(items[-1], item):
            _merge(items[-1], item)
        else:
            items.append(dict(item) if isinstance(item, dict) else item)


def _continues_block(last: Any, item: Any) -> bool:
    """A block of reasoning arrives in pieces. A signature or encrypted data ends it."""
    if not isinstance(last, dict) or not isinstance(item, dict):
        return False
    if last.get("signature") or "data" in last:
        return False
    is_reasoning = str(last.get("type")).startswith(("reasoning", "thinking", "text"))
    return is_reasoning and last.get("type") == item.get("type") and last.get("index") == item.get("index")
