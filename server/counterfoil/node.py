"""One running gateway: its parts, and the chores that keep them current."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from datetime import timedelta

import anyio
import sqlalchemy as sa

from counterfoil import clock, logs
from counterfoil.auth.tokens import Tokens
from counterfoil.calls.gateway import Gateway
from counterfoil.calls.recovery import recover_calls
from counterfoil.catalog.catalog import Catalog
from counterfoil.config.loading import EXAMPLE, LoadedConfig, load_config
from counterfoil.errors import ConfigError, Problem
from counterfoil.example import SOURCE as EXAMPLE_SOURCE
from counterfoil.home import Home
from counterfoil.presence import Presence
from counterfoil.receipts.keys import Keys
from counterfoil.sources.child import why_unstartable
from counterfoil.sources.sources import Sources
from counterfoil.storage.database import Database
from counterfoil.storage.tables import tokens
from counterfoil.storage.traces import drop_bodies

log = logging.getLogger(__name__)

DRAIN_SECONDS = 20
_BODIES_AT_ONCE = 500


class Node:
    def __init__(self, home: Home, loaded: LoadedConfig, issuer: str) -> None:
        """Opens the home, migrating it if need be. This blocks, and starts no source."""
        self.home = home
        self.issuer = issuer
        self.database = Database(home)
        self.keys = Keys(home)
        self.tokens = Tokens(self.database)
        self.catalog = Catalog(self.database, self.keys)
        self.sources = Sources(self.catalog)
        self.presence = Presence(home)
        self.gateway = Gateway(self.database, self.keys, self.catalog, self.sources, loaded, issuer, self.presence.node)
        self._reloading = asyncio.Lock()
        self._chores: set[asyncio.Task[None]] = set()

    @property
    def loaded(self) -> LoadedConfig:
        return self.gateway.loaded

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            await self._recover()
            if self.loaded.path != EXAMPLE:  # trying the example must not cost a user's own tools their names
                await self.catalog.forget(EXAMPLE_SOURCE, "config")
            await self._apply(self.loaded)
            self._start(_every(1, self._follow_others))
            self._start(_every(3600, self._expire))
            yield
        finally:
            for chore in self._chores:
                chore.cancel()
            await self.stop_sources()
            await self.database.catch_up(10)
            await anyio.to_thread.run_sync(self.database.close)
            self.presence.close()

    async def stop_sources(self) -> None:
        """Calls still in flight end as unknown."""
        await self.gateway.drain(0)
        await self.sources.configure({}, 0)
        await self.gateway.drain(2)

    async def reload(self) -> None:
        """Reads the config again. If it is faulty, nothing changes."""
        async with self._reloading:
            await self._apply(await anyio.to_thread.run_sync(self._read_config))

    def _read_config(self) -> LoadedConfig:
        loaded = load_config(self.loaded.path)
        configs = loaded.config.sources
        kept = [source.name for source in self.sources.all() if configs.get(source.name) == source.config]
        replaced = [s.name for s in self.sources.all() if s.state == "up" and s.name in configs and s.name not in kept]
        faults = [f"sources.{name}: {reason}." for name in replaced if (reason := why_unstartable(configs[name]))]
        if faults := faults + self.catalog.new_faults(kept, loaded.config.policies):
            raise ConfigError(f"{loaded.path}: {faults[0]} Nothing was changed.")
        return loaded

    async def _apply(self, loaded: LoadedConfig) -> None:
        logs.hide(loaded.secrets)
        await self.catalog.configure(list(loaded.config.sources), loaded.config.policies)
        self.gateway.loaded = loaded
        await self.sources.configure(loaded.config.sources, DRAIN_SECONDS)
        self._start(self._review_policies())

    def _start(self, chore: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    async def _review_policies(self) -> None:
        await self.sources.settle()
        for warning in self.catalog.warnings():
            log.warning("%s", warning)

    async def _recover(self) -> None:
        await anyio.to_thread.run_sync(recover_calls, self.database, self.keys, self.issuer, self.presence)

    async def _follow_others(self) -> None:
        """Another server may share this home."""
        await self.catalog.refresh()
        await anyio.to_thread.run_sync(self.keys.refresh)
        await self._recover()

    async def _expire(self) -> None:
        def expire(connection: sa.Connection) -> int:
            connection.execute(tokens.delete().where(tokens.c.expires_at < clock.now() - timedelta(days=1)))
            return drop_bodies(connection, clock.now() - self.loaded.config.traces.keep_bodies, _BODIES_AT_ONCE)

        while await self.database.write(expire) == _BODIES_AT_ONCE:
            pass


async def _every(seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await chore()
        except (Problem, OSError) as problem:
            log.warning("%s", problem)
        except Exception:
            log.exception("A background chore failed.")
        await asyncio.sleep(seconds)
