"""Faults in a policy that show only beside the other tools."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from counterfoil.catalog import schemas
from counterfoil.catalog.policy.checks import PATH_FIELDS, Misfit
from counterfoil.catalog.tool import Policies, Tool
from counterfoil.errors import suggest
from counterfoil.util.paths import format_path, parse_path
from counterfoil.util.values import is_glob


def cross_checked(tools: Mapping[str, Tool], policies: Policies) -> dict[str, Tool]:
    checked = dict(tools)
    helpers = [(name, misfit) for name, tool in tools.items() for misfit in helper_misfits(tool, tools)]
    for name, misfit in (*_misspellings(tools, policies), *helpers):
        tool = checked[name]
        blocked = tool.blocked or (misfit.message if misfit.blocks else None)
        checked[name] = replace(tool, misfits=[*tool.misfits, misfit], blocked=blocked)
    return checked


def idle_policies(tools: Mapping[str, Tool], policies: Policies) -> list[str]:
    """Warnings about what the config says to no effect."""
    return [
        f"The policy [tools.{pattern}] matches no tool.{suggest(pattern, tools)}"
        for pattern in policies
        if not any(fnmatchcase(name, pattern) for name in tools)
    ] + [
        f"The policy [tools.{pattern}] has `{field}` for '{path}', which none of its tools takes."
        for pattern, field, path, matched in _unused_glob_paths(tools, policies)
        if matched
    ]


def _unused_glob_paths(tools: Mapping[str, Tool], policies: Policies) -> Iterator[tuple[str, str, str, list[Tool]]]:
    for pattern, layer in policies.items():
        paths = [(field, path) for field in PATH_FIELDS for path in layer.get(field, ()) if is_glob(pattern)]
        matched = [tool for tool in tools.values() if fnmatchcase(tool.name, pattern)] if paths else []
        for field, path in paths:
            if not any(schemas.locate(tool.record.accepted["inputSchema"], parse_path(path)) for tool in matched):
                yield pattern, field, path, matched


def _misspellings(tools: Mapping[str, Tool], policies: Policies) -> Iterator[tuple[str, Misfit]]:
    """A glob's path that fits no tool may be meant for a source that is down, so only a near miss is a fault."""
    for pattern, field, path, matched in _unused_glob_paths(tools, policies):
        for tool in matched:
            known = map(format_path, schemas.parameter_paths(tool.record.definition["inputSchema"]))
            if hint := suggest(path, known, cutoff=0.75):
                message = f"{field}: no tool under [tools.{pattern}] has a parameter '{path}'.{hint}"
                yield tool.name, Misfit("unknown_path", field, path, message)


def helper_misfits(tool: Tool, tools: Mapping[str, Tool]) -> Iterator[Misfit]:
    """Why the look-up that `confirm` or `preview` names cannot be made."""
    for field, rule in (("confirm", tool.policy.confirm), ("preview", tool.policy.preview)):
        if rule and rule.tool and (fault := _helper_fault(rule.tool, set(rule.arguments), tools)):
            yield Misfit("invalid_policy", field, f"{rule.tool} {sorted(rule.arguments)}", f"{field}: {fault}")


def _helper_fault(name: str, given: set[str], tools: Mapping[str, Tool]) -> str | None:
    if not (helper := tools.get(name)):
        return f"there is no tool '{name}'.{suggest(name, tools)}"
    if helper.policy.require_receipt:
        return f"{name} requires a receipt, so it is not a look-up. Name one that needs none."
    schema = helper.record.definition["inputSchema"]
    if unknown := [parameter for parameter in sorted(given) if not schemas.may_have(schema, parameter)]:
        return f"{name} has no parameter '{unknown[0]}'.{suggest(unknown[0], schemas.properties(schema), or_list=True)}"
    if missing := set(schemas.required(schema)) - given - {*helper.policy.fixed, *helper.policy.defaults}:
        return f"{name} needs '{min(missing)}'. Add it to `arguments`."
    return None
