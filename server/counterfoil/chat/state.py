"""The state of a turn: its rounds and their steps, its checkpoint, and what is remembered for later requests.

These models are stored, and a later release must read them. Do not rename or remove a field.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from counterfoil.chat.events import Original
from counterfoil.errors import Problem
from counterfoil.outcomes.gateway_errors import error_text
from counterfoil.outcomes.states import Status
from counterfoil.receipts.digest import canonical
from counterfoil.search.tools import Wrapper
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.messages import ToolCall

FORMAT = 1
"""Stored beside each checkpoint. A change that old ones do not fit needs a new number, and a reader for them."""


class Stored(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Step(Stored):
    """One call that the model asked for, and what became of it."""

    key: str
    """The call's idempotency key. It is made from the step's place in the turn, since models repeat their ids."""
    id: str
    """The id that the model and the client know the call by."""
    tool: str
    arguments: JsonObject
    wrapper: Wrapper | None = None
    """Set if the model named the tool and its arguments inside a call to `call_tool`."""
    found: list[str] | None = None
    """Set for a call to the gateway's `search_tools`: the tools that it showed."""
    echo: JsonObject = Field(default_factory=dict)
    """What the provider wants back with this call. Only the dialect looks inside."""
    owner: Literal["gateway", "client"] | None = None
    """Who makes the call. None if nobody does, and then `result` says why."""
    action: bool = False
    vouched: list[str] = Field(default_factory=list)
    """The values in the arguments that were grounded when the model wrote the call."""
    ungrounded: tuple[str, str] | None = None
    """The path and value of the first that was not."""
    refusal: tuple[str, str] | None = None
    """A code and a message, if planning refused the call. It is then traced, but not sent."""
    result: str | None = None
    """What the model is told. None until the step has run."""
    call: str | None = None
    """The id of the gateway's trace of the call."""
    status: Status | None = None

    @property
    def written_name(self) -> str:
        """The model and the client get the call as it was written."""
        return self.wrapper.name if self.wrapper else self.tool

    @property
    def written_arguments(self) -> JsonObject:
        return self.wrapper.arguments if self.wrapper else self.arguments

    @property
    def is_search(self) -> bool:
        return self.found is not None

    @property
    def is_duplicate(self) -> bool:
        return self.status is Status.REFUSED and (self.result or "").startswith(error_text("duplicate_call", ""))

    def is_same_as(self, other: "Step") -> bool:
        return self.tool == other.tool and canonical(self.arguments) == canonical(other.arguments)


class Round(Stored, Original):
    """One reply of the model's, and what it was told in return."""

    text: str
    finish_reason: str
    steps: list[Step] = Field(default_factory=list)
    provider_calls: list[ToolCall] = Field(default_factory=list)
    awaits_client: bool = False
    """See `ModelOutput`."""
    answer: str | None = None
    """If its calls are to an answer tool: their arguments, as JSON."""
    fault: str | None = None
    """`truncated` or `malformed_call`, if the reply could not be read."""
    note: str | None = None
    """The gateway's message to the model, where there is no call whose result could carry it."""
    rejected: bool = False
    """The reply was an answer, and the guard asked for another."""
    forced: Any = None
    """The tool choice for the next round, as the dialect wrote it."""

    @property
    def goes_to_client(self) -> bool:
        """Whether its calls are returned for the client to make."""
        if not self.steps:
            return self.awaits_client and not self.note
        return all(step.owner == "client" and not step.refusal for step in self.steps)

    @property
    def awaits_results(self) -> bool:
        """Whether the turn goes on in the client's next request."""
        return self.goes_to_client and self.answer is None

    @property
    def is_answer(self) -> bool:
        return self.is_final and not self.awaits_results and not self.fault

    @property
    def is_final(self) -> bool:
        """Whether the model has nothing more to be told: it has answered, or the calls are the client's."""
        return self.goes_to_client or not (self.steps or self.note)


