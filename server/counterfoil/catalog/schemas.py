"""Reads tools' JSON Schemas, and validates values against them. A `$ref` outside the schema is never fetched."""

import copy
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.paths import EACH, ParameterPath, Step

# The library takes 4 MB, and the Python client only reads schemas. So it is imported when one is first compiled.
if TYPE_CHECKING:
    from jsonschema_rs import ValidationError, Validator

DEFINITIONS = ("$defs", "definitions")
# The keywords that hold other schemas: of the same value, of its items, and of its properties.
_SAME_VALUE = ("allOf", "anyOf", "oneOf", "if", "then", "else", "not", "dependentSchemas", "dependencies")
_ITEMS = ("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains")
_PROPERTIES = ("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames")
# Those of them whose value maps names to schemas.
_MAPS = frozenset({"properties", "patternProperties", "dependentSchemas", "dependencies", *DEFINITIONS})
# Many servers write an older draft's keywords without saying so.
_OLDER_DRAFTS = ("http://json-schema.org/draft-07/schema#", "http://json-schema.org/draft-04/schema#")
_MAX_PATH_LENGTH = 6


def _children(node: JsonObject, keywords: Iterable[str]) -> Iterator[JsonObject]:
    for keyword in keywords:
        value = node.get(keyword)
        if keyword in _MAPS and isinstance(value, dict):
            value = list(value.values())
        if isinstance(value, dict):
            yield value
        elif isinstance(value, list):
            yield from (child for child in value if isinstance(child, dict))


def walk(node: JsonObject) -> Iterator[JsonObject]:
    """Every schema written inside `node`. Data, such as a default or a property named "$ref", is not one."""
    yield node
    for child in _children(node, (*_SAME_VALUE, *_ITEMS, *_PROPERTIES, *DEFINITIONS)):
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
    own_id = str(root.get("$id", "")).rstrip("#")
    if document not in ("", own_id):
        return None
    if not fragment or fragment.startswith("/"):
        return _follow_pointer(root, unquote(fragment))
    for node in walk(root):
        if fragment == node.get("$anchor") or reference == node.get("$id"):
            return node
    return None


def _follow_pointer(root: JsonObject, pointer: str) -> Any:
    """A JSON Pointer, RFC 6901."""
    target: Any = root
    for token in pointer.split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        if not isinstance(target, dict):
            return None
        target = target.get(token.replace("~1", "/").replace("~0", "~"))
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


def may_have(root: JsonObject, name: str, parent: ParameterPath = ()) -> bool:
    """Whether a tool takes a parameter: it declares it, or takes any."""
    nodes = branches(root, locate(root, parent))
    free_form = any(node.get("additionalProperties") or "patternProperties" in node for node in nodes)
    return free_form or not any("properties" in node for node in nodes) or bool(below(nodes, name))


def parameter_paths(root: JsonObject, most: int = 300) -> list[ParameterPath]:
    """The tool's parameters, shallowest first. A recursive schema has no end of them, hence the limits."""
    paths: list[ParameterPath] = [()]
    for path in paths:  # The list grows meanwhile, which makes this a breadth-first search.
        if len(paths) > most:
            break
        if len(path) >= _MAX_PATH_LENGTH:
            continue
        nodes = branches(root, locate(root, path))
        names = dict.fromkeys(name for node in nodes for name in properties(node))
        steps: list[Step] = [*names, EACH]
        paths += [(*path, step) for step in steps if below(nodes, step)]
    return [path for path in paths if path and path[-1] is not EACH]


def allows_string(root: JsonObject, node: Any, seen: frozenset[int] = frozenset()) -> bool:
    if not isinstance(node, dict) or id(node) in seen:
        return node is not False

    def allows(child: Any) -> bool:
        return allows_string(root, child, seen | {id(node)})

    types = node.get("type", "string")
    if not isinstance(types, list):
        types = [types]
    if "string" not in types:
        return False
    options = [node["const"]] if "const" in node else node.get("enum", [""])
    if not any(isinstance(option, str) for option in options):
        return False
    if not allows(resolve(root, node.get("$ref"))) or not all(map(allows, node.get("allOf", []))):
        return False
    return all(any(map(allows, node[keyword])) for keyword in ("anyOf", "oneOf") if keyword in node)


