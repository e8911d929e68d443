"""Compares the policies of a file that is kept in git with those in force, and makes them the same."""

from dataclasses import replace
from typing import Any

from pydantic import Field

from counterfoil.catalog import review
from counterfoil.catalog.policy import Policies
from counterfoil.catalog.tool import Tool, build_tool
from counterfoil.config.model import Config
from counterfoil.errors import Problem, listed
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil.util.redaction import MASK
from counterfoil_admin import peers
from counterfoil_admin.operations.base import Context, operation
from counterfoil_admin.operations.views import View


class PolicyFile(Input):
    tools: dict[str, dict[str, Any]] = Field(description="The file's `[tools]` tables, by name or glob, in its order.")
    allow_unmatched: bool = Field(
        default=False, description="Accept a policy that matches no tool, as one for a chat client's own tool does."
    )


class Difference(View):
    tool: str
    field: str
    server: Any = Field(description="The value in force. Secrets are masked on both sides.")
    file: Any
    is_override: bool = Field(description="The value in force is an admin's.")


class DiffView(View):
    differences: list[Difference]
    faults: list[str] = Field(description="Why the file cannot be applied.")


class RemovedOverride(View):
    tool: str
    field: str
    value: Any


class AppliedView(View):
    differences: list[Difference] = Field(description="Those that there were.")
    removed_overrides: list[RemovedOverride]


@operation("tools:read")
async def diff_config(context: Context, body: PolicyFile) -> DiffView:
    """Compare a file's policies with those in force. Nothing is changed."""
    policies, served, wanted = await _read(context, body)
    differences = [each for name in served for each in _differences(served[name], wanted[name])]
    differences += _unmatched_differences(context.node.catalog_sync.policies, policies, served)
    return DiffView(differences=differences, faults=_faults(context, body, policies, wanted))


@operation("tools:write")
async def apply_config(context: Context, body: PolicyFile) -> AppliedView:
    """Put a file's policies in place of those in force, and remove every override. No source is started."""
    policies, _, wanted = await _read(context, body)
    faults = _faults(context, body, policies, wanted)
    if faults:
        raise Problem("invalid_policy", f"{' '.join(faults[:10])} Nothing was changed.")
    unmatched = _unmatched_differences(context.node.catalog_sync.policies, policies, wanted)
    before, after = await context.node.catalog_sync.apply_policies(policies, context.actor)
    await peers.refresh()

    by_name = {tool.name: tool for tool in after}
    before.sort(key=lambda tool: tool.name)
    differences = [each for tool in before for each in _differences(tool, by_name[tool.name])]
    removed = [
        RemovedOverride(tool=tool.name, field=field, value=_override_value(tool, field))
        for tool in before
        for field in tool.record.overrides
    ]
    return AppliedView(differences=differences + unmatched, removed_overrides=removed)


async def _read(context: Context, body: PolicyFile) -> tuple[Policies, dict[str, Tool], dict[str, Tool]]:
    """The file's policies, and the tools as they are and as they would be."""
    node = context.node
    policies = Config.parse({"tools": body.tools, "guard": node.loaded.config.guard}, "invalid_policy").policies
    await node.sources.wait_briefly_for_tools()
    await node.catalog_sync.refresh()
    served = {tool.name: tool for tool in node.catalog.all()}
    wanted = {name: build_tool(replace(tool.record, overrides={}), policies) for name, tool in served.items()}
    return policies, served, review.cross_checked(wanted, policies)


def _faults(context: Context, body: PolicyFile, policies: Policies, wanted: dict[str, Tool]) -> list[str]:
    """A misspelt name counts, since applying it would take the guards off the tool that was meant."""
    faults = [f"tools.{name}.{fault.message}" for name, tool in wanted.items() for fault in tool.faults]
    if body.allow_unmatched:
        return faults
    with_tools = {tool.source for tool in wanted.values()}
    silent = [source.name for source in context.node.sources.all() if source.name not in with_tools]
    cause = f" The source {listed(silent)} has not listed its tools." if silent else ""
    for pattern in review.unmatched(policies, wanted):
        faults.append(review.matches_no_tool(pattern, wanted) + cause)
    return faults


def _unmatched_differences(in_force: Policies, wanted: Policies, tools: dict[str, Tool]) -> list[Difference]:
    """Of the tables for a chat client's own tools, and for tools that a source has yet to list."""

    def shown(layer: JsonObject, field: str) -> Any:
        may_hold_secrets = field in ("fixed", "defaults") and field in layer
        return dict.fromkeys(layer[field], MASK) if may_hold_secrets else layer.get(field)

    differences = []
    for pattern in review.unmatched({**in_force, **wanted}, tools):
        server = in_force.get(pattern, {})
        file = wanted.get(pattern, {})
        differences += [
            Difference(
                tool=pattern, field=field, server=shown(server, field), file=shown(file, field), is_override=False
            )
            for field in sorted({*server, *file})
            if server.get(field) != file.get(field)
        ]
    return differences


def _differences(served: Tool, wanted: Tool) -> list[Difference]:
    now = _compared(served, served.policy.model_dump())
    then = _compared(wanted, wanted.policy.model_dump())
    # Either side's `redact` may be what hides a value.
    shown_now = _compared(served, served.also_masking(wanted.policy.redact).shown_policy())
    shown_then = _compared(wanted, wanted.also_masking(served.policy.redact).shown_policy())
    return [
        Difference(
            tool=served.name,
            field=field,
            server=shown_now[field],
            file=shown_then[field],
            is_override=field in served.record.overrides,
        )
        for field in now
        if now[field] != then[field]
    ]


def _compared(tool: Tool, policy: JsonObject) -> JsonObject:
    """With what a policy's fields alone do not show: each rule's layer, and whether `grounded` was cleared."""
    rules = [{"layer": each.layer, **each.rule.model_dump(exclude_none=True)} for each in tool.rules]
    grounded = policy["grounded"] or (None if tool.grounds_by_default else [])
    return policy | {"rules": rules, "grounded": grounded}


def _override_value(tool: Tool, field: str) -> Any:
    return tool.record.overrides[field] if field == "rules" else tool.shown_policy()[field]
