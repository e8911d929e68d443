"""An MCP server at which each person has their own account. A session may hold state, so each gets a connection."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial

import httpx2
from mcp.shared.subscriptions import ServerEvent

from counterfoil.catalog.tool import Offer
from counterfoil.config.model import SourceConfig
from counterfoil.sources.base import (
    Account,
    AccountRefused,
    Connection,
    Disconnected,
    Dispatch,
    NoAnswer,
    NotSent,
    PartialListing,
    SignIn,
)
from counterfoil.sources.credentials import Credentials, credentials_of, secrets_of
from counterfoil.sources.mcp.connection import connect_mcp
from counterfoil.sources.mcp.protocols import McpSource
from counterfoil.sources.supervisor import SLOW_START_SECONDS, Connect, OnEvent, OnTools, Source, check_account_fits
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import MASK, mask_echoes

IDLE_SECONDS = 300
NEEDS_ACCOUNT = "it lists its tools only once someone has connected an account, at /console/accounts"


class PerUserSource(Source):
    """Its own connection only lists the tools, and no call goes through it."""

    def __init__(
        self, name: str, config: SourceConfig, connect: Connect, on_tools: OnTools | None, on_event: OnEvent
    ) -> None:
        super().__init__(name, config, _connect_for_listing, on_tools, on_event=lambda *_: None)
        self._by_account: dict[str, _PersonsSource] = {}
        self._stopping: set[asyncio.Task[None]] = set()

    async def call(self, dispatch: Dispatch, timeout_seconds: float) -> JsonObject:
        account = dispatch.account
        check_account_fits(account, self.sign_in)
        assert account
        async with self._connected_as(account) as source:
            result = await source.call(replace(dispatch, account=None), timeout_seconds)
        masked: JsonObject = mask_echoes(result, secrets_of(account))
        return masked

    async def try_account(self, account: Account) -> None:
        async with self._connected_as(account):
            pass

    async def stop(self, grace_seconds: float) -> None:
        self._connection = None  # So that no call starts while the others are stopping.
        for source in list(self._by_account.values()):
            self._close(source, grace_seconds)
        await asyncio.gather(*self._stopping)
        await super().stop(grace_seconds)

    @asynccontextmanager
    async def _connected_as(self, account: Account) -> AsyncIterator[Source]:
        source = self._by_account.get(account.id)
        if not source:
            source = _PersonsSource(self.name, self.config, account, self._store_persons_listing)
            self._by_account[account.id] = source
        credentials = credentials_of(account, self.config)
        source.auth.use(credentials)  # An access token changes while the session lasts.
        source.secrets = secrets_of(account)
        source.users += 1
        if source.idle_timer:
            source.idle_timer.cancel()
        refusals = source.auth.refusals
        try:
            await source.wait_until_up(SLOW_START_SECONDS)
            yield source
        except NotSent as fault:
            # Another of the person's calls may have been refused an older token, which says nothing of this one.
            if source.auth.refusals > refusals and source.auth.last_refused == credentials:
                raise AccountRefused("it answered HTTP 401") from None
            raise NotSent(source.masked(str(fault))) from None
        except NoAnswer as fault:
            raise NoAnswer(source.masked(str(fault))) from None
        finally:
            source.users -= 1
            if not source.users:
                # One that is down would go on trying, with a key that may since have been disconnected.
                seconds = IDLE_SECONDS if source.state == "up" else 0
                self._close_after(source, seconds)

    def _close_after(self, source: "_PersonsSource", seconds: float) -> None:
        if seconds:
            source.idle_timer = asyncio.get_running_loop().call_later(seconds, self._close, source, 0)
        else:
            self._close(source, 0)

    def _close(self, source: "_PersonsSource", grace_seconds: float) -> None:
        if self._by_account.get(source.account_id) is not source:
            return
        del self._by_account[source.account_id]
        task = asyncio.create_task(source.stop(grace_seconds))
        self._stopping.add(task)
        task.add_done_callback(self._stopping.discard)

    async def _store_persons_listing(self, _source: Source, offers: list[Offer], _is_whole: bool) -> None:
        """Never as the whole list, since another person may be shown more."""
        if self._on_tools and isinstance(self._connection, _Listing) and self._connection.is_refused:
            await self._on_tools(self, offers, False)
            self.last_error = None


class _Auth(httpx2.Auth):
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self.refusals = 0
        self.last_refused: Credentials | None = None

    def use(self, credentials: Credentials) -> None:
        if credentials != self.last_refused:  # A slow call must not bring back a token that has been replaced.
            self._credentials = credentials

    def auth_flow(self, request: httpx2.Request) -> Generator[httpx2.Request, httpx2.Response, None]:
        sent = self._credentials
        request.headers.update(sent.headers)
        if sent.query:
            request.url = request.url.copy_with(query=sent.added_to_query(request.url.query.decode()).encode())
        response = yield request
        if response.status_code == 401:
            self.refusals += 1
            self.last_refused = sent


class _PersonsSource(McpSource):
    """One person's connection."""

    def __init__(self, name: str, config: SourceConfig, account: Account, on_tools: OnTools) -> None:
        self.account_id = account.id
        self.auth = _Auth(credentials_of(account, config))
        self.secrets = secrets_of(account)
        self.users = 0
        self.idle_timer: asyncio.TimerHandle | None = None
        without_credentials = config.model_copy(update={"headers": {}, "oauth": None})
        connect = partial(_connect_as_person, auth=self.auth)
        super().__init__(f"{name} ({account.person})", without_credentials, connect, on_tools, lambda *_: None)

    def masked(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, MASK)
        return text

    async def wait_until_up(self, seconds: float) -> None:
        if self.state == "down":  # It may have been refused a token that has since been renewed.
            self._set_state("starting")
            self.check()
        await super().wait_until_up(seconds)

    def _note_error(self, reason: str) -> None:
        super()._note_error(self.masked(reason))


