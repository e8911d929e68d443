"""The CPU that a call costs in its source's connection alone, beside that of a bare request from each HTTP library.

Usage: python -m benchmarks.connections
"""

import asyncio
import gc
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial

import aiohttp
import httpx2
import uvloop
from benchmarks import gateways, source
from benchmarks.load import check

from counterfoil.config.model import SourceConfig
from counterfoil.sources.base import Connection, Dispatch
from counterfoil.sources.kinds import KINDS

CALLERS, CALLS_EACH, ROUNDS = 32, 15, 9
TASK = source.task(1)
REQUEST = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "get_task", "arguments": TASK}}
BODY = json.dumps(REQUEST).encode()
Work = Callable[[], Awaitable[None]]


async def call(connection: Connection, tool: str) -> None:
    result = await connection.call(Dispatch(tool, TASK))
    check(result["structuredContent"] == TASK, "an echo is wrong")


async def connected(stack: AsyncExitStack, where: list[str]) -> Connection:
    config = SourceConfig(**{gateways.config_key(where): where[0]}, **{"args": where[1:]} if where[1:] else {})
    opening = KINDS[config.kind]().connect("bench", config, lambda: None, lambda _: None)
    connection = await stack.enter_async_context(opening)
    await connection.list_tools()
    return connection


async def works_to_compare(stack: AsyncExitStack) -> dict[str, Work]:
    async def post_with_aiohttp() -> None:
        response = await session.post(url, data=BODY)
        check(await response.read(), "an answer is empty")

    async def post_with_httpx2() -> None:
        check((await client.post(url, content=BODY)).content, "an answer is empty")

    sources = {kind: stack.enter_context(gateways.source_of(kind, "old")) for kind in gateways.SOURCES}
    connections = {kind: await connected(stack, where) for kind, where in sources.items()}
    [url] = sources["url-json"]
    with_password = await connected(stack, [url.replace("//", "//name:word@")])
    session = await stack.enter_async_context(aiohttp.ClientSession())
    client = await stack.enter_async_context(httpx2.AsyncClient(limits=httpx2.Limits(max_keepalive_connections=None)))
    return {kind: partial(call, connection, "get_task") for kind, connection in connections.items()} | {
        "openapi, an action": partial(call, connections["openapi"], "update_task"),
        "url-json, signing in": partial(call, with_password, "get_task"),
        "a bare POST, aiohttp": post_with_aiohttp,
        "a bare POST, httpx2": post_with_httpx2,
    }


async def microseconds(work: Work) -> float:
    async def repeat() -> None:
        for _ in range(CALLS_EACH):
            await work()

    began = time.process_time()
    await asyncio.gather(*(repeat() for _ in range(CALLERS)))
    return (time.process_time() - began) / (CALLERS * CALLS_EACH) * 1e6


async def main() -> None:
    async with AsyncExitStack() as stack:
        works = await works_to_compare(stack)
        gc.freeze()
        rounds = [{name: await microseconds(work) for name, work in works.items()} for _ in range(ROUNDS)]
    for name in works:
        print(f"{min(figures[name] for figures in rounds):6.0f} us  {name}")


if __name__ == "__main__":
    uvloop.run(main())
