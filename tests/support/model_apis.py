"""The scripted model's Messages and Responses APIs. They refuse the histories that the real ones refuse."""

import hashlib
import json
from dataclasses import dataclass
from itertools import count, groupby

_ids = count(1)


class Refused(Exception):
    pass


@dataclass
class Raw:
    """A content block or an output item, sent as it is."""

    value: dict


def _pieces(chunks):
    """Chat Completions chunks as (kind, value) pairs. The value of `text` and `thought` is a list of fragments."""
    found = []
    for chunk in chunks:
        if isinstance(chunk, Raw):
            found.append(("raw", chunk.value))
        elif not isinstance(chunk, dict) or "choices" not in chunk:
            found.append(("other", chunk))
        else:
            for choice in chunk["choices"]:
                delta = choice["delta"]
                found += [("thought", delta["reasoning_content"])] if "reasoning_content" in delta else []
                found += [("text", delta["content"])] if "content" in delta else []
                found += [("call", call) for call in delta.get("tool_calls", [])]
                found += [("finish", choice["finish_reason"])] if choice["finish_reason"] else []
    for kind, group in groupby(found, key=lambda piece: piece[0]):
        values = [value for _, value in group]
        yield from [(kind, values)] if kind in ("text", "thought") else ((kind, value) for value in values)


def _plain(value):
    """Without what clients add or drop as they please."""
    if isinstance(value, dict):
        kept = {key: _plain(item) for key, item in value.items() if item is not None and key != "cache_control"}
        if "role" in kept and isinstance(kept.get("content"), str):
            kept["content"] = [{"type": "text", "text": kept["content"]}]
        return kept
    return [_plain(item) for item in value] if isinstance(value, list) else value


class MessagesApi:
    """It thinks whenever the request enables that, and signs its thinking over all that came before."""

    model = "scripted"

    def error(self, message):
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message}, "request_id": "req_1"}

    def check(self, request):
        messages = _plain(request["messages"])
        due = set()
        for position, message in enumerate(messages):
            blocks = message["content"]
            answered = {block["tool_use_id"] for block in blocks if block["type"] == "tool_result"}
            if answered != due and message["role"] != "system":
                raise Refused(f"messages.{position}: tool_use ids and tool_result blocks do not match")
            if not blocks or any(block["type"] == "text" and not block["text"].strip() for block in blocks):
                raise Refused(f"messages.{position}: text content blocks must contain non-whitespace text")
            due = {block["id"] for block in blocks if block["type"] == "tool_use"}
            for block in blocks:
                if block["type"] == "thinking" and block["signature"] != self._sign(request, position, block):
                    raise Refused(f"messages.{position}.content.0: Invalid `signature` in `thinking` block")
        if due:
            raise Refused("tool_use ids were found without tool_result blocks")
        if self._thinks(request) and request.get("tool_choice", {}).get("type") in ("any", "tool"):
            raise Refused("Thinking may not be enabled when tool_choice forces tool use.")

    def whole(self, request, chunks):
        message = self._envelope()
        for kind, value in self._with_thought(request, chunks):
            if kind == "finish":
                message["stop_reason"] = self._stop_reason(value)
            else:
                message["content"].append(self._block(request, kind, value))
        return message

    def events(self, request, chunks):
        yield {"type": "message_start", "message": self._envelope()}
        yield {"type": "ping"}
        indexes = count()
        for kind, value in self._with_thought(request, chunks):
            if kind == "other":
                yield value
            elif kind == "finish":
                delta = {"stop_reason": self._stop_reason(value), "stop_sequence": None}
                yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 2}}
                yield {"type": "message_stop"}
            else:
                yield from self._block_events(next(indexes), self._block(request, kind, value), kind, value)

    def _block_events(self, index, block, kind, value):
        empty, deltas = {}, []
        if kind == "text":
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": text} for text in value]
        elif kind == "thought":
            empty = {"thinking": "", "signature": ""}
            deltas = [{"type": "thinking_delta", "thinking": text} for text in value]
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        elif kind == "call":
            written = value["function"]["arguments"]
            empty = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in (written[:5], written[5:])]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}

    def _block(self, request, kind, value):
        if kind == "text":
            return {"type": "text", "text": "".join(value)}
        if kind == "thought":
            block = {"type": "thinking", "thinking": "".join(value)}
            return block | {"signature": self._sign(request, len(request["messages"]), block)}
        if kind == "call":
            written = value["function"]["arguments"]
            arguments = json.loads(written) if written.endswith("}") else {}
            call_id = value["id"] or f"toolu_{next(_ids)}"
            return {"type": "tool_use", "id": call_id, "name": value["function"]["name"], "input": arguments}
        return value

    def _with_thought(self, request, chunks):
        if self._thinks(request):
            yield "thought", ["Thought ", str(next(_ids))]
        yield from _pieces(chunks)

    def _thinks(self, request):
        return request.get("thinking", {}).get("type") in ("enabled", "adaptive")

    def _sign(self, request, position, block):
        prefix = [request.get("system"), request.get("tools"), request["messages"][:position], block["thinking"]]
        return hashlib.sha256(json.dumps(_plain(prefix), sort_keys=True).encode()).hexdigest()

    def _stop_reason(self, reason):
        return {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}.get(reason, reason)

    def _envelope(self):
        return {
            "id": f"msg_{next(_ids)}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 10, "output_tokens": 1, "service_tier": "standard"},
        }


