"""A source that is an MCP server."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any, cast

import anyio
import httpx2
from mcp import Client, ConnectionClosedError, MCPError, SessionNotFoundError, types
from mcp.types import methods
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from counterfoil import jsontext
from counterfoil.catalog.tool import Offer
from counterfoil.config.model import SourceConfig
from counterfoil.jsontext import JsonObject
from counterfoil.sources.connection import (
    Connection,
    Disconnected,
    Dispatch,
    NoAnswer,
    NotSent,
    PartialListing,
    SourceFault,
    error_result,
    wire_form,
)
from counterfoil.sources.http import TurnedAway, http_transport, never_arrived
from counterfoil.sources.stdio import stdio_transport

log = logging.getLogger(__name__)

_MOST_PAGES = 1000
_IDENTITY = types.Implementation(name="counterfoil", version=version("counterfoil"))


@asynccontextmanager
async def connect_remote(name: str, config: SourceConfig, on_change: Callable[[], None]) -> AsyncIterator[Connection]:
    """`on_change` is called whenever the tools, or the connection's health, are worth checking again."""
    remote = _Remote(on_change)

    async def on_message(message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            on_change()

    async def mend_listing(message: Any, call_next: Any) -> Any:
        result = await call_next(message)
        if message.method == "tools/list" and isinstance(result.get("tools"), list):
            result["tools"] = [tool for raw in result["tools"] if (tool := _readable(name, raw))]
        return result

    client = Client(
        stdio_transport(name, config, remote.end) if config.command else http_transport(config, on_change),
        mode="legacy" if config.kind == "sse" else "auto",
        client_info=_IDENTITY,
        message_handler=on_message,
        middleware=[mend_listing],
        validate_tool_results=False,
        cache=None,
    )
    try:
        async with client, anyio.create_task_group() as group:
            remote.client = client
            capability = client.server_capabilities.tools
            if client.protocol_version in MODERN_PROTOCOL_VERSIONS and capability and capability.list_changed:
                group.start_soon(_listen, client, on_change)
            yield remote
            group.cancel_scope.cancel()
    except Exception as error:
        raise Disconnected(remote.ended or _explain(error)) from error


class _Remote:
    client: Client

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self.ended: str | None = None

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
                raise Disconnected(_explain(error)) from error
            except (MCPError, ValidationError) as error:
                if self.client.server_capabilities.tools is None:
                    return []
                raise SourceFault(f"listing its tools failed: {_explain(error)}") from error
            tools += page.tools
            if not page.next_cursor:
                return [Offer(wire_form(tool)) for tool in tools]
            if page.next_cursor in cursors:
                break
            cursors.append(page.next_cursor)
        raise PartialListing("its list of tools never ends", [Offer(wire_form(tool)) for tool in tools])

    async def call(self, dispatch: Dispatch) -> JsonObject:
        if self.ended:
            raise NotSent(self.ended)

        async def relay(progress: float, total: float | None, message: str | None) -> None:
            assert dispatch.on_progress
            dispatch.on_progress(progress, total, message)

        try:
            result = await self.client.session.call_tool(
                dispatch.name,
                jsontext.disguise(dispatch.arguments),
                progress_callback=relay if dispatch.on_progress else None,
                meta=cast(types.RequestParamsMeta, dispatch.meta) or None,
                allow_input_required=True,
            )
        except (ConnectionClosedError, SessionNotFoundError) as error:
            self._on_change()
            if isinstance(error, SessionNotFoundError):
                self.end(_explain(error))
            unsent = isinstance(error, SessionNotFoundError) or never_arrived(error.__cause__)
            raise (NotSent if unsent else NoAnswer)(self.ended or _explain(error)) from error
        except MCPError as error:
            # Any other code may follow the effect, and the SDK makes some up for answers that it cannot read.
            if error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND):
                return error_result(error.message)
            raise NoAnswer(_explain(error)) from error
        except ValidationError as error:
            raise NoAnswer(_explain(error)) from error
        if not isinstance(result, types.CallToolResult):
            raise NoAnswer("it asked for more input, which the gateway cannot pass on")
        return wire_form(result)


async def _listen(client: Client, on_change: Callable[[], None]) -> None:
    delay = 1
    while True:
        try:
            async with client.listen(tools_list_changed=True) as events:
                on_change()  # for anything that changed before the stream opened
                async for _ in events:
                    on_change()
        except Exception:  # the owner's next listing finds out whether the source is gone
            log.debug("A source's stream of changes broke.", exc_info=True)
        on_change()
        await anyio.sleep(delay)
        delay = min(delay * 2, 30)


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


def _explain(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        error = error.__cause__
    # httpx2's own messages can quote a URL or a header.
    match error:
        case TurnedAway() | SourceFault():
            return str(error)
        case httpx2.HTTPStatusError():
            return f"it answered HTTP {error.response.status_code}. Check its url"
        case httpx2.ConnectError() | httpx2.ConnectTimeout():
            return f"cannot connect to {error.request.url.netloc.decode()}. Check its url, and that it is running"
        case httpx2.HTTPError() | ConnectionClosedError():
            return "the connection was lost"
        case SessionNotFoundError():
            return "it no longer knows our session"
        case MCPError():
            return f"{error.message[:500]} (JSON-RPC {error.code})"
        case ValidationError():
            return "its answer is not valid MCP"
    return f"{type(error).__name__}: {error}"
