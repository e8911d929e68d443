"""Requests that their callers have given up on.

An old-protocol client says so in a request of its own, which may reach another node, and leaves the first one open.
Its answer is then written, but never read.
"""

from datetime import datetime, timedelta

import sqlalchemy as sa

from counterfoil.calls.call import RequestName
from counterfoil.storage.engine import keys_of, upsert
from counterfoil.storage.prepared import prepare
from counterfoil.storage.tables import cancels
from counterfoil.util import clock

_KEPT_FOR = timedelta(hours=25)  # past any call's timeout
_CLOCKS_DIFFER_BY = timedelta(seconds=1)
_FIND = prepare(
    sa.select(cancels.c.key).where(cancels.c.key == sa.bindparam("key"), cancels.c.time >= sa.bindparam("since"))
)


def record(connection: sa.Connection, name: RequestName) -> None:
    row = {"key": keys_of(connection).fingerprint(name), "time": (now := clock.now()), "expires_at": now + _KEPT_FOR}
    connection.execute(upsert(connection, cancels, "time", "expires_at"), row)


def has_come(connection: sa.Connection, name: RequestName, since: datetime) -> bool:
    found = _FIND.texts(connection, {"key": keys_of(connection).fingerprint(name), "since": since - _CLOCKS_DIFFER_BY})
    return bool(found)
