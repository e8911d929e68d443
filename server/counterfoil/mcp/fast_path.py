"""Serves a well-formed `tools/call` or `tools/list` without the SDK's HTTP transport.

The SDK starts two task groups for each request and passes a result through four models, which costs more than the whole
call path. The fast path refuses nothing: whatever it does not take goes to the SDK, which also words the refusal.
Its tests send each request both ways and compare the replies.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import anyio
import pydantic_core
from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.server.session import ServerSession
from mcp.server.streamable_http import REQUEST_CANCELLED
from mcp.shared import inbound
from mcp.types import methods
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError
from starlette.types import Scope, Send

from counterfoil.auth.principal import Principal
from counterfoil.catalog.catalog import Catalog
from counterfoil.catalog.tool import Tool
from counterfoil.errors import Refusal
from counterfoil.mcp import requests
from counterfoil.mcp.listings import METHOD as LIST_METHOD
from counterfoil.mcp.listings import Listings
from counterfoil.mcp.requests import Context
from counterfoil.mcp.sessions import Session, Sessions
from counterfoil.search.tools import CALL_TOOL, read_call
from counterfoil.sources.base import QUESTIONS, is_plain
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject

log = logging.getLogger(__name__)

_METHOD = "tools/call"
_FIELDS = {"jsonrpc", "id", "method", "params"}
_PARAMS = {"name", "arguments", "_meta"}
_PROTOCOLS_META = "io.modelcontextprotocol/"
_MAX_CACHED_ENVELOPE = 4096
_CANCELLED: JsonObject = {"error": {"code": REQUEST_CANCELLED, "message": "Request cancelled"}}
_SDK_REFRESH_SECONDS = 600  # The SDK ends a session that it has not heard from for 30 minutes.
PING_SECONDS = 15.0  # Or a proxy would take a slow call for a dead connection.
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"connection", b"keep-alive"),
    (b"x-accel-buffering", b"no"),
)


class FastPath:
    def __init__(
        self,
        answer: Callable[[Context], Awaitable[JsonObject]],
        listings: Listings,
        catalog: Catalog,
        sessions: Sessions | None,
        server_info: JsonObject,
    ) -> None:
        """With no `sessions`, legacy clients are served statelessly."""
        self._answer = answer
        self._listings = listings
        self._catalog = catalog
        self._sessions = sessions
        self._server_info = server_info
        self._uses_param_headers: dict[str, tuple[JsonObject, bool]] = {}
        """For each tool, the schema that was last looked at, and whether it names an `Mcp-Param-*` header."""

    def takes(self, scope: Scope, message: Any) -> bool:
        headers = requests.headers_of(scope)
        if not _is_plain_post(scope, headers):
            return False
        if not _is_plain_call(message):
            return _is_plain_listing(message) and self._takes_listing(scope, message)
        params = message["params"]
        version = headers.get(inbound.MCP_PROTOCOL_VERSION_HEADER, "")
        if not _envelope_of(params, version).is_valid:
            return False
        is_wrapped = params["name"] == CALL_TOOL and scope["auth"].tool_search
        try:
            name = read_call(params.get("arguments") or {})[0] if is_wrapped else params["name"]
        except Refusal:
            return False
        tool = self._catalog.get(name)
        if not tool:
            return False
        if version not in MODERN_PROTOCOL_VERSIONS:
            return not self._sessions or _may_bypass(
                self._session(scope), scope["auth"], version, tool.policy.timeout_seconds
            )
        route = inbound.classify_inbound_request(message, headers=headers)
        if not isinstance(route, inbound.InboundModernRoute):
            return False
        return is_wrapped or self._headers_match(tool, params, headers)  # The schema of `call_tool` names no header.

    def _takes_listing(self, scope: Scope, message: JsonObject) -> bool:
        headers = requests.headers_of(scope)
        version = headers.get(inbound.MCP_PROTOCOL_VERSION_HEADER, "")
        try:
            methods.validate_client_request(LIST_METHOD, version, message.get("params"))
        except ValueError:
            return False
        if version not in MODERN_PROTOCOL_VERSIONS:
            return not self._sessions or _is_own_session(self._session(scope), scope["auth"], version)
        return isinstance(inbound.classify_inbound_request(message, headers=headers), inbound.InboundModernRoute)

    async def _serve_listing(self, message: JsonObject, scope: Scope, send: Send) -> None:
        headers = requests.headers_of(scope)
        result = await self._listings.written(scope["auth"], headers[inbound.MCP_PROTOCOL_VERSION_HEADER])
        session = [(b"mcp-session-id", headers[requests.SESSION_ID].encode())] if self._session(scope) else []
        await _send_json(send, 200, b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (_json(message["id"]), result), session)

    async def serve(self, message: JsonObject, scope: Scope, send: Send) -> None:
        """Answers a message for which `takes` has just returned True."""
        if message["method"] == LIST_METHOD:
            await self._serve_listing(message, scope, send)
            return
        headers = requests.headers_of(scope)
        version = headers[inbound.MCP_PROTOCOL_VERSION_HEADER]
        reply = Reply(message, send)
        serving = anyio.CancelScope()
        context: Context = ServerRequestContext(
            session=cast(ServerSession, reply),
            lifespan_context=None,
            protocol_version=version,
            method=_METHOD,
            params=message["params"],
            request_id=message["id"],
            request=SimpleNamespace(scope=scope),  # That is all of it that a call reads.
        )
        session = None
        if requests.is_legacy(context):
            session = self._session(scope)
        else:
            reply.client_capabilities = _envelope_of(message["params"], version).capabilities
        if session:
            reply.join(headers[requests.SESSION_ID], session.context.session)
            session.fast_calls[serving] = message["id"]
        else:  # In a session, only `notifications/cancelled` cancels a call. A hang-up does not.
            requests.exchange_of(scope).on_hang_up(serving.cancel)
        try:
            outcome = 200, _CANCELLED
            with serving:
                outcome = await self._outcome(context)
            await reply.finish(*outcome)
        finally:
            reply.close()
            if session:
                del session.fast_calls[serving]

    def _session(self, scope: Scope) -> Session | None:
        if not self._sessions:
            return None
        return self._sessions.open.get(requests.headers_of(scope).get(requests.SESSION_ID))

    async def _outcome(self, context: Context) -> tuple[int, JsonObject]:
        """The HTTP status, and the `result` or `error` of the reply."""
        is_legacy = requests.is_legacy(context)
        try:
            result = await self._answer(context)
            if not is_plain(result):
                result = _checked(result, context.protocol_version)
        except MCPError as refusal:
            # The request is well formed, so JSON-RPC's general codes are the handler's own and no fault of HTTP's.
            is_general = refusal.code in (types.PARSE_ERROR, types.INVALID_REQUEST, types.INVALID_PARAMS)
            status = 200 if is_legacy or is_general else inbound.ERROR_CODE_HTTP_STATUS.get(refusal.code, 200)
            return status, {"error": refusal.error.model_dump(mode="json", exclude_none=True)}
        except Exception:
            log.exception("A call failed unexpectedly.")
            return 200, {"error": {"code": types.INTERNAL_ERROR, "message": "Internal server error"}}
        if is_legacy:
            return 200, {"result": result}
        meta = result.get("_meta", {}) | {types.SERVER_INFO_META_KEY: self._server_info}
        return 200, {"result": {"resultType": "complete", **result, "_meta": meta}}

    def _headers_match(self, tool: Tool, params: JsonObject, headers: dict[str, str]) -> bool:
        """The `Mcp-Param-*` check. Few schemas name such a header, and finding that out takes a walk of the schema."""
        schema = tool.advertised["inputSchema"]
        cached_schema, uses_headers = self._uses_param_headers.get(tool.name, (None, False))
        if cached_schema is not schema:
            uses_headers = bool(inbound.x_mcp_header_map(schema))
            self._uses_param_headers[tool.name] = (schema, uses_headers)
        if not uses_headers:
            return True
        return not inbound.validate_mcp_param_headers(schema, params.get("arguments") or {}, headers)


def _is_own_session(session: Session | None, principal: Principal, version: str) -> bool:
    """And whether the SDK has heard from it lately enough to keep it open."""
    if not session or session.may_have_ended or requests.principal_of(session.context).client != principal.client:
        return False
    if time.monotonic() - session.seen_by_sdk_at > _SDK_REFRESH_SECONDS:
        session.seen_by_sdk_at = time.monotonic()
        return False
    return version == session.context.protocol_version


def _may_bypass(session: Session | None, principal: Principal, version: str, timeout_seconds: float) -> bool:
    """Whether a call may go without the SDK's side of its session, which alone can put a question to the client."""
    if not session or not _is_own_session(session, principal, version):
        return False
    declared = session.context.session.client_capabilities
    takes_questions = any(getattr(declared, capability, None) is not None for capability in QUESTIONS.values())
    return timeout_seconds <= _SDK_REFRESH_SECONDS and not takes_questions


