"""Reads each assistant's hook events into one form. A field that is missing or has another type counts as empty."""

import re
from dataclasses import dataclass, replace
from typing import Any

from counterfoil.hooks.assistants import Assistant, Kind
from counterfoil.outcomes.exit_codes import reported_code
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts import claude_code
from counterfoil.verdicts.transcripts.sessions import (
    AssistantCall,
    as_arguments,
    command_result,
    content_text,
    is_our_note,
    mcp_result_text,
)

_FILE_CONTENTS = ("content", "originalFile", "oldString", "newString", "structuredPatch", "gitDiff", "edits")
_EXIT_CODES = ("exit_code", "exitCode", "returnCode")
_SHELLS = ("Bash", "Shell")
_ERROR_LINE = re.compile(r"^(?:error:|fatal:|npm (?:ERR!|error)|make(?:\[\d+\])?: \*\*\*)|: command not found$", re.M)
_GEMINI_MCP_NAME = re.compile(r"mcp_([^_]+)_(.+)")
_CURSOR_GENERIC_EVENTS = ("postToolUse", "postToolUseFailure")


@dataclass(frozen=True)
class Event:
    kind: Kind
    turn_id: str = ""
    by_subagent: bool = False
    transcript: str = ""
    """The path of the transcript of the agent that it is about."""
    prompt: str | None = None
    """Gemini CLI repeats it when it stops."""
    answer: str | None = None
    awaits_background: bool = False

    call: AssistantCall | None = None
    reported_as: str = ""
    """Cursor reports some calls twice: in a `generic` event, and in a `specific` one for that kind of tool."""

    is_correction: bool = False
    """It stops after a hook has sent it back."""
    was_interrupted: bool = False


def read_event(assistant: Assistant, recorded_at: float, raw: JsonObject) -> Event:
    kind = assistant.events[raw["hook_event_name"]]
    event = Event(
        kind,
        turn_id=_text(raw, "prompt_id", "turn_id", "generation_id") or "",
        by_subagent=bool(raw.get("agent_id")) and kind != "stop",
        transcript=_text(raw, "transcript_path") or "",
        prompt=_text(raw, "prompt"),
        answer=_text(raw, "last_assistant_message", "prompt_response", "text"),
    )
    if kind == "stop":
        return replace(
            event,
            is_correction=bool(raw.get("stop_hook_active") or raw.get("loop_count")) or is_our_note(event.prompt or ""),
            was_interrupted=raw.get("status") in ("aborted", "error"),
            awaits_background=bool(raw.get("background_tasks")),
        )
    if kind != "call":
        return event

    read_call = {"gemini": _gemini_call, "cursor": _cursor_call}.get(assistant.name, _call)
    call_id = _text(raw, "tool_use_id") or f"event_{round(recorded_at * 1e6)}"
    call = read_call(raw).model_copy(update={"id": call_id, "ended_at": recorded_at})
    response = raw.get("tool_response")
    is_left_running = call.runs_in_background or (isinstance(response, dict) and claude_code.is_left_running(response))
    event = replace(event, call=call, awaits_background=is_left_running)
    if assistant.name == "cursor":
        return replace(event, reported_as="generic" if raw["hook_event_name"] in _CURSOR_GENERIC_EVENTS else "specific")
    return event


def _call(raw: JsonObject) -> AssistantCall:
    """Claude Code's and Codex's events have the same fields."""
    call = _unfinished(_text(raw, "tool_name") or "", raw.get("tool_input"))
    if raw["hook_event_name"] == "PostToolUseFailure":
        return _failed(call, raw.get("error"), may_have_run=bool(raw.get("is_interrupt")))
    return _ended(call, raw.get("tool_response"))


