"""Writes a Messages reply for the client."""

import secrets
from collections.abc import Mapping

from counterfoil.chat.dialects.anthropic.stream import MessageBuilder, block_events, is_checked_call, whole_message
from counterfoil.chat.dialects.base import Outgoing, Send
from counterfoil.chat.dialects.wire import object_at, providers_error, report_of, server_sent_event
from counterfoil.chat.events import OtherDelta, Started, StreamEvent, TextDelta
from counterfoil.chat.request import ChatRequest
from counterfoil.chat.state import KeptReply, Reply, Round
from counterfoil.errors import Problem
from counterfoil.telemetry import logs
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.anthropic import THINKING_BLOCKS, read_messages
from counterfoil.verdicts.transcripts.messages import Message

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class MessageWriter:
    """Implements `ReplyWriter`. A stored reply has the message's `start`, its `content` and its `end`."""

    def __init__(self, request: ChatRequest, model: str, send: Send) -> None:
        self.sent_text = ""
        self._request = request
        self._model = model
        self._send = send
        self._sent = MessageBuilder()
        self._sent_blocks = 0
        self._indexes: dict[str, int] = {}  # For each of this round's blocks, the index under which it is sent.
        self._follows_text = False

    def write(self, event: StreamEvent) -> None:
        match event:
            case Started(model, echo):
                self._model = model
                self._indexes.clear()
                self._open(echo)
            case TextDelta(text, echo):
                self.sent_text += text
                self._pass_on(echo)
            case OtherDelta(echo):
                self._pass_on(echo)

    def compose(self, outgoing: Outgoing, verdict: JsonObject) -> Reply:
        last = outgoing.last
        content = [block for block, _ in self._sent.blocks()]
        if not last:
            content.append(_text_block(outgoing.text.removeprefix(self.sent_text)))
            stop_reason = "refusal" if outgoing.is_refusal else "end_turn"
            extra = {}
        else:
            own = write_blocks(last)
            if content:  # All but the calls has been streamed.
                content += [block for block in own if block["type"] == "tool_use"]
            else:
                content = _with_texts(own, outgoing)
            stop_reason = "tool_use" if last.steps else last.finish_reason
            extra = last.extra

        end = {"type": "message_delta"} | object_at(extra, "end")
        end["delta"] = {"stop_sequence": None} | object_at(end, "delta") | {"stop_reason": stop_reason}
        start = self._sent.start or self._envelope(object_at(extra, "start"))
        message = {"start": start, "content": content, "end": end}
        return Reply(message=message, finish_reason=stop_reason, verdict=verdict)

    def read_back(self, reply: Reply) -> list[Message]:
        return read_messages([{"role": "assistant", "content": reply.message["content"]}])

    def to_keep(self, reply: Reply) -> Mapping[str, KeptReply]:
        return {}

    def finish(self, reply: Reply, usage: JsonObject, report: JsonObject) -> JsonObject | None:
        start = reply.message["start"]
        content = reply.message["content"]
        end = reply.message["end"]
        end = end | {"usage": {"output_tokens": 0} | object_at(end, "usage") | usage, "counterfoil": report}
        if not self._request.streams:
            return whole_message(start, content, end)

        self._open(start)
        for index in range(self._sent_blocks, len(content)):
            for event in block_events(index, content[index]):
                self._send(event)
        self._send(end)
        self._send({"type": "message_stop", "counterfoil": report})
        return None

    def _open(self, start: JsonObject) -> None:
        if self._request.streams and not self._sent.start:
            self._send_and_note({"type": "message_start", "message": self._envelope(start)})

    def _pass_on(self, event: JsonObject) -> None:
        self._open({})
        index = str(event["index"])
        needs_separator = False
        if event["type"] == "content_block_start":
            is_text = object_at(event, "content_block").get("type") == "text"
            needs_separator = is_text and self._follows_text and not self._indexes  # It starts another round's text.
            self._follows_text = is_text
            self._indexes[index] = self._sent_blocks
            self._sent_blocks += 1
        self._send_and_note(event | {"index": self._indexes[index]})
        if needs_separator:
            delta = {"type": "text_delta", "text": "\n\n"}
            self._send_and_note({"type": "content_block_delta", "index": self._indexes[index], "delta": delta})

    def _send_and_note(self, event: JsonObject) -> None:
        self._sent.add(event)
        self._send(event)

    def _envelope(self, start: JsonObject) -> JsonObject:
        usual = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": self._model}
        usage = {"input_tokens": 0, "output_tokens": 0} | object_at(start, "usage")
        return usual | {"stop_reason": None, "stop_sequence": None} | start | {"content": [], "usage": usage}


class MessageEncoder:
    """Implements `EventEncoder`."""

    def encode(self, chunk: JsonObject) -> str:
        return server_sent_event(chunk, is_named=True)

    def keep_alive(self) -> str:
        return self.encode({"type": "ping"})

    def end(self) -> str:
        return ""

    def fail(self, problem: Problem, status: int) -> str:
        return self.encode(write_error(problem, status))


def write_error(problem: Problem, status: int) -> JsonObject:
    passed_on = providers_error(problem)
    if passed_on and passed_on.get("type") == "error":
        return passed_on
    kind = _ERROR_TYPES.get(status) or ("api_error" if status >= 500 else "invalid_request_error")
    error = {"type": kind, "message": logs.masked(problem.message), "code": problem.code}
    return {"type": "error", "error": error, "code": problem.code} | report_of(problem)


def write_blocks(round_: Round) -> list[JsonObject]:
    """The reply's blocks, with each call as it was planned. One that nobody will answer is left out."""
    steps = {step.echo["part"]: step for step in round_.steps}
    blocks = []
    for position, block in enumerate(round_.parts):
        if position in steps:
            blocks.append(block | {"id": steps[position].id, "input": steps[position].written_arguments})
        elif block["type"] != "tool_use" or (round_.goes_to_client and not is_checked_call(block)):
            blocks.append(block)
    return blocks


def _with_texts(own: list[JsonObject], outgoing: Outgoing) -> list[JsonObject]:
    if outgoing.drops_own_text:
        own = [block for block in own if block["type"] != "text"]
    if not outgoing.earlier_text:
        return own
    # The API wants thinking first.
    place = next((index for index, block in enumerate(own) if block["type"] not in THINKING_BLOCKS), len(own))
    separator = "\n\n" if any(block["type"] == "text" for block in own) else ""
    return [*own[:place], _text_block(outgoing.earlier_text + separator), *own[place:]]


def _text_block(text: str) -> JsonObject:
    return {"type": "text", "text": text}
