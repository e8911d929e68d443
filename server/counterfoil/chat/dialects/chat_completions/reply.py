"""Writes a Chat Completions reply for the client."""

import secrets
from collections.abc import Iterator, Mapping

from counterfoil.chat.dialects.base import Outgoing, Send
from counterfoil.chat.dialects.chat_completions.stream import REASONING_TEXT_FIELDS
from counterfoil.chat.dialects.wire import object_at, objects_at, openai_error, server_sent_event, without
from counterfoil.chat.events import CallMade, OtherDelta, Started, StreamEvent, TextDelta
from counterfoil.chat.request import ChatRequest
from counterfoil.chat.state import KeptReply, Reply, Step
from counterfoil.errors import Problem
from counterfoil.util import clock, jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.chat_completions import read_messages
from counterfoil.verdicts.transcripts.messages import Message

_NO_USAGE = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}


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
            case OtherDelta(echo):
                self._has_sent_reasoning = True
                self._send_delta(echo)
            case CallMade(report):
                self._send_delta({}, report={"call": report})

    def compose(self, outgoing: Outgoing, verdict: JsonObject) -> Reply:
        text = outgoing.text
        last = outgoing.last
        message: JsonObject = {"role": "assistant", "content": text}
        if not last:
            refusal = {"refusal": text} if outgoing.is_refusal else {}
            return Reply(message=message | refusal, finish_reason="stop", verdict=verdict)

        message |= last.extra | last.echo
        if last.text and last.extra.get("refusal") == last.text:
            message["content"] = text.removesuffix(last.text).rstrip() or None
        if "annotations" in message:
            distance = max(text.rfind(last.text), 0)
            annotations = [] if outgoing.drops_own_text else objects_at(message, "annotations")
            message["annotations"] = [_moved(annotation, distance) for annotation in annotations]
        if last.goes_to_client:
            message |= {"content": text or None, "tool_calls": [write_call(step) for step in last.steps]}
            return Reply(message=message, finish_reason="tool_calls", verdict=verdict)
        return Reply(message=message, finish_reason=last.finish_reason.replace("tool_calls", "stop"), verdict=verdict)

    def read_back(self, reply: Reply) -> list[Message]:
        return read_messages([reply.message])

    def to_keep(self, reply: Reply) -> Mapping[str, KeptReply]:
        return {}

    def finish(self, reply: Reply, usage: JsonObject, report: JsonObject) -> JsonObject | None:
        if self._request.streams:
            report = without(report, ("calls",))  # Each has had a chunk of its own.
        totals = {"usage": _NO_USAGE | usage, "counterfoil": report}
        if not self._request.streams:
            choice = {"index": 0, "message": reply.message, "finish_reason": reply.finish_reason}
            return self._envelope("chat.completion", [choice]) | totals

        for delta in self._unsent_deltas(reply.message):
            self._send_delta(delta)
        self._send_delta({}, reply.finish_reason, report)
        if wants_usage(self._request):
            self._send(self._envelope("chat.completion.chunk", []) | totals)
        return None

    def _unsent_deltas(self, message: JsonObject) -> Iterator[JsonObject]:
        echo = without(message, ("role", "content", "tool_calls"))
        if self._has_sent_reasoning:  # Its text has gone out, but signatures and blocks have not.
            echo = without(echo, REASONING_TEXT_FIELDS)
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


class ChunkEncoder:
    """Implements `EventEncoder`."""

    def encode(self, chunk: JsonObject) -> str:
        return server_sent_event(chunk, is_named=False)

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def end(self) -> str:
        return "data: [DONE]\n\n"

    def fail(self, problem: Problem, status: int) -> str:
        return self.encode(without(openai_error(problem, status), ("code",)))


def wants_usage(request: ChatRequest) -> bool:
    stream_options = request.body.get("stream_options") or {}
    return not request.streams or bool(stream_options.get("include_usage"))


def write_call(step: Step) -> JsonObject:
    """Arguments that could not be read go back as {}, since many servers refuse a history that they cannot parse."""
    if step.echo.get("type") == "custom":
        return {"id": step.id, "custom": {"name": step.tool, "input": step.arguments.get("input")}, **step.echo}
    function = {"name": step.written_name, "arguments": jsontext.dumps(step.written_arguments)}
    return {"id": step.id, "type": "function", "function": function, **step.echo}


def _moved(annotation: JsonObject, distance: int) -> JsonObject:
    """A citation gives its place in the text, and other text may have been put before that."""
    citation = object_at(annotation, "url_citation")
    places = {key: citation[key] + distance for key in ("start_index", "end_index") if type(citation.get(key)) is int}
    return annotation | {"url_citation": citation | places} if places else annotation
