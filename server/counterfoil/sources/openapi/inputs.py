"""Reads an operation's parameters and body as one flat list of arguments."""

import re
from dataclasses import dataclass, replace
from typing import Any

from counterfoil.config.documents import list_at, object_at, value_at
from counterfoil.config.model import SourceConfig
from counterfoil.sources.openapi.document import Document, Unservable
from counterfoil.sources.openapi.schemas import SchemaConverter, object_shape
from counterfoil.util.jsontext import JsonObject

FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"
MAX_ARGUMENT_NAME = 64

_PLACES = ("path", "query", "header", "cookie")
_DEFAULT_STYLES = {"path": "simple", "header": "simple"}
_COLLECTION_STYLES = {"ssv": "spaceDelimited", "tsv": "tabDelimited", "pipes": "pipeDelimited"}
# An argument must not choose the host, the method or the credential, or frame the message.
_OWN_HEADERS = re.compile(
    r"accept(?:-encoding)?|authorization|connection|content-(?:encoding|length|type)|cookie|expect|forwarded|host|te"
    r"|proxy-.*|transfer-encoding|upgrade|x-forwarded-.*|x-(?:http-)?method(?:-override)?|x-(?:original|rewrite)-url"
)
_FILE_SCHEMA: JsonObject = {
    "anyOf": [
        {"type": "string", "description": "The file's text."},
        {
            "type": "object",
            "properties": {name: {"type": "string"} for name in ("name", "media_type", "text", "base64")},
            "additionalProperties": False,
            "description": "A file with a name, and either text or base64.",
        },
    ]
}


@dataclass(frozen=True)
class Input:
    argument: str
    """Its name in the tool's schema."""
    name: str
    """Its name in the request."""
    place: str
    """`path`, `query`, `header` or `cookie`; `field` for a property of the body; or `body` for all of it."""
    schema: JsonObject
    is_required: bool
    style: str = "form"
    """One of OpenAPI's, or `json`, or `file`."""
    explode: bool = True


@dataclass(frozen=True)
class Body:
    media_type: str
    is_required: bool
    takes_more: bool
    """An argument that the tool does not declare is one more property."""


def read_inputs(
    document: Document, converter: SchemaConverter, config: SourceConfig, method: str, path: str, declared: JsonObject
) -> tuple[list[Input], Body | None, Input | None, JsonObject]:
    """The tool's arguments, its body, its header for an idempotency key, and its schema."""
    parameters = _parameters(document, path, declared)
    inputs = [
        _read_parameter(each, converter, document) for place in _PLACES for each in parameters if each["in"] == place
    ]
    inputs = [each for each in inputs if not _is_set_by_gateway(each, config)]
    key_header = next((each for each in inputs if each.place == "header" and "idempoten" in each.name.lower()), None)
    if key_header:
        inputs.remove(key_header)

    request_body = (
        _as_request_body(document, declared, parameters) if document.is_swagger else declared.get("requestBody")
    )
    body = None
    if request_body and method != "HEAD":
        body, fields = _read_body(document, converter, document.resolve(request_body))
        inputs += fields

    inputs = _with_unique_arguments(inputs)
    schema: JsonObject = {"type": "object", "properties": {each.argument: each.schema for each in inputs}}
    required = [each.argument for each in inputs if each.is_required]
    if required:
        schema["required"] = required
    if not (body and body.takes_more):  # A misspelt argument would otherwise be dropped, and the call made without it.
        schema["additionalProperties"] = False
    return inputs, body, key_header, schema


def _parameters(document: Document, path: str, declared: JsonObject) -> list[JsonObject]:
    """An operation's own parameter replaces its path's. Each name in the path is one, whether declared or not."""
    in_path = re.findall(r"\{([^{}]*)\}", path)
    found = {("path", name): {"in": "path", "name": name, "schema": {"type": "string"}} for name in in_path}
    for parameter in map(document.resolve, declared["parameters"]):
        place = parameter.get("in")
        name = parameter.get("name")
        if place not in (*_PLACES, "body", "formData") or not isinstance(name, str) or not name:
            raise Unservable("one of its parameters has no name, or is in no known place")
        if place in ("header", "cookie") and not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise Unservable(f"{name[:100]!a} cannot be the name of a {place}")
        if place != "path" or name in in_path:
            found[place, name.lower() if place == "header" else name] = parameter
    return list(found.values())


def _read_parameter(parameter: JsonObject, converter: SchemaConverter, document: Document) -> Input:
    place = parameter["in"]
    content = object_at(parameter, "content")
    if content:
        declared = value_at(next(iter(content.values())), "schema")
        style = "json" if "json" in next(iter(content)) else "form"
        explode = False
    elif document.is_swagger:
        declared = parameter.get("schema") or parameter
        style, explode = _collection_style(parameter, _DEFAULT_STYLES.get(place, "form"))
    else:
        declared = parameter.get("schema")
        style, explode = _style(parameter, _DEFAULT_STYLES.get(place, "form"))
    schema = _described(converter.convert(declared), parameter)
    is_required = place == "path" or parameter.get("required") is True
    return Input(parameter["name"], parameter["name"], place, schema, is_required, style, explode)


def _style(declared: JsonObject, default: str) -> tuple[str, bool]:
    style = str(declared.get("style") or default)
    return style, bool(declared.get("explode", style == "form"))


