"""Writes a stored run as the conversation that `counterfoil check` reads. It uses only what was stored masked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import sqlalchemy as sa
from pydantic import BaseModel, Field

from counterfoil.calls.masking import Masker, column_text
from counterfoil.catalog.catalog import Catalog
from counterfoil.catalog.vocabulary import READ
from counterfoil.outcomes.gateway_errors import error_text
from counterfoil.outcomes.states import Status
from counterfoil.runs.store import read_masked_calls
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import Redaction
from counterfoil.util.values import text_of
from counterfoil.verdicts.evidence import ObservedCall
from counterfoil.verdicts.judge import ClaimView
from counterfoil.verdicts.transcripts.messages import ToolCall
from counterfoil.verdicts.transcripts.results import reported_status

MAX_REPORTED_RESULT = 4000

# A conversation has no field for these, so its result says so in the way that the gateway would.
_CODES = {
    Status.UNKNOWN: "outcome_unknown",
    Status.AWAITING_APPROVAL: "approval_pending",
    Status.RUNNING: "call_in_progress",
    Status.AWAITING_INPUT: "call_in_progress",
}


class ReportedCall(BaseModel):
    """A call that a chat client or an assistant made itself, and that therefore has no trace."""

    tool: str
    status: Status
    action: bool
    effect: str | None = None
    code: str | None = None
    arguments: Any
    result: str
    ungrounded: list[str] = Field(default_factory=list)

    @classmethod
    def of(cls, call: ObservedCall, redaction: Redaction, masker: Masker) -> Self:
        secrets: set[str] = set()
        arguments = redaction.mask(call.arguments, secrets)
        result = redaction.mask(_result_text(call), secrets)
        masker.hide(secrets)
        return cls(
            tool=column_text(call.tool),
            status=call.status,
            action=call.action,
            effect=call.effect,
            code=call.code,
            arguments=masker.data(arguments),
            result=(masker.prose(result) or "")[:MAX_REPORTED_RESULT],
            ungrounded=[column_text(path) for path in call.ungrounded],
        )

    def observed(self, call_id: str) -> ObservedCall:
        result = {"content": [{"type": "text", "text": self.result}]}
        return ObservedCall(id=call_id, result=result, **self.model_dump(exclude={"result"}))


class DraftRecord(BaseModel):
    """Why and when one of a run's `withheld` texts was kept back."""

    after: int = 0
    """How many of the turn's calls had been made."""
    reason: str = ""
    claims: list[ClaimView] = Field(default_factory=list)
    """Their offsets are in the text as it is stored."""
    is_answer: bool = False
    """It is the run's answer, or the end of that."""


class ChatRecord(BaseModel):
    """What a chat turn's verdict rested on, besides its run's own calls. It is stored, so its names must not change."""

    awaits_client: bool = False
    """The reply had calls for the client, so the turn is not over."""
    last_message_at: int = 0
    action_tools: list[str] | None = None
    descriptions: dict[str, str] = Field(default_factory=dict)
    """Of the client's tools that were called."""
    earlier_runs: list[str] = Field(default_factory=list)
    earlier_calls: list[ReportedCall] = Field(default_factory=list)
    runs: list[str] = Field(default_factory=list)
    """Those of this turn's earlier requests."""
    calls: list[ReportedCall] = Field(default_factory=list)

    # Only for showing the run.
    order: list[str] = Field(default_factory=list)
    """The turn's calls as they were made: a trace's id, or `reported_N` for one of `calls`."""
    drafts: list[DraftRecord] = Field(default_factory=list)
    """One for each of the run's `withheld` texts."""

    # Only for a turn that a hook reported.
    assistant: str | None = None
    session: str | None = None
    without_server: bool = False


def order_of(calls: Sequence[ObservedCall], recorded: Sequence[ObservedCall]) -> list[str]:
    """For `ChatRecord.order`. `recorded` are those of `calls` that the record holds, since they have no trace."""
    names = {id(call): f"reported_{number}" for number, call in enumerate(recorded)}  # A client may repeat its ids.
    return [names.get(id(call)) or column_text(call.id[:40]) for call in calls]


