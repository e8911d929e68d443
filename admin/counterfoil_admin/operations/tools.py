"""Operations that read tools and change their policies."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from counterfoil.catalog import review
from counterfoil.catalog.policy import Policy, patch_overrides
from counterfoil.catalog.tool import Tool, ToolRecord, accepted
from counterfoil.drafts.policies import draft_for
from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil_admin import peers
from counterfoil_admin.operations.base import Context, Label, operation
from counterfoil_admin.operations.views import Page, Paging, View, page_of

PolicyPatch = Annotated[JsonObject, Policy]
"""A JSON merge patch of a policy's fields."""
_Origin = Literal["default", "file", "override"]
_Edit = Callable[[Tool], ToolRecord]
"""Takes a tool as it is now, and returns the record to store."""


class RuleView(View):
    layer: str = Field(description="`decorator`, a table of the config such as `tools.git_*`, or `override`.")
    number: int = Field(description="Its place in that layer's list, from 1.")
    when: str
    then: str
    reason: str | None


class ToolView(View):
    """A tool, with every field of its policy."""

    model_config = View.model_config | {"extra": "allow"}

    name: str
    source: str
    source_name: str
    revision: int = Field(description="Goes up with every change; also the ETag, and the `policy` claim of receipts.")
    input_schema: dict[str, Any] = Field(description="As callers see it.")
    source_definition: dict[str, Any] = Field(description="As the source lists it now.")
    accepted_definition: dict[str, Any] | None = Field(
        description="What it was before, where a change waits to be accepted."
    )
    overridden: list[str] = Field(description="The policy fields that an admin has set.")
    origins: dict[str, _Origin] = Field(description="Where each policy field's value comes from.")
    rules_by_layer: list[RuleView] = Field(description="`rules` again, each with the layer that it is from.")
    unaccepted_hints: list[str] = Field(
        description="Those that would loosen its protection, and are ignored until they are accepted."
    )
    on_hold: bool = Field(description="Calls are refused until an admin acts; `problems` says why.")
    unguarded: bool = Field(description="It is destructive, and has none of `grounded`, `confirm` and approval.")
    problems: list[str]


class DraftView(View):
    tool: str
    policy: dict[str, Any] = Field(description="Fields that its policy lacks, ready to be sent as a patch.")
    gaps: list[str] = Field(description="What could not be worked out, and why.")
    offers_approval: bool = Field(description="It is destructive, so `require_approval` is worth considering.")
    look_up: dict[str, Any] | None = Field(description="The `tool` and `arguments` that fetch its record, if known.")


@dataclass(frozen=True)
class PolicyEdit:
    """What a console form asks for, which is more than a merge patch can say."""

    patch: JsonObject = field(default_factory=dict)
    emptied: list[str] = field(default_factory=list)
    """Fields that are to have no value, even if the file gives one."""
    reset: bool = False
    """Drop every override."""


class SideEffect(View):
    tool: str
    message: str


class AffectsOthers(Exception):
    """An edit would break other tools' read-backs or previews, and so was not saved."""

    def __init__(self, effects: list[SideEffect]) -> None:
        super().__init__()
        self.effects = effects


class ToolQuery(Paging):
    source: Label | None = None
    search: Label | None = Field(default=None, description="Words to find in a tool's name, source or description.")
    troubled: bool = Field(default=False, description="Only those with `problems`.")

    def matches(self, tool: Tool) -> bool:
        if self.source not in (None, tool.source):
            return False
        if self.troubled and not tool.problems:
            return False
        if not self.search:
            return True
        text = f"{tool.name} {tool.source} {tool.advertised.get('description') or ''}".casefold()
        return all(word in text for word in self.search.casefold().split())


class Renaming(Input):
    old: Label = Field(description="Its path, such as status or filter.status.")
    new: Label = Field(description="Its new name alone, such as state.")


@operation("tools:read")
async def list_tools(context: Context, query: ToolQuery) -> Page[ToolView]:
    """List tools by name, the disabled ones too."""
    await context.node.sources.wait_briefly_for_tools()
    matching = {tool.name: tool for tool in context.node.catalog.all() if query.matches(tool)}
    return page_of(matching, query, partial(_view, context))


@operation("tools:read")
async def get_tool(context: Context, name: str) -> ToolView:
    """Read one tool."""
    return _view(context, await _find(context, name))


