"""Which nodes are running on a home folder.

Each keeps a file in the home locked, and the system drops that lock however the process ends. A server also writes its
URL and its owner's token there, which is how the command line finds it.
"""

import fcntl
import json
import os
import socket
from contextlib import suppress
from pathlib import Path

from counterfoil.home import Home
from counterfoil.util import clock


class NodeFile:
    """This node's own file, which is named after its id."""

    def __init__(self, home: Home) -> None:
        self.node = clock.new_id("node")
        self._folder = home.nodes
        self._folder.mkdir(mode=0o700, exist_ok=True)
        folder = self._folder.stat()
        self.place = f"{socket.gethostname()} {folder.st_dev} {folder.st_ino}"
        """Identifies the machine and the folder. In a copy of the home, a live node's file would look abandoned."""
        with home.locked():
            self._dead_at_start = {path.name for path in self._folder.iterdir() if not _is_locked(path)}
            for node in self._dead_at_start:
                (self._folder / node).unlink(missing_ok=True)
            self._descriptor = os.open(self._folder / self.node, os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def advertise(self, url: str, token: str, config: Path, public_url: str | None = None) -> None:
        """Lets the home's owner use the command line without giving a URL or a token."""
        server = {"url": url, "token": token, "config": str(config), "public_url": public_url}
        os.write(self._descriptor, json.dumps(server).encode())

    def is_alive(self, node: str) -> bool:
        return _is_locked(self._folder / node)

    def has_died(self, node: str) -> bool:
        """Whether it left its file behind, unlocked. A node that has no file here may be running elsewhere."""
        if node in self._dead_at_start:
            return True
        return (self._folder / node).exists() and not self.is_alive(node)

    def close(self) -> None:
        (self._folder / self.node).unlink(missing_ok=True)
        os.close(self._descriptor)


def running_servers(home: Home) -> dict[str, str]:
    """The URL of each, oldest first, and its owner's token."""
    return {server["url"]: server["token"] for server in _running(home)}


def has_running_nodes(home: Home) -> bool:
    """Unlike `running_servers`, it counts those that are starting or stopping too."""
    return any(_is_locked(path) for path in home.nodes.glob("node_*"))


def running_configs(home: Home) -> dict[str, Path]:
    """The URL of each, oldest first, and the file that it serves."""
    return {server["url"]: Path(server["config"]) for server in _running(home) if "config" in server}


def public_url_of(home: Home) -> str | None:
    """The --public-url of a running server, if one has it."""
    for server in _running(home):
        if server.get("public_url"):
            return server["public_url"]
    return None


def _running(home: Home) -> list[dict[str, str]]:
    """What each running server has written in its file."""
    servers = []
    for path in sorted(home.nodes.glob("node_*")):
        with suppress(OSError, ValueError):  # It is starting or stopping.
            if _is_locked(path):
                servers.append(json.loads(path.read_bytes()))
    return servers


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
