"""JSON that libraries choke on.

Half of a surrogate pair is legal in JSON, and JavaScript emits one whenever it cuts a string inside an emoji.
The MCP SDK can neither parse nor write it. Arguments must reach a source unchanged, so they cross the SDK in
disguise. In a result it becomes U+FFFD, or the caller's own SDK would lose the result and its receipt.
"""

import json
import math
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any

JsonObject = dict[str, Any]

DEEPEST = 100
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
_CONTAINERS = (dict, list)
SURROGATE = re.compile("[\ud800-\udfff]")
_ANY_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_ESCAPE = re.compile(r"\\(?:ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|u(d[89a-f][0-9a-f]{2})|.)", re.IGNORECASE)
_DISGUISE = f"surrogate{secrets.token_hex(16)}"
_DISGUISED = re.compile(f"{_DISGUISE}([0-9a-fA-F]{{4}})")


def dumps(value: Any) -> str:
    return scrub_text(_ENCODER.encode(value))


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a JSON value")


def _finite(digits: str) -> float:
    if math.isinf(value := float(digits)):
        raise ValueError("a number is too large")
    return value


_DECODER = json.JSONDecoder(parse_constant=_refuse, parse_float=_finite)


def loads(text: str | bytes) -> Any:
    """Raises ValueError for anything but standard JSON that recursive code can walk."""
    if isinstance(text, bytes):
        text = text.decode(json.detect_encoding(text), "surrogatepass")
    try:
        value = _DECODER.decode(text)
        if not is_too_deep(value, text):
            return value
    except RecursionError:
        pass
    raise ValueError(f"it is nested more than {DEEPEST} levels deep")


def is_too_deep(value: Any, text: str | bytes) -> bool:
    """`text` is the value's JSON. With few brackets in it, there is no need to walk the value."""
    opened = text.count("{") + text.count("[") if isinstance(text, str) else text.count(b"{") + text.count(b"[")
    return opened > DEEPEST and _depth(value) > DEEPEST


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while level := [item for item in level if isinstance(item, _CONTAINERS)]:
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth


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


def scrub_text(text: str) -> str:
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)


def scrub(value: Any) -> Any:
    return map_strings(value, scrub_text)


def scrub_wire(data: bytes) -> bytes:
    """Serialised JSON, with lone surrogates and bytes that are not UTF-8 as U+FFFD."""
    return _replace_lone_escapes(data.decode(errors="replace"), lambda _: r"\ufffd").encode()


def disguise(value: Any) -> Any:
    return map_strings(value, lambda text: SURROGATE.sub(lambda match: f"{_DISGUISE}{ord(match[0]):x}", text))


def disguise_wire(data: bytes) -> bytes:
    if b"\\u" not in data:
        return data
    return _replace_lone_escapes(data.decode("latin-1"), lambda digits: _DISGUISE + digits).encode("latin-1")


def reveal(value: Any) -> Any:
    return map_strings(value, lambda text: _DISGUISED.sub(lambda match: chr(int(match[1], 16)), text))


def reveal_wire(data: bytes) -> bytes:
    return data.replace(_DISGUISE.encode(), b"\\u")


def _replace_lone_escapes(text: str, replacement: Callable[[str], str]) -> str:
    if not _ANY_SURROGATE_ESCAPE.search(text):
        return text
    return _ESCAPE.sub(lambda match: replacement(match[1]) if match[1] else match[0], text)
