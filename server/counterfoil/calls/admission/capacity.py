"""How many calls one process takes on at once. A slow source fills its own share, and leaves the rest free.

This is not in the list of checks, because a call keeps its slot until it ends.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from counterfoil.calls.call import PreparedCall
from counterfoil.config.model import Config
from counterfoil.errors import Refusal
from counterfoil.storage.database import Database

_NOT_SENT = "Nothing was sent. Try again later."
_ALL = None


class Capacity:
    def __init__(self, database: Database, config: Callable[[], Config]) -> None:
        self._database = database
        self._config = config
        self._in_flight: Counter[tuple[str | None, str | None]] = Counter()
        """By client and source."""

    @contextmanager
    def slot(self, prepared: PreparedCall) -> Iterator[None]:
        """Raises a Refusal if there is no room. A read-back uses its action's slot, and an approved call needs none."""
        if not prepared.has_caller:
            yield
            return
        client = prepared.call.client
        source = prepared.tool.source
        self._check_room(client, source)
        counters = [(client, source), (client, _ALL), (_ALL, source), (_ALL, _ALL)]
        for counter in counters:
            self._in_flight[counter] += 1
        try:
            yield
        finally:
            for counter in counters:
                remaining = self._in_flight.pop(counter) - 1
                if remaining:
                    self._in_flight[counter] = remaining

    def _check_room(self, client: str, source: str) -> None:
        """A client's only call always has room, so that other clients cannot lock it out."""
        limits = self._config().limits
        if self._database.backlog >= limits.write_queue:
            full = f"{limits.write_queue} records are waiting for the database ([limits] write_queue)"
            raise Refusal("storage_unavailable", f"The gateway cannot record calls just now: {full}. {_NOT_SENT}")
        if self._in_flight[_ALL, source] >= limits.calls_per_source and self._in_flight[client, source]:
            full = f"{limits.calls_per_source} calls in flight ([limits] calls_per_source)"
            raise Refusal("rate_limited", f"The source {source} already has {full}. {_NOT_SENT}")
        if self._in_flight[_ALL, _ALL] >= limits.calls and self._in_flight[client, _ALL]:
            full = f"{limits.calls} calls in flight ([limits] calls)"
            raise Refusal("rate_limited", f"The gateway already has {full}. {_NOT_SENT}")