def _is_plain_post(scope: Scope, headers: dict[str, str]) -> bool:
    return (
        scope["method"] == "POST"
        and len(headers) == len(scope["headers"])  # No header is given twice.
        and headers.get("content-type", "").partition(";")[0] == "application/json"
        and _accepts_both(headers.get("accept", "")[:200])
    )


@lru_cache(16)
def _accepts_both(accept: str) -> bool:
    return {"application/json", "text/event-stream"} <= {kind.strip() for kind in accept.split(",")}


def _is_plain_call(message: Any) -> bool:
    if not isinstance(message, dict) or message.keys() != _FIELDS:
        return False
    if message["jsonrpc"] != "2.0" or message["method"] != _METHOD or type(message["id"]) not in (int, str):
        return False
    params = message["params"]
    if not isinstance(params, dict) or not params.keys() <= _PARAMS:
        return False
    if not isinstance(params.get("name"), str) or not isinstance(params.get("arguments"), dict | None):
        return False
    meta = params.get("_meta", {})
    return isinstance(meta, dict) and type(meta.get("progressToken", 0)) in (int, str)


def _is_plain_listing(message: Any) -> bool:
    if not isinstance(message, dict) or message.keys() | {"params"} != _FIELDS:
        return False
    if message["jsonrpc"] != "2.0" or message["method"] != LIST_METHOD or type(message["id"]) not in (int, str):
        return False
    params = message.get("params", {})
    return isinstance(params, dict) and params.keys() <= {"_meta"}


