"""The tools that are being served, kept in step with SQL."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import asynccontextmanager
from datetime import datetime
from operator import attrgetter
from typing import TypeVar

import sqlalchemy as sa

from counterfoil.catalog import mismatch
from counterfoil.catalog.mismatch import Listing
from counterfoil.catalog.policy.advice import warnings_about
from counterfoil.catalog.policy.crosscheck import cross_checked, helper_misfits, idle_policies
from counterfoil.catalog.policy.model import config_layers
from counterfoil.catalog.rivals import Lineup
from counterfoil.catalog.store import Added, ToolStore, count_reloads
from counterfoil.catalog.tool import Offer, Policies, Tool, ToolRecord, build_tool
from counterfoil.errors import Problem, suggest
from counterfoil.ledger.store import record_change
from counterfoil.receipts.keys import Keys
from counterfoil.storage.database import Database
from counterfoil.storage.tables import tools
from counterfoil.storage.writer import Job
from counterfoil.telemetry import logs
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

log = logging.getLogger(__name__)

_RELIST_SECONDS = 3

T = TypeVar("T")
Unnamed = dict[str, tuple[str, dict[str, Offer]]]
"""For each source with tools that are not stored yet: its prefix, and those tools."""


class Catalog:
    def __init__(
        self,
        database: Database,
        keys: Keys,
        follow_reload: Callable[[], Awaitable[None]],
        relist: Callable[[str], None],
    ) -> None:
        """This blocks. `follow_reload` must advance `reloads_seen`, and `relist` has a source list its tools again."""
        self._follow_reload = follow_reload
        self._relist = relist
        self.reloads_seen = database.read_now(count_reloads)
        """How many of the logged reloads this node has followed, or has tried to."""
        self._listings: dict[str, Listing] = {}
        self._unnamed: Unnamed = {}
        self._held: list[Tool] = []  # those of them that need an admin
        self.settled_sources: Callable[[], Collection[str]] = lambda: ()
        self._relisting_since: dict[str, float] = {}
        self._database = database
        self._keys = keys
        self._policies: Policies = {}
        self._sources: Collection[str] = ()
        self._tools: dict[str, Tool] = {}
        self._built: list[Tool] = []  # each on its own, before they are checked against one another
        self._revisions: dict[str, int] = {}
        self.grounding_since: datetime | None = None
        """None while no policy has `grounded`."""
        self._lock = asyncio.Lock()
        self._listing_changed = asyncio.Event()

    def get(self, name: str) -> Tool | None:
        return self._tools.get(name)

    def all(self) -> list[Tool]:
        """By name, the disabled ones too."""
        return list(self._tools.values())

    def layers_for(self, may_use: Callable[[str], bool], name: str) -> list[JsonObject]:
        """The policy layers for a client's own tool, which may be one of ours, called through /mcp."""
        tool = self.get(name)
        if not tool or not may_use(name):
            return config_layers(self._policies, name)
        cleared: JsonObject = {} if tool.grounds_by_default else {"grounded": []}
        applied = tool.applied.model_dump(exclude_defaults=True)
        return [cleared, applied | {"require_receipt": tool.policy.require_receipt, "effect": tool.effect}]

    def require(self, name: str) -> Tool:
        if tool := self.get(name):
            return tool
        raise Problem("not_found", f"There is no tool {name[:100]!a}.{suggest(name, self._tools)}")

    async def changes(self) -> AsyncIterator[None]:
        """Yields after what callers can list has changed. A slow reader gets one notice for several changes."""
        changed = self._listing_changed
        while True:
            await changed.wait()
            changed = self._listing_changed
            yield

    def warnings(self) -> list[str]:
        return [*idle_policies(self._tools, self._policies), *warnings_about(self.all())]

    def new_faults(self, sources: Collection[str], policies: Policies) -> list[str]:
        """What other policies would break among the tools of these sources."""
        rebuilt = cross_checked(
            {name: build_tool(tool.record, policies) for name, tool in self._tools.items()}, policies
        )
        return [
            f"tools.{name}.{misfit.message}"
            for name, tool in rebuilt.items()
            for misfit in tool.misfits
            if tool.source in sources
            and misfit not in self._tools[name].misfits
            and misfit.field not in tool.record.overrides
        ]

    async def configure(
        self, sources: Collection[str], policies: Policies, unchanged: Collection[str], actor: str | None = None
    ) -> None:
        """Stores this node's policies as the revisions for all nodes: at a start, or for an `actor`'s reload.

        `unchanged` are the sources that go on running.
        """

        def apply(connection: sa.Connection) -> tuple[list[Tool], int]:
            store = ToolStore(connection, self._keys, policies, self._listings_of(unchanged))
            if actor:
                # In the same transaction, so that no node sees the new revisions without the reload.
                store.record_reload(actor, self._sources, sources)
                return store.apply_config(sources), count_reloads(connection)
            if self._is_behind(connection):  # the file may have changed since this node read it
                return store.load_all(sources), self.reloads_seen
            return store.apply_config(sources), self.reloads_seen

        async with self._lock:
            built, self.reloads_seen = await self._database.write(apply)
            self._switch(sources, policies, unchanged, built)

    async def follow(
        self, sources: Collection[str], policies: Policies, unchanged: Collection[str], reloads: int
    ) -> None:
        """Takes up a config and stores nothing, so that a stale copy of the file cannot undo another node's reload."""

        def load(connection: sa.Connection) -> list[Tool]:
            built = ToolStore(connection, self._keys, policies, self._listings_of(unchanged)).load_all(sources)
            if count_reloads(connection) > reloads:  # keep the old revisions until that reload is followed too
                old = {tool.name: tool for tool in self._built}
                return [old.get(tool.name, tool) if tool.mismatch else tool for tool in built]
            return built

        async with self._lock:
            self._switch(sources, policies, unchanged, await self._database.read(load))
            self.reloads_seen = reloads

    def _switch(
        self, sources: Collection[str], policies: Policies, unchanged: Collection[str], built: list[Tool]
    ) -> None:
        self._sources = sources
        self._policies = policies
        self._listings = self._listings_of(unchanged)
        self._unnamed = {source: unnamed for source, unnamed in self._unnamed.items() if source in unchanged}
        self._held = [tool for tool in self._held if tool.source in unchanged]
        self._publish(built, keep=())

    def _listings_of(self, sources: Collection[str]) -> dict[str, Listing]:
        return {source: listing for source, listing in self._listings.items() if source in sources}

    async def adopt(self, source: str, prefix: str, offers: Sequence[Offer], *, whole: bool) -> None:
        listing = Listing({offer.definition["name"]: offer for offer in offers}, whole)
        settled = self.settled_sources()

        def apply(connection: sa.Connection) -> tuple[list[Tool], Added]:
            adopted = self._store(connection).adopt(source, prefix, listing)
            known = {tool.record.source_name for tool in adopted}
            new = {source_name: offer for source_name, offer in listing.offers.items() if source_name not in known}
            added = self._add(connection, self._unnamed | {source: (prefix, new)}, settled)
            relisted = ToolStore(connection, self._keys, self._policies, {source: listing})
            return [relisted.checked_against_source(tool) for tool in adopted], added

        async with self._in_step(self._database.write, apply) as (adopted, added):
            self._listings[source] = listing
            self._unnamed[source] = (prefix, dict(listing.offers))
            self._publish_added([*adopted, *added.stored], added.held)

    async def name_new_tools(self) -> None:
        """Stores the tools that no longer have to wait for an earlier source, or for an admin."""
        if not self._unnamed:
            return
        settled = self.settled_sources()

        def apply(connection: sa.Connection) -> Added:
            return self._add(connection, self._unnamed, settled)

        async with self._in_step(self._database.write, apply) as added:
            if added.stored or _holds(added.held) != _holds(self._held):
                self._publish_added(added.stored, added.held)

    def _add(self, connection: sa.Connection, unnamed: Unnamed, settled: Collection[str]) -> Added:
        """In the config's order, which decides a contested name."""
        store = self._store(connection)
        lineup = Lineup(list(self._sources), settled)
        every = Added()
        for source in lineup.order:
            if source in unnamed:
                prefix, offers = unnamed[source]
                added = store.add(source, prefix, offers, lineup)
                every.stored += added.stored
                every.held += added.held
        return every

    def _publish_added(self, stored: list[Tool], held: list[Tool]) -> None:
        for tool in stored:
            if tool.source in self._unnamed:
                _, offers = self._unnamed[tool.source]
                offers.pop(tool.record.source_name, None)
        self._unnamed = {source: (prefix, offers) for source, (prefix, offers) in self._unnamed.items() if offers}
        self._held = held
        self._publish(stored, keep=self._built)

    async def rename_source(self, old: str, new: str) -> None:
        def apply(connection: sa.Connection) -> list[Tool]:
            store = self._store(connection)
            store.rename_source(old, new)
            return store.load_all([new])

        async with self._in_step(self._database.write, apply) as built:
            self._publish(built, keep=self._built)

    async def change(self, name: str, actor: str, operation: str, edit: Callable[[Tool], ToolRecord]) -> Tool:
        """Applies an admin's edit to the stored tool. One that leaves a new misfit changes nothing."""

        def apply(connection: sa.Connection) -> list[Tool]:
            store = self._store(connection)
            served = self.require(name)
            records = store.records((tools.c.name == name) & (tools.c.source == served.source))
            if not records:
                raise Problem("conflict", f"{name} was not changed: {served.blocked or 'its source was renamed.'}")
            before = store.load(records[0])
            if before.mismatch == mismatch.OTHER_CONFIG:  # saving would store this node's policy too
                raise Problem("conflict", f"{name} was not changed: {before.mismatch}")
            after = self._fitting(before, store.save(edit(before), actor, operation))
            return [store.checked_against_source(after)]

        async with self._in_step(self._database.write, apply) as built:
            self._publish(built, keep=self._built)
        return self.get(name) or built[0]

    def preview(self, name: str, edit: Callable[[Tool], ToolRecord]) -> Tool:
        """The tool as `change` would leave it."""
        before = build_tool(self.require(name).record, self._policies)
        return self._fitting(before, build_tool(edit(before), self._policies))

    def _fitting(self, before: Tool, after: Tool) -> Tool:
        # Going back to the file's policy, or accepting a source's change, is allowed whatever it leaves.
        if after.record.overrides not in ({}, before.record.overrides):
            known = [*before.misfits, *helper_misfits(before, self._tools)]
            for misfit in (*after.misfits, *helper_misfits(after, self._tools | {after.name: after})):
                if misfit not in known:
                    raise Problem(misfit.code, misfit.message)
        return after

    async def forget(self, source: str, actor: str) -> list[str]:
        def apply(connection: sa.Connection) -> list[str]:
            if names := self._store(connection).forget(source):
                record_change(connection, actor, "source.forget", source, before={"tools": names})
            return names

        names = await self._database.write(apply)
        await self.name_new_tools()
        return names

    async def refresh(self) -> None:
        """Picks up changes that another process made."""

        def changed(connection: sa.Connection) -> list[Tool]:
            store = self._store(connection)
            names = [name for name, revision in store.revisions().items() if self._revisions.get(name) != revision]
            records = store.records(tools.c.name.in_(names) & tools.c.source.in_(self._sources)) if names else []
            return [store.load(record) for record in records]

        async with self._in_step(self._database.read, changed) as built:
            if ready := [tool for tool in built if not self._awaits_listing(tool)]:
                self._publish(ready, keep=self._built)
        await self.name_new_tools()

    def _awaits_listing(self, tool: Tool) -> bool:
        """A shared source may have changed since this node listed it. Meanwhile the node keeps the revision it has."""
        if tool.mismatch != mismatch.OTHER_SOURCE:
            return False
        self._relist(tool.source)
        since = self._relisting_since.setdefault(tool.name, time.monotonic())
        return time.monotonic() - since < _RELIST_SECONDS

    @asynccontextmanager
    async def _in_step(self, run: Callable[[Job[T | None]], Awaitable[T | None]], job: Job[T]) -> AsyncIterator[T]:
        """Runs the job and holds the lock, once this node has followed every reload that the job can see.

        Otherwise the revisions of an ordinary reload would look like those of another config.
        """

        def unless_behind(connection: sa.Connection) -> T | None:
            return None if self._is_behind(connection) else job(connection)

        while True:
            async with self._lock:
                built = await run(unless_behind)
                if built is not None:
                    yield built
                    return
            await self._follow_reload()

    def _is_behind(self, connection: sa.Connection) -> bool:
        return count_reloads(connection) > self.reloads_seen

    def _store(self, connection: sa.Connection) -> ToolStore:
        return ToolStore(connection, self._keys, self._policies, self._listings)

    def _publish(self, built: list[Tool], keep: Iterable[Tool]) -> None:
        for tool in built:
            self._revisions[tool.name] = tool.record.revision
            logs.hide(tool.secrets)
            if not tool.mismatch:
                self._relisting_since.pop(tool.name, None)
        latest = {(tool.source, tool.record.source_name): tool for tool in (*keep, *built)}
        self._built = [tool for tool in latest.values() if tool.record.listed and tool.source in self._sources]
        for tool in self._held:
            logs.hide(tool.secrets)
        before, listed_before = self._tools, self._listing()
        by_name = {tool.name: tool for tool in sorted([*self._held, *self._built], key=attrgetter("name"))}
        self._tools = mismatch.with_helper_mismatches(cross_checked(by_name, self._policies))
        layers = (*self._policies.values(), *(vars(tool.policy) for tool in self._built))
        grounds = any(layer.get("grounded") for layer in layers)
        self.grounding_since = (self.grounding_since or clock.now()) if grounds else None
        for name, tool in self._tools.items():
            for problem in tool.problems if tool is not before.get(name) else ():
                if name not in before or problem not in before[name].problems:
                    log.warning("Tool %s: %s", name, problem)
        if self._listing() != listed_before:
            self._listing_changed.set()
            self._listing_changed = asyncio.Event()

    def _listing(self) -> list[object]:
        return [tool.advertised for tool in self._tools.values() if tool.policy.enabled]


def _holds(held: list[Tool]) -> list[object]:
    return [(tool.record, tool.applied, tool.blocked) for tool in held]
