"""Rate limits, per client and tool, over a sliding window. Each server process counts for itself."""

import math
from collections import defaultdict, deque

from counterfoil.catalog.policy import parse_rate
from counterfoil.errors import Refusal


class Rates:
    def __init__(self) -> None:
        self._admitted: defaultdict[tuple[str, str], deque[float]] = defaultdict(deque)

    def admit(self, client: str, tool: str, rate: str | None, now: float) -> None:
        """Counts the call, or raises `rate_limited`. A refused call does not count."""
        if rate is None or rate == "none":
            return
        most, seconds = parse_rate(rate)
        admitted = self._admitted[client, tool]
        while admitted and admitted[0] <= now - seconds:
            admitted.popleft()
        if len(admitted) >= most:
            wait = math.ceil(admitted[-most] + seconds - now)
            raise Refusal("rate_limited", f"{tool} is limited to {rate}. Nothing was sent. Try again in {wait} s.")
        admitted.append(now)

    def refund(self, client: str, tool: str, rate: str | None) -> None:
        """For a call that a later step stopped."""
        if rate is not None and (admitted := self._admitted.get((client, tool))):
            admitted.pop()