def _collection_style(parameter: JsonObject, default: str) -> tuple[str, bool]:
    """Swagger's `collectionFormat`, as a style."""
    name = str(parameter.get("collectionFormat"))
    return _COLLECTION_STYLES.get(name, default), name == "multi"


def _is_set_by_gateway(parameter: Input, config: SourceConfig) -> bool:
    headers = config.headers | (config.account.headers if config.account else {})
    query = config.query | (config.account.query if config.account else {})
    if parameter.place == "header":
        name = parameter.name.lower()
        return bool(_OWN_HEADERS.fullmatch(name)) or name in map(str.lower, headers)
    if parameter.place == "cookie":
        return "cookie" in map(str.lower, headers)
    return parameter.place == "query" and parameter.name in query


def _as_request_body(document: Document, declared: JsonObject, parameters: list[JsonObject]) -> JsonObject | None:
    """Swagger's `body` or `formData` parameters, as OpenAPI 3 would write them."""
    types = [str(each) for each in list_at(declared, "consumes") or list_at(document.root, "consumes")]
    body = next((each for each in parameters if each["in"] == "body"), None)
    if body:
        return body | {"content": {name: {"schema": body.get("schema")} for name in types or ["application/json"]}}

    fields = {each["name"]: each for each in parameters if each["in"] == "formData"}
    if not fields:
        return None
    has_file = any(each.get("type") == "file" for each in fields.values())
    media_type = MULTIPART if has_file or (MULTIPART in types and FORM not in types) else FORM
    required = [name for name, each in fields.items() if each.get("required") is True]
    styles = {name: _collection_style(each, "form") for name, each in fields.items()}
    encoding = {name: {"style": style, "explode": explode} for name, (style, explode) in styles.items()}
    media = {"schema": {"properties": fields, "required": required}, "encoding": encoding}
    return {"required": bool(required), "content": {media_type: media}}


def _read_body(
    document: Document, converter: SchemaConverter, request_body: JsonObject
) -> tuple[Body | None, list[Input]]:
    content = object_at(request_body, "content")
    if not content:
        return None, []
    declared_type = min(content, key=_preference)
    media_type = _media_type_to_send(declared_type)
    declared = value_at(content[declared_type], "schema")
    is_required = request_body.get("required") is True

    has_fields = "json" in media_type or media_type in (FORM, MULTIPART)
    properties, required, takes_more = object_shape(document, declared) if has_fields else ({}, [], False)
    if not properties:
        if has_fields:
            schema: JsonObject = ({} if "json" in media_type else {"type": "object"}) | converter.convert(declared)
        elif media_type.startswith("text/") or "xml" in media_type:
            schema = {"type": "string", "description": f"The body, as {media_type}."}
        else:
            schema = _FILE_SCHEMA
        whole = Input(
            "body", "body", "body", _described(schema, request_body), is_required, "form" if has_fields else "file"
        )
        return Body(media_type, is_required, takes_more=False), [whole]

    fields = []
    for name, child in properties.items():
        if converter.is_read_only(child):
            continue
        style, explode = _style(object_at(content[declared_type], "encoding", name), "form")
        schema = converter.convert(child)
        if media_type == MULTIPART and _is_file(child, schema):
            style = "file"
            schema = _described({"type": "array", "items": _FILE_SCHEMA} if "items" in schema else _FILE_SCHEMA, schema)
        if name in required and not is_required:
            schema = schema | {
                "description": f"Required if the call has a body. {schema.get('description', '')}".strip()
            }
        fields.append(Input(name, name, "field", schema, is_required and name in required, style, explode))
    return Body(media_type, is_required, takes_more), fields


def _preference(media_type: str) -> int:
    order = ("application/json", "json", "*/*", FORM, MULTIPART, "text/", "")
    return next(rank for rank, part in enumerate(order) if part in media_type.lower())


def _media_type_to_send(declared: str) -> str:
    plain = declared.partition(";")[0].strip().lower()
    if plain in (FORM, MULTIPART):
        return plain
    if plain.startswith("multipart/") or not re.fullmatch(r"[ -~]+/[ -~]+", declared):
        raise Unservable(f"its body is {declared[:100]!a}, which the gateway cannot write")
    if "*" not in plain:
        return declared
    return "application/json" if plain == "*/*" or "json" in plain else "application/octet-stream"


def _is_file(declared: Any, schema: JsonObject) -> bool:
    one = schema.get("items", schema)
    variants = [one, *one.get("anyOf", ())]
    is_binary = any(each.get("format") == "binary" or "contentMediaType" in each for each in variants)
    return is_binary or value_at(declared, "type") == "file"


def _described(schema: JsonObject, holder: JsonObject) -> JsonObject:
    description = holder.get("description")
    return schema | {"description": description.strip()} if isinstance(description, str) and description else schema


def _with_unique_arguments(inputs: list[Input]) -> list[Input]:
    """The first to have a name keeps it, and any other gets its place added. Providers allow only some characters."""
    own_names = {each.name for each in inputs}
    taken: set[str] = set()
    named = []
    for each in inputs:
        plain = re.sub(r"[^A-Za-z0-9_.-]+", "_", each.name)
        plain = (plain if plain == each.name else plain.strip("_") or "value")[:MAX_ARGUMENT_NAME]
        argument = plain
        number = 0
        while argument in taken or (argument != each.name and argument in own_names):
            number += 1
            place = "body" if each.place == "field" else each.place
            argument = f"{plain[:50]}_{place}{number if number > 1 else ''}"
        taken.add(argument)
        named.append(replace(each, argument=argument))
    return named
