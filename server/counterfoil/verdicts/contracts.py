"""What a run's owner expects to be called."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Self

from pydantic import Field, model_validator

from counterfoil.errors import Refusal
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil.util.values import plain


class Expectation(Input):
    tool: str = Field(min_length=1, max_length=200)
    arguments: JsonObject = Field(default_factory=dict)
    """A subset of the call's arguments, under the names that the caller sees."""
    min: int = Field(default=1, ge=0, le=100_000)
    max: int | None = Field(default=None, ge=0, le=100_000)
    """By default, the larger of `min` and 1."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.most < self.min:
            raise ValueError(f"max is {self.most}, which is below min ({self.min})")
        return self

    @property
    def most(self) -> int:
        return max(self.min, 1) if self.max is None else self.max


@dataclass(frozen=True)
class Contract:
    expect: Sequence[Expectation]
    allow: Sequence[str] = ()

    def fits(self, tool: str, arguments: JsonObject) -> list[int]:
        """The entries that a call matches, the most specific first."""
        found = [i for i, entry in enumerate(self.expect) if entry.tool == tool and _within(entry.arguments, arguments)]
        return sorted(found, key=lambda index: -sum(1 for _ in jsontext.leaves(self.expect[index].arguments)))

    def entry_with_room(self, fits: Iterable[int], filled: Counter[int]) -> int | None:
        for index in fits:
            if filled[index] < self.expect[index].most:
                return index
            if not self.expect[index].most:  # `max: 0` forbids, whatever a broader entry allows
                break
        return None

    def asks_for(self, tool: str, arguments: JsonObject, filled: Counter[int]) -> bool:
        """Whether a call would fill an entry that is still short of its `min`."""
        return any(filled[index] < self.expect[index].min for index in self.fits(tool, arguments))

    def allows(self, tool: str) -> bool:
        return any(fnmatchcase(tool, pattern) for pattern in self.allow)

    def why_not(self, tool: str, arguments: JsonObject, filled: Counter[int]) -> Refusal | None:
        """For an action that `allow` does not cover."""
        if self.entry_with_room(fits := self.fits(tool, arguments), filled) is not None:
            return None
        if fits:
            reason = f"has already had all the calls to {tool} that it allows"
        elif any(entry.tool == tool for entry in self.expect):
            reason = f"expects {tool} only with other arguments"
        else:
            reason = f"does not allow {tool}"
        return Refusal("unexpected_call", f"This task {reason}. Nothing was sent. Do only what the user asked for.")

    def unmet(self, successes: Iterable[Sequence[int]]) -> list[int]:
        """The entries left short, given the entries that each successful call fits. A call counts once."""
        filled: Counter[int] = Counter()
        for fits in successes:
            filled.update([index for index in fits if filled[index] < self.expect[index].most][:1])
        return [index for index, entry in enumerate(self.expect) if filled[index] < entry.min]


def _within(expected: Any, actual: Any) -> bool:
    if isinstance(expected, dict | list) and isinstance(actual, str):
        actual = jsontext.embedded(actual)
    if isinstance(expected, dict):
        return isinstance(actual, dict) and all(k in actual and _within(v, actual[k]) for k, v in expected.items())
    if isinstance(expected, list):
        return isinstance(actual, list) and len(actual) == len(expected) and all(map(_within, expected, actual))
    if any(value is None or isinstance(value, bool | dict | list) for value in (expected, actual)):
        return expected is actual
    return plain(expected) == plain(actual)
