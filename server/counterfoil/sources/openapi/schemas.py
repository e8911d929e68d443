"""Turns a document's schemas into JSON Schema 2020-12, for what a caller sends.

Real documents are full of mistakes, and the API checks each request itself. So only keywords that are well formed are
kept, and in doubt a schema allows more.
"""

import math
import re
import warnings
from collections import deque
from typing import Any

from counterfoil.catalog.schemas import walk
from counterfoil.config.documents import list_at, object_at
from counterfoil.sources.openapi.document import Document, Unservable
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

MAX_INLINE_SIZE = 4000
MAX_INLINE_DEPTH = 6
MAX_DEFINITIONS_SIZE = 100_000
"""For one tool, in characters. In some APIs every type leads to every other."""

_TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
_TEXTS = ("description", "format", "contentMediaType", "contentEncoding")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_DEFINITION = "#/$defs/"


class SchemaConverter:
    """Converts each referenced schema once. A small one is written in place, and any other goes into `$defs`."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._converted: dict[str, JsonObject] = {}
        self._is_small: dict[str, bool] = {}
        self._converting: list[str] = []
        self._names: dict[str, str] = {}
        self._references: dict[str, str] = {}

    def convert(self, node: Any) -> JsonObject:
        if not isinstance(node, dict):
            return {}
        schema = _plain_keywords(node) | self._subschemas(node)
        if isinstance(node.get("$ref"), str):
            target = self._refer_to(node["$ref"])
            has_only_notes = schema.keys() <= {"description", "default"}
            schema = target | schema if has_only_notes else schema | {"allOf": [target, *schema.get("allOf", ())]}
        if list(schema.keys() - {"description", "default"}) == ["allOf"] and len(schema["allOf"]) == 1:
            schema = schema.pop("allOf")[0] | schema
        if node.get("nullable") is True or node.get("x-nullable") is True:
            return _or_null(schema)
        return schema

    def with_definitions(self, schema: JsonObject) -> JsonObject:
        """A tool's whole schema. Beyond the size limit, the definitions that are farthest away allow anything."""
        definitions: JsonObject = {}
        size = 0
        pending = deque([schema])
        while pending:
            for name in _names_in(pending.popleft()):
                if name in definitions:
                    continue
                definition = self._convert_target(self._references[name])
                size += len(jsontext.dumps(definition))
                definitions[name] = definition if size <= MAX_DEFINITIONS_SIZE else {}
                pending.append(definitions[name])
        _cut_endless_references(definitions)
        return schema | {"$defs": definitions} if definitions else schema

    def is_read_only(self, node: Any) -> bool:
        try:
            return self._document.resolve(node).get("readOnly") is True
        except Unservable:
            return False

    def _subschemas(self, node: JsonObject) -> JsonObject:
        schema: JsonObject = {}
        properties = object_at(node, "properties")
        written = {name: self.convert(child) for name, child in properties.items() if not self.is_read_only(child)}
        if written:
            schema["properties"] = written
        # A property that only the API writes is required only in its answers.
        required = [name for name in required_in(node) if name in written or not self._is_only_read(node, name)]
        if required:
            schema["required"] = required

        extra = node.get("additionalProperties")
        if isinstance(extra, dict):
            schema["additionalProperties"] = self.convert(extra)
        elif isinstance(extra, bool) and "patternProperties" not in node and written.keys() == properties.keys():
            schema["additionalProperties"] = extra
        if isinstance(node.get("items"), dict) and "prefixItems" not in node:
            schema["items"] = self.convert(node["items"])

        # The branches of a `oneOf` often overlap, and then it would refuse a valid value.
        alternatives = list_at(node, "oneOf") or list_at(node, "anyOf")
        if alternatives:
            schema["anyOf"] = [self.convert(branch) for branch in alternatives]
        parts = [self.convert(part) for part in list_at(node, "allOf")]
        if len(parts) > 1 or written:  # One part must not forbid the properties of another.
            parts = [{k: v for k, v in part.items() if k != "additionalProperties" or v is not False} for part in parts]
        if any(parts):
            schema["allOf"] = [part for part in parts if part]
        return schema

    def _is_only_read(self, node: JsonObject, name: str) -> bool:
        try:
            properties, _, _ = object_shape(self._document, node)
        except Unservable:
            return False
        return self.is_read_only(properties.get(name))

    def _refer_to(self, reference: str) -> JsonObject:
        if self._document.target(reference) is None:
            return {}
        may_inline = reference not in self._converting and len(self._converting) < MAX_INLINE_DEPTH
        if may_inline or reference in self._converted:
            target = self._convert_target(reference)
            if self._is_small[reference]:
                return target
        if reference not in self._names:
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", reference.rpartition("/")[2])[:60]
            name = f"{name}_{len(self._names)}" if name in self._references or not name else name
            self._names[reference] = name
            self._references[name] = reference
        return {"$ref": _DEFINITION + self._names[reference]}

    def _convert_target(self, reference: str) -> JsonObject:
        if reference not in self._converted:
            self._converting.append(reference)
            try:
                converted = self.convert(self._document.target(reference))
            finally:
                self._converting.pop()
            self._converted[reference] = converted
            self._is_small[reference] = not _names_in(converted) and len(jsontext.dumps(converted)) <= MAX_INLINE_SIZE
        return self._converted[reference]


