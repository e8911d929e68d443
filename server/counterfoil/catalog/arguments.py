"""A policy's renames, fixed values and defaults, applied in both directions.

`reshape` turns the source's schema into the one that callers see, once for each tool. `to_source` turns a caller's
arguments back into the source's, on every call. Both follow the same tree of `Edit`s.
"""

import copy
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, Final

import msgspec

from counterfoil.catalog import schemas
from counterfoil.catalog.policy import Policy
from counterfoil.errors import Refusal
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.paths import EACH, ParameterPath, Step, format_path, parse_path
from counterfoil.util.redaction import Redaction

if TYPE_CHECKING:
    from jsonschema_rs import Validator

UNSET: Final = object()
"""Stands for no value, since None is one that a policy can set."""
_BAD_NUMBER = "a number is NaN or too large for JSON"


@dataclass
class Edit:
    """What a policy does to one parameter and, through `children`, inside it. Keys are the source's names."""

    children: dict[Step, "Edit"] = field(default_factory=dict)
    name: str | None = None
    """The name that callers see, if it is renamed."""
    fixed: Any = UNSET
    default: Any = UNSET
    needs_no_input: bool = False
    """The policy supplies every required property, so an omitted object can be made up of defaults."""

    @property
    def new_names(self) -> dict[str, str]:
        return {step: child.name for step, child in self.children.items() if step is not EACH and child.name}

    @property
    def holds_fixed(self) -> bool:
        """Whether a property of this object has a fixed value, at any depth. Items of an array do not count."""
        return any(child.is_fixed or child.holds_fixed for step, child in self.children.items() if step is not EACH)

    @property
    def is_fixed(self) -> bool:
        return self.fixed is not UNSET

    def child(self, step: Step) -> "Edit":
        """An empty one, if the policy leaves that parameter alone."""
        return self.children.get(step) or Edit()

    def at(self, path: ParameterPath) -> "Edit":
        """The edit of a parameter inside this one. It is added if there is none."""
        edit = self
        for step in path:
            edit = edit.children.setdefault(step, Edit())
        return edit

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


# From the caller's arguments to the source's


def to_source(
    arguments: JsonObject,
    schema: JsonObject,
    edit: Edit,
    validator: "Validator",
    source_validator: "Validator | None" = None,
) -> JsonObject:
    """Validates against the advertised `schema`, undoes renames and adds values. Raises `invalid_arguments`."""
    _check_can_be_sent(arguments)
    errors = schemas.errors(validator, arguments)
    if errors:
        arguments = _decode_json_strings(schema, [schema], arguments)
        _check_can_be_sent(arguments)
        errors = schemas.errors(validator, arguments)

    # This raises first, since "that parameter has been renamed" explains more than the schema's errors do.
    source_arguments: JsonObject = _undo_edits(arguments, edit, ())
    if errors:
        raise invalid_arguments("; ".join(errors))

    # Not every schema can be edited exactly, so the outcome is checked against the source's own too.
    if source_validator:
        errors = schemas.errors(source_validator, source_arguments)
        if errors:
            raise invalid_arguments(f"with the gateway's renames undone and its values added, {'; '.join(errors)}")
    return source_arguments


def without_needless_nulls(arguments: JsonObject, schema: JsonObject) -> JsonObject:
    """Models write null for a parameter that they mean to leave out. One that the schema allows is kept."""

    @cache
    def refuses_null(path: ParameterPath) -> bool:
        try:
            return bool(schemas.locate(schema, path)) and not schemas.fits(schema, path, None)
        except (ValueError, RecursionError):  # A schema that cannot be read refuses nothing.
            return False

    def prune(value: Any, path: ParameterPath) -> Any:
        if isinstance(value, list):
            return [prune(item, (*path, EACH)) for item in value]
        if not isinstance(value, dict):
            return value
        kept = [key for key, item in value.items() if item is not None or not refuses_null((*path, key))]
        return {key: prune(value[key], (*path, key)) for key in kept}

    pruned: JsonObject = prune(arguments, ())
    return pruned


