"""Runs the application under uvicorn, and stops it in an order that lets the calls in flight finish."""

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
from starlette.types import ASGIApp

from counterfoil.config.loading import LoadedConfig
from counterfoil.home import Home
from counterfoil.mcp.endpoint import McpEndpoint
from counterfoil.node import DRAIN_SECONDS, Node
from counterfoil.telemetry.logs import logging_prints
from counterfoil_admin.app import create_app
from counterfoil_admin.http.connections import limited_protocol
from counterfoil_admin.http.urls import ServerAddress
from counterfoil_admin.oauth.middleware import is_notification_stream

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stop:
    soon: asyncio.Event = field(default_factory=asyncio.Event)
    """Stop once the calls in flight have finished."""
    now: asyncio.Event = field(default_factory=asyncio.Event)
    """Wait for them no longer."""


class Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._adopting: set[asyncio.Task[Any]] = set()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves the signals to us. Uvicorn would close streams before the actions on them were answered."""
        yield

    def adopt(self, connection: socket.socket) -> None:
        """Serves a connection that the supervisor accepted."""
        protocol_class: Callable[..., asyncio.Protocol] = self.config.http_protocol_class
        protocol = protocol_class(config=self.config, server_state=self.server_state, app_state={})
        loop = asyncio.get_running_loop()
        task = asyncio.create_task(loop.connect_accepted_socket(lambda: protocol, connection))
        self._adopting.add(task)
        task.add_done_callback(self._adopting.discard)

    async def wait_for_answers(self) -> None:
        """Waits for the requests now in flight, except notification streams, which never end."""
        requests = [getattr(connection, "cycle", None) for connection in self.server_state.connections]
        for request in requests:
            if not request or is_notification_stream(request.scope):
                continue
            # Polling costs only a shutdown, where an event would cost every request.
            while not (request.response_complete or request.disconnected):  # noqa: ASYNC110
                await asyncio.sleep(0.02)


def serve(
    home: Home,
    loaded: LoadedConfig,
    address: ServerAddress,
    listener: socket.socket,
    no_auth: bool,
    announce: Callable[[], None],
) -> None:
    """Serves in this one process, until SIGINT or SIGTERM."""
    node = open_node(home, loaded, address)
    stop = Stop()

    def on_signal() -> None:
        if stop.soon.is_set():
            stop.now.set()
        else:
            log.info("Stopping once the calls in flight have finished. Signal again to stop now.")
            stop.soon.set()

    async def main() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        await run(node, address, listener, no_auth, stop, lambda _: announce())

    uvloop.run(main())


def open_node(
    home: Home,
    loaded: LoadedConfig,
    address: ServerAddress,
    owner_secret: str | None = None,
    *,
    is_replacement: bool = False,
) -> Node:
    """Opens the home, and records the server's URL there for the command line to find."""
    node = Node(home, loaded, address.issuer, is_replacement=is_replacement)
    if owner_secret:
        node.tokens.share_owner_token(owner_secret)
    node.node_file.advertise(address.local_url, node.tokens.owner_token, loaded.path, address.public_url)
    return node


async def run(
    node: Node,
    address: ServerAddress,
    listener: socket.socket | None,
    no_auth: bool,
    stop: Stop,
    on_started: Callable[[Server], None],
) -> None:
    """Serves until `stop` is set. A worker has no `listener`, since the supervisor hands it connections."""
    # A client's next request may go to another worker, so a worker keeps no MCP sessions.
    mcp_endpoint = McpEndpoint(node, stateless=listener is None)
    server = _create_server(create_app(node, mcp_endpoint, address, no_auth=no_auth), node)
    async with AsyncExitStack() as stack:
        stack.enter_context(logging_prints())
        await stack.enter_async_context(node.running())
        await stack.enter_async_context(mcp_endpoint.running())
        serving = asyncio.create_task(server.serve([listener] if listener else []))
        on_started(server)
        await _wait_for_first(asyncio.shield(serving), stop.soon.wait())

        mcp_endpoint.stop_asking()
        await _wait_for_first(_drain(node, server), stop.now.wait(), seconds=DRAIN_SECONDS)
        await node.stop_sources()  # whatever is still running is answered as unknown
        await asyncio.sleep(0.1)  # for those answers to be written
        mcp_endpoint.close_streams()
        server.should_exit = True
        AppStatus.should_exit = True
        await serving


def _create_server(app: ASGIApp, node: Node) -> Server:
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
    return Server(config)


async def _drain(node: Node, server: Server) -> None:
    await asyncio.gather(node.gateway.drain(DRAIN_SECONDS), server.wait_for_answers())


async def _wait_for_first(*awaitables: Awaitable[object], seconds: float | None = None) -> None:
    """Cancels the others."""
    tasks = [asyncio.ensure_future(each) for each in awaitables]
    await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
