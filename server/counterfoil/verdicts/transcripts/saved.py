"""Reads conversations from JSON or JSON Lines, as people save them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from counterfoil.errors import Problem, suggest
from counterfoil.util import jsontext
from counterfoil.verdicts.transcripts.conversation import Conversation
from counterfoil.verdicts.transcripts.messages import read_messages, read_tools

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined with `cat` keep a BOM each


def read_conversations(text: str) -> Iterator[tuple[int, Conversation]]:
    """Yields each with the line that it starts on. A fault is a Problem that names its line."""
    loose: list[Any] = []
    for line, value in _documents(text):
        if _is_message(value):  # a file with one message a line
            _parse([value], f"line {line}")
            loose.append(value)
        elif loose:
            raise Problem("invalid_file", f"line {line}: the lines before are single messages, and this is not one.")
        else:
            several = isinstance(value, list) and value and not any(map(_is_message, value))
            for number, item in enumerate(value if several else [value], start=1):
                yield line, _parse(item, f"line {line}, conversation {number}" if several else f"line {line}")
    if loose:
        yield 1, as_conversation(loose)


def as_conversation(value: Any) -> Conversation:
    """Logs carry other keys, such as `model`. They are ignored, unless one looks like a misspelling of ours."""
    if isinstance(value, list):
        value = {"messages": value}
    if not isinstance(value, dict) or "messages" not in value:
        raise Problem("invalid_request", 'expected {"messages": [...]}, or a list of messages.')
    fields = Conversation.model_fields
    absent = [name for name in ("expect", "known", "allow", "tools") if name not in value]
    kept = {
        k: v
        for k, v in value.items()
        if v is not None and (k in fields or (len(k) < 9 and suggest(k, absent, cutoff=0.8)))
    }
    return Conversation.parse(kept, "invalid_request")


def _parse(value: Any, where: str) -> Conversation:
    try:
        conversation = as_conversation(value)
        read_messages(conversation.messages)
        read_tools(conversation.tools or [])
    except Problem as problem:
        raise Problem("invalid_file", f"{where}: {problem.message}") from None
    return conversation


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and "messages" not in value


def _documents(text: str) -> Iterator[tuple[int, Any]]:
    decoder, position, line = json.JSONDecoder(), 0, 1
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        start = space.end()
        line += text.count("\n", position, start)
        try:
            _, position = decoder.raw_decode(text, start)
            value = jsontext.loads(text[start:position])
        except json.JSONDecodeError as error:
            # A cut-off line is found to be faulty only on the next one.
            at = line if text[error.pos - error.colno + 1 :][:1] in ("{", "[", "") else error.lineno
            raise Problem("invalid_file", f"line {at}: this is not valid JSON ({error.msg}).") from None
        except (ValueError, RecursionError) as error:
            raise Problem("invalid_file", f"line {line}: this is not valid JSON ({error}).") from None
        yield line, value
        line += text.count("\n", start, position)
