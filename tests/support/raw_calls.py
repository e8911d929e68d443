"""Tool calls as raw HTTP, to compare the fast path with the SDK's. A header given twice forces the SDK's."""

import json
import re

from tests.support.gateway import NEW
from tests.support.tools import obj

RICH_RESULT = {
    "content": [
        {"type": "text", "text": "t", "annotations": {"audience": ["user"], "priority": 0.5}, "_meta": {"k": 1}},
        {"type": "image", "data": "aGk=", "mimeType": "image/png"},
        {"type": "audio", "data": "aGk=", "mimeType": "audio/wav"},
        {"type": "resource_link", "uri": "file:///a%20b", "name": "a"},
        {"type": "resource", "resource": {"uri": "note://x", "blob": "aGk="}},
    ],
    "structuredContent": {"a": [None, {"b": None}], "f": 1.5},
    "isError": False,
}
OLD = "2025-11-25"
VERSION, CAPABILITIES, LOG_LEVEL = (
    f"io.modelcontextprotocol/{name}" for name in ("protocolVersion", "clientCapabilities", "logLevel")
)
REPEATABLE = '[tools."*"]\nrepeat = "allow"\n'
TWICE = [("x-twice", "1"), ("x-twice", "2")]
REGIONAL = {"name": "regional", "inputSchema": obj(region={"type": "string", "x-mcp-header": "Region"})}
CHANGING = re.compile(r'call_\w+|eyJ[\w.-]+|(?<="requestState": ")[\w.-]+')
TEXT = {"type": "text", "text": "t"}


def request(tool="look", arguments=None, *, version=NEW, meta=None, headers=None, params=None, **message):
    meta = ({VERSION: NEW, CAPABILITIES: {}} if version == NEW else {}) | (meta or {})
    params = {"name": tool, "arguments": arguments or {}, "_meta": meta} | (params or {})
    given = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
    given |= {"mcp-protocol-version": version, "mcp-method": "tools/call", "mcp-name": tool} | (headers or {})
    body = {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": params} | message
    return body, [(name, value) for name, value in given.items() if value is not None]


WELL_FORMED = {
    "a look-up": {"arguments": {"a": [1, 2.5, None, 10**30, "é\u2028😀"]}},
    "an action": {"tool": "act", "id": "seven", "headers": {"content-type": "application/json; charset=utf-8"}},
    "null arguments": {"params": {"arguments": None}},
    "a lone surrogate in the result": {"tool": "act", "arguments": {"cut_emoji": True}},
    "every kind of block": {"tool": "act", "arguments": {"reply": RICH_RESULT}},
    "a list as structured content": {"arguments": {"reply": {"content": [], "structuredContent": [1]}}},
    "the source's _meta": {"arguments": {"reply": {"content": [TEXT], "_meta": {"a/b": {"c": None}}}}},
    "a null in it": {"arguments": {"reply": {"content": [TEXT], "_meta": {"a/b": None}}}},
    "a tool error": {"tool": "act", "arguments": {"reply": {"content": [TEXT], "isError": True}}},
    "no answer": {"arguments": {"rpc_error": -32603}},
    "an error for the client": {"arguments": {"rpc_error": -32021}},
    "progress": {"arguments": {"progress": 3}, "meta": {"progressToken": "p"}},
    "labels": {"meta": {"a/b": 1, "counterfoil/subject": "ann"}, "headers": {"traceparent": "00-1-2-01"}},
    "a bad label": {"meta": {"counterfoil/subject": 5}},
    "an unknown run": {"headers": {"counterfoil-run": "run_none"}},
    "a parameter's header": {"tool": "regional", "arguments": {"region": "eu"}, "headers": {"mcp-param-region": "eu"}},
    "invalid arguments": {"tool": "regional", "arguments": {"region": 5}, "headers": {"mcp-param-region": "5"}},
    "log messages": {"tool": "chatter", "arguments": {"text": "hi"}, "meta": {LOG_LEVEL: "debug"}},
    "a question": {"tool": "ask_new", "arguments": {"question": "?"}, "meta": {CAPABILITIES: {"elicitation": {}}}},
}


def post(gateway, body, headers, more=(), token=None, **how):
    headers = [*headers, *more, ("authorization", f"Bearer {token or gateway.token}")]
    content = body if isinstance(body, str) else json.dumps(body)
    return gateway.http.post(f"{gateway.url}/mcp", content=content, headers=headers, **how)


def messages(response):
    is_stream = response.headers.get("content-type", "").startswith("text/event-stream")
    return [json.loads(data) for data in (re.findall(r"data: (.*)", response.text) if is_stream else [response.text])]


def observed(gateway, *how):
    """All that the caller and the source see of a request, but for ids."""
    before = len(gateway.received())
    response = post(gateway, *how)
    sent = gateway.received()[before:]
    for call in sent:
        (call["meta"] or {}).pop("progressToken", None)
    said = CHANGING.sub("id", json.dumps(messages(response), sort_keys=True))
    return response.status_code, response.headers.get("mcp-session-id"), said, sent
