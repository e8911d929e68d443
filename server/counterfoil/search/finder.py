"""Searches the catalog as it is now. The index is built when it is first needed after a change."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

import anyio

from counterfoil.catalog.catalog import Catalog
from counterfoil.catalog.tool import Tool
from counterfoil.search.tools import read_search
from counterfoil.util.concurrency import compute
from counterfoil.util.jsontext import JsonObject

if TYPE_CHECKING:
    from counterfoil.search.ranking import ToolIndex


class ToolFinder:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._index: ToolIndex | None = None
        self._indexed_version = 0
        self._building = asyncio.Lock()

    async def search(self, client: str, arguments: JsonObject, may_use: Callable[[str], bool]) -> list[Tool]:
        """For a call to `search_tools`. Raises `invalid_arguments`."""
        query, limit = read_search(arguments)
        found: list[Tool] = []
        for name in await self.rank(client, query):
            tool = self._catalog.get(name)  # The catalog may have changed meanwhile.
            if tool and tool.policy.enabled and may_use(name):
                found.append(tool)
            if len(found) == limit:
                break
        return found

    async def rank(self, client: str, query: str) -> list[str]:
        """The names of all the enabled tools that match, best first, even those that `client` may not use."""
        index = await self._current_index()
        return await compute(client, index.rank, query)

    async def _current_index(self) -> "ToolIndex":
        from counterfoil.search.ranking import ToolIndex  # Most gateways are never searched.

        async with self._building:
            version = self._catalog.listing_version
            if not self._index or self._indexed_version != version:
                self._index = await anyio.to_thread.run_sync(ToolIndex, self._catalog.listing())
                self._indexed_version = version
            return self._index
