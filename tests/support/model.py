"""A scripted model, as an OpenAI-compatible server on a loopback socket."""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 12, "prompt_tokens_details": {"cached_tokens": 1}}


def chunk(finish_reason=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {"id": "x", "object": "chat.completion.chunk", "created": 1, "model": "scripted", "choices": [choice]}


def says(text, finish_reason="stop"):
    pieces = [chunk(content=text[at : at + 7]) for at in range(0, len(text), 7)]
    return [*pieces, chunk(finish_reason), chunk() | {"choices": [], "usage": USAGE}]


def call(name, call_id="", **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def calls(*listed, text=""):
    *pieces, _, usage = says(text)
    return [*pieces, *(chunk(tool_calls=[c | {"index": n}]) for n, c in enumerate(listed)), chunk("tool_calls"), usage]


class ScriptedModel(ThreadingHTTPServer):
    """Each reply in `script` is a text, an HTTP status, a function of the request, or a list of chunks.

    Among chunks, a function is called for its effect, and None drops the connection.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests, self.headers = [], [], None
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def will(self, *script):
        self.script, self.requests = list(script), []

    def told(self):
        """The results and notes in its latest request."""
        return [message["content"] for message in self.requests[-1]["messages"][1:] if message["role"] != "assistant"]

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._json(200, {"data": [{"id": "team/scripted"}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.headers = self.headers
        reply = self.server.script.pop(0) if self.server.script else 418
        reply = reply(request) if callable(reply) else reply
        with suppress(OSError):
            if isinstance(reply, int):
                self._json(reply, {"error": {"message": f"No, with {self.headers['Authorization']}"}})
            elif isinstance(reply, tuple):
                self._json(*reply)
            else:
                self._stream(says(reply) if isinstance(reply, str) else reply)

    def _json(self, status, body):
        data = json.dumps(body).encode()
        self._head(status, {"Content-Type": "application/json", "Content-Length": len(data), "Retry-After": "0"})
        self.wfile.write(data)

    def _stream(self, chunks):
        self._head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for item in chunks:
            if item is None:
                return self.connection.shutdown(socket.SHUT_RDWR)
            item() if callable(item) else self.wfile.write(_framed(f"data: {json.dumps(item)}\n\n"))
        return self.wfile.write(_framed("data: [DONE]\n\n") + _framed(""))

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


def _framed(text):
    return b"%x\r\n%s\r\n" % (len(text), text.encode())
