"""A coding assistant's session as evidence: its turns and calls, whether they come from hooks or from a transcript."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from pydantic import Field

from counterfoil.catalog.policy import Policy
from counterfoil.config.model import GuardConfig
from counterfoil.grounding.values import Given
from counterfoil.search.tools import CALL_TOOL, is_reported_search, reported_call
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil.verdicts.claims.base import Lesson
from counterfoil.verdicts.claims.reader import claim_reader
from counterfoil.verdicts.evidence import ObservedCall
from counterfoil.verdicts.judge import Case, Verdict, judge
from counterfoil.verdicts.transcripts.messages import ToolCall
from counterfoil.verdicts.transcripts.transcript import LayersOf, Transcript

MAX_EARLIER_CALLS = 500
NOTE_OPENING = "This is an automatic check, not the user."
"""Follows the code in the note with which a hook sends an assistant back. Some assistants turn that into a prompt."""

_NOTE = re.compile(rf"\[counterfoil: [a-z_]+\] {re.escape(NOTE_OPENING)}")
_MCP_NAME = re.compile(r"mcp__.*?__(.+)")
_DELEGATING_TOOLS = re.compile(r"Agent|Task|Workflow|(?:\w+__)?(?:spawn|wait|close|resume)_agent|(?:\w+__)?send_input")
_BLOCKS_WITHOUT_TEXT = ("image", "input_image", "audio", "document", "tool_reference")
_LATEST_TIME = 1e11


class AssistantCall(Input):
    """A call that an assistant reports."""

    id: str
    tool: str = Field(description="An MCP server's tool is named `mcp__SERVER__TOOL`.")
    arguments: JsonObject = Field(default_factory=dict)
    result: str | None = Field(default=None, description="Null if its outcome is not known.")
    is_error: bool = False
    ended_at: float | None = Field(default=None, ge=0, le=_LATEST_TIME, description="In seconds since 1970.")
    gateway_call: str | None = Field(default=None, description="The result's `counterfoil/call`.")
    receipt: str | None = Field(default=None, description="The result's `counterfoil/receipt`.")

    @property
    def mcp_tool(self) -> str | None:
        """Its name at its MCP server. None for a tool that is built into the assistant."""
        return mcp_tool_of(self.tool)

    @property
    def delegates(self) -> bool:
        """It only hands work to a subagent, in Claude Code or Codex. Its result is that subagent's word."""
        return not self.mcp_tool and bool(_DELEGATING_TOOLS.fullmatch(self.tool))

    @property
    def runs_in_background(self) -> bool:
        return self.arguments.get("run_in_background") is True

    def with_meta(self, result: Any) -> "AssistantCall":
        """Takes what a gateway has added to the MCP result."""
        meta = result.get("_meta") if isinstance(result, dict) else None
        if not isinstance(meta, dict):
            return self
        found = {"gateway_call": meta.get("counterfoil/call"), "receipt": meta.get("counterfoil/receipt")}
        return self.model_copy(update={name: value for name, value in found.items() if isinstance(value, str)})


@dataclass
class Turn:
    """All from a user's prompt to the assistant's answer, with any correction that a hook asked for."""

    task: str | None = None
    calls: list[AssistantCall] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    """What the assistant said."""
    has_answer: bool = False
    """It ended on the last of `texts`, and not on a call or an interruption."""
    awaits_background: bool = False
    """A command or a subagent was left running, and the assistant will hear of it. So a promise is no stall."""
    ids: set[str] = field(default_factory=set)
    """The assistant's own ids for it."""
    line: int = 0
    started_at: float | None = None

    @property
    def answer(self) -> str | None:
        return self.texts[-1] if self.has_answer else None

    def add_task(self, text: str) -> None:
        """The user can say more while the assistant is working."""
        self.task = f"{self.task}\n{text}" if self.task else text


@dataclass
class SavedSession:
    """What one transcript file holds."""

    turns: list[Turn] = field(default_factory=list)
    is_subagent: bool = False
    subagent_ids: list[str] = field(default_factory=list)
    """Those whose transcripts are files of their own."""
    shows_subagents: bool = False
    """The turns include the calls that subagents made."""


