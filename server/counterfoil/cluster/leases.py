"""Which nodes on a PostgreSQL database are still running.

Each renews its row once a second, and deletes a row that it has seen stand still for a whole lease. No clocks are
compared, and time in which the database was away does not count, so an outage makes nobody look dead.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import sqlalchemy as sa

from counterfoil.cluster.presence import Presence
from counterfoil.errors import StorageError
from counterfoil.storage.engine import adding
from counterfoil.storage.tables import leases

log = logging.getLogger(__name__)

_TICK_SECONDS = 1
_Seen = dict[str, tuple[int, int]]
"""For each node, its count of renewals, and for how many ticks that has been the same."""


@dataclass(frozen=True)
class Membership:
    """This node's id, and how to tell whether another node is still running."""

    node_id: str
    is_alive: Callable[[sa.Connection, str], bool]


def watched(before: _Seen, renewals: Mapping[str, int]) -> _Seen:
    return {
        node: (count, before[node][1] + 1 if node in before and before[node][0] == count else 0)
        for node, count in renewals.items()
    }


def has_lease(connection: sa.Connection, node: str) -> bool:
    return connection.scalar(sa.select(leases.c.node).where(leases.c.node == node)) is not None


class Lease:
    """It has a thread of its own, so that neither a busy event loop nor a long queue of writes lets it lapse."""

    def __init__(self, engine: sa.Engine, presence: Presence, seconds: Callable[[], float]) -> None:
        from counterfoil.storage import postgresql  # most gateways have no driver for it

        postgresql.mark_writes(engine, presence.node)
        self._end_writes = postgresql.end_writes
        self._engine, self._presence, self._seconds = engine, presence, seconds
        self._seen: _Seen = {}
        self._ended = threading.Event()
        if not self._tick():
            raise StorageError("The database cannot be used: this node could not take a lease.")
        self._thread = threading.Thread(target=self._keep, name="counterfoil-lease", daemon=True)
        self._thread.start()

    def end(self) -> None:
        self._ended.set()
        self._thread.join(_TICK_SECONDS * 2)

    def _keep(self) -> None:
        while not self._ended.wait(_TICK_SECONDS):
            self._tick()
        with suppress(sa.exc.DBAPIError), self._engine.connect() as connection:
            connection.execute(leases.delete().where(leases.c.node == self._presence.node))

    def _tick(self) -> bool:
        """Each statement commits by itself, and waits for no other node's locks."""
        own = {"node": self._presence.node, "place": self._presence.place, "renewals": 1}
        try:
            with self._engine.connect() as connection:
                connection.execute(adding(connection, leases, "renewals"), own)
                others = connection.execute(leases.select().where(leases.c.node != own["node"])).all()
                self._seen = watched(self._seen, {other.node: other.renewals for other in others})
                for node, place, renewals in others:
                    has_lapsed = self._seen[node][1] * _TICK_SECONDS >= self._seconds()
                    if has_lapsed or (place == own["place"] and self._presence.saw_die(node)):
                        self._bury(connection, node, renewals)
        except sa.exc.DBAPIError:
            self._seen = {}
            return False
        return True

    def _bury(self, connection: sa.Connection, node: str, renewals: int) -> None:
        del self._seen[node]  # if it wakes, it counts from 1 again, which may be where it stood
        if connection.execute(leases.delete().where(leases.c.node == node, leases.c.renewals == renewals)).rowcount:
            log.warning("Node %s has stopped renewing its lease, and is taken to be dead.", node)
            self._end_writes(connection, node)
