"""A connection to an MCP server. It decides whether a failed call was not sent, or has an unknown outcome."""

import logging
import re
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any

import anyio
import httpx2
from mcp import Client, ConnectionClosedError, MCPError, SessionNotFoundError, types
from mcp.shared.inbound import MCP_METHOD_HEADER, MCP_PROTOCOL_VERSION_HEADER
from mcp.shared.subscriptions import ServerEvent
from mcp.types import methods
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import TypeAdapter, ValidationError

from counterfoil.catalog.tool import Offer
from counterfoil.config.model import SourceConfig
from counterfoil.sources.base import (
    LARGEST_MESSAGE,
    Caller,
    Connection,
    Disconnected,
    Dispatch,
    NoAnswer,
    NotSent,
    OnProgress,
    PartialListing,
    Request,
    SourceFault,
    is_plain,
    plain_wire_form,
    wire_form,
)
from counterfoil.sources.mcp.attribution import Attribution
from counterfoil.sources.mcp.errors import HttpError, WrongProtocol, explain, never_arrived, suggests_wrong_protocol
from counterfoil.sources.mcp.fast_path import FastPath, Pipe
from counterfoil.sources.mcp.notifications import Inbox, Subscriptions
from counterfoil.sources.mcp.pages import read_pages
from counterfoil.sources.mcp.stdio import stdio_transport
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.values import error_result

log = logging.getLogger(__name__)

_PING_SECONDS = 2
_CAPABILITIES = "counterfoil/capabilities"  # Carries the caller's capabilities past the SDK. It is never sent.
_FOR_THE_CLIENT = (types.MISSING_REQUIRED_CLIENT_CAPABILITY, types.URL_ELICITATION_REQUIRED)
_BEFORE_THE_TOOL = (types.HEADER_MISMATCH, types.UNSUPPORTED_PROTOCOL_VERSION)
_ABOUT_THE_SESSION = re.compile(r"session|initiali[sz]", re.IGNORECASE)
_MAY_ASK = ("tools/call", "prompts/get", "resources/read")
_SdkRequest = types.Request[JsonObject, str]
_RAW: TypeAdapter[Any] = TypeAdapter(JsonObject)
_IDENTITY = types.Implementation(name="counterfoil", version=version("counterfoil"))
_CLIENT_INFO = wire_form(_IDENTITY)


@asynccontextmanager
async def connect_mcp(
    name: str,
    config: SourceConfig,
    on_change: Callable[[], None],
    on_event: Callable[[ServerEvent], None],
    auth: httpx2.Auth | None = None,
) -> AsyncIterator["McpConnection"]:
    attribution = Attribution(has_request_streams=config.kind == "http")
    connection = McpConnection(on_change, attribution, config.questions)
    inbox = Inbox(name, attribution, on_change, on_event)
    warnings: set[str] = set()

    def warn_once(warning: str) -> None:
        if warning not in warnings:  # The tools are listed again every half minute.
            warnings.add(warning)
            log.warning("Source %s: %s.", name, warning)

    async def middleware(message: Any, call_next: Any) -> Any:
        # The SDK stamps our own capabilities on each request, and the source needs the caller's.
        capabilities = message.meta.get(_CAPABILITIES)
        if capabilities is not None:
            message = message.with_meta({_CAPABILITIES: None, types.CLIENT_CAPABILITIES_META_KEY: capabilities})
        elif types.CLIENT_CAPABILITIES_META_KEY in message.meta:
            message = message.with_meta({types.CLIENT_CAPABILITIES_META_KEY: {}})
        result = await call_next(message)
        if message.method == "tools/list" and isinstance(result.get("tools"), list):
            checked = [_servable(tool, warn_once) for tool in result["tools"]]
            result["tools"] = [tool for tool in checked if tool]
        return result

    # No roots: one process serves every client, and some servers take them for what they may touch.
    client = Client(
        connection.transport(name, config, auth),
        mode="legacy" if config.kind == "sse" or config.protocol == "legacy" else "auto",
        client_info=_IDENTITY,
        message_handler=inbox.on_message,
        elicitation_callback=partial(inbox.on_question, "elicitation/create") if config.questions else None,
        sampling_callback=partial(inbox.on_question, "sampling/createMessage") if config.questions else None,
        middleware=[middleware],
        validate_tool_results=False,
        cache=None,
    )
    try:
        async with client, anyio.create_task_group() as group:
            connection.client = client
            connection.subscriptions = Subscriptions(client, group, on_change)
            yield connection
            group.cancel_scope.cancel()
    except Exception as error:
        raise Disconnected(connection.ended or explain(error)) from error


