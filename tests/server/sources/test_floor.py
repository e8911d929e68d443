"""Who is given a question or a log message that names no request."""

import asyncio
import contextvars

import anyio
import pytest

from counterfoil.sources import floor as module
from counterfoil.sources.caller import Caller
from counterfoil.sources.floor import Floor

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def short_doubts(monkeypatch):
    monkeypatch.setattr(module, "_AFTER_END", 0.2)
    monkeypatch.setattr(module, "_ASKS_AFTER_CANCEL", 0.3)


def caller(party, *, askable=True):
    return Caller(object(), party, False, {"elicitation": {}} if askable else {}, "debug", None, None, None)


def given_to(floor, *, asking):
    return contextvars.Context().run(floor.speaker, asking=asking)


async def call(floor, who, *, asking=None, may_ask=True):
    async with floor.held(who, may_ask=may_ask):
        return None if asking is None else given_to(floor, asking=asking)


@pytest.mark.parametrize("asking", [True, False])
async def test_what_follows_one_clients_call_is_not_given_to_the_next(asking):
    floor = Floor(shared=True)
    await call(floor, caller("a"))
    await call(floor, caller("b"), may_ask=False)
    assert await call(floor, caller("b"), asking=asking, may_ask=False) is None


async def test_a_caller_that_can_be_asked_is_sent_only_once_the_doubt_has_passed():
    floor, b = Floor(shared=True), caller("b")
    await call(floor, caller("a", askable=False))
    waiting = asyncio.create_task(call(floor, b, asking=True))
    await asyncio.sleep(0)
    assert given_to(floor, asking=True) is None
    assert await waiting is b


async def test_clients_that_are_asked_one_after_the_other_do_not_wait(monkeypatch):
    monkeypatch.setattr(module, "_AFTER_END", 60)
    floor = Floor(shared=True)
    with anyio.fail_after(1):
        for who in map(caller, "aba"):
            assert await call(floor, who, asking=True) is who


@pytest.mark.parametrize("asking", [True, False])
async def test_a_standalone_stream_is_nobodys_once_two_clients_have_called(monkeypatch, asking):
    monkeypatch.setattr(module, "_AFTER_END", 0)
    floor, a, b = Floor(shared=False), caller("a"), caller("b")
    assert await call(floor, a, asking=asking) is a
    async with floor.held(b, may_ask=True):
        assert (given_to(floor, asking=asking), floor.speaker(asking=asking)) == (None, b)


async def test_a_cancelled_request_delays_the_next_callers_question_and_does_not_lose_it():
    floor, b = Floor(shared=True), caller("b")
    with anyio.move_on_after(0):
        async with floor.held(caller("a"), may_ask=True):
            await anyio.sleep_forever()
    assert await call(floor, b, asking=True, may_ask=False) is None
    assert await call(floor, b, asking=True) is b
