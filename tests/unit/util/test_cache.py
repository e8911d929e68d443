import asyncio

import pytest

from counterfoil.util.cache import BriefCache

pytestmark = pytest.mark.anyio


def giving(*answers):
    left = list(answers)

    async def look_up(_):
        answer = left.pop(0)
        await asyncio.sleep(0)
        if isinstance(answer, Exception):
            raise answer
        return answer

    return look_up


async def test_callers_share_an_answer_until_it_is_forgotten():
    recent = BriefCache(3600, giving(False, True))
    assert [*await asyncio.gather(recent.get("a"), recent.get("a")), await recent.get("a")] == [False] * 3
    recent.forget()
    assert await recent.get("a") is True


async def test_a_failure_and_a_miss_are_asked_again_at_once():
    recent = BriefCache(3600, giving(TimeoutError(), None, "found"))
    with pytest.raises(TimeoutError):
        await recent.get("a")
    assert [await recent.get("a") for _ in range(3)] == [None, "found", "found"]


async def test_an_answer_that_was_on_its_way_does_not_outlive_forgetting():
    recent = BriefCache(3600, giving("stale", "fresh"))
    early = asyncio.create_task(recent.get("a"))
    await asyncio.sleep(0)
    recent.forget()
    assert [await early, await recent.get("a")] == ["stale", "fresh"]
