"""The `hits` table: one row for each call that counts against a rate limit."""

from datetime import datetime, timedelta

import sqlalchemy as sa

from counterfoil.calls.call import Call
from counterfoil.storage.tables import hits


def nth_latest_call(connection: sa.Connection, call: Call, n: int, since: datetime) -> datetime | None:
    """When this client made its nth latest call to the tool. None if it has made fewer than n since then."""
    counted = sa.select(hits.c.time).where(hits.c.client == call.client, hits.c.tool == call.tool, hits.c.time > since)
    time: datetime | None = connection.scalar(counted.order_by(hits.c.time.desc()).offset(n - 1).limit(1))
    return time


def count_call(connection: sa.Connection, call: Call, now: datetime, window: timedelta) -> None:
    row = {"call": call.id, "client": call.client, "tool": call.tool, "time": now, "expires_at": now + window}
    connection.execute(hits.insert(), row)


def refund_rate(connection: sa.Connection, call: Call) -> None:
    """A call that never left does not count."""
    connection.execute(hits.delete().where(hits.c.call == call.id))
