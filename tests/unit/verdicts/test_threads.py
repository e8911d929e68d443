"""Verdicts are computed in threads, which clients share."""

import asyncio
import threading

import pytest

from counterfoil.util.concurrency import compute


@pytest.mark.anyio
async def test_one_clients_verdicts_do_not_take_every_thread():
    go = threading.Event()
    slow = [asyncio.create_task(compute("one", go.wait)) for _ in range(50)]
    try:
        await asyncio.sleep(0.05)
        assert await asyncio.wait_for(compute("another", abs, -1), 10) == 1
    finally:
        go.set()
    assert all(await asyncio.gather(*slow))