class Reply(Stored):
    """What the client gets. It is stored so that a repeated request gets the same."""

    # The dialect writes these two, and only it reads them.
    message: JsonObject
    finish_reason: str

    verdict: JsonObject
    error: tuple[str, str] | None = None
    """A code and a message, if the client gets an error in place of an answer."""


class Checkpoint(Stored):
    """All that is needed to carry on with a turn after a crash, an error or an approval."""

    run: str
    request: str = ""
    """Set if the run began in an earlier request."""
    withheld: list[str] = Field(default_factory=list)
    """What those earlier requests withheld."""
    drafts: list[JsonObject] = Field(default_factory=list)
    """The `DraftRecord` of each of those."""
    model: str = ""
    rounds: list[Round] = Field(default_factory=list)
    usage: JsonObject = Field(default_factory=dict)
    reply: Reply | None = None

    @property
    def id(self) -> str:
        return self.request or self.run

    @property
    def steps(self) -> list[Step]:
        return [step for round_ in self.rounds for step in round_.steps]

    @property
    def retries(self) -> int:
        return sum(round_.rejected for round_ in self.rounds)

    @property
    def calling_rounds(self) -> int:
        """The rounds that count against `[model] max_steps`."""
        return sum(not round_.is_final and not round_.rejected for round_ in self.rounds)

    def add_usage(self, usage: JsonObject) -> None:
        _add_numbers(self.usage, usage)


class Memory(Stored):
    """What a later request needs to know about a reply, and will not find in the client's history."""

    rounds: list[Round] = Field(default_factory=list)
    """The rounds that led to the reply, and last its own."""
    reported: list[ToolCall] = Field(default_factory=list)
    """For an answer or a handoff: the client's calls in that turn, since many clients drop them from their history."""
    runs: list[str] = Field(default_factory=list)
    """For an answer: any other runs of that turn."""
    joined: list[str] = Field(default_factory=list)
    """For an answer: the ids of the client's calls that went through /mcp, and are among the run's own."""


class KeptReply(Stored):
    """A reply, or a part of one, that a later request may name by its id in place of sending it again."""

    content: JsonObject
    """Only the dialect looks inside."""
    earlier: list[str] = Field(default_factory=list)
    """The ids of the replies that it follows, oldest first."""


def step_key(checkpoint_id: str, round_number: int, position: int) -> str:
    return f"{checkpoint_id}/{round_number}.{position}"


def read_checkpoint(run_id: str, version: int, content: Any) -> Checkpoint:
    """Raises unless the checkpoint says beyond doubt which calls were made."""
    if version != FORMAT:
        raise invalid_checkpoint(run_id, f"has format {version}, and this release reads format {FORMAT}")
    try:
        checkpoint = Checkpoint.model_validate(content)
    except ValidationError:
        raise invalid_checkpoint(run_id, "cannot be read") from None

    steps = checkpoint.steps
    expected_keys = [
        step_key(checkpoint.id, number, position)
        for number, round_ in enumerate(checkpoint.rounds)
        for position in range(len(round_.steps))
    ]
    has_right_keys = checkpoint.run == run_id and [step.key for step in steps] == expected_keys
    has_unique_ids = len({step.id for step in steps}) == len(steps)
    if not has_right_keys or not has_unique_ids:
        raise invalid_checkpoint(run_id, "does not tell its calls apart")
    return checkpoint


def invalid_checkpoint(run_id: str, reason: str) -> Problem:
    return Problem(
        "invalid_checkpoint",
        f"The checkpoint for this request {reason}, so nothing was sent. See what {run_id} did, then use a new key.",
    )


def _add_numbers(total: JsonObject, more: JsonObject) -> None:
    """Adds each number in `more`, at any depth, to the one in the same place in `total`."""
    for key, value in more.items():
        if isinstance(value, dict):
            if not isinstance(total.get(key), dict):
                total[key] = {}
            _add_numbers(total[key], value)
        elif isinstance(value, int | float) and not isinstance(value, bool):
            before = total.get(key)
            total[key] = value + before if isinstance(before, int | float) else value
