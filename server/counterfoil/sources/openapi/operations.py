"""Reads a document's operations: the tool that each becomes, and where each of its arguments goes."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import urlsplit

from counterfoil.catalog import behaviour
from counterfoil.catalog.behaviour import REST_KEY, RestFacts
from counterfoil.catalog.tool import Offer
from counterfoil.catalog.vocabulary import built_in_vocabulary
from counterfoil.config.documents import list_at, object_at, value_at
from counterfoil.config.model import SourceConfig
from counterfoil.sources.openapi.document import Document, Unservable
from counterfoil.sources.openapi.inputs import Body, Input, read_inputs
from counterfoil.sources.openapi.schemas import SchemaConverter, object_shape
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import words

MAX_DESCRIPTION = 2000
MAX_OPERATIONS = 20_000

_METHODS = ("get", "head", "post", "put", "patch", "delete", "options", "trace")
_LOOK_UP_METHODS = ("GET", "HEAD")
# A few APIs change things with GET.
_CHANGING_VERBS = frozenset("cancel create delete destroy drop purge remove revoke send".split())
_DELETED_FLAGS = ("deleted", "is_deleted", "isDeleted", "trashed", "is_trashed", "in_trash")
_DELETED_TIMES = ("deleted_at", "deletedAt")
_STATUS_FIELDS = ("status", "state")


@dataclass(frozen=True)
class Operation:
    name: str
    method: str
    path: str
    """As the document has it, with its `{parameters}`."""
    base_url: str
    inputs: list[Input]
    body: Body | None
    key_header: Input | None
    """The header for an idempotency key, which the gateway fills in."""
    accepts: str
    offer: Offer

    @property
    def is_look_up(self) -> bool:
        return self.method in _LOOK_UP_METHODS


@dataclass
class Api:
    operations: dict[str, Operation] = field(default_factory=dict)
    """By their tools' names."""
    skipped: list[str] = field(default_factory=list)
    """For each operation that cannot be served, its name and the reason."""
    paths: tuple[str, ...] = ()
    """All of the document's, even those that the config leaves out."""


def read_api(document: Document, config: SourceConfig, base_url: str) -> Api:
    api = Api(paths=tuple(path for path in object_at(document.root, "paths") if not path.startswith("x-")))
    converter = SchemaConverter(document)
    taken: set[str] = set()
    is_elsewhere = origin_of(base_url) != origin_of(document.server_url or "")  # Such as a test server.
    for path, method, declared in _listed(document, api):
        name = _unique_name(declared, method, path, taken)
        if not _is_selected(name, declared, config):
            continue
        try:
            if len(api.operations) >= MAX_OPERATIONS:
                raise Unservable(f"a source may have at most {MAX_OPERATIONS:,} tools")
            url = base_url if is_elsewhere else _own_base_url(document, declared, base_url)
            api.operations[name] = _read_operation(document, converter, config, name, method, path, url, declared)
        except Unservable as reason:
            api.skipped.append(f"{name} ({method} {path[:200]}): {reason}")
        except RecursionError:
            api.skipped.append(f"{name} ({method} {path[:200]}): its schemas are nested too deeply")
    return api