class ResponsesApi:
    """It reasons whenever the request has `reasoning`, and keeps each response for `previous_response_id`."""

    def __init__(self):
        self.stored = {}
        self.items = {}
        self.reasoning_before = {}
        self.seen = []
        """All that the latest request showed the model, with the responses that it was chained on."""

    def error(self, message):
        return {"error": {"type": "invalid_request_error", "code": None, "param": None, "message": message}}

    def check(self, request):
        self.seen = items = self._all_input(request)
        called = [item["call_id"] for item in items if item.get("type", "").endswith("_call") and "call_id" in item]
        answered = [item["call_id"] for item in items if item.get("type", "").endswith("_output")]
        if sorted(called) != sorted(answered):
            raise Refused(f"No tool output found for function call, or no call for an output: {called} {answered}")
        ids = [item["id"] for item in items if item.get("id")]
        if len(set(ids)) < len(ids):
            raise Refused("Duplicate item found.")
        for item, following in zip(items, [*items[1:], {"role": "user"}], strict=True):
            if item.get("type") == "reasoning" and following.get("role") == "user":
                raise Refused(f"Item '{item.get('id')}' was provided without its required following item.")
            reasoning = self.reasoning_before.get(item.get("id"))
            if reasoning and reasoning not in ids and request.get("store") is not False:
                raise Refused(f"Item '{item['id']}' was provided without its required 'reasoning' item.")

    def whole(self, request, chunks):
        return list(self.events(request, chunks))[-1]["response"]

    def events(self, request, chunks):
        numbers = count()
        for event in self._events(request, chunks):
            yield event | {"sequence_number": next(numbers)} if isinstance(event, dict) else event

    def _events(self, request, chunks):
        response = {
            "id": f"resp_{next(_ids)}",
            "object": "response",
            "created_at": 1,
            "model": "scripted",
            "status": "in_progress",
            "output": [],
            "parallel_tool_calls": True,
            "previous_response_id": request.get("previous_response_id"),
            "tool_choice": request.get("tool_choice", "auto"),
            "tools": request.get("tools", []),
        }
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}
        output = []
        thoughts = [("thought", ["Thought ", str(next(_ids))])] if request.get("reasoning") else []
        for kind, value in [*thoughts, *_pieces(chunks)]:
            if kind == "other":
                yield value
            elif kind == "finish":
                yield self._finish(request, response | {"output": output}, value)
            else:
                item = self._item(kind, value)
                yield from self._item_events(len(output), item, kind, value)
                output.append(item)

    def _finish(self, request, response, reason):
        output = response["output"]
        if len(output) > 1 and output[0]["type"] == "reasoning":
            self.reasoning_before[output[1]["id"]] = output[0]["id"]
        if request.get("store") is not False:
            self.stored[response["id"]] = [*self._all_input(request), *output]
            self.items |= {item["id"]: item for item in output}
        usage = {"input_tokens": 10, "output_tokens": 2, "total_tokens": 12}
        usage["input_tokens_details"] = {"cached_tokens": 1, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
        response |= {"status": "completed", "usage": usage}
        if reason in ("length", "content_filter"):
            details = {"reason": reason.replace("length", "max_output_tokens")}
            response |= {"status": "incomplete", "incomplete_details": details}
        return {"type": f"response.{response['status']}", "response": response}

    def _item(self, kind, value):
        number = next(_ids)
        if kind == "text":
            part = {"type": "output_text", "text": "".join(value), "annotations": []}
            item = {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed"}
            return item | {"content": [part]}
        if kind == "thought":
            summary = [{"type": "summary_text", "text": "".join(value)}]
            return {"type": "reasoning", "id": f"rs_{number}", "summary": summary, "encrypted_content": f"x{number}"}
        if kind == "call":
            namespace, _, name = value["function"]["name"].rpartition("/")
            item = {"type": "function_call", "id": f"fc_{number}", "call_id": value["id"] or f"call_{number}"}
            item |= {"name": name, "arguments": value["function"]["arguments"], "status": "completed"}
            return item | ({"namespace": namespace} if namespace else {})
        return value

    def _item_events(self, index, item, kind, value):
        at = {"output_index": index, "item_id": item["id"]}
        empty = {"text": {"content": []}, "call": {"arguments": ""}}.get(kind, {})
        yield {"type": "response.output_item.added", "output_index": index, "item": item | empty}
        if kind == "text":
            [part] = item["content"]
            at["content_index"] = 0
            yield {"type": "response.content_part.added", **at, "part": part | {"text": ""}}
            yield from ({"type": "response.output_text.delta", **at, "delta": text, "logprobs": []} for text in value)
            yield {"type": "response.output_text.done", **at, "text": part["text"], "logprobs": []}
            yield {"type": "response.content_part.done", **at, "part": part}
        elif kind == "call":
            yield {"type": "response.function_call_arguments.delta", **at, "delta": item["arguments"]}
            yield {"type": "response.function_call_arguments.done", **at, "arguments": item["arguments"]}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}

    def _all_input(self, request):
        given = request.get("input") or []
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        previous = request.get("previous_response_id")
        if previous and previous not in self.stored:
            raise Refused(f"Previous response with id '{previous}' not found.")
        items = [self.items[item["id"]] if item.get("type") == "item_reference" else item for item in items]
        return [*self.stored.get(previous, []), *items]
