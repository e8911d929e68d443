"""How many calls one process takes on at once. A slow source fills its own share, and leaves the rest free.

This is not in the list of checks, because a call keeps its slot until it ends.
"""

from collections.abc import Callable

from counterfoil.calls.call import PreparedCall
from counterfoil.config.model import Config
from counterfoil.errors import Refusal
from counterfoil.storage.database import Database

_NOT_SENT = "Nothing was sent. Try again later."


class Capacity:
    def __init__(self, database: Database, config: Callable[[], Config]) -> None:
        self._database = database
        self._config = config
        self._total = 0
        self._by_source: dict[str, int] = {}
        self._by_client: dict[str, dict[str, int]] = {}
        """For each client that has a call in flight, how many it has at each source."""

    def take_slot(self, prepared: PreparedCall) -> None:
        """Raises a Refusal if there is no room. A read-back uses its action's slot, and an approved call needs none."""
        if not prepared.has_caller:
            return
        client = prepared.call.client
        source = prepared.tool.source
        self._check_room(client, source)
        self._total += 1
        self._by_source[source] = self._by_source.get(source, 0) + 1
        own = self._by_client.setdefault(client, {})
        own[source] = own.get(source, 0) + 1

    def free_slot(self, prepared: PreparedCall) -> None:
        if not prepared.has_caller:
            return
        client = prepared.call.client
        source = prepared.tool.source
        self._total -= 1
        self._by_source[source] -= 1
        own = self._by_client[client]
        own[source] -= 1
        if not any(own.values()):
            del self._by_client[client]

    def _check_room(self, client: str, source: str) -> None:
        """A client's only call always has room, so that other clients cannot lock it out."""
        limits = self._config().limits
        if self._database.backlog >= limits.write_queue:
            full = f"{limits.write_queue} records are waiting for the database ([limits] write_queue)"
            raise Refusal("storage_unavailable", f"The gateway cannot record calls just now: {full}. {_NOT_SENT}")
        own = self._by_client.get(client)
        if not own:
            return
        if own.get(source) and self._by_source[source] >= limits.calls_per_source:
            full = f"{limits.calls_per_source} calls in flight ([limits] calls_per_source)"
            raise Refusal("rate_limited", f"The source {source} already has {full}. {_NOT_SENT}")
        if self._total >= limits.calls:
            full = f"{limits.calls} calls in flight ([limits] calls)"
            raise Refusal("rate_limited", f"The gateway already has {full}. {_NOT_SENT}")
