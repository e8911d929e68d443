"""What a turn knows: its request, the client's messages, and what the gateway remembers that those leave out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from counterfoil.auth.principal import Principal
from counterfoil.calls.masking import Masker
from counterfoil.calls.receipts import had_arguments
from counterfoil.calls.store.seen_values import seen_in_runs
from counterfoil.catalog.tool import Tool
from counterfoil.chat import store
from counterfoil.chat.memory_keys import MemoryKeys
from counterfoil.chat.request import ChatRequest, ToolChoice
from counterfoil.chat.state import Checkpoint, Round, Step
from counterfoil.chat.tools import Toolset
from counterfoil.config.model import GuardConfig, ModelConfig
from counterfoil.grounding.values import Given, may_hold
from counterfoil.outcomes.states import Status
from counterfoil.runs.store import find_direct_calls, read_calls
from counterfoil.search.tools import CALL_TOOL
from counterfoil.storage.engine import keys_of
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.claims.base import Task
from counterfoil.verdicts.contracts import Contract, RunTerms
from counterfoil.verdicts.evidence import ObservedCall
from counterfoil.verdicts.transcripts.messages import ToolCall
from counterfoil.verdicts.transcripts.results import may_hand_off
from counterfoil.verdicts.transcripts.transcript import Transcript

MANY_CALLS = 50
LONG_RESULTS = 20_000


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
        if not self.request.streams or self.is_resumed or self.request.wants_json:
            return False
        offered = {*self.tools.schemas, *self.request.built_in_tools}
        only_looks = bool(offered) and offered.isdisjoint(self.action_tools)
        has_acted = any(call.action for call in self.reported)
        may_claim_action = (
            not only_looks or has_acted or self.tools.gateway_tools_missing or self.terms.expect is not None
        )
        return self.only_flags or not may_claim_action

    @property
    def answer_tools(self) -> list[str]:
        return [name for name in self.tools.client if self.guard_config.is_answer_tool(name)]

    @property
    def provider_calls(self) -> list[ToolCall]:
        """This turn's calls to built-in tools that have ended, and that the client's messages do not have."""
        rounds = [*self.history.this_turns_rounds, *self.checkpoint.rounds]
        calls = [call for round_ in rounds for call in round_.provider_calls]
        ended = {call.id for call in calls if call.result is not None}
        if rounds and not rounds[-1].goes_to_client and rounds[-1].is_final:
            ended.update(call.id for call in rounds[-1].provider_calls)  # Nothing more will be heard of these.
        in_messages = {call.id for call in self.history.transcript.last_turn_calls()}
        return [call for call in calls if call.id in ended and not (call.name and call.id in in_messages)]

    @property
    def steps(self) -> list[Step]:
        """This turn's steps so far, including those of its earlier requests."""
        return [*self.history.inherited_steps, *self.checkpoint.steps]

    @property
    def tool_choice(self) -> ToolChoice:
        """The request's choice, except that one call satisfies a demand. The model could otherwise never answer."""
        requested = self.request.tool_choice
        made = [step for step in self.steps if step.owner == "gateway" and step.status is not Status.REFUSED]
        # A search only leads up to the call that was demanded, unless it is all that may be called.
        has_called = any(not step.is_search or not requested.permits(CALL_TOOL) for step in made)
        answers_by_call = requested.mode == "required" and any(map(requested.permits, self.answer_tools))
        if has_called and requested.mode not in ("unset", "none") and not answers_by_call:
            return ToolChoice("auto", allowed=requested.allowed)
        return requested

    @property
    def found_tools(self) -> set[str]:
        """The gateway's tools that a search has shown the model, in this turn or an earlier one."""
        rounds = [round_ for rounds in self.history.hidden_rounds.values() for round_ in rounds]
        return {
            name for round_ in (*rounds, *self.checkpoint.rounds) for step in round_.steps for name in step.found or ()
        }

    def masker(self, tool: str) -> Masker:
        return Masker(self.tools.gateway.get(tool), self.max_body)


