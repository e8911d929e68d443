"""`counterfoil stdio`: an MCP server on stdin and stdout, for assistants that can only start a program.

One thread runs the bridge to a gateway. The main thread waits, and becomes that gateway if none is running.
"""

import asyncio
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from counterfoil.cluster.node_files import running_configs, running_servers
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil_admin.cli.remote import AdminApi, admin_api, server_origin, token_from_environment, write_home
from counterfoil_admin.cli.terminal import HomeOption, UrlOption, note
from counterfoil_admin.http.urls import ServerAddress, is_loopback

if TYPE_CHECKING:
    from counterfoil_admin.runtime.bridge import Target

_START_SECONDS = 60
_RESTART_SECONDS = 5  # how long a server that has stopped is given to come back
_POLL_SECONDS = 0.05


def stdio(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What to serve, or a running server must.")
    ] = None,
    client: Annotated[str, typer.Option(metavar="NAME", help="The name that its calls are traced under.")] = "stdio",
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Serve MCP on stdin and stdout, through the running server or, if there is none, in this process."""
    located = Home.locate(home)
    token = token_from_environment()
    origin = server_origin(url) if url else None
    if origin and not token and origin not in running_servers(located):
        raise Problem("invalid_option", f"Set COUNTERFOIL_TOKEN to a token for {url}.")
    session = _StdioSession(located, origin, token, client, config)
    session.find_server()  # so that a server with another config ends the program before it takes any message

    reader, writer = _take_over_stdio()
    threading.Thread(target=lambda: asyncio.run(session.run_bridge(reader, writer)), daemon=True).start()
    try:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        session.wake_main_thread.wait()
        if not session.has_ended:
            _serve(located, config)  # a server needs the main thread, for its signals
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # an assistant sends one soon after it closes our input
        session.revoke_token()


def _take_over_stdio() -> tuple[BinaryIO, BinaryIO]:
    """Returns the real stdin and stdout. After this, whatever else prints goes to stderr, be it Python or C."""
    sys.stdout.flush()
    reader = os.fdopen(os.dup(0), "rb")
    writer = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return reader, writer


def _serve(home: Home, config: Path | None) -> None:
    from counterfoil.config.loading import find_config, load_config
    from counterfoil.telemetry import logs
    from counterfoil_admin.runtime import server

    logs.configure()
    loaded = load_config(find_config(config))
    os.environ["COUNTERFOIL_HOME"] = str(home.path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = ServerAddress("127.0.0.1", listener.getsockname()[1])
        notice = f"Serving {loaded.path} at {address.issuer}."
        server.serve(home, loaded, address, listener, no_auth=False, announce=lambda: note(notice))


class _StdioSession:
    """Runs the bridge, and finds it a gateway and a token whenever it needs them."""

    def __init__(self, home: Home, url: str | None, token: str, client: str, config: Path | None) -> None:
        self._home = home
        self._url = url
        self._token = token
        self._client = client
        self._config = config
        self._own_token_id: str | None = None
        self._last_served_config: Path | None = None
        self._server_lost_at: float | None = None
        self.wake_main_thread = threading.Event()  # set when the bridge needs a server, or has ended
        self.has_ended = False

    async def run_bridge(self, reader: BinaryIO, writer: BinaryIO) -> None:
        import httpx2

        from counterfoil_admin.runtime.bridge import Bridge

        writing = asyncio.Lock()

        async def write(text: str) -> None:
            async with writing:
                await asyncio.to_thread(_write_line, writer, text)

        try:
            is_remote = self._url is not None and not is_loopback(httpx2.URL(self._url).host)
            async with httpx2.AsyncClient(
                timeout=httpx2.Timeout(None, connect=10),
                limits=httpx2.Limits(max_connections=None),
                trust_env=is_remote,  # a proxy must not see a local token
            ) as http:
                await Bridge(http, self.locate, write).run(_read_lines(reader))
        finally:
            self.has_ended = True
            if self.wake_main_thread.is_set():  # it is serving, and a signal is how a server is stopped
                os.kill(os.getpid(), signal.SIGTERM)
            self.wake_main_thread.set()

    async def locate(self) -> "Target":
        from counterfoil_admin.runtime.bridge import Target

        for _ in range(round(_START_SECONDS / _POLL_SECONDS)):
            url = self.find_server()
            if url:
                if not self._token:
                    await asyncio.to_thread(self._create_token, url)
                return Target(url, self._token)
            if not self.wake_main_thread.is_set():
                self.start_server()
            await asyncio.sleep(_POLL_SECONDS)
        raise Problem("unreachable", "no server started. See this program's stderr.")

    def find_server(self) -> str | None:
        """A server with another config has other tools and policies, so it is an error and not a substitute."""
        if self._url:
            return self._url
        configs = running_configs(self._home)
        for url, config in configs.items():
            if self._accepts(config):
                self._last_served_config = config
                self._server_lost_at = None
                return url
        if configs and not self.wake_main_thread.is_set():
            running = next(iter(configs.values()))
            wanted = self._config or self._last_served_config
            raise Problem(
                "invalid_option",
                f"The server on {self._home.path} serves {running}, not {wanted}. "
                "Stop that server, or give each config its own --home.",
            )
        return None

    def _accepts(self, config: Path) -> bool:
        """Without --config any will do, except that the example never replaces a real one."""
        if self._config:
            return config.resolve() == self._config.resolve()
        if self._last_served_config in (None, config):
            return True
        from counterfoil.config.loading import EXAMPLE

        return config != EXAMPLE

    def start_server(self) -> None:
        """A server that has stopped is replaced only if it stays away, and we can serve what it did."""
        if self._last_served_config:
            self._server_lost_at = self._server_lost_at or time.monotonic()
            if time.monotonic() < self._server_lost_at + _RESTART_SECONDS:
                return
            self._check_can_serve(self._last_served_config)
        self.wake_main_thread.set()

    def _check_can_serve(self, served: Path) -> None:
        from counterfoil.config.loading import find_config, load_config

        stopped = f"the server for {served} has stopped. Nothing was sent. Start `counterfoil serve` again."
        own = find_config(self._config)
        if own.resolve() != served.resolve():
            raise Problem("unreachable", stopped)
        try:
            load_config(own)  # an assistant's environment may lack the server's secrets
        except Problem as problem:
            raise Problem("unreachable", f"{stopped} It cannot be served here: {problem.message}") from None

    def _create_token(self, url: str) -> None:
        """With a token of its own, the assistant is traced by name, and can be revoked."""
        owner_token = running_servers(self._home).get(url)
        api = AdminApi(url, owner_token) if owner_token else admin_api(self._home.path, url)
        created = api.send("POST", "tokens", body={"scope": "mcp", "client": self._client, "ttl": "365d"})
        self._token = created["token"]
        self._own_token_id = created["id"]

    def revoke_token(self) -> None:
        token_id = self._own_token_id
        if not token_id:
            return
        for url, owner_token in running_servers(self._home).items():
            with suppress(Problem):
                AdminApi(url, owner_token).send("DELETE", "tokens", token_id)
                return
        from counterfoil.auth.principal import OWNER
        from counterfoil_admin.accounts import clients

        with suppress(Problem):
            write_home(self._home.path, lambda connection: clients.revoke_token(connection, OWNER.client, token_id))


def _write_line(writer: BinaryIO, text: str) -> None:
    line = text.replace("\r", " ").replace("\n", " ")  # in JSON, a raw line break can only be white space
    with suppress(BrokenPipeError):
        writer.write(line.encode() + b"\n")
        writer.flush()


async def _read_lines(reader: BinaryIO) -> AsyncIterator[bytes]:
    loop = asyncio.get_running_loop()
    lines: asyncio.Queue[bytes | None] = asyncio.Queue()  # None marks the end of the input

    def read() -> None:
        for line in reader:
            loop.call_soon_threadsafe(lines.put_nowait, line)
        loop.call_soon_threadsafe(lines.put_nowait, None)

    threading.Thread(target=read, daemon=True).start()  # a pool's thread would keep the process from exiting
    while raw_line := await lines.get():
        line = raw_line.removeprefix(b"\xef\xbb\xbf").strip()
        if line:
            yield line
