"""A stdio MCP server with no SDK, cheap enough not to be what is measured. Usage: source.py old|new [TOOLS]"""

import json
import os
import sys
from collections import Counter

NEW = "2026-07-28"
TASK = {
    "type": "object",
    "properties": {
        "task_id": {"type": "string", "pattern": "^T-[0-9]+$", "description": "The task's id."},
        "title": {"type": "string", "maxLength": 200},
        "status": {"enum": ["open", "in_progress", "done"]},
        "priority": {"type": "integer", "minimum": 1, "maximum": 5},
        "labels": {"type": "array", "items": {"type": "string"}, "maxItems": 20},
        "assignee": {
            "type": "object",
            "properties": {"name": {"type": "string"}, "email": {"type": "string"}},
            "required": ["name"],
        },
    },
    "required": ["task_id"],
    "additionalProperties": False,
}
ROWS = {
    "type": "object",
    "properties": {"rows": {"type": "integer"}, "guarded": {"type": "boolean"}, "serial": {"type": "integer"}},
}
READS = {"annotations": {"readOnlyHint": True}}
TOOLS = [
    {"name": "get_task", "description": "Look a task up.", "inputSchema": TASK, **READS},
    {"name": "update_task", "description": "Change a task.", "inputSchema": TASK},
    {"name": "list_tasks", "description": "List some tasks.", "inputSchema": ROWS, **READS},
    {"name": "export_tasks", "description": "Export some tasks.", "inputSchema": ROWS},
    {"name": "count_calls", "description": "Count this server's calls.", "inputSchema": {"type": "object"}, **READS},
]


def task(number: int) -> dict:
    return {
        "task_id": f"T-{number}",
        "title": "Renew the wildcard certificate before it expires",
        "status": "in_progress",
        "priority": 2,
        "labels": ["infrastructure", "security"],
        "assignee": {"name": "Platform team", "email": "platform@example.com"},
    }


def listing(rows: int, guarded: bool = False) -> dict:
    return {"tasks": [task(number) for number in range(rows)]} | ({"api_key": "made-up-key"} if guarded else {})


def result_of(method: str, params: dict, era: str, tools: list[dict], counts: Counter) -> dict | None:
    if method == "tools/call":
        counts[params["name"]] += 1
        data = counts if params["name"] == "count_calls" else params.get("arguments", {})
        data = listing(data["rows"], data.get("guarded", False)) if "rows" in data else data
        return {"content": [{"type": "text", "text": json.dumps(data)}], "structuredContent": data}
    cache = {"ttlMs": 0, "cacheScope": "private"} if era == "new" else {}
    if method == "tools/list":
        return {"tools": tools, **cache}
    if method == "server/discover" and era == "new":
        return {"supportedVersions": [NEW], "capabilities": {"tools": {}}, **cache}
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "bench", "version": "1"}}
        return {"protocolVersion": params["protocolVersion"], **about}
    return None


def reply_to(request: dict, era: str, tools: list[dict], counts: Counter) -> dict:
    result = result_of(request["method"], request.get("params") or {}, era, tools, counts)
    if result is None:
        reply = {"error": {"code": -32601, "message": "Method not found"}}
    else:
        reply = {"result": result | {"resultType": "complete"} if era == "new" else result}
    return {"jsonrpc": "2.0", "id": request["id"], **reply}


def main(era: str, count: str = "0") -> None:
    tools = TOOLS + [TOOLS[n % 2] | {"name": f"{TOOLS[n % 2]['name']}_{n}"} for n in range(len(TOOLS), int(count))]
    counts, rest = Counter(), b""
    while chunk := os.read(0, 1 << 16):
        *lines, rest = (rest + chunk).split(b"\n")
        for message in map(json.loads, lines):
            if "id" in message:
                print(json.dumps(reply_to(message, era, tools, counts)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
