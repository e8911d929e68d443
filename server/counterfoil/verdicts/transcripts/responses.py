"""Reads items and tools in the format of OpenAI's Responses API. Other fields are ignored."""

from collections.abc import Iterator
from typing import Any

from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.messages import Message, Role, ToolCall, ToolDefinition, invalid, pair_results

NAMED_CALLS = ("function_call", "custom_tool_call")
"""Calls to tools that the request defines. Any other item whose type ends in `_call` is for a built-in tool."""

_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_TEXT_PARTS = ("input_text", "output_text", "text", "refusal")
# These built-in tools only steer the model. Their calls are no evidence of anything.
_IGNORED_TOOLS = ("tool_search", "clock", "video_metadata", "video_read")
_OTHER_ITEMS_OF_A_REPLY = ("reasoning", "program", "mcp_list_tools", "mcp_approval_request")
_ITEMS_THAT_ADD_TOOLS = ("additional_tools", "tool_search_output", "configuration_update")


def read_messages(items: list[Any], instructions: Any = None, first_position: int = 0) -> list[Message]:
    """A reply is several items in a row. All its messages get the position of the first."""
    messages = []
    if instructions:
        messages.append(Message("system", _read_content(instructions, "instructions")[0], position=-1))
    reply_at = None
    for position, item in enumerate(items, start=first_position):
        where = f"input.{position}"
        kind = _checked_type(item, where)
        if is_part_of_reply(item):
            if reply_at is None:
                reply_at = position
            if not messages or messages[-1].role != "assistant" or messages[-1].position != reply_at:
                messages.append(Message("assistant", "", reply_at))
            messages += _add_to_reply(messages[-1], item, where)
            continue

        reply_at = None
        if kind == "message":
            messages.append(_read_message(item, position, where))
        elif kind.endswith("_call_output") and kind.removesuffix("_call_output") not in _IGNORED_TOOLS:
            messages.append(_read_output(item, position))
        else:  # Such as a compaction, or a reference to an item that the provider keeps.
            messages.append(Message("system", "", position, has_media=kind not in _ITEMS_THAT_ADD_TOOLS))
    pair_results(messages)
    return messages


def check_items(items: list[Any], instructions: Any) -> None:
    """Only their outline, which is quick."""
    _read_content(instructions, "instructions")
    for position, item in enumerate(items):
        if _checked_type(item, f"input.{position}") == "message":
            _read_message(item, position, f"input.{position}")


def read_tools(raw_tools: list[Any], items: list[Any]) -> dict[str, ToolDefinition]:
    """The functions and custom tools, by name. Items can add to those of the request."""
    tools: dict[str, ToolDefinition] = {}
    for index, raw in enumerate(raw_tools):
        for name, tool in _read_tool(raw, None, f"tools.{index}"):
            if name in tools:
                raise invalid(f"tools.{index}: there are two tools named {name[:100]!a}.")
            tools[name] = tool
    for raw in tools_added_by(items):
        tools.update(_read_tool(raw, None, "input"))
    return tools


def items_of(given: Any) -> list[Any]:
    """`input` may be just the user's text."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise invalid("input must be a string or a list of items.")
    return given


def tools_added_by(items: list[Any]) -> list[Any]:
    adding = [item for item in items if type_of(item) in _ITEMS_THAT_ADD_TOOLS]
    return [tool for item in adding if isinstance(item.get("tools"), list) for tool in item["tools"]]


def read_call(item: JsonObject) -> ToolCall:
    """For a built-in tool, the name is the item's type, and the arguments are whatever says what it does."""
    kind = item["type"]
    call_id = str(item.get("call_id") or item.get("id") or "")
    name = full_name(item.get("namespace"), item.get("name") or kind.removesuffix("_call"))
    if kind == "custom_tool_call":
        return ToolCall(call_id, name, {"input": item.get("input")})
    arguments = item.get("arguments") or item.get("action") or item.get("operation")
    if isinstance(arguments, str):
        arguments = jsontext.embedded(arguments)
    if not isinstance(arguments, dict):
        arguments = {field: item[field] for field in ("code", "queries", "actions") if field in item}
    return ToolCall(call_id, name, arguments)


def full_name(namespace: Any, name: Any) -> str:
    """Two namespaces may use one name. `functions` is the namespace of tools that have none."""
    if not namespace or namespace == "functions":
        return str(name)
    return f"{str(namespace).rstrip('_')}__{name}"


def type_of(item: Any) -> str:
    """Empty for what is no item. A message or a reference need not give its type."""
    if not isinstance(item, dict):
        return ""
    if isinstance(item.get("type"), str):
        return str(item["type"])
    if "role" in item:
        return "message"
    return "item_reference" if "id" in item else ""


def is_part_of_reply(item: Any) -> bool:
    kind = type_of(item)
    if kind == "message":
        return bool(item.get("role") == "assistant")
    return kind.endswith("_call") or kind in _OTHER_ITEMS_OF_A_REPLY


