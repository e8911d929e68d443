"""Answers that stand for a moment, to spare the database a query on every call."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Hashable
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_T = TypeVar("_T")


class Recent(Generic[_Key, _T]):
    """Callers who come during a look-up share it. One that fails, or finds None, is not kept."""

    def __init__(self, seconds: float, look_up: Callable[[_Key], Coroutine[None, None, _T]]) -> None:
        self._seconds, self._look_up = seconds, look_up
        self.forget()

    def forget(self) -> None:
        self._known: dict[_Key, asyncio.Task[_T]] = {}
        self._until = time.monotonic() + self._seconds

    async def get(self, key: _Key) -> _T:
        if time.monotonic() >= self._until:
            self.forget()
        known = self._known  # a look-up that `forget` overtakes then fills a cache that is already gone

        def drop_unless_found(ended: asyncio.Task[_T]) -> None:
            if ended.cancelled() or ended.exception() or ended.result() is None:
                del known[key]

        if not (asked := known.get(key)):
            asked = known[key] = asyncio.create_task(self._look_up(key))
            asked.add_done_callback(drop_unless_found)
        return asked.result() if asked.done() else await asyncio.shield(asked)
