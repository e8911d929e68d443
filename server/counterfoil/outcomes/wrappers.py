"""Gets at the value inside a result, which SDKs and clients wrap and spell in many ways."""

import ast
import re
from typing import Any

from counterfoil.util import jsontext

_WRAPPERS = frozenset({"result", "content", "response", "output", "body", "text"})
_FENCED = re.compile(r"```\w*\n(.*)\n```", re.DOTALL)
_LONGEST_LITERAL = 10_000


def unwrapped(part: Any) -> Any:
    """SDKs and clients wrap a result in many ways: as JSON text, in a field such as `result`, or in a text block."""
    for _ in range(5):
        if isinstance(part, str):
            inner = parsed(part)
        elif isinstance(part, dict) and len(part) == 1 and part.keys() <= _WRAPPERS:
            [inner] = part.values()
        elif isinstance(part, list) and len(part) == 1 and isinstance(part[0], dict) and part[0].get("type") == "text":
            inner = part[0].get("text")
        else:
            break
        if inner is None:
            break
        part = inner
    return part


def parsed(text: str) -> Any:
    """The value that a text spells in JSON, or as Python prints it. None if it is prose."""
    text = text.strip()
    fenced = _FENCED.fullmatch(text)
    if fenced:
        text = fenced[1].strip()
    if text in ("false", "False"):
        return False
    if text[:1] not in ("{", "[", '"'):
        return None
    try:
        return jsontext.loads(text)
    except ValueError:
        return python_literal(text)


def python_literal(text: str) -> Any:
    """What `str()` of a dict or a list spells, as JSON data; or None."""
    if len(text) > _LONGEST_LITERAL:
        return None
    try:
        return jsontext.loads(jsontext.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
