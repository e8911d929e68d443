"""A gateway in a scratch home, which only lists a config's tools, under the names that `serve` would give them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import anyio

from counterfoil.config.loading import LoadedConfig
from counterfoil.home import Home
from counterfoil.node import Node
from counterfoil_admin.operations import store

DOWNLOAD_SECONDS = 120


@asynccontextmanager
async def scratch_node(
    scratch: Home, loaded: LoadedConfig, tool_settings: store.ToolSettings | None = None, *, patience_seconds: float = 0
) -> AsyncIterator[Node]:
    """Yields once each source is up or down. `patience_seconds` is for one that npx or uvx must first download."""
    without_notices = replace(loaded, config=loaded.config.model_copy(update={"notify": []}))
    node = Node(scratch, without_notices, "http://127.0.0.1")
    await node.database.write(partial(store.insert_tool_settings, settings=tool_settings or {}))
    async with node.running():
        await node.sources.wait_for_tools()
        with anyio.move_on_after(patience_seconds):
            while any(source.is_slow_to_start for source in node.sources.all()):  # noqa: ASYNC110
                await asyncio.sleep(0.2)
        yield node
