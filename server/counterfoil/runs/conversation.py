"""Turns a saved conversation into a case for the judge. The last turn is judged; earlier ones are evidence."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from counterfoil.calls import grounding
from counterfoil.calls.answers import reported_error
from counterfoil.calls.states import Status
from counterfoil.catalog.policy import Policy, resolve_policy
from counterfoil.catalog.reshape import edits_of
from counterfoil.config.model import GuardConfig
from counterfoil.jsontext import JsonObject
from counterfoil.paths import format_path, parse_path
from counterfoil.runs.facts import Fact
from counterfoil.runs.messages import Message, ToolCall, read_messages, read_tools
from counterfoil.runs.results import reported_status
from counterfoil.runs.tasks import classify
from counterfoil.runs.terms import Terms
from counterfoil.runs.verdict import Case, Verdict, judge
from counterfoil.values import data_of

_REASONING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)


class Conversation(Terms):
    messages: list[Any] = Field(min_length=1)
    """In OpenAI's format."""
    tools: list[Any] | None = None


def check_conversation(
    conversation: Conversation, guard: GuardConfig, layer_of: Callable[[str], JsonObject]
) -> Verdict:
    """`layer_of` gives the policy fields that are set for a tool's name."""
    messages, descriptions = read_messages(conversation.messages), read_tools(conversation.tools or [])
    names = {*descriptions, *(call.name for message in messages for call in message.calls)}
    policies = {
        name: _as_called(
            resolve_policy(
                {"require_receipt": not guard.vocabulary.is_look_up(name, descriptions.get(name, ""))} | layer_of(name)
            )
        )
        for name in names
    }
    turn = max((index + 1 for index, message in enumerate(messages) if message.role == "user"), default=0)
    earlier = [_fact(call, policies[call.name], guard) for message in messages[:turn] for call in message.calls]
    action_tools = sorted(name for name in names if policies[name].require_receipt)
    spoken = [_REASONING.sub("", message.text) for message in messages[turn:] if message.role == "assistant"]
    case = Case(
        task=classify(messages[turn - 1].text if turn else None, guard.vocabulary, action_tools),
        calls=_last_turn(conversation, messages, turn, policies, guard),
        answer="\n".join(spoken),
        evidence="reported",
        mode=conversation.mode or guard.mode,
        contract=conversation.contract,
        earlier=earlier,
        action_tools=action_tools,
    )
    return judge(case, guard.vocabulary)


def _as_called(policy: Policy) -> Policy:
    """Policies use the source's names, and a conversation the caller's, or else the source's too."""
    renamed = [format_path(edits_of(policy).advertised(parse_path(path))) for path in policy.grounded]
    return policy.model_copy(update={"grounded": list(dict.fromkeys([*renamed, *policy.grounded]))})


def _last_turn(
    conversation: Conversation, messages: Sequence[Message], turn: int, policies: dict[str, Policy], guard: GuardConfig
) -> list[Fact]:
    given = conversation.given("\n".join(m.text for m in messages if m.role in ("user", "system", "developer")))
    contract, grounds = conversation.contract, any(policy.grounded for policy in policies.values())
    seen: set[str] = set()
    facts = []
    for index, message in enumerate(messages):
        if grounds and (call := message.answers) and _fact(call, policies[call.name], guard).status is Status.SUCCEEDED:
            seen |= grounding.vouched(_result(call), [call.arguments], policies[call.name].grounds)
        for call in message.calls if index >= turn else ():
            needed = grounding.needed(policies[call.name], call.arguments)
            ungrounded = [path for path, value in needed if value not in seen and value not in given]
            fits = contract.fits(call.name, call.arguments) if contract else ()
            facts.append(replace(_fact(call, policies[call.name], guard), ungrounded=ungrounded, fits=fits))
    return facts


def _fact(call: ToolCall, policy: Policy, guard: GuardConfig) -> Fact:
    status = reported_status(call, policy.require_receipt, guard.error_patterns)
    _, code = reported_error(call.result or "") or (None, None)
    data = data_of(_result(call))
    return Fact(call.id, call.name, status, policy.require_receipt, policy.effect, call.arguments, data, code)


def _result(call: ToolCall) -> JsonObject:
    return {"content": [{"type": "text", "text": call.result or ""}]}
