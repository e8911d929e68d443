"""Reads a Messages request, and writes it for the model.

The newest models sign their thinking over all that came before it. So the rounds that a client never saw are put back
in every later request, exactly as the model saw them.
"""

import re
from collections.abc import AsyncIterator, Sequence
from typing import Any

from counterfoil.chat.dialects.anthropic.reply import MessageEncoder, MessageWriter, write_blocks, write_error
from counterfoil.chat.dialects.anthropic.stream import EventReader, as_events, forward_events
from counterfoil.chat.dialects.base import Keep, Prompt, Send
from counterfoil.chat.dialects.tool_schemas import fit_schema
from counterfoil.chat.dialects.wire import NO_ANSWER, check_fields, object_at, objects_at, read_subject, without
from counterfoil.chat.events import ModelRequest
from counterfoil.chat.request import ChatRequest, HttpFields, ToolChoice, read_options
from counterfoil.chat.state import Round, Step
from counterfoil.chat.text_calls.reader import TextReader
from counterfoil.config.model import ModelApi, ModelConfig
from counterfoil.errors import Problem
from counterfoil.outcomes.states import Status
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts import anthropic
from counterfoil.verdicts.transcripts.messages import Message, ToolDefinition, invalid

_FIELD_TYPES = {"messages": list, "metadata": dict, "tool_choice": dict}
_REWRITTEN_FIELDS = ("counterfoil", "messages", "tools", "tool_choice")
_MODES: dict[str, Any] = {"auto": "auto", "any": "required", "none": "none"}
_TOOLS_THAT_CLIENTS_RUN = ("custom", "bash", "text_editor", "memory")
_STALE_THINKING = re.compile(r"thinking.*(?:signature|prefix)|(?:signature|prefix).*thinking", re.IGNORECASE)


class Messages:
    """Implements `Dialect`."""

    api: ModelApi = "messages"

    def read_request(self, body: JsonObject, http: HttpFields) -> ChatRequest:
        _check_fields(body)
        tools = anthropic.read_tools(body.get("tools") or [])
        types = [str(tool.get("type") or "custom") for tool in objects_at(body, "tools")]
        toolsets = [str(tool["type"]) for tool in objects_at(body, "tools") if "name" not in tool]
        if body.get("mcp_servers"):
            toolsets.append("mcp_toolset")
        output_format = object_at(body, "output_config").get("format") or body.get("output_format")
        return ChatRequest(
            body=body,
            http=http,
            identity=without(body, ("stream",)),
            options=read_options(body.get("counterfoil")),
            subject=read_subject(http, None, object_at(body, "metadata").get("user_id")),
            model=body.get("model") or "",
            streams=bool(body.get("stream")),
            tools=tools,
            tool_choice=_read_tool_choice(body.get("tool_choice")),
            has_provider_tools=bool(toolsets) or not all(kind.startswith(_TOOLS_THAT_CLIENTS_RUN) for kind in types),
            wants_json=bool(output_format),
            built_in_tools=toolsets,
        )

    def read_messages(self, request: ChatRequest) -> list[Message]:
        return anthropic.read_messages(request.body["messages"], request.body.get("system"))

    def write_model_request(self, request: ChatRequest, prompt: Prompt | None, config: ModelConfig) -> ModelRequest:
        sent = request.body
        body = without(sent, _REWRITTEN_FIELDS if prompt else ("counterfoil",)) | {"stream": True}
        if config.name and not request.model:
            body["model"] = config.name
        if prompt:
            body["messages"] = _write_messages(sent["messages"], prompt)
            tools = [*(sent.get("tools") or []), *(_write_tool(name, tool) for name, tool in prompt.tools.items())]
            if tools:
                body["tools"] = tools
            if tools and prompt.tool_choice:
                body["tool_choice"] = prompt.tool_choice
        headers = {name: value for name, value in request.http.headers.items() if name.startswith("anthropic-")}
        return ModelRequest(
            "messages", body, as_events, other_body=_without_stale_thinking, headers=headers, query=request.http.query
        )

    def write_tool_choice(self, request: ChatRequest, choice: ToolChoice) -> Any:
        sent = request.body.get("tool_choice")
        if choice == request.tool_choice:
            return sent
        if choice.mode == "none":
            return {"type": "none"}
        options = without(sent or {}, ("type", "name"))
        if choice.tool:
            return options | {"type": "tool", "name": choice.tool}
        return options | {"type": "any" if choice.mode == "required" else "auto"}

    def new_stream_reader(self, text_reader: TextReader) -> EventReader:
        return EventReader()

    def new_reply_writer(self, request: ChatRequest, model: str, send: Send) -> MessageWriter:
        return MessageWriter(request, model, send)

    async def forward(
        self, request: ChatRequest, chunks: AsyncIterator[JsonObject], send: Send, keep: Keep
    ) -> JsonObject | None:
        message = await forward_events(chunks, send if request.streams else None)
        return None if request.streams else message

    def write_error(self, problem: Problem, status: int) -> JsonObject:
        return write_error(problem, status)

    def new_event_encoder(self) -> MessageEncoder:
        return MessageEncoder()


