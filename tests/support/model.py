"""A scripted model on a loopback socket. One script serves Chat Completions, Messages and Responses."""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.model_apis import MessagesApi, Refused, ResponsesApi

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

    Among chunks, a function is called for its effect, None drops the connection, and text is sent as it is. For
    Messages and Responses, the chunks are translated, and a `Raw` block or item can stand among them.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests, self.headers = [], [], None
        self.paths = []
        self.apis = {"/v1/messages": MessagesApi(), "/v1/responses": ResponsesApi()}
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def will(self, *script):
        self.script, self.requests, self.paths = list(script), [], []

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
        self.server.paths.append(self.path)
        path = self.path.partition("?")[0]
        if path.endswith("_tokens"):
            return self._json(200, {"object": "response.input_tokens", "input_tokens": len(json.dumps(request))})
        api = self.server.apis.get(path)
        try:
            api and api.check(request)
        except Refused as refused:
            return self._json(400, api.error(str(refused)))

        reply = self.server.script.pop(0) if self.server.script else 418
        reply = reply(request) if callable(reply) else reply
        with suppress(OSError):
            if isinstance(reply, int):
                message = f"No, with {self.headers['Authorization']}"
                self._json(reply, api.error(message) if api else {"error": {"message": message}})
            elif isinstance(reply, tuple):
                self._json(*reply)
            else:
                chunks = says(reply) if isinstance(reply, str) else reply
                if not api:
                    self._stream([*chunks, "data: [DONE]\n\n"])
                elif request.get("stream"):
                    self._stream(api.events(request, chunks))
                else:
                    self._json(200, api.whole(request, chunks))
        return None

    def _json(self, status, body, headers=None):
        data = json.dumps(body).encode()
        usual = {"Content-Type": "application/json", "Content-Length": len(data), "Retry-After": "0"}
        self._head(status, usual | (headers or {}))
        self.wfile.write(data)

    def _stream(self, chunks):
        self._head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for item in chunks:
            if item is None:
                return self.connection.shutdown(socket.SHUT_RDWR)
            if callable(item):
                item()
            elif isinstance(item, str):
                self.wfile.write(_framed(item))
            else:
                name = f"event: {item['type']}\n" if "type" in item else ""
                self.wfile.write(_framed(f"{name}data: {json.dumps(item)}\n\n"))
        return self.wfile.write(_framed(""))

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


def _framed(text):
    return b"%x\r\n%s\r\n" % (len(text), text.encode())
