"""Passes connections from the parent to a worker, over a socket pair.

A worker says that it has a connection before it reads from it, so another can have one that it left.
"""

import asyncio
import os
import socket
from contextlib import suppress

_PATIENCE_SECONDS = 1


class Hatch:
    """The parent holds both ends, so that it can take back what a worker does not come for."""

    def __init__(self, near: socket.socket, far: socket.socket) -> None:
        self._near, self._far = near, far
        for end in (near, far):
            end.setblocking(False)

    async def pass_on(self, connection: socket.socket) -> bool:
        """Whether the worker has taken it. Raises OSError if it will take no more."""
        socket.send_fds(self._near, [b"."], [connection.fileno()])
        answer = asyncio.ensure_future(asyncio.get_running_loop().sock_recv(self._near, 1))
        try:
            await asyncio.wait([answer], timeout=_PATIENCE_SECONDS)
            if not answer.done() and self._take_back():
                return False
            if not await answer:
                raise ConnectionError("the worker is stopping")
            return True
        finally:
            answer.cancel()

    def close(self) -> None:
        self._near.close()
        self._far.close()

    def _take_back(self) -> bool:
        with suppress(BlockingIOError):
            return bool(self._far.recv(1))  # the descriptor that came with it is dropped
        return False


def take(end: socket.socket, *, is_wanted: bool) -> list[int] | None:
    """The worker's side: the descriptors that have come, or None once it is to take no more."""
    try:
        given, descriptors, _, _ = socket.recv_fds(end, 1, 1)
        if given and is_wanted:
            end.send(b".")
            return descriptors  # none, if this process may open no more
        for descriptor in descriptors:
            os.close(descriptor)
        end.shutdown(socket.SHUT_WR)
    except BlockingIOError:
        return []
    except OSError:
        pass
    return None