def write_model(listed: JsonObject) -> JsonObject:
    """An entry of `/v1/models`, with the fields that Anthropic's clients require."""
    return {"type": "model", "display_name": listed.get("id"), "created_at": "1970-01-01T00:00:00Z"} | listed


def _check_fields(body: JsonObject) -> None:
    check_fields(body, _FIELD_TYPES)
    if not body.get("messages"):
        raise invalid("messages must be a list of at least one message.")
    if body.get("thread"):
        raise invalid("thread cannot be guarded, because the provider would keep the history. Send all the messages.")
    anthropic.check_messages(body["messages"], body.get("system"))


def _read_tool_choice(sent: JsonObject | None) -> ToolChoice:
    if sent is None:
        return ToolChoice()
    kind = sent.get("type")
    if not isinstance(kind, str) or (kind == "tool" and not isinstance(sent.get("name"), str)):
        raise invalid('tool_choice: write it like {"type": "auto"} or {"type": "tool", "name": ...}.')
    if kind == "tool":
        return ToolChoice("required", tool=sent["name"])
    return ToolChoice(_MODES.get(kind, "other"))


def _write_tool(name: str, tool: ToolDefinition) -> JsonObject:
    return {"name": name, "description": tool.description, "input_schema": fit_schema(tool.schema)}


def _write_messages(sent: Sequence[Any], prompt: Prompt) -> list[Any]:
    """The client's messages, with each reply as the rounds that it was made from, and then this request's rounds."""
    messages: list[Any] = []
    for position, message in enumerate(sent):
        rounds = prompt.hidden_rounds.get(position, ())
        if not any(round_.parts for round_ in rounds):  # The client has it as the model wrote it.
            messages.append(message)
            continue
        for round_ in rounds[:-1]:
            messages += _write_round(round_)
        messages.append(_write_reply(rounds[-1]))
    for round_ in prompt.rounds:
        messages += _write_round(round_)
    return messages


def _write_round(round_: Round) -> list[JsonObject]:
    content = [_write_result(step) for step in round_.steps]
    if round_.note:
        content.append({"type": "text", "text": round_.note})
    return [_write_reply(round_), {"role": "user", "content": content}]


def _write_reply(round_: Round) -> JsonObject:
    """The API refuses a text block that is blank, although models write them."""
    blocks = [block for block in write_blocks(round_) if block["type"] != "text" or str(block.get("text")).strip()]
    return {"role": "assistant", "content": _with_answer(blocks)}


def _write_result(step: Step) -> JsonObject:
    result: JsonObject = {"type": "tool_result", "tool_use_id": step.id, "content": step.result}
    if step.status is not Status.SUCCEEDED:
        result["is_error"] = True
    return result


def _with_answer(blocks: list[JsonObject]) -> list[JsonObject]:
    if all(block["type"] in anthropic.THINKING_BLOCKS for block in blocks):
        return [*blocks, {"type": "text", "text": NO_ANSWER}]
    return blocks


def _without_stale_thinking(body: JsonObject, error: str) -> JsonObject | None:
    """A signature no longer fits once hidden rounds have expired, or the gateway's tools have changed."""
    if not _STALE_THINKING.search(error[:2000]):
        return None
    messages = []
    for message in body["messages"]:
        if message["role"] == "assistant" and isinstance(message.get("content"), list):
            blocks = [block for block in message["content"] if block["type"] not in anthropic.THINKING_BLOCKS]
            message = message | {"content": _with_answer(blocks)}
        messages.append(message)
    return None if messages == body["messages"] else body | {"messages": messages}
