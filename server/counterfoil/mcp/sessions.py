"""Who wants to hear what: an old client's session, or a new one's `subscriptions/listen` stream."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server.subscriptions import ListenHandler, ResourceUpdated, ServerEvent, ToolsListChanged
from mcp.shared.dispatcher import coerce_request_id
from mcp.shared.subscriptions import event_to_notification

from counterfoil.auth.principal import Principal
from counterfoil.mcp import requests
from counterfoil.mcp.backchannel import Context
from counterfoil.node import Node
from counterfoil.sources.supervisor import Source

_MOST_SUBSCRIPTIONS = 256


@dataclass(eq=False)
class _Audience:
    """As a bus for the SDK's handler, it carries only what its client may hear."""

    principal: Principal
    deliver: Callable[[ServerEvent], None] = lambda _: None
    log_level: str | None = None
    watched: dict[str, tuple[list[Source], ExitStack]] = field(default_factory=dict)

    async def publish(self, event: ServerEvent) -> None:
        self.deliver(event)

    def subscribe(self, listener: Callable[[ServerEvent], None]) -> Callable[[], None]:
        self.deliver = listener
        return lambda: None


@dataclass(eq=False)
class Session:
    """An old client's session, as far as the direct lane must know it."""

    context: Context
    """Of its `initialized`."""
    calls: dict[anyio.CancelScope, types.RequestId] = field(default_factory=dict)
    """Those in flight that the SDK does not know of."""
    seen_by_sdk_at: float = field(default_factory=time.monotonic)
    may_have_ended: bool = False
    """A DELETE has named it. The SDK answers that before it tells us."""


class Notices:
    """Those that wait to be sent. A slow reader gets one for several alike."""

    def __init__(self) -> None:
        self._due: dict[ServerEvent, None] = {}
        self._arrived = asyncio.Event()

    def add(self, event: ServerEvent) -> None:
        self._due[event] = None
        self._arrived.set()

    async def next(self) -> ServerEvent:
        while not self._due:
            self._arrived.clear()
            await self._arrived.wait()
        del self._due[event := next(iter(self._due))]
        return event


class Sessions:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._audiences: set[_Audience] = set()
        self._sessions: dict[str | None, _Audience] = {}
        self._streams: set[ListenHandler] = set()
        self.open: dict[str | None, Session] = {}
        node.sources.on_event = self._pass_on

    async def follow_catalog(self) -> None:
        async for _ in self._node.catalog.changes():
            for audience in list(self._audiences):
                audience.deliver(ToolsListChanged())

    def close_streams(self) -> None:
        """An open stream of notices would keep the server from stopping."""
        for stream in list(self._streams):
            stream.close()

    async def listen(
        self, context: Context, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        with self._audience(requests.principal_of(context)) as audience:
            self._streams.add(stream := ListenHandler(audience))
            try:
                for uri in params.notifications.resource_subscriptions or ():
                    await self._watch(audience, uri, is_legacy=False)
                return await stream(context, params)
            finally:
                self._streams.discard(stream)

    async def hold(self, context: Context, _: types.NotificationParams) -> None:
        """Runs for as long as an old-protocol session does: the SDK cancels it when the session ends."""
        if (key := requests.session_of(context)) in self._sessions or key is None:
            return
        with self._audience(requests.principal_of(context)) as audience:
            audience.deliver, self._sessions[key] = (notices := Notices()).add, audience
            self.open[key] = Session(context)
            try:
                while True:
                    await context.session.send_notification(event_to_notification(await notices.next(), {}))
            finally:
                del self._sessions[key]
                for call in self.open.pop(key).calls:
                    call.cancel()

    async def cancel(self, context: Context, params: types.CancelledNotificationParams) -> None:
        if (session := self.open.get(requests.session_of(context))) and params.request_id is not None:
            for call, request_id in session.calls.items():
                if coerce_request_id(request_id) == coerce_request_id(params.request_id):
                    call.cancel()

    async def subscribe(self, context: Context, params: types.SubscribeRequestParams) -> types.EmptyResult:
        if not await self._watch(await self._session(context), str(params.uri), is_legacy=True):
            raise MCPError(types.INVALID_PARAMS, "Unknown resource", {"uri": str(params.uri)})
        return types.EmptyResult()

    async def unsubscribe(self, context: Context, params: types.UnsubscribeRequestParams) -> types.EmptyResult:
        if watched := (await self._session(context)).watched.pop(str(params.uri), None):
            watched[1].close()
        return types.EmptyResult()

    async def set_level(self, context: Context, params: Any) -> types.EmptyResult:
        (await self._session(context)).log_level = params.level
        return types.EmptyResult()

    def chosen_level(self, context: Context) -> str | None:
        if not requests.is_legacy(context):
            return requests.meta_of(context).get(types.LOG_LEVEL_META_KEY)
        session = self._sessions.get(requests.session_of(context))
        return session.log_level if session else None

    def log_level(self, context: Context) -> str | None:
        """An old client hears everything until it chooses, and a new one nothing."""
        return self.chosen_level(context) or ("debug" if requests.is_legacy(context) else None)

    async def is_held(self, key: str | None) -> bool:
        for _ in range(20):  # its `initialized` may be just behind
            if key in self._sessions:
                return True
            await anyio.sleep(0.01)
        return False

    @contextmanager
    def hearing(self, principal: Principal) -> Iterator[Notices]:
        """For a client that has no session here."""
        with self._audience(principal) as audience:
            audience.deliver = (notices := Notices()).add
            yield notices

    async def _session(self, context: Context) -> _Audience:
        if not await self.is_held(key := requests.session_of(context)):
            raise MCPError(types.INVALID_REQUEST, "This needs a session here. Send notifications/initialized first.")
        return self._sessions[key]

    @contextmanager
    def _audience(self, principal: Principal) -> Iterator[_Audience]:
        self._audiences.add(audience := _Audience(principal))
        try:
            yield audience
        finally:
            self._audiences.discard(audience)
            for _, subscription in audience.watched.values():
                subscription.close()

    async def _watch(self, audience: _Audience, uri: str, *, is_legacy: bool) -> bool:
        if len(audience.watched) >= _MOST_SUBSCRIPTIONS:
            raise MCPError(types.INVALID_PARAMS, f"One client may watch at most {_MOST_SUBSCRIPTIONS} resources.")
        sources = await self._node.library.holders(audience.principal, uri)
        if sources and uri not in audience.watched and audience in self._audiences:
            audience.watched[uri] = sources, (subscription := ExitStack())
            for source in sources:
                subscription.enter_context(source.watching(uri))
            await asyncio.gather(*(source.subscribe(uri, is_legacy=is_legacy) for source in sources))
        return bool(sources)

    def _pass_on(self, source: Source, event: ServerEvent) -> None:
        for audience in list(self._audiences):
            if isinstance(event, ResourceUpdated):
                # A source may announce a part of what was subscribed to.
                watched = (sources for uri, (sources, _) in audience.watched.items() if event.uri.startswith(uri))
                hears = any(source.name == other.name for sources in watched for other in sources)
            else:
                hears = source in self._node.library.open_to(audience.principal)
            if hears:
                audience.deliver(event)