@dataclass(frozen=True)
class StoredRun:
    """All that a run's answer was judged against."""

    terms: JsonObject
    answer: str
    chat: ChatRecord
    earlier: Sequence[ObservedCall]
    calls: Sequence[ObservedCall]
    tools: dict[str, str]
    """The actions that were on offer and the tools that were called, with the descriptions of the latter."""

    @property
    def last_message(self) -> str:
        return self.answer[self.chat.last_message_at :]

    def as_conversation(self, draft: str | None = None) -> JsonObject:
        """With a `draft` in place of the answer, if one is given."""
        messages = [message for call in self.earlier for message in _messages_of(call)]
        messages.append({"role": "user", "content": self.terms.get("task") or ""})
        messages += [message for call in self.calls for message in _messages_of(call)]
        before_last = self.answer[: self.chat.last_message_at].removesuffix("\n")  # `check` joins with a line break.
        if draft is None and before_last:
            messages.append({"role": "assistant", "content": before_last})
        messages.append({"role": "assistant", "content": draft or self.last_message})

        functions = [{"name": name, "description": description} for name, description in self.tools.items()]
        return {
            "messages": messages,
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_policies": {name: self._policy_of(name) for name in self.tools},
            **{name: self.terms[name] for name in ("expect", "allow", "mode") if self.terms.get(name) is not None},
        }

    def _policy_of(self, tool: str) -> JsonObject:
        """The export lacks some of what grounded the calls, so only a parameter that failed is to be checked again."""
        calls = [call for call in (*self.earlier, *self.calls) if call.tool == tool]
        if not calls:
            return {"require_receipt": True}
        actions = [call for call in calls if call.action]
        if not actions:
            return {"require_receipt": False, "effect": READ}
        ungrounded = sorted({path for call in actions for path in call.ungrounded})
        return {"require_receipt": True, "effect": actions[-1].effect, "grounded": ungrounded}


def read_stored_run(connection: sa.Connection, run: JsonObject, catalog: Catalog) -> StoredRun | None:
    """`run` is its row, with its terms `shown`. None if it has no answer yet, or no longer."""
    if run["answer"] is None or not run["shown"]:
        return None
    chat = ChatRecord.model_validate(run["chat"] or {})
    earlier = read_masked_calls(connection, chat.earlier_runs) if chat.earlier_runs else []
    earlier += [call.observed(f"earlier_{number}") for number, call in enumerate(chat.earlier_calls)]

    own = read_masked_calls(connection, [run["id"]])
    inherited = read_masked_calls(connection, chat.runs) if chat.runs else []
    reported = [call.observed(f"reported_{number}") for number, call in enumerate(chat.calls)]
    calls = list({call.id: call for call in (*inherited, *reported, *own)}.values())

    offered = chat.action_tools
    if offered is None:
        offered = [tool.name for tool in catalog.all() if tool.has_effect]
    tools = dict.fromkeys(offered, "")
    for call in (*earlier, *calls):
        tool = catalog.get(call.tool)
        advertised = tool.advertised.get("description") if tool else None
        tools[call.tool] = chat.descriptions.get(call.tool) or advertised or ""
    return StoredRun(run["shown"], run["answer"], chat, earlier, calls, tools)


def _messages_of(call: ObservedCall) -> list[JsonObject]:
    function = {"name": call.tool, "arguments": jsontext.dumps(call.arguments)}
    result: JsonObject = {"role": "tool", "tool_call_id": call.id, "content": _reported_text(call)}
    if call.status is not Status.SUCCEEDED:
        result["is_error"] = True
    request = {"id": call.id, "type": "function", "function": function}
    return [{"role": "assistant", "content": None, "tool_calls": [request]}, result]


def _reported_text(call: ObservedCall) -> str:
    """Its result, unless `check` would read another outcome from that, as after `failed_if` or a settlement."""
    if call.status in _CODES:
        return error_text(_CODES[call.status], "The call has no outcome.")
    if call.was_refused and call.status is not Status.FAILED:
        return error_text(call.code or "refused", "Nothing was sent.")

    text = _result_text(call)
    reported = ToolCall(call.id, call.tool, call.arguments, text, is_error=call.status is Status.FAILED)
    status, _ = reported_status(reported, call.action, None, ())
    if status is call.status:
        return text
    return "ok" if call.status is Status.SUCCEEDED else "Error: the request was rejected."


def _result_text(call: ObservedCall) -> str:
    result = call.result or {}
    if result.get("structuredContent") is not None:
        return jsontext.dumps(result["structuredContent"])
    return text_of(result) if result.get("content") else ""
