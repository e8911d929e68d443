"""/mcp: both protocol eras on one endpoint."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.models import InitializationOptions
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from starlette.types import Receive, Scope, Send

from counterfoil.calls.gateway import UnknownTool
from counterfoil.jsontext import JsonObject
from counterfoil.mcp import requests
from counterfoil.mcp.progress import relaying_progress
from counterfoil.node import Node

Context = ServerRequestContext[Any, Any]


class _Server(Server[Any]):
    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        return super().create_initialization_options(NotificationOptions(tools_changed=True))


class McpDoor:
    """An ASGI app. Whatever stands in front has checked Host, Origin and the token, and set `scope["auth"]`."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._bus = InMemorySubscriptionBus()
        self._listeners = ListenHandler(self._bus)
        server = _Server(
            "counterfoil",
            version=version("counterfoil"),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=self._listeners,
            get_tool_input_schema=self._input_schema,
        )
        server.add_notification_handler("notifications/initialized", types.NotificationParams, self._notify_session)
        self._manager = StreamableHTTPSessionManager(server, max_request_body_size=2 * requests.LARGEST_BODY)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # With this, the SDK lets only the client that opened a session use it.
        scope["user"] = AuthenticatedUser(AccessToken(token="", client_id=scope["auth"].client, scopes=[]))
        await requests.with_disguised_body(self._manager.handle_request, scope, receive, send)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._manager.run(), anyio.create_task_group() as group:
            group.start_soon(self._notify_listeners)
            yield
            group.cancel_scope.cancel()

    def close_streams(self) -> None:
        """An open stream of notices would keep the server from stopping."""
        self._listeners.close()

    def _input_schema(self, name: str) -> JsonObject | None:
        tool = self._node.catalog.get(name)
        return tool.advertised["inputSchema"] if tool else None

    async def _list_tools(self, context: Context, _: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        await self._node.sources.settle_briefly()
        principal = requests.principal_of(context)
        modern = context.protocol_version in MODERN_PROTOCOL_VERSIONS
        usable = [tool for tool in self._node.catalog.all() if tool.policy.enabled and principal.may_use(tool.name)]
        definitions = [tool.advertised if modern else _for_old_clients(tool.advertised) for tool in usable]
        return types.ListToolsResult.model_validate({"tools": definitions})

    async def _call_tool(self, context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            async with relaying_progress(context) as on_progress:
                result = await self._node.gateway.call(requests.call_request(context, params, on_progress))
        except UnknownTool as refusal:
            raise MCPError(types.INVALID_PARAMS, refusal.message) from None
        return types.CallToolResult.model_validate(result)

    async def _notify_listeners(self) -> None:
        async for _ in self._node.catalog.changes():
            await self._bus.publish(ToolsListChanged())

    async def _notify_session(self, context: Context, _: types.NotificationParams) -> None:
        """Runs for as long as an old-protocol session does: the SDK cancels it when the session ends."""
        async for _change in self._node.catalog.changes():
            await context.session.send_tool_list_changed()


def _for_old_clients(definition: JsonObject) -> JsonObject:
    """One output schema that is not an object's would fail their whole listing."""
    if definition.get("outputSchema", {}).get("type") == "object":
        return definition
    return {key: value for key, value in definition.items() if key != "outputSchema"}
