"""Turns a caller's arguments into the source's."""

import copy
import json
from typing import Any

from counterfoil.catalog import schemas, validation
from counterfoil.catalog.policy.reshape import UNSET, Edit
from counterfoil.errors import Refusal
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.paths import EACH, ParameterPath, format_path

_STRICT_JSON = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


def to_source(
    arguments: JsonObject,
    schema: JsonObject,
    edit: Edit,
    validator: validation.Validator,
    source_validator: validation.Validator | None = None,
) -> JsonObject:
    """Validates against the advertised `schema`, undoes renames and adds values. Raises `invalid_arguments`."""
    _check_can_be_sent(arguments)
    faults = validation.faults(validator, arguments)
    if faults:
        arguments = _decode(schema, [schema], arguments)
        _check_can_be_sent(arguments)
        faults = validation.faults(validator, arguments)
    restored: JsonObject = _restore(arguments, edit, ())  # first, since an old name explains the faults best
    if faults:
        raise _invalid("; ".join(faults))
    # Not every schema can be edited exactly, so what the edits made of the call is checked too.
    if source_validator and (faults := validation.faults(source_validator, restored)):
        raise _invalid(f"with the gateway's renames undone and its values added, {'; '.join(faults)}")
    return restored


def _check_can_be_sent(arguments: JsonObject) -> None:
    """Python's JSON reader takes some values that cannot be written as JSON in UTF-8."""
    try:
        _STRICT_JSON.encode(arguments).encode()
    except UnicodeEncodeError:
        raise _invalid(jsontext.LONE_SURROGATE) from None
    except ValueError:
        raise _invalid("a number is NaN or too large for JSON") from None


def _invalid(reason: str) -> Refusal:
    return Refusal("invalid_arguments", f"Invalid arguments: {reason}. Nothing was sent. Correct them and call again.")


def _decode(root: JsonObject, starts: list[JsonObject], value: Any) -> Any:
    """Some clients send an object or an array as a string of JSON. Where no string is allowed, that is unambiguous."""
    if not starts:
        return value
    if isinstance(value, str) and not any(schemas.allows_string(root, node) for node in starts):
        decoded = jsontext.embedded(value)
        value = value if decoded is None else decoded
    nodes = schemas.branches(root, starts)
    if isinstance(value, dict):
        return {key: _decode(root, schemas.below(nodes, key), item) for key, item in value.items()}
    if isinstance(value, list):
        return [_decode(root, schemas.below(nodes, EACH), item) for item in value]
    return value


def _restore(value: Any, edit: Edit, where: ParameterPath) -> Any:
    if isinstance(value, list) and EACH in edit.children:
        return [_restore(item, edit.children[EACH], (*where, EACH)) for item in value]
    if value is not None and EACH in edit.children and edit.children[EACH].holds_fixed:
        raise _invalid(f"'{format_path(where)}' must be an array")
    if value is None and edit.holds_fixed:
        value = {}
    if not isinstance(value, dict):
        if edit.holds_fixed:
            raise _invalid(f"'{format_path(where)}' must be an object")
        return value
    if not edit.children:
        return value

    source_names = {new: old for old, new in edit.new_names.items()}
    restored: dict[Any, Any] = {}
    for key, item in value.items():
        child = edit.children.get(source_names.get(key, key), Edit())
        if child.fixed is not UNSET:
            raise _invalid(f"'{format_path((*where, key))}' is set by the gateway, so leave it out")
        if child.name and key not in source_names:
            raise _invalid(f"'{format_path((*where, key))}' is now called '{child.name}', so use that name alone")
        restored[source_names.get(key, key)] = _restore(item, child, (*where, key))
    return _supply(restored, edit)


def _supply(value: JsonObject, edit: Edit) -> JsonObject:
    """Adds fixed values and defaults, making the objects that they stand in where it must."""
    for step, child in edit.children.items():
        if step is EACH:
            continue
        if child.fixed is not UNSET:
            value[step] = copy.deepcopy(child.fixed)
        elif step in value:
            continue
        elif child.default is not UNSET:
            value[step] = _supply_within(copy.deepcopy(child.default), child)
        elif (child.holds_fixed or child.self_sufficient) and (made := _supply({}, child)):
            value[step] = made
    return value


def _supply_within(value: Any, edit: Edit) -> Any:
    """A default is written in the source's names, and must not get round a fixed value inside it."""
    if isinstance(value, list):
        return [_supply_within(item, edit.children.get(EACH, Edit())) for item in value]
    if isinstance(value, dict):
        return _supply({key: _supply_within(item, edit.children.get(key, Edit())) for key, item in value.items()}, edit)
    return _supply({}, edit) if edit.holds_fixed else value
