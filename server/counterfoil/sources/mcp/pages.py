"""Follows a source's listing through its pages."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from mcp import MCPError, types

from counterfoil.sources.mcp.errors import explain

_MOST_PAGES = 1000
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Listing(Generic[_Item]):
    items: list[_Item]
    why_partial: str | None = None


async def read_pages(fetch: Callable[[str | None], Awaitable[tuple[list[_Item], str | None]]]) -> Listing[_Item]:
    """`fetch` takes a cursor, and returns that page's items and the next cursor.

    In MCP the empty string is a cursor like any other, but some servers send it on their last page. They then reject
    it, send it again, or start over.
    """
    first_page, cursor = await fetch(None)
    items = list(first_page)
    used: set[str] = set()
    while cursor is not None:
        if cursor == "" and cursor in used:
            break
        if cursor in used or len(used) >= _MOST_PAGES:
            return Listing(items, "never ends")
        used.add(cursor)
        try:
            page, next_cursor = await fetch(cursor)
        except MCPError as error:
            if cursor != "" or error.code == types.CONNECTION_CLOSED:
                raise
            if error.code == types.INVALID_PARAMS:
                break
            return Listing(items, f"breaks off: {explain(error)}")
        if cursor == "" and page == first_page:
            break
        items += page
        cursor = next_cursor
    return Listing(items)
