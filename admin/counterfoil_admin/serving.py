"""Runs the server until it is told to stop."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
import uvloop
from sse_starlette.sse import AppStatus

from counterfoil import logs
from counterfoil.config.loading import LoadedConfig
from counterfoil.home import Home
from counterfoil.mcp.door import McpDoor
from counterfoil.node import DRAIN_SECONDS, Node
from counterfoil_admin.app import create_app
from counterfoil_admin.site import Site, is_loopback

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """We take the signals: actions must finish, and be answered, before any stream is closed."""
        yield


def serve(
    home: Home, loaded: LoadedConfig, site: Site, listener: socket.socket, no_auth: bool, announce: Callable[[], None]
) -> None:
    logs.configure()
    if not is_loopback(site.host) and not site.issuer.startswith("https://"):
        log.warning("Tokens will cross the network unencrypted. Put a TLS proxy in front, and give --public-url.")
    node = Node(home, loaded, site.issuer)
    node.presence.advertise(site.local_url, node.tokens.owner_token, loaded.path, site.public_url)
    uvloop.run(_run(node, site, listener, no_auth, announce))


async def _run(node: Node, site: Site, listener: socket.socket, no_auth: bool, announce: Callable[[], None]) -> None:
    door = McpDoor(node)
    config = uvicorn.Config(
        create_app(node, door, site, no_auth=no_auth),
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=3,
    )
    server = _Server(config)
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)

    async with node.running(), door.running():
        serving = asyncio.create_task(server.serve([listener]))
        announce()
        await _first(serving, asyncio.create_task(signals.get()))
        log.info("Stopping once the actions in flight have finished. Signal again to stop now.")
        door.stop_asking()
        await _first(asyncio.create_task(node.actions.drain(DRAIN_SECONDS)), asyncio.create_task(signals.get()))
        await node.stop_sources()  # so that whatever is still running is answered, as unknown
        await asyncio.sleep(0.1)  # for those answers to be written
        door.close_streams()
        server.should_exit = AppStatus.should_exit = True
        await serving


async def _first(*tasks: asyncio.Task[None]) -> None:
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
