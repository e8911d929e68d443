"""The /mcp endpoint. It serves protocol 2026-07-28, and the 2025 revisions, which this package calls legacy."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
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
from counterfoil.calls.result import CallResult
from counterfoil.calls.store.calls import RECORD_WAIT_SECONDS, record_cancel
from counterfoil.errors import Refusal
from counterfoil.mcp import requests
from counterfoil.mcp.backchannel import Backchannel
from counterfoil.mcp.fast_path import FastPath
from counterfoil.mcp.foreign_sessions import ForeignSessions, stream_notifications
from counterfoil.mcp.listings import Listings
from counterfoil.mcp.questions import Questions
from counterfoil.mcp.requests import Context
from counterfoil.mcp.resources import ResourceHandlers
from counterfoil.mcp.sessions import Sessions
from counterfoil.node import Node
from counterfoil.outcomes.gateway_errors import error_text
from counterfoil.search import tools as search
from counterfoil.sources.base import Caller
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import error_result

_MAX_BODY = 16 * 1024 * 1024  # The most that [limits] allows. The middleware in front applies the configured limit.


class _Server(Server[Any]):
    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        return super().create_initialization_options(
            NotificationOptions(prompts_changed=True, resources_changed=True, tools_changed=True)
        )


class _Transport(NamedTuple):
    """A request goes to the fast path if that takes it, and otherwise to the SDK. Both end in `_answer_call`."""

    fast_path: FastPath
    sdk: StreamableHTTPSessionManager


class McpEndpoint:
    """An ASGI app.

    The middleware in front of it has checked Host, Origin and the token, set `scope["auth"]`, and read the whole body
    into one message.
    """

    def __init__(self, node: Node, *, stateless: bool = False) -> None:
        self._gateway = node.gateway
        self._catalog = node.catalog
        self._sources = node.sources
        self._database = node.database
        self._tokens = node.tokens
        self._finder = node.finder
        self._sessions = Sessions(node.catalog, node.sources, node.resources)
        self._questions = Questions(self._sessions, node.database, node.membership)
        self._server = self._make_server()
        self._listings = Listings(node.catalog, node.sources, self._server.server_info_stamp)
        ResourceHandlers(node.resources, self._questions).add_to(self._server)

        self._transport = self._make_transport(stateless=stateless)
        self._stateless_transport = self._make_transport(stateless=True)
        has_other_nodes = bool(node.home.database_url)
        self._foreign_sessions = ForeignSessions(self._sessions) if has_other_nodes and not stateless else None
        self._has_other_processes = has_other_nodes or stateless

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = requests.headers_of(scope)
        is_legacy = headers.get("mcp-protocol-version") not in MODERN_PROTOCOL_VERSIONS
        session_id = headers.get(requests.SESSION_ID)
        transport = self._transport
        if is_legacy and self._foreign_sessions:
            if await self._foreign_sessions.strip_if_foreign(scope):
                transport = self._stateless_transport
            else:
                send = self._foreign_sessions.noting_new_session(send)
        if is_legacy and transport.sdk.stateless and scope["method"] == "GET":
            return await stream_notifications(self._sessions, scope, receive, send)
        if scope["method"] == "DELETE":
            self._sessions.note_delete(session_id)

        send = requests.noting_answer(scope, send)
        body_message = await receive()
        assert not body_message.get("more_body"), "the body must come whole"
        if body_message.get("body"):
            try:
                message = requests.parse(body_message["body"])
            except requests.UnreadableRequest as refusal:
                return await JSONResponse(refusal.reply, 400)(scope, receive, send)
            if is_legacy and self._has_other_processes and isinstance(message, dict):
                await self._share_cancellations(scope, session_id, message)
            if transport.fast_path.takes(scope, message):
                return await transport.fast_path.serve(message, scope, send)
            del message  # The SDK parses a copy of its own.

        # With this, the SDK lets only the client that opened a session use it.
        scope["user"] = AuthenticatedUser(AccessToken(token="", client_id=scope["auth"].client, scopes=[]))
        return await transport.sdk.handle_request(scope, requests.replaying(body_message, receive), send)

    async def _answer_call(self, context: Context) -> JsonObject:
        """Answers a `tools/call`. With tool search, a source's own tool of either name is reached by `call_tool`."""
        params = requests.params_of(context)
        if not requests.principal_of(context).tool_search or params["name"] not in search.DEFINITIONS:
            return await self._make_call(context, is_wrapped=False)
        try:
            if params["name"] == search.SEARCH_TOOLS:
                return await self._search(context)
            name, arguments = search.read_call(params.get("arguments") or {})
        except Refusal as refusal:
            return _render_refusal(refusal)
        unwrapped = replace(context, params=params | {"name": name, "arguments": arguments})
        return await self._make_call(unwrapped, is_wrapped=True)

    async def _search(self, context: Context) -> JsonObject:
        await self._sources.wait_briefly_for_tools()
        principal = requests.principal_of(context)
        arguments = requests.params_of(context).get("arguments") or {}
        listing = search.write_listing(await self._finder.search(principal.client, arguments, principal.may_use))
        content = [{"type": "text", "text": jsontext.dumps(listing)}]
        return {"content": content, "structuredContent": listing, "isError": False}

    async def _make_call(self, context: Context, *, is_wrapped: bool) -> JsonObject:
        """Reads the call, hands it to the call path, and renders the result."""
        make_request = requests.call_request(context)

        async def call(caller: Caller, backchannel: Backchannel) -> JsonObject:
            request = make_request(
                caller=caller,
                on_progress=requests.on_progress(context, backchannel.progress),
                has_gone=backchannel.has_gone,
                once_answered=backchannel.once_answered,
            )
            try:
                result = await self._gateway.call(request)
            except UnknownTool as refusal:
                if is_wrapped:  # `call_tool` itself exists, and the model must read why it failed.
                    return _render_refusal(refusal)
                raise MCPError(types.INVALID_PARAMS, refusal.message) from None
            return render(result)

        tool = self._catalog.get(make_request.keywords["tool"])
        has_key = bool(make_request.keywords["key"])
        blocks_repeats = bool(tool and tool.policy.require_receipt and (tool.policy.repeat == "guard" or has_key))
        return await self._questions.run(context, call, blocks_repeats=blocks_repeats)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._transport.sdk.run(), self._stateless_transport.sdk.run(), anyio.create_task_group() as group:
            group.start_soon(self._sessions.announce_tool_changes)
            group.start_soon(self._sessions.announce_client_changes, self._database, self._tokens)
            yield
            group.cancel_scope.cancel()

    def stop_asking(self) -> None:
        """So that a call which waits for its caller's answer does not hold up a shutdown."""
        self._questions.close()

    def close_streams(self) -> None:
        self._sessions.close_streams()

    def _make_server(self) -> _Server:
        sessions = self._sessions
        server = _Server(
            "counterfoil",
            version=version("counterfoil"),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=sessions.listen,
            get_tool_input_schema=self._input_schema,
        )
        server.add_notification_handler("notifications/initialized", types.NotificationParams, sessions.serve_session)
        server.add_notification_handler("notifications/cancelled", types.CancelledNotificationParams, sessions.cancel)
        server.add_request_handler("resources/subscribe", types.SubscribeRequestParams, sessions.subscribe)
        server.add_request_handler("resources/unsubscribe", types.UnsubscribeRequestParams, sessions.unsubscribe)
        server.add_request_handler("logging/setLevel", types.SetLevelRequestParams, sessions.set_level)
        server.middleware.clear()  # It only makes spans, and the call path makes its own.
        return server

    def _make_transport(self, *, stateless: bool) -> _Transport:
        sessions = None if stateless else self._sessions
        return _Transport(
            FastPath(self._answer_call, self._listings, self._catalog, sessions, self._server.server_info_stamp),
            StreamableHTTPSessionManager(self._server, stateless=stateless, max_request_body_size=_MAX_BODY),
        )

    async def _share_cancellations(self, scope: Scope, session_id: str | None, message: JsonObject) -> None:
        """A legacy client's cancellation may reach another process than its call did, so it goes through SQL."""
        method = message.get("method")
        params = message.get("params")
        client = scope["auth"].client
        sender = session_id or requests.headers_of(scope).get(requests.SUBJECT)
        if method == "tools/call":
            request_id = str(message.get("id"))[: requests.MAX_LABEL]
            requests.set_cancel_key(scope, (client, sender, request_id))
        elif method == "notifications/cancelled" and isinstance(params, dict):
            request_id = str(params.get("requestId"))[: requests.MAX_LABEL]
            record = partial(record_cancel, cancel_key=(client, sender, request_id))
            await self._database.write_with_retry(record, RECORD_WAIT_SECONDS, ["cancels"])

    def _input_schema(self, name: str) -> JsonObject | None:
        tool = self._catalog.get(name)
        return tool.advertised["inputSchema"] if tool else None

    async def _list_tools(self, context: Context, _: types.PaginatedRequestParams | None) -> Any:
        # Plain dictionaries, since the SDK validates them anyway, and copying a long list into models is slow.
        return await self._listings.result(requests.principal_of(context), context.protocol_version)

    async def _call_tool(self, context: Context, _: types.CallToolRequestParams) -> Any:
        result = await self._answer_call(context)
        is_question = "requestState" in result
        return result if is_question else types.CallToolResult.model_validate(result)


def render(result: CallResult) -> JsonObject:
    """A result in MCP's form: the tool's output, with all that the gateway adds in `_meta`."""
    meta: JsonObject = {"counterfoil/call": result.call_id}
    if result.error:
        meta["counterfoil/error"] = {"code": result.error.code, "message": result.error.message}
    if result.receipt:
        meta["counterfoil/receipt"] = result.receipt
    if result.salt:
        meta["counterfoil/salt"] = result.salt
    if result.is_replay:
        meta["counterfoil/replayed"] = True
    if result.decision:
        decision = result.decision
        meta["counterfoil/decision"] = {"kind": decision.kind, "time": decision.time.isoformat(), "note": decision.note}
    if result.earlier:
        earlier = {"call": result.earlier.call_id, "receipt": result.earlier.receipt, "salt": result.earlier.salt}
        meta["counterfoil/earlier"] = {name: value for name, value in earlier.items() if value}
    return result.output | {"_meta": result.output.get("_meta", {}) | meta}


def _render_refusal(refusal: Refusal) -> JsonObject:
    meta = {"counterfoil/error": {"code": refusal.code, "message": refusal.message}}
    return error_result(error_text(refusal.code, refusal.message)) | {"_meta": meta}