class _Envelope(NamedTuple):
    """The protocol's own part of a call's `_meta`."""

    is_valid: bool
    capabilities: types.ClientCapabilities | None = None


def _envelope_of(params: JsonObject, version: str) -> _Envelope:
    """A client sends the same one with every call, so the SDK's models check it only once."""
    meta = params.get("_meta", {})
    written = pydantic_core.to_json({key: meta[key] for key in meta if key.startswith(_PROTOCOLS_META)})
    read = _read_envelope if len(written) + len(version) < _MAX_CACHED_ENVELOPE else _read_envelope.__wrapped__
    return read(written, version)


@lru_cache(256)
def _read_envelope(written: bytes, version: str) -> _Envelope:
    meta = pydantic_core.from_json(written)
    try:
        methods.validate_client_request(_METHOD, version, {"name": "", "_meta": meta})
    except ValueError:  # An unknown version raises this too.
        return _Envelope(is_valid=False)
    declared = meta.get(types.CLIENT_CAPABILITIES_META_KEY)
    try:
        return _Envelope(True, types.ClientCapabilities.model_validate(declared, by_name=False) if declared else None)
    except ValidationError:
        return _Envelope(is_valid=True)


def _checked(result: JsonObject, version: str) -> JsonObject:
    """An unusual result, as the SDK's models would write it."""
    if "requestState" not in result:
        result = types.CallToolResult.model_validate(result).model_dump(by_alias=True, mode="json", exclude_none=True)
    return methods.serialize_server_result(_METHOD, version, result)


