"""A REST API on a loopback socket, which records each request and answers as it is told."""

import json
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Received:
    method: str
    target: str
    headers: object
    body: bytes


def document(paths, **more):
    return {"openapi": "3.0.3", "info": {"title": "Tasks", "version": "1"}, "paths": paths, **more}


def parameter(name, place="path", schema=None, **more):
    return {"name": name, "in": place, "schema": schema or {"type": "string"}, **more}


def body(schema, media_type="application/json", **more):
    return {"required": True, "content": {media_type: {"schema": schema, **more}}}


class RestApi(ThreadingHTTPServer):
    """Each reply in `script` is (status, body), perhaps with headers; a function of the request; or None, to hang up.

    A path in `fixed` always gets its reply, and is not recorded.
    """

    daemon_threads = True

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.script, self.received, self.fixed = [], [], {}
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def will(self, *script):
        self.script, self.received = list(script), []

    @property
    def requests(self):
        return [f"{each.method} {each.target}" for each in self.received]

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        api = self.server
        request = Received(
            self.command, self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"] or 0))
        )
        reply = api.fixed.get(self.path.partition("?")[0])
        if not reply:
            api.received.append(request)
            reply = api.script.pop(0) if api.script else (200, {})
        reply = reply(request) if callable(reply) else reply
        if reply is None:
            return self.connection.shutdown(socket.SHUT_RDWR)
        status, content, headers = (*reply, {})[:3]
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content-Type": "application/json", "Content-Length": len(data)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            return self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer  # noqa: N815

    def log_message(self, *_):
        pass