@dataclass
class History:
    """The conversation up to this request.

    One turn takes several requests when the client makes calls of its own.
    """

    client: str
    transcript: Transcript
    keys: "MemoryKeys"
    given: Given
    """The values that need no look-up."""
    fronted: Mapping[str, Tool]
    """For each of the client's tools that may lead to one of the gateway's through /mcp, that tool."""

    # Set by `recall_replies` and `recall_handoff`.
    this_turns_runs: list[str] = field(default_factory=list)
    """Those of this turn's earlier requests. There is one, unless the client has gone back to an earlier point."""
    this_turns_rounds: list[Round] = field(default_factory=list)
    hidden_rounds: dict[int, list[Round]] = field(default_factory=dict)
    """For each reply, by its position in the client's messages: the rounds that led to it, and its own."""
    may_repeat_ended_turn: bool = False
    """The request looks like one after a handoff, in a turn that has ended."""

    # Set by `join_direct_calls`.
    joined: dict[str, str] = field(default_factory=dict)
    """For each of this turn's calls that the client made at /mcp, by its id in the messages: the id of its trace."""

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
    def inherited_steps(self) -> list[Step]:
        """The gateway's calls in this turn's earlier requests."""
        return [step for round_ in self.this_turns_rounds for step in round_.steps if step.call or step.is_search]

    @property
    def inherited_calls(self) -> dict[str, JsonObject]:
        """The arguments of each call of this turn that already has a trace, by the trace's id."""
        direct = [call for call in self.transcript.last_turn_calls() if call.id in self.joined]
        by_gateway = {step.call: step.arguments for step in self.inherited_steps if step.call}
        return by_gateway | {self.joined[call.id]: call.arguments for call in direct}

    @property
    def turn_start(self) -> int:
        """The position of the user's last message."""
        return max((message.position for message in self.transcript.messages if message.role == "user"), default=-1)

    @property
    def call_ids(self) -> set[str]:
        """Those that the model has seen, and so must not be given to a new call."""
        in_messages = {call.id for message in self.transcript.messages for call in message.calls}
        hidden = [round_ for rounds in self.hidden_rounds.values() for round_ in rounds]
        return in_messages | {step.id for round_ in hidden for step in round_.steps}

    @property
    def is_large(self) -> bool:
        """Whether judging with it would hold up the event loop."""
        results_size = sum(len(message.text) for message in self.transcript.messages if message.result_of)
        return len(self.earlier_calls) > MANY_CALLS or results_size > LONG_RESULTS

    def recall_replies(self, connection: sa.Connection) -> None:
        replies = self.keys.for_earlier_replies()
        keys = [key for reply in replies for key in (*reply.own_keys, reply.text_key) if key]
        found = store.find_memories(connection, keys)
        for reply in replies:
            stored = next((found[key] for key in reply.own_keys if key in found), None)
            if stored:
                rounds = stored.decrypt(connection).rounds
            elif reply.text_key in found:
                # The memory may be an identical conversation's, so its calls and their results are not shown again.
                rounds = [last for last in found[reply.text_key].decrypt(connection).rounds[-1:] if not last.parts]
            else:
                continue
            # If the client has split or cut the reply, putting it back would leave calls without their results.
            if rounds and (not stored or reply.call_ids.issuperset(step.id for step in rounds[-1].steps)):
                self.hidden_rounds[reply.position] = rounds
            if stored and reply.is_in_this_turn:
                self.this_turns_rounds += rounds
                self.this_turns_runs = list(dict.fromkeys([*self.this_turns_runs, stored.run]))

    def recall_handoff(self, connection: sa.Connection, offered: Collection[str]) -> None:
        """Puts back the calls that a handoff has filtered out of this turn. `offered` are the client's tools."""
        stored = store.find_memories(connection, [self.keys.handoff]).get(self.keys.handoff)
        if not stored:
            return
        memory = stored.decrypt(connection)
        in_messages = {call.id for call in self.transcript.last_turn_calls()}
        if stored.run not in self.this_turns_runs:
            # A new conversation in the same words starts at the first agent, which still has the tool for the handoff.
            is_first_agent = any(may_hand_off(step.tool) and step.tool in offered for step in memory.rounds[-1].steps)
            if in_messages or is_first_agent:
                return
            if not store.is_run_open(connection, stored.run):
                self.may_repeat_ended_turn = True
                return
            self.this_turns_runs.append(stored.run)
        filtered = [call for call in memory.reported if call.id not in in_messages]
        self.transcript = self.transcript.with_first_calls(filtered)

    def join_direct_calls(self, connection: sa.Connection) -> None:
        """Pairs the client's calls, in order, with the traces of the same tool and arguments."""
        reported = [call for call in self.transcript.last_turn_calls() if call.name in self.fronted]
        if not reported or not self.this_turns_runs:
            return
        made_in_chat = {step.call for step in self.inherited_steps}
        traces = find_direct_calls(
            connection, self.this_turns_runs, {self.fronted[call.name].name for call in reported}
        )
        unpaired = [trace for trace in traces if trace.id not in made_in_chat]
        keys = keys_of(connection)
        for call in reported:
            same_tool = (trace for trace in unpaired if trace.tool == self.fronted[call.name].name)
            trace = next((trace for trace in same_tool if had_arguments(keys, trace, call.arguments)), None)
            if trace:
                unpaired.remove(trace)
                self.joined[call.id] = trace.id

    def recall_earlier_turns(self, connection: sa.Connection) -> None:
        """Called only once a value needs grounding or a claim needs backing. Most turns have neither."""
        if self.is_recalled:
            return
        turns = self.keys.for_earlier_turns()
        found = store.find_memories(connection, [key for turn in turns for key in turn.keys])
        runs: list[str] = []
        dropped: list[ToolCall] = []
        joined: set[str] = set()
        for turn in turns:
            stored = next((found[key] for key in turn.keys if key in found), None)
            if not stored:
                continue
            memory = stored.decrypt(connection)
            runs += [*memory.runs, stored.run]
            joined.update(memory.joined)
            if not turn.has_calls:
                dropped += memory.reported

        client_calls = [*dropped, *self.transcript.earlier_calls()]
        self.earlier_runs = runs
        self.earlier_gateway_calls = read_calls(connection, runs)
        self.earlier_client_calls = [self.transcript.observe(call) for call in client_calls if call.id not in joined]
        self.dropped_calls = dropped
        self.is_recalled = True

    def read_reported_calls(
        self,
        connection: sa.Connection,
        contract: Contract | None,
        provider_calls: Sequence[ToolCall] = (),
        run_id: str | None = None,
    ) -> list[ObservedCall]:
        """The calls that the client and the provider have made in this turn, checked for grounding."""
        self.recall_earlier_turns(connection)
        transcript = self.transcript.with_calls(provider_calls)
        values = {value for call in transcript.last_turn_calls() for _, value in transcript.values_to_ground(call)}
        # The results in the messages are left to the transcript, which knows which of them came before each call.
        shown = self._shown_by(self.dropped_calls, values)
        shown |= self.shown_by_gateway(connection, values - shown, run_id)
        return transcript.observe_last_turn(shown, contract)

    def shown_by_client(self, values: Collection[str], provider_calls: Sequence[ToolCall]) -> set[str]:
        """Those of `values` that the user gave, or that a result of the client's or provider's tools has shown."""
        transcript = self.transcript.with_calls(provider_calls)
        return self._shown_by([*self.dropped_calls, *transcript.earlier_calls(), *transcript.last_turn_calls()], values)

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
