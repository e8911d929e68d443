"""The `leases` table."""

from dataclasses import dataclass

import sqlalchemy as sa

from counterfoil.storage.engine import insert_or_increment
from counterfoil.storage.tables import leases


@dataclass(frozen=True)
class StoredLease:
    node: str
    place: str
    """The machine and the home folder where the node runs."""
    renewals: int


def has_lease(connection: sa.Connection, node: str) -> bool:
    return connection.scalar(sa.select(leases.c.node).where(leases.c.node == node)) is not None


def renew_lease(connection: sa.Connection, node: str, place: str) -> None:
    """Takes one, if the node has none."""
    statement = insert_or_increment(connection, leases, "renewals")
    connection.execute(statement, {"node": node, "place": place, "renewals": 1})


def other_leases(connection: sa.Connection, node: str) -> list[StoredLease]:
    rows = connection.execute(leases.select().where(leases.c.node != node))
    return [StoredLease(row.node, row.place, row.renewals) for row in rows]


def release_lease(connection: sa.Connection, node: str) -> None:
    connection.execute(leases.delete().where(leases.c.node == node))


def revoke_lease(connection: sa.Connection, lease: StoredLease) -> bool:
    """Returns False if it has been renewed, or revoked by another node, since it was read."""
    unchanged = leases.delete().where(leases.c.node == lease.node, leases.c.renewals == lease.renewals)
    return bool(connection.execute(unchanged).rowcount)
