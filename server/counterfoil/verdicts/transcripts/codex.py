"""Reads the lines of a Codex transcript, which it calls a rollout, into turns. Other lines are ignored.

A rollout has the items that the model saw, and events. Newer models make all their calls from a script, so only the
events say which commands ran, and with what exit code. Where both report a call, the event counts.
"""

import re
import shlex
from typing import Any

from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.effects import commands_in_script
from counterfoil.verdicts.transcripts.responses import read_call
from counterfoil.verdicts.transcripts.sessions import (
    AssistantCall,
    SavedSession,
    Turn,
    as_arguments,
    command_result,
    content_text,
    is_our_note,
    mcp_result_text,
    seconds_of,
)

SHELL = "Bash"
"""As Codex names it to hooks. The model's name for it differs between versions."""

_LINE_TYPES = ("session_meta", "response_item", "event_msg", "turn_context")
_SHELL_NAMES = ("exec_command", "shell", "shell_command", "local_shell", "container.exec")
_SCRIPT_TOOLS = ("exec", "wait")
_NOT_A_PROMPT = re.compile(r"\s*(?:<(?:[a-z]+_[a-z_]+|skill|/?image)\b|# AGENTS\.md instructions)")
_STILL_RUNNING = re.compile(r"^Process running with session ID (\d+)", re.MULTILINE)
_TIMING = re.compile(r"\AWall time: [\d.]+ seconds\nOutput:\n?")
_ONLY_STARTED = "The command has started, and is still running."


def is_line(value: JsonObject) -> bool:
    return value.get("type") in _LINE_TYPES and isinstance(value.get("payload"), dict)


