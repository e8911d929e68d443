"""Which nodes on a PostgreSQL database are still running.

Each renews its lease once a second, and revokes any lease that it has seen unchanged for `lease_seconds`. No clocks are
compared, and time in which the database was away does not count, so an outage makes nobody look dead.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import sqlalchemy as sa

from counterfoil.cluster import store
from counterfoil.cluster.node_files import NodeFile
from counterfoil.cluster.store import StoredLease
from counterfoil.errors import StorageError

log = logging.getLogger(__name__)

RENEW_SECONDS = 1


@dataclass(frozen=True)
class Membership:
    """This node's id, and how to tell whether another node is still running."""

    node_id: str
    is_alive: Callable[[sa.Connection, str], bool]


class Lease:
    """It has a thread of its own, so that neither a busy event loop nor a long queue of writes lets it lapse."""

    def __init__(self, engine: sa.Engine, node_file: NodeFile, lease_seconds: Callable[[], float]) -> None:
        from counterfoil.storage.drivers import postgresql  # psycopg is an optional dependency.

        postgresql.mark_writes(engine, node_file.node)
        self._terminate_writes = postgresql.terminate_writes
        self._engine = engine
        self._node_file = node_file
        self._lease_seconds = lease_seconds
        self._unchanged_seconds: dict[StoredLease, int] = {}
        """For each other node's lease as it was last read. A renewal changes the key, and so starts again at 0."""
        self._ended = threading.Event()
        if not self._renew():
            raise StorageError("The database cannot be used: this node could not take a lease.")
        self._thread = threading.Thread(target=self._keep_renewing, name="counterfoil-lease", daemon=True)
        self._thread.start()

    def end(self) -> None:
        self._ended.set()
        self._thread.join(RENEW_SECONDS * 2)

    def _keep_renewing(self) -> None:
        while not self._ended.wait(RENEW_SECONDS):
            self._renew()
        with suppress(sa.exc.DBAPIError), self._engine.connect() as connection:
            store.release_lease(connection, self._node_file.node)

    def _renew(self) -> bool:
        """Each statement commits by itself, and so waits for no other node's locks."""
        try:
            with self._engine.connect() as connection:
                store.renew_lease(connection, self._node_file.node, self._node_file.place)
                self._revoke_lapsed(connection)
        except sa.exc.DBAPIError:
            self._unchanged_seconds = {}
            return False
        return True

    def _revoke_lapsed(self, connection: sa.Connection) -> None:
        earlier = self._unchanged_seconds
        self._unchanged_seconds = {}
        for lease in store.other_leases(connection, self._node_file.node):
            seconds = earlier[lease] + RENEW_SECONDS if lease in earlier else 0
            if seconds < self._lease_seconds() and not self._has_died_here(lease):
                self._unchanged_seconds[lease] = seconds
            elif store.revoke_lease(connection, lease):
                log.warning("Node %s has stopped renewing its lease, and is taken to be dead.", lease.node)
                self._terminate_writes(connection, lease.node)

    def _has_died_here(self, lease: StoredLease) -> bool:
        """The file of a node on the same home shows its death at once, so there is no need to wait."""
        return lease.place == self._node_file.place and self._node_file.has_died(lease.node)
