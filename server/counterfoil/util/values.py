"""Values and tool results as rules read them. To a rule, 7, 7.0 and "7" are the same."""

import re
from collections.abc import Iterator
from typing import Any

from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")


def plain(value: Any) -> str:
    """A scalar's one spelling."""
    if type(value) is int or (isinstance(value, str) and not value.endswith("0")):
        return str(value)
    text = value if isinstance(value, str) else jsontext.dumps(value)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    match = _WHOLE_NUMBER.fullmatch(text)
    return match[1] if match else text


def scalars(value: Any) -> Iterator[str]:
    """Every string and number in a value, each in its one spelling."""
    return (plain(leaf) for leaf in jsontext.leaves(value) if leaf is not None and not isinstance(leaf, bool))


def error_result(text: str) -> JsonObject:
    return {"content": [{"type": "text", "text": text}], "isError": True}


def text_of(result: JsonObject) -> str:
    """The text of a tool result's blocks, with a link as its URI."""
    blocks = (block.get("resource", block) for block in result.get("content", ()))
    return "\n".join(block.get("text") or block.get("uri", "") for block in blocks if {"text", "uri"} & block.keys())


def data_of(result: JsonObject) -> Any:
    """What a rule sees of a result: its structured content, else its text parsed as JSON, else the text."""
    if result.get("structuredContent") is not None:
        return result["structuredContent"]
    try:
        return jsontext.loads(text_of(result))
    except ValueError:
        return text_of(result)


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")
