"""Reads a Responses request, and writes it for the model."""

from collections.abc import AsyncIterator
from typing import Any

from counterfoil.chat.dialects.base import Keep, Prompt, Send
from counterfoil.chat.dialects.responses import chains
from counterfoil.chat.dialects.responses.items import for_provider, with_rounds
from counterfoil.chat.dialects.responses.reply import ResponseEncoder, ResponseWriter, forward_events, write_error
from counterfoil.chat.dialects.responses.stream import EventReader, as_events
from counterfoil.chat.dialects.tool_schemas import fit_schema
from counterfoil.chat.dialects.wire import check_fields, object_at, objects_at, read_subject, without
from counterfoil.chat.events import ModelRequest
from counterfoil.chat.request import ChatRequest, HttpFields, ToolChoice, read_options
from counterfoil.chat.text_calls.reader import TextReader
from counterfoil.config.model import ModelApi, ModelConfig
from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts import responses
from counterfoil.verdicts.transcripts.messages import Message, ToolDefinition, invalid

_FIELD_TYPES = {"user": str, "safety_identifier": str, "previous_response_id": str, "store": bool}
_STREAM_FIELDS = ("stream", "stream_options")
_DEFINED_TOOLS = ("function", "custom", "namespace")
_TOOLS_THAT_CLIENTS_RUN = (*_DEFINED_TOOLS, "local_shell", "apply_patch", "tool_search")
_CHOICE_EXAMPLES = '{"type": "function", "name": ...} or {"type": "allowed_tools", "mode": "auto", "tools": [...]}'


class Responses:
    """Implements `Dialect`."""

    api: ModelApi = "responses"

    def read_request(self, body: JsonObject, http: HttpFields) -> ChatRequest:
        items = _checked_items(body)
        listed = body.get("tools") or []
        tools = responses.read_tools(listed, items)
        types = [tool["type"] for tool in (*listed, *responses.tools_added_by(items))]
        return ChatRequest(
            body=body,
            http=http,
            identity=without(body, _STREAM_FIELDS),
            options=read_options(body.get("counterfoil")),
            subject=read_subject(http, body.get("user"), body.get("safety_identifier")),
            model=body.get("model") or "",
            streams=bool(body.get("stream")),
            tools=tools,
            tool_choice=_read_tool_choice(body.get("tool_choice")),
            has_provider_tools=bool(body.get("prompt")) or any(kind not in _TOOLS_THAT_CLIENTS_RUN for kind in types),
            wants_json=object_at(object_at(body, "text"), "format").get("type") in ("json_object", "json_schema"),
            built_in_tools=[kind for kind in types if kind not in _DEFINED_TOOLS],
            listed_tools=len(listed),
            references=chains.references_in(body),
        )

    def read_messages(self, request: ChatRequest) -> list[Message]:
        """The items of earlier responses get negative positions."""
        earlier = chains.earlier_items(request)
        items = [*earlier, *chains.input_of(request)]
        return responses.read_messages(items, request.body.get("instructions"), first_position=-len(earlier))

    def write_model_request(self, request: ChatRequest, prompt: Prompt | None, config: ModelConfig) -> ModelRequest:
        sent = request.body
        body = without(sent, ("counterfoil", "previous_response_id")) | {"stream": True}
        if config.name and not request.model:
            body["model"] = config.name

        follows, unsent = chains.continuation(request)
        if follows:
            body["previous_response_id"] = follows
        items = chains.input_of(request)
        if prompt:
            items = with_rounds(items, prompt, is_stored=sent.get("store") is not False)
        items = [*unsent, *items]
        if items != responses.items_of(sent.get("input") or []) or isinstance(sent.get("input"), list):
            body["input"] = [for_provider(item) for item in items]

        if prompt and prompt.tools:
            body["tools"] = [*(sent.get("tools") or []), *(_write_tool(*tool) for tool in prompt.tools.items())]
        if prompt and prompt.tool_choice:
            body["tool_choice"] = prompt.tool_choice
        headers = {name: value for name, value in request.http.headers.items() if not name.startswith("anthropic-")}
        return ModelRequest("responses", body, as_events, headers=headers)

    def write_tool_choice(self, request: ChatRequest, choice: ToolChoice) -> Any:
        sent: Any = request.body.get("tool_choice")
        if choice == request.tool_choice:
            return sent
        if choice.tool:
            return {"type": "function", "name": choice.tool}
        if choice.allowed is not None:  # The client's own list is kept, since it may name built-in tools too.
            return sent | {"mode": choice.mode}
        return choice.mode

    def new_stream_reader(self, text_reader: TextReader) -> EventReader:
        return EventReader()

    def new_reply_writer(self, request: ChatRequest, model: str, send: Send) -> ResponseWriter:
        return ResponseWriter(request, model, send)

    async def forward(
        self, request: ChatRequest, chunks: AsyncIterator[JsonObject], send: Send, keep: Keep
    ) -> JsonObject | None:
        return await forward_events(request, chunks, send, keep)

    def write_error(self, problem: Problem, status: int) -> JsonObject:
        return write_error(problem, status)

    def new_event_encoder(self) -> ResponseEncoder:
        return ResponseEncoder()


def _checked_items(body: JsonObject) -> list[Any]:
    check_fields(body, _FIELD_TYPES)
    if body.get("conversation"):
        raise invalid(
            "conversation cannot be guarded, since the provider would keep the history. Use previous_response_id."
        )
    if body.get("background"):
        raise invalid("background cannot be guarded, since the answer would not pass through the gateway. Use stream.")
    if not body.get("input") and not body.get("previous_response_id") and not body.get("prompt"):
        raise invalid("input must be a string, or a list of at least one item.")
    items = responses.items_of(body.get("input") or [])
    responses.check_items(items, body.get("instructions"))
    return items


def _read_tool_choice(sent: Any) -> ToolChoice:
    """Refuses a limit on the tools that cannot be read, since it could not be enforced."""
    if sent is None:
        return ToolChoice()
    if sent in ("auto", "none", "required"):
        return ToolChoice(sent)
    if isinstance(sent, str):
        return ToolChoice("other")
    kind = sent.get("type") if isinstance(sent, dict) else None
    if kind in ("function", "custom") and isinstance(sent.get("name"), str):
        return ToolChoice("required", tool=_name_in(sent))
    if kind == "allowed_tools" and sent.get("mode") in ("auto", "required") and isinstance(sent.get("tools"), list):
        named = [tool for tool in objects_at(sent, "tools") if tool.get("type") in ("function", "custom")]
        if all(isinstance(tool.get("name"), str) for tool in named):
            return ToolChoice(sent["mode"], allowed=tuple(map(_name_in, named)))
    if kind in (None, "function", "custom", "allowed_tools"):
        raise invalid(f"tool_choice: write a string, or an object like {_CHOICE_EXAMPLES}.")
    return ToolChoice("other")


def _name_in(choice: JsonObject) -> str:
    return responses.full_name(choice.get("namespace"), choice["name"])


def _write_tool(name: str, tool: ToolDefinition) -> JsonObject:
    """Left to itself, the API makes a tool strict, and then the model must give every optional argument."""
    parameters = fit_schema(tool.schema)
    return {
        "type": "function",
        "name": name,
        "description": tool.description,
        "parameters": parameters,
        "strict": False,
    }
