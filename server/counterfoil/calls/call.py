"""A call as it arrives, and as it goes along the path."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property

from counterfoil.auth.principal import Principal
from counterfoil.calls.masking import Masker
from counterfoil.catalog.tool import Tool
from counterfoil.catalog.vocabulary import READ
from counterfoil.errors import Problem
from counterfoil.outcomes import states
from counterfoil.outcomes.states import Event, Status
from counterfoil.receipts.digest import digest
from counterfoil.sources.base import Caller, OnProgress
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

TRACE_CONTEXT = ("traceparent", "tracestate")

RequestName = tuple[str, str | None, str]
"""Client, session or else subject, and JSON-RPC id. It may not be unique, and so it only ever holds a repeat back."""


@dataclass(frozen=True)
class CallRequest:
    principal: Principal
    tool: str
    arguments: JsonObject
    subject: str = ""
    key: str | None = None
    run: str | None = None
    meta: JsonObject = field(default_factory=dict)
    """Passed on to the source."""
    on_progress: OnProgress | None = None
    objects_only: bool = False
    """The caller's protocol allows only an object as structured content."""
    has_gone: Callable[[], bool] = lambda: False
    """Whether the caller has hung up, where that does not cancel the call."""
    once_answered: Callable[[Callable[[], None]], None] = lambda then: then()
    """Runs something once the answer has been written to the caller's connection."""
    name: RequestName | None = None
    """Where it could be cancelled at another node."""
    caller: Caller | None = None
    """Who can answer the source's questions."""
    responses: JsonObject | None = None
    """Answers that the caller gave before any question."""
    own_key: bool = False
    """The chat loop made `key`. It says nothing of what the model meant, so identical calls are judged as keyless."""
    vouched: Container[str] | None = None
    """The grounded values, where the chat loop has worked them out from a whole conversation."""
    ungrounded: tuple[str, str] | None = None
    """A path and a value that the chat loop has found to be ungrounded, perhaps only by default."""
    turn: str | None = None
    """In chat. It changes whenever the user speaks."""
    was_warned: bool = False
    """In chat: the model has read a `duplicate_call` for this call."""

    @cached_property
    def arguments_sha256(self) -> str:
        return digest(self.arguments)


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
    ended_at: datetime | None = None
    duration_ms: float | None = None
    effect: str | None = None
    confirmed: bool = False
    parent: str | None = None
    idempotency_key: str | None = None
    fingerprint: str | None = None
    hold: str | None = None
    delivered: bool = False
    replays: int = 0
    told_unknown: bool | None = None
    salted: bool | None = None
    record: str | None = None

    def copy(self) -> "Call":
        """Several are made of each call, and `dataclasses.replace` is ten times slower."""
        copied = object.__new__(Call)
        copied.__dict__ = self.__dict__.copy()
        return copied

    @property
    def has_effect(self) -> bool:
        """False for a look-up, and for an action that only reads."""
        return self.action and self.effect != READ

    @property
    def was_held(self) -> bool:
        return any(step["step"] == Event.HOLD for step in self.steps)

    @property
    def moved_at(self) -> datetime:
        return self.started_at + timedelta(milliseconds=self.steps[-1]["at_ms"])

    def note(self, step: str) -> float:
        """Adds a step to the timeline, and returns the milliseconds so far."""
        elapsed = round((clock.now() - self.started_at).total_seconds() * 1000, 3)
        self.steps = [*self.steps, {"step": step, "at_ms": elapsed}]
        return elapsed

    def advance(self, event: Event, problem: Problem | None = None) -> None:
        self.status = states.advance(self.status, event)
        self.code, self.message = (problem.code, problem.message) if problem else (None, None)
        elapsed = self.note(event.value)
        if self.status not in states.OPEN:
            self.ended_at, self.duration_ms = clock.now(), elapsed
            if self.status is not Status.UNKNOWN:
                self.hold = None
            if self.status is Status.REFUSED:
                self.idempotency_key = None  # a refused call does not use up its key


@dataclass
class Passage:
    """A call that has passed validation, with all that the later steps need."""

    call: Call
    request: CallRequest
    tool: Tool
    arguments: JsonObject
    """As the source will get them."""
    masker: Masker
    body: JsonObject

    @property
    def rate(self) -> str | None:
        return None if self.tool.policy.rate_limit == "none" else self.tool.policy.rate_limit

    @property
    def locks(self) -> list[str]:
        rate = [f"rate {self.call.client} {self.call.tool}"] if self.rate else []
        return locks_for(self.call, self.request.run) + rate


def locks_for(call: Call, named_run: str | None = None) -> list[str]:
    """Every rule is about one client and subject, except for a run's contract and a rate limit."""
    run = named_run or call.run
    return [f"calls {call.client} {call.subject}", *([f"run {run}"] if run else [])]
