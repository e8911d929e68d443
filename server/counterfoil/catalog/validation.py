"""Compiles tool schemas. A `$ref` is never fetched."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

import jsonschema_rs

from counterfoil.catalog import schemas
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.paths import ParameterPath

Validator = jsonschema_rs.Validator

# Many servers write an older draft's keywords without saying so.
_OLDER_DRAFTS = ("http://json-schema.org/draft-07/schema#", "http://json-schema.org/draft-04/schema#")


def compile_schema(schema: JsonObject) -> Validator:
    """Raises ValueError if no draft can read the schema."""
    reasons = []
    for candidate in _readings(schema):
        try:
            # The mask keeps values, which may be secrets, out of messages.
            return jsonschema_rs.validator_for(candidate, validate_formats=False, offline=True, mask="the value")
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            reasons.append(str(error).partition("\n")[0])
    raise ValueError(reasons[1])


def _readings(schema: JsonObject) -> Iterator[JsonObject]:
    yield schema
    yield (readable := _readable(schema))
    yield from ({**readable, "$schema": draft} for draft in _OLDER_DRAFTS)


def faults(validator: Validator, value: Any, most: int = 5) -> list[str]:
    try:
        if validator.is_valid(value):
            return []
        return [_describe(error) for error in islice(validator.iter_errors(value), most)]
    except UnicodeEncodeError:
        return [jsontext.LONE_SURROGATE]


def fits(schema: JsonObject, path: ParameterPath, value: Any) -> bool:
    """Whether `value` is allowed for one parameter."""
    root = schemas.with_plain_references(schema)
    return accepts(root, schemas.locate(root, path), value)


def accepts(root: JsonObject, nodes: list[JsonObject], value: Any) -> bool:
    """Whether any of these parts of a schema allows `value`. The root's references must be plain."""
    shared = {keyword: root[keyword] for keyword in ("$schema", *schemas.DEFINITIONS) if keyword in root}
    return not faults(compile_schema({**shared, "anyOf": nodes}), value)


def _readable(schema: JsonObject) -> JsonObject:
    """Without what this validator cannot read and a source may well have: the source still checks it."""
    schema = copy.deepcopy(schema)
    for node in list(schemas.walk(schema)):
        if isinstance(node.get("required"), bool):  # draft 3
            del node["required"]
        if "pattern" in node:
            try:
                jsonschema_rs.validator_for({"pattern": node["pattern"]})
            except ValueError:  # another dialect of regular expressions
                del node["pattern"]
    return schema


def _describe(error: jsonschema_rs.ValidationError) -> str:
    # A choice between a model and null hides the useful error one level down.
    for branch in getattr(error.kind, "context", None) or ():
        for inner in branch:
            if len(inner.instance_path) > len(error.instance_path) or inner.kind.name == "required":
                return _describe(inner)
    where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error.instance_path)
    return f"{where[1:100]}: {error.message[:300]}" if where else error.message[:300]
