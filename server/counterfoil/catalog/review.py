"""Reviews the tools together: for faults that show only beside other tools, and for warnings."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from counterfoil.catalog import schemas
from counterfoil.catalog.policy import Policies
from counterfoil.catalog.policy_checks import PATH_FIELDS, PolicyFault
from counterfoil.catalog.tool import Tool
from counterfoil.errors import listed, suggest
from counterfoil.rules.conditions import compile_condition
from counterfoil.util.paths import format_path, parse_path
from counterfoil.util.values import is_glob


@dataclass(frozen=True)
class _UnusedPath:
    """A parameter that a glob's policy names, and none of the glob's tools has."""

    pattern: str
    field: str
    path: str
    tools: list[Tool]


def cross_checked(tools: Mapping[str, Tool], policies: Policies) -> dict[str, Tool]:
    """The tools, each with the faults that it could not find by itself."""
    found = list(_misspelt_paths(tools, policies))
    for name, tool in tools.items():
        found += [(name, fault) for fault in look_up_faults(tool, tools)]

    checked = dict(tools)
    for name, fault in found:
        tool = checked[name]
        blocked = tool.blocked
        if fault.blocks and not blocked:
            blocked = fault.message
        checked[name] = replace(tool, faults=[*tool.faults, fault], blocked=blocked)
    return checked


def look_up_faults(tool: Tool, tools: Mapping[str, Tool]) -> Iterator[PolicyFault]:
    """Why the look-up that `confirm` or `preview` names cannot be made."""
    for field, rule in (("confirm", tool.policy.confirm), ("preview", tool.policy.preview)):
        if not rule or not rule.tool:
            continue
        reason = _why_not_callable(rule.tool, set(rule.arguments), tools)
        if reason:
            yield PolicyFault("invalid_policy", field, f"{rule.tool} {sorted(rule.arguments)}", f"{field}: {reason}")


def _why_not_callable(name: str, given: set[str], tools: Mapping[str, Tool]) -> str | None:
    look_up = tools.get(name)
    if not look_up:
        return f"there is no tool '{name}'.{suggest(name, tools)}"
    if look_up.policy.require_receipt:
        return f"{name} requires a receipt, so it is not a look-up. Name one that needs none."
    schema = look_up.source_schema
    for parameter in sorted(given):
        if not schemas.may_have(schema, parameter):
            hint = suggest(parameter, schemas.properties(schema), or_list=True)
            return f"{name} has no parameter '{parameter}'.{hint}"
    missing = set(schemas.required(schema)) - {*given, *look_up.policy.fixed, *look_up.policy.defaults}
    if missing:
        return f"{name} needs '{min(missing)}'. Add it to `arguments`."
    return None


def _misspelt_paths(tools: Mapping[str, Tool], policies: Policies) -> Iterator[tuple[str, PolicyFault]]:
    """A glob's path that fits no tool may be meant for a source that is down, so only a near miss is a fault."""
    for unused in _unused_paths(tools, policies):
        for tool in unused.tools:
            known = map(format_path, schemas.parameter_paths(tool.source_schema))
            hint = suggest(unused.path, known, cutoff=0.75)
            if hint:
                message = f"no tool under [tools.{unused.pattern}] has a parameter '{unused.path}'.{hint}"
                yield tool.name, PolicyFault("unknown_path", unused.field, unused.path, f"{unused.field}: {message}")


def _unused_paths(tools: Mapping[str, Tool], policies: Policies) -> Iterator[_UnusedPath]:
    for pattern, layer in policies.items():
        paths = [(field, path) for field in PATH_FIELDS for path in layer.get(field, ())]
        if not is_glob(pattern):
            continue
        for rule in layer.get("rules", ()):
            paths += [("rules", format_path(path[:1])) for path in compile_condition(rule["when"]).paths]
        if not paths:
            continue
        matched = [tool for tool in tools.values() if fnmatchcase(tool.name, pattern)]
        accepted_schemas = [tool.record.accepted["inputSchema"] for tool in matched]
        for field, path in paths:
            if matched and not any(schemas.locate(schema, parse_path(path)) for schema in accepted_schemas):
                yield _UnusedPath(pattern, field, path, matched)


# Warnings


def unmatched(patterns: Iterable[str], tools: Mapping[str, Tool]) -> list[str]:
    """The names and globs that match none of the tools."""
    return [pattern for pattern in patterns if not any(fnmatchcase(name, pattern) for name in tools)]


def matches_no_tool(pattern: str, tools: Mapping[str, Tool]) -> str:
    return f"The policy [tools.{pattern}] matches no tool.{suggest(pattern, tools)}"


def unused_policies(tools: Mapping[str, Tool], policies: Policies) -> list[str]:
    """Warnings about what the config says to no effect."""
    warnings = [matches_no_tool(pattern, tools) for pattern in unmatched(policies, tools)]
    for unused in _unused_paths(tools, policies):
        entry = f"`{unused.field}` for '{unused.path}'"
        warnings.append(f"The policy [tools.{unused.pattern}] has {entry}, which none of its tools takes.")
    return warnings


def warnings_about(tools: Mapping[str, Tool]) -> Iterator[str]:
    """About tools that did not get their own name, and destructive ones that nothing guards."""
    for tool in tools.values():
        own_name = tool.record.source_name
        was_taken = tool.name == f"{tool.source}_{own_name}" and own_name in tools
        if was_taken or not tool.name.endswith(own_name):
            which = f"{own_name!a} of the source {tool.source}"
            yield f"{which} is served as {tool.name}, since its own name is taken or not allowed."
    unguarded = sorted(name for name, tool in tools.items() if tool.is_unguarded)
    if unguarded:
        yield f"These destructive tools are unguarded: {listed(unguarded)}. `counterfoil doctor` drafts policies."
