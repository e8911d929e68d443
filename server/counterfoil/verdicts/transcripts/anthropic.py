"""Reads messages and tools in the format of Anthropic's Messages API. Other fields are ignored."""

import re
from collections.abc import Iterator
from typing import Any

from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.messages import Message, ToolCall, ToolDefinition, invalid, pair_results

CALL_BLOCKS = ("tool_use", "server_tool_use", "mcp_tool_use")
THINKING_BLOCKS = ("thinking", "redacted_thinking")

_ROLES = ("user", "assistant", "system")
# These tools of the provider's only steer the model. Their calls are no evidence of anything.
_IGNORED_TOOLS = re.compile(r"advisor$|wait$|tool_search_tool")
# Claude Code puts its own notes into the user's messages.
_REMINDER = re.compile(r"\s*<system-reminder>.*</system-reminder>\s*", re.DOTALL)


def read_messages(raw_messages: list[Any], system: Any = None) -> list[Message]:
    messages = []
    if system:
        messages.append(Message("system", _text_of(blocks_of(system, "system")), position=-1))
    for position, raw in enumerate(raw_messages):
        blocks = _blocks_of_message(raw, position)
        if raw["role"] == "assistant":
            messages += _read_reply(blocks, position)
        elif raw["role"] == "user":
            messages += _read_user_message(blocks, position)
        else:
            messages.append(Message("system", _text_of(blocks), position))
    pair_results(messages)
    return messages


def check_messages(raw_messages: list[Any], system: Any) -> None:
    """Only their outline, which is quick."""
    blocks_of(system, "system")
    for position, raw in enumerate(raw_messages):
        _blocks_of_message(raw, position)


def read_tools(raw_tools: list[Any]) -> dict[str, ToolDefinition]:
    """By name. A built-in tool has no schema, and a toolset has no name."""
    tools = {}
    for index, raw in enumerate(raw_tools):
        if isinstance(raw, dict) and "name" not in raw and raw.get("type") not in (None, "custom"):
            continue
        if not isinstance(raw, dict) or not isinstance(raw.get("name"), str) or not raw["name"]:
            raise invalid(f'tools.{index}: write a tool like {{"name": ..., "input_schema": ...}}.')
        schema = raw.get("input_schema") or {}
        if not isinstance(schema, dict):
            raise invalid(f"tools.{index}.input_schema must be a JSON Schema object.")
        if raw["name"] in tools:
            raise invalid(f"tools.{index}: there are two tools named {raw['name'][:100]!a}.")
        description = str(raw.get("description") or "")
        document = {"name": raw["name"], "description": description, "parameters": schema}
        if not _IGNORED_TOOLS.match(raw["name"]) or "input_schema" in raw:
            tools[raw["name"]] = ToolDefinition(description, schema, document)
    return tools


def blocks_of(content: Any, where: str) -> list[JsonObject]:
    if content is None or isinstance(content, str):
        return [{"type": "text", "text": content or ""}]
    if not isinstance(content, list) or not all(map(_is_block, content)):
        raise invalid(f'{where}: write a string, or a list of blocks like {{"type": "text", "text": ...}}.')
    return content


def is_result(block: JsonObject) -> bool:
    return str(block.get("type")).endswith("tool_result")


def is_call_or_result(block: JsonObject) -> bool:
    return block.get("type") in CALL_BLOCKS or is_result(block)


def _blocks_of_message(raw: Any, position: int) -> list[JsonObject]:
    if not isinstance(raw, dict) or raw.get("role") not in _ROLES:
        raise invalid(f"messages.{position}: a message needs a role: {', '.join(_ROLES)}.")
    return blocks_of(raw.get("content"), f"messages.{position}.content")


def _is_block(block: Any) -> bool:
    return isinstance(block, dict) and isinstance(block.get("type"), str)


def _read_user_message(blocks: list[JsonObject], position: int) -> Iterator[Message]:
    """It holds the results of calls, and then whatever the user wrote."""
    yield from (_read_result(block, position) for block in blocks if is_result(block))
    reminders = [block for block in blocks if _is_reminder(block)]
    if reminders:
        yield Message("system", _text_of(reminders), position)
    said = [block for block in blocks if not is_result(block) and not _is_reminder(block)]
    text = _text_of(said)
    if text.strip() or len(said) == len(blocks):
        yield Message("user", text, position, has_media=_has_media(said))
    elif said:  # An image beside a result does not start a turn.
        yield Message("system", "", position, has_media=_has_media(said))


def _read_reply(blocks: list[JsonObject], position: int) -> list[Message]:
    """The results of the provider's own tools stand inside a reply, and cut it into several messages."""
    current = Message("assistant", "", position)
    messages = [current]
    follows_text = False
    for block in blocks:
        kind = block["type"]
        if is_result(block):
            messages.append(_read_result(block, position))
            continue
        if messages[-1] is not current:
            current = Message("assistant", "", position)
            messages.append(current)

        if kind == "text":
            # Citations cut a sentence into blocks, so blocks that touch are joined with nothing.
            separator = "\n\n" if current.text and not follows_text else ""
            current.text += separator + str(block.get("text") or "")
        elif kind in THINKING_BLOCKS:
            current.add_mark(block.get("signature") or block.get("data"))
        elif kind == "server_tool_use" and _IGNORED_TOOLS.match(str(block.get("name"))):
            current.has_media = True
        elif kind in CALL_BLOCKS:
            current.calls.append(_read_call(block, position))
        else:
            current.has_media = True
        follows_text = kind == "text"
    return messages


def _read_call(block: JsonObject, position: int) -> ToolCall:
    if not isinstance(block.get("name"), str):
        raise invalid(f"messages.{position}.content: a {block['type']} block needs a name.")
    arguments = block.get("input")
    return ToolCall(str(block.get("id") or ""), block["name"], arguments if isinstance(arguments, dict) else {})


def _read_result(block: JsonObject, position: int) -> Message:
    content = block.get("content")
    is_error = bool(block.get("is_error"))
    if block["type"] not in ("tool_result", "mcp_tool_result"):  # A built-in tool's, which may be encrypted.
        text = jsontext.dumps(content)
        is_error = isinstance(content, dict) and str(content.get("type")).endswith("_error")
        has_media = True
    elif content is None or isinstance(content, str) or (isinstance(content, list) and all(map(_is_block, content))):
        parts = blocks_of(content, "")
        text = _text_of(parts)
        has_media = _has_media(parts)
    else:
        text = jsontext.dumps(content)
        has_media = False
    call_id = str(block.get("tool_use_id") or "")
    return Message("tool", text, position, has_media=has_media, call_id=call_id, is_error=is_error)


def _is_reminder(block: JsonObject) -> bool:
    return block["type"] == "text" and bool(_REMINDER.fullmatch(str(block.get("text"))))


def _text_of(blocks: list[JsonObject]) -> str:
    return "\n".join(str(block.get("text") or "") for block in blocks if block["type"] == "text")


def _has_media(blocks: list[JsonObject]) -> bool:
    return any(block["type"] != "text" for block in blocks)
