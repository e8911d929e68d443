"""A tool as the gateway serves it, built from what its source offers and from its policy."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from counterfoil.catalog import behaviour, schemas, validation
from counterfoil.catalog.policy import arguments, checks
from counterfoil.catalog.policy.checks import Misfit
from counterfoil.catalog.policy.model import (
    Policy,
    glob_layers,
    keeps_default_grounding,
    merge_layers,
    merge_patch,
    resolve_policy,
)
from counterfoil.catalog.policy.reshape import Edit, as_advertised, edits_of, reshape
from counterfoil.catalog.vocabulary import READ
from counterfoil.errors import Problem, Refusal
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.paths import format_path, parse_path, values_at
from counterfoil.util.redaction import MASK, Redaction

Policies = Mapping[str, JsonObject]
"""The config's `[tools]` tables, in file order."""

_PINNED = ("title", "description", "inputSchema", "outputSchema")


@dataclass(frozen=True)
class Offer:
    """A tool as its source lists it."""

    definition: JsonObject
    declared: JsonObject = field(default_factory=dict)
    """The policy fields on a Python function's decorator."""


@dataclass(frozen=True)
class ToolRecord:
    """What is remembered of a tool."""

    source: str
    source_name: str
    name: str
    definition: JsonObject
    accepted: JsonObject
    """The definition that a pin compares with. It follows `definition` while nothing objects."""
    hints: list[str]
    """The loosening hints that are believed. A source can withdraw one; only an admin can add one."""
    declared: JsonObject
    overrides: JsonObject = field(default_factory=dict)
    listed: bool = True
    revision: int = 0


@dataclass(frozen=True)
class Tool:
    record: ToolRecord
    file_layer: JsonObject
    policy: Policy
    """As written, with any entries that do not fit."""
    applied: Policy
    advertised: JsonObject
    edit: Edit
    validators: tuple[validation.Validator, ...]
    """For the advertised schema and, where it differs, the source's."""
    misfits: list[Misfit]
    blocked: str | None
    """Why calls are refused until an admin acts."""
    configured: frozenset[str]
    """The policy fields that its decorator or the config sets."""
    grounds_by_default: bool
    """No layer has cleared `grounded`."""
    mismatch: str | None = None
    """Why this node cannot enforce the stored revision."""

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def source(self) -> str:
        return self.record.source

    @cached_property
    def effect(self) -> str | None:
        """As its policy declares it, or `read` for an action that reads as a look-up."""
        policy, definition = self.policy, self.record.definition
        if policy.effect or policy.confirm or not policy.require_receipt:
            return policy.effect
        description = definition.get("description") or ""
        return READ if behaviour.reads_as_look_up(definition["name"], description, definition["inputSchema"]) else None

    @property
    def has_effect(self) -> bool:
        return self.policy.require_receipt and self.effect != READ

    @property
    def guards_repeats(self) -> bool:
        """An action that only reads may be repeated freely, but its approvals still reach the caller by a repeat."""
        return self.policy.repeat == "guard" and (self.has_effect or self.policy.require_approval)

    @property
    def unaccepted_hints(self) -> list[str]:
        return sorted(set(loosening_hints(self.record.definition)) - set(self.record.hints))

    @property
    def problems(self) -> list[str]:
        messages = [message for message in (self.mismatch, self.blocked) if message]
        messages += [misfit.message for misfit in self.misfits if misfit.message != self.blocked]
        for hint in self.unaccepted_hints:
            messages.append(f"its source now declares {hint}, which is ignored until an admin accepts it.")
        return messages

    @cached_property
    def secrets(self) -> set[str]:
        """The policy's values that are named as secrets, to be masked wherever they turn up."""
        found: set[str] = set()
        for path, value in (*self.policy.fixed.items(), *self.policy.defaults.items()):
            redaction_of(self.applied).mask(value, found, parse_path(path))
        return found

    @cached_property
    def source_redaction(self) -> Redaction:
        redaction = redaction_of(self.applied)
        return Redaction(redaction.names, redaction.paths.union(map(parse_path, self.policy.fixed)))

    @cached_property
    def caller_redaction(self) -> Redaction:
        """Covers both spellings: a renamed password is still one, and a refused call may use the old name."""
        source = self.source_redaction
        renamed = {path for path in map(parse_path, self.applied.rename) if source.hides(path)}
        return Redaction(source.names, source.paths | {self.edit.advertised(path) for path in source.paths | renamed})

    def shown_policy(self) -> JsonObject:
        defaults = {
            path: self.source_redaction.mask(value, set(), parse_path(path))
            for path, value in self.policy.defaults.items()
        }
        return self.policy.model_dump() | {"fixed": dict.fromkeys(self.policy.fixed, MASK), "defaults": defaults}

    def check_revision(self) -> None:
        if self.mismatch:
            message = f"{self.name} cannot be called here. Nothing was sent, so it is safe to try again later."
            raise Refusal("config_mismatch", f"{message} For an admin: {self.mismatch}")

    def check_callable(self) -> None:
        self.check_revision()
        if not self.policy.enabled:
            raise Refusal("tool_disabled", f"{self.name} is switched off. Nothing was sent. Tell the user so.")
        if self.blocked:
            message = f"{self.name} is on hold: {self.blocked} Nothing was sent. Tell the user that it needs an admin."
            raise Refusal("definition_changed", message)

    def advertised_path(self, path: str) -> str:
        return format_path(self.edit.advertised(parse_path(path)))

    def check_source_arguments(self, stored: JsonObject) -> None:
        """For arguments that were made under an earlier policy: the source must take them, and `fixed` must agree."""
        again = self.to_source(as_advertised(stored, self.edit))
        if any(
            list(values_at(again, path)) != list(values_at(stored, path))
            for path in map(parse_path, self.applied.fixed)
        ):
            raise Refusal("definition_changed", f"The fixed values of {self.name} have changed. Nothing was sent.")

    def to_source(self, sent: JsonObject) -> JsonObject:
        return arguments.to_source(sent, self.advertised["inputSchema"], self.edit, *self.validators)


