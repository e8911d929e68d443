"""`counterfoil stdio`."""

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

from counterfoil.cluster.presence import running_configs, running_servers
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil_admin.cli.access import write_home
from counterfoil_admin.cli.options import HomeOption, UrlOption
from counterfoil_admin.cli.output import note
from counterfoil_admin.cli.remote import Remote
from counterfoil_admin.site import Site, is_loopback, origin_of

if TYPE_CHECKING:
    from counterfoil_admin.bridge import Target

_START_SECONDS = 60
_RESTART_SECONDS = 5


def stdio(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What to serve, or a running server must.")
    ] = None,
    client: Annotated[str, typer.Option(metavar="NAME", help="The name that its calls are traced under.")] = "stdio",
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Serve MCP on stdin and stdout, through the running server or, if there is none, in this process."""
    given = os.environ.get("COUNTERFOIL_TOKEN", "").strip()
    if url and not origin_of(url):
        raise Problem("invalid_option", "The server's URL must start with http:// or https://.")
    if url and not given and origin_of(url) not in running_servers(Home.locate(home)):
        raise Problem("invalid_option", f"Set COUNTERFOIL_TOKEN to a token for {url}.")
    link = _Link(Home.locate(home), url and origin_of(url), given, client, config)
    link.find_server()  # so that a clash of configs ends the program before it takes any message
    pipes = _take_pipes()
    # The server needs the main thread, for its signals.
    threading.Thread(target=lambda: asyncio.run(link.carry(*pipes)), daemon=True).start()
    try:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        link.stirred.wait()
        if not link.has_ended:
            _serve(link.home, config)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # an assistant sends one soon after it closes our input
        link.revoke_token()


def _take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """After this, whatever else prints goes to stderr, be it Python or C."""
    sys.stdout.flush()
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return pipes


def _serve(home: Home, config: Path | None) -> None:
    from counterfoil.config.loading import find_config, load_config
    from counterfoil.telemetry import logs
    from counterfoil_admin import serving

    logs.configure()
    loaded = load_config(find_config(config))
    os.environ["COUNTERFOIL_HOME"] = str(home.path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        site = Site("127.0.0.1", listener.getsockname()[1])
        serving.serve(home, loaded, site, listener, False, lambda: note(f"Serving {loaded.path} at {site.issuer}."))


class _Link:
    def __init__(self, home: Home, url: str | None, token: str, client: str, config: Path | None) -> None:
        self.home, self._url, self._token, self._client, self._config = home, url, token, client, config
        self._served: Path | None = None
        """The config of the server that was last reached."""
        self._lost_at: float | None = None
        self.stirred = threading.Event()
        """The bridge has ended, or needs a server."""
        self.has_ended = False
        self._token_id: str | None = None

    async def carry(self, reader: BinaryIO, writer: BinaryIO) -> None:
        import httpx2

        from counterfoil_admin.bridge import Bridge

        writing = asyncio.Lock()

        def write_now(text: str) -> None:
            with suppress(BrokenPipeError):
                writer.write(text.replace("\r", " ").replace("\n", " ").encode() + b"\n")
                writer.flush()

        async def write(text: str) -> None:
            async with writing:
                await asyncio.to_thread(write_now, text)

        try:
            trusts_proxy = bool(self._url) and not is_loopback(httpx2.URL(self._url or "").host)
            limits, timeout = httpx2.Limits(max_connections=None), httpx2.Timeout(None, connect=10)
            async with httpx2.AsyncClient(timeout=timeout, limits=limits, trust_env=trusts_proxy) as http:
                await Bridge(http, self._locate, write).run(_lines(reader))
        finally:
            self.has_ended = True
            if self.stirred.is_set():
                os.kill(os.getpid(), signal.SIGTERM)
            self.stirred.set()

    def revoke_token(self) -> None:
        if not (token_id := self._token_id):
            return
        for server in running_servers(self.home).items():
            with suppress(Problem):
                Remote(None, *server).send("DELETE", "tokens", token_id)
                return
        from counterfoil.auth.principal import OWNER
        from counterfoil_admin import grants

        with suppress(Problem):
            write_home(self.home.path, lambda connection: grants.revoke_token(connection, OWNER.client, token_id))

    def find_server(self) -> str | None:
        """Another config has other tools and other policies, so it never stands in unasked."""
        if self._url:
            return self._url
        configs = running_configs(self.home)
        for url, config in configs.items():
            if self._accepts(config):
                self._served, self._lost_at = config, None
                return url
        if configs and not self.stirred.is_set():
            raise Problem(
                "invalid_option",
                f"The server on {self.home.path} serves {next(iter(configs.values()))}, not "
                f"{self._config or self._served}. Stop that server, or give each config its own --home.",
            )
        return None

    def _accepts(self, config: Path) -> bool:
        if self._config:
            return config.resolve() == self._config.resolve()
        if self._served in (None, config):
            return True
        from counterfoil.config.loading import EXAMPLE

        return config != EXAMPLE

    def _start_server(self) -> None:
        """In place of one that has gone, only if it stays away and we can serve what it did."""
        if self._served:
            self._lost_at = self._lost_at or time.monotonic()
            if time.monotonic() < self._lost_at + _RESTART_SECONDS:
                return
            from counterfoil.config.loading import find_config, load_config

            gone = f"the server for {self._served} has stopped. Nothing was sent. Start `counterfoil serve` again."
            if (own := find_config(self._config)).resolve() != self._served.resolve():
                raise Problem("unreachable", gone)
            try:
                load_config(own)  # an assistant's environment may lack the server's secrets
            except Problem as problem:
                raise Problem("unreachable", f"{gone} It cannot be served here: {problem.message}") from None
        self.stirred.set()

    async def _locate(self) -> "Target":
        from counterfoil_admin.bridge import Target

        for _ in range(_START_SECONDS * 20):
            if url := self.find_server():
                if not self._token:  # its own, so that it is traced by name and can be revoked
                    body = {"scope": "mcp", "client": self._client, "ttl": "365d"}
                    made = await asyncio.to_thread(
                        Remote(None, url, running_servers(self.home).get(url)).send, "POST", "tokens", body=body
                    )
                    self._token, self._token_id = made["token"], made["id"]
                return Target(url, self._token)
            if not self.stirred.is_set():
                self._start_server()
            await asyncio.sleep(0.05)
        raise Problem("unreachable", "no server started. See this program's stderr.")


async def _lines(reader: BinaryIO) -> AsyncIterator[bytes]:
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[bytes]()

    def read() -> None:
        for line in reader:
            loop.call_soon_threadsafe(lines.put_nowait, line)
        loop.call_soon_threadsafe(lines.put_nowait, b"")

    threading.Thread(target=read, daemon=True).start()  # a pool's thread would keep the process from exiting
    while line := await lines.get():
        if line := line.removeprefix(b"\xef\xbb\xbf").strip():
            yield line
