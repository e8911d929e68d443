"""The messages that the model gets."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from counterfoil.calls.result import CallResult
from counterfoil.chat.checkpoint import Round, Step
from counterfoil.outcomes.gateway_errors import error_text
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import text_of


def messages_for(sent: Sequence[Any], hidden: Mapping[int, Sequence[Round]], rounds: Sequence[Round]) -> list[Any]:
    messages: list[Any] = []
    for index, message in enumerate(sent):
        if index in hidden:
            *before, handed = hidden[index]
            messages += [told for past in before for told in _as_messages(past)]
            messages.append(_with_echoes(message, handed))
        else:
            messages.append(message)
    return messages + [told for past in rounds for told in _as_messages(past)]


def tool_call(step: Step) -> JsonObject:
    """Broken arguments go back as {}, since many servers refuse a history that they cannot parse."""
    function = {"name": step.tool, "arguments": jsontext.dumps(step.arguments)}
    return {"id": step.id, "type": "function", "function": function, **step.echo}


def result_text(called: CallResult) -> str:
    """A call's result as a tool's message."""
    result = called.output
    text = text_of(result)
    if not text and result.get("structuredContent") is not None:
        text = jsontext.dumps(result["structuredContent"])
    media = [f"[{block['type']} not shown]" for block in result["content"] if block["type"] in ("image", "audio")]
    text = "\n".join(filter(None, [text, *media])) or "(no output)"
    if called.error:
        ours = error_text(called.error.code, called.error.message)
        return text if text.startswith(ours) else f"{ours}\nThe source said: {text}"
    return f"Error: {text}" if result["isError"] else text


def with_cache_mark(messages: Sequence[Any]) -> list[Any]:
    """On the last user message, so that all before it is cached for the rounds and turns that follow."""
    marked = list(messages)
    for index, message in reversed(list(enumerate(messages))):
        if isinstance(message, dict) and message.get("role") == "user":
            content = message.get("content")
            parts = [{"type": "text", "text": content}] if content and isinstance(content, str) else content
            if parts and isinstance(parts, list) and isinstance(parts[-1], dict):
                last = {"cache_control": {"type": "ephemeral"}} | parts[-1]
                marked[index] = message | {"content": [*parts[:-1], last]}
            break
    return marked


def _as_messages(past: Round) -> Iterator[JsonObject]:
    text = past.text if past.text.strip() else None if past.steps else "(no answer)"
    content = [*past.thinking, *[{"type": "text", "text": text}] * bool(text)] if past.thinking else text
    calls = {"tool_calls": [tool_call(step) for step in past.steps]} if past.steps else {}
    yield {"role": "assistant", "content": content, **past.echo, **calls}
    for step in past.steps:
        yield {"role": "tool", "tool_call_id": step.id, "content": step.result}
    if past.note:  # many templates refuse a system message that is not the first
        yield {"role": "user", "content": past.note}


def _with_echoes(message: JsonObject, handed: Round) -> JsonObject:
    """Clients drop the reasoning and signatures that they do not know, and providers then refuse the request."""
    echoes = {step.id: step.echo for step in handed.steps}
    calls = [echoes.get(call.get("id"), {}) | call for call in message["tool_calls"]]
    return message | {key: value for key, value in handed.echo.items() if not message.get(key)} | {"tool_calls": calls}
