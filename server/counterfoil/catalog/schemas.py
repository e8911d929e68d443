"""Finding one's way in a JSON Schema. Only references within the schema are followed."""

import copy
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any
from urllib.parse import quote, unquote

from counterfoil.util.jsontext import JsonObject
from counterfoil.util.paths import EACH, ParameterPath, Step

DEFINITIONS = ("$defs", "definitions")
_SAME_VALUE = ("allOf", "anyOf", "oneOf", "if", "then", "else", "not", "dependentSchemas", "dependencies")
_ITEMS = ("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains")
_OTHER = ("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames")
_MAPS = frozenset({"properties", "patternProperties", "dependentSchemas", "dependencies", *DEFINITIONS})


def _children(node: JsonObject, keywords: Iterable[str]) -> Iterator[JsonObject]:
    for keyword in keywords:
        value = node.get(keyword)
        if keyword in _MAPS and isinstance(value, dict):
            value = list(value.values())
        yield from (child for child in (value if isinstance(value, list) else [value]) if isinstance(child, dict))


def walk(node: JsonObject) -> Iterator[JsonObject]:
    """Every schema written inside `node`. Data, such as a default or a property named "$ref", is not one."""
    yield node
    for child in _children(node, (*_SAME_VALUE, *_ITEMS, *_OTHER, *DEFINITIONS)):
        yield from walk(child)


def properties(node: JsonObject) -> JsonObject:
    declared = node.get("properties")
    return declared if isinstance(declared, dict) else {}


def required(node: JsonObject) -> list[str]:
    names = node.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def resolve(root: JsonObject, reference: Any) -> Any:
    """What a `$ref` points at, or None."""
    if not isinstance(reference, str):
        return None
    document, _, fragment = reference.partition("#")
    if document not in ("", str(root.get("$id", "")).rstrip("#")):
        return None
    if fragment and not fragment.startswith("/"):
        return next(
            (node for node in walk(root) if fragment == node.get("$anchor") or reference == node.get("$id")), None
        )
    target: Any = root
    for token in unquote(fragment).split("/")[1:]:
        key = token.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    return target


def branches(
    root: JsonObject, nodes: Iterable[JsonObject], follow: Callable[[JsonObject], Any] | None = None
) -> list[JsonObject]:
    """The nodes, and every other schema that speaks of the same value through a reference or a combinator."""
    found: dict[int, JsonObject] = {}

    def visit(node: JsonObject, references: frozenset[str]) -> None:
        if id(node) in found:
            return
        found[id(node)] = node
        reference = node.get("$ref")
        if isinstance(reference, str) and reference not in references:
            target = follow(node) if follow else resolve(root, reference)
            if isinstance(target, dict):
                visit(target, references | {reference})
        for child in _children(node, _SAME_VALUE):
            visit(child, references)

    for start in nodes:
        visit(start, frozenset())
    return list(found.values())


def below(nodes: Iterable[JsonObject], step: Step) -> list[JsonObject]:
    """The schemas of one property, or of the items."""
    if step is EACH:
        return [child for node in nodes for child in _children(node, _ITEMS)]
    declared = [properties(node)[step] for node in nodes if step in properties(node)]
    return [child if isinstance(child, dict) else {} for child in declared]


def locate(root: JsonObject, path: ParameterPath) -> list[JsonObject]:
    """The schemas declared for a path; none if the tool has no such parameter."""
    nodes = [root]
    for step in path:
        nodes = below(branches(root, nodes), step)
    return nodes


def may_have(root: JsonObject, name: str) -> bool:
    """Whether a tool takes a parameter: it declares it, or takes any."""
    nodes = branches(root, [root])
    free_form = any(node.get("additionalProperties") or "patternProperties" in node for node in nodes)
    return free_form or not any("properties" in node for node in nodes) or bool(below(nodes, name))


def parameter_paths(root: JsonObject, most: int = 300) -> list[ParameterPath]:
    """The tool's parameters, shallowest first."""
    paths: list[ParameterPath] = [()]
    for path in paths:
        if len(paths) > most:
            break
        if len(path) < 6:
            nodes = branches(root, locate(root, path))
            steps: list[Step] = list(dict.fromkeys(name for node in nodes for name in properties(node)))
            paths += [(*path, step) for step in [*steps, EACH] if below(nodes, step)]
    return [path for path in paths if path and path[-1] is not EACH]


def allows_string(root: JsonObject, node: Any, seen: frozenset[int] = frozenset()) -> bool:
    if not isinstance(node, dict) or id(node) in seen:
        return node is not False

    def allows(child: Any) -> bool:
        return allows_string(root, child, seen | {id(node)})

    kinds = node.get("type", "string")
    options = [node["const"]] if "const" in node else node.get("enum", [""])
    return (
        "string" in (kinds if isinstance(kinds, list) else [kinds])
        and any(isinstance(option, str) for option in options)
        and allows(resolve(root, node.get("$ref")))
        and all(map(allows, node.get("allOf", [])))
        and all(any(map(allows, node[keyword])) for keyword in ("anyOf", "oneOf") if keyword in node)
    )


def define(root: JsonObject, name: str, target: Any) -> str:
    """Adds a copy of `target` to the root's definitions, and returns a reference to it."""
    old_draft = "definitions" in root or "draft-0" in str(root.get("$schema", ""))
    container = "definitions" if old_draft and "$defs" not in root else "$defs"
    definitions = root.setdefault(container, {})
    free = next(n for n in (name if i == 1 else f"{name}_{i}" for i in count(1)) if n not in definitions)
    definitions[free] = copy.deepcopy(target)
    if isinstance(target, dict):
        for node in list(walk(definitions[free])):
            for keyword in ("$schema", "$id", "$anchor", *DEFINITIONS):
                node.pop(keyword, None)
    return _reference(container, free)


def with_plain_references(schema: JsonObject) -> JsonObject:
    """A copy in which every reference names one whole top-level definition.

    A reference to a sibling property, or to the root, would otherwise change meaning when its target is edited.
    """
    root = copy.deepcopy(schema)
    plain = {
        id(target): _reference(container, name)
        for container in DEFINITIONS
        if isinstance(schema.get(container), dict)
        for name, target in schema[container].items()
    }
    pending = list(walk(root))
    while pending:
        node = pending.pop()
        target = resolve(schema, node.get("$ref"))
        if target is None:
            continue
        if id(target) not in plain:
            hint = "".join(filter(str.isalnum, node["$ref"].rpartition("/")[2])) or "root"
            plain[id(target)] = define(root, hint, target)
            pending += walk(resolve(root, plain[id(target)])) if isinstance(target, dict) else []
        node["$ref"] = plain[id(target)]
    return root


def _reference(container: str, name: str) -> str:
    return f"#/{container}/{quote(name.replace('~', '~0').replace('/', '~1'), safe='~$')}"
