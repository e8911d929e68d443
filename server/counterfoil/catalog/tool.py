"""A tool as the gateway serves it.

A source lists an `Offer`. The database remembers it as a `ToolRecord`. `build_tool` applies the policy to that record,
and gives the `Tool` that calls are checked against.
"""

from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property

from jsonschema_rs import Validator

from counterfoil.catalog import arguments, behaviour, schemas
from counterfoil.catalog.arguments import Edit, as_advertised, edits_of, reshape
from counterfoil.catalog.policy import (
    Policies,
    Policy,
    glob_layers,
    keeps_default_grounding,
    merge_layers,
    merge_patch,
    resolve_policy,
)
from counterfoil.catalog.policy_checks import PATH_FIELDS, PolicyFault, applicable_part, rule_faults, without_paths
from counterfoil.catalog.vocabulary import READ, built_in_vocabulary
from counterfoil.errors import Problem, Refusal
from counterfoil.rules.rules import PlacedRule, Rule
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.paths import ParameterPath, format_path, parse_path, values_at
from counterfoil.util.redaction import MASK, Redaction
from counterfoil.util.values import is_glob

_PINNED_KEYS = ("title", "description", "inputSchema", "outputSchema")
"""The parts of a definition that `pin` watches."""


@dataclass(frozen=True)
class Offer:
    """A tool as its source lists it."""

    definition: JsonObject
    declared: JsonObject = field(default_factory=dict)
    """The policy fields on a Python function's decorator."""


@dataclass(frozen=True)
class ToolRecord:
    """What the database remembers of a tool, even while its source is down."""

    source: str
    source_name: str
    """The source's own name for the tool."""
    name: str
    """The name that callers see."""
    definition: JsonObject
    """As the source last listed it."""
    accepted: JsonObject
    """The definition that a pin compares with. It follows `definition`, unless the change puts the tool on hold."""
    hints: list[str]
    """The `loosening_hints` that are believed. A source can withdraw one, but only an admin can add one."""
    declared: JsonObject
    """As in `Offer`."""
    overrides: JsonObject = field(default_factory=dict)
    """An admin's changes to the policy, as a merge patch."""
    listed: bool = True
    """False once its source no longer offers it."""
    revision: int = 0
    """Rises with each change to the definition or the policy. Receipts name it."""


