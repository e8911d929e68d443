"""One running gateway. It builds the parts, runs their periodic tasks, and reloads the config."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

import anyio
import sqlalchemy as sa

from counterfoil.auth.tokens import Tokens
from counterfoil.calls.decisions import Decisions
from counterfoil.calls.gateway import Gateway
from counterfoil.calls.observer import Observer
from counterfoil.calls.recovery import recover_calls
from counterfoil.catalog.catalog import Catalog
from counterfoil.catalog.store import count_reloads, policies_in_force
from counterfoil.catalog.sync import CatalogSync
from counterfoil.cluster.leases import Lease, Membership
from counterfoil.cluster.node_files import NodeFile
from counterfoil.cluster.store import has_lease
from counterfoil.config.loading import EXAMPLE, LoadedConfig, load_config
from counterfoil.config.model import Config
from counterfoil.errors import ConfigError, Problem, StorageError
from counterfoil.example import SOURCE as EXAMPLE_SOURCE
from counterfoil.home import Home
from counterfoil.hooks.journal import drop_old_events
from counterfoil.ledger.sealing import BATCH, is_due, seal
from counterfoil.notices.notifier import Notifier
from counterfoil.per_user.accounts import Accounts
from counterfoil.retention.pruning import prune
from counterfoil.retention.store import drop_bodies, drop_expired
from counterfoil.search.finder import ToolFinder
from counterfoil.sources.kinds import why_unstartable
from counterfoil.sources.resources import Resources
from counterfoil.sources.sources import Sources
from counterfoil.storage import hourly_counts, keyring
from counterfoil.storage.database import Database
from counterfoil.storage.traces import count_undecided
from counterfoil.telemetry import logs
from counterfoil.telemetry.metrics import Samples, database_samples
from counterfoil.util.jsontext import JsonObject

if TYPE_CHECKING:
    from counterfoil.chat.service import Chat
    from counterfoil.runs.lifecycle import Runs

log = logging.getLogger(__name__)

DRAIN_SECONDS = 20
METRICS_READ_SECONDS = 2


class Node:
    def __init__(self, home: Home, loaded: LoadedConfig, issuer: str, *, is_replacement: bool = False) -> None:
        """Opens the home, migrating it if need be. This blocks, and starts no source.

        `is_replacement` is for a worker that replaces a dead one. Nobody asked for a reload then, so its config does
        not become the stored one.
        """
        self._is_replacement = is_replacement
        self.home = home
        self.issuer = issuer
        self.database = Database(home)
        self.keys = self.database.keys
        self.tokens = Tokens(self.database)
        self.catalog = Catalog()
        self.catalog_sync = CatalogSync(self.catalog, self.database, self._try_following_reloads, self._relist)
        self.finder = ToolFinder(self.catalog)
        self.sources = Sources(self.catalog, self.catalog_sync)
        self.resources = Resources(self.sources, self.catalog)
        self.node_file = NodeFile(home)
        self.loaded = loaded
        is_alive = has_lease if home.database_url else lambda _, node: self.node_file.is_alive(node)
        self.membership = Membership(self.node_file.node, is_alive)
        self._notifier = Notifier(self.database, issuer, self.membership.node_id, self.membership.is_alive)
        self._notifier.configure(loaded.config.notify)
        self.observer = Observer(loaded.config.telemetry, self.catalog)
        self.accounts = Accounts(self.database, self.sources, self._config, issuer)
        self.gateway = Gateway(
            database=self.database,
            catalog=self.catalog,
            sources=self.sources,
            accounts=self.accounts,
            observer=self.observer,
            config=self._config,
            node_id=self.membership.node_id,
            issuer=issuer,
        )
        self.decisions = Decisions(
            gateway=self.gateway,
            database=self.database,
            catalog=self.catalog,
            observer=self.observer,
            config=self._config,
            node_id=self.membership.node_id,
            issuer=issuer,
        )
        self._chat = self._new_chat() if loaded.config.model else None
        self.on_reload: Callable[[LoadedConfig], None] = lambda _: None
        self._reloads_followed = self.catalog_sync.reloads_seen
        self._loading = asyncio.Lock()
        self._configuring_sources = asyncio.Lock()
        self._background_tasks: set[asyncio.Task[None]] = set()

    @cached_property
    def runs(self) -> "Runs":
        """Loaded on first use, with the judge."""
        from counterfoil.runs.lifecycle import Runs

        return Runs(self.database, self.catalog, self._config, self.issuer)

    @property
    def chat(self) -> "Chat":
        """Loaded on first use, unless the config had a model at the start."""
        self._chat = self._chat or self._new_chat()
        return self._chat

    def _new_chat(self) -> "Chat":
        from counterfoil.chat.service import Chat

        return Chat(
            gateway=self.gateway,
            runs=self.runs,
            database=self.database,
            catalog=self.catalog,
            finder=self.finder,
            sources=self.sources,
            membership=self.membership,
            config=self._config,
        )

    def _config(self) -> Config:
        return self.loaded.config

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        lease = None
        try:
            if self.home.database_url:
                lease = await anyio.to_thread.run_sync(
                    Lease, self.database.engine, self.node_file, lambda: self.loaded.config.server.lease_seconds
                )
            await recover_calls(self.database, self.membership, self.issuer)
            if self.loaded.path != EXAMPLE:  # The example's tools must not keep names that a user's own tools need.
                await self.catalog_sync.forget(EXAMPLE_SOURCE, "config")
            if self._is_replacement:
                await self._follow_config(self.loaded, self._reloads_followed)
            else:
                await self._store_config(self.loaded)
            await self._configure_sources()
            self._start_periodic_tasks()
            yield
        finally:
            for task in self._background_tasks:
                task.cancel()
            await self.stop_sources()
            if self._chat:
                await self._chat.close()
            await self._notifier.close()
            await self.database.catch_up(10)
            with suppress(Problem):
                await self._seal_ledger()
            if lease:
                await anyio.to_thread.run_sync(lease.end)
            await anyio.to_thread.run_sync(self.database.close)
            self.node_file.close()
            self.observer.close()

    def _start_periodic_tasks(self) -> None:
        keep_bodies = self.loaded.config.traces.keep_bodies
        keep_lookups = self.loaded.config.traces.keep_lookups
        periodic: list[tuple[float, Callable[[], Awaitable[None]]]] = [
            (1, self._catch_up_with_other_nodes),
            (1, self._follow_reloads),
            (1, self.decisions.expire),
            (1, self._seal_ledger),
            (0.5, self._send_notices),
            (2, self._update_hourly_counts),
            (60, partial(self.database.purge, drop_expired)),
            (min(3600, keep_bodies.total_seconds()), self._drop_bodies),
            (min(3600, keep_lookups.total_seconds()) if keep_lookups else 3600, self._prune),
        ]
        # They start a little apart. Run side by side, each would need a database connection of its own.
        for position, (seconds, work) in enumerate(periodic, start=1):
            self._spawn(_repeat(work, seconds, first_after=position / 10))

    async def stop_sources(self) -> None:
        """Calls still in flight end as unknown."""
        await self.gateway.drain(0)
        await self.sources.configure({}, 0)
        await self.gateway.drain(2)

    async def refresh(self) -> None:
        """Takes up the policies and keys that other nodes have stored."""
        await self.catalog_sync.refresh()
        await self.database.read(keyring.refresh)

    async def jwks(self) -> JsonObject:
        """The public keys. They are read afresh if possible, since another node may just have rotated them."""
        with suppress(Problem, TimeoutError):
            await asyncio.wait_for(self.database.read(keyring.refresh), 1)
        return self.keys.jwks

    def live_samples(self) -> Samples:
        """The metrics of this process."""
        return self.observer.meter.samples(self.sources.all(), self.database.backlog)

    async def stored_samples(self) -> Samples:
        """The metrics that all nodes share. A database in trouble must not take the other metrics with it."""
        is_writable, stored = await asyncio.gather(self.database.is_writable(), self._read_samples())
        samples = stored or Samples()
        samples.gauges["counterfoil_database_up",] = int(is_writable and stored is not None)
        return samples

    async def _read_samples(self) -> Samples | None:
        def read(connection: sa.Connection) -> Samples:
            return database_samples(count_undecided(connection), hourly_counts.count_verdicts(connection))

        try:
            return await asyncio.wait_for(self.database.read(read), METRICS_READ_SECONDS)
        except (StorageError, TimeoutError):
            return None

    async def reload(self, actor: str | None = None) -> None:
        """Reads the config again. If it is faulty, nothing changes. With an `actor`, the other nodes then do so too."""
        async with self._loading:
            await self._load_config(actor)
        await self._configure_sources()

    async def _load_config(self, actor: str | None) -> None:
        reloads = await self.database.read(count_reloads)
        try:
            loaded = await anyio.to_thread.run_sync(self._read_config)
        except Exception:
            if not actor:  # This node keeps its old config, and refuses the tools that the reload changed.
                self.catalog_sync.reloads_seen = reloads
            raise
        if actor:
            await self._store_config(loaded, actor)
        else:
            await self._follow_config(loaded, reloads)
        self._reloads_followed = self.catalog_sync.reloads_seen
        self._notifier.configure(loaded.config.notify)
        self.on_reload(loaded)

    def _read_config(self) -> LoadedConfig:
        """Raises ConfigError if the new config would break a source or a tool that works now."""
        loaded = load_config(self.loaded.path)
        unchanged = self._unchanged_sources(loaded)
        faults = []
        for source in self.sources.all():
            config = loaded.config.sources.get(source.name)
            if not config or source.state != "up" or source.name in unchanged:
                continue
            if config.assistant.why_stopped:  # It must stop, whether or not it could be started again.
                continue
            reason = why_unstartable(config)
            if reason:
                faults.append(f"sources.{source.name}: {reason}.")
        faults += self.catalog.new_faults(
            unchanged, policies_in_force(self.catalog_sync.applied, loaded.config.policies)
        )
        if faults:
            raise ConfigError(f"{loaded.path}: {faults[0]} Nothing was changed.")
        return loaded

    async def _store_config(self, loaded: LoadedConfig, actor: str | None = None) -> None:
        """Makes this config's policies the stored ones, which every node must then enforce."""
        logs.hide(loaded.secrets)
        config = loaded.config
        unchanged = self._unchanged_sources(loaded)
        await self.catalog_sync.store_config(list(config.sources), config.policies, unchanged, actor)
        self.loaded = loaded

    async def _follow_config(self, loaded: LoadedConfig, reloads: int) -> None:
        """Uses this config without storing it, because another node's reload has set the stored policies."""
        logs.hide(loaded.secrets)
        config = loaded.config
        unchanged = self._unchanged_sources(loaded)
        await self.catalog_sync.follow_config(list(config.sources), config.policies, unchanged, reloads)
        self.loaded = loaded

    def _unchanged_sources(self, loaded: LoadedConfig) -> list[str]:
        return [source.name for source in self.sources.all() if loaded.config.sources.get(source.name) == source.config]

    async def _configure_sources(self) -> None:
        """Under its own lock: calls in flight can hold this up for long, and policies must not wait for it."""
        async with self._configuring_sources:
            if not self.gateway.is_draining:
                await self.sources.configure(self.loaded.config.sources, DRAIN_SECONDS)
                self._spawn(self._log_warnings())

    def _relist(self, name: str) -> None:
        for source in self.sources.all():
            if source.name == name:
                source.check()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)

    def warnings(self) -> list[str]:
        warnings = [*self.loaded.warnings, *self.catalog.warnings()]
        if self.catalog_sync.applied:
            advice = "`counterfoil config diff` shows how they differ from the file's."
            warnings.append(f"The policies in force are those that `counterfoil config apply` set. {advice}")
        return warnings

    async def _log_warnings(self) -> None:
        await self.sources.wait_for_tools()
        for warning in self.warnings():
            log.warning("%s", warning)

    async def _catch_up_with_other_nodes(self) -> None:
        await self.refresh()
        await recover_calls(self.database, self.membership, self.issuer)

    async def _follow_reloads(self) -> None:
        async with self._loading:
            if await self.database.read(count_reloads) <= self._reloads_followed:
                return
            await self._load_config(None)
        self._spawn(self._configure_sources())
        log.info("Read the config again, as another node has.")

    async def _try_following_reloads(self) -> None:
        with suppress(ConfigError):  # The periodic task logs a faulty file, and tries again until it is mended.
            await self._follow_reloads()

    async def _send_notices(self) -> None:
        down = [source for source in self.sources.all() if source.state == "down" and not source.is_slow_to_start]
        await self._notifier.note_down_sources(
            {source.name for source in down if not source.config.assistant.why_stopped}
        )
        await self._notifier.send_due()

    async def _seal_ledger(self) -> None:
        while await self.database.read(is_due):
            sealed = await self.database.write(seal, ["ledger"])
            if sealed < BATCH:
                return

    async def _update_hourly_counts(self) -> None:
        await self.database.catch_up()
        while True:
            batches = await self.database.read(hourly_counts.pending_batches)
            for batch in batches:
                await self.database.write(partial(hourly_counts.add_batch, batch=batch), ["tallies"])
            if not any(batch.is_full for batch in batches):
                return

    async def _prune(self) -> None:
        traces = self.loaded.config.traces
        if traces.keep_lookups or traces.keep_actions:
            await self._update_hourly_counts()
            await prune(self.database, traces.keep_lookups, traces.keep_actions)

    async def _drop_bodies(self) -> None:
        keep = self.loaded.config.traces.keep_bodies
        await self.database.purge(partial(drop_bodies, keep=keep), vacuum=True)
        await anyio.to_thread.run_sync(drop_old_events, self.home.path, keep.total_seconds())
        for moved in self.home.left_by_moves():
            database = await anyio.to_thread.run_sync(Database, moved)
            try:
                await database.purge(drop_expired)
                await database.purge(partial(drop_bodies, keep=keep), vacuum=True)
            finally:
                await anyio.to_thread.run_sync(database.close)


async def _repeat(work: Callable[[], Awaitable[None]], seconds: float, first_after: float) -> None:
    """Runs `work` for ever. A lasting fault, such as a database outage, is logged once."""
    last_fault = None
    await asyncio.sleep(first_after)
    while True:
        try:
            await work()
            last_fault = None
        except (Problem, OSError) as fault:
            if str(fault) != last_fault:
                last_fault = str(fault)
                log.warning("%s", last_fault)
        except Exception:
            log.exception("A background task failed.")
        await asyncio.sleep(seconds)
