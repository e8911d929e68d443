"""What an MCP server sends unasked: change notifications, log messages and, on a legacy protocol, questions."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import anyio
from anyio.abc import TaskGroup
from mcp import Client, types
from mcp.shared.subscriptions import ServerEvent, ToolsListChanged, event_from_wire
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from counterfoil.sources.base import Caller, Unanswered, check_askable, wire_form
from counterfoil.sources.mcp.attribution import Attribution

log = logging.getLogger(__name__)

MAX_OPEN_ELICITATIONS = 100


class Inbox:
    """Passes each such message to the supervisor, or to the caller that it is for."""

    def __init__(
        self,
        source: str,
        attribution: Attribution,
        on_change: Callable[[], None],
        on_event: Callable[[ServerEvent], None],
    ) -> None:
        self._source = source
        self._attribution = attribution
        self._on_change = on_change
        self._on_event = on_event
        self._has_warned = False
        self._url_elicitations: dict[str, Caller] = {}
        """Who was sent to a web page, by elicitation id, so that they can be told when it is complete."""

    async def on_message(self, message: Any) -> None:
        if isinstance(message, Exception):
            return
        params = wire_form(message).get("params") or {}
        params.pop("_meta", None)
        event = event_from_wire(message.method, params)
        caller = None
        if event:
            if isinstance(event, ToolsListChanged):
                self._on_change()
            self._on_event(event)
        elif isinstance(message, types.LoggingMessageNotification):
            caller = self._attribution.for_log_message()
            params = {"data": None} | params
        elif isinstance(message, types.ElicitCompleteNotification):
            caller = self._url_elicitations.pop(params["elicitationId"], None)
        if caller:
            caller.notify(message.method, params)

    async def on_question(self, method: str, context: Any, params: Any) -> Any:
        question: dict[str, Any] = {"method": method, "params": wire_form(params)}
        try:
            caller = self._caller_to_ask()
            self._remember_elicitation(question["params"].get("elicitationId"), caller)
            questions = {"question": question}
            answers = await check_askable(caller, questions).ask(questions)
            return answers["question"]
        except Unanswered as reason:
            return types.ErrorData(code=types.INVALID_REQUEST, message=f"The gateway could not ask: {reason}.")

    def _remember_elicitation(self, elicitation_id: str | None, caller: Caller) -> None:
        if elicitation_id:
            self._url_elicitations[elicitation_id] = caller
        if len(self._url_elicitations) > MAX_OPEN_ELICITATIONS:
            oldest = next(iter(self._url_elicitations))
            del self._url_elicitations[oldest]

    def _caller_to_ask(self) -> Caller:
        caller = self._attribution.for_question()
        if caller:
            return caller
        if self._attribution.is_shared and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Source %s: a question was refused, since it names no call and several clients use the source. "
                "Configure the source once for each client, or reach it over Streamable HTTP.",
                self._source,
            )
        raise Unanswered("it cannot tell which client this is for")


class Subscriptions:
    """Asks a server for its notifications, which then arrive in the `Inbox`.

    A legacy server takes `resources/subscribe`. A current one needs a `subscriptions/listen` stream to be held open.
    """

    def __init__(self, client: Client, group: TaskGroup, on_change: Callable[[], None]) -> None:
        self._client = client
        self._group = group
        self._on_change = on_change
        self._is_legacy = client.protocol_version not in MODERN_PROTOCOL_VERSIONS
        self._streams: dict[str, anyio.CancelScope] = {}
        """By resource URI."""
        wanted = {}
        for kind in ("tools", "prompts", "resources"):
            capability = getattr(client.server_capabilities, kind)
            if capability and capability.list_changed:
                wanted[f"{kind}_list_changed"] = True
        if wanted and not self._is_legacy:
            group.start_soon(self._listen, wanted, anyio.CancelScope(), asyncio.Event())

    async def subscribe(self, uri: str) -> None:
        resources = self._client.server_capabilities.resources
        if not resources:
            return
        if self._is_legacy:
            await self._send(types.SubscribeRequest(params=types.SubscribeRequestParams(uri=uri)))
        elif resources.subscribe and uri not in self._streams:
            opened = asyncio.Event()
            self._streams[uri] = anyio.CancelScope()
            self._group.start_soon(self._listen, {"resource_subscriptions": [uri]}, self._streams[uri], opened)
            await opened.wait()

    def unsubscribe(self, uri: str) -> None:
        if self._is_legacy:
            self._group.start_soon(self._send, types.UnsubscribeRequest(params=types.UnsubscribeRequestParams(uri=uri)))
        elif uri in self._streams:
            self._streams.pop(uri).cancel()

    async def _send(self, request: Any) -> None:
        try:
            await self._client.session.send_request(request, types.EmptyResult)
        except Exception:  # Such a source sends no updates, but all else still works.
            log.debug("A source refused %s.", request.method, exc_info=True)

    async def _listen(self, wanted: dict[str, Any], scope: anyio.CancelScope, opened: asyncio.Event) -> None:
        delay = 1
        with scope:
            while True:
                try:
                    async with self._client.listen(**wanted) as events:
                        opened.set()
                        self._on_change()  # Something may have changed before the stream opened.
                        async for _ in events:
                            pass
                except Exception:  # The supervisor's next listing finds out whether the source is gone.
                    log.debug("A source's stream of notices broke.", exc_info=True)
                opened.set()
                self._on_change()
                await anyio.sleep(delay)
                delay = min(delay * 2, 30)
