"""The stdio transport.

The SDK's own loses a result that holds a lone surrogate, buffers a line without limit, leaves grandchildren
behind, and does not say when or why the program ended.
"""

import asyncio
import re
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress

import anyio
import pydantic_core
from anyio.abc import Process
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.shared.message import SessionMessage

from counterfoil.config.model import SourceConfig
from counterfoil.sources.base import LARGEST_MESSAGE
from counterfoil.sources.mcp.fast_path import Pipe
from counterfoil.sources.mcp.printed import PrintedLines, excerpt
from counterfoil.sources.mcp.process import exited, run_child
from counterfoil.util import jsontext

_VERSION = rb'"jsonrpc"\s*:\s*"2.0"'
_LEADING_ID = re.compile(rb'\s*\{\s*(?:%s\s*,\s*)?"id"\s*:\s*([0-9]{1,18})\s*,(?!\s*"method")' % _VERSION)
_TRAILING_ID = re.compile(rb'"id"\s*:\s*([0-9]{1,18})\s*(?:,\s*%s\s*)?\}\s*$' % _VERSION)
_RESPONSE_FIELDS = {"jsonrpc", "id", "result"}
_KEPT_AT_EACH_END = 256
_LONGEST_PRINTED_LINE = 64 * 1024
_FLOOD_BYTES = 32 * 1024
_FLOOD_PAUSE_SECONDS = 0.01
_LOOP_TURNS_PER_NOTIFICATION = 3
_CLOSED = (anyio.ClosedResourceError, anyio.BrokenResourceError, OSError)

Streams = tuple[MemoryObjectReceiveStream[SessionMessage | Exception], MemoryObjectSendStream[SessionMessage]]


@asynccontextmanager
async def stdio_transport(
    name: str, config: SourceConfig, pipe: Pipe, on_end: Callable[[str], None]
) -> AsyncIterator[Streams]:
    to_session, incoming = anyio.create_memory_object_stream[SessionMessage | Exception](0)
    outgoing, from_session = anyio.create_memory_object_stream[SessionMessage](0)
    printed = PrintedLines(name)
    last_stderr = (b"", True)

    async def read(process: Process, done: anyio.Event) -> None:
        assert process.stdout
        with suppress(*_CLOSED):
            async for line, whole in _lines(process.stdout, LARGEST_MESSAGE):
                message = _parse(line, whole, printed)
                if message and not pipe.takes(message):
                    await to_session.send(SessionMessage(message))
                elif not isinstance(message, types.JSONRPCNotification):
                    continue
                # The SDK handles a notification in a task. It must get to run before the next line overtakes it.
                for _ in range(_LOOP_TURNS_PER_NOTIFICATION):
                    await asyncio.sleep(0)
        done.set()

    async def write(process: Process, done: anyio.Event) -> None:
        assert process.stdin
        with suppress(*_CLOSED):
            while True:
                await process.stdin.send(await pipe.outgoing())
        done.set()

    async def queue() -> None:
        with suppress(*_CLOSED):
            async for item in from_session:
                pipe.put(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode())

    async def drain_errors(process: Process) -> None:
        nonlocal last_stderr
        assert process.stderr
        with suppress(*_CLOSED):
            async for line, whole in _lines(_thinned(process.stderr, printed), _LONGEST_PRINTED_LINE):
                if line.strip():
                    last_stderr = (line, whole)
                    printed.log(line, whole)

    async def watch_exit(process: Process, done: anyio.Event) -> None:
        await exited(process, 0.25)
        await anyio.sleep(0.25)  # Its last answer may still be in the pipe.
        done.set()

    async with anyio.create_task_group() as group:
        with to_session, incoming, outgoing, from_session:
            async with run_child(config) as process:
                done = anyio.Event()

                async def report_end() -> None:
                    await done.wait()
                    with anyio.move_on_after(0.5):
                        await exited(process, 0.01)
                    await anyio.sleep(0.05)  # For its last line on stderr.
                    code = process.returncode
                    ending = "closed its pipes" if code is None else f"exited with status {code}"
                    last_words = excerpt(*last_stderr)[:300]
                    on_end(
                        f"the program {ending} after printing: {last_words}" if last_words else f"the program {ending}"
                    )
                    to_session.close()
                    pipe.close()

                for task in (read, write, watch_exit):
                    group.start_soon(task, process, done)
                group.start_soon(drain_errors, process)
                group.start_soon(queue)
                group.start_soon(report_end)
                with closing(pipe):
                    yield incoming, outgoing
        group.cancel_scope.cancel()


def _parse(line: bytes, whole: bool, printed: PrintedLines) -> types.JSONRPCMessage | None:
    if whole:
        with suppress(ValueError):
            return _message(line)
        with suppress(ValueError):
            return _message(jsontext.scrub_wire(line))
    # An answer that cannot be read fails its own call at once, and no other.
    ends = line[:256] + line[-256:]
    match = _LEADING_ID.match(line) or _TRAILING_ID.search(line[-256:])
    if match and re.search(_VERSION, ends):
        reason = "is not valid JSON-RPC" if whole else f"is larger than {LARGEST_MESSAGE // 1024**2} MiB"
        error = types.ErrorData(code=types.PARSE_ERROR, message=f"its answer {reason}")
        return types.JSONRPCError(jsonrpc="2.0", id=int(match[1]), error=error)
    printed.log(line, whole, "(stdout, not JSON-RPC) ")
    return None


def _message(line: bytes) -> types.JSONRPCMessage:
    # In two steps, this takes a quarter of the time of `validate_json`.
    data = pydantic_core.from_json(line)
    if isinstance(data, dict) and data.keys() == _RESPONSE_FIELDS:  # The adapter would try all four kinds of message.
        return types.JSONRPCResponse.model_validate(data, by_name=False)
    return types.jsonrpc_message_adapter.validate_python(data, by_name=False)


async def _thinned(chunks: AsyncIterable[bytes], printed: PrintedLines) -> AsyncIterator[bytes]:
    """Cuts out, unread, the lines that there is no room to log. Only whole lines go, so that a secret stays whole."""
    async for chunk in chunks:
        room = printed.room
        surplus = chunk.count(b"\n") - room - 2
        if surplus <= 0:
            yield chunk
        else:
            *kept, rest = chunk.split(b"\n", room + 1)
            printed.drop(surplus)
            yield b"\n".join([*kept, *rest.rsplit(b"\n", 2)[1:]])
        # Reading less often slows only the source that floods its pipe.
        if surplus > 0 or not room or len(chunk) >= _FLOOD_BYTES:
            await anyio.sleep(_FLOOD_PAUSE_SECONDS)


async def _lines(chunks: AsyncIterable[bytes], longest: int) -> AsyncIterator[tuple[bytes, bool]]:
    """Yields each line and whether it is whole. Of a longer line, only its two ends are kept."""
    pending = bytearray()
    whole = True
    async for chunk in chunks:
        pieces = chunk.split(b"\n")
        for index, piece in enumerate(pieces, start=1):
            pending += piece
            if len(pending) > longest:
                del pending[_KEPT_AT_EACH_END:-_KEPT_AT_EACH_END]
                whole = False
            if index < len(pieces):
                yield bytes(pending), whole
                pending = bytearray()
                whole = True
    if pending:
        yield bytes(pending), whole
