"""Shares out something scarce, so that no client can take it all."""

from counterfoil.errors import Problem


class Room:
    """A client may hold as much as it leaves free: half if it is alone, and a third each if there are two."""

    def __init__(self, key: str, what: str) -> None:
        self._key, self._what = key, what
        self._total = 0
        self._held: dict[str, int] = {}

    def take(self, client: str, amount: int, most: int) -> None:
        held = self._held.get(client, 0) + amount
        if held > most - self._total - amount:
            if held > amount:
                raise self._refusal("rate_limited", "This client has used up its share of")
            raise self._refusal("overloaded", "The gateway has used up")
        self._held[client] = held
        self._total += amount

    def give_back(self, client: str, amount: int) -> None:
        self._total -= amount
        if held := self._held.pop(client, 0) - amount:
            self._held[client] = held

    def _refusal(self, code: str, start: str) -> Problem:
        return Problem(code, f"{start} {self._what} ([limits] {self._key}). Nothing was done. Try again shortly.")
