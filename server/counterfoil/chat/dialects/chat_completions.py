"""The dialect of OpenAI's Chat Completions API. `chat_completions_stream.py` reads the model's side of it."""

import json
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from counterfoil.chat.dialects.base import Prompt, Send
from counterfoil.chat.dialects.chat_completions_stream import ChunkReader, as_chunks, forward_chunks
from counterfoil.chat.events import CallMade, ModelError, ModelRequest, ReasoningDelta, Started, StreamEvent, TextDelta
from counterfoil.chat.request import ChatError, ChatRequest, ToolChoice, check_label, read_options
from counterfoil.chat.state import Reply, Round, Step
from counterfoil.chat.text_calls.reader import TextReader
from counterfoil.config.model import ModelConfig
from counterfoil.errors import Problem
from counterfoil.telemetry import logs
from counterfoil.util import clock, jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.chat_completions import read_function, read_messages
from counterfoil.verdicts.transcripts.messages import Message, ToolDefinition, invalid

_FIELD_TYPES: dict[str, tuple[type, str]] = {
    "messages": (list, "a list"),
    "tools": (list, "a list"),
    "model": (str, "a string"),
    "user": (str, "a string"),
    "stream": (bool, "true or false"),
    "stream_options": (dict, "an object"),
    "counterfoil": (dict, "an object"),
}
_STREAM_FIELDS = ("stream", "stream_options")
_REWRITTEN_FIELDS = ("counterfoil", "messages", "tools", "tool_choice", *_STREAM_FIELDS)
_PROVIDER_TOOL_FIELDS = ("web_search_options", "data_sources", "documents")
_NO_USAGE = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}

_FUNCTION_EXAMPLE = '{"type": "function", "function": {"name": ...}}'
_ALLOWED_TOOLS_EXAMPLE = (
    f'{{"type": "allowed_tools", "allowed_tools": {{"mode": "auto" or "required", "tools": [{_FUNCTION_EXAMPLE}]}}}}'
)


class ChatCompletions:
    """Implements `Dialect`."""

    keep_alive_event = ": keep-alive"
    final_event = "data: [DONE]"

    def read_request(self, body: JsonObject, key: str | None, subject: str | None) -> ChatRequest:
        _check_fields(body)
        tool_choice = read_tool_choice(body.get("tool_choice"))
        options = read_options(body.get("counterfoil"))
        subject = body.get("user") or subject or ""
        check_label("user", subject)
        check_label("Idempotency-Key", key or "")

        why_unguardable = None
        if body.get("n") not in (None, 1):
            why_unguardable = "n must be 1 where there are tools or a contract: each choice would make its own calls."
        return ChatRequest(
            body=body,
            identity=_without(body, _STREAM_FIELDS),
            options=options,
            subject=subject,
            key=key or None,
            model=body.get("model") or "",
            streams=bool(body.get("stream")),
            tools=_read_tools(body.get("tools") or []),
            tool_choice=tool_choice,
            has_provider_tools=_has_provider_tools(body),
            why_unguardable=why_unguardable,
        )

    def read_messages(self, request: ChatRequest) -> list[Message]:
        return read_messages(request.body["messages"])

    def write_model_request(self, request: ChatRequest, prompt: Prompt | None, config: ModelConfig) -> ModelRequest:
        sent = request.body
        body = _without(sent, _REWRITTEN_FIELDS)
        messages = _write_messages(sent["messages"], prompt) if prompt else sent["messages"]
        body["messages"] = _with_cache_mark(messages) if config.prompt_cache else messages
        if config.name and not request.model:
            body["model"] = config.name

        body["stream"] = True
        stream_options = dict(sent.get("stream_options") or {})
        if _wants_usage(request):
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

    def new_reply_writer(self, request: ChatRequest, model: str, send: Send) -> "CompletionWriter":
        return CompletionWriter(request, model, send)

    async def forward(self, request: ChatRequest, chunks: AsyncIterator[JsonObject], send: Send) -> JsonObject | None:
        completion = await forward_chunks(chunks, send if request.streams else None)
        return None if request.streams else completion

    def write_error(self, problem: Problem, status: int) -> JsonObject:
        message = logs.masked(problem.message)
        error = {"type": _error_type(problem, status), "code": problem.code, "message": message, "param": None}
        if isinstance(problem, ChatError) and problem.report:
            return {"error": error, "counterfoil": problem.report}
        return {"error": error}

    def write_event(self, chunk: JsonObject) -> str:
        # This escapes all but ASCII, because some clients split lines at U+2028.
        return f"data: {json.dumps(chunk, separators=(',', ':'))}"


