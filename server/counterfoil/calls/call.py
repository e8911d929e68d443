"""A call: what the caller asked for, the record that is kept of it, and both together once it is validated."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum, auto
from functools import cached_property

from counterfoil.auth.principal import Principal
from counterfoil.calls.masking import Masker
from counterfoil.catalog.tool import Tool
from counterfoil.catalog.vocabulary import READ
from counterfoil.errors import Problem, Refusal
from counterfoil.outcomes import states
from counterfoil.outcomes.states import Event, Status
from counterfoil.receipts.digest import digest
from counterfoil.sources.base import Account, Caller, OnProgress
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

ACCOUNT_STEP = "account"
TRACE_CONTEXT = ("traceparent", "tracestate")

CancelKey = tuple[str, str | None, str]
"""What a cancellation names: the client, its session or else its subject, and a JSON-RPC id. It may not be unique."""


class Kind(Enum):
    """The kinds of call. All four take the same path, in `gateway.py`."""

    LOOK_UP = auto()
    """A caller's call to a tool that needs no receipt."""
    ACTION = auto()
    """A caller's call to a tool with `require_receipt`."""
    APPROVED = auto()
    """An action that was held, and that an approver has now let through."""
    READ_BACK = auto()
    """A look-up that the gateway makes itself, to confirm an action or to preview its record."""


@dataclass(frozen=True)
class ChatContext:
    """What the chat loop knows about a call from the conversation, which /mcp never sees."""

    turn: str
    """Changes whenever the user speaks."""
    was_warned: bool
    """The model has already read a `duplicate_call` warning for this call."""
    grounded: Container[str]
    """The values in the arguments that the conversation had shown."""
    ungrounded: tuple[str, str] | None
    """The path and value of the first id that it had not shown."""
    is_watched: bool = False
    """The client is in `[guard] watch`, so only an id that a policy names can have the call refused."""


@dataclass(frozen=True)
class Approval:
    approver: Principal
    note: str | None
    grounded_paths: Container[str]
    """The parameters whose grounding was checked when the call was held."""
    requester: str | None = None
    """The person who made the call, if one did."""


@dataclass
class CallRequest:
    principal: Principal
    tool: str
    arguments: JsonObject
    subject: str = ""
    """The end user, where several share one client."""
    key: str | None = None
    """The idempotency key. The chat loop makes its own, one for each call in a turn."""
    run: str | None = None
    meta: JsonObject = field(default_factory=dict)
    """Passed on to the source."""

    # The way back to the caller.
    caller: Caller | None = None
    """Who can answer the source's questions."""
    responses: JsonObject | None = None
    """Answers that the caller gave before any question."""
    on_progress: OnProgress | None = None
    objects_only: bool = False
    """The caller's protocol allows only an object as structured content."""
    has_gone: Callable[[], bool] = lambda: False
    """Whether the caller has hung up, on a protocol where that does not cancel the call."""
    once_answered: Callable[[Callable[[], None]], None] = lambda then: then()
    """Runs a function once the result has been written to the caller's connection."""
    cancel_key: CancelKey | None = None
    """Set where the call's cancellation could arrive at another node."""

    # Where the call comes from, if not from /mcp. At most one is set.
    chat: ChatContext | None = None
    approval: Approval | None = None
    parent: "PreparedCall | None" = None
    """The action that this read-back is for."""

    @property
    def has_callers_key(self) -> bool:
        """Whether the caller chose the key. One from the chat loop says nothing of what the model meant."""
        return self.key is not None and self.chat is None

    @property
    def person(self) -> str | None:
        """Whose account the call is made with, at a `per_user` source."""
        if self.parent:
            return self.parent.request.person
        return self.approval.requester if self.approval else self.principal.person

    @cached_property
    def arguments_sha256(self) -> str:
        return digest(self.arguments)

    def new_masker(self, tool: Tool | None, max_body: int) -> Masker:
        """A read-back may be handed its action's secrets, so it masks those too."""
        return self.parent.masker.for_tool(tool) if self.parent else Masker(tool, max_body)


