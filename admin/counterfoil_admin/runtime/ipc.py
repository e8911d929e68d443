"""The two socket pairs between the supervisor and a worker: one for messages, and one to hand off connections."""

import asyncio
import itertools
import logging
import os
import pickle
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from counterfoil.errors import Problem

log = logging.getLogger(__name__)

Handlers = Mapping[str, Callable[..., Awaitable[Any]]]
"""By topic. Each is called with a message's arguments, and what it returns is the reply."""

_REPLY = "reply"
_LENGTH_BYTES = 4
_HANDOFF_TIMEOUT_SECONDS = 1


class Message(NamedTuple):
    topic: str
    arguments: tuple[Any, ...]
    request_id: int = 0
    """Pairs a reply with its request. 0 if no reply is wanted."""


class Channel:
    """Messages in both directions. They are pickled, which is safe because only our two processes hold the sockets."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._request_ids = itertools.count(1)
        self._awaited_replies: dict[int, asyncio.Future[Any]] = {}
        self._handler_tasks: set[asyncio.Task[None]] = set()

    @classmethod
    async def connect(cls, end: socket.socket) -> "Channel":
        reader, writer = await asyncio.open_unix_connection(sock=end)
        return cls(reader, writer)

    def tell(self, topic: str, *arguments: Any) -> None:
        """Sends a message that needs no reply."""
        self._send(Message(topic, arguments))

    async def ask(self, topic: str, *arguments: Any) -> Any:
        """Returns the reply. Raises the other side's Problem, or ConnectionError if it has gone."""
        if self._writer.is_closing():
            raise ConnectionError("the other process has ended")
        request_id = next(self._request_ids)
        reply = asyncio.get_running_loop().create_future()
        self._awaited_replies[request_id] = reply
        try:
            self._send(Message(topic, arguments, request_id))
            return await reply
        finally:
            del self._awaited_replies[request_id]

    async def receive(self) -> Message | None:
        """The next message, or None once the other side has gone."""
        try:
            length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            data = await self._reader.readexactly(length)
        except (EOFError, ConnectionError):
            return None
        message: Message = pickle.loads(data)
        return message

    async def listen(self, handlers: Handlers) -> None:
        """Handles messages until either side closes."""
        while message := await self.receive():
            if message.topic == _REPLY:
                self._deliver_reply(message)
                continue
            work = handlers[message.topic](*message.arguments)
            task = asyncio.create_task(self._reply(message.request_id, work))
            self._handler_tasks.add(task)
            task.add_done_callback(self._handler_tasks.discard)
        self.close()
        for reply in self._awaited_replies.values():
            if not reply.done():
                reply.set_exception(ConnectionError("the other process has ended"))

    def close(self) -> None:
        self._writer.close()

    async def flush_and_close(self) -> None:
        self.close()
        with suppress(OSError):
            await asyncio.wait_for(self._writer.wait_closed(), 2)

    def _send(self, message: Message) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def _reply(self, request_id: int, work: Awaitable[Any]) -> None:
        value = None
        error = None
        try:
            value = await work
        except Problem as problem:
            error = (problem.code, problem.message)
        except Exception:
            log.exception("A request from another process failed unexpectedly.")
            error = ("internal_error", "The gateway failed unexpectedly. Its log has the details.")
        if request_id:
            self._send(Message(_REPLY, (value, error), request_id))

    def _deliver_reply(self, message: Message) -> None:
        reply = self._awaited_replies.get(message.request_id)
        if not reply or reply.done():
            return  # whoever asked has stopped waiting
        value, error = message.arguments
        if error:
            reply.set_exception(Problem(*error))
        else:
            reply.set_result(value)


class Handoff:
    """The supervisor's side of passing an accepted connection to a worker, as a file descriptor.

    A worker acknowledges a connection before it reads from it. The supervisor holds the worker's end of the pair too,
    so it can take back a connection that is not acknowledged in time, and give it to another worker.
    """

    def __init__(self, own_end: socket.socket, worker_end: socket.socket) -> None:
        self._own_end = own_end
        self._worker_end = worker_end
        own_end.setblocking(False)
        worker_end.setblocking(False)

    async def offer(self, connection: socket.socket) -> bool:
        """Returns whether the worker took it. Raises OSError if the worker will take no more."""
        socket.send_fds(self._own_end, [b"."], [connection.fileno()])
        acknowledgement = asyncio.ensure_future(asyncio.get_running_loop().sock_recv(self._own_end, 1))
        try:
            await asyncio.wait([acknowledgement], timeout=_HANDOFF_TIMEOUT_SECONDS)
            if not acknowledgement.done() and self._take_back():
                return False
            if not await acknowledgement:
                raise ConnectionError("the worker is stopping")
            return True
        finally:
            acknowledgement.cancel()

    def close(self) -> None:
        self._own_end.close()
        self._worker_end.close()

    def _take_back(self) -> bool:
        """False if the worker has just read the offer after all."""
        try:
            return bool(self._worker_end.recv(1))  # a plain read drops the descriptor that came with the byte
        except BlockingIOError:
            return False


def accept_handoff(end: socket.socket, *, is_accepting: bool) -> list[int] | None:
    """The worker's side of `Handoff`. Returns the descriptors that have come, or None once it is to take no more."""
    try:
        offer, descriptors, _, _ = socket.recv_fds(end, 1, 1)
        if offer and is_accepting:
            end.send(b".")
            return descriptors  # empty if this process has run out of descriptors
        for descriptor in descriptors:
            os.close(descriptor)
        end.shutdown(socket.SHUT_WR)
    except BlockingIOError:
        return []
    except OSError:
        pass
    return None
