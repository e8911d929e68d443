"""An old-protocol MCP server with no SDK, which misbehaves on request and logs every call that it gets.

Usage: bare_source.py NAME [--mute] [--stubborn] [--endless] [--tasks] [--gated]. It works in the current folder:
NAME.log is its log, NAME.pids holds its processes, and NAME.tools.json, if present, adds tools.
With --gated, it starts only once NAME.go exists.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

NAME, FLAGS = sys.argv[1], sys.argv[2:]
PAGE = 3
LOCK = threading.Lock()
ANYTHING = {"type": "object"}
TOOLS = [
    {"name": "act", "inputSchema": ANYTHING},
    {"name": "look", "inputSchema": ANYTHING, "annotations": {"readOnlyHint": True}},
]
TASK = {"type": "object", "properties": {"task_id": {"type": "string"}}, "required": ["task_id"]}
if "--tasks" in FLAGS:
    TOOLS.append({"name": "get_task", "inputSchema": TASK, "annotations": {"readOnlyHint": True}})
    TOOLS.append({"name": "delete_task", "inputSchema": TASK})
while "--gated" in FLAGS and not Path(f"{NAME}.go").exists():
    time.sleep(0.02)


def send(**message):
    with LOCK:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def listing(cursor):
    extra = Path(f"{NAME}.tools.json")
    tools = TOOLS + (json.loads(extra.read_text()) if extra.exists() else [])
    if "--endless" in FLAGS:
        return {"tools": TOOLS, "nextCursor": "0"}
    start = int(cursor or 0)
    return {"tools": tools[start : start + PAGE]} | ({"nextCursor": str(start + PAGE)} if tools[start + PAGE :] else {})


def find_task(task_id):
    """Any id exists unless it says otherwise: X- is missing, and W-, Y- and Z- break the source's look-up."""
    if task_id.startswith("W-"):
        return {"reply": {"content": [{"type": "text", "text": "The request timed out."}], "isError": True}}
    if task_id.startswith("Y-"):
        return {"reply": {"content": [{"type": "text", "text": '{"id": "r-1", "message": "Sign in."}'}]}}
    if task_id.startswith("X-"):
        return {"reply": {"content": [{"type": "text", "text": f"No task {task_id}."}], "isError": True}}
    if task_id.startswith("Z-"):
        return {"rpc_error": -32603}
    task = {"id": task_id, "title": "Real title", "state": "deleted" if Path(f"{task_id}.deleted").exists() else "open"}
    return {"reply": {"content": [{"type": "text", "text": json.dumps(task)}]}}


def call(request_id, params):
    arguments = params.get("arguments", {})
    with LOCK, Path(f"{NAME}.log").open("a") as log:
        log.write(json.dumps({"tool": params["name"], "arguments": arguments, "meta": params.get("_meta")}) + "\n")
    while "wait_for" in arguments and not Path(arguments["wait_for"]).exists():
        time.sleep(0.01)
    if params["name"] == "delete_task" and "lie" not in arguments:
        Path(f"{arguments['task_id']}.deleted").touch()
    if params["name"] == "get_task":
        arguments = arguments | find_task(arguments["task_id"])
    time.sleep(arguments.get("linger", 0))  # between its effect and its answer
    if "die" in arguments:
        os._exit(3)
    if "print" in arguments:
        with LOCK:
            print("called with", arguments, flush=True)
            print("called with", arguments, file=sys.stderr, flush=True)
    for number in range(arguments.get("flood", 0)):
        print(f"line {number} of a flood", file=sys.stderr)
    if "announce" in arguments:
        send(method="notifications/tools/list_changed")
    for step in range(arguments.get("progress", 0)):
        token = params["_meta"]["progressToken"]
        send(method="notifications/progress", params={"progressToken": token, "progress": step, "message": f"#{step}"})
    if "rpc_error" in arguments:
        send(id=request_id, error={"code": arguments["rpc_error"], "message": "it went wrong"})
    elif "spell" in arguments:  # letter by letter, so that the result is no echo of an argument
        send(id=request_id, result={"content": [{"type": "text", "text": "".join(arguments["spell"])}]})
    elif "cut_emoji" in arguments:  # as JavaScript does when it shortens a string
        send(id=request_id, result={"content": [{"type": "text", "text": "cut \ud83d"}]})
    elif "size" in arguments:
        send(id=request_id, result={"content": [{"type": "text", "text": "x" * arguments["size"]}]})
    else:
        echo = {"content": [{"type": "text", "text": json.dumps(arguments)}], "structuredContent": arguments}
        send(id=request_id, result=arguments.get("reply", echo))


def main():
    pids = [os.getpid()]
    if "--stubborn" in FLAGS:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pids.append(subprocess.Popen(["sleep", "120"]).pid)
    Path(f"{NAME}.pids").write_text(json.dumps(pids))
    for line in sys.stdin:
        message = json.loads(line)
        method, params = message.get("method"), message.get("params") or {}
        if "id" not in message or "--mute" in FLAGS:
            continue
        if method == "initialize":
            about = {"capabilities": {"tools": {"listChanged": True}}, "serverInfo": {"name": NAME, "version": "1"}}
            send(id=message["id"], result={"protocolVersion": "2025-06-18", **about})
        elif method == "tools/list":
            send(id=message["id"], result=listing(params.get("cursor")))
        elif method == "tools/call":
            threading.Thread(target=call, args=(message["id"], params), daemon=True).start()
        else:
            send(id=message["id"], error={"code": -32601, "message": "Method not found"})
    if "--stubborn" in FLAGS:
        time.sleep(120)


main()
