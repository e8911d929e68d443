"""Finds the calls that a dead server left running, and records that their outcome is unknown."""

import fcntl
import logging
import os
from functools import partial
from pathlib import Path

from counterfoil import clock
from counterfoil.calls import answers, store
from counterfoil.calls.receipts import sign_receipt
from counterfoil.calls.states import Event, Status
from counterfoil.home import Home
from counterfoil.receipts.keys import Keys
from counterfoil.storage.database import Database
from counterfoil.storage.tables import calls

log = logging.getLogger(__name__)


class Presence:
    """Shows that this process is alive, by a file lock that the system drops however the process ends."""

    def __init__(self, home: Home) -> None:
        self.node = clock.new_id("node")
        self._folder = home.path / "nodes"
        self._folder.mkdir(mode=0o700, exist_ok=True)
        with home.locked():
            for path in self._folder.iterdir():
                if not _is_held(path):
                    path.unlink(missing_ok=True)
            self._descriptor = os.open(self._folder / self.node, os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def is_alive(self, node: str) -> bool:
        return _is_held(self._folder / node)

    def close(self) -> None:
        (self._folder / self.node).unlink(missing_ok=True)
        os.close(self._descriptor)


def _is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def recover_calls(database: Database, keys: Keys, issuer: str, presence: Presence) -> None:
    """This blocks."""
    elsewhere = (calls.c.status == Status.RUNNING, calls.c.node != presence.node)
    for call in database.read_now(lambda connection: store.find_calls(connection, *elsewhere)):
        if presence.is_alive(call.node):
            continue
        call.advance(Event.LOSE, answers.unknown(call, "the gateway stopped before it had stored an answer"))
        call.duration_ms = None
        call.receipt = sign_receipt(keys, issuer, call, None)
        if database.write_now(partial(store.move_call, call=call, was=Status.RUNNING)):
            log.warning(
                "Call %s to %s was running when the gateway stopped; its outcome is unknown.", call.id, call.tool
            )