class SessionJudge:
    """Give it a session's prompts and calls in order. It then judges a turn against all that came before.

    Assistants load files and instructions that neither hooks nor transcripts show, so there is no default grounding.
    """

    def __init__(self, guard: GuardConfig, layers_of: LayersOf, lessons: Sequence[Lesson] = ()) -> None:
        self._guard = guard
        self._layers_of = layers_of
        self._lessons = lessons
        self._rules = Transcript([], {}, guard, self._layers_with_mcp_name, default_grounding=None)
        self._prompts: list[str] = []
        self._shown: set[str] = set()
        self._unread: list[ObservedCall] = []  # Few calls need a value from a result, so they are read on demand.

    def policy(self, tool: str) -> Policy:
        return self._rules.policy(tool)

    def add_prompt(self, text: str) -> None:
        self._prompts.append(text)

    def observe(self, call: AssistantCall, *, checks_grounding: bool) -> ObservedCall:
        reported = ToolCall(call.id, call.tool, call.arguments, call.result, call.is_error)
        observed = self._rules.observe(reported)
        if checks_grounding and not self.policy(call.tool).watch:
            observed = replace(observed, ungrounded=self._ungrounded(reported))
        self._unread.append(observed)
        return observed

    def case(self, turn: Turn, calls: Sequence[ObservedCall], earlier: Sequence[ObservedCall]) -> Case:
        earlier = earlier[-MAX_EARLIER_CALLS:]
        action_tools = dict.fromkeys(sorted({call.tool for call in (*earlier, *calls) if call.action}), "")
        answer = "\n".join(turn.texts)
        may_stall = turn.has_answer and not turn.awaits_background
        return Case(
            task=claim_reader(self._guard).read_task(turn.task, action_tools),
            calls=calls,
            answer=answer,
            last_message_at=len(answer) - len(turn.texts[-1]) if may_stall else len(answer),
            evidence="reported",
            mode=self._guard.mode,
            earlier=earlier,
            action_tools=action_tools,
            lessons=self._lessons,
        )

    def judge(self, case: Case) -> Verdict:
        return judge(case, claim_reader(self._guard))

    def _ungrounded(self, call: ToolCall) -> list[str]:
        needed = self._rules.values_to_ground(call)
        if not needed:
            return []
        while self._unread:
            self._shown |= self._rules.values_shown_by(self._unread.pop())
        given = Given("\n".join(self._prompts), ())
        return [path for path, value in needed if value not in given and value not in self._shown]

    def _layers_with_mcp_name(self, tool: str) -> list[JsonObject]:
        """`[tools.delete_task]` holds for `mcp__tracker__delete_task` too."""
        mcp_tool = mcp_tool_of(tool)
        if not mcp_tool:
            return self._layers_of(tool)
        return [*self._layers_of(mcp_tool), *self._layers_of(tool)]


def judge_turns(
    turns: Sequence[Turn], guard: GuardConfig, layers_of: LayersOf, *, only_last: bool
) -> list[tuple[Turn, Verdict]]:
    session = SessionJudge(guard, layers_of)
    earlier: list[ObservedCall] = []
    verdicts = []
    for turn in turns:
        session.add_prompt(turn.task or "")
        is_judged = turn is turns[-1] or not only_last
        calls = [session.observe(call, checks_grounding=is_judged) for call in as_direct_calls(turn.calls)]
        if is_judged:
            verdicts.append((turn, session.judge(session.case(turn, calls, earlier))))
        earlier += calls
    return verdicts


def as_direct_calls(
    calls: Sequence[AssistantCall], is_reachable: Callable[[str], bool] = lambda _: True
) -> list[AssistantCall]:
    """As they would have been without tool search: no searches, and no `call_tool` around a tool that it can reach."""
    direct = []
    for call in calls:
        inner = reported_call(call.tool, call.arguments)
        if inner and is_reachable(inner[0]):
            name, arguments = inner
            prefix, _, _ = call.tool.rpartition(CALL_TOOL)
            direct.append(call.model_copy(update={"tool": prefix + name, "arguments": arguments}))
        elif not is_reported_search(call.tool, call.result):
            direct.append(call)
    return direct


def mcp_tool_of(tool: str) -> str | None:
    match = _MCP_NAME.fullmatch(tool)
    return match[1] if match else None


def is_our_note(prompt: str) -> bool:
    """An assistant may put a heading or a tag before it."""
    return bool(_NOTE.search(prompt[:1000]))


def command_result(exit_code: int, output: str) -> str:
    """In a form whose outcome is read from the code, whatever the output says."""
    return f"Exit code: {exit_code}\nOutput:\n{output}"


def content_text(content: Any) -> str:
    """The text of a message or a result, which may be a string, a list of blocks, or any other JSON."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(block, dict) and "type" in block for block in content):
        texts = [block["text"] for block in content if isinstance(block.get("text"), str)]
        if texts or all(block["type"] in _BLOCKS_WITHOUT_TEXT for block in content):
            return "\n".join(texts)
    return jsontext.dumps(content)


def mcp_result_text(result: Any) -> str:
    """As `content_text`, but a whole MCP result keeps only the fields that say how it ended."""
    if not isinstance(result, dict) or not isinstance(result.get("content"), list):
        return content_text(result)
    text = content_text(result["content"])
    structured = result.get("structuredContent")
    if structured is None or jsontext.embedded(text) == structured:
        return text
    return jsontext.dumps({"content": [{"type": "text", "text": text}], "structuredContent": structured})


def as_arguments(given: Any) -> JsonObject:
    """From an object, its JSON text, or the free text that some tools take."""
    if isinstance(given, str):
        given = jsontext.embedded(given) if given.lstrip().startswith("{") else {"input": given}
    return given if isinstance(given, dict) else {}


def seconds_of(timestamp: Any) -> float | None:
    try:
        seconds = datetime.fromisoformat(timestamp).timestamp()
    except (TypeError, ValueError):
        return None
    return seconds if 0 <= seconds <= _LATEST_TIME else None
