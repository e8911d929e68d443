"""The values that each client has been shown. A check is one look-up by primary key, however long the history."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import islice

import sqlalchemy as sa

from counterfoil import clock
from counterfoil.calls.call import Call
from counterfoil.receipts.keys import Keys
from counterfoil.storage.engine import keys_of, upsert
from counterfoil.storage.tables import sightings

OUTSIDE_A_RUN = timedelta(hours=1)
_WITHIN_A_RUN = timedelta(days=7)
_MOST_PER_RESULT = 100_000


def sighting_rows(keys: Keys, call: Call, values: Iterable[str], seen_at: datetime) -> list[dict[str, object]]:
    scopes = {None: OUTSIDE_A_RUN} | ({call.run: _WITHIN_A_RUN} if call.run else {})
    return [
        {"key": _key(keys, call, run, value), "expires_at": seen_at + lifetime}
        for value in islice(values, _MOST_PER_RESULT)
        for run, lifetime in scopes.items()
    ]


def store_sightings(connection: sa.Connection, rows: list[dict[str, object]], *, renew: bool = True) -> None:
    if rows:
        connection.execute(upsert(connection, sightings, "expires_at" if renew else "key"), rows)


def was_shown(connection: sa.Connection, call: Call, value: str) -> bool:
    key = _key(keys_of(connection), call, call.run, value)
    return bool(connection.scalar(sa.select(sightings.c.expires_at > clock.now()).where(sightings.c.key == key)))


def _key(keys: Keys, call: Call, run: str | None, value: str) -> str:
    """Keyed, since a result's values include its secrets."""
    return keys.fingerprint([call.client, run or f"subject {call.subject}", value])[:32]