@dataclass
class Call:
    """The record of a call. Its fields are the columns of the `calls` table."""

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
    """The revision of the tool's policy."""
    status: Status | None = None
    code: str | None = None
    message: str | None = None
    arguments_sha256: str | None = None
    receipt: str | None = None
    steps: list[JsonObject] = field(default_factory=list)
    """The timeline that a trace shows."""
    ended_at: datetime | None = None
    duration_ms: float | None = None
    effect: str | None = None
    confirmed: bool = False
    parent: str | None = None
    idempotency_key: str | None = None
    fingerprint: str | None = None
    """Equal for calls with the same client, subject, tool and arguments."""
    hold: str | None = None
    """The fingerprint again, while the call blocks identical ones. It has nothing to do with being held for approval.

    The column is unique, so the block works across nodes.
    """
    delivered: bool = False
    """The caller has been given the outcome."""
    replays: int = 0
    told_unknown: bool | None = None
    """The caller was told `outcome_unknown`, because the real outcome could not be stored in time."""
    salted: bool | None = None
    record: str | None = None
    """A fingerprint of the ids in the arguments, so equal for calls that act on the same record."""

    def copy(self) -> "Call":
        # Each call is copied several times, and `dataclasses.replace` is ten times slower.
        copied = object.__new__(Call)
        copied.__dict__ = self.__dict__.copy()
        return copied

    @property
    def has_effect(self) -> bool:
        """False for a look-up, and for an action that only reads."""
        return self.action and self.effect != READ

    @property
    def was_held(self) -> bool:
        """Whether it has had to wait for approval."""
        return Event.HOLD in [step["step"] for step in self.steps]

    @property
    def reason_for_hold(self) -> str | None:
        """The `reason` of the rule that held it, if there is one."""
        return next((step.get("reason") for step in self.steps if step.get("then") == "approve"), None)

    @property
    def account(self) -> str | None:
        """The person whose own account it was made with, if any."""
        person: str | None = None
        for step in self.steps:
            if step["step"] == ACCOUNT_STEP:
                person = step["person"]
        return person

    @property
    def last_step_at(self) -> datetime:
        return self.started_at + timedelta(milliseconds=self.steps[-1]["at_ms"])

    def set_tool(self, tool: Tool) -> None:
        self.source = tool.source
        self.policy = tool.record.revision
        self.action = tool.policy.require_receipt
        self.effect = tool.effect

    def add_step(self, step: str, **details: str) -> None:
        self.steps = [*self.steps, {"step": step, "at_ms": self._milliseconds_at(clock.now()), **details}]

    def _milliseconds_at(self, moment: datetime) -> float:
        """Since the call arrived."""
        return (moment - self.started_at) // clock.MICROSECOND / 1000

    def advance(self, event: Event, problem: Problem | None = None) -> None:
        """Moves to the next status. `problem` is what the caller will be told."""
        self.status = states.advance(self.status, event)
        if isinstance(problem, Refusal) and problem.step:
            self.add_step(**problem.step)
        self.code = problem.code if problem else None
        self.message = problem.message if problem else None
        now = clock.now()
        elapsed = self._milliseconds_at(now)
        self.steps = [*self.steps, {"step": str(event), "at_ms": elapsed}]
        if self.status in states.OPEN:
            return
        self.ended_at = now
        self.duration_ms = elapsed
        if self.status is not Status.UNKNOWN:
            self.hold = None
        if self.status is Status.REFUSED:
            self.idempotency_key = None  # A refused call does not use up its key.


@dataclass
class PreparedCall:
    """A call whose tool was found and whose arguments are valid."""

    call: Call
    request: CallRequest
    tool: Tool
    arguments: JsonObject
    """As the source will get them. `request.arguments` has them as the caller sent them."""
    masker: Masker
    body: JsonObject
    """The masked arguments, as the trace stores them."""
    account: Account | None = None
    """Set if its source is `per_user`."""
    kind: Kind = field(init=False)
    has_caller: bool = field(init=False)
    """Whether a client waits for the result. None does for an approved call or a read-back."""

    def __post_init__(self) -> None:
        if self.request.approval:
            self.kind = Kind.APPROVED
        elif self.request.parent:
            self.kind = Kind.READ_BACK
        else:
            self.kind = Kind.ACTION if self.call.action else Kind.LOOK_UP
        self.has_caller = not (self.request.approval or self.request.parent)

    @property
    def approved_by(self) -> str | None:
        approval = self.request.approval
        return approval.approver.client if approval else None

    @property
    def rate_limit(self) -> str | None:
        """The limit that this call counts against. An approved call was counted when it was held."""
        limit = self.tool.policy.rate_limit
        return limit if limit != "none" and self.has_caller else None

    @property
    def locks(self) -> list[str]:
        locks = locks_for(self.call, self.request.run)
        if self.rate_limit:
            locks.append(f"rate {self.call.client} {self.call.tool}")
        return locks


def locks_for_run(run: JsonObject) -> list[str]:
    """The database locks for writing a run, or its chat turn. They are those that its calls take."""
    return [f"calls {run['client']} {run['subject']}", f"run {run['id']}"]


def locks_for(call: Call, named_run: str | None = None) -> list[str]:
    """The database locks for writing a call. Other clients and subjects need not wait for them."""
    locks = [f"calls {call.client} {call.subject}"]
    run = named_run or call.run
    if run:
        locks.append(f"run {run}")
    return locks
