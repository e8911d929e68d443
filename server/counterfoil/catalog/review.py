"""Reviews the tools together: for faults that show only beside other tools, for warnings, and to suggest policies."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from counterfoil.catalog import schemas
from counterfoil.catalog.policy import Policies
from counterfoil.catalog.policy_checks import PATH_FIELDS, PolicyFault
from counterfoil.catalog.tool import Tool
from counterfoil.errors import suggest
from counterfoil.util.paths import format_path, parse_path
from counterfoil.util.redaction import is_id_field, words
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
        if not paths or not is_glob(pattern):
            continue
        matched = [tool for tool in tools.values() if fnmatchcase(tool.name, pattern)]
        accepted_schemas = [tool.record.accepted["inputSchema"] for tool in matched]
        for field, path in paths:
            if matched and not any(schemas.locate(schema, parse_path(path)) for schema in accepted_schemas):
                yield _UnusedPath(pattern, field, path, matched)


# Warnings


def unused_policies(tools: Mapping[str, Tool], policies: Policies) -> list[str]:
    """Warnings about what the config says to no effect."""
    warnings = []
    for pattern in policies:
        if not any(fnmatchcase(name, pattern) for name in tools):
            warnings.append(f"The policy [tools.{pattern}] matches no tool.{suggest(pattern, tools)}")
    for unused in _unused_paths(tools, policies):
        entry = f"`{unused.field}` for '{unused.path}'"
        warnings.append(f"The policy [tools.{unused.pattern}] has {entry}, which none of its tools takes.")
    return warnings


def warnings_about(tools: Mapping[str, Tool]) -> Iterator[str]:
    """About tools that did not get their own name, and actions whose ids nothing grounds."""
    unguarded = []
    for tool in tools.values():
        own_name = tool.record.source_name
        was_taken = tool.name == f"{tool.source}_{own_name}" and own_name in tools
        if was_taken or not tool.name.endswith(own_name):
            which = f"{own_name!a} of the source {tool.source}"
            yield f"{which} is served as {tool.name}, since its own name is taken or not allowed."
        ids = _ungrounded_ids(tool)
        if ids:
            unguarded.append(f"{tool.name} ({', '.join(ids)})")
    if unguarded:
        yield f"At /mcp, only `grounded` in a policy stops a made-up id. These have none: {', '.join(unguarded)}."


def _ungrounded_ids(tool: Tool) -> list[str]:
    """The id parameters of an action that grounds none."""
    if not tool.policy.enabled or not tool.has_effect or tool.policy.grounded or not tool.grounds_by_default:
        return []
    paths = schemas.parameter_paths(tool.source_schema)
    ids = [format_path(path) for path in paths if is_id_field(str(path[-1]))]
    return [path for path in ids if path not in tool.policy.fixed]


# Suggested policies


def suggested_policies(tools: Sequence[Tool], effects_of: Callable[[str, str | None], Sequence[str]]) -> str:
    """TOML to paste into the config. `effects_of` takes a tool's name and its declared effect."""
    tables = []
    for tool in tools:
        if not tool.policy.enabled:
            continue
        deletes = "delete" in effects_of(tool.name, tool.policy.effect)
        lines = _suggested_lines(tool, tools, deletes)
        if lines:
            tables.append("\n".join([f"[tools.{tool.name}]", *lines]))
    return "\n\n".join(tables)


def _suggested_lines(tool: Tool, tools: Sequence[Tool], deletes: bool) -> list[str]:
    policy = tool.policy
    lines = []
    if deletes and not policy.require_receipt:
        lines.append("require_receipt = true  # its name says that it deletes")
    ids = _ungrounded_ids(tool)
    if ids:
        lines.append(f"grounded = {json.dumps(ids)}")

    hints = tool.record.definition.get("annotations", {})
    may_destroy = tool.has_effect and hints.get("destructiveHint") is not False  # MCP's default is true.
    if (deletes or may_destroy) and not policy.require_approval and not policy.confirm:
        lines.append("require_approval = true  # it may not be possible to undo")
        preview = _suggested_preview(tool, tools)
        if preview:
            lines.append(preview)
    return lines


def _suggested_preview(action: Tool, tools: Sequence[Tool]) -> str | None:
    """With a look-up of the same kind of record that needs only what the action is given."""
    given = schemas.required(action.source_schema)
    nouns = set(words(action.name)[1:])
    for look_up in tools:
        if look_up.source != action.source or look_up.policy.require_receipt:
            continue
        if nouns.isdisjoint(words(look_up.name)[1:]):
            continue
        needed = schemas.required(look_up.source_schema)
        if needed and all(name in given and name.isidentifier() and name.isascii() for name in needed):
            arguments = ", ".join(f'{name} = "arguments.{name}"' for name in needed)
            return f'preview = {{ tool = "{look_up.name}", arguments = {{ {arguments} }} }}'
    return None
