"""Who is given a question or a log message that names no request."""

import asyncio
import contextvars

import anyio
import pytest

from counterfoil.sources.base import Caller
from counterfoil.sources.mcp.attribution import Attribution

pytestmark = pytest.mark.anyio
both_kinds = pytest.mark.parametrize("kind", [Attribution.for_question, Attribution.for_log_message])
both_transports = pytest.mark.parametrize("has_request_streams", [False, True])


def caller(party):
    return Caller(object(), party, True, {"elicitation": {}}, "debug", None, None, None)


def given_to(attribution, kind):
    """For a message that does not come on a request's own stream."""
    return contextvars.Context().run(kind, attribution)


async def call(attribution, who, kind=Attribution.for_question, party=None):
    async with attribution.sending(who, may_ask=True, party=party):
        await asyncio.sleep(0)
        return given_to(attribution, kind)


@both_kinds
@both_transports
async def test_it_is_nobodys_once_two_clients_have_called(kind, has_request_streams):
    attribution = Attribution(has_request_streams=has_request_streams)
    first = caller("a")
    assert await call(attribution, first, kind) is first
    assert await call(attribution, caller("b"), kind) is None
    assert await call(attribution, first, kind) is None


@both_kinds
async def test_a_message_on_a_requests_own_stream_is_that_callers(kind):
    attribution = Attribution(has_request_streams=True)
    await call(attribution, caller("a"))
    second = caller("b")
    async with attribution.sending(second, may_ask=True):
        assert kind(attribution) is second
        stream = contextvars.copy_context()
    assert stream.run(kind, attribution) is None


async def test_one_clients_sessions_take_turns_and_are_each_asked():
    attribution = Attribution(has_request_streams=False)
    sessions = [caller("a") for _ in range(3)]
    assert await asyncio.gather(*(call(attribution, session) for session in sessions)) == sessions


async def test_nobody_waits_for_a_turn_where_nobody_can_be_asked():
    attribution = Attribution(has_request_streams=False)
    await call(attribution, caller("a"))
    async with attribution.sending(caller("a"), may_ask=True):
        with anyio.fail_after(30):  # a turn is waited for twice as long
            assert await call(attribution, caller("b")) is None


@pytest.mark.parametrize(("party", "is_asked"), [("a", True), ("b", False), (None, False)])
async def test_a_call_with_no_caller_counts_as_its_own_clients(party, is_asked):
    attribution = Attribution(has_request_streams=False)
    assert await call(attribution, None, party=party) is None
    session = caller("a")
    assert (await call(attribution, session) is session) == is_asked