@dataclass(frozen=True)
class Tool:
    record: ToolRecord
    file_layer: JsonObject
    """The policy beneath an admin's overrides."""
    policy: Policy
    """As written, even with entries that cannot be applied."""
    applied: Policy
    """Without those entries, which `faults` explains."""
    advertised: JsonObject
    """The definition that callers see."""
    edit: Edit
    """Its renames, fixed values and defaults."""
    validators: tuple[Validator, ...]
    """For the advertised schema and, where it differs, the source's."""
    faults: list[PolicyFault]
    blocked: str | None
    """Why the tool is on hold, which means that calls are refused until an admin acts."""
    configured: frozenset[str]
    """The policy fields that its decorator or the config sets."""
    grounds_by_default: bool
    """No layer has cleared `grounded`."""
    rules: list[PlacedRule]
    """The policy's `rules`, each with its layer."""
    mismatch: str | None = None
    """Why this node cannot enforce the stored revision. See `mismatch.py`."""

    @cached_property
    def name(self) -> str:
        return self.record.name

    @cached_property
    def source(self) -> str:
        return self.record.source

    @property
    def source_schema(self) -> JsonObject:
        schema: JsonObject = self.record.definition["inputSchema"]
        return schema

    @cached_property
    def effect(self) -> str | None:
        """As its policy declares it, or `read` for an action whose name and description say that it only reads."""
        policy = self.policy
        if policy.effect or policy.confirm or not policy.require_receipt:
            return policy.effect
        definition = self.record.definition
        if behaviour.reads_as_look_up(definition["name"], definition.get("description") or "", self.source_schema):
            return READ
        return None

    @property
    def has_effect(self) -> bool:
        return self.policy.require_receipt and self.effect != READ

    @cached_property
    def deletes(self) -> bool:
        facts = behaviour.rest_facts(self.record.definition)
        if facts and facts.method == "DELETE":
            return True
        return self.has_effect and "delete" in built_in_vocabulary().tool_effects(self.record.source_name, self.effect)

    @property
    def is_unguarded(self) -> bool:
        """It is destructive, and its policy checks neither its record nor its effect, and asks nobody."""
        definition = self.record.definition
        # A REST source gives that hint to every update.
        says_so = definition.get("annotations", {}).get("destructiveHint") and not behaviour.rest_facts(definition)
        policy = self.policy
        is_guarded = policy.grounded or policy.confirm or policy.require_approval
        return policy.enabled and not is_guarded and (self.deletes or (self.has_effect and bool(says_so)))

    @cached_property
    def guards_repeats(self) -> bool:
        """An action that only reads may be repeated freely, but its approvals still reach the caller by a repeat."""
        may_be_held = self.policy.require_approval or self._has_rule_that_holds
        return self.policy.repeat == "guard" and (self.has_effect or may_be_held)

    @property
    def _has_rule_that_holds(self) -> bool:
        return any(rule.then == "approve" for rule in self.policy.rules)

    @property
    def unaccepted_hints(self) -> list[str]:
        return sorted(set(loosening_hints(self.record.definition)) - set(self.record.hints))

    @property
    def problems(self) -> list[str]:
        messages = [message for message in (self.mismatch, self.blocked) if message]
        messages += [fault.message for fault in self.faults if fault.message != self.blocked]
        own_layers = ("decorator", f"tools.{self.name}", "override")
        holds = [placed for placed in self.rules if placed.rule.then == "approve" and placed.layer in own_layers]
        if holds and not self.policy.require_receipt:
            messages.append("it is a look-up, so its `approve` rules hold nothing. Set require_receipt = true.")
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
        """What to mask in the arguments that go to the source. That includes every fixed value."""
        redaction = redaction_of(self.applied)
        return Redaction(redaction.names, redaction.paths.union(map(parse_path, self.policy.fixed)))

    @cached_property
    def caller_redaction(self) -> Redaction:
        """What to mask in the caller's arguments, under both names: a refused call may use a renamed one's old name."""
        redaction = self.source_redaction
        renamed_secrets = {path for path in map(parse_path, self.applied.rename) if redaction.hides(path)}
        advertised_paths = {self.edit.advertised(path) for path in redaction.paths | renamed_secrets}
        return Redaction(redaction.names, redaction.paths | advertised_paths)

    def shown_policy(self) -> JsonObject:
        """With its secrets masked."""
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
        """For a held call's arguments, made under an earlier policy. They must still be valid, and match `fixed`."""
        current = self.to_source(as_advertised(stored, self.edit))
        for path in map(parse_path, self.applied.fixed):
            if list(values_at(current, path)) != list(values_at(stored, path)):
                raise Refusal("definition_changed", f"The fixed values of {self.name} have changed. Nothing was sent.")

    def to_source(self, sent: JsonObject) -> JsonObject:
        """The arguments for the source, from the caller's. Raises `invalid_arguments`."""
        return arguments.to_source(sent, self.advertised["inputSchema"], self.edit, *self.validators)

    def also_masking(self, paths: list[str]) -> "Tool":
        """For a tool whose calls are refused while it is unclear which policy holds. Their traces must suit either."""
        applied = self.applied.model_copy(update={"redact": [*self.applied.redact, *paths]})
        return replace(self, applied=applied)


def redaction_of(policy: Policy) -> Redaction:
    """From `redact`. An entry of one step is also a name, which is masked at any depth."""
    paths = frozenset(map(parse_path, policy.redact))
    names = frozenset(str(path[0]).lower() for path in paths if len(path) == 1)
    as_written = Redaction(names, paths)
    if not policy.rename:
        return as_written
    # Someone who names a parameter by its new name still wants it masked.
    edit = edits_of(policy)
    renamed = [path for path in map(parse_path, policy.rename) if as_written.hides(edit.advertised(path))]
    return Redaction(names, paths.union(renamed))


def loosening_hints(definition: JsonObject) -> list[str]:
    """The source's annotations that would weaken the tool's guards, if they are plausible."""
    says_read_only = definition.get("annotations", {}).get("readOnlyHint") is True
    if says_read_only and behaviour.may_be_read_only(definition):
        return ["readOnlyHint"]
    return []


def _file_layers(record: ToolRecord, policies: Policies) -> list[JsonObject]:
    """The policy beneath an admin's overrides: the decorator's, then globs, then the exact name."""
    globbed = [_for_existing_parameters(layer, record) for layer in glob_layers(policies, record.name)]
    return [record.declared, *globbed, policies.get(record.name, {})]


def _placed_rules(record: ToolRecord, policies: Policies) -> list[PlacedRule]:
    """From every layer. A glob's rule is left out if the tool can take none of the arguments that it reads."""
    placed = _rules_in(record.declared, "decorator")
    for pattern, layer in policies.items():
        if not layer.get("rules") or not is_glob(pattern) or not fnmatchcase(record.name, pattern):
            continue
        for each in _rules_in(layer, f"tools.{pattern}"):
            condition = each.rule.condition
            undeclared = frozenset(path for path in condition.paths if not _has_parameter(record, path))
            schema = record.definition["inputSchema"]
            may_be_given = [
                path for path in condition.paths if path not in undeclared or schemas.may_have(schema, path[0])
            ]
            if may_be_given or condition.reads_all_arguments or not condition.paths:
                placed.append(replace(each, undeclared=undeclared))
    placed += _rules_in(policies.get(record.name, {}), f"tools.{record.name}")
    return placed + _rules_in(record.overrides, "override")