def origin_of(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _listed(document: Document, api: Api) -> Iterator[tuple[str, str, JsonObject]]:
    """Each path, method and operation. An operation gets its path's parameters and servers."""
    for path in api.paths:
        try:
            item = document.resolve(document.root["paths"][path])
        except Unservable as reason:
            api.skipped.append(f"{path[:200]}: {reason}")
            continue
        for method in _METHODS:
            declared = item.get(method)
            if isinstance(declared, dict):
                parameters = [*list_at(item, "parameters"), *list_at(declared, "parameters")]
                yield path, method.upper(), {"servers": item.get("servers")} | declared | {"parameters": parameters}


def _unique_name(declared: JsonObject, method: str, path: str, taken: set[str]) -> str:
    from_path = "_".join([method.lower(), *words(re.sub(r"\{([^{}]*)\}", r" by \1 ", path))])
    own = re.sub(r"[^A-Za-z0-9_-]+", "_", str(declared.get("operationId") or "")).strip("_")
    name = own if own and own not in taken else from_path
    number = 1
    while name in taken:
        number += 1
        name = f"{from_path}_{number}"
    taken.add(name)
    return name


def _is_selected(name: str, declared: JsonObject, config: SourceConfig) -> bool:
    names = [name, config.prefix + name]
    tags = [f"tag:{tag}" for tag in list_at(declared, "tags")]

    def matches(patterns: list[str]) -> bool:
        return any(
            fnmatchcase(each, glob) for glob in patterns for each in (tags if glob.startswith("tag:") else names)
        )

    return (config.include is None or matches(config.include)) and not matches(config.exclude)


def _own_base_url(document: Document, declared: JsonObject, base_url: str) -> str:
    servers = list_at(declared, "servers")
    if not servers:
        return base_url
    url = document.url_of(servers)
    if not url or origin_of(url) != origin_of(base_url):
        raise Unservable("it is on another host, which must not get this source's credentials")
    return url


def _read_operation(
    document: Document,
    converter: SchemaConverter,
    config: SourceConfig,
    name: str,
    method: str,
    path: str,
    base_url: str,
    declared: JsonObject,
) -> Operation:
    if method == "TRACE":
        raise Unservable("its answer would hold the request's credentials")
    if not path.startswith("/") or not path.isprintable():
        raise Unservable("its path does not start with a slash, or has a control character")
    inputs, body, key_header, schema = read_inputs(document, converter, config, method, path, declared)
    text = jsontext.dumps(converter.with_definitions(schema))
    try:
        schema = jsontext.loads(text)  # Tools must share no part of a schema, since a policy edits it.
    except ValueError as error:
        raise Unservable(f"its schema cannot be used: {error}") from None

    in_path = {each.name: each.argument for each in inputs if each.place == "path"}
    facts = RestFacts(method, re.sub(r"\{([^{}]*)\}", lambda match: f"{{{in_path.get(match[1], '')}}}", path))
    if method == "GET":
        facts = replace(facts, deleted_if=_deleted_if(document, declared))
    elif method == "DELETE":
        facts = replace(facts, may_stay=_may_stay(document, path, declared))
    description = _description(declared, method, path)
    is_look_up = method in _LOOK_UP_METHODS and _CHANGING_VERBS.isdisjoint(words(name)[:1])
    definition = {
        "name": name,
        "description": description,
        "inputSchema": schema,
        "annotations": {"readOnlyHint": is_look_up, "destructiveHint": not is_look_up and method != "POST"},
        "_meta": {REST_KEY: facts.as_json()},
    }
    policy = {"require_receipt": False} if is_look_up else _effect(name, description, schema, method)
    accepts = _accepts(document, declared)
    return Operation(name, method, path, base_url, inputs, body, key_header, accepts, Offer(definition, policy))


def _description(declared: JsonObject, method: str, path: str) -> str:
    summary = str(declared.get("summary") or "").strip()
    details = str(declared.get("description") or "").strip()
    if summary and details and not details.startswith(summary.rstrip(".")):
        details = f"{summary.rstrip('.')}. {details}"
    text = details or summary
    if len(text) > MAX_DESCRIPTION:
        text = text[:MAX_DESCRIPTION] + "…"
    route = f"{method} {path}" + (" (deprecated)" if declared.get("deprecated") is True else "")
    return f"{text}\n\n{route}".strip()


def _effect(name: str, description: str, schema: JsonObject, method: str) -> JsonObject:
    """The method says what an action does, where its name says nothing or something else."""
    named = set(built_in_vocabulary().tool_effects(name)) - {"create", "send"}  # Those are in nouns, such as `issue`.
    if method == "DELETE" and not named:
        return {"effect": "delete"}
    if method in ("PUT", "PATCH") and behaviour.reads_as_look_up(name, description, schema):
        return {"effect": "update"}
    return {}


def _accepts(document: Document, declared: JsonObject) -> str:
    """JSON if the operation has it, since a server may otherwise choose XML."""
    types = [str(each) for each in list_at(declared, "produces") or list_at(document.root, "produces")]
    for response in _successes(document, declared):
        types += object_at(response, "content")
    json_types = [each for each in types if "json" in each and re.fullmatch(r"[ -~]+", each)]
    return f"{json_types[0] if json_types else 'application/json'}, */*;q=0.8"


def _deleted_if(document: Document, declared: JsonObject) -> dict[str, Any]:
    """The fields by which the answer's schema marks a record as deleted, each with the value that does so."""
    fields = _fields_in(document, _successes(document, declared))
    found: dict[str, Any] = {name: True for name in _DELETED_FLAGS if "boolean" in str(value_at(fields, name, "type"))}
    found |= {name: None for name in _DELETED_TIMES if name in fields}
    choices = [(name, value) for name in _STATUS_FIELDS for value in list_at(fields, name, "enum")]
    return found | {name: value for name, value in choices if str(value).lower() == "deleted"}


def _may_stay(document: Document, path: str, declared: JsonObject) -> bool:
    """A DELETE that answers with content, where a record can be archived, often only archives it."""
    statuses = object_at(declared, "responses")
    if "202" in statuses or "204" in statuses:
        return "202" in statuses
    item = document.resolve(document.root["paths"][path])
    updates = [object_at(item, method, "requestBody") for method in ("patch", "put")]
    described = [*_successes(document, declared), *_successes(document, object_at(item, "get")), *updates]
    return any("archived" in name.lower() for name in _fields_in(document, described))


def _fields_in(document: Document, messages: Iterable[JsonObject]) -> JsonObject:
    """The schema of each top-level property of these responses or request bodies."""
    fields = {}
    for message in messages:
        with suppress(Unservable):
            content = object_at(document.resolve(message), "content")
            media = next((each for name, each in content.items() if "json" in name or "*" in name), message)
            properties, _, _ = object_shape(document, value_at(media, "schema"))
            for name, child in properties.items():
                with suppress(Unservable):
                    fields[name] = document.resolve(child)
    return fields


def _successes(document: Document, declared: JsonObject) -> Iterator[JsonObject]:
    for status, response in object_at(declared, "responses").items():
        target = document.target(value_at(response, "$ref")) or response
        if status.startswith("2") and isinstance(target, dict):
            yield target
