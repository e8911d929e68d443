"""Measures start-up time, idle memory and `--help`. Run it with the Python that Counterfoil is installed in."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from counterfoil.cluster.node_files import running_servers
from counterfoil.home import Home

PROGRAM = Path(sys.executable).with_name("counterfoil")
ROUNDS = 7
NEW = "2026-07-28"
# What every gateway needs, imported as `serve` does it. It prints a line, and then waits to be measured.
LIBRARIES = """
import gc; gc.disable()
from counterfoil_admin.deferred_models import deferring_models
with deferring_models():
    import joserfc.jws, jsonschema_rs, mcp, msgspec, sqlite3, sqlmodel, typer, uvicorn, uvloop
print(flush=True); input()
"""


def is_ready(home: Path) -> bool:
    with suppress(OSError):
        for url in running_servers(Home(home)):
            return urllib.request.urlopen(f"{url}/readyz", timeout=10).status == 200
    return False


def resident_mb(pid: int) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) * 1024 / 1e6


def cpu_seconds(pid: int) -> float:
    """Of a process's threads, and none of its children. It needs Linux."""
    return time.clock_gettime(~pid << 3 | 2)


def look_up(home: Path) -> None:
    [(url, token)] = running_servers(Home(home)).items()
    meta = {"io.modelcontextprotocol/protocolVersion": NEW, "io.modelcontextprotocol/clientCapabilities": {}}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "list_tasks", "_meta": meta}}
    headers = {
        "Accept": "application/json, text/event-stream",
        "Authorization": f"Bearer {token}",
        "Content-Type": "application/json",
        "MCP-Protocol-Version": NEW,
        "Mcp-Method": "tools/call",
        "Mcp-Name": "list_tasks",
    }
    request = urllib.request.Request(f"{url}/mcp", json.dumps(message).encode(), headers)
    if json.load(urllib.request.urlopen(request, timeout=10))["result"].get("isError"):
        raise SystemExit("The look-up failed.")


def start(home: Path, name: str) -> dict[str, float]:
    """Memory is read two seconds after /readyz answers 200."""
    figures = {}
    began = time.monotonic()
    command = [PROGRAM, "serve", "--port", "0", "--home", home]
    with subprocess.Popen(command, cwd=home.parent, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not is_ready(home):
                if time.monotonic() - began > 30:
                    raise SystemExit("The server did not become ready.")
                time.sleep(0.02)
            figures[f"{name}, s"] = time.monotonic() - began
            figures[f"{name}: CPU, s"] = cpu_seconds(server.pid)
            time.sleep(2)
            figures[f"{name}: idle, MB"] = resident_mb(server.pid)

            began = time.monotonic()
            look_up(home)
            figures[f"{name}: first call, ms"] = (time.monotonic() - began) * 1000
            figures[f"{name}: after it, MB"] = resident_mb(server.pid)
            return figures
        finally:
            server.terminate()


def libraries_alone() -> dict[str, float]:
    began = time.monotonic()
    with subprocess.Popen([sys.executable, "-c", LIBRARIES], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as python:
        if not python.stdout.readline():
            raise SystemExit("The libraries could not be imported.")
        figures = {
            "libraries alone, s": time.monotonic() - began,
            "libraries alone: CPU, s": cpu_seconds(python.pid),
            "libraries alone, MB": resident_mb(python.pid),
        }
        python.communicate(b"\n")
    return figures


def help_text() -> dict[str, float]:
    began = time.monotonic()
    subprocess.run([PROGRAM, "--help"], check=True, stdout=subprocess.DEVNULL)
    return {"--help, s": time.monotonic() - began}


def main() -> None:
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            home = Path(folder, "home")
            rounds.append(start(home, "first start") | start(home, "later start") | libraries_alone() | help_text())
    for label in rounds[0]:
        values = [figures[label] for figures in rounds]
        print(f"{label:28} median {statistics.median(values):7.2f}   worst {max(values):7.2f}")


if __name__ == "__main__":
    main()