@operation("tools:read")
async def draft_policy(context: Context, name: str) -> DraftView:
    """Draft guards for a tool, as `counterfoil init` would. Nothing is changed."""
    tool = await _find(context, name)
    draft = draft_for(tool, context.node.catalog.all())
    return DraftView(
        tool=name, policy=draft.fields, gaps=draft.gaps, offers_approval=draft.offers_approval, look_up=draft.look_up
    )


@operation("tools:read")
async def refresh_tools(context: Context) -> None:
    """Take up at once the changes that other nodes have made. Each node does so by itself within a second."""
    await context.node.catalog_sync.refresh()


@operation("tools:write")
async def patch_tool(context: Context, name: str, body: PolicyPatch, if_match: str | None = None) -> ToolView:
    """Change a tool's policy. A null field goes back to the file's value; a null inside a map removes that entry."""
    return await _change(context, name, "tool.update", if_match, _patching(context, body))


@operation("tools:write")
async def preview_tool(context: Context, name: str, body: PolicyPatch, if_match: str | None = None) -> ToolView:
    """See a tool as a patch would leave it, and change nothing."""
    await _find(context, name)
    edit = _only_if_current(if_match, _patching(context, body))
    return _view(context, context.node.catalog.preview(name, edit))


@operation("tools:write")
async def edit_tool(context: Context, name: str, wanted: PolicyEdit, revision: str, despite_others: bool) -> ToolView:
    """Change a tool's policy from a form. Raises AffectsOthers, unless the admin has been warned."""
    tool = await _find(context, name)
    edit = _editing(context, wanted)
    if not despite_others:
        await context.node.catalog_sync.refresh()
        after = context.node.catalog.preview(name, _only_if_current(revision, edit))
        effects = _side_effects(tool, after, context.node.catalog.all())
        if effects:
            raise AffectsOthers(effects)
    return await _change(context, name, "tool.reset" if wanted.reset else "tool.update", revision, edit)


@operation("tools:write")
async def preview_edit(context: Context, name: str, wanted: PolicyEdit, revision: str) -> ToolView:
    """See a tool as a form would leave it, and change nothing."""
    edit = _only_if_current(revision, _editing(context, wanted))
    return _view(context, context.node.catalog.preview(name, edit))


@operation("tools:write")
async def enable_tool(context: Context, name: str, if_match: str | None = None) -> ToolView:
    """Switch a tool on."""
    return await patch_tool(context, name, {"enabled": True}, if_match)


@operation("tools:write")
async def disable_tool(context: Context, name: str, if_match: str | None = None) -> ToolView:
    """Switch a tool off. It is no longer listed, and calls to it are refused."""
    return await patch_tool(context, name, {"enabled": False}, if_match)


@operation("tools:write")
async def rename_parameter(context: Context, name: str, body: Renaming, if_match: str | None = None) -> ToolView:
    """Change the name by which callers know one of a tool's parameters. The source goes on getting its own."""
    tool = await _find(context, name)
    source_path = _source_path(tool, body.old)
    is_original_name = body.new == source_path.rpartition(".")[2]
    patch = {"rename": {source_path: None if is_original_name else body.new}}
    return await patch_tool(context, name, patch, if_match)


@operation("tools:write")
async def reset_tool(context: Context, name: str, if_match: str | None = None) -> ToolView:
    """Drop every override, and go back to the file's policy."""
    return await _change(context, name, "tool.reset", if_match, lambda tool: replace(tool.record, overrides={}))


@operation("tools:write")
async def accept_tool(context: Context, name: str, if_match: str | None = None) -> ToolView:
    """Accept the source's changed definition and hints."""
    return await _change(context, name, "tool.accept", if_match, lambda tool: accepted(tool.record))


async def _find(context: Context, name: str) -> Tool:
    if not context.node.catalog.get(name):  # its source may still be starting
        await context.node.sources.wait_briefly_for_tools()
    return context.node.catalog.require(name)


def _source_path(tool: Tool, path: str) -> str:
    """A policy names a parameter as the source does, but an admin may use the name that callers now see."""
    for source_path in tool.applied.rename:
        if tool.advertised_path(source_path) == path:
            return source_path
    return path


