"""Reads messages and tools in the format of OpenAI's Chat Completions. Other fields are ignored."""

import re
from typing import Any

from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.messages import Message, Role, ToolCall, ToolDefinition, invalid, pair_results

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_REASONING_PARTS = ("thinking", "reasoning")
_TEXT_PARTS = frozenset({"text", "input_text", "output_text", "refusal", *_REASONING_PARTS})
_MEDIA_PARTS = re.compile(r"image|audio|file|document|video")
_MEDIA_FIELDS = ("audio", "images", "files", "attachments")


def read_messages(raw_messages: list[Any]) -> list[Message]:
    messages = [_read_message(raw, position) for position, raw in enumerate(raw_messages)]
    pair_results(messages)
    return messages


def read_tools(raw_tools: list[Any]) -> dict[str, ToolDefinition]:
    """By name. A saved conversation may list the bare functions."""
    tools = {}
    for index, raw in enumerate(raw_tools):
        function = raw.get("function", raw.get("custom", raw)) if isinstance(raw, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise invalid(f"tools.{index}: a tool needs a function with a name.")
        tools[function["name"]] = read_function(function)
    return tools


def read_function(function: JsonObject) -> ToolDefinition:
    schema = function.get("parameters")
    return ToolDefinition(
        description=str(function.get("description") or ""),
        schema=schema if isinstance(schema, dict) else {},
        document=function,
    )


def _read_message(raw: Any, position: int) -> Message:
    where = f"messages.{position}"
    role = _ROLES.get(str(raw.get("role"))) if isinstance(raw, dict) else None
    if not role:
        raise invalid(f"{where}: a message needs a role: {', '.join(_ROLES)}.")

    text = _read_text(raw.get("content"), role, where)
    message = Message(role, text, position, has_media=_has_media(raw, role))
    if role == "assistant":
        message.calls = _read_calls(raw, where)
    elif role == "tool":
        message.call_id = str(raw.get("tool_call_id") or "")
        message.is_error = bool(raw.get("is_error") or raw.get("status") == "error")
    return message


def _read_text(content: Any, role: Role, where: str) -> str:
    """A tool's content may be the result's own JSON, which can look like a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""

    parts = _as_list(content)
    if parts and all(isinstance(part, str) or _has_type(part) for part in parts):
        types = _types_of(parts)
        if types & {"tool_use", "tool_result"}:
            raise invalid(f"{where}: this block is in Anthropic's format, and the messages around it are in OpenAI's.")
        if role != "tool" or types & {"text", "output_text"}:
            return _join_parts(parts)

    if role == "tool":
        return jsontext.dumps(content)
    if content == []:
        return ""
    raise invalid(f'{where}.content: write a string, or a list of parts like {{"type": "text", "text": ...}}.')


def _join_parts(parts: list[Any]) -> str:
    texts = []
    for part in parts:
        if isinstance(part, str):
            texts.append(part)
        elif part["type"] not in _REASONING_PARTS:
            texts.append(str(part.get("text") or part.get("refusal") or ""))
    return "\n".join(texts)


def _has_media(raw: JsonObject, role: Role) -> bool:
    types = _types_of(_as_list(raw.get("content")))
    if role == "tool":  # A result's own records may have a `type` too, so only known media count.
        return any(_MEDIA_PARTS.search(name) for name in types)
    return bool(types - _TEXT_PARTS) or any(map(raw.get, _MEDIA_FIELDS))


def _read_calls(raw: JsonObject, where: str) -> list[ToolCall]:
    entries = raw.get("tool_calls")
    if not entries and raw.get("function_call"):  # The API's older form.
        entries = [{"function": raw["function_call"]}]
    if not entries:
        return []
    if not isinstance(entries, list) or not all(map(_names_function, entries)):
        raise invalid(f"{where}.tool_calls: each call needs a function with a name.")
    return [_read_call(entry) for entry in entries]


def _names_function(entry: Any) -> bool:
    function = entry.get("function", entry.get("custom")) if isinstance(entry, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _read_call(entry: JsonObject) -> ToolCall:
    if "function" not in entry:
        return ToolCall(str(entry.get("id") or ""), entry["custom"]["name"], {"input": entry["custom"].get("input")})
    function = entry["function"]
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        arguments = jsontext.embedded(arguments)
    if not isinstance(arguments, dict):
        arguments = {}
    return ToolCall(str(entry.get("id") or ""), function["name"], arguments)


def _as_list(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _has_type(part: Any) -> bool:
    return isinstance(part, dict) and "type" in part


def _types_of(parts: list[Any]) -> set[str]:
    return {str(part["type"]) for part in parts if _has_type(part)}
