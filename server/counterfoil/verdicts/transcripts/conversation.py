"""Judges a whole conversation, for `counterfoil check` and `/v1/check`. Earlier turns are evidence for the last."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from pydantic import Field

from counterfoil.catalog.policy import PathText
from counterfoil.config.model import GuardConfig
from counterfoil.grounding.default import DefaultGrounding
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil.verdicts.claims.base import ClaimReader, Lesson
from counterfoil.verdicts.claims.reader import claim_reader
from counterfoil.verdicts.contracts import Terms
from counterfoil.verdicts.judge import Case, Verdict, judge
from counterfoil.verdicts.transcripts import anthropic, chat_completions, responses
from counterfoil.verdicts.transcripts.messages import Message, ToolDefinition, show_everything, user_text
from counterfoil.verdicts.transcripts.nested import with_nested_history
from counterfoil.verdicts.transcripts.transcript import LayersOf, Transcript

_LEADING_REASONING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)


class RecordedPolicy(Input):
    """How a tool was treated when the conversation took place. It overrules the config."""

    require_receipt: bool
    effect: str | None = Field(default=None, pattern=r"^[a-z][a-z_]{0,30}$")
    grounded: list[PathText] = Field(default_factory=list)


class Conversation(Terms):
    messages: list[Any] = Field(min_length=1, description="In the format of Chat Completions, Messages or Responses.")
    system: Any = Field(default=None, description="The system prompt, if it is not among the messages.")
    tools: list[Any] | None = None
    tool_policies: dict[str, RecordedPolicy] = Field(default_factory=dict, description="As `runs export` writes them.")

    def read(self) -> tuple[list[Message], dict[str, ToolDefinition]]:
        """Its messages and tools, read from their API's format. Raises `invalid_request`."""
        messages, tools = self._read_as_sent()
        return with_nested_history(messages), tools

    def _read_as_sent(self) -> tuple[list[Message], dict[str, ToolDefinition]]:
        tools = self.tools or []
        match _format_of(self.messages, tools):
            case "responses":
                return responses.read_messages(self.messages, self.system), responses.read_tools(tools, self.messages)
            case "anthropic":
                return anthropic.read_messages(self.messages, self.system), anthropic.read_tools(tools)
        system = anthropic.read_messages([], self.system)
        return [*system, *chat_completions.read_messages(self.messages)], chat_completions.read_tools(tools)


def _format_of(raw_messages: list[Any], raw_tools: list[Any]) -> str:
    """By what only one API has. A conversation of plain text reads alike in all three."""
    messages = [message for message in raw_messages if isinstance(message, dict)]
    tools = [tool for tool in raw_tools if isinstance(tool, dict)]
    if any(message.get("tool_calls") or message.get("role") in ("tool", "function") for message in messages):
        return "chat_completions"
    if any("role" not in message and "type" in message for message in messages):
        return "responses"

    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    blocks = [block for content in contents for block in content if isinstance(block, dict)]
    if any(map(anthropic.is_call_or_result, blocks)) or any("input_schema" in tool for tool in tools):
        return "anthropic"
    has_flat_tools = tools and all("type" in tool and not tool.keys() & {"function", "custom"} for tool in tools)
    return "responses" if has_flat_tools else "chat_completions"


def check_earlier_turns(conversation: Conversation, guard: GuardConfig, layers_of: LayersOf) -> list[Verdict]:
    """For each turn with a reply, but the last. A contract is about the last turn, so it is left out."""
    messages, _ = conversation.read()
    starts = [index for index, message in enumerate(messages) if message.role == "user"]
    ends = [end for start, end in pairwise(starts) if any(each.role == "assistant" for each in messages[start:end])]
    without_contract = conversation.model_copy(update={"expect": None})
    return [check_conversation(without_contract, guard, layers_of, end=end) for end in ends]


def check_conversation(
    conversation: Conversation,
    guard: GuardConfig,
    layers_of: LayersOf,
    lessons: Sequence[Lesson] = (),
    *,
    end: int | None = None,
) -> Verdict:
    """With `end`, as if the conversation had only that many of the messages that `read` gives."""
    reader = claim_reader(guard)
    case = case_of(conversation, guard, layers_of, reader, end)
    return judge(replace(case, lessons=lessons), reader)


def case_of(
    conversation: Conversation, guard: GuardConfig, layers_of: LayersOf, reader: ClaimReader, end: int | None = None
) -> Case:
    def all_layers_of(tool: str) -> list[JsonObject]:
        recorded = conversation.tool_policies.get(tool)
        if not recorded:
            return layers_of(tool)
        return [*layers_of(tool), {"grounded": []}, recorded.model_dump()]  # The empty list clears earlier ones.

    messages, tools = conversation.read()
    messages = messages[:end]
    typed_by_user = user_text(messages)
    default_grounding = None
    if show_everything(messages):
        definitions = {name: tool.document for name, tool in tools.items()}
        default_grounding = DefaultGrounding(definitions, typed_by_user, may_be_abridged=True)
    transcript = Transcript(messages, tools, guard, all_layers_of, default_grounding)

    action_tools = transcript.action_tools
    replies = [_LEADING_REASONING.sub("", reply) for reply in transcript.last_turn_replies()] or [""]
    answer = "\n".join(replies)
    return Case(
        task=reader.read_task(transcript.task, action_tools, transcript.previous_answer),
        calls=transcript.observe_last_turn(conversation.given(typed_by_user), conversation.contract),
        answer=answer,
        last_message_at=len(answer) - len(replies[-1]),
        evidence="reported",
        mode=conversation.mode or guard.mode,
        contract=conversation.contract,
        earlier=[transcript.observe(call) for call in transcript.earlier_calls()],
        action_tools=action_tools,
    )
