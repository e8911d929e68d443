"""Writes a call as an HTTP request. No argument can change the host, or leave its place in the request."""

import base64
import binascii
import hashlib
import re
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

import httpx2
from multidict import CIMultiDict
from yarl import URL

from counterfoil.config.model import SourceConfig
from counterfoil.sources.base import Dispatch, UnsendableArguments
from counterfoil.sources.http_pool import HttpRequest, encoded_url
from counterfoil.sources.openapi.inputs import FORM, MULTIPART, Input
from counterfoil.sources.openapi.operations import Operation
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import words

MAX_URL = 60_000

_SEPARATORS = {"spaceDelimited": "%20", "tabDelimited": "%09", "pipeDelimited": "%7C"}
# A value with one of these as the last word of its name may hold a slash, as `feature/login` does.
_NAMES_WITH_SLASHES = frozenset("branch file filename filepath path ref tag".split())
_PARAMETER = re.compile(r"\{([^{}]*)\}")
_UNRESERVED = re.compile(r"[A-Za-z0-9_.~-]*")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)

_Given = list[tuple[Input, Any]]


def write_request(
    operation: Operation, dispatch: Dispatch, config: SourceConfig, paths: tuple[str, ...]
) -> HttpRequest:
    """It has no credentials yet. `paths` are all of the document's. Raises UnsendableArguments."""
    arguments = dispatch.arguments
    given = [(each, arguments[each.argument]) for each in operation.inputs if each.argument in arguments]

    given_in: defaultdict[str, _Given] = defaultdict(list)
    for each, value in given:
        if value is not None:
            given_in[each.place].append((each, value))

    template, _, own_query = operation.path.partition("#")[0].partition("?")
    in_path = {each.name: (each, value) for each, value in given_in["path"]}
    path = _write_path(template, in_path, config, paths)
    query = [_filled(own_query, in_path)] if own_query else []
    query += _write_query(given_in["query"], operation, config)

    headers = CIMultiDict(Accept=operation.accepts)
    for each, value in given_in["header"]:
        headers[each.name] = _header_value(each, value)
    cookies = [pair for each, value in given_in["cookie"] for pair in _form_pairs(each, value)]
    if cookies:
        headers["Cookie"] = "; ".join(cookies)
    if operation.key_header:
        headers[operation.key_header.name] = _idempotency_key(operation.key_header, dispatch)

    base = _parsed(operation.base_url)
    path = base.raw_path.rstrip("/") + path
    query_string = "&".join(filter(None, [base.raw_query_string, *query]))
    if len(path) + len(query_string) > MAX_URL:
        raise UnsendableArguments(f"they make an address of over {MAX_URL:,} characters")
    url = URL.build(
        scheme=base.scheme, authority=base.raw_authority, path=path, query_string=query_string, encoded=True
    )
    media_type, body = _write_body(operation, given, arguments)
    if media_type:
        headers["Content-Type"] = media_type
    return HttpRequest(operation.method, url, headers, body)


@lru_cache(256)
def _parsed(base_url: str) -> URL:
    return encoded_url(httpx2.URL(base_url))


def _write_path(
    template: str, given: Mapping[str, tuple[Input, Any]], config: SourceConfig, paths: tuple[str, ...]
) -> str:
    """Many servers decode `%2F` before they route a request, so encoding a slash is not enough."""
    segments = []
    for segment in template.split("/"):
        if _UNRESERVED.fullmatch(segment):
            segments.append(segment)
            continue
        written = _filled(segment, given)
        segments.append(written)
        for name in _PARAMETER.findall(segment):
            argument = given[name][0].argument
            pieces = re.split(r"[/\\]", unquote(written))
            # Tomcat reads `..;` as `..`.
            has_dots = any(piece.partition(";")[0].strip() in (".", "..") for piece in pieces)
            if has_dots or "" in pieces or given[name][1] == "":
                raise UnsendableArguments(f"{argument} is part of an address, where it cannot be empty, `.` or `..`")
            if len(pieces) > 1 and not _may_have_slash(given[name][0], config):
                raise UnsendableArguments(f"{argument} is one part of an address, so it cannot hold a slash")
    path = "/".join(segments)

    other = _other_route(template, unquote(path), paths)
    if other:
        raise UnsendableArguments(f"they would make the address of another operation, {other}")
    return path


