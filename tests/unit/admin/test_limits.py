"""The accounting behind the limits."""

import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterfoil.errors import Problem
from counterfoil_admin.http.quotas import Quota, SessionQuota


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 60), st.booleans())))
def test_no_client_holds_more_than_half_and_all_is_given_back(steps):
    quota, held = Quota("key", "the room"), []
    for client, amount, gives_back in steps:
        if gives_back and held:
            quota.release(*held.pop(0))
        try:
            quota.acquire(client, amount, 100)
        except Problem:
            continue
        held.append((client, amount))
        assert sum(n for name, n in held if name == client) <= 50
        assert sum(n for _, n in held) < 100
    for taken in held:
        quota.release(*taken)
    quota.acquire("a", 50, 100)


@pytest.mark.anyio
async def test_a_session_stops_counting_once_it_has_been_idle():
    freed, scope, streaming = [], {"auth": SimpleNamespace(client="a"), "method": "GET"}, asyncio.Event()
    sessions = SessionQuota(lambda *claim: freed.append(claim), idle_seconds=0.02)

    async def opens(scope, receive, send):
        await send({"status": 200, "headers": [(b"mcp-session-id", b"1")]})

    sessions.slots.acquire("a", 1, 2)
    await sessions.serve_opening(opens, scope, None, lambda _: asyncio.sleep(0), lambda: 7)
    asyncio.get_running_loop().call_later(0.1, streaming.set)
    await sessions.serve_within(lambda *_: streaming.wait(), scope, None, None, b"1")
    assert freed == []
    await asyncio.sleep(0.1)
    assert freed == [("a", 7)]
    sessions.slots.acquire("a", 1, 2)
