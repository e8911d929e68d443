"""The forms on a tool's page: from a policy to their fields, and from their fields to an edit."""

import json
from typing import Any

from counterfoil.catalog import schemas
from counterfoil.catalog.policy import difference
from counterfoil.errors import Problem
from counterfoil.rules.rules import Rule
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.paths import format_path
from counterfoil.util.redaction import MASK
from counterfoil_admin.console.formats import pretty
from counterfoil_admin.console.pages import parse_fields
from counterfoil_admin.console.sessions import Form
from counterfoil_admin.operations.tools import DraftView, PolicyEdit, ToolView

# A policy's fields, by the kind of input that edits them.
SWITCHES = ("enabled", "require_receipt", "require_approval", "show_receipt", "pin", "watch")
_ONE_LINE_TEXTS = ("effect", "repeat", "rate_limit", "grounds", "failed_if")
_JSON_OBJECTS = ("confirm", "preview", "fixed", "defaults")
_PARAMETER_LISTS = ("grounded", "redact")
_RENAME_PREFIX = "rename:"
_DRAFT_PREFIX = "draft:"


def form_of(tool: ToolView) -> Form:
    """Its field `loaded` repeats the others, so that an edit can be told apart from someone else's."""
    policy = tool.model_dump()
    fields = [
        ("revision", str(tool.revision)),
        ("description", policy["description"] or ""),
        ("timeout_seconds", f"{policy['timeout_seconds']:g}"),
    ]
    for name in SWITCHES:
        if policy[name]:
            fields.append((name, "on"))
    for name in _ONE_LINE_TEXTS:
        # A browser drops line breaks from such a field, which would then look like an edit.
        lines = (policy[name] or "").splitlines()
        fields.append((name, " ".join(lines)))
    for name in _JSON_OBJECTS:
        fields.append((name, pretty(policy[name]) if policy[name] else ""))
    for name in _PARAMETER_LISTS:
        fields += [(name, path) for path in policy[name]]
    for path, new_name in policy["rename"].items():
        fields.append((_RENAME_PREFIX + path, new_name))
    return Form([*fields, ("loaded", json.dumps(fields))])


def on_current_policy(tool: ToolView, stale: Form) -> Form:
    """The tool's form as it is now, with the fields that were edited in a stale one."""
    current = form_of(tool)
    try:
        loaded = Form([(str(name), str(value)) for name, value in json.loads(stale.get("loaded", ""))])
    except (TypeError, ValueError, RecursionError):
        return current
    edited = {name for name in (*stale, *loaded) if _typed(stale, name) != _typed(loaded, name)} - {"loaded"}
    kept = [(name, value) for name, value in current.multi_items() if name not in edited]
    return Form(kept + [(name, value) for name, value in stale.multi_items() if name in edited])


def _typed(form: Form, name: str) -> list[str]:
    return sorted(value.replace("\r\n", "\n").strip() for value in form.getlist(name) if value.strip())


def edit_from(tool: ToolView, form: Form) -> PolicyEdit:
    """Only what was edited, so that other fields make no override and masked values are kept."""
    before = _policy_from(form_of(tool))
    after = _policy_from(form)
    reverted = form.getlist("revert")
    patch: JsonObject = dict.fromkeys(reverted)
    emptied = []
    for name, value in after.items():
        if name in reverted:
            continue
        if name in ("fixed", "defaults") and isinstance(value, dict):
            _check_values(name, before[name] or {}, value)
        if value == before[name]:
            continue
        if value is None:
            emptied.append(name)
        else:
            patch[name] = difference(before[name], value)
    return PolicyEdit(patch=patch, emptied=emptied)


def _check_values(name: str, before: JsonObject, after: JsonObject) -> None:
    """Refuses what a merge patch would not save as it was typed."""
    for path, value in after.items():
        if path in before and before[path] == value:
            continue
        if _has_null(value):
            advice = "Give it a value, or remove the entry."
            raise Problem("invalid_policy", f"{name}: {path} has a null, which a policy cannot hold. {advice}")
        if before.get(path) == MASK and isinstance(value, dict):  # a patch would merge it with what is hidden
            raise Problem("invalid_policy", f"{name}: to replace {path} with an object, first save without it.")


def _has_null(value: Any) -> bool:
    """A null inside a list does not count, since a patch replaces a list whole."""
    return any(map(_has_null, value.values())) if isinstance(value, dict) else value is None


