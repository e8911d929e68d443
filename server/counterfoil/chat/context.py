"""What a turn knows: its request, the client's messages, and what the gateway remembers that those leave out.

A client's history has the text of earlier replies, but not the calls that the gateway made for them. So each reply is
remembered under keys made from its text, and a later request makes the same keys from the client's messages.
"""

import hashlib
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from counterfoil.auth.principal import Principal
from counterfoil.calls.masking import Masker
from counterfoil.calls.store.seen_values import seen_in_runs
from counterfoil.chat import store
from counterfoil.chat.request import ChatRequest, ToolChoice, Toolset
from counterfoil.chat.state import Checkpoint, Round, Step
from counterfoil.config.model import GuardConfig, ModelConfig
from counterfoil.grounding.values import Given, may_hold
from counterfoil.outcomes.states import Status
from counterfoil.runs.store import read_calls
from counterfoil.util.values import scalars
from counterfoil.verdicts.claims.base import Task
from counterfoil.verdicts.contracts import Contract, RunTerms
from counterfoil.verdicts.evidence import ObservedCall
from counterfoil.verdicts.transcripts.messages import Message, ToolCall
from counterfoil.verdicts.transcripts.transcript import Transcript

MAX_RECALLED_TURNS = 100
MANY_CALLS = 50
LONG_RESULTS = 20_000
_NO_ANSWER = "\0"


@dataclass(frozen=True)
class TurnContext:
    """The data of one guarded request."""

    principal: Principal
    request: ChatRequest
    fingerprint: str
    """Equal for identical requests from one client and subject."""
    tools: Toolset
    action_tools: dict[str, str]
    """The names of the client's and the gateway's tools that can change something."""
    history: "History"
    reported: list[ObservedCall]
    """The calls that the client has made so far in this turn."""
    terms: RunTerms
    task: Task
    checkpoint: Checkpoint
    """The rounds so far. The loop adds to it."""
    is_resumed: bool
    model_config: ModelConfig
    guard_config: GuardConfig
    max_body: int

    @property
    def is_watched(self) -> bool:
        """Whether the client is in `[guard] watch`."""
        return self.guard_config.watches(self.principal.client)

    @property
    def only_flags(self) -> bool:
        """Whether the guard only records its verdict, and neither retries nor withholds."""
        return self.guard_config.on_failure == "flag" or self.is_watched

    @property
    def streams_live(self) -> bool:
        """Whether text goes to the client as it comes. Otherwise it is held until it has been judged."""
        if not self.request.streams or self.is_resumed:
            return False
        offers_action = not self.tools.schemas.keys().isdisjoint(self.action_tools)
        may_claim_action = offers_action or self.tools.gateway_tools_missing or self.terms.expect is not None
        return self.only_flags or not may_claim_action

    @property
    def steps(self) -> list[Step]:
        """This turn's steps so far, including those of its earlier requests."""
        return [*self.history.inherited_steps, *self.checkpoint.steps]

    @property
    def tool_choice(self) -> ToolChoice:
        """The request's choice, except that one call satisfies a demand. The model could otherwise never answer."""
        requested = self.request.tool_choice
        has_called = any(step.owner == "gateway" and step.status is not Status.REFUSED for step in self.steps)
        if has_called and requested.mode not in ("unset", "none"):
            return ToolChoice("auto", allowed=requested.allowed)
        return requested

    def masker(self, tool: str) -> Masker:
        return Masker(self.tools.gateway.get(tool), self.max_body)


