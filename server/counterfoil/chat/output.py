"""What a model produced in one round."""

from dataclasses import dataclass, field

from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject


class ModelError(Problem):
    """The model gave no whole reply. Nothing in it may be run, or shown as an answer."""

    def __init__(self, code: str, message: str, status: int = 502, retry_after: str | None = None) -> None:
        super().__init__(code, message)
        self.status = status
        self.retry_after = retry_after


@dataclass(frozen=True)
class ProposedCall:
    name: str
    arguments: JsonObject | None
    """None where they are not one JSON object."""
    id: str = ""
    """The model's own, which may be empty or repeated."""
    echo: JsonObject = field(default_factory=dict)
    """Signatures and the like, which the provider wants back unchanged."""


@dataclass(frozen=True)
class Output:
    text: str
    """Without reasoning or call markup."""
    calls: list[ProposedCall]
    finish_reason: str
    echo: JsonObject = field(default_factory=dict)
    """The message's reasoning fields, as the provider spelt them."""
    thinking: list[JsonObject] = field(default_factory=list)
    """Reasoning that came as parts of the content."""
    fault: Problem | None = None
    """Why none of its calls may run: `truncated` or `malformed_call`."""


def truncated() -> Problem:
    return Problem(
        "truncated", "Your output was cut off inside its tool calls, so none was run. Send them again, shorter."
    )


def malformed() -> Problem:
    return Problem(
        "malformed_call", "A tool call could not be read, so none was run. Send it again, exactly in the format."
    )


def only_reasoning() -> Problem:
    return Problem(
        "malformed_call",
        "Your reply ended inside or just after your reasoning, where no call is run and the user reads nothing. "
        "Close the reasoning, then write your answer or any call that is still needed.",
    )


def invented_result() -> Problem:
    return Problem(
        "malformed_call",
        "You wrote a tool's result yourself, so it was discarded with all that followed it. "
        "Call the tool and wait for its result, or answer from the results that you were given.",
    )
