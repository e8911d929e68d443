"""What a notice says. It names a call or a run and links to it, and holds none of its arguments, results or answers."""

from dataclasses import dataclass
from datetime import datetime
from urllib.parse import quote

from counterfoil.errors import listed
from counterfoil.util.jsontext import JsonObject

MAX_VALUE_LENGTH = 500

# For each event: its page in the console, and its sentence.
_FORMS = {
    "approval_pending": ("/approvals/{about}", "{client} wants to call {tool}, which waits for approval. {reason}"),
    "outcome_unknown": (
        "/approvals/{about}",
        "It is not known whether {tool} took effect for {client}. Check, and settle it.",
    ),
    "answer_withheld": ("/runs/{about}", "An answer for {client} was withheld."),
    "source_down": ("", "The source {source} is down."),
    "definition_changed": ("/tools?source={about}", "The source {source} has changed these tools: {tools}."),
    "test": ("", "This is a test from counterfoil doctor."),
}
# Chat services read these as mentions, links or markup, and each escapes them differently. Their full-width forms
# look alike, and mean nothing to any.
_FULL_WIDTH = {ord(character): ord(character) + 0xFEE0 for character in "@<>&[]()*`~|/\\"}


@dataclass(frozen=True)
class Message:
    id: str
    """The same for each try, so that a receiver can tell a repeat."""
    text: str
    payload: JsonObject


def write_message(notice_id: str, event: str, about: str, data: JsonObject, time: datetime, issuer: str) -> Message:
    page, sentence = _FORMS[event]
    link = f"{issuer}/console{page.format(about=quote(about, safe=''))}"
    values = {"reason": ""} | {name: _as_plain_text(value) for name, value in data.items()}
    text = f"{sentence.format(**values).strip()}\n{link}"
    # Incoming webhooks of Slack, Mattermost and Google Chat show `text`.
    payload = {"type": event, "timestamp": time.isoformat(), "text": text, "data": data | {"link": link}}
    return Message(notice_id, text, payload)


def _as_plain_text(value: str | list[str]) -> str:
    text = listed(value) if isinstance(value, list) else value
    one_line = "".join(character if character.isprintable() else " " for character in text[:MAX_VALUE_LENGTH])
    return one_line.translate(_FULL_WIDTH)
