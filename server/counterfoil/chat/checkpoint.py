"""A turn so far: all that is needed to carry on with it after a crash, an error or an approval."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from counterfoil.errors import Problem
from counterfoil.outcomes.gateway_errors import error_text
from counterfoil.outcomes.states import Status
from counterfoil.receipts.digest import canonical
from counterfoil.util.jsontext import JsonObject

FORMAT = 1
"""Stored beside each checkpoint. A change that old ones do not fit needs a new number, and a reader for them."""


class Stored(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Step(Stored):
    """One call that the model asked for."""

    key: str
    """Made from its place in the turn, so that no id of the model's can collide with it."""
    id: str
    """What the model and the client call it."""
    tool: str
    arguments: JsonObject
    echo: JsonObject = Field(default_factory=dict)
    owner: Literal["gateway", "client"] | None = None
    """None if it goes nowhere, and its result says why."""
    action: bool = False
    vouched: list[str] = Field(default_factory=list)
    """The values that were grounded when the model wrote it."""
    ungrounded: tuple[str, str] | None = None
    """The first path and value that was not."""
    refusal: tuple[str, str] | None = None
    """A code and a message, where it is to be traced as refused."""
    result: str | None = None
    call: str | None = None
    status: Status | None = None

    @property
    def is_duplicate(self) -> bool:
        return self.status is Status.REFUSED and (self.result or "").startswith(error_text("duplicate_call", ""))

    def is_same_as(self, other: "Step") -> bool:
        return self.tool == other.tool and canonical(self.arguments) == canonical(other.arguments)


class Round(Stored):
    """One message of the model's, and what it was told in return."""

    text: str
    finish_reason: str
    echo: JsonObject = Field(default_factory=dict)
    thinking: list[JsonObject] = Field(default_factory=list)
    steps: list[Step] = Field(default_factory=list)
    fault: str | None = None
    note: str | None = None
    """Told to the model where there is no call to answer."""
    rejected: bool = False
    """It was an answer, and the guard asked for another."""
    forced: Any = None
    """The `tool_choice` for the next request."""

    @property
    def hands_over(self) -> bool:
        return bool(self.steps) and all(step.owner == "client" and not step.refusal for step in self.steps)

    @property
    def is_last(self) -> bool:
        return self.hands_over or not (self.steps or self.note)


class Reply(Stored):
    message: JsonObject
    finish_reason: str
    verdict: JsonObject
    error: tuple[str, str] | None = None


class Checkpoint(Stored):
    run: str
    model: str = ""
    rounds: list[Round] = Field(default_factory=list)
    usage: JsonObject = Field(default_factory=dict)
    reply: Reply | None = None

    @property
    def steps(self) -> list[Step]:
        return [step for past in self.rounds for step in past.steps]

    @property
    def retries(self) -> int:
        return sum(past.rejected for past in self.rounds)


def step_key(run: str, round_number: int, position: int) -> str:
    return f"{run}/{round_number}.{position}"


def read_checkpoint(run: str, version: int, content: Any) -> Checkpoint:
    """Raises unless it says beyond doubt which calls were made."""
    if version != FORMAT:
        raise unusable(run, f"has format {version}, and this release reads format {FORMAT}")
    try:
        checkpoint = Checkpoint.model_validate(content)
    except ValidationError:
        raise unusable(run, "cannot be read") from None
    places = [step_key(run, n, at) for n, past in enumerate(checkpoint.rounds) for at in range(len(past.steps))]
    steps = checkpoint.steps
    if checkpoint.run != run or [step.key for step in steps] != places or len({step.id for step in steps}) < len(steps):
        raise unusable(run, "does not tell its calls apart")
    return checkpoint


def unusable(run: str, reason: str) -> Problem:
    message = f"The checkpoint for this request {reason}, so nothing was sent. See what {run} did, then use a new key."
    return Problem("invalid_checkpoint", message)
