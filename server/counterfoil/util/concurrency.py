"""Limits on work that would otherwise fill a pool of threads which calls need too."""

import asyncio
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

import anyio

_T = TypeVar("_T")
_Ts = TypeVarTuple("_Ts")
_limits: WeakValueDictionary[tuple[str, ...], asyncio.Semaphore] = WeakValueDictionary()


def concurrency_limit(*name: str, width: int = 1) -> asyncio.Semaphore:
    """The same one for a name, for as long as anyone is in it or waiting."""
    return _limits.setdefault(name, asyncio.Semaphore(width))


async def compute(client: str, work: Callable[[*_Ts], _T], *arguments: *_Ts) -> _T:
    """In a thread. More threads would finish no sooner, and each takes the interpreter from the event loop."""
    async with concurrency_limit("compute", client), concurrency_limit("compute", width=4):
        return await anyio.to_thread.run_sync(work, *arguments)
