"""Writes a Responses reply for the client."""

import secrets
from collections.abc import AsyncIterator, Mapping
from itertools import count

from counterfoil.chat.dialects.base import Keep, Outgoing, Send
from counterfoil.chat.dialects.responses import chains
from counterfoil.chat.dialects.responses.items import own_message, write_output, write_round
from counterfoil.chat.dialects.responses.stream import FINAL_EVENTS, ResponseBuilder, item_events, may_be_awaited
from counterfoil.chat.dialects.wire import object_at, openai_error, providers_error, server_sent_event, without
from counterfoil.chat.events import OtherDelta, Started, StreamEvent, TextDelta, incomplete_stream
from counterfoil.chat.request import ChatRequest
from counterfoil.chat.state import KeptReply, Reply
from counterfoil.errors import Problem
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.transcripts.messages import Message
from counterfoil.verdicts.transcripts.responses import read_messages

_ALL_TEXT = "output_text"  # Some servers repeat the text of all the items in this field of a response.
_NO_USAGE: JsonObject = {
    "input_tokens": 0,
    "output_tokens": 0,
    "total_tokens": 0,
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}


class ResponseWriter:
    """Implements `ReplyWriter`. A stored reply has the `response`, and what `chains.continuation` is to return."""

    def __init__(self, request: ChatRequest, model: str, send: Send) -> None:
        self.sent_text = ""
        self._request = request
        self._model = model
        self._send = send
        self._opened_id: str | None = None
        self._sent = ResponseBuilder()
        self._sent_items = 0
        self._indexes: dict[str, int] = {}  # For each of this round's items, the index under which it is sent.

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
        output = list(self._sent.done.values())
        if not last:
            own = [own_message(outgoing.text.removeprefix(self.sent_text), is_refusal=outgoing.is_refusal)]
            output += own
        else:
            own = write_output(last)
            if output:  # All but the calls has been streamed.
                output += filter(may_be_awaited, own)
            else:
                output = _with_texts(own, outgoing)

        response: JsonObject = self._envelope(last.extra if last else {"status": "completed"}) | {"output": output}
        if not last or output != last.parts:
            response = without(response, (_ALL_TEXT,))
        if last and own == last.parts and last.extra.get("id"):
            follows = last.extra["id"]
            unsent = []
        else:  # The provider's last response has something that the client's conversation must not go on from.
            follows, before = chains.continuation(self._request)
            rounds = [item for round_ in outgoing.rounds for item in write_round(round_)]
            unsent = [*before, *chains.input_of(self._request), *rounds, *own]
        message = {"response": response, "follows": follows, "unsent": unsent}
        return Reply(message=message, finish_reason=response["status"], verdict=verdict)

    def read_back(self, reply: Reply) -> list[Message]:
        return read_messages(reply.message["response"]["output"])

    def to_keep(self, reply: Reply) -> Mapping[str, KeptReply]:
        return chains.to_keep(self._request, **reply.message)

    def finish(self, reply: Reply, usage: JsonObject, report: JsonObject) -> JsonObject | None:
        response: JsonObject = reply.message["response"] | {"usage": _whole_usage(usage), "counterfoil": report}
        if not self._request.streams:
            return response

        self._open(reply.message["response"])
        for index in range(self._sent_items, len(response["output"])):
            for event in item_events(index, response["output"][index]):
                self._send(event)
        self._send({"type": f"response.{response['status']}", "response": response, "counterfoil": report})
        return None

    def _open(self, response: JsonObject) -> None:
        """A stream keeps the id of its first round's response, since clients refuse one that changes."""
        if not self._request.streams or self._opened_id:
            return
        envelope = self._envelope(without(response, ("usage", _ALL_TEXT)))
        opening: JsonObject = envelope | {"status": "in_progress", "output": []}
        self._opened_id = opening["id"]
        self._send({"type": "response.created", "response": opening})
        self._send({"type": "response.in_progress", "response": opening})

    def _pass_on(self, event: JsonObject) -> None:
        self._open({})
        index = str(event["output_index"])
        if index not in self._indexes:
            self._indexes[index] = self._sent_items
            self._sent_items += 1
        event = event | {"output_index": self._indexes[index]}
        self._sent.add(event)
        self._send(event)

    def _envelope(self, response: JsonObject) -> JsonObject:
        """A response repeats the request's settings. The client is shown its own, and not what the gateway sent."""
        sent = self._request.body
        settings = {
            "tools": sent.get("tools") or [],
            "tool_choice": sent.get("tool_choice") or "auto",
            "instructions": sent.get("instructions"),
            "previous_response_id": sent.get("previous_response_id"),
        }
        provider_id = response.get("id")
        if not provider_id or str(provider_id) in self._request.kept:  # A chain cannot hold one id twice.
            response = without(response, ("id",))
        opened = {"id": self._opened_id} if self._opened_id else {}
        return _new_response(self._model) | response | settings | opened


