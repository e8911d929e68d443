"""Turns a conversation's messages into evidence: which calls they report, how each ended, and what each showed."""

import copy
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

from counterfoil.catalog import behaviour
from counterfoil.catalog.arguments import edits_of
from counterfoil.catalog.policy import Policy, keeps_default_grounding, merge_layers, resolve_policy
from counterfoil.catalog.vocabulary import READ
from counterfoil.config.model import GuardConfig
from counterfoil.grounding import values
from counterfoil.grounding.default import DefaultGrounding
from counterfoil.outcomes.states import Status
from counterfoil.search.tools import read_listing
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.paths import format_path, parse_path
from counterfoil.util.values import text_of
from counterfoil.verdicts.contracts import Contract
from counterfoil.verdicts.evidence import HANDOFF, ObservedCall
from counterfoil.verdicts.transcripts.messages import Message, ToolCall, ToolDefinition, answer_text
from counterfoil.verdicts.transcripts.results import is_duplicate, is_handoff, reported_result, reported_status

LayersOf = Callable[[str], list[JsonObject]]
"""Gives the policy layers for a tool's name."""


class Transcript:
    """A conversation as its client reports it. The last turn starts after the user's last message."""

    def __init__(
        self,
        messages: Sequence[Message],
        tools: Mapping[str, ToolDefinition],
        guard: GuardConfig,
        layers_of: LayersOf,
        default_grounding: DefaultGrounding | None,
    ) -> None:
        """`default_grounding` is None where the model may have seen more than these messages show."""
        self.messages = messages
        found = _found_tools(messages)
        if default_grounding and found:
            default_grounding = default_grounding.also_defining({name: tool.document for name, tool in found.items()})
        self.default_grounding = default_grounding
        self._tools = {**found, **tools}
        self._guard = guard
        self._layers_of = layers_of
        self._policies: dict[str, Policy] = {}
        after_user = [index + 1 for index, message in enumerate(messages) if message.role == "user"]
        self._turn_start = max(after_user, default=0)

    @property
    def task(self) -> str | None:
        """The user's last message."""
        if not self._turn_start:
            return None
        return self.messages[self._turn_start - 1].text

    @property
    def previous_answer(self) -> str | None:
        """What the assistant said just before the user's last message."""
        before = (message for message in reversed(self.messages[: self._turn_start]) if message.role != "user")
        previous = next(before, None)
        return previous.text if previous and previous.role == "assistant" else None

    @property
    def last_turn(self) -> Sequence[Message]:
        return self.messages[self._turn_start :]

    @property
    def action_tools(self) -> dict[str, str]:
        """The client's tools that can change something, whether defined or only called, with their descriptions."""
        called = {call.name for message in self.messages for call in message.calls}
        names = sorted(name for name in called.union(self._tools) if self.has_effect(name))
        return {name: (self._tools.get(name) or ToolDefinition()).description for name in names}

    def earlier_calls(self) -> list[ToolCall]:
        return [call for message in self.messages[: self._turn_start] for call in self._calls_in(message)]

    def last_turn_calls(self) -> list[ToolCall]:
        return [call for message in self.last_turn for call in self._calls_in(message)]

    def last_turn_replies(self) -> list[str]:
        """What the assistant said. A call to an answer tool says its arguments, and replaces any earlier one."""
        replies: list[str] = []
        answer = None
        for message in self.last_turn:
            if message.role == "assistant" and message.text:
                replies.append(message.text)
            given = [call.arguments for call in message.calls if self._guard.is_answer_tool(call.name)]
            if given and answer:
                replies.remove(answer)
            if given:
                answer = answer_text(given)
                replies.append(answer)
        return replies

    def with_calls(self, calls: Sequence[ToolCall]) -> "Transcript":
        """The conversation after more calls. One with no name gives the result of an earlier call with its id."""
        unanswered = {call.id: call for call in self.last_turn_calls() if call.result is None}
        added = []
        for call in calls:
            if call.name:
                unanswered[call.id] = call
                added.append(Message("assistant", "", position=0, calls=[call]))
            made = unanswered.get(call.id)
            if made and call.result is not None:
                made.result = call.result
                made.is_error = call.is_error
                added.append(Message("tool", call.result, position=0, result_of=made))
        extended = copy.copy(self)
        extended.messages = [*self.messages, *added]
        return extended

    def with_first_calls(self, calls: Sequence[ToolCall]) -> "Transcript":
        """The conversation with calls that were made at the start of the last turn, and have been cut from it."""
        added = []
        for call in calls:
            added.append(Message("assistant", "", position=0, calls=[call]))
            if call.result is not None:
                added.append(Message("tool", call.result, position=0, result_of=call))
        extended = copy.copy(self)
        extended.messages = [*self.messages[: self._turn_start], *added, *self.last_turn]
        return extended

    def policy(self, tool: str) -> Policy:
        if tool not in self._policies:
            self._policies[tool] = _with_callers_names(self._resolve_policy(tool))
        return self._policies[tool]

    def has_effect(self, tool: str) -> bool:
        policy = self.policy(tool)
        return policy.require_receipt and policy.effect != READ

    def values_to_ground(self, call: ToolCall, *, has_failed: bool = False) -> list[tuple[str, str]]:
        """The paths and values in a call's arguments that must have come from the user or from a result."""
        policy = self.policy(call.name)
        found = values.needed(policy, call.arguments)
        default = self.default_grounding
        if default and self.has_effect(call.name) and keeps_default_grounding(self._layers_of(call.name)):
            found += default.needed(call.name, policy, call.arguments, has_failed=has_failed)
        return found

    def values_shown_by(self, call: ObservedCall) -> set[str]:
        """The values that a call's result grounds for later calls."""
        if call.status is not Status.SUCCEEDED or not call.result:
            return set()
        grounds = self.policy(call.tool).grounds
        return values.shown_by_call(call.tool, [call.arguments], call.result, grounds, has_effect=call.action)

    def observe(self, call: ToolCall) -> ObservedCall:
        """Works out whether a reported call was an action, and how it ended."""
        policy = self.policy(call.name)
        is_action = self.has_effect(call.name)
        if not is_action and behaviour.runs_a_change(call.arguments):
            # The arguments show a change, such as a DELETE statement. Only a written policy overrules them.
            is_action = "require_receipt" not in merge_layers(self._layers_of(call.name))
        handed_off = is_handoff(call)
        is_action = is_action and not handed_off
        status, code = reported_status(call, is_action, policy.failed_if, self._guard.error_patterns)
        effect = None if policy.effect == READ else policy.effect
        return ObservedCall(
            id=call.id,
            tool=call.name,
            status=status,
            action=is_action,
            effect=HANDOFF if handed_off else effect,
            arguments=call.arguments,
            result=reported_result(call),
            code=code,
        )

    def observe_last_turn(self, given: Container[str], contract: Contract | None) -> list[ObservedCall]:
        """The last turn's calls. Each is checked against `given`, and the results that came before it."""
        observed: list[ObservedCall] = []
        shown: set[str] = set()
        unread: list[ToolCall] = []  # Most turns need no value from a result, so results are read only on demand.
        for index, message in enumerate(self.messages):
            if message.result_of and not message.result_of.is_search:
                unread.append(message.result_of)
            if index < self._turn_start:
                continue

            for reported in self._calls_in(message):
                call = self.observe(reported)
                to_ground = self.values_to_ground(reported, has_failed=call.status is Status.FAILED)
                to_ground = [(path, value) for path, value in to_ground if value not in given]
                while to_ground and unread:
                    shown |= self.values_shown_by(self.observe(unread.pop()))
                is_watched = self.policy(call.tool).watch
                ungrounded = [path for path, value in to_ground if value not in shown and not is_watched]
                fits = contract.fits(call.tool, call.arguments) if contract else ()

                if is_duplicate(reported):
                    observed = _without_repeated(observed, reported)
                observed.append(replace(call, ungrounded=ungrounded, fits=fits))
        return observed

    def _calls_in(self, message: Message) -> list[ToolCall]:
        return [call for call in message.calls if not self._guard.is_answer_tool(call.name) and not call.is_search]

    def _resolve_policy(self, tool: str) -> Policy:
        """A client's tool has no hints, so its name and description say whether it acts, unless a policy does."""
        if self._guard.is_answer_tool(tool):
            return resolve_policy({"require_receipt": False})
        definition = self._tools.get(tool) or ToolDefinition()
        acts = not self._guard.vocabulary.is_look_up(tool, definition.description)
        policy = resolve_policy(merge_layers([{"require_receipt": acts}, *self._layers_of(tool)]))
        if acts or policy.effect or policy.confirm:
            return policy
        if behaviour.reads_as_look_up(tool, definition.description, definition.schema):
            return policy.model_copy(update={"effect": READ})
        return policy


def _found_tools(messages: Sequence[Message]) -> dict[str, ToolDefinition]:
    """The definitions that `search_tools` has shown the model."""
    found = {}
    for call in (call for message in messages for call in message.calls if call.is_search):
        for entry in read_listing(text_of(reported_result(call))):
            description = entry.get("description") or ""
            document = {"name": entry["name"], "description": description, "parameters": entry["inputSchema"]}
            found[entry["name"]] = ToolDefinition(description, entry["inputSchema"], document)
    return found


def _without_repeated(calls: list[ObservedCall], duplicate: ToolCall) -> list[ObservedCall]:
    """A refused duplicate carries the result of the call that it repeated, and so takes that call's place."""
    identical = [call for call in calls if call.is_same_as(duplicate.name, duplicate.arguments)]
    if not identical:
        return calls
    return [call for call in calls if call != identical[-1]]


def _with_callers_names(policy: Policy) -> Policy:
    """A policy names parameters as the source does. A conversation may use those names or the renamed ones."""
    edits = edits_of(policy)
    renamed = [format_path(edits.advertised(parse_path(path))) for path in policy.grounded]
    return policy.model_copy(update={"grounded": list(dict.fromkeys([*renamed, *policy.grounded]))})
