"""Watches each call on behalf of monitoring."""

from collections.abc import Awaitable, Callable

from counterfoil.calls.call import CallRequest
from counterfoil.jsontext import JsonObject


class Observer:
    async def watch(self, request: CallRequest, answer: Callable[[CallRequest], Awaitable[JsonObject]]) -> JsonObject:
        return await answer(request)
