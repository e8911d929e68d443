"""Reads a Chat Completions request, and writes it for the model."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

from counterfoil.chat.dialects.base import Keep, Prompt, Send
from counterfoil.chat.dialects.chat_completions.reply import ChunkEncoder, CompletionWriter, wants_usage, write_call
from counterfoil.chat.dialects.chat_completions.stream import ChunkReader, as_chunks, forward_chunks
from counterfoil.chat.dialects.tool_schemas import fit_schema
from counterfoil.chat.dialects.wire import NO_ANSWER, check_fields, object_at, openai_error, read_subject, without
from counterfoil.chat.events import ModelRequest
from counterfoil.chat.request import ChatRequest, HttpFields, ToolChoice, read_options
from counterfoil.chat.state import Round
from counterfoil.chat.text_calls.reader import TextReader
from counterfoil.config.model import ModelApi, ModelConfig
from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.chat_completions import read_function, read_messages
from counterfoil.verdicts.transcripts.messages import Message, ToolDefinition, invalid

_FIELD_TYPES = {"messages": list, "user": str, "safety_identifier": str, "stream_options": dict}
_STREAM_FIELDS = ("stream", "stream_options")
_REWRITTEN_FIELDS = ("counterfoil", "messages", "tools", "tool_choice", *_STREAM_FIELDS)
_PROVIDER_TOOL_FIELDS = ("web_search_options", "data_sources", "documents")

_FUNCTION_EXAMPLE = '{"type": "function", "function": {"name": ...}}'
_ALLOWED_TOOLS_EXAMPLE = (
    f'{{"type": "allowed_tools", "allowed_tools": {{"mode": "auto" or "required", "tools": [{_FUNCTION_EXAMPLE}]}}}}'
)


class ChatCompletions:
    """Implements `Dialect`."""

    api: ModelApi = "chat_completions"

    def read_request(self, body: JsonObject, http: HttpFields) -> ChatRequest:
        _check_fields(body)
        tool_choice = read_tool_choice(body.get("tool_choice"))
        options = read_options(body.get("counterfoil"))
        subject = read_subject(http, body.get("user"), body.get("safety_identifier"))

        why_unguardable = None
        if body.get("n") not in (None, 1):
            why_unguardable = (
                "n must be 1 where there are tools, calls or a contract: each choice would make its own calls."
            )
        return ChatRequest(
            body=body,
            http=http,
            identity=without(body, _STREAM_FIELDS),
            options=options,
            subject=subject,
            model=body.get("model") or "",
            streams=bool(body.get("stream")),
            tools=_read_tools(body.get("tools") or []),
            tool_choice=tool_choice,
            has_provider_tools=_has_provider_tools(body),
            wants_json=object_at(body, "response_format").get("type") in ("json_object", "json_schema"),
            listed_tools=len(body.get("tools") or []),
            why_unguardable=why_unguardable,
        )

    def read_messages(self, request: ChatRequest) -> list[Message]:
        return read_messages(request.body["messages"])

    def write_model_request(self, request: ChatRequest, prompt: Prompt | None, config: ModelConfig) -> ModelRequest:
        sent = request.body
        body = without(sent, _REWRITTEN_FIELDS)
        messages = _write_messages(sent["messages"], prompt) if prompt else sent["messages"]
        body["messages"] = _with_cache_mark(messages) if config.prompt_cache else messages
        if config.name and not request.model:
            body["model"] = config.name

        body["stream"] = True
        stream_options = dict(sent.get("stream_options") or {})
        if wants_usage(request):
            stream_options["include_usage"] = True
        if stream_options:
            body["stream_options"] = stream_options

        tools = list(sent.get("tools") or [])
        tool_choice = sent.get("tool_choice")
        if prompt:
            tools += [_write_tool(name, tool) for name, tool in prompt.tools.items()]
            tool_choice = prompt.tool_choice
        if tools:
            body["tools"] = tools
        if tools and tool_choice:
            body["tool_choice"] = tool_choice
        if prompt and not tools:
            body.pop("parallel_tool_calls", None)  # Servers refuse it in a request with no tools.

        # A server that refuses `stream_options` sends usage without being asked, or never.
        return ModelRequest("chat/completions", body, as_chunks, optional_fields=("stream_options",))

    def write_tool_choice(self, request: ChatRequest, choice: ToolChoice) -> Any:
        sent: Any = request.body.get("tool_choice")
        if choice == request.tool_choice:
            return sent
        if choice.tool:
            return {"type": "function", "function": {"name": choice.tool}}
        if choice.allowed is not None:  # The client's own list is kept, since it may name the provider's tools too.
            return sent | {"allowed_tools": sent["allowed_tools"] | {"mode": choice.mode}}
        return choice.mode

    def new_stream_reader(self, text_reader: TextReader) -> ChunkReader:
        return ChunkReader(text_reader)

    def new_reply_writer(self, request: ChatRequest, model: str, send: Send) -> CompletionWriter:
        return CompletionWriter(request, model, send)

    async def forward(
        self, request: ChatRequest, chunks: AsyncIterator[JsonObject], send: Send, keep: Keep
    ) -> JsonObject | None:
        completion = await forward_chunks(chunks, send if request.streams else None)
        return None if request.streams else completion

    def write_error(self, problem: Problem, status: int) -> JsonObject:
        return openai_error(problem, status)

    def new_event_encoder(self) -> ChunkEncoder:
        return ChunkEncoder()


def write_model(listed: JsonObject) -> JsonObject:
    """An entry of `/v1/models`, with the fields that OpenAI's clients require."""
    return {"object": "model", "created": 0, "owned_by": "counterfoil"} | listed


