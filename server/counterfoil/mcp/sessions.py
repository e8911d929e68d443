"""Tells clients when tools, prompts or resources change, in a legacy session or on a `listen` stream."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import anyio
from mcp import MCPError, types
from mcp.server.subscriptions import (
    ListenHandler,
    PromptsListChanged,
    ResourcesListChanged,
    ResourceUpdated,
    ServerEvent,
    ToolsListChanged,
)
from mcp.shared.dispatcher import coerce_request_id
from mcp.shared.subscriptions import event_to_notification

from counterfoil.auth.principal import Principal, split_actor
from counterfoil.auth.store import find_tool_settings
from counterfoil.auth.tokens import Tokens
from counterfoil.catalog.catalog import Catalog
from counterfoil.errors import Problem
from counterfoil.mcp import requests
from counterfoil.mcp.requests import Context
from counterfoil.sources.resources import Resources
from counterfoil.sources.sources import Sources
from counterfoil.sources.supervisor import Source
from counterfoil.storage.database import Database

log = logging.getLogger(__name__)

MAX_SUBSCRIPTIONS = 256
CLIENT_POLL_SECONDS = 1


class _Subscription(NamedTuple):
    sources: list[Source]
    cleanup: ExitStack


@dataclass(eq=False)
class _Listener:
    """One client that listens for changes. It also serves as the event bus that the SDK's `ListenHandler` takes."""

    principal: Principal
    deliver: Callable[[ServerEvent], None] = lambda _: None
    subscriptions: dict[str, _Subscription] = field(default_factory=dict)
    """By resource URI."""

    async def publish(self, event: ServerEvent) -> None:
        self.deliver(event)

    def subscribe(self, listener: Callable[[ServerEvent], None]) -> Callable[[], None]:
        self.deliver = listener
        return lambda: None

    def watches(self, source: Source, uri: str) -> bool:
        # A source may announce a change to a part of what was subscribed to.
        matching = [each for subscribed, each in self.subscriptions.items() if uri.startswith(subscribed)]
        return any(source.name == other.name for subscription in matching for other in subscription.sources)


@dataclass(eq=False)
class Session:
    """A legacy client's session."""

    context: Context
    """That of its `notifications/initialized`."""
    listener: _Listener
    log_level: str | None = None
    fast_calls: dict[anyio.CancelScope, types.RequestId] = field(default_factory=dict)
    """Its calls in flight on the fast path. The SDK does not know of them, so we must cancel them ourselves."""
    seen_by_sdk_at: float = field(default_factory=time.monotonic)
    may_have_ended: bool = False
    """A DELETE has named it. The SDK answers that before it tells us."""


class EventQueue:
    """Events that wait to be sent. Equal ones merge, so a slow reader cannot make it grow."""

    def __init__(self) -> None:
        self._events: dict[ServerEvent, None] = {}
        self._arrived = asyncio.Event()

    def add(self, event: ServerEvent) -> None:
        self._events[event] = None
        self._arrived.set()

    async def next(self) -> ServerEvent:
        while not self._events:
            self._arrived.clear()
            await self._arrived.wait()
        oldest = next(iter(self._events))
        del self._events[oldest]
        return oldest


