"""A contract, which lists the calls that must and may happen, and the terms in which a client states one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from counterfoil.errors import Refusal
from counterfoil.grounding.values import Given
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil.util.values import plain, scalars

Mode = Literal["best_effort", "strict"]


class Expectation(Input):
    tool: str = Field(min_length=1, max_length=200)
    arguments: JsonObject = Field(
        default_factory=dict, description="A subset of the call's arguments, under the names that the caller sees."
    )
    min: int = Field(default=1, ge=0, le=100_000)
    max: int | None = Field(default=None, ge=0, le=100_000, description="By default, the larger of `min` and 1.")

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.max_calls < self.min:
            raise ValueError(f"max is {self.max_calls}, which is below min ({self.min})")
        return self

    @property
    def max_calls(self) -> int:
        if self.max is None:
            return max(self.min, 1)
        return self.max

    def matches(self, tool: str, arguments: JsonObject) -> bool:
        return self.tool == tool and _is_subset(self.arguments, arguments)


@dataclass(frozen=True)
class Contract:
    """An entry is named by its index in `expect`. In the methods, `filled` counts the calls that each has had."""

    expect: Sequence[Expectation]
    allow: Sequence[str] = ()

    def fits(self, tool: str, arguments: JsonObject) -> list[int]:
        """The entries that a call matches, the most specific first."""
        matching = [index for index, entry in enumerate(self.expect) if entry.matches(tool, arguments)]
        return sorted(matching, key=self._count_values, reverse=True)

    def entry_with_room(self, fits: Iterable[int], filled: Counter[int]) -> int | None:
        """The first of `fits` that has not reached its `max`."""
        for index in fits:
            max_calls = self.expect[index].max_calls
            if filled[index] < max_calls:
                return index
            if max_calls == 0:  # `max: 0` forbids the call, whatever a broader entry allows.
                return None
        return None

    def fill(self, fits: Iterable[int], filled: Counter[int]) -> bool:
        """Counts a call in `filled`. False if no entry has room for it."""
        index = self.entry_with_room(fits, filled)
        if index is None:
            return False
        filled[index] += 1
        return True

    def asks_for(self, tool: str, arguments: JsonObject, filled: Counter[int]) -> bool:
        """Whether a call would fill an entry that is still short of its `min`."""
        return any(filled[index] < self.expect[index].min for index in self.fits(tool, arguments))

    def allows(self, tool: str) -> bool:
        return any(fnmatchcase(tool, pattern) for pattern in self.allow)

    def why_not(self, tool: str, arguments: JsonObject, filled: Counter[int]) -> Refusal | None:
        """The refusal for an action that `allow` does not cover, or None if an entry has room for it."""
        fits = self.fits(tool, arguments)
        if self.entry_with_room(fits, filled) is not None:
            return None
        if fits:
            reason = f"has already had all the calls to {tool} that it allows"
        elif any(entry.tool == tool for entry in self.expect):
            reason = f"expects {tool} only with other arguments"
        else:
            reason = f"does not allow {tool}"
        return Refusal("unexpected_call", f"This task {reason}. Nothing was sent. Do only what the user asked for.")

    def unmet(self, successes: Iterable[Sequence[int]]) -> list[int]:
        """The entries that are short of their `min`, given each successful call's `fits`. A call counts once."""
        filled: Counter[int] = Counter()
        for fits in successes:
            with_room = [index for index in fits if filled[index] < self.expect[index].max_calls]
            if with_room:
                filled[with_room[0]] += 1
        return [index for index, entry in enumerate(self.expect) if filled[index] < entry.min]

    def _count_values(self, index: int) -> int:
        return sum(1 for _ in jsontext.leaves(self.expect[index].arguments))


class Terms(Input):
    """What a client says about how a run, a chat turn or a saved conversation is to be judged."""

    expect: Annotated[list[Expectation], Field(max_length=1000)] | None = Field(
        default=None, description="The calls that must happen. Once it is given, even empty, no other action may."
    )
    allow: list[str] = Field(default_factory=list, description="Tools, or globs, that may act outside `expect`.")
    known: list[Any] = Field(default_factory=list, description="Values that the user supplied, and so need no look-up.")
    mode: Mode | None = Field(default=None, description="By default, the config's `[guard] mode`.")

    @property
    def contract(self) -> Contract | None:
        if self.expect is None:
            return None
        return Contract(self.expect, self.allow)

    def given(self, text: str) -> Given:
        """The values that need no look-up: those in the user's `text`, in `known`, and in the contract."""
        expected_arguments = [entry.arguments for entry in self.expect or ()]
        return Given(text, tuple(scalars([self.known, expected_arguments])))


class RunTerms(Terms):
    task: str | None = Field(default=None, max_length=100_000, description="What the user asked for, in their words.")
    capture: bool = Field(default=False, description="Also take this client's calls that name no run.")
    subject: str = Field(
        default="",
        max_length=255,
        pattern=r"^[^\x00-\x1f]*$",
        description="The end user, where several share the client. The Counterfoil-Subject header gives it too.",
    )


def _is_subset(expected: Any, actual: Any) -> bool:
    """An object may have more keys than expected. A number equals its text, since models quote numbers freely."""
    if isinstance(expected, dict | list) and isinstance(actual, str):
        actual = jsontext.embedded(actual)
    if isinstance(expected, dict):
        if not isinstance(actual, dict):
            return False
        return all(key in actual and _is_subset(value, actual[key]) for key, value in expected.items())
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return False
        return all(map(_is_subset, expected, actual))
    if any(value is None or isinstance(value, bool | dict | list) for value in (expected, actual)):
        return expected is actual
    return plain(expected) == plain(actual)
