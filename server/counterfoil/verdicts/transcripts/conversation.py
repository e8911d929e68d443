"""Judges a whole conversation, for `counterfoil check` and `/v1/check`. Earlier turns are evidence for the last."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from counterfoil.catalog.policy import PathText
from counterfoil.config.model import GuardConfig
from counterfoil.grounding.default import DefaultGrounding
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil.verdicts.claims.base import Lesson
from counterfoil.verdicts.claims.reader import claim_reader
from counterfoil.verdicts.contracts import Terms
from counterfoil.verdicts.judge import Case, Verdict, judge
from counterfoil.verdicts.transcripts import chat_completions
from counterfoil.verdicts.transcripts.messages import Message, ToolDefinition, show_everything, user_text
from counterfoil.verdicts.transcripts.transcript import LayersOf, Transcript

_LEADING_REASONING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)


class RecordedPolicy(Input):
    """How a tool was treated when the conversation took place. It overrules the config."""

    require_receipt: bool
    effect: str | None = Field(default=None, pattern=r"^[a-z][a-z_]{0,30}$")
    grounded: list[PathText] = Field(default_factory=list)


class Conversation(Terms):
    messages: list[Any] = Field(min_length=1, description="In OpenAI's format.")
    tools: list[Any] | None = None
    tool_policies: dict[str, RecordedPolicy] = Field(default_factory=dict, description="As `runs export` writes them.")

    def read(self) -> tuple[list[Message], dict[str, ToolDefinition]]:
        """Its messages and tools, read from their API's format. Raises `invalid_request`."""
        messages = chat_completions.read_messages(self.messages)
        tools = chat_completions.read_tools(self.tools or [])
        return messages, tools


def check_conversation(
    conversation: Conversation, guard: GuardConfig, layers_of: LayersOf, lessons: Sequence[Lesson] = ()
) -> Verdict:
    def all_layers_of(tool: str) -> list[JsonObject]:
        recorded = conversation.tool_policies.get(tool)
        if not recorded:
            return layers_of(tool)
        return [*layers_of(tool), {"grounded": []}, recorded.model_dump()]  # The empty list clears earlier ones.

    messages, tools = conversation.read()
    typed_by_user = user_text(messages)
    default_grounding = None
    if show_everything(messages):
        definitions = {name: tool.document for name, tool in tools.items()}
        default_grounding = DefaultGrounding(definitions, typed_by_user, may_be_abridged=True)
    transcript = Transcript(messages, tools, guard, all_layers_of, default_grounding)

    reader = claim_reader(guard)
    action_tools = transcript.action_tools
    said = [message.text for message in transcript.last_turn if message.role == "assistant"]
    replies = [_LEADING_REASONING.sub("", reply) for reply in said if reply] or [""]
    answer = "\n".join(replies)
    case = Case(
        task=reader.read_task(transcript.task, action_tools),
        calls=transcript.observe_last_turn(conversation.given(typed_by_user), conversation.contract),
        answer=answer,
        last_message_at=len(answer) - len(replies[-1]),
        evidence="reported",
        mode=conversation.mode or guard.mode,
        contract=conversation.contract,
        earlier=[transcript.observe(call) for call in transcript.earlier_calls()],
        action_tools=action_tools,
        lessons=lessons,
    )
    return judge(case, reader)
