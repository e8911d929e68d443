"""Parses a Swagger 2.0 or OpenAPI 3 document, and follows the references inside it."""

import json
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import yaml

from counterfoil.config.documents import list_at, object_at, value_at
from counterfoil.errors import Problem
from counterfoil.util import jsontext
from counterfoil.util.files import decode
from counterfoil.util.jsontext import JsonObject

MAX_BYTES = 32 * 1024**2
MAX_YAML_VALUES = 5_000_000
"""With each alias counted as all that it stands for."""
MAX_DEPTH = 200
MAX_REFERENCE_CHAIN = 20


class Unservable(Exception):
    """One operation cannot be a tool. Its text says why, in a phrase."""


@dataclass(frozen=True)
class Document:
    root: JsonObject
    url: str | None
    """Where it was fetched from. None for a file."""

    @property
    def is_swagger(self) -> bool:
        return "swagger" in self.root

    @property
    def title(self) -> str:
        return str(value_at(self.root, "info", "title") or "")

    @property
    def security_schemes(self) -> dict[str, JsonObject]:
        declared = object_at(self.root, "securityDefinitions") or object_at(self.root, "components", "securitySchemes")
        return {name: scheme for name, scheme in declared.items() if isinstance(scheme, dict)}

    @property
    def server_url(self) -> str | None:
        """Its first server's. None if that is relative, and the document is a file."""
        if not self.is_swagger:
            return self.url_of(list_at(self.root, "servers") or [{"url": "/"}])
        own = urlsplit(self.url or "")
        host = self.root.get("host") or own.netloc.rpartition("@")[2]
        schemes = list_at(self.root, "schemes") or [own.scheme or "https"]
        # Many list both, whatever their server speaks. A document's own host is known to speak its scheme.
        preferred = own.scheme if not self.root.get("host") or host == own.netloc else "https"
        scheme = preferred if preferred in schemes else schemes[0]
        base_path = str(self.root.get("basePath") or "")
        return self.absolute(f"{scheme}://{host}/{base_path.lstrip('/')}") if host else None

    def url_of(self, servers: list[Any]) -> str | None:
        """The first one's, with its variables' defaults."""
        variables = object_at(servers[0], "variables")

        def default(match: re.Match[str]) -> str:
            return str(object_at(variables, match[1]).get("default", match[0]))

        return self.absolute(re.sub(r"\{([^{}]*)\}", default, str(value_at(servers[0], "url") or "/")))

    def absolute(self, url: str) -> str | None:
        try:
            joined = urlsplit(urljoin(self.url or "", url))
            is_usable = joined.scheme in ("http", "https") and joined.hostname and joined.port != 0
        except ValueError:
            return None
        if not is_usable or re.search(r"[{}\s]", joined.geturl()):
            return None
        return joined.geturl()

    def target(self, reference: Any) -> Any:
        """None if it points at nothing, or outside the document. Another document is never fetched."""
        if not isinstance(reference, str) or not reference.startswith("#/"):
            return None
        node: Any = self.root
        for token in unquote(reference).split("/")[1:]:
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
            node = value_at(node, token.replace("~1", "/").replace("~0", "~"))
        return node

    def resolve(self, node: Any) -> JsonObject:
        """The object that `node` is, or refers to. Fields beside a `$ref` take precedence."""
        for _ in range(MAX_REFERENCE_CHAIN):
            if not isinstance(node, dict):
                return {}
            reference = node.get("$ref")
            if not isinstance(reference, str):
                return node
            target = self.target(reference)
            if target is None:
                where = "at nothing" if reference.startswith("#") else "outside the document"
                raise Unservable(f"its $ref {reference[:200]!a} points {where}")
            siblings = {key: value for key, value in node.items() if key != "$ref"}
            node = target | siblings if isinstance(target, dict) else target
        raise Unservable("its $refs go round in a circle")


def parse_document(data: bytes, name: str, url: str | None) -> Document:
    """`name` is for messages. Raises `invalid_file`."""
    if len(data) > MAX_BYTES:
        raise too_large(name)
    text = decode(data, name)
    if text.lstrip().startswith("<"):
        raise _invalid(f"{name} is a web page. Give the address of the JSON or YAML document that it shows.")
    root = _parse_json(text, name) if re.match(r'\s*[{\[]\s*["{}\[\]]', text) else _parse_yaml(text, name)

    version = str(value_at(root, "openapi") or value_at(root, "swagger") or "")
    if not version:
        raise _invalid(f"{name} is not an OpenAPI document: it has neither `openapi` nor `swagger` at its top.")
    if not re.match(r"[23](?:\.|$)", version):
        raise _invalid(f"{name} has the version {version[:20]!a}. Swagger 2.0 and OpenAPI 3 can be read.")
    return Document(root, url)


def too_large(name: str) -> Problem:
    return _invalid(f"{name} is larger than {MAX_BYTES // 1024**2} MiB, the most that an OpenAPI document may be.")


def _parse_json(text: str, name: str) -> Any:
    try:
        return jsontext.scrub(json.loads(text)) if jsontext.escapes_lone_surrogate(text) else json.loads(text)
    except json.JSONDecodeError as error:
        raise _invalid(f"{name}: line {error.lineno} is not valid JSON ({error.msg}).") from None
    except (ValueError, RecursionError):
        raise _invalid(f"{name} is nested too deeply, or has a number that is too long.") from None


class _Loader(yaml.CSafeLoader):
    """OpenAPI's YAML is 1.2, with strings for keys. In PyYAML's 1.1, `no`, `12:30` and `2026-01-01` are not text."""

    yaml_implicit_resolvers = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        return {str(key.value): self.construct_object(value, deep) for key, value in node.value}


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(?:0|[1-9][0-9]{0,99})",
    "float": r"[-+]?(?:\.[0-9]+|(?:0|[1-9][0-9]*)(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]{1,2})?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)
for _tag in ("binary", "timestamp"):  # JSON has neither.
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_yaml_str)  # type: ignore[type-var]


def _parse_yaml(text: str, name: str) -> Any:
    try:
        _check_size(text, name)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        raise _invalid(f"{name}: {line} is not valid YAML ({error.problem}).") from None
    except (yaml.YAMLError, ValueError) as error:
        raise _invalid(f"{name} is not valid YAML ({str(error).splitlines()[0]}).") from None


def _check_size(text: str, name: str) -> None:
    """A few lines of aliases can stand for billions of values, and deep nesting crashes the C parser."""
    count = 0
    sizes: dict[str | None, int] = {}
    enclosing: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            sizes[event.anchor] = MAX_YAML_VALUES  # An alias inside its own anchor has no end.
            enclosing.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, count_before = enclosing.pop()
            sizes[anchor] = count - count_before
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if count > MAX_YAML_VALUES or len(enclosing) > MAX_DEPTH:
            limits = f"{MAX_YAML_VALUES:,} values or {MAX_DEPTH} levels"
            raise _invalid(f"{name} has more than {limits}, with its aliases written out.")


def _invalid(message: str) -> Problem:
    return Problem("invalid_file", message)
