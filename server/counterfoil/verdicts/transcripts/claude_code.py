"""Reads the lines of a Claude Code transcript into turns. Lines of any other type are ignored."""

import re
from collections.abc import Iterable

from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.anthropic import blocks_of
from counterfoil.verdicts.transcripts.sessions import (
    AssistantCall,
    SavedSession,
    Turn,
    as_arguments,
    command_result,
    content_text,
    is_our_note,
    seconds_of,
)

SHELLS = ("Bash", "PowerShell")

_REMINDER = re.compile(r"<(system-reminder|ide_\w+)>.*?(?:</\1>|\Z)", re.DOTALL)
_NOT_A_PROMPT = re.compile(r"<(?:local-command-|bash-|user-memory-input)|\w*Stop hook feedback:")
_INTERRUPTION = "[Request interrupted by user"
_TAG = re.compile(r"<([a-z-]+)>([^<]*)</\1>")


def is_line(value: JsonObject) -> bool:
    is_message = value.get("type") in ("user", "assistant") and isinstance(value.get("message"), dict)
    return is_message or ("type" in value and "sessionId" in value and "messages" not in value)


def is_notification(prompt: str) -> bool:
    """Claude Code writes this prompt itself, when a command or a subagent ends in the background."""
    return prompt.lstrip().startswith("<task-notification>")


def ended_in_background(notification: str, calls: Iterable[AssistantCall]) -> AssistantCall | None:
    """The command that a notification is about, once more, with how it ended."""
    tags = dict(_TAG.findall(notification))
    started = next((call for call in calls if call.id == tags.get("tool-use-id") and call.tool in SHELLS), None)
    if not started or tags.get("status") not in ("completed", "failed"):
        return None
    arguments = {name: value for name, value in started.arguments.items() if name != "run_in_background"}
    is_error = tags["status"] == "failed"
    result = command_result(int(is_error), tags.get("summary", ""))
    return AssistantCall(id=f"{started.id}.ended", tool=started.tool, arguments=arguments, result=result)


class Reader:
    """Give it each line in the file's order. A branch that the user went back from did happen, so it is read too."""

    def __init__(self) -> None:
        self.session = SavedSession()
        self._seen: set[str] = set()
        self._places: dict[str, tuple[Turn, int]] = {}
        """Where each call is, by its id."""
        self._last_message_id: object = None
        self._was_sent_back = False

    def add(self, number: int, line: JsonObject) -> None:
        if line.get("type") not in ("user", "assistant", "attachment") or self._is_repeat(line):
            return
        is_side_chain = bool(line.get("isSidechain"))
        if not self.session.turns:
            self.session.is_subagent = is_side_chain
        by_subagent = is_side_chain and not self.session.is_subagent
        self.session.shows_subagents |= by_subagent

        if line["type"] == "assistant":
            self._add_reply(number, line, by_subagent)
        elif line["type"] == "user":
            self._add_user_line(number, line, by_subagent)
        elif line["attachment"].get("type") == "queued_command" and not by_subagent:
            self._add_to_turn(self._turn(number), content_text(line["attachment"].get("prompt")))

    def _is_repeat(self, line: JsonObject) -> bool:
        """Resuming and compacting can write a line again."""
        uuid = line.get("uuid")
        if uuid in self._seen:
            return True
        if uuid:
            self._seen.add(uuid)
        return False

    def _turn(self, number: int) -> Turn:
        if not self.session.turns:
            self.session.turns.append(Turn(line=number))
        return self.session.turns[-1]

    def _add_reply(self, number: int, line: JsonObject, by_subagent: bool) -> None:
        message = line["message"]
        if line.get("isApiErrorMessage") or message.get("model") == "<synthetic>":
            return
        turn = self._turn(number)
        for block in blocks_of(message["content"], "content"):
            if block["type"] == "tool_use":
                call = AssistantCall(id=block["id"], tool=block["name"], arguments=as_arguments(block.get("input")))
                self._places[call.id] = (turn, len(turn.calls))
                turn.calls.append(call)
                turn.has_answer = turn.has_answer and by_subagent
            elif block["type"] == "text" and block["text"].strip() and not by_subagent:
                self._add_text(turn, block["text"], message.get("id"))
                turn.has_answer = message.get("stop_reason") != "tool_use"

    def _add_text(self, turn: Turn, text: str, message_id: object) -> None:
        if self._was_sent_back and turn.texts:
            turn.texts.pop()  # The correction takes the place of the answer that our hook refused.
        elif turn.has_answer and message_id and message_id == self._last_message_id:
            text = f"{turn.texts.pop()}\n{text}"  # Each block of a message has a line of its own.
        turn.texts.append(text)
        self._was_sent_back = False
        self._last_message_id = message_id

    def _add_user_line(self, number: int, line: JsonObject, by_subagent: bool) -> None:
        blocks = blocks_of(line["message"]["content"], "content")
        results = [block for block in blocks if block["type"] == "tool_result"]
        for result in results:
            self._add_result(result, line)
        if results or by_subagent or line.get("isCompactSummary"):
            return

        text = "\n".join(block["text"] for block in blocks if block["type"] == "text")
        if is_our_note(text):
            self._was_sent_back = True
        elif text.startswith(_INTERRUPTION):
            self._turn(number).has_answer = False
        elif not line.get("isMeta"):
            self._start_turn(number, line, text)

    def _start_turn(self, number: int, line: JsonObject, text: str) -> None:
        prompt = _REMINDER.sub("", text).strip()
        if _NOT_A_PROMPT.match(prompt) or (text and not prompt):
            return
        turn = Turn(line=number, started_at=seconds_of(line.get("timestamp")))
        if line.get("promptId"):
            turn.ids.add(line["promptId"])
        self._add_to_turn(turn, prompt)
        self.session.turns.append(turn)
        self._was_sent_back = False

    def _add_to_turn(self, turn: Turn, prompt: str) -> None:
        if is_notification(prompt):
            ended = ended_in_background(prompt, (call for each in self.session.turns for call in each.calls))
            turn.calls += [ended] if ended else []
        elif prompt.startswith("<command-"):
            tags = dict(_TAG.findall(prompt))
            turn.add_task(f"{tags.get('command-name', '')} {tags.get('command-args', '')}".strip())
        else:
            turn.add_task(prompt)

    def _add_result(self, block: JsonObject, line: JsonObject) -> None:
        place = self._places.pop(block["tool_use_id"], None)
        if not place:
            return
        turn, index = place
        call = turn.calls[index]
        details = line.get("toolUseResult")
        details = details if isinstance(details, dict) else {}
        is_error = bool(block.get("is_error"))

        result: str | None = content_text(block.get("content"))
        if details.get("interrupted"):
            result = None
        elif call.tool in SHELLS and not is_error and not str(result).startswith("Exit code"):
            result = command_result(0, str(result))  # Any other code would have made it an error.
        update = {"result": result, "is_error": is_error, "ended_at": seconds_of(line.get("timestamp"))}
        turn.calls[index] = call.model_copy(update=update).with_meta(line.get("mcpMeta"))

        turn.awaits_background |= call.runs_in_background or is_left_running(details)
        if isinstance(details.get("agentId"), str):
            self.session.subagent_ids.append(details["agentId"])


def is_left_running(details: JsonObject) -> bool:
    """`details` is a built-in tool's result, as a hook gets it and as a line's `toolUseResult` keeps it."""
    return bool(details.get("backgroundTaskId")) or details.get("status") == "async_launched"