class Reply:
    """The HTTP response: plain JSON or, once a notification or a ping must go first, an event stream.

    It stands in for the SDK's `ServerSession`, and has as much of that as a call uses.
    """

    def __init__(self, request: JsonObject, send: Send) -> None:
        self.client_capabilities: types.ClientCapabilities | None = None
        self._request = request
        self._send = send
        self._session: ServerSession | None = None
        self._headers: list[tuple[bytes, bytes]] = []
        self._has_started = False
        self._is_open = True
        self._timer = asyncio.get_running_loop().call_later(PING_SECONDS, self._ping)
        self._pinging: asyncio.Task[None] | None = None

    @cached_property
    def _writing(self) -> asyncio.Lock:
        return asyncio.Lock()

    def join(self, session_id: str, session: ServerSession) -> None:
        """For a legacy client. Its session has a stream for the notifications that come after a result."""
        self._session = session
        self._headers = [(b"mcp-session-id", session_id.encode())]

    async def report_progress(self, progress: float, total: float | None, message: str | None) -> None:
        token = self._request["params"].get("_meta", {}).get("progressToken")
        params = {"progressToken": token, "progress": progress, "total": total, "message": message}
        if token is not None:
            await self._notify("notifications/progress", {k: v for k, v in params.items() if v is not None})

    async def send_notification(self, notice: Any, related_request_id: object) -> None:
        if related_request_id is not None:
            await self._notify(notice.method, notice.params)
        elif self._session:
            await self._session.send_notification(notice)

    async def finish(self, status: int, outcome: JsonObject) -> None:
        if not self._is_open:
            return None
        data = _json({"jsonrpc": "2.0", "id": self._request["id"], **outcome})
        if self._has_started:
            return await self._stream(_event(data), is_last=True)
        self._has_started = True
        self._is_open = False
        return await _send_json(self._send, status, data, self._headers)

    def close(self) -> None:
        self._is_open = False
        self._timer.cancel()
        if self._pinging:
            self._pinging.cancel()

    async def _notify(self, method: str, params: JsonObject) -> None:
        await self._stream(_event(_json({"jsonrpc": "2.0", "method": method, "params": params})))

    def _ping(self) -> None:
        async def keep_alive() -> None:
            with suppress(OSError):  # The caller has gone.
                while True:
                    await self._stream(b": ping\r\n\r\n")
                    await asyncio.sleep(PING_SECONDS)

        self._pinging = asyncio.create_task(keep_alive())

    async def _stream(self, chunk: bytes, *, is_last: bool = False) -> None:
        async with self._writing:
            if not self._is_open:
                return
            self._is_open = not is_last
            if not self._has_started:
                self._has_started = True
                headers = [*_STREAM_HEADERS, *self._headers]
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send({"type": "http.response.body", "body": chunk, "more_body": not is_last})


async def _send_json(send: Send, status: int, data: bytes, more_headers: list[tuple[bytes, bytes]]) -> None:
    headers = [(b"content-length", b"%d" % len(data)), (b"content-type", b"application/json"), *more_headers]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": data})


def _json(message: Any) -> bytes:
    # In ASCII, since some readers of an event stream end a line at U+2028.
    data = jsontext.encode(message)
    return data if data.isascii() else pydantic_core.to_json(message, inf_nan_mode="null", ensure_ascii=True)


def _event(data: bytes) -> bytes:
    return b"event: message\r\ndata: %b\r\n\r\n" % data
