"""An MCP server over HTTP with no SDK, so that it starts at once. It logs each call, and that line is its effect.

Usage: url_source.py NAME PORT [--legacy]. Its log is NAME.log in the current folder, and its tools are act_NAME and
look_NAME. With --legacy it has sessions, which die with it, and it answers calls in an event stream.
"""

import json
import os
import sys
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME, PORT, IS_LEGACY = sys.argv[1], int(sys.argv[2]), "--legacy" in sys.argv
LOG = os.open(f"{NAME}.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
SESSION = os.urandom(8).hex()
TOOLS = [
    {"name": f"act_{NAME}", "inputSchema": {"type": "object"}},
    {"name": f"look_{NAME}", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
]
ABOUT = {"capabilities": {"tools": {}}, "serverInfo": {"name": NAME, "version": "1"}}
UNCACHED = {} if IS_LEGACY else {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # so that a kill leaves dead connections in the gateway's pool
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):  # its caller was killed
            super().handle()

    def do_GET(self):
        self.answer(405)

    do_DELETE = do_GET  # noqa: N815

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        if len(body := self.rfile.read(length)) < length:
            return
        self.message = json.loads(body)
        method, session = self.message["method"], self.headers["Mcp-Session-Id"]
        if IS_LEGACY and method == "initialize":
            self.answer(200, {"protocolVersion": "2025-11-25", **ABOUT})
        elif IS_LEGACY and session != SESSION:
            self.answer(404 if session else 400)
        elif "id" not in self.message:
            self.answer(202)
        elif method == "server/discover":
            self.answer(200, {"supportedVersions": ["2026-07-28"], **ABOUT, **UNCACHED})
        elif method == "tools/list":
            self.answer(200, {"tools": TOOLS, **UNCACHED})
        elif method == "tools/call":
            self.call(self.message["params"])
        else:
            self.answer(200, {})

    def call(self, params):
        arguments = params.get("arguments", {})
        os.write(LOG, json.dumps({"tool": params["name"], "arguments": arguments}).encode() + b"\n")
        time.sleep(arguments.get("linger", 0))
        result = {"content": [{"type": "text", "text": json.dumps(arguments)}]}
        self.answer(200, result if IS_LEGACY else result | {"resultType": "complete"}, in_stream=IS_LEGACY)

    def answer(self, status, result=None, in_stream=False):
        text = "" if result is None else json.dumps({"jsonrpc": "2.0", "id": self.message["id"], "result": result})
        body = (f"event: message\ndata: {text}\n\n" if in_stream else text).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if in_stream else "application/json")
        self.send_header("Content-Length", str(len(body)))
        if IS_LEGACY and status == 200:
            self.send_header("Mcp-Session-Id", SESSION)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


with Server(("127.0.0.1", PORT), Handler) as server:
    print("Listening.", flush=True)
    server.serve_forever()
