"""Messages between a worker and its parent, over a socket pair that only the two of them hold."""

import asyncio
import itertools
import logging
import pickle
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from counterfoil.errors import Problem

log = logging.getLogger(__name__)

Handlers = Mapping[str, Callable[..., Awaitable[Any]]]
_ANSWER = "answer"


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count(1)
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    @classmethod
    async def over(cls, end: socket.socket) -> "Link":
        return cls(*await asyncio.open_unix_connection(sock=end))

    def tell(self, topic: str, *arguments: Any, number: int = 0) -> None:
        if not self._writer.is_closing():
            message = pickle.dumps((topic, number, arguments))
            self._writer.write(len(message).to_bytes(4) + message)

    async def ask(self, topic: str, *arguments: Any) -> Any:
        """Raises the other side's Problem, or ConnectionError if it has gone."""
        if self._writer.is_closing():
            raise ConnectionError("the other process has ended")
        number = next(self._numbers)
        self._asked[number] = asyncio.get_running_loop().create_future()
        try:
            self.tell(topic, *arguments, number=number)
            return await self._asked[number]
        finally:
            del self._asked[number]

    async def receive(self) -> Any:
        """The next message's topic, number and arguments, or None once the other side has gone."""
        with suppress(EOFError, ConnectionError):
            size = int.from_bytes(await self._reader.readexactly(4))
            return pickle.loads(await self._reader.readexactly(size))
        return None

    async def listen(self, handlers: Handlers) -> None:
        """Returns once either side has closed."""
        while message := await self.receive():
            topic, number, arguments = message
            if topic != _ANSWER:
                task = asyncio.create_task(self._answer(number, handlers[topic](*arguments)))
                self._answering.add(task)
                task.add_done_callback(self._answering.discard)
            elif (asked := self._asked.get(number)) and not asked.done():
                value, fault = arguments
                asked.set_exception(Problem(*fault)) if fault else asked.set_result(value)
        self.close()
        for asked in self._asked.values():
            if not asked.done():
                asked.set_exception(ConnectionError("the other process has ended"))

    def close(self) -> None:
        self._writer.close()

    async def flush_and_close(self) -> None:
        self.close()
        with suppress(OSError):
            await asyncio.wait_for(self._writer.wait_closed(), 2)

    async def _answer(self, number: int, work: Awaitable[Any]) -> None:
        value = fault = None
        try:
            value = await work
        except Problem as problem:
            fault = problem.code, problem.message
        except Exception:
            log.exception("A request from another process failed unexpectedly.")
            fault = "internal_error", "The gateway failed unexpectedly. Its log has the details."
        if number:
            self.tell(_ANSWER, value, fault, number=number)
