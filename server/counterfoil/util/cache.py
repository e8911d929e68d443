"""A cache that lasts a moment, to spare the database a query on every call."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Hashable
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_T = TypeVar("_T")


class BriefCache(Generic[_Key, _T]):
    """Callers who come during a look-up share it. One that fails, or finds None, is not kept."""

    def __init__(self, seconds: float, look_up: Callable[[_Key], Coroutine[None, None, _T]]) -> None:
        self._seconds = seconds
        self._look_up = look_up
        self.forget()

    def forget(self) -> None:
        self._known: dict[_Key, asyncio.Task[_T]] = {}
        self._until = time.monotonic() + self._seconds

    async def get(self, key: _Key) -> _T:
        if time.monotonic() >= self._until:
            self.forget()
        asked = self._known.get(key) or self._ask(key)
        return asked.result() if asked.done() else await asyncio.shield(asked)

    def _ask(self, key: _Key) -> asyncio.Task[_T]:
        known = self._known  # If `forget` is called meanwhile, the result goes into the old dictionary.

        def drop_unless_found(ended: asyncio.Task[_T]) -> None:
            if ended.cancelled() or ended.exception() or ended.result() is None:
                del known[key]

        asked = asyncio.create_task(self._look_up(key))
        known[key] = asked
        asked.add_done_callback(drop_unless_found)
        return asked
