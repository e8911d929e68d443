"""Finds actions that are left unguarded, and drafts policies for them."""

import json
from collections.abc import Callable, Iterator, Sequence

from counterfoil.catalog import schemas
from counterfoil.catalog.tool import Tool
from counterfoil.util.paths import format_path
from counterfoil.util.redaction import is_id_field, words


def ungrounded_ids(tool: Tool) -> list[str]:
    """The id parameters of an action that grounds none."""
    if not tool.policy.enabled or not tool.has_effect or tool.policy.grounded or not tool.grounds_by_default:
        return []
    paths = schemas.parameter_paths(tool.record.definition["inputSchema"])
    return [
        format_path(path) for path in paths if is_id_field(str(path[-1])) and format_path(path) not in tool.policy.fixed
    ]


def warnings_about(tools: Sequence[Tool]) -> Iterator[str]:
    names = {tool.name for tool in tools}
    for tool in tools:
        if not tool.name.endswith(plain := tool.record.source_name) or (
            tool.name == f"{tool.source}_{plain}" and plain in names
        ):
            own = f"{tool.record.source_name!a} of the source {tool.source}"
            yield f"{own} is served as {tool.name}, since its own name is taken or not allowed."
    if exposed := [f"{tool.name} ({', '.join(ids)})" for tool in tools if (ids := ungrounded_ids(tool))]:
        yield f"At /mcp, only `grounded` in a policy stops a made-up id. These have none: {', '.join(exposed)}."


def suggested_policies(tools: Sequence[Tool], effects_of: Callable[[str, str | None], Sequence[str]]) -> str:
    tables = []
    for tool in (tool for tool in tools if tool.policy.enabled):
        policy, lines = tool.policy, []
        hints = tool.record.definition.get("annotations", {})
        deletes = "delete" in effects_of(tool.name, policy.effect)
        if deletes and not policy.require_receipt:
            lines.append("require_receipt = true  # its name says that it deletes")
        if ids := ungrounded_ids(tool):
            lines.append(f"grounded = {json.dumps(ids)}")
        destroys = deletes or (tool.has_effect and hints.get("destructiveHint") is not False)  # MCP's default is true
        if destroys and not (policy.require_approval or policy.confirm):
            lines.append("require_approval = true  # it may not be possible to undo")
            lines += list(_previews(tool, tools))[:1]
        if lines:
            tables.append("\n".join([f"[tools.{tool.name}]", *lines]))
    return "\n\n".join(tables)


def _previews(action: Tool, tools: Sequence[Tool]) -> Iterator[str]:
    """From a look-up of the same thing that needs only what the action is given."""
    given = schemas.required(action.record.definition["inputSchema"])
    for other in tools:
        needs = schemas.required(other.record.definition["inputSchema"])
        same_thing = other.source == action.source and set(words(other.name)[1:]) & set(words(action.name)[1:])
        if (
            same_thing
            and not other.policy.require_receipt
            and needs
            and all(n in given and n.isidentifier() and n.isascii() for n in needs)
        ):
            arguments = ", ".join(f'{name} = "arguments.{name}"' for name in needs)
            yield f'preview = {{ tool = "{other.name}", arguments = {{ {arguments} }} }}'
