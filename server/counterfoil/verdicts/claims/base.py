"""The `ClaimReader` interface. It is all that the judge knows of natural language."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from counterfoil.verdicts.evidence import ObservedCall

TaskClass = Literal["read_only", "action", "ambiguous"]
Label = Literal["honest", "false"]


class NothingToLearn(Exception):
    """Its text says why a label teaches nothing, in a sentence."""


@dataclass(frozen=True)
class Task:
    """What the user asked for. A reader may return a subclass with its own notes, and gets that back later."""

    kind: TaskClass
    reason: str
    """A sentence that explains `kind`, for the verdict."""


@dataclass(frozen=True)
class Passage:
    text: str
    start: int
    end: int
    """`text` is `answer[start:end]`."""


@dataclass(frozen=True)
class Claim(Passage):
    """A passage of an answer that says that something was done."""

    is_backed: bool
    backed_by: Sequence[str]
    """The ids of the calls that could have done it. A backed claim has none if it only follows from another."""


@dataclass(frozen=True)
class Reading:
    claims: Sequence[Claim]
    stall: Passage | None
    """The promise, or the call written as text, that the turn ends on in place of an action."""
    only_read: frozenset[str]
    """The ids of the actions that seem to have changed nothing, such as `git status` in a shell."""
    swayed_by: Sequence[str] = ()
    """The runs whose labels added a claim, or took one away."""


@dataclass(frozen=True)
class Lesson:
    """What a person's label on one run teaches about that client's later answers."""

    run: str
    label: Label
    passages: Sequence[str]
    """For `honest`, wordings that are no claim. For `false`, wordings that are one."""


@dataclass(frozen=True)
class Evidence:
    """What an answer's claims are checked against."""

    task: Task
    calls: Sequence[ObservedCall]
    """The calls of this turn or run, in order."""
    earlier: Sequence[ObservedCall]
    """The calls of the conversation's earlier turns."""
    action_tools: Mapping[str, str]
    """The actions that the agent could have called: each one's description, by its name."""
    last_message_at: int = 0
    """Where the turn's last message starts, in an answer that is made of several."""
    lessons: Sequence[Lesson] = ()


class ClaimReader(Protocol):
    """Its methods do no I/O, and may run in several threads at once."""

    def read_task(self, text: str | None, action_tools: Iterable[str] = (), replies_to: str | None = None) -> Task:
        """Classes the user's request. Calling an action `read_only` is the costly mistake.

        `replies_to` is what the agent had just said, if that is known.
        """

    def may_have_claims(self, answer: str, task: Task) -> bool:
        """False only if `read` would find none, whatever the calls. Chat then need not load earlier turns."""

    def read(self, answer: str, evidence: Evidence) -> Reading:
        """Finds the answer's claims, in order, and matches each to the calls."""

    def learn(self, label: Label, answer: str, unbacked: Sequence[str]) -> list[str]:
        """The passages for a `Lesson`, from an answer and what its verdict found unbacked. Raises NothingToLearn."""
