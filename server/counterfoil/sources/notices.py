"""What a source announces, whichever protocol it speaks."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import anyio
from anyio.abc import TaskGroup
from mcp import Client, types
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

log = logging.getLogger(__name__)


class Listener:
    """On the new protocol, holds the streams that notices come by. The connection's message handler gets them."""

    def __init__(self, client: Client, group: TaskGroup, on_change: Callable[[], None]) -> None:
        self._client, self._group, self._on_change = client, group, on_change
        self._is_modern = client.protocol_version in MODERN_PROTOCOL_VERSIONS
        self._streams: dict[str, anyio.CancelScope] = {}
        kinds = (
            kind
            for kind in ("tools", "prompts", "resources")
            if getattr(getattr(client.server_capabilities, kind), "list_changed", None)
        )
        if self._is_modern and (wanted := {f"{kind}_list_changed": True for kind in kinds}):
            group.start_soon(self._listen, wanted, anyio.CancelScope(), asyncio.Event())

    async def subscribe(self, uri: str) -> None:
        resources = self._client.server_capabilities.resources
        if not self._is_modern:
            if resources:
                await self._send(types.SubscribeRequest(params=types.SubscribeRequestParams(uri=uri)))
        elif resources and resources.subscribe and uri not in self._streams:
            self._streams[uri], opened = anyio.CancelScope(), asyncio.Event()
            self._group.start_soon(self._listen, {"resource_subscriptions": [uri]}, self._streams[uri], opened)
            await opened.wait()

    def unsubscribe(self, uri: str) -> None:
        if scope := self._streams.pop(uri, None):
            scope.cancel()
        elif not self._is_modern:
            self._group.start_soon(self._send, types.UnsubscribeRequest(params=types.UnsubscribeRequestParams(uri=uri)))

    async def _send(self, request: Any) -> None:
        try:
            await self._client.session.send_request(request, types.EmptyResult)
        except Exception:  # such a source sends no updates, and the rest still works
            log.debug("A source refused %s.", request.method, exc_info=True)

    async def _listen(self, wanted: dict[str, Any], scope: anyio.CancelScope, opened: asyncio.Event) -> None:
        delay = 1
        with scope:
            while True:
                try:
                    async with self._client.listen(**wanted) as events:
                        opened.set()
                        self._on_change()  # for anything that changed before the stream opened
                        async for _ in events:
                            pass
                except Exception:  # the owner's next listing finds out whether the source is gone
                    log.debug("A source's stream of notices broke.", exc_info=True)
                opened.set()
                self._on_change()
                await anyio.sleep(delay)
                delay = min(delay * 2, 30)
