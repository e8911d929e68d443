"""Starts Counterfoil and its peers, each in front of its own copy of the bare source."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import platformdirs
from benchmarks.load import check

from tests.support.gateway import Gateway, eventually, free_port

HERE = Path(__file__).parent
PEERS = {"fastmcp": "fastmcp==4.2.10", "mcp-proxy": "mcp-proxy==0.13.0"}
SOURCES = ("command", "url", "url-json", "openapi")
"""`url` answers with an event stream, as the SDK's servers do by default, and `url-json` with plain JSON."""
MCP_PROXY = "import uvloop; uvloop.install(); from mcp_proxy.__main__ import main; main()"


def source_command(era: str, tools: int = 0) -> list[str]:
    return [sys.executable, str(HERE / "source.py"), era, str(tools)]


@contextmanager
def source_of(kind: str, era: str) -> Iterator[list[str]]:
    """Yields the source's command or else, having started it, its URL alone."""
    if kind == "command":
        yield source_command(era)
        return
    port = free_port()
    replies = "sse" if kind == "url" else "json"
    with listening("the source", [sys.executable, "-m", "benchmarks.http_source", str(port), era, replies], port):
        yield [f"http://127.0.0.1:{port}/{'openapi.json' if kind == 'openapi' else 'mcp'}"]


def config_key(source: list[str]) -> str:
    if not source[0].startswith("http://"):
        return "command"
    return "url" if source[0].endswith("/mcp") else "openapi"


@contextmanager
def counterfoil(source: list[str], env: dict[str, str] | None = None) -> Iterator[Gateway]:
    """With the default settings, so with auth, validation and traces on."""
    config = f"[sources.bench]\n{config_key(source)} = {json.dumps(source[0])}\n"
    if source[1:]:
        config += f"args = {json.dumps(source[1:])}\n"
    with tempfile.TemporaryDirectory() as folder, closing(Gateway(Path(folder), config)) as gateway:
        yield gateway.start(env)


def chosen_database() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name == "COUNTERFOIL_DATABASE_URL"}


@contextmanager
def peer(name: str, source: list[str]) -> Iterator[tuple[int, int]]:
    """Yields its process id and its port."""
    python, port = installed(PEERS[name]), free_port()
    if name == "fastmcp":
        command = [python, HERE / "fastmcp_proxy.py", str(port), config_key(source), *source]
    else:
        command = [python, "-c", MCP_PROXY, "--port", str(port), "--log-level", "WARNING", "--", *source]
    with listening(name, command, port) as pid:
        yield pid, port


@contextmanager
def listening(name: str, command: list, port: int) -> Iterator[int]:
    """Runs a server for the length of the block, and yields its process id."""
    quiet = {"FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_LOG_LEVEL": "WARNING"}
    with subprocess.Popen(command, env=os.environ | quiet, cwd=HERE.parent, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: process.poll() is not None or is_listening(port), 60)
            check(process.poll() is None, f"{name} did not start")
            yield process.pid
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()


def installed(requirement: str) -> Path:
    """The Python of an environment that holds a peer, made on first use."""
    folder = platformdirs.user_cache_path("counterfoil-benchmarks") / requirement.replace("==", "-")
    python = folder / "bin" / "python"
    if not (folder / "installed").exists():
        print(f"Installing {requirement} into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", requirement, "uvloop", "httptools"], check=True)
        (folder / "installed").touch()
    return python


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
