"""Replies in OpenAI's shapes."""

import secrets
from collections.abc import Callable, Mapping

from counterfoil.chat.checkpoint import Reply
from counterfoil.chat.request import ChatRequest
from counterfoil.errors import Problem
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

Send = Callable[[JsonObject], None]


class ChatError(Problem):
    """An error whose status and type are already decided."""

    def __init__(self, code: str, message: str, status: int, kind: str, extra: JsonObject | None = None) -> None:
        super().__init__(code, message)
        self.status, self.kind, self.extra = status, kind, extra or {}


def add_usage(total: JsonObject, usage: Mapping[str, object]) -> None:
    for key, value in usage.items():
        before = total.get(key)
        if isinstance(value, dict):
            total[key] = before = before if isinstance(before, dict) else {}
            add_usage(before, value)
        elif isinstance(value, int | float) and not isinstance(value, bool):
            total[key] = value + (before if isinstance(before, int | float) else 0)


class Replier:
    """Sends the chunks of a streamed reply as they come. For any other, it keeps what the completion will need."""

    def __init__(self, request: ChatRequest, send: Send) -> None:
        self._request, self._send = request, send
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(clock.now().timestamp())}
        self.model = str(request.body.get("model") or "")
        self.shown = ""
        """The content that has gone out."""
        self._begun = False
        self._sent_reasoning = False
        self._calls: list[JsonObject] = []

    def begin(self) -> None:
        """After this, a streamed reply's status is 200."""
        if not self._begun:
            self._begun = True
            self._chunk({"role": "assistant", "content": ""})

    def show(self, delta: JsonObject) -> None:
        self.shown += delta.get("content", "")
        self._sent_reasoning |= bool(delta.keys() - {"content"})
        self._chunk(delta)

    def report(self, call: JsonObject) -> None:
        if self._request.options.show_calls:
            self._calls.append(call)
            self._chunk({}, counterfoil={"call": call})

    def finish(self, reply: Reply, run: str, usage: JsonObject) -> JsonObject | None:
        """The completion, unless it has been streamed."""
        ours: JsonObject = {"run": run, "verdict": reply.verdict}
        if self._request.options.show_calls and not self._request.streams:
            ours["calls"] = self._calls
        if reply.error:
            raise ChatError(*reply.error, 422, "counterfoil_guard", {"counterfoil": ours})
        usage = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), 0) | usage
        if not self._request.streams:
            choice = {"index": 0, "message": reply.message, "finish_reason": reply.finish_reason}
            return self._envelope("chat.completion", [choice]) | {"usage": usage, "counterfoil": ours}

        message = dict(reply.message)
        del message["role"]
        content, calls = (message.pop("content") or "").removeprefix(self.shown), message.pop("tool_calls", [])
        said = {key: value for key, value in message.items() if not (self._sent_reasoning and isinstance(value, str))}
        numbered = [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls)]
        deltas: list[JsonObject] = [said, {"content": content} if content else {}, *numbered]
        for delta in filter(None, deltas):
            self._chunk(delta)
        self._chunk({}, reply.finish_reason, counterfoil=ours)
        if self._request.wants_usage:
            self._send(self._envelope("chat.completion.chunk", []) | {"usage": usage, "counterfoil": ours})
        return None

    def _chunk(self, delta: JsonObject, finish_reason: str | None = None, **more: JsonObject) -> None:
        if self._request.streams:
            self.begin()
            choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
            self._send(self._envelope("chat.completion.chunk", [choice]) | more)

    def _envelope(self, kind: str, choices: list[JsonObject]) -> JsonObject:
        return self._head | {"object": kind, "model": self.model, "choices": choices}