def _check_can_be_sent(arguments: JsonObject) -> None:
    """Python's JSON reader takes some values that cannot be written as JSON in UTF-8."""
    try:
        data = msgspec.json.encode(arguments)
    except UnicodeEncodeError:
        raise invalid_arguments(jsontext.LONE_SURROGATE) from None
    except ValueError:  # An integer of thousands of digits.
        raise invalid_arguments(_BAD_NUMBER) from None
    if b"null" in data and not jsontext.is_finite(arguments):  # msgspec writes NaN as null.
        raise invalid_arguments(_BAD_NUMBER)


def invalid_arguments(reason: str) -> Refusal:
    return Refusal("invalid_arguments", f"Invalid arguments: {reason}. Nothing was sent. Correct them and call again.")


def _decode_json_strings(root: JsonObject, declared: list[JsonObject], value: Any) -> Any:
    """Some clients send an object or an array as a string of JSON. Where no string is allowed, that is unambiguous.

    `declared` are the schemas of this value.
    """
    if not declared:
        return value
    if isinstance(value, str) and not any(schemas.allows_string(root, node) for node in declared):
        decoded = jsontext.embedded(value)
        if decoded is not None:
            value = decoded
    nodes = schemas.branches(root, declared)
    if isinstance(value, dict):
        return {key: _decode_json_strings(root, schemas.below(nodes, key), item) for key, item in value.items()}
    if isinstance(value, list):
        return [_decode_json_strings(root, schemas.below(nodes, EACH), item) for item in value]
    return value


def _undo_edits(value: Any, edit: Edit, path: ParameterPath) -> Any:
    """A value of the wrong type is refused wherever it would let the caller get round a fixed value."""
    if not edit.children:
        return value
    item_edit = edit.children.get(EACH)
    if item_edit and isinstance(value, list):
        return [_undo_edits(item, item_edit, (*path, EACH)) for item in value]
    if item_edit and item_edit.holds_fixed and value is not None:
        raise invalid_arguments(f"'{format_path(path)}' must be an array")

    if isinstance(value, dict):
        return _undo_edits_of_object(value, edit, path)
    if not edit.holds_fixed:
        return value
    if value is None:
        return _undo_edits_of_object({}, edit, path)
    raise invalid_arguments(f"'{format_path(path)}' must be an object")


def _undo_edits_of_object(value: JsonObject, edit: Edit, path: ParameterPath) -> JsonObject:
    source_names = {new: old for old, new in edit.new_names.items()}
    restored: JsonObject = {}
    for name, item in value.items():
        source_name = source_names.get(name, name)
        child = edit.child(source_name)
        child_path = (*path, name)
        if child.is_fixed:
            raise invalid_arguments(f"'{format_path(child_path)}' is set by the gateway, so leave it out")
        if child.name and name not in source_names:
            raise invalid_arguments(f"'{format_path(child_path)}' is now called '{child.name}', so use that name alone")
        restored[source_name] = _undo_edits(item, child, child_path)
    return _supply_values(restored, edit)


def _supply_values(value: JsonObject, edit: Edit) -> JsonObject:
    """Adds fixed values and defaults in place. An object that the caller left out is made, if it must hold some."""
    for name, child in edit.children.items():
        if name is EACH:
            continue
        if child.is_fixed:
            value[name] = copy.deepcopy(child.fixed)
        elif name in value:
            continue
        elif child.default is not UNSET:
            value[name] = _supply_in_default(copy.deepcopy(child.default), child)
        elif child.holds_fixed or child.needs_no_input:
            made = _supply_values({}, child)
            if made:
                value[name] = made
    return value


def _supply_in_default(default: Any, edit: Edit) -> Any:
    """A default is written in the source's names, and must not get round a fixed value inside it."""
    if isinstance(default, list):
        return [_supply_in_default(item, edit.child(EACH)) for item in default]
    if isinstance(default, dict):
        supplied = {name: _supply_in_default(item, edit.child(name)) for name, item in default.items()}
        return _supply_values(supplied, edit)
    if edit.holds_fixed:
        return _supply_values({}, edit)
    return default


# From the source's schema to the one that callers see


