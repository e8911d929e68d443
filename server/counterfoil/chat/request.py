"""Reads a chat completion request. Fields that are not ours go to the model as they are."""

from dataclasses import dataclass
from typing import Any

from counterfoil.chat import tool_choice
from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.terms import Terms

_OURS = ("counterfoil", "messages", "tools", "tool_choice", "stream", "stream_options")
_LONGEST_LABEL = 255


class ChatOptions(Terms):
    """The request's `counterfoil` field."""

    tools: list[str] | None = None
    """Globs over the gateway's tools. By default, `[model] tools`."""
    show_calls: bool = False
    """Report each call that the gateway makes, with its receipt."""


@dataclass(frozen=True)
class ChatRequest:
    body: JsonObject
    options: ChatOptions
    subject: str
    key: str | None

    @property
    def messages(self) -> list[Any]:
        messages: list[Any] = self.body["messages"]
        return messages

    @property
    def tools(self) -> list[Any]:
        return self.body.get("tools") or []

    @property
    def has_provider_tools(self) -> bool:
        """Such as a search that the model's server runs, whose results the gateway never sees."""
        is_listed = any(isinstance(tool, dict) and tool.get("type", "function") != "function" for tool in self.tools)
        return is_listed or any(name in self.body for name in ("web_search_options", "data_sources", "documents"))

    @property
    def streams(self) -> bool:
        return bool(self.body.get("stream"))

    @property
    def wants_usage(self) -> bool:
        return not self.streams or bool((self.body.get("stream_options") or {}).get("include_usage"))

    @property
    def substance(self) -> JsonObject:
        """What makes two requests the same one."""
        return {name: value for name, value in self.body.items() if name not in ("stream", "stream_options")}

    def for_model(self, messages: list[Any], default_model: str | None) -> JsonObject:
        body = {name: value for name, value in self.body.items() if name not in _OURS}
        options = (self.body.get("stream_options") or {}) | ({"include_usage": True} if self.wants_usage else {})
        body |= {"messages": messages, "stream": True} | ({"stream_options": options} if options else {})
        return body | ({"model": default_model} if default_model and not body.get("model") else {})


def read_request(body: JsonObject, key: str | None, subject: str | None) -> ChatRequest:
    kinds = {"messages": list, "tools": list, "model": str, "user": str, "stream": bool, "stream_options": dict}
    words = {list: "a list", str: "a string", bool: "true or false", dict: "an object"}
    for name, kind in (kinds | {"counterfoil": dict}).items():
        if body.get(name) is not None and not isinstance(body[name], kind):
            raise invalid(f"{name} must be {words[kind]}.")
    if not body.get("messages"):
        raise invalid("messages must be a list of at least one message.")
    if body.get("functions") or body.get("function_call"):
        raise invalid("functions and function_call cannot be guarded. Use tools and tool_choice.")
    tool_choice.check(body.get("tool_choice"))
    try:
        given = {name: value for name, value in (body.get("counterfoil") or {}).items() if value is not None}
        options = ChatOptions.parse(given, "invalid_request")
    except Problem as problem:
        raise invalid(f"counterfoil: {problem.message}") from None
    subject = body.get("user") or subject or ""
    for name, label in (("user", subject), ("Idempotency-Key", key or "")):
        if len(label) > _LONGEST_LABEL or not label.isprintable():
            raise invalid(f"{name} must be up to {_LONGEST_LABEL} printable characters.")
    return ChatRequest(body, options, subject, key or None)


def invalid(message: str) -> Problem:
    return Problem("invalid_request", message)
