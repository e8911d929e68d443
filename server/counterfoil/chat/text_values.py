"""Reads a call's arguments as models write them. Nothing is ever completed or guessed."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from counterfoil.catalog import schemas, validation
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

CALL_KEYS = frozenset({"name", "arguments", "parameters", "id", "type"})
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as chat templates print them


def arguments_of(written: Any) -> JsonObject | None:
    """None unless it is one object. Relays add a "{}" before the real one, or send it twice."""
    if not isinstance(written, str):
        return {} if written is None else written if isinstance(written, dict) else None
    decoder, rest, found = json.JSONDecoder(), written.strip(), list[Any]()
    try:
        while rest and len(found) < 4:
            end = decoder.raw_decode(rest)[1]
            value, rest = jsontext.loads(rest[:end]), rest[end:].lstrip()
            value = jsontext.loads(value) if isinstance(value, str) and value else value  # encoded twice
            found.append(value)
    except (ValueError, RecursionError):
        return None
    first, *others = [value for value in found if value not in ({}, None, "")] or [{}]
    return first if isinstance(first, dict) and not rest and all(other == first for other in others) else None


def typed(values: Mapping[str, str], schema: JsonObject) -> JsonObject:
    """Qwen's XML has no quoting, so only the schema says that 007 is a string and 5 a number."""
    return {name: _typed(text, schema, name) for name, text in values.items()}


def _typed(text: str, schema: JsonObject, name: str) -> Any:
    nodes, literal = schemas.locate(schema, (name,)), _PYTHON.get(text.strip(), text)
    with suppress(ValueError, TypeError):  # validation then names the fault to the model
        if nodes and not any(schemas.allows_string(schema, node) for node in nodes):
            return jsontext.loads(literal)
        if nodes and literal == "null" and validation.fits(schema, (name,), None):
            return None
    return text