def reshape(schema: JsonObject, policy: Policy, redaction: Redaction) -> tuple[JsonObject, Edit]:
    """The advertised schema, and the edits that lead back from it. The policy's paths must exist."""
    edit = edits_of(policy)
    if not edit.children:
        return schema, edit
    root = schemas.with_plain_references(schema)
    _edit_schemas(root, [root], edit)
    for text, value in policy.defaults.items():
        path = parse_path(text)
        for node in schemas.locate(root, edit.advertised(path)):
            node.pop("default", None)
            if redaction.mask(value, set(), path) == value:  # A secret default is used, but not shown.
                node["default"] = as_advertised(value, edit.at(path))
    return root, edit


def _edit_schemas(root: JsonObject, starts: list[JsonObject], edit: Edit) -> None:
    """Edits in place every schema that describes one value, and those of the values inside it."""
    nodes = schemas.branches(root, starts, follow=lambda node: _unshared_target(root, node))
    rejected = [_rejected_values(root, node, edit) for node in nodes]
    for step, child in edit.children.items():
        if child.children:
            _edit_schemas(root, schemas.below(nodes, step), child)
    for node in nodes:
        _edit_node(node, edit)
    edit.needs_no_input = not any(schemas.required(node) for node in nodes)
    # A branch or a condition that the supplied value fails must go on failing once the parameter is left out.
    for node, names in zip(nodes, rejected, strict=True):
        for name in names:
            if edit.children[name].is_fixed:
                node["not"] = {}  # Nothing satisfies this schema.
            else:
                node["required"] = [*schemas.required(node), edit.new_names.get(name, name)]


def _rejected_values(root: JsonObject, node: JsonObject, edit: Edit) -> list[str]:
    """The properties for which this one schema does not allow the policy's value."""
    rejected = []
    for name, declared in schemas.properties(node).items():
        child = edit.child(name)
        supplied = child.fixed if child.is_fixed else child.default
        if supplied is not UNSET and not schemas.accepts(root, [declared], supplied):
            rejected.append(name)
    return rejected


def _unshared_target(root: JsonObject, node: JsonObject) -> Any:
    """The definition behind a reference, copied first if anything else uses it."""
    reference = node["$ref"]
    target = schemas.resolve(root, reference)
    if isinstance(target, dict) and sum(other.get("$ref") == reference for other in schemas.walk(root)) > 1:
        node["$ref"] = schemas.define(root, schemas.name_from(reference), target)
    return schemas.resolve(root, node["$ref"])


def _edit_node(node: JsonObject, edit: Edit) -> None:
    """Renames and hides properties in each keyword of one schema that can name them."""
    new_names = edit.new_names
    hidden = {step for step, child in edit.children.items() if child.is_fixed}
    supplied = hidden | {step for step, child in edit.children.items() if child.default is not UNSET}

    def still_needed(names: list[str]) -> list[str]:
        return [new_names.get(name, name) for name in names if name not in supplied]

    for keyword in ("properties", "dependentRequired", "dependentSchemas", "dependencies"):
        if not isinstance(node.get(keyword), dict):
            continue
        edited = {}
        for name, value in node[keyword].items():
            if name not in hidden:
                edited[new_names.get(name, name)] = still_needed(value) if isinstance(value, list) else value
        node[keyword] = edited

    if schemas.required(node):
        node["required"] = still_needed(schemas.required(node))
        if not node["required"]:  # Draft 4 forbids an empty list.
            del node["required"]
    if new_names and isinstance(node.get("propertyNames"), dict):
        node["propertyNames"] = {"anyOf": [node["propertyNames"], {"enum": list(new_names.values())}]}
    discriminator = node.get("discriminator")
    if isinstance(discriminator, dict) and discriminator.get("propertyName") in new_names:
        discriminator["propertyName"] = new_names[discriminator["propertyName"]]

    for keyword in ("default", "const"):
        if keyword in node:
            node[keyword] = as_advertised(node[keyword], edit)
    for keyword in ("examples", "enum"):
        if isinstance(node.get(keyword), list):
            node[keyword] = [as_advertised(value, edit) for value in node[keyword]]


def as_advertised(value: Any, edit: Edit) -> Any:
    """A value that is written in the source's names, as a caller would send it."""
    if isinstance(value, list) and EACH in edit.children:
        return [as_advertised(item, edit.children[EACH]) for item in value]
    if not isinstance(value, dict):
        return value
    advertised = {}
    for name, item in value.items():
        child = edit.child(name)
        if not child.is_fixed:
            advertised[child.name or name] = as_advertised(item, child)
    return advertised
