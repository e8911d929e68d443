"""An old-protocol MCP server over HTTP with no SDK, in a thread. A test can make it forget its sessions, or fail."""

import json
import queue
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {"name": "h", "version": "1"}}
NO_SESSION = {"error": {"code": -32000, "message": "Bad Request: No valid session ID provided"}}


class HttpSource(ThreadingHTTPServer):
    """Serves Streamable HTTP at /mcp and legacy SSE at /sse. A request to /STATUS gets that status."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.sessions = set()
        self.stale_answer = (400, NO_SESSION)
        self.outage = None
        self.ran, self.hang_ups = [], []
        self.events = queue.Queue()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.events.put(None)
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_DELETE(self):
        self.answer(405)

    def do_GET(self):
        if self.path[1:].isdigit():
            return self.answer(int(self.path[1:]))
        if self.path != "/sse":
            return self.answer(405)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(b"event: endpoint\ndata: /messages\n\n")
        for message in iter(self.server.events.get, None):
            self.wfile.write(f"event: message\ndata: {json.dumps(message)}\n\n".encode())
        return None

    def do_POST(self):
        self.message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        method = self.message["method"]
        arguments = (self.message.get("params") or {}).get("arguments", {})
        if self.path[1:].isdigit():
            self.answer(int(self.path[1:]))
        elif self.server.outage:
            self.answer(self.server.outage)
        elif method == "initialize":
            session = uuid.uuid4().hex
            self.server.sessions.add(session)
            self.answer(200, {"result": HELLO}, session)
        elif self.path == "/mcp" and self.headers["Mcp-Session-Id"] not in self.server.sessions:
            self.answer(*self.server.stale_answer)
        elif "id" not in self.message:
            self.answer(202)
        elif method == "tools/list":
            self.answer(200, {"result": {"tools": [{"name": "act", "inputSchema": {"type": "object"}}]}})
        elif "hang" in arguments:
            self.hang(arguments["hang"])
        elif "status" in arguments:
            self.answer(arguments["status"], arguments.get("body"))
        elif method == "tools/call":
            self.server.ran.append(arguments)
            self.answer(200, {"result": {"content": [{"type": "text", "text": "done"}]}})
        else:
            self.answer(200, {"result": {}})

    def hang(self, where):
        """Never answers, and notes when the caller hangs up."""
        if where == "in_stream":
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            self.wfile.write(b"id: 1\ndata:\n\n")
        self.rfile.read(1)
        self.server.hang_ups.append(where)

    def answer(self, status, reply=None, session=None):
        message = reply and {"jsonrpc": "2.0", "id": self.message.get("id"), **reply}
        if self.path == "/messages" and status == 200:
            self.server.events.put(message)
            return self.answer(202)
        body = json.dumps(message).encode() if message else b""
        self.send_response(status)
        self.send_header("Content-Type", "application/json" if message else "text/plain")
        self.send_header("Content-Length", str(len(body)))
        if session:
            self.send_header("Mcp-Session-Id", session)
        self.end_headers()
        self.wfile.write(body)
        return None
