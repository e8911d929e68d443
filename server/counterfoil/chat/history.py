"""A conversation up to this request: what the client's messages say, and what we remember that they leave out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from counterfoil.calls.store.seen_values import seen_in_runs
from counterfoil.chat import store
from counterfoil.chat.checkpoint import Round, Step
from counterfoil.chat.memory import Memo, Thread
from counterfoil.grounding.values import Given, may_hold
from counterfoil.runs.store import facts_of
from counterfoil.storage.engine import keys_of
from counterfoil.verdicts.facts import Fact
from counterfoil.verdicts.transcripts.conversation import Transcript
from counterfoil.verdicts.transcripts.messages import ToolCall


@dataclass
class History:
    transcript: Transcript
    thread: Thread
    given: Given
    runs: list[str] = field(default_factory=list)
    """The conversation's earlier runs, whose results ground values."""
    handover_runs: list[str] = field(default_factory=list)
    """Those of them that belong to this turn."""
    gateway_facts: list[Fact] = field(default_factory=list)
    """From earlier turns."""
    dropped_calls: list[ToolCall] = field(default_factory=list)
    """The client's calls of earlier turns, where its history no longer has them."""
    hidden: dict[int, list[Round]] = field(default_factory=dict)
    """For each message of this turn that we handed over, the rounds that led to it."""
    earlier: list[Fact] = field(default_factory=list)
    """The calls of earlier turns, the gateway's first."""
    is_recalled: bool = False

    def recall_this_turn(self, connection: sa.Connection) -> None:
        messages, turn = self.transcript.messages, self.transcript.turn
        handed = {
            index: self.thread.calls_key((call.id, call.name, call.arguments) for call in message.calls)
            for index, message in enumerate(messages[turn:], start=turn)
            if message.calls
        }
        found = store.find_memories(connection, handed.values())
        for index, key in handed.items():
            if key in found:
                self.handover_runs.append(found[key][0])
                self.hidden[index] = _read(connection, found[key][1]).rounds
        self.runs += self.handover_runs

    def recall_earlier_turns(self, connection: sa.Connection) -> None:
        """Put off until a value needs grounding or a claim needs backing, as most turns have neither."""
        if self.is_recalled:
            return
        exchanges, runs, dropped = self.thread.exchanges(), list[str](), list[ToolCall]()
        found = store.find_memories(connection, [key for exchange in exchanges for key in exchange.keys])
        for exchange in exchanges:
            if key := next(filter(found.__contains__, exchange.keys), None):
                run, encrypted = found[key]
                memo = _read(connection, encrypted) if encrypted else None
                runs += [*(memo.runs if memo else ()), run]
                dropped += memo.reported if memo and not exchange.has_calls else ()
        self.gateway_facts, self.dropped_calls = facts_of(connection, runs), dropped
        self.earlier = [*self.gateway_facts, *map(self.transcript.fact, [*dropped, *self.transcript.earlier_calls()])]
        self.runs, self.is_recalled = [*runs, *self.runs], True

    @property
    def is_large(self) -> bool:
        """Enough to be judged off the event loop."""
        return len(self.earlier) > 50 or sum(len(m.text) for m in self.transcript.messages if m.answers) > 20_000

    @property
    def reports_actions(self) -> bool:
        return any(fact.action for fact in self.earlier[len(self.gateway_facts) :])

    @property
    def inherited(self) -> list[Step]:
        """The gateway's calls in this turn's earlier requests."""
        return [step for rounds in self.hidden.values() for past in rounds for step in past.steps if step.call]

    @property
    def ids(self) -> set[str]:
        ours = (step.id for rounds in self.hidden.values() for past in rounds for step in past.steps)
        return {*ours, *(call.id for message in self.transcript.messages for call in message.calls)}

    def has_shown(self, values: Collection[str], *, in_messages: bool = True) -> set[str]:
        """Those that the user gave, or that a result of the client's own tools vouches for."""
        found = {value for value in values if value in self.given}
        calls: Sequence[ToolCall] = self.dropped_calls
        if in_messages:
            calls = [*calls, *self.transcript.earlier_calls(), *self.transcript.latest_calls()]
        for call in reversed(calls):
            if len(found) == len(values):
                break
            if may_hold([call.arguments, call.result], set(values) - found):
                found |= self.transcript.vouched(call).intersection(values)
        return found

    def shown_by_gateway(self, connection: sa.Connection, client: str, run: str | None, values: set[str]) -> set[str]:
        """Those that a result of the gateway's has shown, in `run` or in the conversation's earlier runs."""
        this_turn = [*filter(None, [run]), *self.handover_runs]
        found = seen_in_runs(connection, client, [*this_turn, *reversed(self.runs)], values)
        if found == values:
            return found
        # Sightings are kept only while a policy has `grounded`, so the default reads the results themselves.
        for fact in reversed([*self.gateway_facts, *facts_of(connection, this_turn)]):
            if may_hold([fact.arguments, fact.result], values - found):
                found |= self.transcript.vouched_by(fact) & values
            if found == values:
                break
        return found


def _read(connection: sa.Connection, encrypted: str | None) -> Memo:
    return Memo.model_validate(keys_of(connection).decrypt(encrypted)) if encrypted else Memo()
