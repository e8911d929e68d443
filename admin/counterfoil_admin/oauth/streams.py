"""A stream of notices can outlive its token, so the token is checked again before each chunk."""

from collections.abc import Awaitable, Callable

import anyio
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from counterfoil.errors import Problem


def carries_notices(scope: Scope) -> bool:
    """For a request to an MCP endpoint. A call's own stream is left alone, or its caller would lose the receipt."""
    return scope["method"] == "GET" or "subscriptions/listen" in Headers(scope=scope).getlist("mcp-method")


def while_allowed(app: ASGIApp, check: Callable[[], Awaitable[object]]) -> ASGIApp:
    """Ends the response once `check` raises a Problem. Keep-alive pings see to a stream that is silent."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_checked(message: Message) -> None:
            if message.get("more_body"):
                try:
                    await check()
                except Problem:
                    serving.cancel()
            if not serving.cancel_called:
                await send(message)

        with anyio.CancelScope() as serving:
            await app(scope, receive, send_checked)
        if serving.cancel_called:
            await send({"type": "http.response.body", "body": b""})

    return guarded
