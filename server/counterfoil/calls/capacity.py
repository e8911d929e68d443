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
        self._in_flight: Counter[tuple[str | None, str | None]] = Counter()
        """By client and source, where None stands for all."""

    @contextmanager
    def taken(self, client: str, source: str) -> Iterator[None]:
        """Raises a Refusal where there is no room. A client's only call always has room, whatever others hold."""
        limits = self._parts.loaded.config.limits
        if self._parts.is_backed_up:
            full = f"{limits.write_queue} records are waiting for the database ([limits] write_queue)"
            raise Refusal("storage_unavailable", f"The gateway cannot record calls just now: {full}. {_NOT_SENT}")
        if self._in_flight[None, source] >= limits.calls_per_source and self._in_flight[client, source]:
            full = f"{limits.calls_per_source} calls in flight ([limits] calls_per_source)"
            raise Refusal("rate_limited", f"The source {source} already has {full}. {_NOT_SENT}")
        if self._in_flight[None, None] >= limits.calls and self._in_flight[client, None]:
            full = f"{limits.calls} calls in flight ([limits] calls)"
            raise Refusal("rate_limited", f"The gateway already has {full}. {_NOT_SENT}")
        counted = (client, source), (client, None), (None, source), (None, None)
        for key in counted:
            self._in_flight[key] += 1
        try:
            yield
        finally:
            for key in counted:
                if left := self._in_flight.pop(key) - 1:
                    self._in_flight[key] = left
