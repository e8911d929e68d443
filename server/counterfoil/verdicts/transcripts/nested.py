"""Reads a history that the OpenAI Agents SDK has written into an assistant's message, as it can at a handoff."""

import re
from collections.abc import Sequence
from dataclasses import replace

from counterfoil.errors import Problem
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts import responses
from counterfoil.verdicts.transcripts.messages import Message, pair_results

_OPENING = "For context, here is the conversation so far"
_HISTORY = re.compile(rf"^{_OPENING}.{{0,60}}\n<CONVERSATION HISTORY>\n((?:\d+\. .*\n)++)</CONVERSATION HISTORY>", re.M)
_PLAIN_LINE = re.compile(r"(?P<role>user|assistant|system|developer)(?: \(.{0,100}?\))?: ?(?P<content>.*)")


def with_nested_history(messages: Sequence[Message]) -> list[Message]:
    """Puts each such history's messages in its place. They get negative positions, since the client sent no such list.

    The SDK puts it in place of the conversation's start. Further on, the model could have written it, so it stays text.
    """
    first_user = next((index for index, message in enumerate(messages) if message.role == "user"), len(messages))
    if not any(message.text.startswith(_OPENING) for message in messages[:first_user]):
        return list(messages)

    expanded: list[Message] = []
    for message in messages[:first_user]:
        expanded += _expand(message) if message.role == "assistant" else [message]
    expanded += messages[first_user:]
    pair_results(expanded)
    return expanded


def _expand(message: Message) -> list[Message]:
    """In Responses, the replies on either side of a history have been read into the same message."""
    items: list[JsonObject] = []
    end = 0
    for history in _HISTORY.finditer(message.text):
        before = message.text[end : history.start()].strip()
        if before:
            items.append({"role": "assistant", "content": before})
        items += map(_read_line, history[1].removesuffix("\n").split("\n"))
        end = history.end()
    if not items:
        return [message]

    try:
        nested = responses.read_messages(items, first_position=-len(items))
    except Problem:
        return [message]
    rest = replace(message, text=message.text[end:].strip())
    return [*nested, rest] if rest.text or rest.calls else nested


def _read_line(numbered: str) -> JsonObject:
    """A line is a Responses item as JSON, or a role and a text."""
    _, _, line = numbered.partition(". ")
    plain = _PLAIN_LINE.fullmatch(line)
    if plain:
        return plain.groupdict()
    item = jsontext.embedded(line)
    return item if isinstance(item, dict) else {"type": "unknown"}
