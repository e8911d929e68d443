"""Limits on how often something may be tried. The counts are in SQL, so that every node shares them."""

import math
from dataclasses import dataclass
from datetime import timedelta

import sqlalchemy as sa

from counterfoil.storage.engine import upsert
from counterfoil.storage.tables import throttles
from counterfoil.util import clock


@dataclass(frozen=True)
class Throttle:
    key: str
    most: int
    window: timedelta


def admit(connection: sa.Connection, *limits: Throttle) -> int:
    """Counts an attempt against each limit until one is full. Returns the seconds to wait, or 0 to go ahead."""
    now = clock.now()
    for limit in limits:
        own = throttles.c.key == limit.key
        connection.execute(throttles.delete().where(own, throttles.c.expires_at <= now))
        fresh = {"key": limit.key, "attempts": 0, "expires_at": now + limit.window}
        connection.execute(upsert(connection, throttles, "key"), fresh)  # leaves an existing row as it is
        count = throttles.update().where(own, throttles.c.attempts < limit.most)
        if not connection.execute(count.values(attempts=throttles.c.attempts + 1)).rowcount:
            ends = connection.scalar(sa.select(throttles.c.expires_at).where(own)) or now
            return max(1, math.ceil((ends - now).total_seconds()))
    return 0


def is_full(connection: sa.Connection, limit: Throttle) -> bool:
    """Counts no attempt."""
    full = (throttles.c.key == limit.key, throttles.c.attempts >= limit.most, throttles.c.expires_at > clock.now())
    return bool(connection.scalar(sa.select(sa.exists().where(*full))))


def reset(connection: sa.Connection, limit: Throttle) -> None:
    connection.execute(throttles.delete().where(throttles.c.key == limit.key))