class CompletionWriter:
    """Implements `ReplyWriter`."""

    def __init__(self, request: ChatRequest, model: str, send: Send) -> None:
        self.sent_text = ""
        self._request = request
        self._model = model
        self._send = send
        self._id = f"chatcmpl-{secrets.token_hex(12)}"
        self._created = int(clock.now().timestamp())
        self._is_open = False
        self._has_sent_reasoning = False

    def write(self, event: StreamEvent) -> None:
        match event:
            case Started(model):
                self._model = model
                self._open()
            case TextDelta(text):
                self.sent_text += text
                self._send_delta({"content": text})
            case ReasoningDelta(echo):
                self._has_sent_reasoning = True
                self._send_delta(echo)
            case CallMade(report):
                self._send_delta({}, report={"call": report})

    def compose(self, text: str, verdict: JsonObject, last: Round | None) -> Reply:
        message: JsonObject = {"role": "assistant", "content": text}
        finish_reason = "stop"
        if last and last.goes_to_client:
            message |= {"content": text or None, **last.echo, "tool_calls": [_write_call(step) for step in last.steps]}
            finish_reason = "tool_calls"
        elif last:
            message |= last.echo
            finish_reason = last.finish_reason.replace("tool_calls", "stop")
        return Reply(message=message, finish_reason=finish_reason, verdict=verdict)

    def finish(self, reply: Reply, usage: JsonObject, report: JsonObject) -> JsonObject | None:
        totals = {"usage": _NO_USAGE | usage, "counterfoil": report}
        if not self._request.streams:
            choice = {"index": 0, "message": reply.message, "finish_reason": reply.finish_reason}
            return self._envelope("chat.completion", [choice]) | totals

        for delta in self._unsent_deltas(reply.message):
            self._send_delta(delta)
        self._send_delta({}, reply.finish_reason, report)
        if _wants_usage(self._request):
            self._send(self._envelope("chat.completion.chunk", []) | totals)
        return None

    def _unsent_deltas(self, message: JsonObject) -> Iterator[JsonObject]:
        echo = _without(message, ("role", "content", "tool_calls"))
        if self._has_sent_reasoning:  # Its text has gone out, but signatures and blocks have not.
            echo = {key: value for key, value in echo.items() if not isinstance(value, str)}
        if echo:
            yield echo
        text = (message["content"] or "").removeprefix(self.sent_text)
        if text:
            yield {"content": text}
        for index, call in enumerate(message.get("tool_calls", [])):
            yield {"tool_calls": [{"index": index, **call}]}

    def _open(self) -> None:
        """Once the first chunk is out, the response's status is 200."""
        if not self._is_open:
            self._is_open = True
            self._send_delta({"role": "assistant", "content": ""})

    def _send_delta(
        self, delta: JsonObject, finish_reason: str | None = None, report: JsonObject | None = None
    ) -> None:
        if not self._request.streams:
            return
        self._open()
        chunk = self._envelope("chat.completion.chunk", [{"index": 0, "delta": delta, "finish_reason": finish_reason}])
        if report:
            chunk["counterfoil"] = report
        self._send(chunk)

    def _envelope(self, kind: str, choices: list[JsonObject]) -> JsonObject:
        return {"id": self._id, "created": self._created, "object": kind, "model": self._model, "choices": choices}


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
    """The name in `{"function": {"name": ...}}`, or an empty string."""
    function = tool.get("function") if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else ""


def _check_fields(body: JsonObject) -> None:
    for name, (expected_type, description) in _FIELD_TYPES.items():
        if body.get(name) is not None and not isinstance(body[name], expected_type):
            raise invalid(f"{name} must be {description}.")
    if not body.get("messages"):
        raise invalid("messages must be a list of at least one message.")
    if body.get("functions") or body.get("function_call"):
        raise invalid("functions and function_call cannot be guarded. Use tools and tool_choice.")


