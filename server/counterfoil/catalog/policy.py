"""A tool's policy, and how its layers merge.

From first to last, the layers are a Python tool's decorator, the config's globs, the config's table for the exact name,
and an admin's overrides.
"""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from counterfoil.errors import Problem
from counterfoil.rules.rules import Rule
from counterfoil.util import jsontext
from counterfoil.util.expressions import check_expression, references
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil.util.paths import EACH, format_path, parse_path
from counterfoil.util.redaction import MASK
from counterfoil.util.values import is_glob

Policies = Mapping[str, JsonObject]
"""The config's `[tools]` tables, by name or glob, in file order."""

_PERIODS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_VALUE_FIELDS = ("fixed", "defaults")
_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_NEW_NAME = re.compile(r"[^\s.\[\]\\\x00-\x1f]{1,64}")


def is_valid_name(name: str) -> bool:
    """Whether a tool can be advertised under it."""
    return bool(_TOOL_NAME.fullmatch(name))


def parse_rate(text: str) -> tuple[int, int]:
    """Calls, and the seconds within which they are counted."""
    match = re.fullmatch(r"([1-9][0-9]{0,6}) ?/ ?(second|minute|hour|day)", text)
    if not match:
        raise ValueError('write a rate like "10/minute" (second, minute, hour or day), or "none"')
    return int(match[1]), _PERIODS[match[2]]


def _check_path(text: str) -> str:
    return format_path(parse_path(text))


def _check_parameter(text: str) -> str:
    if parse_path(text)[-1] is EACH:
        raise ValueError(f"{text!r} names an array's items, not a parameter; drop the last []")
    return _check_path(text)


PathText = Annotated[str, AfterValidator(_check_path)]
ParameterText = Annotated[str, AfterValidator(_check_parameter)]


def _expression(*roots: str) -> AfterValidator:
    return AfterValidator(lambda text: check_expression(text, roots or None))


class Confirm(Input):
    that: Annotated[str, _expression("arguments", "result", "check", "check_failed", "check_status")] = Field(
        description="JMESPath that must hold for the call to count as succeeded."
    )
    tool: str | None = Field(default=None, description="A look-up that reads the record back. Its result is `check`.")
    arguments: dict[str, Annotated[str, _expression("arguments", "result")]] = Field(
        default_factory=dict, description="The look-up's parameters, and the JMESPath that gives each."
    )

    @model_validator(mode="after")
    def _check_read_back(self) -> Self:
        read = {name for name, *_ in references(self.that)}
        reads_back = bool(read & {"check", "check_failed", "check_status"})
        if not self.tool and (reads_back or self.arguments):
            raise ValueError("name the look-up that reads the record back in `tool`")
        if self.tool and not reads_back:
            raise ValueError(
                "`that` must look at `check`, `check_failed` or `check_status`, or the read-back decides nothing"
            )
        if not reads_back and "result" not in read:
            raise ValueError("`that` must look at `result`, or it confirms nothing")
        return self


class Preview(Input):
    tool: str = Field(description="A look-up that fetches the record for the approver.")
    arguments: dict[str, Annotated[str, _expression("arguments")]] = Field(
        default_factory=dict, description="Its parameters, and the JMESPath that gives each."
    )


