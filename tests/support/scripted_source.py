"""A stdio server that says what its arguments tell it to. Usage: scripted_source.py old|new. It logs every line."""

import json
import sys
import time
from pathlib import Path

IS_NEW = sys.argv[1] == "new"
ABOUT = {"capabilities": {"tools": {}, "logging": {}}}
HELLO = {"protocolVersion": "2025-11-25", "serverInfo": {"name": "scripted", "version": "1"}, **ABOUT}
DISCOVERY = {"supportedVersions": ["2026-07-28"], "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}

for line in sys.stdin:
    with Path("lines").open("a") as log:
        log.write(line)
    message = json.loads(line)
    if "id" not in message:
        continue
    reply = {"error": {"code": -32601, "message": "Method not found"}}
    if message["method"] == "server/discover" and IS_NEW:
        reply = {"result": DISCOVERY | ABOUT}
    elif message["method"] == "initialize":
        reply = {"result": HELLO}
    arguments = message.get("params", {}).get("arguments", {})
    while "deaf_until" in arguments and not Path(arguments["deaf_until"]).exists():
        time.sleep(0.01)
    if "die" in arguments:
        sys.exit(3)
    notes = [{"level": "info", "data": number} for number in range(arguments.get("logs", 0))]
    lines = [json.dumps({"jsonrpc": "2.0", "method": "notifications/message", "params": note}) for note in notes]
    token = {"progressToken": message.get("params", {}).get("_meta", {}).get("progressToken")}
    for report in arguments.get("reports", ()):
        lines.append(json.dumps({"jsonrpc": "2.0", "method": "notifications/progress", "params": token | report}))
    answer = arguments.get("say", json.dumps(reply)[1:-1])
    number = json.dumps(str(message["id"]) if "quote_id" in arguments else message["id"])
    print(*lines, f'{{"jsonrpc": "2.0", "id": {number}, {answer}}}', sep="\n", flush=True)