def _filled(template: str, given: Mapping[str, tuple[Input, Any]]) -> str:
    written = []
    for index, piece in enumerate(_PARAMETER.split(template)):
        if index % 2 == 0:
            written.append(quote(piece, safe="%:@!$&'()*+,;="))
        elif piece in given:
            written.append(_path_value(*given[piece]))
        else:
            raise UnsendableArguments(f"{piece} is part of an address, so it cannot be null")
    return "".join(written)


def _may_have_slash(parameter: Input, config: SourceConfig) -> bool:
    is_allowed = any(fnmatchcase(parameter.argument, pattern) for pattern in config.allow_slashes)
    named = [word for word in words(parameter.name) if word != "name"]
    return is_allowed or not _NAMES_WITH_SLASHES.isdisjoint(named[-1:])


def _other_route(template: str, path: str, paths: tuple[str, ...]) -> str | None:
    """A more specific path of the document's that this one fits. The id `all` turns `/tasks/{id}` into `/tasks/all`."""
    segments = path.split("/")
    for other, literals in _more_specific_paths(template, len(segments), paths):
        if all(segments[index] == text for index, text in literals):
            return other
    return None


@lru_cache(1024)
def _more_specific_paths(template: str, length: int, paths: tuple[str, ...]) -> list[tuple[str, set[tuple[int, str]]]]:
    """Those of `length` segments, each with its literals. A document can have a thousand paths to look through."""
    own_literals = _literals(template)
    has_slashes = length > template.count("/") + 1
    found = []
    for other in paths:
        if other.count("/") + 1 != length:
            continue
        literals = _literals(other)
        # A value with a slash moves the segments after it, so then any literal that the value spells will do.
        is_more_specific = bool(literals - own_literals) if has_slashes else literals > own_literals
        if is_more_specific:
            found.append((other, literals))
    return found


def _literals(template: str) -> set[tuple[int, str]]:
    return {(index, segment) for index, segment in enumerate(template.split("/")) if "{" not in segment}


def _path_value(parameter: Input, value: Any) -> str:
    if parameter.style == "matrix":
        return "".join(f";{pair}" for pair in _form_pairs(parameter, value))
    if parameter.style == "label":
        return "." + ("." if parameter.explode else ",").join(map(_encoded_piece, _pieces(parameter, value)))
    return _SEPARATORS.get(parameter.style, ",").join(map(_encoded_piece, _pieces(parameter, value)))


def _header_value(parameter: Input, value: Any) -> str:
    separator = unquote(_SEPARATORS.get(parameter.style, ","))
    text = separator.join("=".join(piece) for piece in _pieces(parameter, value))
    if not re.fullmatch(r"[ -~\t]*", text):
        raise UnsendableArguments(f"{parameter.argument} is sent as a header, so it must be one line of ASCII")
    return text.strip()


def _write_query(given: _Given, operation: Operation, config: SourceConfig) -> Iterator[str]:
    """An object's keys can become parameters, but must not stand in for a credential or another argument."""
    declared = {each.name for each in operation.inputs if each.place == "query"}
    for parameter, value in given:
        if not isinstance(value, dict | list):  # It has no keys.
            yield from _form_pairs(parameter, value)
            continue
        for pair in _form_pairs(parameter, value):
            name = unquote(pair.partition("=")[0])
            if name != parameter.name and (name in declared or name in config.query or name == "_method"):
                raise UnsendableArguments(f"{parameter.argument} cannot have the key {name[:100]!a}")
            yield pair


def _form_pairs(parameter: Input, value: Any) -> Iterator[str]:
    """Each `name=value` of a query or a form, encoded."""
    name = _encoded(parameter.name)
    if parameter.style == "deepObject":
        yield from _deep_pairs(parameter.name, value)
    elif parameter.style != "json" and parameter.explode and isinstance(value, dict | list):
        for piece in _pieces(parameter, value):
            yield _encoded_piece(piece) if isinstance(value, dict) else f"{name}={_encoded_piece(piece)}"
    elif value != [] or parameter.style == "json":
        separator = _SEPARATORS.get(parameter.style, ",")
        yield f"{name}={separator.join(map(_encoded_piece, _pieces(parameter, value)))}"


