"""The tools of source.py over HTTP, with no framework. Usage: http_source.py PORT old|new json|sse

It is an MCP server at /mcp, and a REST API that /openapi.json describes.
"""

import asyncio
import json
import sys
from collections import Counter
from urllib.parse import parse_qs

import httptools
import uvloop
from benchmarks import source

SESSION = "bench-session"


def openapi_document(port: int) -> dict:
    fields = dict(source.TASK["properties"])
    task_id = {"name": "task_id", "in": "path", "required": True, "schema": fields.pop("task_id")}
    query = [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
    query[-1] |= {"style": "deepObject", "explode": True}
    body = {"required": True, "content": {"application/json": {"schema": {"type": "object", "properties": fields}}}}
    answers = {"responses": {"200": {"description": "JSON."}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "bench", "version": "1"},
        "servers": [{"url": f"http://127.0.0.1:{port}"}],
        "paths": {
            "/tasks/{task_id}": {
                "get": {"operationId": "get_task", "parameters": [task_id, *query], **answers},
                "patch": {"operationId": "update_task", "parameters": [task_id], "requestBody": body, **answers},
            },
            "/counts": {"get": {"operationId": "count_calls", **answers}},
        },
    }


def fields_in(query: str) -> dict:
    values = parse_qs(query)
    return {
        "title": values["title"][0],
        "status": values["status"][0],
        "priority": int(values["priority"][0]),
        "labels": values["labels"],
        "assignee": {"name": values["assignee[name]"][0], "email": values["assignee[email]"][0]},
    }


class Connection(asyncio.Protocol):
    def __init__(self, port: int, era: str, replies: str, counts: Counter) -> None:
        self._port = port
        self._era = era
        self._replies = replies
        self._counts = counts
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_begin(self) -> None:
        self._target = b""
        self._body = b""

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_body(self, part: bytes) -> None:
        self._body += part

    def on_message_complete(self) -> None:
        method = self._parser.get_method()
        path, _, query = self._target.decode().partition("?")
        if path == "/mcp" and method == b"POST":
            self._answer_mcp(json.loads(self._body))
        elif path == "/openapi.json":
            self._send_json(openapi_document(self._port))
        elif path == "/counts":
            self._send_json(self._counts)
        elif path.startswith("/tasks/"):
            is_look_up = method == b"GET"
            self._counts["get_task" if is_look_up else "update_task"] += 1
            fields = fields_in(query) if is_look_up else json.loads(self._body)
            self._send_json({"task_id": path.removeprefix("/tasks/"), **fields})
        else:
            self._send_status("405 Method Not Allowed")

    def _answer_mcp(self, message: dict) -> None:
        if "id" not in message:
            self._send_status("202 Accepted")
            return
        reply = source.reply_to(message, self._era, source.TOOLS, self._counts)
        headers = f"Mcp-Session-Id: {SESSION}\r\n" if self._era == "old" and "result" in reply else ""
        if self._replies == "sse":
            self._send_event(reply, headers)
        else:
            self._send_json(reply, headers)

    def _send_status(self, status: str) -> None:
        self._transport.write(f"HTTP/1.1 {status}\r\nContent-Length: 0\r\n\r\n".encode())

    def _send_json(self, data: dict, headers: str = "") -> None:
        body = json.dumps(data)
        head = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
        self._transport.write((head + body).encode())

    def _send_event(self, data: dict, headers: str) -> None:
        """The head, the event and the end of the stream are three writes, as they are from the SDK's server."""
        head = f"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n{headers}Transfer-Encoding: chunked\r\n\r\n"
        event = f"event: message\r\ndata: {json.dumps(data)}\r\n\r\n"
        self._write_in_turn(head, f"{len(event):x}\r\n{event}\r\n", "0\r\n\r\n")

    def _write_in_turn(self, first: str, *later: str) -> None:
        if self._transport.is_closing():
            return
        self._transport.write(first.encode())
        if later:  # uvloop would join the writes of one callback.
            asyncio.get_running_loop().call_soon(self._write_in_turn, *later)


async def main(port: str, era: str, replies: str) -> None:
    counts = Counter()
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(int(port), era, replies, counts), "127.0.0.1", int(port))
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
