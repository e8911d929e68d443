"""Checks a policy against the schema of the tool that it is for."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from counterfoil.catalog import schemas
from counterfoil.catalog.policy import Policy
from counterfoil.errors import suggest
from counterfoil.rules.rules import PlacedRule
from counterfoil.util.expressions import references
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.paths import ParameterPath, format_path, parse_path

PATH_FIELDS = ("rename", "fixed", "defaults", "grounded")
"""The policy fields whose entries are parameter paths."""
_PROTECTIVE_FIELDS = ("fixed", "grounded", "confirm", "failed_if", "rules")


@dataclasses.dataclass(frozen=True)
class PolicyFault:
    """One entry of a policy that cannot be applied."""

    code: str
    field: str
    path: str
    message: str = dataclasses.field(compare=False)

    @property
    def blocks(self) -> bool:
        """A tool can be served without a rename, but not without a protection."""
        return self.field in _PROTECTIVE_FIELDS


def applicable_part(schema: JsonObject, policy: Policy) -> tuple[Policy, list[PolicyFault]]:
    """The part of the policy that can be applied, and the reasons for the rest."""
    faults: list[PolicyFault] = []
    while True:  # Dropping one rename can bring back a name that another rename was counting on.
        found = list(_wrong_entries(schema, policy)) or list(_rename_collisions(schema, policy))
        if not found:
            break
        faults += found
        for fault in found:
            remaining = without_paths(getattr(policy, fault.field), {fault.path})
            policy = policy.model_copy(update={fault.field: remaining})
    faults += _wrong_references(schema, policy)
    return policy, faults


def without_paths(entries: Any, paths: set[str]) -> Any:
    """`entries` is one of the PATH_FIELDS, so either a map or a list."""
    if isinstance(entries, dict):
        return {path: value for path, value in entries.items() if path not in paths}
    return [path for path in entries if path not in paths]


def _wrong_entries(schema: JsonObject, policy: Policy) -> Iterator[PolicyFault]:
    for field in PATH_FIELDS:
        entries = getattr(policy, field)
        for path in entries:
            steps = parse_path(path)
            if not schemas.locate(schema, steps):
                yield PolicyFault("unknown_path", field, path, f"{field}: {_no_such_path(schema, policy, path)}")
            elif field in ("fixed", "defaults") and not schemas.fits(schema, steps, entries[path]):
                message = f"{field}: the value for '{path}' does not fit the tool's schema. Check its type."
                yield PolicyFault("invalid_policy", field, path, message)


def _wrong_references(schema: JsonObject, policy: Policy) -> Iterator[PolicyFault]:
    """In an expression, a misspelt `arguments.x` would be null, and null can pass for a match."""
    for field, expression in _expressions(policy):
        for root, *path in references(expression):
            if root == "arguments" and path and not schemas.may_have(schema, path[0]):
                message = f"{field}: {_no_such_path(schema, policy, path[0])}"
                yield PolicyFault("invalid_policy", field, path[0], message)


def rule_faults(schema: JsonObject, policy: Policy, rules: list[PlacedRule]) -> Iterator[PolicyFault]:
    """Behind `has()`, a misspelt argument would never match. Only a glob's rule may name one that the tool lacks."""
    for placed in rules:
        for path in placed.rule.condition.paths:
            if path not in placed.undeclared and not _may_have_path(schema, path):
                where = f"rules: in `{placed.rule.when}`"
                message = f"{where}, {_no_such_path(schema, policy, format_path(path))}"
                yield PolicyFault("invalid_policy", "rules", format_path(path), message)


def _may_have_path(schema: JsonObject, path: tuple[str, ...]) -> bool:
    """Below an object that lists no properties, or takes others, any name may turn up."""
    for depth, name in enumerate(path):
        if not schemas.locate(schema, path[: depth + 1]):
            return schemas.may_have(schema, name, path[:depth])
    return True


def _expressions(policy: Policy) -> Iterator[tuple[str, str]]:
    """Those that can read the arguments, each after its field's name."""
    if policy.confirm:
        yield "confirm", policy.confirm.that
        for expression in policy.confirm.arguments.values():
            yield "confirm", expression
    if policy.failed_if:
        yield "failed_if", policy.failed_if
    if policy.preview:
        for expression in policy.preview.arguments.values():
            yield "preview", expression


def _no_such_path(schema: JsonObject, policy: Policy, path: str) -> str:
    for old_path, new_name in policy.rename.items():
        new_path = format_path((*parse_path(old_path)[:-1], new_name))
        if path == new_path and path != old_path:
            advice = f"A policy uses the source's own names, so write '{old_path}'."
            return f"'{path}' is the new name of '{old_path}'. {advice}"
    known = map(format_path, schemas.parameter_paths(schema))
    return f"the tool has no parameter '{path}'.{suggest(path, known, or_list=True)}"


def _rename_collisions(schema: JsonObject, policy: Policy) -> Iterator[PolicyFault]:
    renames = {parse_path(path): name for path, name in policy.rename.items()}
    for path, new_name in renames.items():
        for sibling in _siblings(schema, path):
            if renames.get(sibling, sibling[-1]) == new_name:
                message = (
                    f"rename: '{format_path(path)}' cannot be called '{new_name}', because '{format_path(sibling)}' "
                    "would have the same name. Choose another."
                )
                yield PolicyFault("rename_collision", "rename", format_path(path), message)
                break


def _siblings(schema: JsonObject, path: ParameterPath) -> Iterator[ParameterPath]:
    """The other properties of the object that holds a parameter."""
    parent = path[:-1]
    for node in schemas.branches(schema, schemas.locate(schema, parent)):
        for name in (*schemas.properties(node), *schemas.required(node)):
            if name != path[-1]:
                yield (*parent, name)
