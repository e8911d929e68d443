"""Parts of the application that are imported by their first request. Many gateways never serve some of them."""

from collections.abc import Awaitable, Callable, Sequence
from importlib import import_module
from typing import Any

import anyio
from starlette.responses import Response
from starlette.routing import BaseRoute, Match, Route, Router
from starlette.types import Receive, Scope, Send


def lazy_function(module: str, name: str) -> Callable[..., Awaitable[Response]]:
    """Stands for an `async` function in a module of the admin side."""
    function: Any = None

    async def call(*arguments: Any) -> Response:
        nonlocal function
        if function is None:
            # In a thread, so that the calls in flight go on meanwhile.
            function = getattr(await anyio.to_thread.run_sync(import_module, f"counterfoil_admin.{module}"), name)
        response: Response = await function(*arguments)
        return response

    return call


class LazyRoutes(BaseRoute):
    """Takes every path that it `owns`, even one that none of its routes has. So it comes after other routes."""

    def __init__(self, owns: Callable[[str], bool], load: Callable[[], Sequence[Route]]) -> None:
        self.owns = owns
        self.load = load
        self._router: Router | None = None

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return (Match.FULL if self.owns(scope["path"]) else Match.NONE), {}

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._router is None:
            routes = await anyio.to_thread.run_sync(self.load)
            self._router = self._router or Router(routes, redirect_slashes=False)
        await self._router(scope, receive, send)
