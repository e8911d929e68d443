"""Keeps the catalog in step with the database, which all nodes share.

Four things change a tool: the config, its source, an admin, and another node. Each has a section below. All store or
read the change in one transaction, and only then publish it to the catalog.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

import sqlalchemy as sa

from counterfoil.catalog import mismatch
from counterfoil.catalog.catalog import Catalog
from counterfoil.catalog.mismatch import Listing
from counterfoil.catalog.naming import SourceOrder
from counterfoil.catalog.policy import Policies
from counterfoil.catalog.store import (
    Added,
    Applied,
    ToolStore,
    applied_id,
    count_reloads,
    find_applied,
    policies_in_force,
    save_applied,
)
from counterfoil.catalog.tool import Offer, Tool, ToolRecord
from counterfoil.errors import Problem
from counterfoil.ledger.store import record_change
from counterfoil.storage.database import Database
from counterfoil.storage.writer import Job
from counterfoil.telemetry import logs

RELIST_SECONDS = 3

_T = TypeVar("_T")


@dataclass
class _NewTools:
    """The tools that one source offers and that are not stored yet, since each waits for its name or is on hold."""

    prefix: str
    offers: dict[str, Offer]


class CatalogSync:
    def __init__(
        self,
        catalog: Catalog,
        database: Database,
        follow_reload: Callable[[], Awaitable[None]],
        relist: Callable[[str], None],
    ) -> None:
        """This blocks.

        `follow_reload` reads the config again, and must advance `reloads_seen`. `relist` asks a source for its tools.
        """
        self._catalog = catalog
        self._database = database
        self._follow_reload = follow_reload
        self._relist = relist
        self._lock = asyncio.Lock()

        # From the config.
        self._sources: Collection[str] = ()
        self._file_policies: Policies = {}
        self.applied: Applied | None = None
        self._policies: Policies = {}  # The file's, or the applied ones in their place.
        self.reloads_seen = database.read_now(count_reloads)
        """How many of the logged reloads this node has followed, or has tried to."""

        # From the sources.
        self.started_sources: Callable[[], Collection[str]] = lambda: ()
        self._listings: dict[str, Listing] = {}
        self._new_tools: dict[str, _NewTools] = {}
        self._held: list[Tool] = []  # The new tools that are on hold.

        # From the database.
        self._stored: list[Tool] = []
        self._revisions: dict[str, int] = {}
        self._relisting_since: dict[str, float] = {}

    # The config

    @property
    def policies(self) -> Policies:
        """Those in force, before overrides."""
        return self._policies

    async def store_config(
        self, sources: Collection[str], policies: Policies, unchanged: Collection[str], actor: str | None = None
    ) -> None:
        """Makes this node's policies the stored ones, for all nodes: at a start, or for an `actor`'s reload.

        `unchanged` are the sources that go on running.
        """

        def apply(connection: sa.Connection) -> tuple[list[Tool], Applied | None, int]:
            applied = find_applied(connection)
            in_force = policies_in_force(applied, policies)
            store = ToolStore(connection, self._database.keys, in_force, self._listings_of(unchanged))
            if not actor and self._is_behind(connection):  # The file may have changed since this node read it.
                return store.load_all(sources), applied, self.reloads_seen
            if applied and applied.file_policies != policies:
                applied = save_applied(connection, in_force, policies)
            if actor:
                # In the same transaction, so that no node sees the new revisions without the reload.
                store.record_reload(actor, self._sources, sources)
            return store.apply_config(sources), applied, count_reloads(connection)

        async with self._lock:
            tools, applied, self.reloads_seen = await self._database.write(apply)
            self._switch_config(sources, policies, applied, unchanged, tools)

    async def follow_config(
        self, sources: Collection[str], policies: Policies, unchanged: Collection[str], reloads: int
    ) -> None:
        """Uses a config and stores nothing, so that a stale copy of the file cannot undo another node's reload."""

        def load(connection: sa.Connection) -> tuple[list[Tool], Applied | None]:
            applied = find_applied(connection)
            in_force = policies_in_force(applied, policies)
            tools = ToolStore(connection, self._database.keys, in_force, self._listings_of(unchanged)).load_all(sources)
            if count_reloads(connection) <= reloads:
                return tools, applied
            # There has been yet another reload. The tools that it changed keep their revisions until it is followed.
            current = {tool.name: tool for tool in self._stored}
            return [current.get(tool.name, tool) if tool.mismatch else tool for tool in tools], applied

        async with self._lock:
            tools, applied = await self._database.read(load)
            self._switch_config(sources, policies, applied, unchanged, tools)
            self.reloads_seen = reloads

    async def apply_policies(self, policies: Policies, actor: str) -> tuple[list[Tool], list[Tool]]:
        """Puts these in place of the file's policies and of every override. Returns the tools before, and after."""

        def apply(connection: sa.Connection) -> tuple[list[Tool], list[Tool], Applied | None]:
            before = self._store(connection).load_all(self._sources)
            applied = save_applied(connection, policies, self._file_policies)
            store = ToolStore(connection, self._database.keys, policies, self._listings)
            after = store.drop_overrides(self._sources, actor)
            record_change(
                connection, actor, "config.apply", "config", {"tools": list(self._policies)}, {"tools": list(policies)}
            )
            return before, [store.checked_against_source(tool) for tool in after], applied

        async with self._after_reloads(self._database.write, apply) as (before, after, applied):
            self._switch_config(self._sources, self._file_policies, applied, self._sources, after)
        return before, after

    async def _follow_applied(self) -> None:
        """Takes up the policies that were applied at another node. Its own file is not read again."""

        def load(connection: sa.Connection) -> tuple[list[Tool], Applied | None] | None:
            if self._is_behind(connection) or not self._has_other_applied(connection):
                return None
            applied = find_applied(connection)
            in_force = policies_in_force(applied, self._file_policies)
            return ToolStore(connection, self._database.keys, in_force, self._listings).load_all(self._sources), applied

        async with self._lock:
            loaded = await self._database.read(load)
            if loaded:
                tools, applied = loaded
                self._switch_config(self._sources, self._file_policies, applied, self._sources, tools)

    async def rename_source(self, old: str, new: str) -> None:
        def apply(connection: sa.Connection) -> list[Tool]:
            store = self._store(connection)
            store.rename_source(old, new)
            return store.load_all([new])

        async with self._after_reloads(self._database.write, apply) as tools:
            self._publish(tools)

    def _switch_config(
        self,
        sources: Collection[str],
        file_policies: Policies,
        applied: Applied | None,
        unchanged: Collection[str],
        tools: list[Tool],
    ) -> None:
        self._sources = sources
        self._file_policies = file_policies
        self.applied = applied
        self._policies = policies_in_force(applied, file_policies)
        self._listings = self._listings_of(unchanged)
        self._new_tools = {source: new for source, new in self._new_tools.items() if source in unchanged}
        self._held = [tool for tool in self._held if tool.source in unchanged]
        self._stored = []
        self._publish(tools)

    def _listings_of(self, sources: Collection[str]) -> dict[str, Listing]:
        return {source: listing for source, listing in self._listings.items() if source in sources}

    # Sources

    async def store_listing(self, source: str, prefix: str, offers: Sequence[Offer], *, whole: bool) -> None:
        """Stores the tools that a source has just listed. `whole` is False if it may have more."""
        listing = Listing({offer.definition["name"]: offer for offer in offers}, whole)
        started = self.started_sources()

        def apply(connection: sa.Connection) -> tuple[list[Tool], Added]:
            updated = self._store(connection).update_known(source, prefix, listing)
            known = {tool.record.source_name for tool in updated}
            new = {source_name: offer for source_name, offer in listing.offers.items() if source_name not in known}
            added = self._add(connection, self._new_tools | {source: _NewTools(prefix, new)}, started)
            with_new_listing = ToolStore(connection, self._database.keys, self._policies, {source: listing})
            return [with_new_listing.checked_against_source(tool) for tool in updated], added

        async with self._after_reloads(self._database.write, apply) as (updated, added):
            self._listings[source] = listing
            self._new_tools[source] = _NewTools(prefix, dict(listing.offers))
            self._publish_added([*updated, *added.stored], added.held)

    async def name_new_tools(self) -> None:
        """Stores the tools that no longer have to wait for an earlier source, or for an admin."""
        if not self._new_tools:
            return
        started = self.started_sources()

        def apply(connection: sa.Connection) -> Added:
            return self._add(connection, self._new_tools, started)

        async with self._after_reloads(self._database.write, apply) as added:
            if added.stored or _comparable(added.held) != _comparable(self._held):
                self._publish_added(added.stored, added.held)

    def _add(self, connection: sa.Connection, new_tools: dict[str, _NewTools], started: Collection[str]) -> Added:
        """In the config's order, which decides who gets a name that two sources want."""
        store = self._store(connection)
        order = SourceOrder(list(self._sources), started)
        total = Added()
        for source in order.names:
            new = new_tools.get(source)
            if new:
                added = store.add(source, new.prefix, new.offers, order)
                total.stored += added.stored
                total.held += added.held
        return total

    def _publish_added(self, stored: list[Tool], held: list[Tool]) -> None:
        for tool in stored:
            if tool.source in self._new_tools:
                self._new_tools[tool.source].offers.pop(tool.record.source_name, None)
        self._new_tools = {source: new for source, new in self._new_tools.items() if new.offers}
        self._held = held
        self._publish(stored)

    # Admins

    async def change(self, name: str, actor: str, operation: str, edit: Callable[[Tool], ToolRecord]) -> Tool:
        """Applies an admin's edit to the stored tool. An edit that brings a new fault raises, and changes nothing."""

        def apply(connection: sa.Connection) -> Tool:
            store = self._store(connection)
            served = self._catalog.require(name)
            before = store.find(name, served.source)
            if not before:
                raise Problem("conflict", f"{name} was not changed: {served.blocked or 'its source was renamed.'}")
            if before.mismatch == mismatch.OTHER_CONFIG:  # Saving would store this node's policy too.
                raise Problem("conflict", f"{name} was not changed: {before.mismatch}")
            after = store.save(edit(before), actor, operation)
            self._catalog.check_edit(before, after)
            return store.checked_against_source(after)

        async with self._after_reloads(self._database.write, apply) as changed:
            self._publish([changed])
        return self._catalog.get(name) or changed

    async def forget(self, source: str, actor: str) -> list[str]:
        """Deletes the tools of a source that has left the config. Returns their names, which others may now get."""

        def apply(connection: sa.Connection) -> list[str]:
            return self._store(connection).forget(source, actor)

        names = await self._database.write(apply)
        await self.name_new_tools()
        return names

    # Other nodes

    async def refresh(self) -> None:
        """Picks up the revisions that other nodes have stored."""

        def load(connection: sa.Connection) -> list[Tool]:
            return self._store(connection).load_changed(self._sources, self._revisions)

        async with self._after_reloads(self._database.read, load) as changed:
            ready = [tool for tool in changed if not self._awaits_listing(tool)]
            if ready:
                self._publish(ready)
        await self.name_new_tools()

    def _awaits_listing(self, tool: Tool) -> bool:
        """A shared source may have changed since this node listed it. So ask again, and keep the old tool meanwhile."""
        if tool.mismatch != mismatch.OTHER_SOURCE:
            return False
        self._relist(tool.source)
        since = self._relisting_since.setdefault(tool.name, time.monotonic())
        return time.monotonic() - since < RELIST_SECONDS

    # What they all share

    @asynccontextmanager
    async def _after_reloads(
        self, run: Callable[[Job[_T | None]], Awaitable[_T | None]], job: Job[_T]
    ) -> AsyncIterator[_T]:
        """Runs the job and holds the lock, once this node has followed every reload that the job can see.

        Otherwise the revisions of an ordinary reload would look like those of another config.
        """

        def unless_behind(connection: sa.Connection) -> _T | None:
            if self._is_behind(connection) or self._has_other_applied(connection):
                return None
            return job(connection)

        while True:
            async with self._lock:
                value = await run(unless_behind)
                if value is not None:
                    yield value
                    return
            await self._follow_reload()
            await self._follow_applied()

    def _is_behind(self, connection: sa.Connection) -> bool:
        return count_reloads(connection) > self.reloads_seen

    def _has_other_applied(self, connection: sa.Connection) -> bool:
        return applied_id(connection) != (self.applied and self.applied.id)

    def _store(self, connection: sa.Connection) -> ToolStore:
        return ToolStore(connection, self._database.keys, self._policies, self._listings)

    def _publish(self, changed: list[Tool]) -> None:
        """Serves these in place of their earlier revisions."""
        for tool in (*changed, *self._held):
            logs.hide(tool.secrets)
        for tool in changed:
            self._revisions[tool.name] = tool.record.revision
            if not tool.mismatch:
                self._relisting_since.pop(tool.name, None)
        latest = {(tool.source, tool.record.source_name): tool for tool in (*self._stored, *changed)}
        self._stored = [tool for tool in latest.values() if tool.record.listed and tool.source in self._sources]
        self._catalog.publish(self._stored, self._held, self._policies)


def _comparable(held: list[Tool]) -> list[object]:
    """Tools hold compiled validators, which never compare equal."""
    return [(tool.record, tool.applied, tool.blocked) for tool in held]