@dataclass
class History:
    """The conversation up to this request.

    One turn takes several requests when the client makes calls of its own. Each request is a run.
    """

    client: str
    transcript: Transcript
    keys: "MemoryKeys"
    given: Given
    """The values that need no look-up."""

    # Set by `recall_this_turn`.
    this_turns_runs: list[str] = field(default_factory=list)
    """The runs of this turn's earlier requests."""
    hidden_rounds: dict[int, list[Round]] = field(default_factory=dict)
    """For each reply of this turn, by its position in the client's messages: the rounds that led to it, and its own."""

    # Set by `recall_earlier_turns`.
    is_recalled: bool = False
    earlier_runs: list[str] = field(default_factory=list)
    earlier_gateway_calls: list[ObservedCall] = field(default_factory=list)
    earlier_client_calls: list[ObservedCall] = field(default_factory=list)
    dropped_calls: list[ToolCall] = field(default_factory=list)
    """The client's calls of earlier turns that its messages no longer have."""

    @property
    def runs(self) -> list[str]:
        """All that have been recalled, oldest first."""
        return [*self.earlier_runs, *self.this_turns_runs]

    @property
    def earlier_calls(self) -> list[ObservedCall]:
        return [*self.earlier_gateway_calls, *self.earlier_client_calls]

    @property
    def hidden_steps(self) -> list[Step]:
        return [step for rounds in self.hidden_rounds.values() for round_ in rounds for step in round_.steps]

    @property
    def inherited_steps(self) -> list[Step]:
        """The gateway's calls in this turn's earlier requests."""
        return [step for step in self.hidden_steps if step.call]

    @property
    def call_ids(self) -> set[str]:
        """Those that the model has seen, and so must not be given to a new call."""
        in_messages = {call.id for message in self.transcript.messages for call in message.calls}
        return in_messages | {step.id for step in self.hidden_steps}

    @property
    def is_large(self) -> bool:
        """Whether judging with it would hold up the event loop."""
        results_size = sum(len(message.text) for message in self.transcript.messages if message.result_of)
        return len(self.earlier_calls) > MANY_CALLS or results_size > LONG_RESULTS

    def recall_this_turn(self, connection: sa.Connection) -> None:
        key_by_position = {
            message.position: self.keys.for_calls(message.calls)
            for message in self.transcript.last_turn
            if message.calls
        }
        found = store.find_memories(connection, key_by_position.values())
        for position, key in key_by_position.items():
            if key in found:
                self.this_turns_runs.append(found[key].run)
                self.hidden_rounds[position] = found[key].decrypt(connection).rounds

    def recall_earlier_turns(self, connection: sa.Connection) -> None:
        """Called only once a value needs grounding or a claim needs backing. Most turns have neither."""
        if self.is_recalled:
            return
        turns = self.keys.for_earlier_turns()
        found = store.find_memories(connection, [key for turn in turns for key in turn.keys])
        runs: list[str] = []
        dropped: list[ToolCall] = []
        for turn in turns:
            stored = next((found[key] for key in turn.keys if key in found), None)
            if not stored:
                continue
            memory = stored.decrypt(connection)
            runs += [*memory.runs, stored.run]
            if not turn.has_calls:
                dropped += memory.reported

        client_calls = [*dropped, *self.transcript.earlier_calls()]
        self.earlier_runs = runs
        self.earlier_gateway_calls = read_calls(connection, runs)
        self.earlier_client_calls = [self.transcript.observe(call) for call in client_calls]
        self.dropped_calls = dropped
        self.is_recalled = True

    def read_reported_calls(self, connection: sa.Connection, contract: Contract | None) -> list[ObservedCall]:
        """For a request that continues a turn: the calls that the client has made in it, checked for grounding."""
        self.recall_this_turn(connection)
        self.recall_earlier_turns(connection)
        transcript = self.transcript
        values = {value for call in transcript.last_turn_calls() for _, value in transcript.values_to_ground(call)}
        # The results in the messages are left to the transcript, which knows which of them came before each call.
        shown = self._shown_by(self.dropped_calls, values)
        shown |= self.shown_by_gateway(connection, values - shown)
        return transcript.observe_last_turn(shown, contract)

    def shown_by_client(self, values: Collection[str]) -> set[str]:
        """Those of `values` that the user gave, or that a result of the client's own tools has shown."""
        calls = [*self.dropped_calls, *self.transcript.earlier_calls(), *self.transcript.last_turn_calls()]
        return self._shown_by(calls, values)

    def shown_by_gateway(self, connection: sa.Connection, values: set[str], run_id: str | None = None) -> set[str]:
        """Those of `values` that a result of the gateway's tools has shown, in `run_id` or in an earlier run."""
        this_turn = [run_id, *self.this_turns_runs] if run_id else self.this_turns_runs
        found = seen_in_runs(connection, self.client, [*this_turn, *reversed(self.runs)], values)
        if found == values:
            return found

        # Seen values are recorded only while some policy has `grounded`, so the results themselves are read too.
        calls = [*self.earlier_gateway_calls, *read_calls(connection, this_turn)]
        for call in reversed(calls):
            if may_hold([call.arguments, call.result], values - found):
                found |= self.transcript.values_shown_by(call) & values
            if found == values:
                break
        return found

    def _shown_by(self, calls: Sequence[ToolCall], values: Collection[str]) -> set[str]:
        missing = {value for value in values if value not in self.given}
        for call in reversed(calls):
            if not missing:
                break
            if may_hold([call.arguments, call.result], missing):
                missing -= self.transcript.values_shown_by(self.transcript.observe(call))
        return set(values) - missing