def _read_tools(listed: Sequence[Any]) -> dict[str, ToolDefinition]:
    tools: dict[str, ToolDefinition] = {}
    for index, tool in enumerate(listed):
        # A `custom` tool is the client's too, but cannot be checked. It is refused below, since it has no function.
        if _type_of(tool) not in ("function", "custom"):
            continue
        name = function_name(tool)
        if not name:
            raise invalid(f"tools.{index}: write a tool like {_FUNCTION_EXAMPLE}.")
        if not isinstance(tool["function"].get("parameters"), dict | None):
            raise invalid(f"tools.{index}.function.parameters must be a JSON Schema object.")
        if name in tools:
            raise invalid(f"tools.{index}: there are two tools named {name[:100]!a}.")
        tools[name] = read_function(tool["function"])
    return tools


def _type_of(tool: Any) -> Any:
    """Any type but `function` and `custom` is a tool that the provider runs itself."""
    return tool.get("type", "function") if isinstance(tool, dict) else "function"


def _has_provider_tools(body: JsonObject) -> bool:
    is_listed = any(_type_of(tool) != "function" for tool in body.get("tools") or [])
    return is_listed or any(name in body for name in _PROVIDER_TOOL_FIELDS)


def _is_list_of_allowed_tools(allowed: Any) -> bool:
    if not isinstance(allowed, dict) or allowed.get("mode") not in ("auto", "required"):
        return False
    tools = allowed.get("tools")
    if not isinstance(tools, list):
        return False
    return all(function_name(tool) for tool in tools if _type_of(tool) == "function")


def _wants_usage(request: ChatRequest) -> bool:
    stream_options = request.body.get("stream_options") or {}
    return not request.streams or bool(stream_options.get("include_usage"))


def _write_tool(name: str, tool: ToolDefinition) -> JsonObject:
    # Some providers refuse `$schema`, and some refuse an object with no `properties`.
    parameters: JsonObject = {"properties": {}} | _without(tool.schema, ("$schema",))
    return {"type": "function", "function": {"name": name, "description": tool.description, "parameters": parameters}}


def _write_call(step: Step) -> JsonObject:
    """Arguments that could not be read go back as {}, since many servers refuse a history that they cannot parse."""
    function = {"name": step.tool, "arguments": jsontext.dumps(step.arguments)}
    return {"id": step.id, "type": "function", "function": function, **step.echo}


def _write_messages(sent: Sequence[Any], prompt: Prompt) -> list[Any]:
    """The client's messages, with the rounds that it never saw put back, and then this request's rounds."""
    messages: list[Any] = []
    for position, message in enumerate(sent):
        if position not in prompt.hidden_rounds:
            messages.append(message)
            continue
        *before, own = prompt.hidden_rounds[position]
        for round_ in before:
            messages += _write_round(round_)
        messages.append(_with_echoes(message, own))
    for round_ in prompt.rounds:
        messages += _write_round(round_)
    return messages


def _write_round(round_: Round) -> list[JsonObject]:
    assistant = {"role": "assistant", "content": _write_content(round_), **round_.echo}
    if round_.steps:
        assistant["tool_calls"] = [_write_call(step) for step in round_.steps]
    messages = [assistant]
    messages += [{"role": "tool", "tool_call_id": step.id, "content": step.result} for step in round_.steps]
    if round_.note:  # It goes as the user's, because many templates refuse a system message that is not the first.
        messages.append({"role": "user", "content": round_.note})
    return messages


def _write_content(round_: Round) -> str | list[JsonObject] | None:
    text: str | None = round_.text
    if not round_.text.strip():
        text = None if round_.steps else "(no answer)"  # Some servers refuse a message with neither.
    if not round_.thinking:
        return text
    if not text:
        return list(round_.thinking)
    return [*round_.thinking, {"type": "text", "text": text}]


def _with_echoes(message: JsonObject, own: Round) -> JsonObject:
    """Puts back the reasoning and signatures that the client has dropped. Providers refuse a request without them."""
    missing = {key: value for key, value in own.echo.items() if not message.get(key)}
    echo_by_id = {step.id: step.echo for step in own.steps}
    calls = [echo_by_id.get(call.get("id"), {}) | call for call in message["tool_calls"]]
    return message | missing | {"tool_calls": calls}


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


def _error_type(problem: Problem, status: int) -> str:
    if isinstance(problem, ChatError):
        return problem.kind
    if isinstance(problem, ModelError):
        return "provider_error"
    if status >= 500:
        return "server_error"
    if status == 401:
        return "authentication_error"
    return "invalid_request_error"


def _without(fields: JsonObject, names: Sequence[str]) -> JsonObject:
    return {name: value for name, value in fields.items() if name not in names}
