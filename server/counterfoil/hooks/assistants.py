"""What differs between the assistants' hooks: the events' names, the replies and the settings. It imports little."""

from typing import Any, Literal, NamedTuple

Kind = Literal["prompt", "call", "answer", "stop"]

EVENT_TIMEOUT_SECONDS = 10
STOP_TIMEOUT_SECONDS = 30


class Assistant(NamedTuple):
    name: str
    events: dict[str, Kind]
    """The events that the hook needs, by the assistant's names. It ignores any other."""
    settings_file: str

    def session_of(self, event: dict[str, Any]) -> str | None:
        session = event.get("conversation_id") or event.get("session_id")
        return session if isinstance(session, str) else None

    def carry_on(self, kind: Kind | None) -> dict[str, Any]:
        """The reply that changes nothing."""
        if self.name == "cursor" and kind == "prompt":
            return {"continue": True}
        return {}

    def send_back(self, note: str) -> dict[str, Any]:
        if self.name == "cursor":
            return {"followup_message": note}
        return {"decision": "deny" if self.name == "gemini" else "block", "reason": note}

    def tell_user(self, message: str) -> dict[str, Any]:
        """The turn ends all the same."""
        return {"user_message" if self.name == "cursor" else "systemMessage": message}

    def settings(self, command: str) -> dict[str, Any]:
        if self.name == "cursor":
            hooks = {name: [{"command": command, "timeout": self._timeout(kind)}] for name, kind in self.events.items()}
            return {"version": 1, "hooks": hooks}
        return {"hooks": {name: [self._group(command, kind)] for name, kind in self.events.items()}}

    def _group(self, command: str, kind: Kind) -> dict[str, Any]:
        """With no `matcher`, it runs for every tool."""
        return {"hooks": [{"type": "command", "command": command, "timeout": self._timeout(kind)}]}

    def _timeout(self, kind: Kind) -> int:
        seconds = STOP_TIMEOUT_SECONDS if kind == "stop" else EVENT_TIMEOUT_SECONDS
        return seconds * 1000 if self.name == "gemini" else seconds


_ALL = (
    Assistant(
        "claude-code",
        {"UserPromptSubmit": "prompt", "PostToolUse": "call", "PostToolUseFailure": "call", "Stop": "stop"},
        ".claude/settings.local.json in your project, or ~/.claude/settings.json",
    ),
    Assistant(
        "codex",
        {"UserPromptSubmit": "prompt", "PostToolUse": "call", "Stop": "stop"},
        ".codex/hooks.json in your project, or ~/.codex/hooks.json",
    ),
    Assistant(
        "gemini",
        {"BeforeAgent": "prompt", "AfterTool": "call", "AfterAgent": "stop"},
        ".gemini/settings.json in your project, or ~/.gemini/settings.json",
    ),
    Assistant(
        "cursor",
        {
            "beforeSubmitPrompt": "prompt",
            "postToolUse": "call",
            "postToolUseFailure": "call",
            "afterShellExecution": "call",
            "afterMCPExecution": "call",
            "afterFileEdit": "call",
            "afterAgentResponse": "answer",
            "stop": "stop",
        },
        ".cursor/hooks.json in your project, or ~/.cursor/hooks.json",
    ),
)
ASSISTANTS = {assistant.name: assistant for assistant in _ALL}
