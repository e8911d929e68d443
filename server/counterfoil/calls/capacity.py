"""How many calls a process takes on at once. A slow source fills its own share, and leaves the rest free."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from counterfoil.calls.parts import Parts
from counterfoil.errors import Refusal

_NOT_SENT = "Nothing was sent. Try again later."


class Capacity:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._in_flight: Counter[str] = Counter()

    @property
    def is_backed_up(self) -> bool:
        return self._parts.database.backlog >= self._parts.loaded.config.limits.write_queue

    @contextmanager
    def taken(self, source: str) -> Iterator[None]:
        """Raises a Refusal where there is no room."""
        limits = self._parts.loaded.config.limits
        if self.is_backed_up:
            full = f"{limits.write_queue} records are waiting for the database ([limits] write_queue)"
            raise Refusal("storage_unavailable", f"The gateway cannot record calls just now: {full}. {_NOT_SENT}")
        if self._in_flight[source] >= limits.calls_per_source:
            full = f"{limits.calls_per_source} calls in flight ([limits] calls_per_source)"
            raise Refusal("rate_limited", f"The source {source} already has {full}. {_NOT_SENT}")
        if self._in_flight.total() >= limits.calls:
            full = f"{limits.calls} calls in flight ([limits] calls)"
            raise Refusal("rate_limited", f"The gateway already has {full}. {_NOT_SENT}")
        self._in_flight[source] += 1
        try:
            yield
        finally:
            self._in_flight[source] -= 1
