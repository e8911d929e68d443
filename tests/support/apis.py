"""Holds a conversation over Messages or Responses with the official SDK, and checks all that it gets by its types."""

import json
from dataclasses import dataclass

import anthropic
import httpx2
import openai
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

MESSAGE_EVENT = TypeAdapter(RawMessageStreamEvent)
RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)


@dataclass
class Said:
    text: str
    calls: list
    """Each is (id, name, arguments)."""
    whole: dict
    ours: dict | None

    @property
    def verdict(self):
        return self.ours["verdict"]["status"], self.ours["verdict"]["code"]


class Stopped(Exception):
    """The SDK raised an error."""

    def __init__(self, status, body):
        super().__init__(status, body)
        self.status, self.body, self.code = status, body, body["error"].get("code")
        self.message = body["error"]["message"]


def events_in(text):
    events = []
    for block in text.split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.splitlines() if not line.startswith(":"))
        if fields:
            events.append(json.loads(fields["data"]))
            assert fields["event"] == events[-1]["type"]
    return events


class _Conversation:
    def __init__(self, gateway, streams, token=None):
        self.gateway, self.streams = gateway, streams
        self.token = token or gateway.new_token("chat mcp", gateway.client_id)
        self.history, self.events, self.fields, self.response = [], [], {}, None
        self.http = httpx2.Client(trust_env=False, timeout=60, event_hooks={"response": [self._check]})

    def say(self, words, ours=None, key=None, **fields):
        """With the gateway's tools, unless the client's own are given. Later requests keep the same fields."""
        ours = ({} if "tools" in fields | self.fields else {"tools": ["*"]}) | (ours or {})
        self.fields |= fields | {"extra_body": {"counterfoil": ours} | fields.get("extra_body", {})}
        return self.send([{"role": "user", "content": words}], key)

    def send(self, added, key=None):
        try:
            return self._send(added, {"Idempotency-Key": key} if key else {})
        except (openai.APIError, anthropic.APIError):
            errors = [event for event in self.events if event["type"] == "error"]
            raise Stopped(self.response.status_code, errors[0] if errors else self.response.json()) from None

    def post(self, body, token=None, **how):
        return self.gateway.request("POST", self.path, body, token or self.token, **how)

    def _check(self, response):
        response.read()
        self.response = response
        is_stream = "event-stream" in response.headers["content-type"]
        self.events = events_in(response.text) if is_stream else []
        if is_stream:
            self._check_events(self.events)
        elif response.url.path == self.path:
            self._check_body(response)


class MessagesConversation(_Conversation):
    path = "/v1/messages"
    thinking = {"thinking": {"type": "adaptive"}}  # noqa: RUF012

    @property
    def client(self):
        return anthropic.Anthropic(base_url=self.gateway.url, api_key=self.token, max_retries=0, http_client=self.http)

    def tool(self, name, **properties):
        return {"name": name, "input_schema": {"type": "object", "properties": properties}}

    def json_format(self):
        return {"output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}}

    def give(self, said, *results, key=None):
        pairs = zip(said.calls, results, strict=True)
        blocks = [{"type": "tool_result", "tool_use_id": call[0], "content": result} for call, result in pairs]
        return self.send([{"role": "user", "content": blocks}], key)

    def _send(self, added, headers):
        fields = {"model": "m", "max_tokens": 99, "messages": self.history + added, "extra_headers": headers}
        if self.streams:
            with self.client.messages.stream(**fields | self.fields) as stream:
                whole = stream.get_final_message().to_dict()
            ours = self.events[-1].get("counterfoil")
        else:
            whole = self.client.messages.create(**fields | self.fields).to_dict()
            ours = whole.get("counterfoil")
        blocks = whole["content"]
        self.history += [*added, {"role": "assistant", "content": blocks}]
        calls = [(block["id"], block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
        return Said("".join(block.get("text", "") for block in blocks), calls, whole, ours)

    def _check_body(self, response):
        (Message if response.is_success else ErrorResponse).model_validate(response.json())

    def _check_events(self, events):
        events = [event for event in events if event["type"] != "ping"]
        for event in events:
            ErrorResponse.model_validate(event) if event["type"] == "error" else MESSAGE_EVENT.validate_python(event)
        indexes = [event["index"] for event in events if event["type"] == "content_block_start"]
        assert indexes == list(range(len(indexes)))
        assert events[-1]["type"] in ("message_stop", "error")


class ResponsesConversation(_Conversation):
    path = "/v1/responses"
    thinking = {"reasoning": {"effort": "low"}}  # noqa: RUF012

    @property
    def client(self):
        url = f"{self.gateway.url}/v1"
        return openai.OpenAI(base_url=url, api_key=self.token, max_retries=0, http_client=self.http)

    def tool(self, name, **properties):
        parameters = {"type": "object", "properties": properties}
        return {"type": "function", "name": name, "parameters": parameters, "strict": False}

    def json_format(self):
        return {"text": {"format": {"type": "json_object"}}}

    def give(self, said, *results, key=None):
        pairs = zip(said.calls, results, strict=True)
        return self.send([{"type": "function_call_output", "call_id": c[0], "output": text} for c, text in pairs], key)

    def _send(self, added, headers):
        fields = {"model": "m", "extra_headers": headers} | self._input(added) | self.fields
        if self.streams:
            with self.client.responses.stream(**fields) as stream:
                list(stream)  # The helper raises at an id that changes, or an item that is not finished.
            whole = self.events[-1]["response"]
            done = [event["item"] for event in self.events if event["type"] == "response.output_item.done"]
            assert done == whole["output"]
        else:
            whole = self.client.responses.create(**fields).to_dict()
        self._note(added, whole)
        items = whole["output"]
        calls = [(i["call_id"], i["name"], json.loads(i["arguments"])) for i in items if i["type"] == "function_call"]
        parts = [part for item in items if item["type"] == "message" for part in item["content"]]
        return Said(
            "".join(part.get("text") or part["refusal"] for part in parts), calls, whole, whole.get("counterfoil")
        )

    def _input(self, added):
        return {"input": self.history + added}

    def _note(self, added, response):
        self.history += [*added, *response["output"]]

    def _check_body(self, response):
        if response.is_success:
            Response.model_validate(response.json())
        else:
            assert response.json()["error"].keys() >= {"type", "code", "message", "param"}

    def _check_events(self, events):
        for event in events:
            RESPONSE_EVENT.validate_python(event)
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert events[0]["type"] == "response.created"
        assert events[-1]["type"] in ("response.completed", "response.incomplete", "response.failed")


class ChainedConversation(ResponsesConversation):
    """It sends only what is new, with `previous_response_id`."""

    previous = None

    def _input(self, added):
        return {"input": added} | ({"previous_response_id": self.previous} if self.previous else {})

    def _note(self, added, response):
        assert response.get("previous_response_id") == self.previous
        self.previous = response["id"]


class ReferringConversation(ResponsesConversation):
    """It sends references in place of the model's items, as Vercel's AI SDK does."""

    def _note(self, added, response):
        self.history += [*added, *({"type": "item_reference", "id": item["id"]} for item in response["output"])]
