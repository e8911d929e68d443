"""A cut: the checkpoint at which retention has ended the chain's older part, and what is still stored from before it.

A cut is logged as a change, so its own entry shows that the gateway made it. Each replaces the one before.
An entry that is kept from before the cut has lost its neighbours in the chain, so the cut holds the sum of all such
entries' hashes instead. A sum can be updated without reading the others. This is stored, so none of it may change.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime

from counterfoil.ledger.entries import EMPTY_HEAD, next_head
from counterfoil.util.jsontext import JsonObject

HASH_BYTES = 256  # Far wider than one hash needs to be, since it is easier to find sets with equal sums.


@dataclass(frozen=True)
class Cut:
    size: int = 0
    head: str = EMPTY_HEAD
    until: datetime | None = None
    """The time of the newest record before the cut."""
    kept: int = 0
    kept_sum: int = 0

    def keeping(self, entries: list[JsonObject]) -> "Cut":
        return replace(self, kept=self.kept + len(entries), kept_sum=_wrapped(self.kept_sum + _sum(entries)))

    def without(self, entries: list[JsonObject]) -> "Cut":
        return replace(self, kept=self.kept - len(entries), kept_sum=_wrapped(self.kept_sum - _sum(entries)))

    def as_json(self) -> JsonObject:
        assert self.until
        until = self.until.isoformat()
        return {"size": self.size, "head": self.head, "until": until, "kept": self.kept, "sum": f"{self.kept_sum:x}"}

    @classmethod
    def from_json(cls, stored: JsonObject) -> "Cut":
        until = datetime.fromisoformat(stored["until"])
        return cls(stored["size"], stored["head"], until, stored["kept"], int(stored["sum"], 16))


def _sum(entries: Iterable[JsonObject]) -> int:
    hashes = (hashlib.shake_256(next_head(EMPTY_HEAD, entry).encode()).digest(HASH_BYTES) for entry in entries)
    return sum(int.from_bytes(each, "big") for each in hashes)


def _wrapped(total: int) -> int:
    return total % (1 << 8 * HASH_BYTES)