class Sessions:
    def __init__(self, catalog: Catalog, sources: Sources, resources: Resources) -> None:
        self._catalog = catalog
        self._resources = resources
        self._listeners: set[_Listener] = set()
        self._streams: set[ListenHandler] = set()
        self.open: dict[str | None, Session] = {}
        sources.on_event = self._announce_source_event

    async def announce_tool_changes(self) -> None:
        async for _ in self._catalog.changes():
            for listener in list(self._listeners):
                listener.deliver(ToolsListChanged())

    async def announce_client_changes(self, database: Database, tokens: Tokens) -> None:
        """Any node may have edited a client's tool list, so the listeners' clients are read again and again."""
        while True:
            await asyncio.sleep(CLIENT_POLL_SECONDS)
            try:
                await self._follow_clients(database, tokens)
            except Problem:
                continue  # The node's own periodic tasks log a database that is down.
            except Exception:
                log.exception("Changes to clients could not be announced.")

    async def _follow_clients(self, database: Database, tokens: Tokens) -> None:
        client_of = {listener: split_actor(listener.principal.client)[0] for listener in self._listeners}
        if not client_of:
            return
        stored = await database.read(partial(find_tool_settings, client_ids=set(client_of.values())))
        for listener, client in client_of.items():
            if client not in stored or listener not in self._listeners:
                continue
            before = listener.principal
            listener.principal = before.with_settings(stored[client]["tools"], stored[client]["tool_search"])
            if listener.principal == before:
                continue
            tokens.forget()  # Or the client's next listing could be the old one.
            listener.deliver(ToolsListChanged())
            if self._resources.open_to(listener.principal) != self._resources.open_to(before):
                listener.deliver(ResourcesListChanged())
                listener.deliver(PromptsListChanged())

    def close_streams(self) -> None:
        """An open stream would keep the server from stopping."""
        for stream in list(self._streams):
            stream.close()

    async def listen(
        self, context: Context, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        with self._listener(requests.principal_of(context)) as listener:
            stream = ListenHandler(listener)
            self._streams.add(stream)
            try:
                for uri in params.notifications.resource_subscriptions or ():
                    await self._subscribe(listener, uri, is_legacy=False)
                return await stream(context, params)
            finally:
                self._streams.discard(stream)

    async def serve_session(self, context: Context, _: types.NotificationParams) -> None:
        """Handles `initialized`, and runs for as long as the session does. The SDK cancels it when the session ends."""
        session_id = requests.session_of(context)
        if session_id is None or session_id in self.open:
            return
        with self._listener(requests.principal_of(context)) as listener:
            queue = EventQueue()
            listener.deliver = queue.add
            self.open[session_id] = Session(context, listener)
            try:
                while True:
                    event = await queue.next()
                    await context.session.send_notification(event_to_notification(event, {}))
            finally:
                for call in self.open.pop(session_id).fast_calls:
                    call.cancel()

    def note_delete(self, session_id: str | None) -> None:
        if session_id in self.open:
            self.open[session_id].may_have_ended = True

    async def cancel(self, context: Context, params: types.CancelledNotificationParams) -> None:
        session = self.open.get(requests.session_of(context))
        if not session or params.request_id is None:
            return
        for call, request_id in session.fast_calls.items():
            if coerce_request_id(request_id) == coerce_request_id(params.request_id):
                call.cancel()

    async def subscribe(self, context: Context, params: types.SubscribeRequestParams) -> types.EmptyResult:
        session = await self._require_session(context)
        uri = str(params.uri)
        if not await self._subscribe(session.listener, uri, is_legacy=True):
            raise MCPError(types.INVALID_PARAMS, "Unknown resource", {"uri": uri})
        return types.EmptyResult()

    async def unsubscribe(self, context: Context, params: types.UnsubscribeRequestParams) -> types.EmptyResult:
        session = await self._require_session(context)
        subscription = session.listener.subscriptions.pop(str(params.uri), None)
        if subscription:
            subscription.cleanup.close()
        return types.EmptyResult()

    async def set_level(self, context: Context, params: Any) -> types.EmptyResult:
        session = await self._require_session(context)
        session.log_level = params.level
        return types.EmptyResult()

    def chosen_level(self, context: Context) -> str | None:
        if not requests.is_legacy(context):
            return requests.meta_of(context).get(types.LOG_LEVEL_META_KEY)
        session = self.open.get(requests.session_of(context))
        return session.log_level if session else None

    def log_level(self, context: Context) -> str | None:
        """Until it chooses a level, a legacy client gets every log message, and a current one gets none."""
        default = "debug" if requests.is_legacy(context) else None
        return self.chosen_level(context) or default

    async def wait_for_session(self, session_id: str | None) -> Session | None:
        """Waits a moment, since a client's next request can overtake its `initialized`."""
        for _ in range(20):
            if session_id in self.open:
                return self.open[session_id]
            await anyio.sleep(0.01)
        return None

    @contextmanager
    def events_for(self, principal: Principal) -> Iterator[EventQueue]:
        """For a client that has no session here."""
        with self._listener(principal) as listener:
            queue = EventQueue()
            listener.deliver = queue.add
            yield queue

    async def _require_session(self, context: Context) -> Session:
        session = await self.wait_for_session(requests.session_of(context))
        if not session:
            raise MCPError(types.INVALID_REQUEST, "This needs a session here. Send notifications/initialized first.")
        return session

    @contextmanager
    def _listener(self, principal: Principal) -> Iterator[_Listener]:
        listener = _Listener(principal)
        self._listeners.add(listener)
        try:
            yield listener
        finally:
            self._listeners.discard(listener)
            for subscription in listener.subscriptions.values():
                subscription.cleanup.close()

    async def _subscribe(self, listener: _Listener, uri: str, *, is_legacy: bool) -> bool:
        """Returns False if no source has that resource."""
        if len(listener.subscriptions) >= MAX_SUBSCRIPTIONS:
            raise MCPError(types.INVALID_PARAMS, f"One client may watch at most {MAX_SUBSCRIPTIONS} resources.")
        sources = await self._resources.holders(listener.principal, uri)
        is_still_listening = listener in self._listeners
        if sources and is_still_listening and uri not in listener.subscriptions:
            cleanup = ExitStack()
            listener.subscriptions[uri] = _Subscription(sources, cleanup)
            for source in sources:
                cleanup.enter_context(source.watching(uri))
            await asyncio.gather(*(source.subscribe(uri, is_legacy=is_legacy) for source in sources))
        return bool(sources)

    def _announce_source_event(self, source: Source, event: ServerEvent) -> None:
        for listener in list(self._listeners):
            if isinstance(event, ResourceUpdated) and not listener.watches(source, event.uri):
                continue
            if source in self._resources.open_to(
                listener.principal
            ):  # It may have lost the source since it subscribed.
                listener.deliver(event)