@asynccontextmanager
async def _connect_as_person(
    name: str,
    config: SourceConfig,
    on_change: Callable[[], None],
    on_event: Callable[[ServerEvent], None],
    auth: _Auth,
) -> AsyncIterator[Connection]:
    async with connect_mcp(name, config, on_change, on_event, auth) as connection:
        connection.is_polled = False  # Their token may have expired since their last call.
        yield connection


@asynccontextmanager
async def _connect_for_listing(
    name: str, config: SourceConfig, on_change: Callable[[], None], on_event: Callable[[ServerEvent], None]
) -> AsyncIterator[Connection]:
    """With the config's headers, if it has any."""
    auth = _Auth(Credentials())
    async with AsyncExitStack() as stack:
        connection = None
        try:
            connection = await stack.enter_async_context(connect_mcp(name, config, on_change, on_event, auth))
        except Disconnected:
            if not auth.refusals:
                raise
        yield _Listing(connection, auth, SignIn(str(config.url)))


class _Listing(Connection):
    """It offers no resources or prompts: they would be read with the config's credentials, and not a person's."""

    def __init__(self, connection: Connection | None, auth: _Auth, sign_in: SignIn) -> None:
        self._connection = connection
        self._auth = auth
        self.sign_in = sign_in
        self.is_refused = connection is None
        self.is_polled = not self.is_refused

    async def list_tools(self) -> list[Offer]:
        refusals = self._auth.refusals
        if self._connection and not self.is_refused:
            try:
                return await self._connection.list_tools()
            except Disconnected:
                if self._auth.refusals == refusals:
                    raise
        self.is_refused = True
        self.is_polled = False
        raise PartialListing(NEEDS_ACCOUNT, [])

    async def call(self, dispatch: Dispatch) -> JsonObject:
        raise NotSent("it takes calls only from a person's own account")
