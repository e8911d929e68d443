"""Drives the chat endpoint with the official client."""

import json
from dataclasses import dataclass

import openai

from tests.support.gateway import bare

API_KEY = "sk-the-providers-key"


def function(name, description="", **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def chat_config(model, guard=None, **settings):
    def table(name, fields):
        return f"[{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items())

    grounded = '[tools.delete_task]\ngrounded = ["task_id"]\n[tools.remove_file]\ngrounded = ["path"]\n'
    settings = {"base_url": model.url, "api_key": API_KEY} | settings
    return bare("bare", "--tasks") + grounded + table("model", settings) + table("guard", guard or {})


def user(text):
    return {"role": "user", "content": text}


@dataclass
class Answer:
    message: dict
    finish_reason: str
    ours: dict
    usage: dict

    @property
    def text(self):
        return self.message.get("content") or ""

    @property
    def verdict(self):
        return self.ours["verdict"]["status"], self.ours["verdict"]["code"]

    def results(self, *contents):
        """The messages that a client adds after making its calls."""
        pairs = zip(self.message["tool_calls"], contents, strict=True)
        return [self.message, *({"role": "tool", "tool_call_id": c["id"], "content": text} for c, text in pairs)]


class Chat:
    def __init__(self, gateway, model, streams=False):
        self.gateway, self.model, self.streams = gateway, model, streams
        self.token = gateway.new_token("chat mcp", gateway.client_id)
        self.client = openai.OpenAI(
            base_url=f"{gateway.url}/v1", api_key=self.token, max_retries=0, http_client=gateway.http
        )

    def configure(self, **settings):
        self.gateway.config.write_text(chat_config(self.model, **settings))
        self.gateway.ok("POST", "/sources/reload")

    def ask(self, messages, ours=None, key=None, client=None, **fields):
        """With the gateway's tools, unless the client's own are given."""
        ours = ({} if "tools" in fields else {"tools": ["*"]}) | (ours or {})
        fields |= {"stream": True, "stream_options": {"include_usage": True}} if self.streams else {}
        reply = (client or self.client).chat.completions.create(
            model="m",
            messages=[user(messages)] if isinstance(messages, str) else messages,
            extra_body={"counterfoil": ours},
            extra_headers={"Idempotency-Key": key} if key else None,
            **fields,
        )
        if not self.streams:
            [choice] = (whole := reply.to_dict())["choices"]
            return Answer(choice["message"], choice["finish_reason"], whole.get("counterfoil"), whole["usage"])
        message, finish_reason, chunks = {}, None, [each.to_dict() for each in reply]
        for choice in (choice for each in chunks for choice in each["choices"]):
            finish_reason = choice["finish_reason"] or finish_reason
            for name, value in choice["delta"].items():
                message[name] = message[name] + value if name in message else value
        return Answer(message, finish_reason, chunks[-1].get("counterfoil"), chunks[-1].get("usage"))

    def post(self, body, token=None, **how):
        body = {"model": "m", "messages": [user("Delete T-1.")], "stream": self.streams} | body
        return self.gateway.request("POST", "/v1/chat/completions", body, token or self.token, **how)