@dataclass(frozen=True)
class EarlierTurn:
    keys: list[str]
    """Where it may be remembered, the most exact first."""
    has_calls: bool
    """The client's messages still have the calls that it made in this turn."""


@dataclass
class _Exchange:
    """A message of the user's, and the assistant's messages after it."""

    question: str
    replies: list[Message] = field(default_factory=list)

    @property
    def answer(self) -> str:
        return self.replies[-1].text if self.replies else ""


class MemoryKeys:
    """Makes the keys under which a conversation's replies are remembered. They are stored, so they must not change."""

    def __init__(self, salt: str, messages: Sequence[Message]) -> None:
        """`salt` is secret, and differs by client and subject."""
        self._salt = salt
        self._earlier: list[_Exchange] = []
        current = _Exchange("")
        for message in messages:
            if message.role == "user":
                if current.question or current.replies:
                    self._earlier.append(current)
                current = _Exchange(message.text.strip())
            elif message.role == "assistant":
                current.replies.append(message)

        self._question = current.question
        self._previous = ""  # Identifies the turn before this one.
        if self._earlier:
            self._previous = self._loose_key(self._earlier[-1].question, self._earlier[-1].answer)

    @property
    def turn(self) -> str:
        """Changes whenever the user speaks."""
        return self._hash("turn", str(len(self._earlier)), self._previous, self._question)

    @property
    def unanswered(self) -> str:
        """For this turn between its first action and its answer, which an error or a crash may prevent."""
        return self._hash(self._previous, self._question, _NO_ANSWER)

    def for_answer(self, answer: str) -> list[str]:
        """For this turn's answer."""
        loose = self._loose_key(self._question, answer)
        return [*self._placed_keys(self._previous, loose, answer), loose]

    def for_calls(self, calls: Iterable[ToolCall]) -> str:
        """For a reply of this turn that has calls for the client."""
        described = [(call.id, call.name, sorted(scalars(call.arguments))) for call in calls]
        return self._hash(self._previous, self._question, json.dumps(described))

    def for_earlier_turns(self) -> list[EarlierTurn]:
        turns = []
        previous = ""
        for exchange in self._earlier[-MAX_RECALLED_TURNS:]:
            loose = self._loose_key(exchange.question, exchange.answer)
            keys = self._placed_keys(previous, loose, exchange.answer)
            if not previous:  # Clients drop their oldest turns, so the first one here may have followed another.
                keys.append(loose)
            keys.append(self._hash(previous, exchange.question, _NO_ANSWER))
            turns.append(EarlierTurn(keys, has_calls=any(reply.calls for reply in exchange.replies)))
            previous = loose
        return turns

    def _loose_key(self, question: str, answer: str) -> str:
        """Uses only the answer's last line, because some clients put reasoning and call blocks before an answer."""
        _, _, last_line = answer.strip().rpartition("\n")
        return self._hash(question, last_line.strip())

    def _placed_keys(self, previous: str, loose: str, answer: str) -> list[str]:
        """Keys that also depend on the turn before: one with the whole answer, and one without."""
        return [self._hash(previous, loose, answer.strip()), self._hash(previous, loose)]

    def _hash(self, *parts: str) -> str:
        joined = "".join(f"{len(part)}:{part}" for part in (self._salt, *parts))
        return hashlib.sha256(joined.encode(errors="replace")).hexdigest()[:32]
