"""Reading and changing tools."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from counterfoil.catalog.policy.model import Policy, patch_overrides
from counterfoil.catalog.tool import Tool, ToolRecord, accepted
from counterfoil.catalog.vocabulary import Vocabulary
from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil_admin import crew
from counterfoil_admin.operations.base import Context, Label, View, needs
from counterfoil_admin.operations.pages import Page, Paging, page_of


class ToolView(View):
    """A tool, with every field of its policy."""

    model_config = View.model_config | {"extra": "allow"}

    name: str
    source: str
    source_name: str
    revision: int
    """Goes up with every change; also the ETag, and the `policy` claim of receipts."""
    input_schema: dict[str, Any]
    """As callers see it."""
    source_definition: dict[str, Any]
    """As the source lists it now."""
    accepted_definition: dict[str, Any] | None
    """What it was before, where a change waits to be accepted."""
    overridden: list[str]
    """The policy fields that an admin has set."""
    origins: dict[str, Literal["default", "file", "override"]]
    """Where each policy field's value comes from."""
    unaccepted_hints: list[str]
    """Those that would loosen its protection, and are ignored until they are accepted."""
    on_hold: bool
    """Calls are refused until an admin acts; `problems` says why."""
    problems: list[str]


class ToolQuery(Paging):
    source: Label | None = None
    search: Label | None = None
    """Words to find in a tool's name, source or description."""
    troubled: bool = False
    """Only those with `problems`."""

    def matches(self, tool: Tool) -> bool:
        text = f"{tool.name} {tool.source} {tool.advertised.get('description') or ''}".casefold() if self.search else ""
        found = all(word in text for word in (self.search or "").casefold().split())
        return found and self.source in (None, tool.source) and (not self.troubled or bool(tool.problems))


class Renaming(Input):
    old: Label
    """Its path, such as status or filter.status."""
    new: Label
    """Its new name alone, such as state."""


_Edit = Callable[[Tool], ToolRecord]
PolicyPatch = Annotated[JsonObject, Policy]
"""A JSON merge patch of the model's fields."""


@needs("tools:read")
async def list_tools(context: Context, query: ToolQuery) -> Page[ToolView]:
    """List tools by name, the disabled ones too."""
    await context.node.sources.settle_briefly()
    return page_of(
        {t.name: t for t in context.node.catalog.all() if query.matches(t)},
        query,
        partial(_view, context),
    )


@needs("tools:read")
async def get_tool(context: Context, name: str) -> ToolView:
    """Read one tool."""
    return _view(context, await _find(context, name))


@needs("tools:write")
async def patch_tool(context: Context, name: str, body: PolicyPatch, if_match: str | None = None) -> ToolView:
    """Change a tool's policy. A null field goes back to the file's value; a null inside a map removes that entry."""
    return await _change(context, name, "tool.update", if_match, _patching(context, body))


@needs("tools:write")
async def preview_tool(context: Context, name: str, body: PolicyPatch, if_match: str | None = None) -> ToolView:
    """See a tool as a patch would leave it, and change nothing."""
    await _find(context, name)
    return _view(context, context.node.catalog.preview(name, _if_current(if_match, _patching(context, body))))


@needs("tools:write")
async def enable_tool(context: Context, name: str, if_match: str | None = None) -> ToolView:
    """Switch a tool on."""
    return await patch_tool(context, name, {"enabled": True}, if_match)


@needs("tools:write")
async def disable_tool(context: Context, name: str, if_match: str | None = None) -> ToolView:
    """Switch a tool off. It is no longer listed, and calls to it are refused."""
    return await patch_tool(context, name, {"enabled": False}, if_match)


@needs("tools:write")
async def rename_parameter(context: Context, name: str, body: Renaming, if_match: str | None = None) -> ToolView:
    """Change the name by which callers know one of a tool's parameters. The source goes on getting its own."""
    tool = await _find(context, name)
    path = next((path for path in tool.applied.rename if tool.advertised_path(path) == body.old), body.old)
    return await patch_tool(
        context, name, {"rename": {path: None if path.rpartition(".")[2] == body.new else body.new}}, if_match
    )


@needs("tools:write")
async def reset_tool(context: Context, name: str, if_match: str | None = None) -> ToolView:
    """Drop every override, and go back to the file's policy."""
    return await _change(context, name, "tool.reset", if_match, lambda tool: replace(tool.record, overrides={}))


@needs("tools:write")
async def accept_tool(context: Context, name: str, if_match: str | None = None) -> ToolView:
    """Accept the source's changed definition and hints."""
    return await _change(context, name, "tool.accept", if_match, lambda tool: accepted(tool.record))


async def _find(context: Context, name: str) -> Tool:
    if not context.node.catalog.get(name):
        await context.node.sources.settle_briefly()
    return context.node.catalog.require(name)


def _patching(context: Context, patch: JsonObject) -> _Edit:
    effect = patch.get("effect")
    if isinstance(effect, str) and (fault := _vocabulary(context).why_no_effect(effect[:40])):
        raise Problem("invalid_policy", fault)
    return lambda tool: replace(tool.record, overrides=patch_overrides(tool.file_layer, tool.record.overrides, patch))


def _if_current(if_match: str | None, edit: _Edit) -> _Edit:
    def edit_if_current(tool: Tool) -> ToolRecord:
        tags = {tag.strip().removeprefix("W/").strip('"') for tag in ("*" if if_match is None else if_match).split(",")}
        if tags.isdisjoint({"*", str(tool.record.revision)}):
            message = f"{tool.name} has changed, and is now at revision {tool.record.revision}. Read it again first."
            raise Problem("precondition_failed", message)
        return edit(tool)

    return edit_if_current


async def _change(context: Context, name: str, operation: str, if_match: str | None, edit: _Edit) -> ToolView:
    await _find(context, name)
    tool = await context.node.catalog.change(name, context.actor, operation, _if_current(if_match, edit))
    await crew.refresh_others()
    return _view(context, tool)


def _vocabulary(context: Context) -> Vocabulary:
    return context.node.loaded.config.guard.vocabulary


def _view(context: Context, tool: Tool) -> ToolView:
    from_name = _vocabulary(context).tool_effects(tool.name) if tool.policy.require_receipt else ()
    return ToolView(
        name=tool.name,
        source=tool.source,
        source_name=tool.record.source_name,
        revision=tool.record.revision,
        input_schema=tool.advertised["inputSchema"],
        source_definition=tool.record.definition,
        accepted_definition=tool.record.accepted if tool.record.accepted != tool.record.definition else None,
        overridden=sorted(tool.record.overrides),
        origins={
            name: "override" if name in tool.record.overrides else "file" if name in tool.configured else "default"
            for name in Policy.model_fields
        },
        unaccepted_hints=tool.unaccepted_hints,
        on_hold=tool.blocked is not None,
        problems=tool.problems,
        **tool.shown_policy() | {"effect": tool.effect or next(iter(from_name), None)},
    )
