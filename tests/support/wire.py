"""HTTP on a bare socket, for requests that are sent slowly, in part, or with nobody reading the answer."""

import json
import socket
from contextlib import ExitStack
from http.client import HTTPResponse

from tests.support.gateway import NEW

MCP = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}


def call_of(tool, arguments):
    """The headers and body of a call."""
    envelope = {"io.modelcontextprotocol/protocolVersion": NEW, "io.modelcontextprotocol/clientCapabilities": {}}
    params = {"name": tool, "arguments": arguments, "_meta": envelope}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).encode()
    return MCP | {"MCP-Protocol-Version": NEW, "Mcp-Method": "tools/call", "Mcp-Name": tool}, body


def answer_on(connection):
    """The response, with its body as `text`."""
    response = HTTPResponse(connection)
    response.begin()
    response.text = response.read().decode()
    return response


class Wire(ExitStack):
    def __init__(self, gateway):
        super().__init__()
        self.gateway = gateway

    def connect(self, data=b""):
        connection = self.enter_context(socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        connection.settimeout(30)
        connection.connect(("127.0.0.1", self.gateway.port))
        connection.sendall(data)
        return connection

    def send(self, path, headers=None, body=b"", token=None, method="POST"):
        given = {"Host": "localhost", "Authorization": f"Bearer {token or self.gateway.token}"}
        given |= ({"Content-Length": len(body)} if body else {}) | (headers or {})
        head = "".join(f"{name}: {value}\r\n" for name, value in given.items())
        return self.connect(f"{method} {path} HTTP/1.1\r\n{head}\r\n".encode() + body)

    def hold(self, path="/v1/runs", length=2, token=None):
        """A request that has been admitted, and whose body is yet to come."""
        connection = self.send(path, {"Content-Length": length, "Expect": "100-continue"}, token=token)
        assert connection.recv(1000) == b"HTTP/1.1 100 Continue\r\n\r\n"
        return connection