def _policy_from(form: Form) -> JsonObject:
    policy: JsonObject = {name: name in form for name in SWITCHES}
    for name in ("description", *_ONE_LINE_TEXTS):
        policy[name] = form.get(name, "").replace("\r\n", "\n").strip() or None
    for name in ("timeout_seconds", *_JSON_OBJECTS):
        value = _parse_json(name, form.get(name, ""))
        policy[name] = None if value == {} else value
    for name in _PARAMETER_LISTS:
        policy[name] = sorted(form.getlist(name))
    policy["rename"] = {}
    for key, new_name in form.items():
        if key.startswith(_RENAME_PREFIX) and new_name.strip():
            policy["rename"][key.removeprefix(_RENAME_PREFIX)] = new_name.strip()
    return policy


def _parse_json(name: str, text: str) -> Any:
    if not text.strip():
        return None
    try:
        return jsontext.loads_input(text.encode())
    except ValueError as error:
        expected = "a number" if name == "timeout_seconds" else f"valid JSON ({error})"
        raise Problem("invalid_policy", f"{name}: this is not {expected}.") from None


def parameter_paths(tool: ToolView) -> list[str]:
    """Those in its schema, and any others that its policy names."""
    policy = tool.model_dump()
    declared = map(format_path, schemas.parameter_paths(tool.source_definition["inputSchema"]))
    return list(dict.fromkeys([*declared, *policy["rename"], *policy["grounded"], *policy["redact"]]))


def examples_for(tool: ToolView, draft: DraftView) -> dict[str, str]:
    """For the fields that take JSON. They name the tool's own parameters, so that each can be saved as it stands."""
    examples: JsonObject = {"confirm": {"that": "result.ok"}}
    if draft.look_up:
        examples["preview"] = draft.look_up
        examples["confirm"] = draft.policy.get("confirm") or {"that": "check_failed", **draft.look_up}
    schema = tool.source_definition["inputSchema"]
    for path in schemas.parameter_paths(schema):
        fitting = [value for value in ("text", 20, True) if schemas.fits(schema, path, value)]
        if fitting:
            examples["fixed"] = examples["defaults"] = {format_path(path): fitting[0]}
            break
    texts = {name: json.dumps(example, ensure_ascii=False) for name, example in examples.items()}
    return texts | {"when": _example_condition(schema)}


def _example_condition(schema: JsonObject) -> str:
    conditions = {"number": "> 100", "integer": "> 100", "string": '== "main"'}
    for kind, condition in conditions.items():
        for name, declared in schemas.properties(schema).items():
            if isinstance(declared, dict) and declared.get("type") == kind and name.isidentifier() and name.isascii():
                return f"arguments.{name} {condition}"
    return 'client == "intern"'


# Rules


def rules_from(tool: ToolView, form: Form) -> list[JsonObject]:
    """The override's rules, without the one that the form names, or else with the one that it describes."""
    kept = [rule for rule in tool.rules_by_layer if rule.layer == "override" and str(rule.number) != form.get("number")]
    rules = [rule.model_dump(include={"when", "then", "reason"}, exclude_none=True) for rule in kept]
    if "number" in form:
        return rules
    typed = {name: form.get(name, "").strip() for name in ("when", "then", "reason")}
    added = parse_fields(Rule, {name: text for name, text in typed.items() if text}).model_dump(exclude_none=True)
    if added in rules:
        raise Problem("conflict", f"{tool.name} has this rule already.")
    return [*rules, added]


# The drafted guards


def edit_from_draft(form: Form) -> PolicyEdit:
    """Each ticked box carries its value, so what is saved is what the page described."""
    patch = {}
    for key, value in form.items():
        if key.startswith(_DRAFT_PREFIX):
            name = key.removeprefix(_DRAFT_PREFIX)
            patch[name] = _parse_json(name, value)
    look_up = _parse_json("look_up", form.get("look_up", ""))
    if form.get("deleted_if") and isinstance(look_up, dict):
        patch["confirm"] = {"that": _deleted_if(form), **look_up}
    if not patch:
        raise Problem("invalid_request", "Tick at least one guard to add.")
    return PolicyEdit(patch=patch)


def _deleted_if(form: Form) -> str:
    """The JMESPath for an admin's answer to how the look-up shows a deleted record."""
    if form["deleted_if"] == "error":
        return "check_failed"
    field = form.get("deleted_field", "").strip()
    value = form.get("deleted_value", "").strip()
    if not field or not value:
        raise Problem("invalid_request", "Fill in the field and the value that mark a deleted record.")
    steps = [step if step.isidentifier() and step.isascii() else json.dumps(step) for step in field.split(".")]
    is_json = value in ("true", "false") or value.isdecimal()
    literal = f"`{value}`" if is_json else "'" + value.strip("\"'").replace("'", "\\'") + "'"
    return f"check.{'.'.join(steps)} == {literal}"