def _checked_type(item: Any, where: str) -> str:
    kind = type_of(item)
    if not kind:
        raise invalid(f'{where}: write an item like {{"role": "user", "content": ...}}, or give it a type.')
    return kind


def _add_to_reply(reply: Message, item: JsonObject, where: str) -> list[Message]:
    """Returns the call's result, if the item holds that too."""
    kind = type_of(item)
    if kind == "message":
        text, _ = _read_content(item.get("content"), f"{where}.content", separator="")
        reply.text = f"{reply.text}\n\n{text}" if reply.text else text
    if not kind.endswith("_call") or kind.removesuffix("_call") in _IGNORED_TOOLS:
        # Clients keep one or the other.
        reply.add_mark(item.get("id"))
        reply.add_mark(item.get("encrypted_content"))
        return []

    if kind in NAMED_CALLS and not isinstance(item.get("name"), str):
        raise invalid(f"{where}: a {kind} needs a name.")
    call = read_call(item)
    reply.calls.append(call)
    has_own_output_item = kind in NAMED_CALLS or "call_id" in item
    has_ended = item.get("status") in (None, "completed", "failed")
    if has_own_output_item or not has_ended:
        return []

    result = item.get("error") or item.get("output") or item.get("outputs") or item.get("results") or ""
    text = result if isinstance(result, str) else jsontext.dumps(result)
    is_error = bool(item.get("error")) or item.get("status") == "failed"
    return [Message("tool", text, reply.position, has_media=kind != "mcp_call", call_id=call.id, is_error=is_error)]


def _read_message(item: JsonObject, position: int, where: str) -> Message:
    role = _ROLES.get(str(item.get("role")))
    if not role:
        raise invalid(f"{where}: a message needs a role: {', '.join(_ROLES)}.")
    text, has_media = _read_content(item.get("content"), f"{where}.content")
    return Message(role, text, position, has_media=has_media)


def _read_output(item: JsonObject, position: int) -> Message:
    output = item.get("output")
    has_media = False
    if item["type"] == "shell_call_output" and isinstance(output, list):
        text = _shell_output(output)
    elif output is None or isinstance(output, str) or _is_list_of_parts(output):
        text, has_media = _read_content(output, "")
    else:
        text = jsontext.dumps(output)
        has_media = item["type"] == "computer_call_output"
    call_id = str(item.get("call_id") or item.get("id") or "")
    is_error = item.get("status") == "failed"
    return Message("tool", text, position, has_media=has_media, call_id=call_id, is_error=is_error)


def _shell_output(commands: list[Any]) -> str:
    """One result for all the commands of a call. The first that did not exit with 0 decides."""
    ended = [each for each in commands if isinstance(each, dict) and isinstance(each.get("outcome"), dict)]
    printed = "\n".join(f"{each.get('stdout') or ''}{each.get('stderr') or ''}" for each in ended)
    exit_code = next((code for each in ended if (code := each["outcome"].get("exit_code")) != 0), 0)
    if exit_code is None:
        return f"Error: the command timed out.\n{printed}"
    return f"Exit code: {exit_code}\n{printed}"


def _read_content(content: Any, where: str, separator: str = "\n") -> tuple[str, bool]:
    """Its text, and whether it has any other part."""
    if content is None or isinstance(content, str):
        return content or "", False
    if not _is_list_of_parts(content):
        raise invalid(f'{where}: write a string, or a list of parts like {{"type": "input_text", "text": ...}}.')
    texts = [str(part.get("text") or part.get("refusal") or "") for part in content if part["type"] in _TEXT_PARTS]
    return separator.join(texts), len(texts) < len(content)


def _is_list_of_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _read_tool(raw: Any, namespace: Any, where: str) -> Iterator[tuple[str, ToolDefinition]]:
    if not isinstance(raw, dict) or not isinstance(raw.get("type"), str):
        raise invalid(f'{where}: write a tool like {{"type": "function", "name": ..., "parameters": ...}}.')
    if raw["type"] not in ("function", "custom", "namespace"):
        return
    if not isinstance(raw.get("name"), str) or not raw["name"]:
        raise invalid(f'{where}: a {raw["type"]} tool needs its name beside its type: {{"type": ..., "name": ...}}.')

    if raw["type"] == "namespace":
        if not isinstance(raw.get("tools"), list):
            raise invalid(f"{where}.tools must be a list.")
        for inner in raw["tools"]:
            yield from _read_tool(inner, raw["name"], f"{where}.tools")
        return
    schema = raw.get("parameters") or {}
    if not isinstance(schema, dict):
        raise invalid(f"{where}.parameters must be a JSON Schema object.")
    yield full_name(namespace, raw["name"]), ToolDefinition(str(raw.get("description") or ""), schema, raw)
