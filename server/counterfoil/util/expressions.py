"""JMESPath in policies: checked when it is saved, and unable to raise when it runs."""

from collections.abc import Collection, Iterator
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.functions import Functions

from counterfoil.errors import suggest
from counterfoil.util.jsontext import JsonObject

# In these, only the first child starts from the top of the data.
_CHAINS = {"subexpression", "index_expression", "projection", "value_projection", "filter_projection", "pipe"}
_FUNCTIONS: JsonObject = Functions.FUNCTION_TABLE


def check_expression(text: str, roots: Collection[str] | None = None) -> str:
    """Raises ValueError for bad syntax, a bad function call, or a top-level name that is not in `roots`."""
    try:
        tree = jmespath.compile(text).parsed
    except (JMESPathError, RecursionError) as error:
        reason = str(error).partition("\n")[0].removesuffix(", for expression:").removesuffix(":")
        raise ValueError(f"this is not valid JMESPath ({reason})") from None
    for node in _nodes(tree):
        if node["type"] == "function_expression":
            _check_function(node["value"], len(node["children"]))
    if roots is None:
        return text
    for name, *_ in references(text):
        if name not in roots:
            known = ", ".join(roots)
            raise ValueError(f"there is no '{name}' to read; start from {known}, and put text in 'single quotes'")
    return text


def references(text: str) -> list[tuple[str, ...]]:
    """The dotted names that an expression reads from the top of its data."""
    return list(_references(jmespath.compile(text).parsed))


def evaluate(text: str, data: Any) -> Any:
    """None where the data has the wrong shape for the expression."""
    try:
        return jmespath.search(text, data)
    except (JMESPathError, TypeError, ValueError, OverflowError):
        return None


def holds(text: str, data: Any) -> bool:
    value = evaluate(text, data)
    return value is not None and value is not False and value not in ("", [], {})


def _check_function(name: str, given: int) -> None:
    if name not in _FUNCTIONS:
        raise ValueError(f"JMESPath has no function {name}().{suggest(name, _FUNCTIONS)}")
    signature = _FUNCTIONS[name]["signature"]
    if given < len(signature) or (given > len(signature) and not signature[-1].get("variadic")):
        raise ValueError(f"{name}() takes {len(signature)} argument(s), not {given}")


def _nodes(node: Any) -> Iterator[JsonObject]:
    if isinstance(node, dict):
        yield node
        for child in node["children"]:
            yield from _nodes(child)


def _references(node: Any) -> Iterator[tuple[str, ...]]:
    if not isinstance(node, dict) or node["type"] == "expref":
        return
    children = node["children"]
    if node["type"] == "field":
        yield (node["value"],)
    elif node["type"] == "subexpression" and all(child["type"] == "field" for child in children):
        yield tuple(child["value"] for child in children)
    else:
        for child in children[:1] if node["type"] in _CHAINS else children:
            yield from _references(child)
