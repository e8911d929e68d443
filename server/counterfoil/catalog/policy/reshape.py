"""Applies a policy's renames, fixed values and defaults to the schema that callers see."""

from dataclasses import dataclass, field
from typing import Any, Final

from counterfoil.catalog import schemas, validation
from counterfoil.catalog.policy.model import Policy
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.paths import EACH, ParameterPath, Step, parse_path
from counterfoil.util.redaction import Redaction

UNSET: Final = object()


@dataclass
class Edit:
    """What a policy does to one parameter and, through `children`, inside it. Keys are the source's names."""

    children: dict[Step, "Edit"] = field(default_factory=dict)
    name: str | None = None
    fixed: Any = UNSET
    default: Any = UNSET
    self_sufficient: bool = False
    """The policy supplies every required property, so an omitted object can be made up of defaults."""

    @property
    def new_names(self) -> dict[str, str]:
        return {step: child.name for step, child in self.children.items() if step is not EACH and child.name}

    @property
    def holds_fixed(self) -> bool:
        return any(c.fixed is not UNSET or c.holds_fixed for step, c in self.children.items() if step is not EACH)

    def at(self, path: ParameterPath) -> "Edit":
        return self.children.setdefault(path[0], Edit()).at(path[1:]) if path else self

    def advertised(self, path: ParameterPath) -> ParameterPath:
        """A source's path, as the caller spells it."""
        if not path or path[0] not in self.children:
            return path
        child = self.children[path[0]]
        return (child.name or path[0], *child.advertised(path[1:]))


def edits_of(policy: Policy) -> Edit:
    edit = Edit()
    for path, name in policy.rename.items():
        edit.at(parse_path(path)).name = name
    for path, value in policy.fixed.items():
        edit.at(parse_path(path)).fixed = value
    for path, value in policy.defaults.items():
        edit.at(parse_path(path)).default = value
    return edit


def reshape(schema: JsonObject, policy: Policy, redaction: Redaction) -> tuple[JsonObject, Edit]:
    """The advertised schema, and the edits that lead back from it. The policy's paths must exist."""
    edit = edits_of(policy)
    if not edit.children:
        return schema, edit
    root = schemas.with_plain_references(schema)
    _apply(root, [root], edit)
    for text, value in policy.defaults.items():
        path = parse_path(text)
        for node in schemas.locate(root, edit.advertised(path)):
            node.pop("default", None)
            if redaction.mask(value, set(), path) == value:  # a secret default is used, but not shown
                node["default"] = as_advertised(value, edit.at(path))
    return root, edit


def _apply(root: JsonObject, starts: list[JsonObject], edit: Edit) -> None:
    nodes = schemas.branches(root, starts, follow=lambda node: _own_target(root, node))
    rejected = [_rejected_values(root, node, edit) for node in nodes]
    for step, child in edit.children.items():
        if child.children:
            _apply(root, schemas.below(nodes, step), child)
    for node in nodes:
        _edit_node(node, edit)
    edit.self_sufficient = not any(schemas.required(node) for node in nodes)
    # A branch or a condition that the supplied value fails must go on failing once the parameter is left out.
    for node, names in zip(nodes, rejected, strict=True):
        for name in names:
            if edit.children[name].fixed is UNSET:
                node["required"] = [*schemas.required(node), edit.new_names.get(name, name)]
            else:
                node["not"] = {}


def _rejected_values(root: JsonObject, node: JsonObject, edit: Edit) -> list[str]:
    """The properties for which this one schema does not allow the policy's value."""
    supplied = {step: child.default if child.fixed is UNSET else child.fixed for step, child in edit.children.items()}
    return [
        name
        for name, declared in schemas.properties(node).items()
        if supplied.get(name, UNSET) is not UNSET and not validation.accepts(root, [declared], supplied[name])
    ]


def _own_target(root: JsonObject, node: JsonObject) -> Any:
    """The definition behind a reference, copied first if anything else uses it."""
    reference = node["$ref"]
    target = schemas.resolve(root, reference)
    if isinstance(target, dict) and sum(other.get("$ref") == reference for other in schemas.walk(root)) > 1:
        node["$ref"] = schemas.define(root, "".join(filter(str.isalnum, reference.rpartition("/")[2])), target)
    return schemas.resolve(root, node["$ref"])


def _edit_node(node: JsonObject, edit: Edit) -> None:
    new = edit.new_names
    hidden = {step for step, child in edit.children.items() if child.fixed is not UNSET}
    supplied = hidden | {step for step, child in edit.children.items() if child.default is not UNSET}

    def still_needed(names: list[str]) -> list[str]:
        return [new.get(name, name) for name in names if name not in supplied]

    for keyword in ("properties", "dependentRequired", "dependentSchemas", "dependencies"):
        if isinstance(node.get(keyword), dict):
            node[keyword] = {
                new.get(name, name): still_needed(value) if isinstance(value, list) else value
                for name, value in node[keyword].items()
                if name not in hidden
            }
    if schemas.required(node):
        node["required"] = still_needed(schemas.required(node))
        if not node["required"]:  # draft 4 forbids an empty list
            del node["required"]
    if isinstance(names := node.get("propertyNames"), dict) and new:
        node["propertyNames"] = {"anyOf": [names, {"enum": list(new.values())}]}
    if isinstance(tag := node.get("discriminator"), dict) and tag.get("propertyName") in new:
        tag["propertyName"] = new[tag["propertyName"]]
    for keyword in ("default", "const"):
        if keyword in node:
            node[keyword] = as_advertised(node[keyword], edit)
    for keyword in ("examples", "enum"):
        if isinstance(node.get(keyword), list):
            node[keyword] = [as_advertised(value, edit) for value in node[keyword]]


def as_advertised(value: Any, edit: Edit) -> Any:
    if isinstance(value, list) and EACH in edit.children:
        return [as_advertised(item, edit.children[EACH]) for item in value]
    if not isinstance(value, dict):
        return value
    edits = ((key, item, edit.children.get(key, Edit())) for key, item in value.items())
    return {child.name or key: as_advertised(item, child) for key, item, child in edits if child.fixed is UNSET}
