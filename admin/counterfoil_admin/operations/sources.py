"""Reading and reloading sources."""

from datetime import datetime

from counterfoil.errors import Problem
from counterfoil.sources.supervisor import Source, State
from counterfoil_admin import crew
from counterfoil_admin.operations.base import Context, View, needs
from counterfoil_admin.operations.pages import Page, Paging, page_of


class SourceView(View):
    name: str
    kind: str
    state: State
    since: datetime
    last_error: str | None
    restarts: int
    tools: int


class ReloadedView(Page[SourceView]):
    warnings: list[str]
    """Such as of a policy that no longer matches a tool."""


class ForgottenView(View):
    source: str
    tools: list[str]
    """The names that are free again."""


@needs("tools:read")
async def list_sources(context: Context, query: Paging) -> Page[SourceView]:
    """List the configured sources, with each one's state and last error."""

    def view(source: Source) -> SourceView:
        return SourceView(
            name=source.name,
            kind=source.config.kind,
            state=source.state,
            since=source.since,
            last_error=source.last_error,
            restarts=source.restarts,
            tools=sum(tool.source == source.name for tool in context.node.catalog.all()),
        )

    return page_of({source.name: source for source in context.node.sources.all()}, query, view)


@needs("tools:write")
async def reload_sources(context: Context) -> ReloadedView:
    """Read the config again. Sources whose entries changed are restarted; a faulty config changes nothing."""
    node = context.node
    await node.reload(context.actor)
    if crew.parent:
        await crew.parent.ask("reload_others")
    await node.sources.settle_briefly()
    page = await list_sources(context, Paging(limit=1000))
    warnings = [*node.loaded.warnings, *node.catalog.warnings()]
    return ReloadedView(items=page.items, next_cursor=page.next_cursor, warnings=warnings)


@needs("tools:write")
async def forget_source(context: Context, name: str) -> ForgottenView:
    """Free the tool names, and drop the overrides, of a source that has left the config."""
    if name in context.node.loaded.config.sources:
        raise Problem("conflict", f"The source {name} is still in the config. Remove it and reload first.")
    if not (names := await context.node.catalog.forget(name, context.actor)):
        raise Problem("not_found", "Nothing is stored for a source of that name.")
    return ForgottenView(source=name, tools=names)