def object_shape(document: Document, node: Any, depth: int = 0) -> tuple[JsonObject, list[str], bool]:
    """An object's properties, with those of its `allOf`; the required ones; and whether it says that it takes more.

    There are none if it is not an object, or is one of several shapes.
    """
    schema = document.resolve(node)
    properties = dict(object_at(schema, "properties"))
    required = required_in(schema)
    takes_more = schema.get("additionalProperties") not in (None, False)

    parts = list_at(schema, "allOf")
    branches = [document.resolve(each) for each in list_at(schema, "oneOf") or list_at(schema, "anyOf")]
    shapes = [each for each in branches if each.keys() - {"required", "description"} and each.get("type") != "null"]
    if len(shapes) > 1 or depth > MAX_INLINE_DEPTH * 2:
        return {}, [], False
    for part in (*parts, *shapes):
        more_properties, more_required, part_takes_more = object_shape(document, part, depth + 1)
        if not more_properties and document.resolve(part).keys() & {"oneOf", "anyOf"}:
            return {}, [], False
        for name, child in more_properties.items():
            properties[name] = {"allOf": [child, properties[name]]} if name in properties else child
        required += more_required
        takes_more = takes_more or part_takes_more
    return properties, list(dict.fromkeys(required)), takes_more


def required_in(node: JsonObject) -> list[str]:
    return list(dict.fromkeys(name for name in list_at(node, "required") if isinstance(name, str)))


def _plain_keywords(node: JsonObject) -> JsonObject:
    schema: JsonObject = {}
    declared = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    types = ["string" if name == "file" else name for name in declared]
    if types and all(name in _TYPES for name in types):
        schema["type"] = types[0] if len(types) == 1 else list(dict.fromkeys(types))
    schema |= {name: node[name].strip() for name in _TEXTS if isinstance(node.get(name), str) and node[name].strip()}
    schema |= {name: node[name] for name in _COUNTS if type(node.get(name)) is int and 0 <= node[name] < 2**31}

    for bound, exclusive in _BOUNDS.items():
        if _is_number(node.get(exclusive)):
            schema[exclusive] = node[exclusive]
        if _is_number(node.get(bound)):
            schema[exclusive if node.get(exclusive) is True else bound] = node[bound]  # Before 3.1, it is a flag.
    if _is_pattern(node.get("pattern")):
        schema["pattern"] = node["pattern"]

    choices = [node["const"]] if "const" in node else list_at(node, "enum")
    if choices and jsontext.is_finite(choices) and all(_has_type(choice, types) for choice in choices):
        schema["enum"] = list({jsontext.dumps(choice): choice for choice in choices}.values())
    default = node.get("default")
    if default is not None and jsontext.is_finite(default) and _has_type(default, types):
        schema["default"] = default
    return schema


def _or_null(schema: JsonObject) -> JsonObject:
    if schema.keys() & {"$ref", "allOf", "anyOf"}:
        notes = {name: schema[name] for name in ("description", "default") if name in schema}
        rest = {name: value for name, value in schema.items() if name not in notes}
        return notes | {"anyOf": [rest, {"type": "null"}]}
    schema = dict(schema)
    if "type" in schema:
        types = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        schema["type"] = list(dict.fromkeys([*types, "null"]))
    if None not in schema.get("enum", [None]):
        schema["enum"] = [*schema["enum"], None]
    return schema


def _names_in(schema: JsonObject) -> list[str]:
    return [node["$ref"].removeprefix(_DEFINITION) for node in walk(schema) if "$ref" in node]


def _cut_endless_references(definitions: JsonObject) -> None:
    """A base type may list its subtypes, which each extend it. A validator would follow that for ever."""

    def cut(node: JsonObject, path: tuple[str, ...]) -> JsonObject:
        node = dict(node)
        name = node.get("$ref", "").removeprefix(_DEFINITION)
        if name in path:
            del node["$ref"]
        elif name:
            visit(name, path)
        for keyword in node.keys() & {"allOf", "anyOf"}:
            node[keyword] = [cut(branch, path) for branch in node[keyword]]
        return node

    def visit(name: str, path: tuple[str, ...]) -> None:
        if name not in visited:
            visited.add(name)
            definitions[name] = cut(definitions[name], (*path, name))

    visited: set[str] = set()
    for name in list(definitions):
        visit(name, ())


def _has_type(value: Any, types: list[Any]) -> bool:
    """Documents put `1` in an enum of strings, or a list's choices on the list itself."""
    own = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    name = own.get(type(value))
    return value is None or None in types or name in types or (name == "integer" and "number" in types)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**63 and math.isfinite(value)


def _is_pattern(pattern: Any) -> bool:
    """Some are in another language's syntax, or between slashes as in JavaScript."""
    if not isinstance(pattern, str) or re.fullmatch(r"/.*/[a-z]*", pattern):
        return False
    try:
        with warnings.catch_warnings(action="error"):
            re.compile(pattern)
    except (re.error, Warning, OverflowError):
        return False
    return True
