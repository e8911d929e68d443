"""Checks a policy against the tool that it is for."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from counterfoil.catalog import schemas, validation
from counterfoil.catalog.policy.model import Policy
from counterfoil.errors import suggest
from counterfoil.util.expressions import references
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.paths import format_path, parse_path

PATH_FIELDS = ("rename", "fixed", "defaults", "grounded")
_PROTECTIVE = ("fixed", "grounded", "confirm", "failed_if")


@dataclasses.dataclass(frozen=True)
class Misfit:
    """One entry of a policy that cannot be applied."""

    code: str
    field: str
    path: str
    message: str = dataclasses.field(compare=False)

    @property
    def blocks(self) -> bool:
        """A tool can be served without a rename, but not without a protection."""
        return self.field in _PROTECTIVE


def fit(schema: JsonObject, policy: Policy) -> tuple[Policy, list[Misfit]]:
    """The part of the policy that can be applied, and the reasons for the rest."""
    misfits: list[Misfit] = []
    # Dropping one rename can bring back a name that another was counting on.
    while found := list(_wrong_entries(schema, policy)) or list(_collisions(schema, policy)):
        misfits += found
        for misfit in found:
            policy = policy.model_copy(update={misfit.field: drop(getattr(policy, misfit.field), {misfit.path})})
    return policy, misfits + list(_wrong_references(schema, policy))


def drop(entries: Any, paths: set[str]) -> Any:
    """A policy field, whether a map or a list of paths, without these."""
    kept = [path for path in entries if path not in paths]
    return {path: entries[path] for path in kept} if isinstance(entries, dict) else kept


def _wrong_entries(schema: JsonObject, policy: Policy) -> Iterator[Misfit]:
    for field in PATH_FIELDS:
        for path in getattr(policy, field):
            if not schemas.locate(schema, parse_path(path)):
                yield Misfit("unknown_path", field, path, f"{field}: {_no_such_path(schema, policy, path)}")
            elif field in ("fixed", "defaults") and not validation.fits(
                schema, parse_path(path), getattr(policy, field)[path]
            ):
                message = f"{field}: the value for '{path}' does not fit the tool's schema. Check its type."
                yield Misfit("invalid_policy", field, path, message)


def _wrong_references(schema: JsonObject, policy: Policy) -> Iterator[Misfit]:
    """A misspelt `arguments.x` would be null, and null can pass for a match."""
    confirm, preview = policy.confirm, policy.preview
    expressions = {
        "confirm": [confirm.that, *confirm.arguments.values()] if confirm else [],
        "failed_if": [policy.failed_if] if policy.failed_if else [],
        "preview": list(preview.arguments.values()) if preview else [],
    }
    for field, texts in expressions.items():
        for root, *path in (reference for text in texts for reference in references(text)):
            if root == "arguments" and path and not schemas.may_have(schema, path[0]):
                yield Misfit("invalid_policy", field, path[0], f"{field}: {_no_such_path(schema, policy, path[0])}")


def _no_such_path(schema: JsonObject, policy: Policy, path: str) -> str:
    for old, new in policy.rename.items():
        if format_path((*parse_path(old)[:-1], new)) == path != old:
            return f"'{path}' is the new name of '{old}'. A policy uses the source's own names, so write '{old}'."
    known = map(format_path, schemas.parameter_paths(schema))
    return f"the tool has no parameter '{path}'.{suggest(path, known, or_list=True)}"


def _collisions(schema: JsonObject, policy: Policy) -> Iterator[Misfit]:
    renames = {parse_path(path): name for path, name in policy.rename.items()}
    for path, name in renames.items():
        parent = path[:-1]
        for node in schemas.branches(schema, schemas.locate(schema, parent)):
            siblings = [(*parent, other) for other in (*schemas.properties(node), *schemas.required(node))]
            if rival := next((s for s in siblings if s != path and renames.get(s, s[-1]) == name), None):
                message = (
                    f"rename: '{format_path(path)}' cannot be called '{name}', because '{format_path(rival)}' "
                    "would have the same name. Choose another."
                )
                yield Misfit("rename_collision", "rename", format_path(path), message)
                break
