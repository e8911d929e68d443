"""/mcp: both protocol eras on one endpoint."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import anyio
from mcp import MCPError, types
from mcp.server import NotificationOptions, Server
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.models import InitializationOptions
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from counterfoil.calls.gateway import UnknownTool
from counterfoil.calls.store.calls import RECORD_WAIT_SECONDS, record_cancel
from counterfoil.mcp import requests
from counterfoil.mcp.backchannel import Context, Line
from counterfoil.mcp.fast_path import DirectLane
from counterfoil.mcp.foreign_sessions import Guests, send_notices
from counterfoil.mcp.questions import Exchanges
from counterfoil.mcp.resources import Reading
from counterfoil.mcp.results import render
from counterfoil.mcp.sessions import Sessions
from counterfoil.node import Node
from counterfoil.sources.base import Caller
from counterfoil.util.jsontext import JsonObject

_UNCACHED = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
_LARGEST_BODY = 32 * 1024 * 1024  # twice the most that [limits] allows, since a disguise makes a body longer


class _Server(Server[Any]):
    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        return super().create_initialization_options(
            NotificationOptions(prompts_changed=True, resources_changed=True, tools_changed=True)
        )


class _Way(NamedTuple):
    direct: DirectLane
    sdk: StreamableHTTPSessionManager


class McpDoor:
    """An ASGI app.

    Whatever stands in front has checked Host, Origin and the token, set `scope["auth"]`, and gathered a bounded body
    into one message.
    """

    def __init__(self, node: Node, *, stateless: bool = False) -> None:
        self._node = node
        self._sessions = sessions = Sessions(node)
        self._exchanges = Exchanges(sessions, node.database, node.membership)
        server = _Server(
            "counterfoil",
            version=version("counterfoil"),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=sessions.listen,
            get_tool_input_schema=self._input_schema,
        )
        server.add_notification_handler("notifications/initialized", types.NotificationParams, sessions.hold)
        server.add_notification_handler("notifications/cancelled", types.CancelledNotificationParams, sessions.cancel)
        server.add_request_handler("resources/subscribe", types.SubscribeRequestParams, sessions.subscribe)
        server.add_request_handler("resources/unsubscribe", types.UnsubscribeRequestParams, sessions.unsubscribe)
        server.add_request_handler("logging/setLevel", types.SetLevelRequestParams, sessions.set_level)
        server.middleware.clear()  # the SDK's own spans; a call's are made on the call path
        Reading(node.library, self._exchanges).serve_on(server)

        def way(*, stateless: bool) -> _Way:
            return _Way(
                DirectLane(self._answer, node.catalog, None if stateless else sessions, server.server_info_stamp),
                StreamableHTTPSessionManager(server, stateless=stateless, max_request_body_size=_LARGEST_BODY),
            )

        self._usual_way, self._guests_way = way(stateless=stateless), way(stateless=True)
        self._guests = Guests(sessions) if node.home.database_url and not stateless else None
        self._is_spread = stateless or bool(self._guests)
        """One client's requests may go to several processes."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        way, headers = self._usual_way, requests.headers_of(scope)
        is_old = headers.get("mcp-protocol-version") not in MODERN_PROTOCOL_VERSIONS
        session_id = headers.get(requests.SESSION_ID)
        if self._guests and is_old:
            if await self._guests.admit(scope):
                way = self._guests_way
            else:
                send = self._guests.noting_session(send)
        if is_old and way.sdk.stateless and scope["method"] == "GET":
            return await send_notices(self._sessions, scope, receive, send)
        if scope["method"] == "DELETE" and (session := self._sessions.open.get(session_id)):
            session.may_have_ended = True
        first, send = await receive(), requests.following_up(scope, send)
        assert not first.get("more_body"), "the body must come whole"
        if first.get("body"):
            first["body"] = requests.disguised(scope, first["body"])
            try:
                message = requests.parse(first["body"])
            except requests.TooDeep as refusal:
                return await JSONResponse(refusal.reply, 400)(scope, receive, send)
            if is_old and self._is_spread and isinstance(message, dict):
                await self._follow_cancels(scope, session_id, message)
            if way.direct.takes(scope, message):
                return await way.direct.serve(message, scope, requests.replaying(None, scope, receive), send)
            del message  # the SDK parses a copy of its own
        # With this, the SDK lets only the client that opened a session use it.
        scope["user"] = AuthenticatedUser(AccessToken(token="", client_id=scope["auth"].client, scopes=[]))
        return await way.sdk.handle_request(scope, requests.replaying(first, scope, receive), send)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._usual_way.sdk.run(), self._guests_way.sdk.run(), anyio.create_task_group() as group:
            group.start_soon(self._sessions.follow_catalog)
            yield
            group.cancel_scope.cancel()

    def stop_asking(self) -> None:
        """So that a call that waits for its caller does not hold up a stop."""
        self._exchanges.close()

    def close_streams(self) -> None:
        self._sessions.close_streams()

    async def _follow_cancels(self, scope: Scope, session_id: str | None, message: JsonObject) -> None:
        method, params = message.get("method"), message.get("params")
        sender = scope["auth"].client, session_id or requests.headers_of(scope).get(requests.SUBJECT)
        if method == "tools/call":
            requests.name_request(scope, (*sender, str(message.get("id"))[:255]))
        elif method == "notifications/cancelled" and isinstance(params, dict):
            record = partial(record_cancel, cancel_key=(*sender, str(params.get("requestId"))[:255]))
            await self._node.database.write_insisting(record, RECORD_WAIT_SECONDS, ["cancels"])

    def _input_schema(self, name: str) -> JsonObject | None:
        tool = self._node.catalog.get(name)
        return tool.advertised["inputSchema"] if tool else None

    async def _list_tools(self, context: Context, _: types.PaginatedRequestParams | None) -> Any:
        await self._node.sources.settle_briefly()
        principal = requests.principal_of(context)
        modern = not requests.is_legacy(context)
        usable = [tool for tool in self._node.catalog.all() if tool.policy.enabled and principal.may_use(tool.name)]
        definitions = [tool.advertised if modern else _for_old_clients(tool.advertised) for tool in usable]
        # Not as a model: the SDK validates it anyway, and each copy of a long list is dear.
        return {"tools": definitions} | (_UNCACHED if modern else {})

    async def _call_tool(self, context: Context, _: types.CallToolRequestParams) -> Any:
        result = await self._answer(context)
        return result if "requestState" in result else types.CallToolResult.model_validate(result)

    async def _answer(self, context: Context) -> JsonObject:
        request = requests.call_request(context)
        tool, key = self._node.catalog.get(request.keywords["tool"]), request.keywords["key"]

        async def call(caller: Caller, line: Line) -> JsonObject:
            on_progress = requests.on_progress(context, line.progress)
            try:
                result = await self._node.gateway.call(
                    request(
                        caller=caller, on_progress=on_progress, has_gone=line.has_gone, once_answered=line.once_answered
                    )
                )
            except UnknownTool as refusal:
                raise MCPError(types.INVALID_PARAMS, refusal.message) from None
            return render(result)

        guarded = bool(tool and tool.policy.require_receipt and (tool.policy.repeat == "guard" or key))
        return await self._exchanges.run(context, call, one_at_a_time=guarded)


def _for_old_clients(definition: JsonObject) -> JsonObject:
    """One output schema that is not an object's would fail their whole listing."""
    if definition.get("outputSchema", {}).get("type") == "object":
        return definition
    return {key: value for key, value in definition.items() if key != "outputSchema"}