def _gemini_call(raw: JsonObject) -> AssistantCall:
    tool = _text(raw, "tool_name") or ""
    server = _object(raw.get("mcp_context"))
    named = _GEMINI_MCP_NAME.fullmatch(tool)
    if _text(server, "tool_name"):
        tool = f"mcp__{server.get('server_name')}__{server['tool_name']}"
    elif named:
        tool = f"mcp__{named[1]}__{named[2]}"
    call = _unfinished(tool, raw.get("tool_input"))

    response = raw.get("tool_response")
    if not isinstance(response, dict):
        return _ended(call, response)
    content = response.get("llmContent")
    parts = content if isinstance(content, list) else [content]
    text = "\n".join(filter(None, map(_gemini_text, parts)))
    error = response.get("error")
    if error:
        return _failed(call, text or _object(error).get("message") or error)
    return _ended(call, text)


def _gemini_text(part: Any) -> str:
    if isinstance(part, dict) and "functionResponse" in part:
        return mcp_result_text(_object(part["functionResponse"]).get("response"))
    if isinstance(part, dict) and part.keys() & {"text", "inlineData", "fileData"}:
        return _text(part, "text") or ""
    return content_text(part)


def _cursor_call(raw: JsonObject) -> AssistantCall:
    name = raw["hook_event_name"]
    if name == "afterShellExecution":
        code = {key: raw[key] for key in _EXIT_CODES if key in raw}
        output = {"stdout": raw.get("output"), **code} if code else raw.get("output")
        return _ended(_unfinished("Shell", {"command": raw.get("command")}), output)
    if name == "afterFileEdit":
        return _ended(_unfinished("Edit", {"file_path": raw.get("file_path"), "edits": raw.get("edits")}), "Saved.")

    tool = _text(raw, "tool_name") or ""
    if name == "afterMCPExecution" or tool.startswith("MCP:"):
        tool = f"mcp__{_text(raw, 'mcp_server_name') or 'server'}__{tool.removeprefix('MCP:')}"
    call = _unfinished(tool, raw.get("tool_input"))
    if name == "postToolUseFailure":
        may_have_run = bool(raw.get("is_interrupt")) or raw.get("failure_type") == "timeout"
        return _failed(call, raw.get("error_message"), may_have_run=may_have_run)
    output = raw.get("result_json") or raw.get("tool_output")
    parsed = jsontext.embedded(output) if isinstance(output, str) else None
    return _ended(call, output if parsed is None else jsontext.scrub(parsed))


def _unfinished(tool: str, arguments: Any) -> AssistantCall:
    return AssistantCall(id="", tool=tool, arguments=jsontext.scrub(as_arguments(arguments)))


def _failed(call: AssistantCall, error: Any, *, may_have_run: bool = False) -> AssistantCall:
    return call.model_copy(update={"result": None if may_have_run else content_text(error), "is_error": True})


def _ended(call: AssistantCall, response: Any) -> AssistantCall:
    fields = _object(response)
    if call.mcp_tool:
        is_error = bool(fields.get("isError") or fields.get("is_error"))
        return call.model_copy(update={"result": mcp_result_text(response), "is_error": is_error}).with_meta(response)

    result: str | None = content_text(response)
    if fields.get("interrupted"):
        result = None
    elif "stdout" in fields:
        # Claude Code gives no code. A command that failed would have come in another event.
        places = fields | _object(fields.get("metadata"))
        code = next((places[key] for key in _EXIT_CODES if isinstance(places.get(key), int)), 0)
        result = command_result(code, "\n".join(filter(None, [_text(fields, "stdout"), _text(fields, "stderr")])))
    elif "filePath" in fields:
        # What a file says is not how its edit ended.
        result = content_text({key: value for key, value in fields.items() if key not in _FILE_CONTENTS})
    elif call.tool in _SHELLS and isinstance(response, str) and reported_code(response) is None:
        # Codex's events, and one of Cursor's, have only the output. A transcript may yet give the code.
        return call.model_copy(update={"result": result, "is_error": bool(_ERROR_LINE.search(response[-2000:]))})
    return call.model_copy(update={"result": result})


def _text(fields: JsonObject, *names: str) -> str | None:
    """The first of these fields that holds text."""
    return next((fields[name] for name in names if fields.get(name) and isinstance(fields[name], str)), None)


def _object(value: Any) -> JsonObject:
    return value if isinstance(value, dict) else {}