class McpConnection(Connection):
    client: Client
    subscriptions: Subscriptions

    def __init__(self, on_change: Callable[[], None], attribution: Attribution, passes_questions: bool) -> None:
        self._attribution = attribution
        self._pipe: Pipe | None = None
        self._fast_path: FastPath | None = None
        self._on_change = on_change
        self._passes_questions = passes_questions
        self._logs_everything = False

    def transport(self, name: str, config: SourceConfig, auth: httpx2.Auth | None) -> AbstractAsyncContextManager[Any]:
        if config.command:
            self._fast_path = self._pipe = Pipe()
            return stdio_transport(name, config, self._pipe, self.end)
        # A config with only `command` sources needs no HTTP client.
        from counterfoil.sources.mcp.http import open_client, sse_transport
        from counterfoil.sources.mcp.streamable import StreamableHttp

        opening = open_client(config, self._on_change, auth)
        if config.kind == "sse":
            return sse_transport(str(config.url), opening)
        self._fast_path = streamable = StreamableHttp(str(config.url))
        return streamable.streams(opening)

    @cached_property
    def is_legacy(self) -> bool:
        return self.client.protocol_version not in MODERN_PROTOCOL_VERSIONS

    def end(self, reason: str) -> None:
        self.ended = self.ended or reason
        self._on_change()

    def supports(self, capability: str) -> bool:
        return getattr(self.client.server_capabilities, capability) is not None

    async def subscribe(self, uri: str) -> None:
        await self.subscriptions.subscribe(uri)

    def unsubscribe(self, uri: str) -> None:
        self.subscriptions.unsubscribe(uri)

    def sending_for(self, caller: Caller | None, party: Hashable) -> AbstractAsyncContextManager[object]:
        may_ask = self.is_legacy and self._passes_questions
        return self._attribution.sending(caller, may_ask=may_ask, party=party)

    async def list_tools(self) -> list[Offer]:
        if self.ended:
            raise Disconnected(self.ended)
        try:
            listing = await read_pages(self._page_of_tools)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            raise Disconnected(explain(error)) from error
        except (MCPError, HttpError, ValidationError) as error:
            if self._needs_new_connection(error):
                raise Disconnected(explain(error)) from error
            if self.client.server_capabilities.tools is None:
                return []
            raise SourceFault(f"listing its tools failed: {explain(error)}") from error
        offers = [Offer(wire_form(tool)) for tool in listing.items]
        if listing.why_partial:
            raise PartialListing(f"its list of tools {listing.why_partial}", offers)
        return offers

    async def _page_of_tools(self, cursor: str | None) -> tuple[list[types.Tool], str | None]:
        page = await self.client.session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
        return page.tools, page.next_cursor

    def _needs_new_connection(self, error: Exception) -> bool:
        """Whether a failed listing shows that calls would fail too, as when a server has restarted behind a proxy."""
        if isinstance(error, HttpError):
            return self.client.server_capabilities.tools is not None
        if self._pipe or not isinstance(error, MCPError):
            return False
        return error.code == types.UNSUPPORTED_PROTOCOL_VERSION or bool(_ABOUT_THE_SESSION.search(error.message))

    async def call(self, dispatch: Dispatch) -> JsonObject:
        params = {"name": dispatch.name, "arguments": dispatch.arguments, "_meta": dispatch.meta}
        request = Request("tools/call", params | dispatch.round, dispatch.caller, dispatch.on_progress)
        try:
            result = await self.request(request)
            if is_plain(result):
                return plain_wire_form(result)
            if result.get("resultType") == "input_required":
                return result
            return wire_form(types.CallToolResult.model_validate(result))
        except MCPError as error:
            if error.code in _FOR_THE_CLIENT and dispatch.caller:
                dispatch.caller.fail(error.error.model_dump())
            if error.code in _BEFORE_THE_TOOL:
                return error_result(f"The source refused the call without running it: {explain(error)}.")
            # Any other code may follow the effect, and the SDK makes some up for answers that it cannot read.
            if error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND, *_FOR_THE_CLIENT):
                return error_result(error.message)
            raise NoAnswer(explain(error)) from error
        except ValidationError as error:
            raise NoAnswer(explain(error)) from error

    async def request(self, request: Request) -> JsonObject:
        """The result in its wire form. Raises the source's own MCPError, NotSent or NoAnswer."""
        if self.ended:
            raise NotSent(self.ended)
        if self._pipe and self._pipe.is_full:
            raise NotSent(f"it is not reading its input, of which {LARGEST_MESSAGE // 1024**2} MiB are waiting")
        params = {key: value for key, value in request.params.items() if key != "_meta"}
        meta = (request.params.get("_meta") or {}) | await self._on_behalf_of(request.caller)
        if meta:
            params["_meta"] = meta
        try:
            if self._fast_path and request.method == "tools/call":
                return await self._call_on_fast_path(self._fast_path, params, request.on_progress)
            return await self._request_through_sdk(request, params)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            self._on_change()
            is_session_lost = isinstance(error, SessionNotFoundError)
            if is_session_lost:
                self.end(explain(error))
            reason = self.ended or explain(error)
            if is_session_lost or never_arrived(error.__cause__):
                raise NotSent(reason) from error
            raise NoAnswer(reason) from error
        except HttpError as error:
            if error.may_be_stale_session:
                await self._end_if_session_is_lost()
            self._check_after(request)
            if error.is_refusal:
                raise NotSent(explain(error)) from error
            raise NoAnswer(explain(error)) from error
        except MCPError as error:
            self._check_after(request)
            if request.method in _MAY_ASK and suggests_wrong_protocol(error, is_legacy=self.is_legacy):
                raise WrongProtocol(explain(error)) from error
            raise
        except ValidationError as error:
            raise NoAnswer(explain(error)) from error

    async def _end_if_session_is_lost(self) -> None:
        """A ping tells a lost session from one bad request, which must not cost every client its session.

        It is shielded, or the time limit of a call that is known not to have run could make that call unknown.
        """
        with anyio.move_on_after(_PING_SECONDS, shield=True), suppress(MCPError, ValidationError):
            try:
                await self.client.session.send_request(_SdkRequest(method="ping", params={}), _RAW)
            except HttpError as error:
                if error.may_be_stale_session:
                    self.end(f"it no longer knows our session: {error}")

    def _check_after(self, failed: Request) -> None:
        """The server behind a url may have been replaced. A listing finds out, and renews the `Mcp-Param-*` headers."""
        if not self._pipe and failed.method == "tools/call":
            self._on_change()

    async def _request_through_sdk(self, request: Request, params: JsonObject) -> JsonObject:
        async def relay(progress: float, total: float | None, message: str | None) -> None:
            assert request.on_progress
            request.on_progress(progress, total, message)

        result: JsonObject = await self.client.session.send_request(
            _SdkRequest(method=request.method, params=params),
            _RAW,
            progress_callback=relay if request.on_progress else None,
        )
        return result

    async def _call_on_fast_path(
        self, path: FastPath, params: JsonObject, on_progress: OnProgress | None
    ) -> JsonObject:
        """Sends what the SDK would, and accepts what it would."""
        protocol = self.client.protocol_version
        if not self.is_legacy:
            meta = dict(params.get("_meta", {}))
            meta[types.CLIENT_CAPABILITIES_META_KEY] = meta.pop(_CAPABILITIES, {})
            meta[types.PROTOCOL_VERSION_META_KEY] = protocol
            meta[types.CLIENT_INFO_META_KEY] = _CLIENT_INFO
            params["_meta"] = meta
        result = await path.call(params, {} if self._pipe else self._headers_for(params), on_progress)
        if self.is_legacy:
            result.pop("resultType", None)
        if not (is_plain(result) and (self.is_legacy or "resultType" in result)):
            methods.validate_server_result("tools/call", protocol, result)
        return result

    def _headers_for(self, params: JsonObject) -> dict[str, str]:
        headers = {MCP_PROTOCOL_VERSION_HEADER: self.client.protocol_version}
        if not self.is_legacy:
            headers[MCP_METHOD_HEADER] = "tools/call"
            # Only the session knows which arguments a tool wants repeated as `Mcp-Param-*` headers.
            headers |= self.client.session._headers_for_params({"method": "tools/call", "params": params}, params, None)
        return headers

    async def _on_behalf_of(self, caller: Caller | None) -> JsonObject:
        """The `_meta` that tells a source what this caller can answer, and wants to hear."""
        if caller and not self.is_legacy:
            level = caller.log_level or ("debug" if caller.is_legacy else None)
            meta = {_CAPABILITIES: caller.capabilities if self._passes_questions else {}}
            return meta | ({types.LOG_LEVEL_META_KEY: level} if level else {})
        if caller and caller.log_level and self.client.server_capabilities.logging and not self._logs_everything:
            self._logs_everything = True  # The session is shared, so we apply each caller's level ourselves.
            with suppress(MCPError, HttpError, ValidationError), anyio.move_on_after(2):
                await self.client.session.send_request(
                    _SdkRequest(method="logging/setLevel", params={"level": "debug"}), _RAW
                )
        return {}


def _servable(raw: Any, warn: Callable[[str], None]) -> JsonObject | None:
    """A listed tool as the gateway can serve it, or None if it cannot."""
    tool = _readable(raw)
    if tool is None:
        name = raw.get("name") if isinstance(raw, dict) else raw
        warn(f"skipped a malformed tool, {name!a:.100}")
        return None
    execution = tool.pop("execution", None) or {}  # The gateway runs no call as an MCP task.
    if execution.get("taskSupport") == "required":
        warn(f"skipped the tool {tool['name']!a:.100}, which runs only as an MCP task")
        return None
    return tool


def _readable(raw: Any) -> JsonObject | None:
    """None for a malformed tool. It would otherwise fail the whole listing, both the source's and our own."""
    try:
        tool = {**raw, "inputSchema": {"type": "object", **(raw.get("inputSchema") or {})}}
        methods.validate_server_result("tools/list", "2025-11-25", {"tools": [{**tool, "outputSchema": None}]})
    except (ValidationError, TypeError):
        return None
    return tool if tool["name"].isprintable() else None
