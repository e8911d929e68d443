"""Runs in SQL, as the call path needs them."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import sqlalchemy as sa

from counterfoil.calls.call import Call
from counterfoil.errors import Refusal
from counterfoil.outcomes.states import NEVER_SENT, Status
from counterfoil.storage.database import Database
from counterfoil.storage.engine import keys_of
from counterfoil.storage.prepared import prepare
from counterfoil.storage.tables import calls, decisions, run_calls, runs
from counterfoil.util import clock
from counterfoil.util.cache import Recent
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.terms import RunTerms

IDLE_LIMIT = timedelta(hours=1)

SETTLED = sa.select(decisions.c.outcome).where(decisions.c.call == calls.c.id, decisions.c.stage == "settlement")
STANDING = sa.func.coalesce(SETTLED.scalar_subquery(), calls.c.status)
"""A call's status, or the outcome that an operator has settled it as."""


def _open_since(since: object) -> sa.ColumnElement[bool]:
    return runs.c.closed_at.is_(None) & (runs.c.active_at > since)


_IS_OPEN = _open_since(sa.bindparam("since"))
_OPEN = sa.select(runs.c.id, runs.c.terms).where(runs.c.client == sa.bindparam("client"), _IS_OPEN)
_THIS, _SUBJECT = runs.c.id == sa.bindparam("run"), sa.bindparam("subject", type_=sa.String())
_CAPTURING = prepare(_OPEN.where(runs.c.capturing == _SUBJECT))
_NAMED = prepare(_OPEN.where(_THIS))
_NAMED_BY_SUBJECT = prepare(_OPEN.where(_THIS, (runs.c.subject == _SUBJECT) | (runs.c.subject == sa.text("''"))))
_TOUCH = prepare(runs.update().where(_THIS, _IS_OPEN), "active_at")


@dataclass(frozen=True)
class OpenRun:
    id: str
    terms: RunTerms


def is_open() -> sa.ColumnElement[bool]:
    return _open_since(clock.now() - IDLE_LIMIT)


def run_if_open(connection: sa.Connection, call: Call, named: str | None, *, lock: bool = False) -> OpenRun | None:
    """The run that a call names or, if it names none, the one that captures it.

    `lock` holds the run's row until the transaction ends, so that it cannot be finished or overfilled meanwhile.
    """
    now = clock.now()
    which = _CAPTURING if named is None else _NAMED_BY_SUBJECT if call.subject else _NAMED
    given = {"client": call.client, "subject": call.subject, "run": named, "since": now - IDLE_LIMIT}
    for run_id, terms in which.texts(connection, given):
        if not lock or _TOUCH.change(connection, given | {"run": run_id, "active_at": now}):
            return OpenRun(run_id, read_terms(connection, terms))
    return None


def find_run(connection: sa.Connection, call: Call, named: str | None, *, lock: bool = False) -> OpenRun | None:
    """The same, but raises `unknown_run` where the call names one that it cannot have."""
    if (run := run_if_open(connection, call, named, lock=lock)) or named is None:
        return run
    raise _unknown_run()


def subject_of(connection: sa.Connection, client: str, run_id: str) -> str | None:
    """Of a closed run too, so that a key which was used in it is still found."""
    subject: str | None = connection.scalar(sa.select(runs.c.subject).filter_by(id=run_id, client=client))
    return subject


def check_not_closed(connection: sa.Connection, run_id: str | None) -> None:
    """For an approval, which may come long after its run fell idle."""
    unclosed = runs.update().where(runs.c.id == run_id, runs.c.closed_at.is_(None))
    if run_id and not connection.execute(unclosed, {"closed_at": None}).rowcount:
        raise _unknown_run()


def read_terms(connection: sa.Connection, encrypted: str) -> RunTerms:
    return RunTerms.model_validate(keys_of(connection).decrypt(encrypted))


def join(connection: sa.Connection, run: OpenRun | None, call: Call, sent: JsonObject) -> None:
    """Makes a call part of a run. What it fits is worked out now, because its stored arguments are masked."""
    if not run or connection.scalar(
        sa.select(sa.exists().where(run_calls.c.run == run.id, run_calls.c.call == call.id))
    ):
        return
    fits, entry = [], None
    if contract := run.terms.contract:
        fits = contract.fits(call.tool, sent)
        entry = contract.entry_with_room(fits, filled_entries(connection, run.id)) if fits and call.action else None
    connection.execute(run_calls.insert(), {"run": run.id, "call": call.id, "fits": fits, "entry": entry})


def filled_entries(connection: sa.Connection, run_id: str) -> Counter[int]:
    """Calls that are waiting, running, unknown or succeeded count towards `max`."""
    counted = (run_calls.c.run == run_id, run_calls.c.entry.is_not(None), STANDING.not_in([*NEVER_SENT, Status.FAILED]))
    return Counter(connection.scalars(sa.select(run_calls.c.entry).join_from(run_calls, calls).where(*counted)))


def _unknown_run() -> Refusal:
    return Refusal("unknown_run", "The run does not exist, has expired or is finished. Nothing was sent. Stop here.")


_STANDS_SECONDS = 0.05
_HAS_CAPTURING_RUN = sa.exists().where(runs.c.client == sa.bindparam("client"), runs.c.capturing >= sa.text("''"))
_ANY = prepare(sa.select(sa.text("'yes'")).where(_HAS_CAPTURING_RUN))


class Captures:
    """Spares most look-ups the query for a run that captures them.

    A node caches the answer for a moment. Opening such a run takes as long, so no node misses a call.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._learnt = Recent(_STANDS_SECONDS, self._look_up)

    async def has_any(self, client: str) -> bool:
        return await self._learnt.get(client)

    async def _look_up(self, client: str) -> bool:
        return bool(await self._database.read(partial(_ANY.texts, values={"client": client})))


async def until_all_nodes_know() -> None:
    await asyncio.sleep(_STANDS_SECONDS * 1.1)
