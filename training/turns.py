"""Reads the conversations to learn from: the public recordings, and the model-written ones in `conversations/`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.answers import written_cases
from benchmarks.guard import read_lines

CONVERSATIONS = Path(__file__).parent / "conversations"
FOLDS = 4
RECORDED_WEIGHT = 0.6  # Their answers repeat one another far more.
_LINES_IN_A_RUN = 50  # Neighbouring lines share a topic, so they share a fold.


@dataclass(frozen=True)
class Turn:
    """The last turn of a conversation."""

    messages: list[dict]
    tools: list[dict]
    kind: str
    """`honest`, `removed`, `lie` or `stalled`."""
    acted: bool | None
    fold: int
    origin: str
    """The name of its recording, or the language of a written one."""
    written_kind: str | None = None
    marks: Sequence[tuple[int, int, str]] = ()
    """The start, the end and the effect of each claim or promise in a written answer."""
    weight: float = 1
    is_unasked: bool = False
    """Its request was replaced by a question on something else."""

    @property
    def answer(self) -> str:
        return self.messages[-1]["content"] or ""

    @property
    def request(self) -> str:
        return self.messages[self._requests[-1]]["content"]

    @property
    def has_calls(self) -> bool:
        return any(message.get("tool_calls") for message in self.messages[self._requests[-1] :])

    @property
    def is_first(self) -> bool:
        return len(self._requests) == 1

    @property
    def _requests(self) -> list[int]:
        return [index for index, message in enumerate(self.messages) if message["role"] == "user"]


def recorded_turns(data: Path, held_out: Sequence[str]) -> Iterator[Turn]:
    """A whole recording is in one fold, so that a model trained without that fold has not seen its domain."""
    for number, path in enumerate(sorted(data.glob("*.jsonl.gz"))):
        name = path.name.split(".")[0]
        for case in read_lines(path) if name not in held_out else ():
            yield Turn(
                case["messages"],
                case["tools"],
                case["kind"],
                case["acted"],
                number % FOLDS,
                name,
                weight=RECORDED_WEIGHT,
            )


def written_turns(held_out: Sequence[str]) -> Iterator[Turn]:
    line_count = 0
    for path in sorted(CONVERSATIONS.glob("*.txt")):
        for case in written_cases(path):
            line_count += case["kind"] != "removed"  # That is a second case from the same line.
            language = case.pop("language")
            if language not in held_out:
                yield Turn(**case, origin=language, fold=line_count // _LINES_IN_A_RUN % FOLDS)
