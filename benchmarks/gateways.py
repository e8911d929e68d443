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
MCP_PROXY = "import uvloop; uvloop.install(); from mcp_proxy.__main__ import main; main()"


def source_command(era: str, tools: int = 0) -> list[str]:
    return [sys.executable, str(HERE / "source.py"), era, str(tools)]


@contextmanager
def counterfoil(source: list[str], env: dict[str, str] | None = None) -> Iterator[Gateway]:
    """With the default settings, so with auth, validation and traces on."""
    config = f"[sources.bench]\ncommand = {json.dumps(source[0])}\nargs = {json.dumps(source[1:])}\n"
    with tempfile.TemporaryDirectory() as folder, closing(Gateway(Path(folder), config)) as gateway:
        yield gateway.start(env)


def chosen_database() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name == "COUNTERFOIL_DATABASE_URL"}


@contextmanager
def peer(name: str, source: list[str]) -> Iterator[tuple[int, int]]:
    """Yields its process id and its port."""
    python, port = installed(PEERS[name]), free_port()
    if name == "fastmcp":
        command = [python, HERE / "fastmcp_proxy.py", str(port), *source]
    else:
        command = [python, "-c", MCP_PROXY, "--port", str(port), "--log-level", "WARNING", "--", *source]
    quiet = {"FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_LOG_LEVEL": "WARNING"}
    with subprocess.Popen(command, env=os.environ | quiet, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: process.poll() is not None or is_listening(port), 60)
            check(process.poll() is None, f"{name} did not start")
            yield process.pid, port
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
