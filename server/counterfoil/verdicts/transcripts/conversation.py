"""Turns a saved conversation into a case for the judge. The last turn is judged; earlier ones are evidence."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from counterfoil.catalog import behaviour
from counterfoil.catalog.policy.model import Policy, keeps_default_grounding, merge_layers, resolve_policy
from counterfoil.catalog.policy.reshape import edits_of
from counterfoil.catalog.vocabulary import READ
from counterfoil.config.model import GuardConfig
from counterfoil.grounding import values
from counterfoil.grounding.default import DefaultGrounding
from counterfoil.outcomes.states import Status
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.paths import format_path, parse_path
from counterfoil.verdicts.contracts import Contract
from counterfoil.verdicts.facts import Fact
from counterfoil.verdicts.judge import Case, Verdict, judge
from counterfoil.verdicts.tasks import classify
from counterfoil.verdicts.terms import Terms
from counterfoil.verdicts.transcripts.messages import Message, ToolCall, read_messages, read_tools
from counterfoil.verdicts.transcripts.results import is_duplicate, reported_result, reported_status

_REASONING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)

LayersOf = Callable[[str], list[JsonObject]]
"""Gives the policy layers for a tool's name."""


class Conversation(Terms):
    messages: list[Any] = Field(min_length=1)
    """In OpenAI's format."""
    tools: list[Any] | None = None


class Transcript:
    """The calls that a client's messages report."""

    def __init__(
        self,
        messages: Sequence[Message],
        functions: Mapping[str, JsonObject],
        guard: GuardConfig,
        layers_of: LayersOf,
    ) -> None:
        """`functions` are the definitions of the client's tools."""
        self.messages = messages
        self._functions = functions
        self._guard = guard
        self._layers_of = layers_of
        self.turn = max((index + 1 for index, message in enumerate(messages) if message.role == "user"), default=0)
        """Where the last turn starts."""
        self._policies: dict[str, Policy] = {}
        self.default_grounding: DefaultGrounding | None = None
        """None where the model may have seen more than these messages show."""
        if not any(message.hides_something for message in messages):
            self.default_grounding = DefaultGrounding(functions, self.user_text, may_be_abridged=True)

    @property
    def task(self) -> str | None:
        return self.messages[self.turn - 1].text if self.turn else None

    @property
    def user_text(self) -> str:
        return "\n".join(message.text for message in self.messages if message.role in ("user", "system", "developer"))

    @property
    def action_tools(self) -> list[str]:
        names = {*self._functions, *(call.name for message in self.messages for call in message.calls)}
        return sorted(name for name in names if self.has_effect(name))

    def policy(self, name: str) -> Policy:
        if name not in self._policies:
            self._policies[name] = _as_called(self._resolve(name))
        return self._policies[name]

    def _resolve(self, name: str) -> Policy:
        description, schema = self._definition(name)
        acts = not self._guard.vocabulary.is_look_up(name, description)
        policy = resolve_policy(merge_layers([{"require_receipt": acts}, *self._layers_of(name)]))
        if not acts and not (policy.effect or policy.confirm) and behaviour.reads_as_look_up(name, description, schema):
            return policy.model_copy(update={"effect": READ})
        return policy

    def _definition(self, name: str) -> tuple[str, JsonObject]:
        """A tool's description and schema."""
        function = self._functions.get(name, {})
        schema = function.get("parameters")
        return str(function.get("description") or ""), schema if isinstance(schema, dict) else {}

    def has_effect(self, name: str) -> bool:
        policy = self.policy(name)
        return policy.require_receipt and policy.effect != READ

    def needed(self, name: str, arguments: JsonObject, *, has_failed: bool = False) -> list[tuple[str, str]]:
        """The paths and values that must be grounded, by its policy or by default."""
        policy = self.policy(name)
        found = values.needed(policy, arguments)
        if self.default_grounding and self.has_effect(name) and keeps_default_grounding(self._layers_of(name)):
            found += self.default_grounding.needed(name, policy, arguments, has_failed=has_failed)
        return found

    def earlier_calls(self) -> list[ToolCall]:
        return [call for message in self.messages[: self.turn] for call in message.calls]

    def latest_calls(self) -> list[ToolCall]:
        return [call for message in self.messages[self.turn :] for call in message.calls]

    def latest_facts(self, given: Container[str], contract: Contract | None) -> list[Fact]:
        """The last turn's, each checked against what had been seen by then."""
        facts: list[Fact] = []
        seen: set[str] = set()
        unread: list[ToolCall] = []  # most turns need no value from a result, so they are read only on demand
        for index, message in enumerate(self.messages):
            if message.answers:
                unread.append(message.answers)
            for call in message.calls if index >= self.turn else ():
                fact = self.fact(call)
                needed = self.needed(call.name, call.arguments, has_failed=fact.status is Status.FAILED)
                needed = [(path, value) for path, value in needed if value not in given]
                while needed and unread:
                    seen |= self.vouched(unread.pop())
                if is_duplicate(call):  # it stands for the call that it repeated, whose answer may have been lost
                    repeated = [each for each in facts if each.is_same_as(call.name, call.arguments)][-1:]
                    facts = [each for each in facts if each not in repeated]
                ungrounded = [path for path, value in needed if value not in seen]
                fits = contract.fits(call.name, call.arguments) if contract else ()
                facts.append(replace(fact, ungrounded=ungrounded, fits=fits))
        return facts

    def vouched(self, call: ToolCall) -> set[str]:
        return self.vouched_by(self.fact(call))

    def vouched_by(self, fact: Fact) -> set[str]:
        if fact.status is not Status.SUCCEEDED or not fact.result:
            return set()
        grounds = self.policy(fact.tool).grounds
        return values.shown_by_call(fact.tool, [fact.arguments], fact.result, grounds, has_effect=fact.action)

    def fact(self, call: ToolCall) -> Fact:
        policy = self.policy(call.name)
        acts = self.has_effect(call.name)
        if not acts and behaviour.runs_a_change(call.arguments):
            acts = "require_receipt" not in merge_layers(self._layers_of(call.name))
        status, code = reported_status(call, acts, policy.failed_if, self._guard.error_patterns)
        effect = None if policy.effect == READ else policy.effect
        return Fact(call.id, call.name, status, acts, effect, call.arguments, reported_result(call), code)


def check_conversation(conversation: Conversation, guard: GuardConfig, layers_of: LayersOf) -> Verdict:
    transcript = Transcript(
        read_messages(conversation.messages), read_tools(conversation.tools or []), guard, layers_of
    )
    last_turn = transcript.messages[transcript.turn :]
    case = Case(
        task=classify(transcript.task, guard.vocabulary, transcript.action_tools),
        calls=transcript.latest_facts(conversation.given(transcript.user_text), conversation.contract),
        answer="\n".join(_REASONING.sub("", message.text) for message in last_turn if message.role == "assistant"),
        evidence="reported",
        mode=conversation.mode or guard.mode,
        contract=conversation.contract,
        earlier=[transcript.fact(call) for call in transcript.earlier_calls()],
        action_tools=transcript.action_tools,
    )
    return judge(case, guard.vocabulary)


def _as_called(policy: Policy) -> Policy:
    """Policies use the source's names, and a conversation the caller's, or else the source's too."""
    renamed = [format_path(edits_of(policy).advertised(parse_path(path))) for path in policy.grounded]
    return policy.model_copy(update={"grounded": list(dict.fromkeys([*renamed, *policy.grounded]))})
