"""Reading, writing and walking JSON.

JSON can spell half of a surrogate pair, which is not a character, and which neither the MCP SDK nor a database takes.
JavaScript writes one whenever it cuts a string inside an emoji. A request that has one is refused. In a source's result
it becomes U+FFFD, because the action has happened by then, and its caller must still get the result and the receipt.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

JsonObject = dict[str, Any]

DEEPEST = 100
SURROGATE = re.compile("[\ud800-\udfff]")
LONE_SURROGATE = "a string has a lone surrogate, which is half of a character such as an emoji"

_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# Matches each escape whole, so that `\\ud800` is not taken for one. Only a lone surrogate fills the group.
_ESCAPE = re.compile(r"\\(?:ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2})|.)", re.IGNORECASE)


def dumps(value: Any) -> str:
    return scrub_text(_ENCODER.encode(value))


def encode(value: Any) -> bytes:
    """Like `dumps`, in UTF-8 and ten times as fast. It writes NaN as null, and spells some other floats differently."""
    try:
        return msgspec.json.encode(value)
    except (TypeError, UnicodeEncodeError):  # A subclass of str, or a lone surrogate.
        return dumps(value).encode()


def _refuse_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not a JSON value")


def _finite_float(digits: str) -> float:
    value = float(digits)
    if math.isinf(value):
        raise ValueError("a number is too large")
    return value


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant, parse_float=_finite_float)


def loads(text: str) -> Any:
    """Raises ValueError for anything but standard JSON that is shallow enough for recursive code to walk."""
    try:
        value = _decode(text)
        if not is_too_deep(value, text):
            return value
    except RecursionError:
        pass
    raise ValueError(f"it is nested more than {DEEPEST} levels deep")


def _decode(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except ValueError:
        return _DECODER.decode(text)  # It takes a lone surrogate, and its errors name the line.


def loads_input(data: bytes) -> Any:
    """For what a client sends. Also raises ValueError for bytes that are not UTF-8, and for a lone surrogate."""
    text = data.decode("utf-8-sig")
    if escapes_lone_surrogate(text):
        raise ValueError(LONE_SURROGATE)
    return loads(text)


def is_too_deep(value: Any, text: str | bytes) -> bool:
    """`text` is the value's JSON. With few brackets in it, there is no need to walk the value."""
    opened = text.count("{") + text.count("[") if isinstance(text, str) else text.count(b"{") + text.count(b"[")
    return opened > DEEPEST and _depth(value) > DEEPEST


def _depth(value: Any) -> int:
    depth = 0
    level = [value]
    while True:
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return depth
        depth += 1
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)


def embedded(text: str) -> JsonObject | list[Any] | None:
    """The object or array that a string spells out, if it does."""
    if text.lstrip()[:1] not in ("{", "["):
        return None
    try:
        value: JsonObject | list[Any] = loads(text)
    except ValueError:
        return None
    return value


def leaves(value: Any) -> Iterator[Any]:
    """Every string, number, boolean and null in a value, in no set order."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            pending.extend(item.values())
        elif isinstance(item, list):
            pending.extend(item)
        else:
            yield item


def is_finite(value: Any) -> bool:
    return all(math.isfinite(leaf) for leaf in leaves(value) if isinstance(leaf, float))


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy with every string changed, keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value


def escapes_lone_surrogate(text: str) -> bool:
    """Whether JSON text spells one."""
    return bool(_SURROGATE_ESCAPE.search(text)) and any(match[1] for match in _ESCAPE.finditer(text))


def scrub_text(text: str) -> str:
    """Replaces lone surrogates with U+FFFD."""
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)


def scrub(value: Any) -> Any:
    return map_strings(value, scrub_text)


def scrub_wire(data: bytes) -> bytes:
    """A source's JSON, with lone surrogates and bytes that are not UTF-8 replaced with U+FFFD."""
    text = data.decode(errors="replace")
    if _SURROGATE_ESCAPE.search(text):
        text = _ESCAPE.sub(lambda match: r"\ufffd" if match[1] else match[0], text)
    return text.encode()