def read_tool_choice(sent: Any) -> ToolChoice:
    """Refuses a limit on the tools that cannot be read, since it could not be enforced."""
    if sent is None:
        return ToolChoice()
    if sent in ("auto", "none", "required"):
        return ToolChoice(sent)
    if isinstance(sent, str):
        return ToolChoice("other")
    if not isinstance(sent, dict):
        raise invalid("tool_choice must be a string or an object.")

    if sent.get("type") == "allowed_tools":
        allowed: Any = sent.get("allowed_tools")
        if not _is_list_of_allowed_tools(allowed):
            raise invalid(f"tool_choice: write it like {_ALLOWED_TOOLS_EXAMPLE}.")
        names = map(function_name, allowed["tools"])
        return ToolChoice(allowed["mode"], allowed=tuple(name for name in names if name))

    name = function_name(sent)
    if name:
        return ToolChoice("required", tool=name)
    if sent.get("type") == "function":
        raise invalid(f"tool_choice: write it like {_FUNCTION_EXAMPLE}.")
    return ToolChoice("other")


def function_name(tool: Any) -> str:
    """The name in `{"function": {"name": ...}}`, or in a custom tool's `custom`. Empty if there is none."""
    function = tool.get("custom" if _type_of(tool) == "custom" else "function") if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else ""


def _check_fields(body: JsonObject) -> None:
    check_fields(body, _FIELD_TYPES)
    if not body.get("messages"):
        raise invalid("messages must be a list of at least one message.")
    if body.get("functions") or body.get("function_call"):
        raise invalid("functions and function_call cannot be guarded. Use tools and tool_choice.")


def _read_tools(listed: Sequence[Any]) -> dict[str, ToolDefinition]:
    tools: dict[str, ToolDefinition] = {}
    for index, tool in enumerate(listed):
        if _type_of(tool) not in ("function", "custom"):
            continue
        name = function_name(tool)
        if not name:
            raise invalid(f"tools.{index}: write a tool like {_FUNCTION_EXAMPLE}.")
        definition = tool[_type_of(tool)]
        if not isinstance(definition.get("parameters"), dict | None):
            raise invalid(f"tools.{index}.function.parameters must be a JSON Schema object.")
        if name in tools:
            raise invalid(f"tools.{index}: there are two tools named {name[:100]!a}.")
        tools[name] = read_function(definition)
    return tools


