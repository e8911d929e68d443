"""Reads conversations from JSON or JSON Lines, as people save them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from counterfoil.errors import Problem, suggest
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts import responses
from counterfoil.verdicts.transcripts.conversation import Conversation

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Files that were joined with `cat` keep a BOM each.
_OPTIONAL_KEYS = ("expect", "known", "allow", "tools")
_MAX_MISSPELT_KEY = 8  # A longer key is some other program's, such as `tool_calls`.


def read_conversations(text: str) -> Iterator[tuple[int, Conversation]]:
    """Yields each conversation with the line that it starts on. A fault is a Problem that names its line."""
    single_messages: list[Any] = []  # From a file with one message a line.
    for line, value in _json_values(text):
        if _is_message(value):
            _parse([value], f"line {line}")
            single_messages.append(value)
        elif single_messages:
            raise Problem("invalid_file", f"line {line}: the lines before are single messages, and this is not one.")
        elif _is_list_of_conversations(value):
            for number, item in enumerate(value, start=1):
                yield line, _parse(item, f"line {line}, conversation {number}")
        else:
            yield line, _parse(value, f"line {line}")
    if single_messages:
        yield 1, as_conversation(single_messages)


def as_conversation(value: Any) -> Conversation:
    """Logs carry other keys, such as `model`. They are ignored, but a misspelling of one of ours is an error."""
    if isinstance(value, list):
        value = {"messages": value}
    if isinstance(value, dict) and "input" in value and "messages" not in value:
        value = value | {"messages": _items_of_response(value), "system": value.get("instructions")}
    if not isinstance(value, dict) or "messages" not in value:
        raise Problem("invalid_request", 'expected {"messages": [...]}, {"input": [...]}, or a list of messages.')
    absent = [key for key in _OPTIONAL_KEYS if key not in value]

    def is_meant_for_us(key: str) -> bool:
        if key in Conversation.model_fields:
            return True
        return len(key) <= _MAX_MISSPELT_KEY and bool(suggest(key, absent, cutoff=0.8))

    fields = {key: item for key, item in value.items() if item is not None and is_meant_for_us(key)}
    return Conversation.parse(fields, "invalid_request")


def _items_of_response(value: JsonObject) -> list[Any]:
    """A request's `input`, and then the response's `output` if that was saved with it."""
    output = value.get("output") or []
    if not isinstance(output, list):
        raise Problem("invalid_request", "output must be a response's list of items.")
    return [*responses.items_of(value["input"]), *output]


def _parse(value: Any, where: str) -> Conversation:
    try:
        conversation = as_conversation(value)
        conversation.read()  # So that a faulty message is reported with its line.
    except Problem as problem:
        raise Problem("invalid_file", f"{where}: {problem.message}") from None
    return conversation


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or "messages" in value:
        return False
    kind = responses.type_of(value)
    return "role" in value or kind.endswith("_output") or kind == "compaction" or responses.is_part_of_reply(value)


def _is_list_of_conversations(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not any(map(_is_message, value))


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Each top-level JSON value, with the line that it starts on."""
    decoder = json.JSONDecoder()
    end = 0
    line = 1
    while first_character := _NOT_SPACE.search(text, end):
        start = first_character.start()
        line += text.count("\n", end, start)
        try:
            _, end = decoder.raw_decode(text, start)
            value = jsontext.loads(text[start:end])
        except json.JSONDecodeError as error:
            faulty_line = _faulty_line(text, error, line)
            raise Problem("invalid_file", f"line {faulty_line}: this is not valid JSON ({error.msg}).") from None
        except (ValueError, RecursionError) as error:
            raise Problem("invalid_file", f"line {line}: this is not valid JSON ({error}).") from None
        yield line, value
        line += text.count("\n", start, end)


def _faulty_line(text: str, error: json.JSONDecodeError, first_line: int) -> int:
    """The parser notices a cut-off line only when the next value starts, or the text ends. Then it is to blame."""
    line_start = error.pos - error.colno + 1
    if text[line_start : line_start + 1] in ("{", "[", ""):
        return first_line
    return error.lineno
