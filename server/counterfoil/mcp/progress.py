"""Passes a source's progress to the caller, in order, without letting a slow caller hold up the source."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from mcp.server import ServerRequestContext

from counterfoil.sources.connection import OnProgress

_BACKLOG = 1000


@asynccontextmanager
async def relaying_progress(context: ServerRequestContext[Any, Any]) -> AsyncIterator[OnProgress | None]:
    if (context.meta or {}).get("progress_token") is None:
        yield None
        return
    sender, receiver = anyio.create_memory_object_stream[tuple[float, float | None, str | None]](_BACKLOG)

    def on_progress(progress: float, total: float | None, message: str | None) -> None:
        with suppress(anyio.WouldBlock, anyio.ClosedResourceError):  # an action outlives a caller who has gone
            sender.send_nowait((progress, total, message))

    async def relay() -> None:
        async for report in receiver:
            await context.session.report_progress(*report)

    task = asyncio.create_task(relay())
    try:
        with sender:
            yield on_progress
        await asyncio.wait([task])  # so that the result does not overtake the last report
    finally:
        task.cancel()
        receiver.close()
