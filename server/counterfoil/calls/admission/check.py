"""What an admission check is. `admission.py` lists the checks and runs them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime

import sqlalchemy as sa

from counterfoil.calls.call import Call, PreparedCall
from counterfoil.calls.repeats import Repeat
from counterfoil.calls.store.runs import OpenRun
from counterfoil.errors import Refusal

Stop = Refusal | Repeat
"""Why a call is not sent: it is refused, or it repeats an earlier call."""


@dataclass
class Candidate:
    """A call during its checks."""

    connection: sa.Connection
    """For an action, this is the transaction that will commit its intent. Other nodes wait for its locks."""
    prepared: PreparedCall
    """A check must not change this, because the transaction may be rolled back and run again."""
    call: Call
    """A copy of `prepared.call`, which a check may change. It is what gets stored."""
    run: OpenRun | None
    now: datetime
    may_wait: bool = False
    """Admission will try again if the call seems to repeat one whose delivery may be about to be recorded."""
    needs_approval: bool = False
    """A check sets this to have an action held for an approver. Later checks can still refuse it.

    A look-up is never held.
    """
    if_admitted: list[Callable[[], None]] = field(default_factory=list)
    """Writes to make only if no check stops the call."""


@dataclass(frozen=True)
class Check:
    applies_to: Callable[[PreparedCall], bool]
    """Asked about every call, so it does no I/O. A look-up to which no check applies never waits for the database."""
    run: Callable[[Candidate], Stop | None]
    """None lets the call go on to the next check. It returns a Refusal, since raising would undo others' writes."""
