"""Runs the server until it is told to stop."""

import asyncio
import logging
import signal
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import uvicorn
import uvloop
from sse_starlette.sse import AppStatus

from counterfoil.config.loading import LoadedConfig
from counterfoil.home import Home
from counterfoil.mcp.endpoint import McpEndpoint
from counterfoil.node import DRAIN_SECONDS, Node
from counterfoil.telemetry.printing import logging_prints
from counterfoil_admin.app import create_app
from counterfoil_admin.limits.connections import limited_protocol
from counterfoil_admin.monitoring import watch_chat
from counterfoil_admin.oauth.streams import carries_notices
from counterfoil_admin.site import Site

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stop:
    soon: asyncio.Event = field(default_factory=asyncio.Event)
    now: asyncio.Event = field(default_factory=asyncio.Event)


class Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._taking: set[asyncio.Task[Any]] = set()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """We take the signals: actions must finish, and be answered, before any stream is closed."""
        yield

    def take(self, connection: socket.socket) -> None:
        """Serves a connection that another process accepted."""
        make: Callable[..., asyncio.Protocol] = self.config.http_protocol_class
        protocol = make(config=self.config, server_state=self.server_state, app_state={})
        task = asyncio.create_task(asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, connection))
        self._taking.add(task)
        task.add_done_callback(self._taking.discard)

    async def answered(self) -> None:
        """Waits for the requests now in flight, but for streams of notices, which never end."""
        cycles = [getattr(connection, "cycle", None) for connection in self.server_state.connections]
        for cycle in (cycle for cycle in cycles if cycle and not carries_notices(cycle.scope)):
            while not (cycle.response_complete or cycle.disconnected):  # noqa: ASYNC110 (so that calls pay nothing)
                await asyncio.sleep(0.02)


def serve(
    home: Home, loaded: LoadedConfig, site: Site, listener: socket.socket, no_auth: bool, announce: Callable[[], None]
) -> None:
    """In this process alone."""
    node, stop = open_node(home, loaded, site), Stop()

    def on_signal() -> None:
        if stop.soon.is_set():
            stop.now.set()
        else:
            log.info("Stopping once the calls in flight have finished. Signal again to stop now.")
            stop.soon.set()

    async def main() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        await run(node, site, listener, no_auth, stop, lambda _: announce())

    uvloop.run(main())


def open_node(
    home: Home, loaded: LoadedConfig, site: Site, owner_secret: str | None = None, *, is_replacement: bool = False
) -> Node:
    node = Node(home, loaded, site.issuer, is_replacement=is_replacement)
    if owner_secret:
        node.tokens.share_owner_token(owner_secret)
    node.presence.advertise(site.local_url, node.tokens.owner_token, loaded.path, site.public_url)
    return node


async def run(
    node: Node, site: Site, listener: socket.socket | None, no_auth: bool, stop: Stop, started: Callable[[Server], None]
) -> None:
    """A worker has no listener. Its client's next request may go to another worker, so it keeps no sessions."""
    mcp_endpoint = McpEndpoint(node, stateless=listener is None)
    app = create_app(node, mcp_endpoint, site, no_auth=no_auth)
    watch_chat(app, node)
    config = uvicorn.Config(
        app,
        http=limited_protocol(lambda: node.loaded.config.limits),
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=3,
    )
    config.load()
    server = Server(config)
    async with AsyncExitStack() as stack:
        stack.enter_context(logging_prints())
        await stack.enter_async_context(node.running())
        await stack.enter_async_context(mcp_endpoint.running())
        serving = asyncio.create_task(server.serve([listener] if listener else []))
        started(server)
        await _first(asyncio.shield(serving), stop.soon.wait())
        mcp_endpoint.stop_asking()
        await _first(_drain(node, server), stop.now.wait(), seconds=DRAIN_SECONDS)
        await node.stop_sources()  # so that whatever is still running is answered, as unknown
        await asyncio.sleep(0.1)  # for those answers to be written
        mcp_endpoint.close_streams()
        server.should_exit = AppStatus.should_exit = True
        await serving


async def _drain(node: Node, server: Server) -> None:
    await asyncio.gather(node.gateway.drain(DRAIN_SECONDS), server.answered())


async def _first(*awaited: Awaitable[object], seconds: float | None = None) -> None:
    tasks = [asyncio.ensure_future(each) for each in awaited]
    await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
