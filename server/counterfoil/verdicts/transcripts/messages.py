"""Reads a conversation in OpenAI's format. Fields that the judge does not need are ignored."""

import re
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from counterfoil.errors import Problem
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_TEXT_PARTS = frozenset({"text", "input_text", "output_text", "refusal", "thinking", "reasoning"})
_MEDIA_PARTS = re.compile(r"image|audio|file|document|video")
# How clients start the summary that replaces a history, and how they mark a gap in one.
_SUMMARY = re.compile(
    r"\W*(?:(?:here|this|below|the following) is an? (?:\w+ )?|previous |earlier |prior )?"
    r"(?:summary of (?:the |our )?(?:\w+ )?(?:conversation|messages|chat|history|turns)|(?:conversation|chat) summary)"
    r"|\W*(?:this session is being continued|another language model started|old tool result content cleared)"
    r"|\s*<(?:\w+_)?(?:summary|snapshot)>",
    re.IGNORECASE,
)
_GAP = re.compile(
    r"\b(?:conversation|context|history|messages|turns) (?:(?:was|were|has been|have been) )?"
    r"(?:compacted|summari[sz]ed|truncated|omitted)\b",
    re.IGNORECASE,
)


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: JsonObject
    result: str | None = None
    is_error: bool = False


@dataclass
class Message:
    role: str
    text: str
    calls: list[ToolCall] = field(default_factory=list)
    answers: ToolCall | None = None
    """For a tool's message, the call that it is the result of."""
    has_media: bool = False
    """It has a part that is not text, such as an image or a file."""

    @property
    def hides_something(self) -> bool:
        """Whether the model may have seen values that no message shows."""
        if self.has_media or _SUMMARY.match(self.text):
            return True
        if self.role in ("tool", "function"):
            return not self.answers  # its call was cut from the history
        return bool(_GAP.search(self.text[:2000]) or _GAP.search(self.text[-500:]))


def read_messages(raw_messages: list[Any]) -> list[Message]:
    messages = []
    # Models repeat ids and leave them empty, so results go to the calls of the latest batch, in order.
    waiting: defaultdict[str, deque[ToolCall]] = defaultdict(deque)
    for index, raw in enumerate(raw_messages):
        where = f"messages.{index}"
        if not isinstance(raw, dict) or raw.get("role") not in _ROLES:
            raise _invalid(f"{where}: a message needs a role: {', '.join(_ROLES)}.")
        message = Message(raw["role"], _text(raw.get("content"), where, raw["role"]))
        message.has_media = _has_media(raw)
        if message.role == "assistant" and (calls := _calls(raw, where)):
            message.calls = calls
            for key in {call.id for call in calls}:
                waiting[key].clear()
            for number, call in enumerate(calls):
                waiting[call.id].append(call)
                call.id = call.id or f"{where}.{number}"
        elif message.role in ("tool", "function") and (queue := waiting[str(raw.get("tool_call_id") or "")]):
            message.answers = call = queue.popleft()
            call.result, call.is_error = message.text, bool(raw.get("is_error") or raw.get("status") == "error")
        messages.append(message)
    return messages


def read_tools(raw_tools: list[Any]) -> dict[str, JsonObject]:
    """Each tool's function, by name."""
    tools = {}
    for index, raw in enumerate(raw_tools):
        function = raw.get("function", raw) if isinstance(raw, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise _invalid(f"tools.{index}: a tool needs a function with a name.")
        tools[function["name"]] = function
    return tools


def _invalid(message: str) -> Problem:
    return Problem("invalid_request", message)


def _has_media(raw: JsonObject) -> bool:
    content = raw.get("content")
    parts = content if isinstance(content, list) else [content]
    kinds = {str(part["type"]) for part in parts if isinstance(part, dict) and "type" in part}
    if raw["role"] in ("tool", "function"):  # there, a list may be the result's own records
        return any(map(_MEDIA_PARTS.search, kinds))
    return bool(kinds - _TEXT_PARTS or any(map(raw.get, ("audio", "images", "files", "attachments"))))


def _text(content: Any, where: str, role: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    if all(isinstance(part, str) or (isinstance(part, dict) and "type" in part) for part in parts) and parts:
        kinds = {str(part["type"]) for part in parts if isinstance(part, dict)}
        if kinds & {"tool_use", "tool_result"}:
            raise _invalid(f"{where}: this is Anthropic's format. Give OpenAI's, with `tool_calls` and role `tool`.")
        if role not in ("tool", "function") or kinds & {"text", "output_text"}:
            spoken = (p for p in parts if isinstance(p, str) or p["type"] not in ("thinking", "reasoning"))
            return "\n".join(str(p if isinstance(p, str) else p.get("text") or p.get("refusal") or "") for p in spoken)
    if role in ("tool", "function"):
        return jsontext.dumps(content)
    if content == []:
        return ""
    raise _invalid(f'{where}.content: write a string, or a list of parts like {{"type": "text", "text": ...}}.')


def _calls(raw: JsonObject, where: str) -> list[ToolCall]:
    listed = raw.get("tool_calls") or ([{"function": raw["function_call"]}] if raw.get("function_call") else [])
    calls = []
    for entry in listed if isinstance(listed, list) else [None]:
        function = entry.get("function") if isinstance(entry, dict) else None
        if not (entry and isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise _invalid(f"{where}.tool_calls: each call needs a function with a name.")
        arguments = function.get("arguments")
        if isinstance(arguments, str):
            arguments = jsontext.embedded(arguments)
        calls.append(
            ToolCall(str(entry.get("id") or ""), function["name"], arguments if isinstance(arguments, dict) else {})
        )
    return calls
