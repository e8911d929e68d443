"""Rate limits, per client and tool, over a sliding window. The calls are counted in SQL, so every node shares them."""

import math
from datetime import datetime, timedelta

import sqlalchemy as sa

from counterfoil.calls.call import Call
from counterfoil.catalog.policy.model import parse_rate
from counterfoil.errors import Refusal
from counterfoil.storage.tables import hits


def why_too_soon(connection: sa.Connection, call: Call, rate: str, now: datetime) -> Refusal | None:
    most, seconds = parse_rate(rate)
    start = now - timedelta(seconds=seconds)
    counted = sa.select(hits.c.time).where(hits.c.client == call.client, hits.c.tool == call.tool, hits.c.time > start)
    if not (oldest := connection.scalar(counted.order_by(hits.c.time.desc()).offset(most - 1).limit(1))):
        return None
    wait = math.ceil((oldest - start).total_seconds())
    return Refusal("rate_limited", f"{call.tool} is limited to {rate}. Nothing was sent. Try again in {wait} s.")


def count(connection: sa.Connection, call: Call, rate: str, now: datetime) -> None:
    hit = {"call": call.id, "client": call.client, "tool": call.tool, "time": now}
    connection.execute(hits.insert(), hit | {"expires_at": now + timedelta(seconds=parse_rate(rate)[1])})


def refund(connection: sa.Connection, call: Call) -> None:
    """A call that never left does not count."""
    connection.execute(hits.delete().where(hits.c.call == call.id))