def _rules_in(layer: JsonObject, name: str) -> list[PlacedRule]:
    return [PlacedRule(Rule(**rule), name, number) for number, rule in enumerate(layer.get("rules", ()), start=1)]


def _has_parameter(record: ToolRecord, path: ParameterPath) -> bool:
    """Or had it, until a change that nobody has accepted."""
    return any(schemas.locate(definition["inputSchema"], path) for definition in (record.definition, record.accepted))


def _for_existing_parameters(layer: JsonObject, record: ToolRecord) -> JsonObject:
    """A glob covers tools of many shapes, so it applies only where the parameter exists, or did until a change."""
    narrowed = dict(layer)
    for name in PATH_FIELDS:
        missing = {path for path in layer.get(name, ()) if not _has_parameter(record, parse_path(path))}
        if not missing:
            continue
        narrowed[name] = without_paths(layer[name], missing)
        if not narrowed[name]:  # An empty value would clear the earlier layers.
            del narrowed[name]
    return narrowed


def build_tool(record: ToolRecord, policies: Policies) -> Tool:
    """Never raises for a faulty policy or schema. The tool is put on hold instead, with the reason."""
    blocked = None

    # 1. Merge the policy's layers.
    is_read_only = "readOnlyHint" in record.hints and "readOnlyHint" in loosening_hints(record.definition)
    layers = _file_layers(record, policies)
    configured = merge_layers(layers)
    file_layer = {"require_receipt": not is_read_only} | configured
    try:
        policy = resolve_policy(merge_patch(file_layer, record.overrides))
    except Problem as problem:
        policy = resolve_policy(file_layer)
        blocked = f"its overrides no longer fit the config ({problem.message}) Reset them."
    rules = _placed_rules(record, policies)
    policy = policy.model_copy(update={"rules": [placed.rule for placed in rules]})

    # 2. Choose the definition.
    definition = record.definition
    if policy.pin and _differs_from_accepted(record):
        definition = record.accepted  # The new text has not been reviewed, so no model may read it.
        blocked = f"its source changed its definition. Review it, then run `counterfoil tools accept {record.name}`."

    # 3. Apply the policy to the schema.
    schema = definition["inputSchema"]
    validators: tuple[Validator, ...]
    try:
        validators = (schemas.compile_schema(schema),)
        applied, faults = applicable_part(schema, policy)
        faults += rule_faults(schema, policy, rules)
        reshaped, edit = reshape(schema, applied, redaction_of(applied))
        if reshaped is not schema:
            validators = (schemas.compile_schema(reshaped), *validators)
            schema = reshaped
    except (ValueError, RecursionError) as error:
        applied = policy
        faults = []
        edit = Edit()
        validators = ()
        blocked = f"its input schema cannot be used to check arguments ({error})."
    for fault in faults:
        if fault.blocks and not blocked:
            blocked = fault.message

    # 4. Write the definition that callers see.
    advertised = definition | {"name": record.name, "inputSchema": schema}
    if policy.description is not None:
        advertised["description"] = policy.description
    if definition.get("annotations", {}).get("readOnlyHint") and not is_read_only:
        advertised["annotations"] = definition["annotations"] | {"readOnlyHint": False}

    return Tool(
        record=record,
        file_layer=file_layer,
        policy=policy,
        applied=applied,
        advertised=advertised,
        edit=edit,
        validators=validators,
        faults=faults,
        blocked=blocked,
        configured=frozenset(configured),
        grounds_by_default=keeps_default_grounding([*layers, record.overrides]),
        rules=rules,
    )


def offered(record: ToolRecord, offer: Offer, policies: Policies) -> ToolRecord:
    """The record after its source has listed the tool again."""
    hints = [hint for hint in record.hints if hint in loosening_hints(offer.definition)]
    record = replace(record, definition=offer.definition, declared=offer.declared, hints=hints, listed=True)
    if record.accepted != record.definition and not build_tool(record, policies).blocked:
        return replace(record, accepted=record.definition)
    return record


def accepted(record: ToolRecord) -> ToolRecord:
    """The record after an admin has accepted the source's present definition and hints."""
    return replace(record, accepted=record.definition, hints=loosening_hints(record.definition))


def _differs_from_accepted(record: ToolRecord) -> bool:
    return any(record.definition.get(key) != record.accepted.get(key) for key in _PINNED_KEYS)