class Policy(Input):
    enabled: bool = Field(default=True, description="Off: not listed, and refused at call time.")
    require_receipt: bool = Field(
        default=True,
        description="Store the intent first, send at most once, and sign a receipt. Off by default for a "
        "read-only tool.",
    )
    rename: dict[ParameterText, str] = Field(
        default_factory=dict, description="The source's parameter path, and the name that callers see."
    )
    description: str | None = Field(default=None, description="Replaces the source's description.")
    fixed: dict[ParameterText, Any] = Field(default_factory=dict, description="Hidden parameters with set values.")
    defaults: dict[ParameterText, Any] = Field(
        default_factory=dict, description="Values for parameters that the caller omits."
    )
    effect: str | None = Field(
        default=None,
        pattern=r"^[a-z][a-z_]{0,30}$",
        description="What it does, for judging claims: create, update, delete, send, request, read... By default,"
        " from its name.",
    )
    repeat: Literal["guard", "allow"] = Field(default="guard", description="`allow` lets identical calls through.")
    timeout_seconds: float = Field(default=60, gt=0, le=86400, description="How long to wait for the source.")
    rate_limit: str | None = Field(default=None, description='Such as "10/minute", per client.')
    redact: list[PathText] = Field(
        default_factory=list, description="Names or paths to mask in traces, besides names like password."
    )
    grounded: list[PathText] = Field(
        default_factory=list, description="Paths whose values the client must have seen, or been given by the user."
    )
    watch: bool = Field(
        default=False, description="Send a call that grounding or a rule would stop, and note that in its trace."
    )
    grounds: Annotated[str, _expression()] | None = Field(
        default=None, description="JMESPath over this tool's result that picks the values it grounds."
    )
    failed_if: Annotated[str, _expression("arguments", "result")] | None = Field(
        default=None,
        description="JMESPath that holds when the action failed. It replaces the reading of a failure from the "
        "result's body.",
    )
    confirm: Confirm | None = Field(default=None, description="How to check that the effect happened.")
    require_approval: bool = Field(default=False, description="Hold each call for a decision.")
    rules: list[Rule] = Field(
        default_factory=list,
        description="Conditions that deny a call or hold it. An override's rules are added to the file's.",
    )
    preview: Preview | None = Field(default=None, description="How to fetch the real record for the approver.")
    show_receipt: bool = Field(default=False, description="Also append the receipt's id to the result as text.")
    pin: bool = Field(
        default=False, description="Refuse calls after the source changes the tool, until an admin accepts the change."
    )

    @field_validator("rename", mode="before")
    @classmethod
    def _flatten(cls, rename: Any) -> Any:
        """TOML reads an unquoted `filter.status = "state"` as a nested table."""
        if not isinstance(rename, dict):
            return rename
        flat: JsonObject = {}
        for path, name in rename.items():
            if not isinstance(name, dict):
                flat[path] = name
                continue
            for inner_path, inner_name in cls._flatten(name).items():
                flat[f"{path}.{inner_path}"] = inner_name
        return flat

    @field_validator("rename")
    @classmethod
    def _check_new_names(cls, rename: dict[str, str]) -> dict[str, str]:
        for path, name in rename.items():
            if not _NEW_NAME.fullmatch(name):
                raise ValueError(
                    f"the new name for {path!r} must be the last segment only: 1 to 64 characters, "
                    "with no space, dot or bracket"
                )
        return rename

    @field_validator("fixed", "defaults")
    @classmethod
    def _check_values(cls, values: JsonObject) -> JsonObject:
        for path, value in values.items():
            plain = all(isinstance(leaf, str | int | float | None) for leaf in jsontext.leaves(value))
            if not plain or not jsontext.is_finite(value):
                raise ValueError(f"the value for {path!r} is not JSON; put a date or a time in quotes")
            if MASK in jsontext.leaves(value):
                raise ValueError(f"the value for {path!r} holds the mask {MASK}; send the real value or omit it")
        return values

    @field_validator("rate_limit")
    @classmethod
    def _check_rate(cls, rate: str | None) -> str | None:
        if rate not in (None, "none"):
            parse_rate(str(rate))
        return rate


def check_layer(layer: Any) -> JsonObject:
    """The fields that one layer sets, validated. Raises `invalid_policy`."""
    return Policy.parse(layer, "invalid_policy").model_dump(exclude_unset=True)


def resolve_policy(merged: JsonObject) -> Policy:
    """The policy in force, given its merged layers."""
    if _implying_receipt(merged):
        merged = merged | {"require_receipt": True}
    return Policy.parse(merged, "invalid_policy")


def _implying_receipt(layer: JsonObject) -> list[str]:
    """The fields that it sets which work only for an action."""
    return [field for field in ("grounded", "confirm", "require_approval") if layer.get(field)]


def glob_layers(policies: Policies, name: str) -> list[JsonObject]:
    """What the config's globs say of a tool, in file order."""
    return [layer for pattern, layer in policies.items() if is_glob(pattern) and fnmatchcase(name, pattern)]


def config_layers(policies: Policies, name: str) -> list[JsonObject]:
    return [*glob_layers(policies, name), policies.get(name, {})]