def _patching(context: Context, patch: JsonObject) -> _Edit:
    effect = patch.get("effect")
    if isinstance(effect, str):
        fault = context.node.loaded.config.guard.vocabulary.why_no_effect(effect[:40])
        if fault:
            raise Problem("invalid_policy", fault)

    def edit(tool: Tool) -> ToolRecord:
        overrides = patch_overrides(tool.file_layer, tool.record.overrides, patch)
        return replace(tool.record, overrides=overrides)

    return edit


def _editing(context: Context, wanted: PolicyEdit) -> _Edit:
    def edit(tool: Tool) -> ToolRecord:
        if wanted.reset:
            return replace(tool.record, overrides={})
        # Overrides are a merge patch over the file's policy, so a null among them removes the file's value.
        kept = {name: value for name, value in tool.record.overrides.items() if name not in wanted.emptied}
        removals = {name: None for name in wanted.emptied if name in tool.file_layer}
        emptied = replace(tool, record=replace(tool.record, overrides=kept | removals))
        return _patching(context, wanted.patch)(emptied)

    return edit


def _side_effects(before: Tool, after: Tool, tools: list[Tool]) -> list[SideEffect]:
    """What a change to a look-up does to the tools whose `confirm` or `preview` names it."""
    old_tools = {tool.name: tool for tool in tools}
    new_tools = old_tools | {after.name: after}
    is_switched_off = before.policy.enabled and not after.policy.enabled
    effects = []
    for tool in tools:
        if tool.name == after.name or not tool.policy.enabled:
            continue
        known = list(review.look_up_faults(tool, old_tools))
        broken = {fault.field for fault in review.look_up_faults(tool, new_tools) if fault not in known}
        messages = []
        if "confirm" in broken:
            messages.append(f"will be put on hold, and its calls refused, because {after.name} is its read-back.")
        elif is_switched_off and tool.policy.confirm and tool.policy.confirm.tool == after.name:
            messages.append(f"will have an unknown outcome on every call, because {after.name} is its read-back.")
        if "preview" in broken or (is_switched_off and tool.policy.preview and tool.policy.preview.tool == after.name):
            messages.append(f"will show its approvers no record, because {after.name} fetches it.")
        effects += [SideEffect(tool=tool.name, message=message) for message in messages]
    return effects


def _only_if_current(if_match: str | None, edit: _Edit) -> _Edit:
    """`if_match` is an If-Match header: the revisions that the admin expects, or * for any."""
    if if_match is None:
        return edit
    expected = {tag.strip().removeprefix("W/").strip('"') for tag in if_match.split(",")}

    def edit_if_current(tool: Tool) -> ToolRecord:
        if "*" in expected or str(tool.record.revision) in expected:
            return edit(tool)
        message = f"{tool.name} has changed, and is now at revision {tool.record.revision}. Read it again first."
        raise Problem("precondition_failed", message)

    return edit_if_current


async def _change(context: Context, name: str, logged_as: str, if_match: str | None, edit: _Edit) -> ToolView:
    await _find(context, name)
    tool = await context.node.catalog_sync.change(name, context.actor, logged_as, _only_if_current(if_match, edit))
    await peers.refresh()
    return _view(context, tool)


def _view(context: Context, tool: Tool) -> ToolView:
    record = tool.record
    policy = tool.shown_policy() | {"effect": _effect(context, tool)}
    return ToolView(
        name=tool.name,
        source=tool.source,
        source_name=record.source_name,
        revision=record.revision,
        input_schema=tool.advertised["inputSchema"],
        source_definition=record.definition,
        accepted_definition=None if record.accepted == record.definition else record.accepted,
        overridden=sorted(record.overrides),
        rules_by_layer=[RuleView(layer=each.layer, number=each.number, **dict(each.rule)) for each in tool.rules],
        origins={name: _origin(tool, name) for name in Policy.model_fields},
        unaccepted_hints=tool.unaccepted_hints,
        on_hold=tool.blocked is not None,
        unguarded=tool.is_unguarded,
        problems=tool.problems,
        **policy,
    )


def _effect(context: Context, tool: Tool) -> str | None:
    """The tool's own or, for an action that has none, the one that its name suggests."""
    if tool.effect:
        return tool.effect
    if not tool.policy.require_receipt:
        return None
    suggested = context.node.loaded.config.guard.vocabulary.tool_effects(tool.name)
    return next(iter(suggested), None)


def _origin(tool: Tool, name: str) -> _Origin:
    if name in tool.record.overrides:
        return "override"
    if name in tool.configured:
        return "file"
    return "default"