def define(root: JsonObject, name: str, target: Any) -> str:
    """Adds a copy of `target` to the root's definitions, and returns a reference to it."""
    is_old_draft = "definitions" in root or "draft-0" in str(root.get("$schema", ""))
    container = "definitions" if is_old_draft and "$defs" not in root else "$defs"
    definitions = root.setdefault(container, {})
    free_name = name
    number = 1
    while free_name in definitions:
        number += 1
        free_name = f"{name}_{number}"

    definitions[free_name] = copy.deepcopy(target)
    if isinstance(target, dict):
        for node in list(walk(definitions[free_name])):
            for keyword in ("$schema", "$id", "$anchor", *DEFINITIONS):
                node.pop(keyword, None)
    return _reference(container, free_name)


def name_from(reference: str) -> str:
    """A name for a copy of what the reference points at."""
    last_part = reference.rpartition("/")[2]
    return "".join(filter(str.isalnum, last_part))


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
            reference = define(root, name_from(node["$ref"]) or "root", target)
            plain[id(target)] = reference
            if isinstance(target, dict):  # The copy's own references must be made plain too.
                pending += walk(resolve(root, reference))
        node["$ref"] = plain[id(target)]
    return root


def _reference(container: str, name: str) -> str:
    return f"#/{container}/{quote(name.replace('~', '~0').replace('/', '~1'), safe='~$')}"


# Validation


def compile_schema(schema: JsonObject) -> "Validator":
    """Raises ValueError if no draft can read the schema."""
    import jsonschema_rs

    reasons = []
    for candidate in _readings(schema):
        try:
            # The mask keeps values, which may be secrets, out of messages.
            return jsonschema_rs.validator_for(candidate, validate_formats=False, offline=True, mask="the value")
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            reasons.append(str(error).partition("\n")[0])
    raise ValueError(reasons[1])


def _readings(schema: JsonObject) -> Iterator[JsonObject]:
    """The schema as it is, and then ever more lenient ways to read it."""
    yield schema
    readable = _readable(schema)
    yield readable
    for draft in _OLDER_DRAFTS:
        yield readable | {"$schema": draft}


def errors(validator: "Validator", value: Any, most: int = 5) -> list[str]:
    """Why the value is not valid, in words for the caller. Empty if it is."""
    try:
        if validator.is_valid(value):
            return []
        return [_describe(error) for error in islice(validator.iter_errors(value), most)]
    except UnicodeEncodeError:
        return [jsontext.LONE_SURROGATE]


def fits(schema: JsonObject, path: ParameterPath, value: Any) -> bool:
    """Whether `value` is allowed for one parameter."""
    root = with_plain_references(schema)
    return accepts(root, locate(root, path), value)


def accepts(root: JsonObject, nodes: list[JsonObject], value: Any) -> bool:
    """Whether any of these parts of a schema allows `value`. The root's references must be plain."""
    shared = {keyword: root[keyword] for keyword in ("$schema", *DEFINITIONS) if keyword in root}
    return not errors(compile_schema({**shared, "anyOf": nodes}), value)


def _readable(schema: JsonObject) -> JsonObject:
    """Without what this validator cannot read and a source may well have: the source still checks it."""
    import jsonschema_rs

    schema = copy.deepcopy(schema)
    for node in list(walk(schema)):
        if isinstance(node.get("required"), bool):  # Draft 3 wrote it so.
            del node["required"]
        if "pattern" in node:
            try:
                jsonschema_rs.validator_for({"pattern": node["pattern"]})
            except ValueError:  # It is in another dialect of regular expressions.
                del node["pattern"]
    return schema


def _describe(error: "ValidationError") -> str:
    # A choice between a model and null hides the useful error one level down.
    for branch in getattr(error.kind, "context", None) or ():
        for inner in branch:
            if len(inner.instance_path) > len(error.instance_path) or inner.kind.name == "required":
                return _describe(inner)
    where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error.instance_path)
    return f"{where[1:100]}: {error.message[:300]}" if where else error.message[:300]