def merge_layers(layers: Iterable[JsonObject]) -> JsonObject:
    """A later layer wins field by field, but protections add up until an empty value clears them."""
    merged: JsonObject = {}
    for layer in layers:
        for field, value in layer.items():
            if field == "rules":  # Nothing clears these.
                merged[field] = [*merged.get(field, ()), *value]
            elif field in ("fixed", "redact", "grounded") and value and field in merged:
                merged[field] = _accumulate(merged[field], value)
            else:
                merged[field] = value
    return merged


def _accumulate(earlier: Any, later: Any) -> Any:
    if isinstance(later, list):
        return list(dict.fromkeys([*earlier, *later]))
    added = dict(earlier)
    for key, value in later.items():
        are_tables = isinstance(value, dict) and isinstance(earlier.get(key), dict)
        added[key] = _accumulate(earlier[key], value) if are_tables else value
    return added


def keeps_default_grounding(layers: Iterable[JsonObject]) -> bool:
    """An explicit `grounded = []` in any layer switches it off."""
    return all(layer.get("grounded") != [] for layer in layers)


def with_later_edits(applied: Policies, file_then: Policies, file_now: Policies) -> dict[str, JsonObject]:
    """The policies that `config apply` set, except each table that has since been edited in the server's own file."""
    edited = [pattern for pattern in {**file_now, **file_then} if file_now.get(pattern) != file_then.get(pattern)]
    merged = dict(applied)
    for pattern in edited:
        if pattern in applied and _differs_only_in_values(file_then.get(pattern), file_now.get(pattern)):
            merged[pattern] = _with_new_values(applied[pattern], file_then[pattern], file_now[pattern])
        elif pattern in file_now:
            merged[pattern] = file_now[pattern]
        else:
            merged.pop(pattern, None)
    return dict(file_now) if edited and merged == file_now else merged  # The order of globs counts too.


def _differs_only_in_values(then: JsonObject | None, now: JsonObject | None) -> bool:
    """As when a `${VARIABLE}` has a new value. Nobody has edited the table, so it must not undo what was applied."""

    def without_values(layer: JsonObject) -> JsonObject:
        return layer | {field: set(layer[field]) for field in _VALUE_FIELDS if field in layer}

    return then is not None and now is not None and without_values(then) == without_values(now)


def _with_new_values(applied: JsonObject, then: JsonObject, now: JsonObject) -> JsonObject:
    layer = dict(applied)
    for field in _VALUE_FIELDS:
        if field in applied and field in now:
            changed = {path: value for path, value in now[field].items() if value != then[field][path]}
            layer[field] = {path: changed.get(path, value) for path, value in applied[field].items()}
    return layer


def merge_patch(target: Any, patch: Any) -> Any:
    """JSON Merge Patch, RFC 7386."""
    if not isinstance(patch, dict):
        return patch
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge_patch(merged.get(key), value)
    return merged


def patch_overrides(base: JsonObject, overrides: JsonObject, patch: JsonObject) -> JsonObject:
    """The overrides after an admin's patch. They are themselves a merge patch over `base`, the file's policy.

    A null field drops its override. A map keeps only its differences, so the file's other entries stay live.
    """
    known = {field: value for field, value in patch.items() if field in Policy.model_fields}
    unknown = {field: value for field, value in patch.items() if field not in known}
    check_layer(unknown)  # This raises, naming the first of them, even if its value is null.

    current = merge_patch(base, overrides)
    wanted = check_layer(
        {field: merge_patch(current.get(field), value) for field, value in known.items() if value is not None}
    )
    patched = {field: value for field, value in overrides.items() if field not in patch}
    for field, value in wanted.items():
        changed = difference(base.get(field), value)
        if changed != {} and (field, value) != ("rules", []):
            patched[field] = changed

    needing_receipt = _implying_receipt(merge_patch(base, patched))
    if patch.get("require_receipt") is False and needing_receipt:
        raise Problem("invalid_policy", f"require_receipt: it cannot be false while `{needing_receipt[0]}` is set.")
    return patched


def difference(old: Any, new: Any) -> Any:
    """The merge patch from one to the other."""
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    changed = {key: difference(old.get(key), value) for key, value in new.items() if value != old.get(key)}
    return changed | {key: None for key in old if key not in new}
