"""A call as it arrives, and as it goes along the path."""

from dataclasses import dataclass, field
from datetime import datetime

from counterfoil import clock
from counterfoil.auth.principal import Principal
from counterfoil.calls import states
from counterfoil.calls.states import Event, Status
from counterfoil.errors import Problem
from counterfoil.jsontext import JsonObject
from counterfoil.sources.connection import OnProgress


@dataclass(frozen=True)
class CallRequest:
    principal: Principal
    tool: str
    arguments: JsonObject
    subject: str = ""
    meta: JsonObject = field(default_factory=dict)
    """Passed on to the source."""
    on_progress: OnProgress | None = None
    objects_only: bool = False
    """The caller's protocol allows only an object as structured content."""


@dataclass
class Call:
    """The fields are the columns of `calls`."""

    id: str
    node: str
    client: str
    subject: str
    tool: str
    started_at: datetime
    run: str | None = None
    source: str | None = None
    action: bool = False
    policy: int | None = None
    status: Status | None = None
    code: str | None = None
    message: str | None = None
    arguments_sha256: str | None = None
    receipt: str | None = None
    steps: list[JsonObject] = field(default_factory=list)
    duration_ms: float | None = None

    def advance(self, event: Event, problem: Problem | None = None) -> None:
        self.status = states.advance(self.status, event)
        elapsed = round((clock.now() - self.started_at).total_seconds() * 1000, 3)
        self.steps = [*self.steps, {"step": event.value, "at_ms": elapsed}]
        self.code, self.message = (problem.code, problem.message) if problem else (None, None)
        self.duration_ms = None if self.status is Status.RUNNING else elapsed
