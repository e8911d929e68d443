"""Between OpenAI's format and a Hugging Face tokenizer: the prompt going in, and the text coming out."""

import json
from collections.abc import Callable, Collection
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from counterfoil.catalog.schemas import properties, required
from counterfoil.chat import tool_choice
from counterfoil.chat.output import ModelError
from counterfoil.chat.text_values import arguments_of
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import explain


class Sampling(BaseModel):
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: str | list[str] | None = None
    n: int | None = Field(default=None, ge=1, le=1)

    @classmethod
    def read(cls, request: JsonObject) -> Self:
        try:
            return cls.model_validate(request)
        except ValidationError as error:
            raise ModelError("invalid_request", explain(error), 400) from None

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))

    def for_generate(self) -> JsonObject:
        """What is not given is left to the model's own settings."""
        if self.temperature == 0:
            return {"do_sample": False}
        given = self.model_dump(include={"temperature", "top_p"}, exclude_none=True)
        return given and given | {"do_sample": True}


def render(tokenizer: Any, template: str | None, request: JsonObject) -> tuple[str, str]:
    """The prompt, and the start of the reply where a call is forced."""
    choice = request.get("tool_choice")
    tools = request.get("tools") or None
    if tools and tool_choice.is_list(choice):  # a template has no other way to say which are allowed
        tools = [tool for tool in tools if tool_choice.permits(choice, tool_choice.function_name(tool) or "")] or None
    if not (template or tokenizer.chat_template):
        raise ModelError("invalid_template", "This model has no chat template. Give one as [model] chat_template.", 400)

    def apply(tools: Any) -> str:
        try:
            messages = [_for_template(message) for message in request["messages"]]
            options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
            return str(tokenizer.apply_chat_template(messages, tools=tools, **options))
        except Exception as error:  # a template can raise anything
            raise ModelError("invalid_template", f"The chat template refuses these messages: {error}", 400) from None

    prompt = apply(tools)
    if tools and prompt == apply(None):
        raise ModelError(
            "template_ignores_tools",
            "This model's chat template ignores tools, so the model would never see them. "
            "Choose a model that was trained to call tools, or give [model] chat_template a file that shows them.",
            400,
        )
    return prompt, _opening(prompt, choice, tools or [])


def _opening(prompt: str, choice: Any, tools: list[JsonObject]) -> str:
    """A call is forced by starting it, in the format that the template has taught."""
    name = tool_choice.function_name(choice)
    if not tool_choice.requires_a_call(choice) or prompt.rstrip().endswith("<think>"):
        return ""
    if "<function=" in prompt:
        return f"<tool_call>\n<function={name}>\n" if name else "<tool_call>\n<function="
    if "<tool_call>" in prompt and name:
        return f'<tool_call>\n{{"name": {json.dumps(name)}, "arguments":{_first_argument(name, tools)}'
    if "<tool_call>" in prompt:
        return '<tool_call>\n{"name": "'
    return "[TOOL_CALLS]" if "[AVAILABLE_TOOLS]" in prompt else ""


def _first_argument(name: str, tools: list[JsonObject]) -> str:
    schemas = [
        tool["function"].get("parameters") or {} for tool in tools if tool.get("function", {}).get("name") == name
    ]
    for key in required(schemas[0]) if schemas else ():
        declared = properties(schemas[0]).get(key)
        quote = ' "' if isinstance(declared, dict) and declared.get("type") == "string" else ""
        return f" {{{json.dumps(key)}:{quote}"
    return ""


def _for_template(message: JsonObject) -> JsonObject:
    """Templates want text for content, and objects for arguments."""
    content = message.get("content") or ""
    if isinstance(content, list):
        if any(part.get("type") != "text" for part in content):
            raise ValueError("a local model takes only text")
        content = "\n".join(part["text"] for part in content)
    calls = [
        call | {"function": call["function"] | {"arguments": arguments_of(call["function"].get("arguments")) or {}}}
        for call in message.get("tool_calls") or ()
    ]
    role = "system" if message["role"] == "developer" else message["role"]
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    return plain | {"role": role, "content": content} | ({"tool_calls": calls} if calls else {})


class Decoder:
    """Turns tokens into text as they come. Special tokens stay, since call markers are among them."""

    def __init__(
        self, tokenizer: Any, end_ids: Collection[int], stops: list[str], emit: Callable[[str], object]
    ) -> None:
        self.count = 0
        self.has_ended = False
        self._tokenizer, self._end_ids, self._stops, self._emit = tokenizer, end_ids, stops, emit
        self._context: list[int] = []  # a token's leading space depends on the one before it
        self._pending: list[int] = []
        self._held = ""

    def add(self, token: int) -> None:
        self.count += 1
        if token in self._end_ids:
            self.has_ended = True
            return
        self._pending.append(token)
        before, after = self._tokenizer.decode(self._context), self._tokenizer.decode(self._context + self._pending)
        if after.endswith("\ufffd") and len(self._pending) < 8:  # part of a character
            return
        self._held += after[len(before) :]
        self._context, self._pending = self._pending, []
        if ends := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            self._held, self.has_ended = self._held[: min(ends)], True
        self._release(len(self._held) - max(map(len, self._stops), default=1) + 1)

    def flush(self) -> None:
        self._release(len(self._held))

    def _release(self, length: int) -> None:
        if length > 0:
            self._emit(self._held[:length])
            self._held = self._held[length:]
