"""All the configured sources. It starts and stops them, and hands their tools to the catalog."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

import anyio
from mcp.shared.subscriptions import ServerEvent

from counterfoil.catalog.catalog import Catalog
from counterfoil.catalog.sync import CatalogSync
from counterfoil.catalog.tool import Offer
from counterfoil.config.model import SourceConfig
from counterfoil.errors import Problem
from counterfoil.sources.base import NotSent
from counterfoil.sources.kinds import KINDS
from counterfoil.sources.supervisor import SLOW_START_SECONDS, OnEvent, Source, served_offers

_HEAD_START_SECONDS = 2
_FIRST_LISTING_SECONDS = 4


class Sources:
    def __init__(self, catalog: Catalog, catalog_sync: CatalogSync) -> None:
        self._catalog = catalog
        self._catalog_sync = catalog_sync
        self._sources: dict[str, Source] = {}
        self._configured_at = 0.0
        self._naming: dict[Source, asyncio.Task[None]] = {}
        """For each source, a task that ends once it has started and its tools have their names."""
        self._replacing: dict[str, asyncio.Event] = {}
        """For each source that a reload is stopping: set once the one that takes its place is starting."""
        self._replacements: set[Source] = set()
        self.on_event: OnEvent = lambda *_: None
        catalog_sync.started_sources = self._started_names

    def all(self) -> list[Source]:
        return list(self._sources.values())

    def require(self, name: str) -> Source:
        if name not in self._sources:
            raise NotSent("it has been removed from the config")
        return self._sources[name]

    async def wait_until_up(self, name: str, seconds: float) -> Source:
        """Rides out a quick restart, or the whole of a reload's. Raises NotSent."""
        while name in self._replacing:
            await self._replacing[name].wait()
        source = self.require(name)
        is_new = source in self._replacements and not source.has_started.is_set()
        await source.wait_until_up(SLOW_START_SECONDS if is_new else seconds)
        return source

    @property
    def ready(self) -> bool:
        return all(task.done() for task in self._naming.values())

    async def wait_for_tools(self) -> None:
        if self._naming:
            await asyncio.wait(self._naming.values())

    async def wait_briefly_for_tools(self) -> None:
        """Gives sources a moment to list just after a start, since some assistants never ask again."""
        if not self.ready:
            with anyio.CancelScope(deadline=self._configured_at + _FIRST_LISTING_SECONDS):
                await self.wait_for_tools()

    async def configure(self, configs: Mapping[str, SourceConfig], grace_seconds: float) -> None:
        """Starts and stops what differs. An old program ends before its replacement starts. Calls wait."""
        stale = [source for source in self.all() if configs.get(source.name) != source.config]
        replaced = {source.name: asyncio.Event() for source in stale if source.name in configs}
        self._replacing |= replaced
        try:
            await self._replace(stale, configs, grace_seconds)
            self._replacements = {self._sources[name] for name in replaced}
        finally:
            for name, is_replaced in replaced.items():
                self._replacing.pop(name, None)
                is_replaced.set()

    async def _replace(self, stale: list[Source], configs: Mapping[str, SourceConfig], grace_seconds: float) -> None:
        for source in stale:
            self._naming[source].cancel()
        await asyncio.gather(*(source.stop(grace_seconds) for source in stale))
        kept = {source.name: source for source in self.all() if source not in stale}
        for source in kept.values():
            source.check()
        for name, config in configs.items():
            if name in kept:
                continue
            if config.renamed_from:
                await self._catalog_sync.rename_source(config.renamed_from, name)
            await self._filter_stored_tools(name, config)
        self._sources = {name: kept.get(name) or self._start(name, config) for name, config in configs.items()}
        self._naming = {
            source: self._naming.get(source) or asyncio.create_task(self._name_tools_after(source))
            for source in self.all()
        }
        self._configured_at = anyio.current_time()
        if kept:  # New policies may let a tool have a name that it had to wait for.
            await self._name_new_tools()

    def _start(self, name: str, config: SourceConfig) -> Source:
        kind = KINDS[config.kind]()
        supervisor = kind.per_user_supervisor if config.per_user else kind.supervisor
        return supervisor(name, config, kind.connect, self._store_listing, self._announce)

    def _started_names(self) -> list[str]:
        return [source.name for source in self.all() if source.has_started.is_set()]

    async def _name_tools_after(self, source: Source) -> None:
        """Later sources may have tools that wait to see which names this one takes."""
        await source.has_started.wait()
        await self._name_new_tools()

    async def _name_new_tools(self) -> None:
        with suppress(Problem):  # The database is away. The catalog tries again at each refresh.
            await self._catalog_sync.name_new_tools()

    async def _filter_stored_tools(self, name: str, config: SourceConfig) -> None:
        """Stored tools are listed while their source is away, so one that is now switched off must go at once."""
        records = [tool.record for tool in self._catalog.all() if tool.source == name]
        stored = [Offer(record.definition, record.declared) for record in records]
        served = served_offers(stored, config)
        if len(served) < len(stored):
            await self._catalog_sync.store_listing(name, config.prefix, served, whole=True)

    def _announce(self, source: Source, event: ServerEvent) -> None:
        self.on_event(source, event)

    async def _store_listing(self, source: Source, offers: list[Offer], whole: bool) -> None:
        if not any(tool.source == source.name for tool in self._catalog.all()):
            # A contested name should go to the source that comes first in the file, not to the quickest.
            # After this wait, the catalog still keeps back the tools whose names have a policy.
            with anyio.move_on_after(_HEAD_START_SECONDS):
                position = self.all().index(source)
                for earlier in self.all()[:position]:
                    await earlier.has_started.wait()
        await self._catalog_sync.store_listing(source.name, source.config.prefix, offers, whole=whole)