class Reader:
    """Give it each line in the file's order. Compaction removes no line, so earlier calls stay known."""

    def __init__(self) -> None:
        self.session = SavedSession()
        self._is_in_turn = False
        """Between the events that start and end a turn. Older versions write neither."""
        self._has_item_events = False
        self._was_sent_back = False
        self._positions: dict[str, int] = {}
        """Of this turn's calls, by their ids."""
        self._scripts: dict[str, str] = {}
        self._running: dict[str, str] = {}
        """The id of the call that started each process which is still running."""
        self._polls: dict[str, str] = {}
        """For a call that reads more of a process's output, the id of the call that started the process."""

    def add(self, number: int, line: JsonObject) -> None:
        if not is_line(line):
            return
        payload = line["payload"]
        time = seconds_of(line.get("timestamp"))
        if line["type"] == "session_meta":
            source = payload.get("source")
            self.session.is_subagent |= isinstance(source, dict) and "subagent" in source
        elif line["type"] == "event_msg":
            self._add_event(number, payload, time)
        elif line["type"] == "response_item":
            self._add_item(number, payload, time)

    @property
    def _turn(self) -> Turn:
        if not self.session.turns:
            self.session.turns.append(Turn(line=1))
        return self.session.turns[-1]

    def _start_turn(self, number: int, time: float | None) -> None:
        self.session.turns.append(Turn(line=number, started_at=time))
        self._positions = {}
        self._was_sent_back = False

    def _add_event(self, number: int, event: JsonObject, time: float | None) -> None:
        kind = event.get("type")
        if kind == "task_started":
            self._start_turn(number, time)
            self._turn.ids.update(filter(None, [event.get("turn_id")]))
            self._is_in_turn = True
        elif kind in ("task_complete", "turn_aborted"):
            self._turn.has_answer &= kind == "task_complete"
            self._is_in_turn = False
        elif kind == "item_completed":
            self._has_item_events = True
            # A process that outlives its turn is ended by Codex, which says nothing of how it had worked.
            if self._is_in_turn and event.get("turn_id") in (None, *self._turn.ids):
                self._add_completed(event["item"], time)

    def _add_completed(self, item: JsonObject, time: float | None) -> None:
        self.session.subagent_ids += item.get("receiver_thread_ids") or []
        call = _completed_call(item)
        if not call:
            return
        for started in self._turn.calls:
            if started.result == _ONLY_STARTED and started.arguments == call.arguments:
                self._positions[call.id] = self._turn.calls.index(started)
        self._put(call.model_copy(update={"ended_at": time}))

    def _add_item(self, number: int, item: JsonObject, time: float | None) -> None:
        kind = item.get("type")
        if kind == "message" and item["role"] == "user":
            self._add_prompt(number, item, time)
        elif kind == "message" and item["role"] == "assistant":
            self._add_text(content_text(item["content"]), item.get("phase"))
        elif kind in ("function_call", "custom_tool_call", "local_shell_call"):
            self._add_call(item)
        elif kind in ("function_call_output", "custom_tool_call_output", "local_shell_call_output"):
            self._add_output(item["call_id"], content_text(item["output"]), time)

    def _add_prompt(self, number: int, item: JsonObject, time: float | None) -> None:
        parts = item["content"] if isinstance(item["content"], list) else [{"text": item["content"]}]
        texts = [part["text"] for part in parts if part.get("text")]
        if any(map(is_our_note, texts)):
            self._continue_turn()
            return
        typed = [text for text in texts if not _NOT_A_PROMPT.match(text)]
        if texts and not typed:
            return
        if not self._is_in_turn:
            self._start_turn(number, time)
        if self._turn.task is None:
            self._turn.line = number
        self._turn.add_task("\n".join(typed))

    def _continue_turn(self) -> None:
        """Our hook has sent the assistant back. If Codex started a turn for that, it is part of the one before."""
        turns = self.session.turns
        if len(turns) > 1 and not (self._turn.task or self._turn.calls or self._turn.texts):
            started_for_note = turns.pop()
            self._turn.ids |= started_for_note.ids
        self._was_sent_back = True

    def _add_text(self, text: str, phase: object) -> None:
        if not text.strip():
            return
        if self._was_sent_back and self._turn.texts:
            self._turn.texts.pop()  # The correction takes the place of the answer that our hook refused.
        self._was_sent_back = False
        self._turn.texts.append(text)
        self._turn.has_answer = phase != "commentary"

    def _add_call(self, item: JsonObject) -> None:
        self._turn.has_answer = False
        call = read_call(item)
        call_id = call.id
        name = call.name
        arguments = call.arguments
        if name in _SCRIPT_TOOLS and self._has_item_events:
            self._scripts[call_id] = str(arguments.get("input", ""))
            return
        if name == "write_stdin" and str(arguments.get("session_id")) in self._running:
            self._polls[call_id] = self._running[str(arguments["session_id"])]
            if not arguments.get("chars"):
                return

        if name in _SHELL_NAMES:
            name = SHELL
            arguments = {"command": _command_text(arguments.get("cmd") or arguments.get("command"))}
        self._put(AssistantCall(id=call_id, tool=name, arguments=arguments))

    def _add_output(self, call_id: str, output: str, time: float | None) -> None:
        output = _TIMING.sub("", output)
        running = _STILL_RUNNING.search(output[:300])
        if call_id in self._scripts:
            self._add_left_running(call_id, output, time)
        elif running and call_id not in self._polls:
            self._running[running[1]] = call_id
        self._set_result(call_id, output, time)
        if call_id in self._polls and not running:
            self._set_result(self._polls[call_id], output, time)

    def _set_result(self, call_id: str, output: str, time: float | None) -> None:
        if call_id not in self._positions:
            return
        call = self._turn.calls[self._positions[call_id]]
        if call.result is not None and not _STILL_RUNNING.search(call.result[:300]):
            return  # Its event came first.
        self._put(call.model_copy(update={"result": output, "ended_at": time}))
        spawned = jsontext.embedded(output) if call.delegates else None
        if isinstance(spawned, dict) and isinstance(spawned.get("agent_id"), str):
            self.session.subagent_ids.append(spawned["agent_id"])

    def _add_left_running(self, call_id: str, output: str, time: float | None) -> None:
        """A script's command has no event until it ends, and a server never does."""
        if "session_id" not in output:
            return
        ended = [call.arguments for call in self._turn.calls if call.tool == SHELL]
        for number, command in enumerate(commands_in_script(self._scripts[call_id])):
            arguments = {"command": command}
            if arguments not in ended:
                started = AssistantCall(id=f"{call_id}.{number}", tool=SHELL, arguments=arguments, ended_at=time)
                self._put(started.model_copy(update={"result": _ONLY_STARTED}))

    def _put(self, call: AssistantCall) -> None:
        calls = self._turn.calls
        position = self._positions.setdefault(call.id, len(calls))
        calls[position : position + 1] = [call]


def _completed_call(item: JsonObject) -> AssistantCall | None:
    has_failed = item.get("status") != "completed"
    if item["type"] == "CommandExecution":
        code = item["exit_code"] if isinstance(item.get("exit_code"), int) else int(has_failed)
        result = command_result(code, item.get("aggregated_output") or "")
        arguments = {"command": _command_text(item["command"])}
        return AssistantCall(id=item["id"], tool=SHELL, arguments=arguments, result=result, is_error=has_failed)
    if item["type"] == "FileChange":
        headings = [f"*** {change['type'].title()} File: {path}" for path, change in item["changes"].items()]
        patch = {"command": "\n".join(["*** Begin Patch", *headings, "*** End Patch"])}
        result = command_result(int(has_failed), item.get("stdout") or item.get("stderr") or "")
        return AssistantCall(id=item["id"], tool="apply_patch", arguments=patch, result=result, is_error=has_failed)
    if item["type"] == "McpToolCall":
        return AssistantCall(
            id=item["id"],
            tool=f"mcp__{item['server']}__{item['tool']}",
            arguments=as_arguments(item.get("arguments")),
            result=mcp_result_text(item.get("result") or item.get("error")),
            is_error=has_failed,
        ).with_meta(item.get("result"))
    return None


def _command_text(command: Any) -> str:
    """From a line, or from the words that start a shell with one."""
    if not isinstance(command, list):
        return str(command or "")
    if len(command) == 3 and command[1] in ("-c", "-lc"):
        return str(command[2])
    return shlex.join(command)
