"""An HTTP/1.1 server in the test's own event loop. A test writes each answer's bytes, and sees each connection."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

HANG_UP = object()
END = b"0\r\n\r\n"


@dataclass
class Received:
    method: str
    target: str
    headers: dict
    body: bytes
    connection: int
    """The connections are numbered as they open."""

    @property
    def message(self):
        return json.loads(self.body) if self.body else {}


def head(status=200, media_type="text/event-stream", **headers):
    """Of an answer that comes in chunks."""
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} X\r\nContent-Type: {media_type}\r\nTransfer-Encoding: chunked\r\n{lines}\r\n".encode()


def chunk(data):
    data = data if isinstance(data, bytes) else data.encode(errors="surrogateescape")
    return b"%x\r\n%b\r\n" % (len(data), data)


def whole(body="", status=200, media_type="application/json", **headers):
    return head(status, media_type, **headers) + (chunk(body) if body else b"") + END


class ScriptedHttp:
    """`answer` takes a request and returns its steps. Each is bytes to write, an event to wait for, or HANG_UP."""

    def __init__(self, answer):
        self.answer = answer
        self.received, self.closed, self.writers = [], [], []

    async def serve(self, reader, writer):
        number = len(self.writers)
        self.writers.append(writer)
        with suppress(asyncio.IncompleteReadError, OSError):
            while not writer.is_closing():
                request = await _read_request(reader, number)
                self.received.append(request)
                await _take_steps(writer, self.answer(request))
        self.closed.append(number)
        writer.close()


async def _read_request(reader, connection):
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
    body = await reader.readexactly(int(headers.get("content-length", 0)))
    return Received(*first.split()[:2], headers, body, connection)


async def _take_steps(writer, steps):
    for index, step in enumerate(steps):
        if index:
            await asyncio.sleep(0.002)  # So that the steps arrive apart.
        if step is HANG_UP:
            writer.close()
        elif isinstance(step, asyncio.Event):
            await step.wait()
        else:
            writer.write(step)


@asynccontextmanager
async def scripted_http(answer, tls=None):
    script = ScriptedHttp(answer)
    server = await asyncio.start_server(script.serve, "127.0.0.1", 0, ssl=tls)
    script.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    try:
        yield script
    finally:
        server.close()
        for writer in script.writers:
            writer.transport.abort()
        await asyncio.sleep(0)


async def until(holds):
    async with asyncio.timeout(10):
        while not holds():
            await asyncio.sleep(0.002)
