"""A source that is an MCP server."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any

import anyio
from mcp import Client, ConnectionClosedError, MCPError, SessionNotFoundError, types
from mcp.shared.subscriptions import ServerEvent
from mcp.types import methods
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import TypeAdapter, ValidationError

from counterfoil import jsontext
from counterfoil.catalog.tool import Offer
from counterfoil.config.model import SourceConfig
from counterfoil.jsontext import JsonObject
from counterfoil.sources.caller import Caller
from counterfoil.sources.connection import (
    LARGEST_MESSAGE,
    Ask,
    Disconnected,
    Dispatch,
    NoAnswer,
    NotSent,
    OnProgress,
    PartialListing,
    SourceFault,
    WrongEra,
    error_result,
    is_plain,
    plain_wire_form,
    wire_form,
)
from counterfoil.sources.faults import explain, suggests_other_era
from counterfoil.sources.floor import Floor
from counterfoil.sources.http import http_transport, never_arrived
from counterfoil.sources.inbox import Inbox
from counterfoil.sources.notices import Listener
from counterfoil.sources.pipe import Pipe
from counterfoil.sources.stdio import stdio_transport

log = logging.getLogger(__name__)

_MOST_PAGES = 1000
_CAPABILITIES = "counterfoil/capabilities"
_FOR_THE_CLIENT = (types.MISSING_REQUIRED_CLIENT_CAPABILITY, types.URL_ELICITATION_REQUIRED)
_MAY_ASK = ("tools/call", "prompts/get", "resources/read")
_Request = types.Request[JsonObject, str]
_RAW: TypeAdapter[Any] = TypeAdapter(JsonObject)
_IDENTITY = types.Implementation(name="counterfoil", version=version("counterfoil"))
_CLIENT_INFO = wire_form(_IDENTITY)


@asynccontextmanager
async def connect_remote(
    name: str, config: SourceConfig, on_change: Callable[[], None], on_event: Callable[[ServerEvent], None]
) -> AsyncIterator["Remote"]:
    """`on_change` is called whenever the tools, or the connection's health, are worth checking again."""
    pipe = Pipe() if config.command else None
    remote = Remote(on_change, Floor(shared=config.kind != "http"), config.questions, pipe)
    inbox = Inbox(remote.floor, on_change, on_event)

    async def mend(message: Any, call_next: Any) -> Any:
        # The SDK stamps our own capabilities on each request, and the source needs the caller's.
        if (capabilities := message.meta.get(_CAPABILITIES)) is not None:
            message = message.with_meta({_CAPABILITIES: None, types.CLIENT_CAPABILITIES_META_KEY: capabilities})
        elif types.CLIENT_CAPABILITIES_META_KEY in message.meta:
            message = message.with_meta({types.CLIENT_CAPABILITIES_META_KEY: {}})
        result = await call_next(message)
        if message.method == "tools/list" and isinstance(result.get("tools"), list):
            result["tools"] = [tool for raw in result["tools"] if (tool := _readable(name, raw))]
        return result

    # No roots: one process serves every client, and some servers take them for what they may touch.
    client = Client(
        stdio_transport(name, config, pipe, remote.end) if pipe else http_transport(config, on_change),
        mode="legacy" if config.kind == "sse" or config.protocol == "legacy" else "auto",
        client_info=_IDENTITY,
        message_handler=inbox.on_message,
        elicitation_callback=partial(inbox.on_question, "elicitation/create") if config.questions else None,
        sampling_callback=partial(inbox.on_question, "sampling/createMessage") if config.questions else None,
        middleware=[mend],
        validate_tool_results=False,
        cache=None,
    )
    try:
        async with client, anyio.create_task_group() as group:
            remote.client, remote.listener = client, Listener(client, group, on_change)
            yield remote
            group.cancel_scope.cancel()
    except Exception as error:
        raise Disconnected(remote.ended or explain(error)) from error


