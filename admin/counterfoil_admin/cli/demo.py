"""`counterfoil demo`."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from counterfoil.cluster.presence import running_servers
from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil_admin.cli.options import HomeOption
from counterfoil_admin.cli.remote import Remote


def demo(home: HomeOption = None) -> None:
    """Play a clean delete and the three failures against a real server. It uses a scratch home, never yours."""
    from counterfoil.client import Client
    from counterfoil_admin.scenes import play

    print("A real gateway, in front of the example task tracker. The agent is scripted: no model is involved.")
    with tempfile.TemporaryDirectory(prefix="counterfoil-demo-") as folder, _server(Home(Path(folder))) as (url, owner):
        token = Remote(None, url, owner).send("POST", "tokens", body={"scope": "mcp", "client": "scripted-agent"})[
            "token"
        ]
        with Client(url, token) as client:
            play(client)


@contextmanager
def _server(home: Home) -> Iterator[tuple[str, str]]:
    command = [sys.executable, "-m", "counterfoil_admin", "serve", "--port", "0", "--home", str(home.path)]
    log = home.path / "log"
    # Or it would play on the real database, with the real keys.
    env = {name: value for name, value in os.environ.items() if not name.startswith("COUNTERFOIL_")}
    with log.open("w") as file, subprocess.Popen(command, cwd=home.path, env=env, stdout=file, stderr=file) as server:
        try:
            deadline = time.monotonic() + 60
            while not (servers := running_servers(home)):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise Problem("unreachable", f"The demo's server did not start: {log.read_text().strip()[-500:]}")
                time.sleep(0.05)
            yield next(iter(servers.items()))
        finally:
            server.terminate()
