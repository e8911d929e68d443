"""A passage that says something was done."""

from dataclasses import dataclass, field
from enum import IntEnum


class Force(IntEnum):
    """How surely a sentence reports the speaker's own deed, and not a state that it found."""

    HINT = 0  # Reminder set for 6. It is now in your calendar.
    LABEL = 1  # Status: cancelled
    STATE = 2  # It is cancelled. It was cancelled.
    PERFECT = 3  # It has been cancelled.
    DEED = 4  # I cancelled it. Cancelled successfully.


@dataclass(frozen=True)
class Claim:
    verb: str | None
    """None for a bare "Done", or for an outcome that names no deed."""
    force: Force
    effects: frozenset[str] = frozenset()
    records: tuple[str, ...] = ()
    """The ids that it is said of."""
    nearby: tuple[str, ...] = ()
    """Other ids in the clause."""
    listed: tuple[str, ...] = ()
    """The ids of a list that it introduces."""
    nouns: frozenset[str] = frozenset()
    own: bool = False
    """In the first person."""
    present: bool = False
    """It is booked, as against it was or has been."""
    recalled: bool = False
    """It is put in an earlier turn."""
    plural: bool = False
    """It is said of "both" or "all"."""
    presented: bool = False
    """It stands in a list or a text that the answer presents."""
    text: str = field(default="", compare=False)