class Remote:
    client: Client
    listener: Listener

    def __init__(self, on_change: Callable[[], None], floor: Floor, passes_questions: bool, pipe: Pipe | None) -> None:
        self.floor, self._pipe = floor, pipe
        self.ended: str | None = None
        self._on_change, self._passes_questions = on_change, passes_questions
        self._logs_everything = False

    @cached_property
    def is_legacy(self) -> bool:
        return self.client.protocol_version not in MODERN_PROTOCOL_VERSIONS

    def end(self, reason: str) -> None:
        self.ended = self.ended or reason
        self._on_change()

    async def list_tools(self) -> list[Offer]:
        if self.ended:
            raise Disconnected(self.ended)
        tools: list[types.Tool] = []
        cursors: list[str | None] = [None]
        while len(cursors) <= _MOST_PAGES:
            try:
                page = await self.client.session.list_tools(params=types.PaginatedRequestParams(cursor=cursors[-1]))
            except (ConnectionClosedError, SessionNotFoundError) as error:
                raise Disconnected(explain(error)) from error
            except (MCPError, ValidationError) as error:
                if self.client.server_capabilities.tools is None:
                    return []
                raise SourceFault(f"listing its tools failed: {explain(error)}") from error
            tools += page.tools
            if not page.next_cursor:
                return [Offer(wire_form(tool)) for tool in tools]
            if page.next_cursor in cursors:
                break
            cursors.append(page.next_cursor)
        raise PartialListing("its list of tools never ends", [Offer(wire_form(tool)) for tool in tools])

    async def call(self, dispatch: Dispatch) -> JsonObject:
        params = {"name": dispatch.name, "arguments": dispatch.arguments, "_meta": dispatch.meta}
        try:
            result = await self.request(
                Ask("tools/call", params | dispatch.round, dispatch.caller, dispatch.on_progress)
            )
            if is_plain(result):
                return plain_wire_form(result)
            is_whole = result.get("resultType") != "input_required"
            return wire_form(types.CallToolResult.model_validate(result)) if is_whole else result
        except MCPError as error:
            if error.code in _FOR_THE_CLIENT and dispatch.caller:
                dispatch.caller.fail(error.error.model_dump())
            # Any other code may follow the effect, and the SDK makes some up for answers that it cannot read.
            if error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND, *_FOR_THE_CLIENT):
                return error_result(error.message)
            raise NoAnswer(explain(error)) from error
        except ValidationError as error:
            raise NoAnswer(explain(error)) from error

    async def request(self, ask: Ask) -> JsonObject:
        """The result in its wire form. Raises the source's own MCPError, NotSent or NoAnswer."""
        if self.ended:
            raise NotSent(self.ended)
        if self._pipe and self._pipe.is_full:
            raise NotSent(f"it is not reading its input, of which {LARGEST_MESSAGE // 1024**2} MiB are waiting")
        params = {key: value for key, value in ask.params.items() if key != "_meta"}
        if meta := (ask.params.get("_meta") or {}) | await self._on_behalf_of(ask.caller):
            params["_meta"] = meta
        try:
            if self._pipe and ask.method == "tools/call":
                return await self._call_directly(self._pipe, params, ask.on_progress)
            return await self._request_through_sdk(ask, params)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            self._on_change()
            if isinstance(error, SessionNotFoundError):
                self.end(explain(error))
            unsent = isinstance(error, SessionNotFoundError) or never_arrived(error.__cause__)
            raise (NotSent if unsent else NoAnswer)(self.ended or explain(error)) from error
        except MCPError as error:
            if ask.method in _MAY_ASK and suggests_other_era(error, is_legacy=self.is_legacy):
                raise WrongEra(explain(error)) from error
            raise
        except ValidationError as error:
            raise NoAnswer(explain(error)) from error

    async def _request_through_sdk(self, ask: Ask, params: JsonObject) -> JsonObject:
        async def relay(progress: float, total: float | None, message: str | None) -> None:
            assert ask.on_progress
            ask.on_progress(progress, total, message)

        if ask.method == "tools/call":
            params = params | {"arguments": jsontext.disguise(params["arguments"])}
        result: JsonObject = await self.client.session.send_request(
            _Request(method=ask.method, params=params), _RAW, progress_callback=relay if ask.on_progress else None
        )
        return result

    async def _call_directly(self, pipe: Pipe, params: JsonObject, on_progress: OnProgress | None) -> JsonObject:
        """Sends what the SDK would, and accepts what it would."""
        protocol = self.client.protocol_version
        if not self.is_legacy:
            meta = params["_meta"] = dict(params.get("_meta", {}))
            meta[types.CLIENT_CAPABILITIES_META_KEY] = meta.pop(_CAPABILITIES, {})
            meta[types.PROTOCOL_VERSION_META_KEY], meta[types.CLIENT_INFO_META_KEY] = protocol, _CLIENT_INFO
        result = await pipe.request("tools/call", params, on_progress)
        if self.is_legacy:
            result.pop("resultType", None)
        if not (is_plain(result) and (self.is_legacy or "resultType" in result)):
            methods.validate_server_result("tools/call", protocol, result)
        return result

    async def _on_behalf_of(self, caller: Caller | None) -> JsonObject:
        """The `_meta` that tells a source what this caller can answer, and wants to hear."""
        if caller and not self.is_legacy:
            level = caller.log_level or ("debug" if caller.is_legacy else None)
            meta = {_CAPABILITIES: caller.capabilities if self._passes_questions else {}}
            return meta | ({types.LOG_LEVEL_META_KEY: level} if level else {})
        if caller and caller.log_level and self.client.server_capabilities.logging and not self._logs_everything:
            self._logs_everything = True  # the session is shared, so each caller's level is applied on our side
            with suppress(MCPError, ValidationError), anyio.move_on_after(2):
                await self.client.session.send_request(
                    _Request(method="logging/setLevel", params={"level": "debug"}), _RAW
                )
        return {}


def _readable(source: str, raw: Any) -> JsonObject | None:
    """One malformed tool would fail the whole listing, ours to our callers as well as theirs to us."""
    try:
        tool = {**raw, "inputSchema": {"type": "object", **(raw.get("inputSchema") or {})}}
        methods.validate_server_result("tools/list", "2025-11-25", {"tools": [{**tool, "outputSchema": None}]})
        if tool["name"].isprintable():
            return tool
    except (ValidationError, TypeError):
        pass
    log.warning(
        "Source %s: skipped a malformed tool, %.100a.", source, raw.get("name") if isinstance(raw, dict) else raw
    )
    return None
