"""Builds one choice of a reply from its streamed chunks."""

import re
from collections.abc import Iterator
from typing import Any

from counterfoil.chat.fragments import CallFragments, merge_delta, whole_characters
from counterfoil.chat.output import ModelError, Output, malformed, only_reasoning, truncated
from counterfoil.chat.text_calls import TextReader
from counterfoil.errors import Problem
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

REASONING = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks", "extra_content")
_FINISHED = frozenset(
    "stop tool_calls tool_call tool_use function_call end_turn eos eos_token stop_sequence complete".split()
)
_BROKEN_OFF = frozenset("error abort aborted cancelled insufficient_system_resource network_error".split())
# Gemini's and Bedrock's reasons for a call that the provider could not read, and has left out of the reply.
_CALL_DROPPED = re.compile(r"malformed|unexpected_tool_call|too_many_tool_calls", re.IGNORECASE)
_ENDS_IN_CALLS = frozenset("tool_calls tool_call tool_use function_call".split())


def _call_was_dropped(choice: JsonObject) -> bool:
    """A relay such as OpenRouter keeps the provider's own reason beside a standard one."""
    return bool(_CALL_DROPPED.search(f"{choice.get('finish_reason')} {choice.get('native_finish_reason')}"))


def choices_in(chunk: JsonObject) -> list[JsonObject]:
    """Raises for a failure that a provider reports after its 200."""
    listed = chunk.get("choices")
    choices = [choice for choice in listed if isinstance(choice, dict)] if isinstance(listed, list) else []
    failed = [
        choice.get("error") or choice["finish_reason"]
        for choice in choices
        if str(choice.get("finish_reason")).lower() in _BROKEN_OFF
    ]
    for error in filter(None, [chunk.get("error"), chunk.get("object") == "error" and chunk, *failed]):
        raise ModelError("provider_error", f"The model failed in the middle of its reply: {message_in(error)}")
    return choices


def message_in(error: Any) -> str:
    """Wherever a provider has put it."""
    while isinstance(error, dict | list) and error:
        inner = (
            error[0] if isinstance(error, list) else error.get("error") or error.get("message") or error.get("detail")
        )
        error = inner or jsontext.dumps(error)
    return str(error)[:1000]


def incomplete() -> ModelError:
    return ModelError("incomplete_stream", "The model's reply ended before it was finished.")


class Assembler:
    def __init__(self, reader: TextReader | None = None) -> None:
        self.finish_reason: str | None = None
        self._reader = reader
        self._fragments = CallFragments()
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._thinking: JsonObject = {}
        self._fields: JsonObject = {}
        self._about: JsonObject = {}

    def add(self, choice: JsonObject) -> JsonObject:
        """Returns the part of it that a reader may see now, as a delta."""
        delta = choice["delta"] if isinstance(choice.get("delta"), dict) else {}
        self.finish_reason = str(choice.get("finish_reason") or "") or self.finish_reason
        listed = delta.get("tool_calls")
        for fragment in listed if isinstance(listed, list) else ():
            if isinstance(fragment, dict):
                self._fragments.add(fragment)
        merge_delta(self._fields, {k: v for k, v in delta.items() if k not in ("role", "content", "tool_calls")})
        merge_delta(self._about, {k: v for k, v in choice.items() if k not in ("index", "delta", "finish_reason")})
        written = "".join(self._text_in(delta.get("content")))
        shown = self._keep(*self._reader.feed(written) if self._reader else (written, ""))
        return {key: delta[key] for key in REASONING[:2] if delta.get(key)} | shown

    def close(self) -> JsonObject:
        if not self.finish_reason:
            raise incomplete()
        return self._keep(*self._reader.close()) if self._reader else {}

    def output(self) -> Output:
        assert self._reader
        assert self.finish_reason
        # A server with a parser of its own may leave the markup in the text as well.
        calls = self._fragments.calls()
        fault = None if calls else self._reader.fault
        calls = calls or self._reader.calls
        echo = {key: self._fields[key] for key in REASONING if key in self._fields}
        if reasoning := "".join(self._reasoning).strip():
            echo.setdefault("reasoning_content", reasoning)
        # A call cut just after its name can look whole, so the finish reason decides.
        fault = truncated() if (calls or fault) and self.finish_reason.lower() not in _FINISHED else fault
        text = _whole("".join(self._text) or str(self._fields.get("refusal") or ""))
        thinking = self._thinking.get("parts", [])
        if _call_was_dropped(self._about | {"finish_reason": self.finish_reason}):
            fault = malformed()
        elif not (calls or fault or text.strip()):
            fault = self._why_empty(has_reasoning=bool(thinking) or any(echo.get(key) for key in REASONING[:2]))
        return Output(text, calls, self.finish_reason, jsontext.map_strings(echo, _whole), thinking, fault)

    def choice(self, index: int) -> JsonObject:
        """As the provider would have sent it unstreamed."""
        calls, text = self._fragments.written(), _whole("".join(self._text))
        message: JsonObject = {
            "role": "assistant",
            "content": text or (None if calls or self._fields.get("refusal") else ""),
        }
        message |= self._fields | ({"tool_calls": calls} if calls else {})
        return {"index": index, "message": message, "finish_reason": self.finish_reason, **self._about}

    def _why_empty(self, *, has_reasoning: bool) -> Problem | None:
        """For a reply with no text and no call. One that hit a limit or a filter says so in its finish reason."""
        reason = str(self.finish_reason).lower()
        if reason in _ENDS_IN_CALLS:
            return malformed()
        if reason in _FINISHED and has_reasoning:
            return only_reasoning()
        return None

    def _keep(self, text: str, reasoning: str) -> JsonObject:
        self._text.append(text)
        self._reasoning.append(reasoning)
        return {key: value for key, value in (("reasoning_content", reasoning), ("content", text)) if value}

    def _text_in(self, content: Any) -> Iterator[str]:
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, dict) and part.get("type") == "thinking":
                merge_delta(self._thinking, {"parts": [part]})
            elif isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
                yield text


def _whole(text: str) -> str:
    return jsontext.scrub_text(whole_characters(text))