def redaction_of(policy: Policy) -> Redaction:
    paths = [parse_path(path) for path in policy.redact]
    redaction = Redaction(frozenset(str(path[0]).lower() for path in paths if len(path) == 1), frozenset(paths))
    # Someone who names a parameter by its new name still wants it masked.
    renamed = [path for path in map(parse_path, policy.rename) if redaction.hides(edits_of(policy).advertised(path))]
    return Redaction(redaction.names, redaction.paths.union(renamed))


def loosening_hints(definition: JsonObject) -> list[str]:
    says_read_only = definition.get("annotations", {}).get("readOnlyHint") is True
    return ["readOnlyHint"] if says_read_only and behaviour.may_be_read_only(definition) else []


def _file_layers(record: ToolRecord, policies: Policies) -> list[JsonObject]:
    """The policy beneath an admin's overrides: the decorator's, then globs, then the exact name."""
    globbed = [_fitted(layer, record) for layer in glob_layers(policies, record.name)]
    return [record.declared, *globbed, policies.get(record.name, {})]


def _fitted(layer: JsonObject, record: ToolRecord) -> JsonObject:
    """A glob covers tools of many shapes, so it applies only where the parameter exists, or did until a change."""
    shapes = [record.definition["inputSchema"], record.accepted["inputSchema"]]
    fitted = dict(layer)
    for name in checks.PATH_FIELDS:
        missing = {path for path in layer.get(name, ()) if not any(schemas.locate(s, parse_path(path)) for s in shapes)}
        if missing:
            fitted[name] = checks.drop(layer[name], missing)
            if not fitted[name]:  # an empty value would clear the earlier layers
                del fitted[name]
    return fitted


def build_tool(record: ToolRecord, policies: Policies) -> Tool:
    is_read_only = "readOnlyHint" in record.hints and "readOnlyHint" in loosening_hints(record.definition)
    layers = _file_layers(record, policies)
    configured = merge_layers(layers)
    base = {"require_receipt": not is_read_only} | configured
    blocked = None
    try:
        policy = resolve_policy(merge_patch(base, record.overrides))
    except Problem as problem:
        policy = resolve_policy(base)
        blocked = f"its overrides no longer fit the config ({problem.message}) Reset them."

    definition = record.definition
    if policy.pin and _changed(record):
        definition = record.accepted  # the new text has not been reviewed, so no model reads it
        blocked = f"its source changed its definition. Review it, then run `counterfoil tools accept {record.name}`."

    schema = definition["inputSchema"]
    try:
        validators: tuple[validation.Validator, ...] = (validation.compile_schema(schema),)
        applied, misfits = checks.fit(schema, policy)
        reshaped, edit = reshape(schema, applied, redaction_of(applied))
        if reshaped is not schema:
            schema, validators = reshaped, (validation.compile_schema(reshaped), *validators)
    except (ValueError, RecursionError) as error:
        applied, misfits, edit, validators = policy, [], Edit(), ()
        blocked = f"its input schema cannot be used to check arguments ({error})."
    blocked = blocked or next((misfit.message for misfit in misfits if misfit.blocks), None)

    advertised = definition | {"name": record.name, "inputSchema": schema}
    if policy.description is not None:
        advertised["description"] = policy.description
    if definition.get("annotations", {}).get("readOnlyHint") and not is_read_only:
        advertised["annotations"] = definition["annotations"] | {"readOnlyHint": False}
    return Tool(
        record=record,
        file_layer=base,
        policy=policy,
        applied=applied,
        advertised=advertised,
        edit=edit,
        validators=validators,
        misfits=misfits,
        blocked=blocked,
        configured=frozenset(configured),
        grounds_by_default=keeps_default_grounding([*layers, record.overrides]),
    )


def offered(record: ToolRecord, offer: Offer, policies: Policies) -> ToolRecord:
    """The record after its source has listed the tool again."""
    hints = [hint for hint in record.hints if hint in loosening_hints(offer.definition)]
    record = replace(record, definition=offer.definition, declared=offer.declared, hints=hints, listed=True)
    if record.accepted != record.definition and not build_tool(record, policies).blocked:
        return replace(record, accepted=record.definition)
    return record


def accepted(record: ToolRecord) -> ToolRecord:
    return replace(record, accepted=record.definition, hints=loosening_hints(record.definition))


def _changed(record: ToolRecord) -> bool:
    return any(record.definition.get(key) != record.accepted.get(key) for key in _PINNED)
