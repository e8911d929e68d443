r"""Parameter paths: `status`, `filter.status`, `items[].sku`. A backslash quotes a character: `page\.size`."""

import re
from collections.abc import Iterator
from typing import Any, Final

from counterfoil.util import jsontext

EACH: Final = None
Step = str | None
"""A property's name, or EACH for every item of an array."""
ParameterPath = tuple[Step, ...]

_SEGMENT = re.compile(r"((?:[^.\[\]\\]|\\.)+)((?:\[\])*)(?:\.(?!\Z)|\Z)", re.DOTALL)


def parse_path(text: str) -> ParameterPath:
    steps: list[Step] = []
    position = 0
    while position < len(text) or not steps:
        match = _SEGMENT.match(text, position)
        if not match:
            raise ValueError(f"{text[:100]!r} is not a path; write it like status, filter.status or items[].sku")
        steps += [re.sub(r"\\(.)", r"\1", match[1]), *[EACH] * (len(match[2]) // 2)]
        position = match.end()
    return tuple(steps)


def format_path(path: ParameterPath) -> str:
    parts = ("[]" if step is EACH else "." + re.sub(r"([.\[\]\\])", r"\\\1", step) for step in path)
    return "".join(parts).removeprefix(".")


def values_at(value: Any, path: ParameterPath) -> Iterator[Any]:
    """Errs towards finding a value: a list where one was expected, or the reverse, is no way round a check."""
    if path and isinstance(value, str):
        value = jsontext.embedded(value) or value
    if not path:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from values_at(item, path[1:] if path[0] is EACH else path)
    elif path[0] is EACH:
        yield from values_at(value, path[1:])
    elif isinstance(value, dict) and path[0] in value:
        yield from values_at(value[path[0]], path[1:])
