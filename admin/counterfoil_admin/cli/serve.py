"""`counterfoil serve`."""

import errno
import logging
import os
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import AbstractContextManager, nullcontext
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.telemetry import logs
from counterfoil_admin import garbage
from counterfoil_admin.cli.options import HomeOption
from counterfoil_admin.site import Site, check_public_url, is_loopback

log = logging.getLogger(__name__)

_UNENCRYPTED = "Tokens will cross the network unencrypted. Put a TLS proxy in front, and give --public-url."
_WORKERS = (
    "%d workers are serving. Each has its own stdio children and Python sources, so what those keep in memory is not "
    "shared. Old-protocol clients (before 2026-07-28) are served statelessly: no sessions, elicitation or sampling."
)


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def serve(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Ours or an assistant's. Default: ./counterfoil.toml.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 8750,
    public_url: Annotated[str | None, typer.Option(metavar="URL", help="Where clients reach it, if elsewhere.")] = None,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Open /mcp to any caller. Loopback only.")] = False,
    workers: Annotated[int, typer.Option(min=1, max=64, metavar="N", help="Processes that share the port.")] = 1,
    log_format: Annotated[
        LogFormat, typer.Option(envvar="COUNTERFOIL_LOG_FORMAT", help="json also logs each call.")
    ] = LogFormat.TEXT,
    home: HomeOption = None,
) -> None:
    """Run the gateway. With no config, it serves an example task tracker."""
    garbage.pause()
    from counterfoil.config.loading import EXAMPLE, find_config, load_config

    logs.configure(log_format)
    public_url = public_url and check_public_url(public_url)
    if no_auth and (public_url or not is_loopback(host)):
        raise Problem("invalid_option", "--no-auth is for this machine only. Drop it, or drop --host and --public-url.")
    loaded = load_config(find_config(config))
    logs.hide(loaded.secrets)
    with _listen(host, port) as listener:
        site, located = Site(host, listener.getsockname()[1], public_url), Home.locate(home)
        os.environ["COUNTERFOIL_HOME"] = str(located.path)  # for Python sources that keep files there
        serves = "the example task tracker (give --config to serve your own)" if loaded.path == EXAMPLE else loaded.path
        banner = _banner(site, located, str(serves), bool(loaded.config.model), no_auth, home is not None)

        stdout = sys.stdout  # while the server runs, sys.stdout leads to the log

        def announce() -> None:
            if not is_loopback(site.host) and not site.issuer.startswith("https://"):
                log.warning(_UNENCRYPTED)
            if workers > 1:
                log.info(_WORKERS, workers)
            as_json = log_format is LogFormat.JSON  # a container's log has both streams in it
            text = logs.json_line("info", __name__, banner, {"url": site.issuer}) if as_json else banner
            print(text, file=stdout, flush=True)

        with _creating_database(located):
            if workers == 1:
                from counterfoil_admin import serving
            else:
                import asyncio

                from counterfoil_admin.workers import Orders, Parent
        garbage.resume()
        if workers == 1:
            serving.serve(located, loaded, site, listener, no_auth, announce)
        else:
            asyncio.run(Parent(workers, Orders(located, loaded, site, no_auth), listener, announce).run())


def _creating_database(home: Home) -> AbstractContextManager[object]:
    """Makes a new database in another process while this one imports, and keeps Alembic's 12 MB out of this one.

    If that fails, opening the database does the work again and reports the fault.
    """
    if home.database.exists():
        return nullcontext()
    command = [sys.executable, "-P", "-m", "counterfoil.storage", str(home.path)]
    return subprocess.Popen(command, stderr=subprocess.DEVNULL)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            message = f"Port {port} is already in use. Stop whatever is on it, or choose another with --port."
            raise Problem("port_in_use", message) from None
        raise Problem(
            "invalid_option", f"Cannot listen on {host} port {port}: {error}. Check --host and --port."
        ) from None


def _banner(site: Site, home: Home, serves: str, chats: bool, no_auth: bool, name_home: bool) -> str:
    program = Path(sys.argv[0]).absolute()
    on_path = (found := shutil.which("counterfoil")) and Path(found).resolve() == program.resolve()

    def command(*words: str) -> str:
        where = ["--home", str(home.path)] if name_home else []
        return "  " + shlex.join(["counterfoil" if on_path else str(program), *words, *where])

    lines = [f"Counterfoil is serving {serves}.", f"  MCP URL  {site.issuer}/mcp"]
    lines += [*[f"  Chat URL {site.issuer}/v1"] * chats, f"  Home     {home.path}", ""]
    lines += [
        "Next, in another terminal, connect an assistant, or make a token for a script:",
        command("connect", "claude-code"),
    ]
    lines += [] if no_auth else [command("token", "create", "--scope", "mcp", "--client", "assistant")]
    lines += ["See the tools, and then what ran:", command("tools", "list"), command("traces", "list"), ""]
    return "\n".join(lines)
