"""`counterfoil serve`: checks the options, opens the port, and starts one server or a supervisor with workers."""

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
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.telemetry import logs
from counterfoil_admin import gc_tuning
from counterfoil_admin.cli.terminal import HomeOption
from counterfoil_admin.http.urls import ServerAddress, check_public_url, is_loopback

if TYPE_CHECKING:
    from counterfoil.config.loading import LoadedConfig

log = logging.getLogger(__name__)

_UNENCRYPTED_WARNING = "Tokens will cross the network unencrypted. Put a TLS proxy in front, and give --public-url."
_WORKERS_NOTICE = (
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
    gc_tuning.pause()
    from counterfoil.config.loading import find_config, load_config
    from counterfoil_admin.deferred_models import deferring_models

    logs.configure(log_format)
    if public_url:
        public_url = check_public_url(public_url)
    if no_auth and (public_url or not is_loopback(host)):
        raise Problem("invalid_option", "--no-auth is for this machine only. Drop it, or drop --host and --public-url.")
    loaded = load_config(find_config(config))
    logs.hide(loaded.secrets)

    with _listen(host, port) as listener:
        address = ServerAddress(host, listener.getsockname()[1], public_url)
        located = Home.locate(home)
        os.environ["COUNTERFOIL_HOME"] = str(located.path)  # for Python sources that keep files there
        banner = _banner(address, located, loaded, no_auth=no_auth, names_home=home is not None)
        stdout = sys.stdout  # while the server runs, sys.stdout leads to the log

        def announce() -> None:
            if not is_loopback(host) and not address.issuer.startswith("https://"):
                log.warning(_UNENCRYPTED_WARNING)
            if workers > 1:
                log.info(_WORKERS_NOTICE, workers)
            text = banner
            if log_format is LogFormat.JSON:  # a container's log has stdout in it too
                text = logs.json_line("info", __name__, banner, {"url": address.issuer})
            print(text, file=stdout, flush=True)

        if workers == 1:
            with _creating_database(located), deferring_models():
                from counterfoil_admin.runtime import server
            gc_tuning.resume()
            server.serve(located, loaded, address, listener, no_auth, announce)
        else:
            with _creating_database(located):
                import asyncio

                from counterfoil_admin.runtime.supervisor import Supervisor, WorkerSettings
            gc_tuning.resume()
            settings = WorkerSettings(located, loaded, address, no_auth)
            asyncio.run(Supervisor(workers, settings, listener, announce).run())


def _creating_database(home: Home) -> AbstractContextManager[object]:
    """Creates a new database in another process while this one imports. That also keeps Alembic's 12 MB out of here.

    If it fails, opening the database does the work again and reports the cause.
    """
    if home.database.exists():
        return nullcontext()
    command = [sys.executable, "-P", "-m", "counterfoil.storage", str(home.path)]
    return subprocess.Popen(command, stderr=subprocess.DEVNULL)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            message = f"Port {port} is already in use. Stop whatever is on it, or choose another with --port."
            raise Problem("port_in_use", message) from None
        message = f"Cannot listen on {host} port {port}: {error}. Check --host and --port."
        raise Problem("invalid_option", message) from None


def _banner(address: ServerAddress, home: Home, loaded: "LoadedConfig", *, no_auth: bool, names_home: bool) -> str:
    """What is being served, and the commands to try next, ready to paste."""
    from counterfoil.config.loading import EXAMPLE

    program = _program_name()
    home_option = ["--home", str(home.path)] if names_home else []

    def command(*words: str) -> str:
        return "  " + shlex.join([program, *words, *home_option])

    served = str(loaded.path)
    if loaded.path == EXAMPLE:
        served = "the example task tracker (give --config to serve your own)"
    lines = [f"Counterfoil is serving {served}.", f"  MCP URL  {address.issuer}/mcp"]
    if loaded.config.model:
        lines.append(f"  Chat URL {address.issuer}/v1")
    lines += [
        f"  Home     {home.path}",
        "",
        "Next, in another terminal, connect an assistant, or make a token for a script:",
        command("connect", "claude-code"),
    ]
    if not no_auth:
        lines.append(command("token", "create", "--scope", "mcp", "--client", "assistant"))
    lines += ["See the tools, and then what ran:", command("tools", "list"), command("traces", "list"), ""]
    return "\n".join(lines)


def _program_name() -> str:
    """Its full path, unless `counterfoil` on the PATH is this very program."""
    program = Path(sys.argv[0]).absolute()
    on_path = shutil.which("counterfoil")
    if on_path and Path(on_path).resolve() == program.resolve():
        return "counterfoil"
    return str(program)