def _type_of(tool: Any) -> Any:
    """Any type but `function` and `custom` is a tool that the provider runs itself."""
    return tool.get("type", "function") if isinstance(tool, dict) else "function"


def _has_provider_tools(body: JsonObject) -> bool:
    is_listed = any(_type_of(tool) not in ("function", "custom") for tool in body.get("tools") or [])
    return is_listed or any(name in body for name in _PROVIDER_TOOL_FIELDS)


def _is_list_of_allowed_tools(allowed: Any) -> bool:
    if not isinstance(allowed, dict) or allowed.get("mode") not in ("auto", "required"):
        return False
    tools = allowed.get("tools")
    if not isinstance(tools, list):
        return False
    return all(function_name(tool) for tool in tools if _type_of(tool) == "function")


def _write_tool(name: str, tool: ToolDefinition) -> JsonObject:
    parameters = fit_schema(tool.schema)
    return {"type": "function", "function": {"name": name, "description": tool.description, "parameters": parameters}}


def _write_messages(sent: Sequence[Any], prompt: Prompt) -> list[Any]:
    """The client's messages, with the gateway's calls of this turn put back, and then this request's rounds."""
    messages: list[Any] = []
    for position, message in enumerate(sent):
        if position not in prompt.hidden_rounds:
            messages.append(message)
            continue
        *before, own = prompt.hidden_rounds[position]
        for round_ in before:
            if position > prompt.turn_start and any(step.call or step.is_search for step in round_.steps):
                messages += _write_round(round_)
        messages.append(_as_provider_sent_it(message, own))
    for round_ in prompt.rounds:
        messages += _write_round(round_)
    return messages


def _write_round(round_: Round) -> list[JsonObject]:
    assistant = {"role": "assistant", "content": _write_content(round_), **round_.echo}
    if round_.steps:
        assistant["tool_calls"] = [write_call(step) for step in round_.steps]
    messages = [assistant]
    messages += [{"role": "tool", "tool_call_id": step.id, "content": step.result} for step in round_.steps]
    if round_.note:  # It goes as the user's, because many templates refuse a system message that is not the first.
        messages.append({"role": "user", "content": round_.note})
    return messages


def _write_content(round_: Round) -> str | list[JsonObject] | None:
    text: str | None = round_.inline_reasoning + round_.text
    if not round_.text.strip() and not round_.inline_reasoning:
        text = None if round_.steps else NO_ANSWER
    if not round_.thinking:
        return text
    if not text:
        return list(round_.thinking)
    return [*round_.thinking, {"type": "text", "text": text}]


def _as_provider_sent_it(message: JsonObject, own: Round) -> JsonObject:
    """Puts back the reasoning and signatures that the client has dropped. Providers refuse a request without them."""
    if own.inline_reasoning:  # The client got it as a field, which a provider that never sent one refuses.
        message = without(message, ("reasoning_content",))
        content = message.get("content") or ""
        if isinstance(content, str) and not content.startswith(own.inline_reasoning[:5]):
            message["content"] = own.inline_reasoning + content
    message = message | {key: value for key, value in own.echo.items() if not message.get(key)}
    if not message.get("tool_calls"):
        return message
    echo_by_id = {step.id: step.echo for step in own.steps}
    return message | {"tool_calls": [echo_by_id.get(call.get("id"), {}) | call for call in message["tool_calls"]]}


def _with_cache_mark(messages: list[Any]) -> list[Any]:
    """Marks the last user message, so that all up to it is cached for the rounds and turns that follow."""
    from_user = [
        position for position, each in enumerate(messages) if isinstance(each, dict) and each.get("role") == "user"
    ]
    if not from_user:
        return messages
    position = from_user[-1]
    parts = messages[position].get("content")
    if parts and isinstance(parts, str):
        parts = [{"type": "text", "text": parts}]
    if not parts or not isinstance(parts, list) or not isinstance(parts[-1], dict):
        return messages

    last_part = {"cache_control": {"type": "ephemeral"}} | parts[-1]
    marked = list(messages)
    marked[position] = messages[position] | {"content": [*parts[:-1], last_part]}
    return marked
