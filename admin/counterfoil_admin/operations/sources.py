"""Operations on sources, the servers behind the gateway: listing them, and applying an edited config."""

from datetime import datetime

from pydantic import Field

from counterfoil.errors import Problem
from counterfoil.node import Node
from counterfoil.sources.supervisor import Source, State
from counterfoil_admin import peers
from counterfoil_admin.operations.base import Context, operation
from counterfoil_admin.operations.views import Page, Paging, View, page_of


class SourceView(View):
    name: str
    kind: str
    state: State
    since: datetime
    last_error: str | None
    restarts: int
    tools: int
    skipped: list[str] = Field(description="A REST API's operations that cannot be served, each with the reason.")


class ReloadedView(Page[SourceView]):
    warnings: list[str] = Field(description="Such as of a policy that no longer matches a tool.")


class ForgottenView(View):
    source: str
    tools: list[str] = Field(description="The names that are free again.")


@operation("tools:read")
async def list_sources(context: Context, query: Paging) -> Page[SourceView]:
    """List the configured sources, with each one's state and last error."""
    return _page(context.node, query)


@operation("tools:write")
async def reload_sources(context: Context) -> ReloadedView:
    """Read the config again. Sources whose entries changed are restarted; a faulty config changes nothing."""
    node = context.node
    await node.reload(context.actor)
    await peers.reload_config()
    await node.sources.wait_briefly_for_tools()
    page = _page(node, Paging(limit=1000))
    return ReloadedView(items=page.items, next_cursor=page.next_cursor, warnings=node.warnings())


@operation("tools:write")
async def forget_source(context: Context, name: str) -> ForgottenView:
    """Free the tool names, and drop the overrides, of a source that has left the config."""
    if name in context.node.loaded.config.sources:
        raise Problem("conflict", f"The source {name} is still in the config. Remove it and reload first.")
    freed = await context.node.catalog_sync.forget(name, context.actor)
    if not freed:
        raise Problem("not_found", "Nothing is stored for a source of that name.")
    return ForgottenView(source=name, tools=freed)


def _page(node: Node, query: Paging) -> Page[SourceView]:
    def view(source: Source) -> SourceView:
        return SourceView(
            name=source.name,
            kind=source.config.kind,
            state=source.state,
            since=source.since,
            last_error=source.last_error,
            restarts=source.restarts,
            tools=sum(tool.source == source.name for tool in node.catalog.all()),
            skipped=list(source.skipped),
        )

    return page_of({source.name: source for source in node.sources.all()}, query, view)
