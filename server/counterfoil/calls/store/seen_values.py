"""The values that each client has been shown. A check is one look-up by primary key, however long the history."""

from collections.abc import Collection, Iterable
from datetime import datetime, timedelta
from itertools import islice

import sqlalchemy as sa

from counterfoil.calls.call import Call
from counterfoil.receipts.keys import Keys
from counterfoil.storage.engine import keys_of, upsert
from counterfoil.storage.tables import sightings
from counterfoil.util import clock

OUTSIDE_A_RUN = timedelta(hours=1)
_WITHIN_A_RUN = timedelta(days=7)
_MOST_PER_RESULT = 100_000


def sighting_rows(keys: Keys, call: Call, values: Iterable[str], seen_at: datetime) -> list[dict[str, object]]:
    scopes = {None: OUTSIDE_A_RUN} | ({call.run: _WITHIN_A_RUN} if call.run else {})
    return [
        {"key": _key(keys, call.client, call.subject, run, value), "expires_at": seen_at + lifetime}
        for value in islice(values, _MOST_PER_RESULT)
        for run, lifetime in scopes.items()
    ]


def store_sightings(connection: sa.Connection, rows: list[dict[str, object]], *, renew: bool = True) -> None:
    if rows:
        connection.execute(upsert(connection, sightings, "expires_at" if renew else "key"), rows)


def was_shown(connection: sa.Connection, call: Call, value: str) -> bool:
    key = _key(keys_of(connection), call.client, call.subject, call.run, value)
    return bool(connection.scalar(sa.select(sightings.c.expires_at > clock.now()).where(sightings.c.key == key)))


def shown_in(connection: sa.Connection, client: str, run_ids: Iterable[str], values: Collection[str]) -> set[str]:
    """Those of `values` that a result in any of these runs has shown."""
    keys, found = keys_of(connection), set[str]()
    for run in run_ids:
        wanted = {_key(keys, client, "", run, value): value for value in values if value not in found}
        for start in range(0, len(wanted), 500):
            live = (sightings.c.key.in_(list(wanted)[start : start + 500]), sightings.c.expires_at > clock.now())
            found.update(wanted[key] for key in connection.scalars(sa.select(sightings.c.key).where(*live)))
    return found


def _key(keys: Keys, client: str, subject: str, run: str | None, value: str) -> str:
    """Keyed, since a result's values include its secrets."""
    return keys.fingerprint([client, run or f"subject {subject}", value])[:32]