class ResponseEncoder:
    """Implements `EventEncoder`."""

    def __init__(self) -> None:
        self._numbers = count()
        self._response: JsonObject = {}

    def encode(self, chunk: JsonObject) -> str:
        if chunk.get("type") == "response.created":
            self._response = object_at(chunk, "response")
        return server_sent_event(chunk | {"sequence_number": next(self._numbers)}, is_named=True)

    def keep_alive(self) -> str:
        """Codex's idle timer counts only events, and no event may come before `response.created`."""
        if not self._response:
            return ": keep-alive\n\n"
        brief: JsonObject = self._response | {"tools": [], "instructions": None}
        return self.encode({"type": "response.in_progress", "response": brief})

    def end(self) -> str:
        return ""

    def fail(self, problem: Problem, status: int) -> str:
        """The SDKs raise at an `error` event, and Codex reads only `response.failed`."""
        body = write_error(problem, status)
        error = body["error"]
        message = str(error.get("message"))
        # The API has few codes for a failed response. Of those, Codex does not retry `invalid_prompt`.
        code = "server_error" if status >= 500 else "invalid_prompt"
        if providers_error(problem):
            code = error.get("code") or "server_error"

        response = self._response or _new_response("")
        events: list[JsonObject] = [] if self._response else [{"type": "response.created", "response": response}]
        failed = without(body, ("code",)) | {"status": "failed", "error": {"code": code, "message": message}}
        events.append(body | {"type": "error", "code": error.get("code"), "message": message, "param": None})
        events.append({"type": "response.failed", "response": response | failed})
        return "".join(map(self.encode, events))


def write_error(problem: Problem, status: int) -> JsonObject:
    return providers_error(problem) or openai_error(problem, status)


async def forward_events(
    request: ChatRequest, events: AsyncIterator[JsonObject], send: Send, keep: Keep
) -> JsonObject | None:
    """Streams the events, or returns them as one response."""
    builder = ResponseBuilder()
    as_named = {"previous_response_id": request.body.get("previous_response_id")}
    async for event in events:
        builder.add(event)
        if not request.streams or event.get("type") in FINAL_EVENTS:  # An error can still follow the last event.
            continue
        if "response" in event:
            event = event | {"response": without(object_at(event, "response"), ("counterfoil",)) | as_named}
        send(without(event, ("counterfoil",)))  # A provider must not be able to forge a verdict.
    if not builder.final:
        raise incomplete_stream()

    response: JsonObject = builder.final | as_named | {"output": builder.items()}
    if response.get("id"):
        await keep(chains.to_keep(request, response, response["id"], []))
    if not request.streams:
        return response
    send({"type": f"response.{response['status']}", "response": response})
    return None


def _with_texts(own: list[JsonObject], outgoing: Outgoing) -> list[JsonObject]:
    if outgoing.drops_own_text:
        own = [item for item in own if item["type"] != "message"]
    if not outgoing.earlier_text:
        return list(own)
    separator = "\n\n" if any(item["type"] == "message" for item in own) else ""
    return [own_message(outgoing.earlier_text + separator) | {"phase": "commentary"}, *own]


def _new_response(model: str) -> JsonObject:
    return {
        "id": f"resp_{secrets.token_hex(16)}",
        "object": "response",
        "created_at": int(clock.now().timestamp()),
        "model": model,
        "status": "in_progress",
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }


def _whole_usage(usage: JsonObject) -> JsonObject:
    """With every count that the API's clients require."""
    details = {name: zero | object_at(usage, name) for name, zero in _NO_USAGE.items() if isinstance(zero, dict)}
    return _NO_USAGE | usage | details
