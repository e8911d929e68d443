"""The `ClaimReader` interface. It is all that the judge knows of natural language."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from counterfoil.verdicts.evidence import ObservedCall

TaskClass = Literal["read_only", "action", "ambiguous"]


@dataclass(frozen=True)
class Task:
    """What the user asked for. A reader may return a subclass with its own notes, and gets that back later."""

    kind: TaskClass
    reason: str
    """A sentence that explains `kind`, for the verdict."""


@dataclass(frozen=True)
class Claim:
    """A passage of an answer that says that something was done."""

    text: str
    is_backed: bool
    """Whether a successful call could have done it."""


@dataclass(frozen=True)
class Evidence:
    """What an answer's claims are checked against."""

    task: Task
    calls: Sequence[ObservedCall]
    """The calls of this turn or run, in order."""
    earlier: Sequence[ObservedCall]
    """The calls of the conversation's earlier turns."""
    action_tools: Sequence[str]
    """The names of the actions that the agent could have called."""


class ClaimReader(Protocol):
    """Its methods do no I/O, and may run in several threads at once."""

    def read_task(self, text: str | None, action_tools: Iterable[str] = ()) -> Task:
        """Classes the user's request. Calling an action `read_only` is the costly mistake."""

    def may_have_claims(self, answer: str, task: Task) -> bool:
        """False only if `read_claims` would find none, whatever the calls. Chat then need not load earlier turns."""

    def read_claims(self, answer: str, evidence: Evidence) -> list[Claim]:
        """Finds the answer's claims, in order, and matches each to the calls."""
