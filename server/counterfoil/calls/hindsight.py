"""Results are remembered only while a policy needs them. Those from just before that are recovered from traces."""

import json
from collections.abc import Iterator
from datetime import datetime
from functools import partial

import sqlalchemy as sa

from counterfoil.calls.call import Call
from counterfoil.calls.parts import Parts
from counterfoil.calls.store.seen_values import OUTSIDE_A_RUN, sighting_rows, store_sightings
from counterfoil.grounding import values as grounding
from counterfoil.outcomes.states import Status
from counterfoil.storage import paging
from counterfoil.storage.tables import bodies, calls
from counterfoil.util import clock

_MOST_TRACES = 500


class Hindsight:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._recovered: dict[tuple[str, str], datetime] = {}

    async def recover(self, client: str, subject: str) -> None:
        """Does its work once for each client and subject, in the first hour of grounding."""
        database, since, who = self._parts.database, self._parts.catalog.grounding_since, (client, subject)
        if not since or clock.now() - since > OUTSIDE_A_RUN:
            self._recovered.clear()
        elif self._recovered.get(who) != since:
            await database.catch_up()
            if rows := await database.read(lambda connection: list(self._rows(connection, *who, since))):
                await database.write(partial(store_sightings, rows=rows, renew=False))
            self._recovered[who] = since

    def _rows(
        self, connection: sa.Connection, client: str, subject: str, until: datetime
    ) -> Iterator[dict[str, object]]:
        recent = calls.c.id.between(clock.id_floor("call", clock.now() - OUTSIDE_A_RUN), clock.id_floor("call", until))
        seen = (calls.c.status == Status.SUCCEEDED, calls.c.parent.is_(None), calls.c.delivered | ~calls.c.action)
        query = sa.select(calls, bodies).join_from(calls, bodies).order_by(calls.c.id.desc()).limit(_MOST_TRACES)
        for row in paging.rows(
            connection, query.where(calls.c.client == client, calls.c.subject == subject, recent, *seen)
        ):
            *arguments, result = (json.loads(row[name] or "{}") for name in ("arguments", "source_arguments", "result"))
            if (tool := self._parts.catalog.get(row["tool"])) and "content" in result:  # a cut one has none
                call = Call(row["id"], row["node"], client, subject, tool.name, row["started_at"], row["run"])
                values = grounding.vouched(result, arguments, tool.policy.grounds)
                yield from sighting_rows(self._parts.keys, call, values, row["ended_at"])