def _deep_pairs(name: str, value: Any) -> Iterator[str]:
    """OpenAPI defines only one level. Deeper ones are written as Rails, PHP and Stripe read them."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _deep_pairs(f"{name}[{key}]", item)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _deep_pairs(f"{name}[{index}]", item)
    elif value is not None:
        yield f"{_encoded(name)}={_encoded(_text(value))}"


def _pieces(parameter: Input, value: Any) -> list[tuple[str, ...]]:
    """What a style puts separators between. Each is a text, or a key and a text."""
    if parameter.style == "json":
        return [(jsontext.dumps(value),)]
    if isinstance(value, list):
        return [(_text(item),) for item in value]
    if not isinstance(value, dict):
        return [(_text(value),)]
    pairs = [(key, _text(item)) for key, item in value.items() if item is not None]
    return list(pairs) if parameter.explode else [(text,) for pair in pairs for text in pair]


def _encoded_piece(piece: tuple[str, ...]) -> str:
    return "=".join(map(_encoded, piece))


def _encoded(text: str) -> str:
    return text if _UNRESERVED.fullmatch(text) else quote(text, safe="")


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # JSON Schema takes 7.0 for an integer, and most servers do not.
    return value if isinstance(value, str) else jsontext.dumps(value)


def _write_body(operation: Operation, given: _Given, arguments: JsonObject) -> tuple[str | None, bytes]:
    """Its media type and its content."""
    body = operation.body
    whole = [value for each, value in given if each.place == "body"]
    fields = [(each, value) for each, value in given if each.place == "field"]
    if body and body.takes_more:
        declared = {each.argument for each in operation.inputs} | {each.name for each, _ in fields}
        fields += [(_field(name), value) for name, value in arguments.items() if name not in declared]
    if not body or not (whole or fields or body.is_required):
        return None, b""

    if whole and body.media_type in (FORM, MULTIPART):
        fields = [(_field(name), value) for name, value in whole[0].items()]
    if body.media_type == MULTIPART:
        form = httpx2.Request("POST", "/", files=[part for each, value in fields for part in _parts(each, value)])
        return form.headers.get("Content-Type"), form.read()
    if body.media_type == FORM:
        content = "&".join(
            pair for each, value in fields if value is not None for pair in _form_pairs(each, value)
        ).encode()
    elif "json" in body.media_type:
        content = jsontext.dumps(whole[0] if whole else {each.name: value for each, value in fields}).encode()
    else:
        _, content, _ = _file("body", whole[0])
    return body.media_type, content


def _field(name: str) -> Input:
    """One that the document does not declare."""
    if name == "_method":  # Rails and Laravel would take it for the request's method.
        raise UnsendableArguments("a body cannot have the key _method")
    return Input(name, name, "field", {}, is_required=False)


def _parts(field: Input, value: Any) -> Iterator[tuple[str, tuple[str | None, bytes, str | None]]]:
    if isinstance(value, list) and not field.explode and field.style != "file":
        value = unquote(_SEPARATORS.get(field.style, ",")).join(map(_text, value))
    for item in value if isinstance(value, list) else [value]:
        if item is None:
            continue
        if field.style == "file":
            yield field.name, _file(field.argument, item)
        else:
            yield (
                field.name,
                (None, _text(item).encode(), "application/json" if isinstance(item, dict | list) else None),
            )


def _file(argument: str, value: Any) -> tuple[str, bytes, str]:
    """Its name, content and media type."""
    file = {"text": value} if isinstance(value, str) else value
    media_type = file.get("media_type") or "application/octet-stream"
    if ("text" in file) == ("base64" in file) or not re.fullmatch(r"[ -~]+", media_type):
        raise UnsendableArguments(f"{argument} needs either text or base64, and a media type must be one line of ASCII")
    try:
        content = (
            file["text"].encode()
            if "text" in file
            else base64.b64decode("".join(file["base64"].split()), validate=True)
        )
    except (binascii.Error, ValueError):
        raise UnsendableArguments(f"{argument}.base64 is not valid base64") from None
    return file.get("name") or argument, content, media_type


def _idempotency_key(header: Input, dispatch: Dispatch) -> str:
    """Two clients may choose the same key, and the API would give the second the first one's answer."""
    key = dispatch.key or dispatch.call_id
    if _UUID.fullmatch(key):
        return key
    digest = hashlib.sha256(jsontext.dumps([dispatch.party, key]).encode()).digest()
    readable = key if not dispatch.key else f"{key}.{digest[:8].hex()}"
    fits = header.schema.get("minLength", 1) <= len(readable) <= header.schema.get("maxLength", 128)
    if fits and re.fullmatch(r"[!-~]+", readable) and not header.schema.keys() & {"format", "pattern"}:
        return readable
    return str(uuid.UUID(bytes=digest[:16], version=4))
