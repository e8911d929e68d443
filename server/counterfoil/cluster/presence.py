"""Which servers are running on a home. Each holds a file lock, which the system drops however the process ends."""

import fcntl
import json
import os
import socket
from contextlib import suppress
from pathlib import Path

from counterfoil.home import Home
from counterfoil.util import clock


class Presence:
    def __init__(self, home: Home) -> None:
        self.node = clock.new_id("node")
        self._folder = home.nodes
        self._folder.mkdir(mode=0o700, exist_ok=True)
        folder = self._folder.stat()
        self.place = f"{socket.gethostname()} {folder.st_dev} {folder.st_ino}"
        """Tells this home from a copy, in which a live node's file would look abandoned."""
        with home.locked():
            self._dead = {path.name for path in self._folder.iterdir() if not _is_held(path)}
            for node in self._dead:
                (self._folder / node).unlink(missing_ok=True)
            self._descriptor = os.open(self._folder / self.node, os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def advertise(self, url: str, token: str, config: Path, public_url: str | None = None) -> None:
        """Lets the home's owner use the command line without giving a URL or a token."""
        advert = {"url": url, "token": token, "config": str(config), "public_url": public_url}
        os.write(self._descriptor, json.dumps(advert).encode())

    def is_alive(self, node: str) -> bool:
        return _is_held(self._folder / node)

    def saw_die(self, node: str) -> bool:
        return node in self._dead or ((self._folder / node).exists() and not self.is_alive(node))

    def close(self) -> None:
        (self._folder / self.node).unlink(missing_ok=True)
        os.close(self._descriptor)


def running_servers(home: Home) -> dict[str, str]:
    """The URL of each, oldest first, and its owner's token."""
    return {advert["url"]: advert["token"] for advert in _adverts(home)}


def running_configs(home: Home) -> dict[str, Path]:
    """The URL of each, oldest first, and the file that it serves."""
    return {advert["url"]: Path(advert["config"]) for advert in _adverts(home) if "config" in advert}


def public_url_of(home: Home) -> str | None:
    """The --public-url of a running server, if one has it."""
    return next((advert["public_url"] for advert in _adverts(home) if advert.get("public_url")), None)


def _adverts(home: Home) -> list[dict[str, str]]:
    adverts = []
    for path in sorted(home.nodes.glob("node_*")):
        with suppress(OSError, ValueError):  # it is starting or stopping
            if _is_held(path):
                adverts.append(json.loads(path.read_bytes()))
    return adverts


def _is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
