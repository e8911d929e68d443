"""Fits a tool's schema to what model providers accept. The call path still validates against the whole schema."""

import copy

from counterfoil.catalog import schemas
from counterfoil.util.jsontext import JsonObject

# OpenAI and Anthropic refuse the whole request if one tool's schema has any of these at its top.
_NOT_AT_TOP = ("$schema", "$ref", "anyOf", "oneOf", "allOf", "not", "enum", "const", "if", "then", "else")


def fit_schema(schema: JsonObject) -> JsonObject:
    fitted = _as_one_object(schema)
    if any(map(_lacks_items, schemas.walk(fitted))):
        fitted = copy.deepcopy(fitted)
        for node in filter(_lacks_items, list(schemas.walk(fitted))):
            node["items"] = {}
    return fitted


def _as_one_object(schema: JsonObject) -> JsonObject:
    """It has the properties of all the alternatives, and its description says which go together."""
    fitted = {key: value for key, value in schema.items() if key not in _NOT_AT_TOP}
    fitted["type"] = "object"
    variants: dict[str, list[JsonObject]] = {}
    for branch in schemas.branches(schema, [schema]):
        for name, declared in schemas.properties(branch).items():
            if declared not in variants.setdefault(name, []):
                variants[name].append(declared)
    own = schemas.properties(schema)
    fitted["properties"] = {name: own.get(name) or _any_of(declared) for name, declared in variants.items()}

    required = _always_required(schema, schema, frozenset())
    if required:
        fitted["required"] = required
    choices = [_always_required(schema, branch, frozenset()) for branch in _alternatives(schema)]
    if choices and all(choices):
        listed = "; or ".join(", ".join(names) for names in choices)
        fitted["description"] = f"{schema.get('description') or ''} Give: {listed}.".strip()
    return fitted


def _always_required(root: JsonObject, node: object, seen: frozenset[int]) -> list[str]:
    if not isinstance(node, dict) or id(node) in seen:
        return []
    seen |= {id(node)}
    names = schemas.required(node)
    for part in (schemas.resolve(root, node.get("$ref")), *_listed(node, "allOf")):
        names += _always_required(root, part, seen)
    return list(dict.fromkeys(names))


def _alternatives(schema: JsonObject) -> list[object]:
    return _listed(schema, "oneOf") or _listed(schema, "anyOf")


def _listed(node: JsonObject, keyword: str) -> list[object]:
    value = node.get(keyword)
    return value if isinstance(value, list) else []


def _any_of(declared: list[JsonObject]) -> JsonObject:
    return declared[0] if len(declared) == 1 else {"anyOf": declared}


def _lacks_items(node: JsonObject) -> bool:
    kind = node.get("type")
    is_array = kind == "array" or (isinstance(kind, list) and "array" in kind)
    return is_array and "items" not in node
