"""Runs, as far as the call path needs them: which one a call belongs to, and how full its contract is."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import sqlalchemy as sa

from counterfoil.calls.call import Call
from counterfoil.outcomes.states import NEVER_SENT, Status
from counterfoil.storage.database import Database
from counterfoil.storage.engine import keys_of
from counterfoil.storage.prepared import prepare
from counterfoil.storage.tables import calls, decisions, run_calls, runs
from counterfoil.util import clock
from counterfoil.util.cache import BriefCache
from counterfoil.util.jsontext import JsonObject
from counterfoil.verdicts.contracts import RunTerms

IDLE_LIMIT = timedelta(hours=1)
CAPTURE_CACHE_SECONDS = 0.2  # Longer would spare look-ups more queries, but a capturing run takes this long to open.
SUBJECT_CACHE_SECONDS = 10  # A run's subject never changes; entries expire only to free memory.

_SETTLED = sa.select(decisions.c.outcome).where(decisions.c.call == calls.c.id, decisions.c.stage == "settlement")
CURRENT_STATUS = sa.func.coalesce(_SETTLED.scalar_subquery(), calls.c.status)
"""A call's status, or the outcome that an operator has settled it as."""


def _is_open_since(since: object) -> sa.ColumnElement[bool]:
    return runs.c.closed_at.is_(None) & (runs.c.active_at > since)


_IS_OPEN = _is_open_since(sa.bindparam("since"))
_THIS_RUN = runs.c.id == sa.bindparam("run")
_THIS_CLIENT = runs.c.client == sa.bindparam("client")
_SUBJECT = sa.bindparam("subject", type_=sa.String())
_OPEN = sa.select(runs.c.id, runs.c.terms).where(_THIS_CLIENT, _IS_OPEN)
_CAPTURING = prepare(_OPEN.where(runs.c.capturing == _SUBJECT))
_NAMED = prepare(_OPEN.where(_THIS_RUN))
_NAMED_BY_SUBJECT = prepare(_OPEN.where(_THIS_RUN, (runs.c.subject == _SUBJECT) | (runs.c.subject == sa.text("''"))))
_TOUCH = prepare(runs.update().where(_THIS_RUN, _IS_OPEN), "active_at")
_ANY_CAPTURING = prepare(
    sa.select(sa.text("'yes'")).where(sa.exists().where(_THIS_CLIENT, runs.c.capturing >= sa.text("''")))
)


@dataclass(frozen=True)
class OpenRun:
    id: str
    terms: RunTerms


def is_open() -> sa.ColumnElement[bool]:
    return _is_open_since(clock.now() - IDLE_LIMIT)


def find_open_run(connection: sa.Connection, call: Call, named: str | None, *, lock: bool = False) -> OpenRun | None:
    """The run that a call names or, if it names none, the one that captures its client's calls.

    `lock` holds the run's row until the transaction ends, so that it cannot be finished or overfilled meanwhile.
    """
    if named is None:
        query = _CAPTURING
    elif call.subject:
        query = _NAMED_BY_SUBJECT
    else:
        query = _NAMED
    now = clock.now()
    parameters = {"client": call.client, "subject": call.subject, "run": named, "since": now - IDLE_LIMIT}
    for run_id, terms in query.fetch_text(connection, parameters):
        if not lock or _TOUCH.execute(connection, parameters | {"run": run_id, "active_at": now}):
            return OpenRun(run_id, read_terms(connection, terms))
    return None


def lock_unless_closed(connection: sa.Connection, run_id: str) -> bool:
    """Holds the run's row with an update that changes nothing. False if the run is finished."""
    unclosed = runs.update().where(runs.c.id == run_id, runs.c.closed_at.is_(None))
    return connection.execute(unclosed, {"closed_at": None}).rowcount > 0


def read_terms(connection: sa.Connection, encrypted: str) -> RunTerms:
    return RunTerms.model_validate(keys_of(connection).decrypt(encrypted))


def add_to_run(connection: sa.Connection, run: OpenRun | None, call: Call, arguments: JsonObject) -> None:
    """The contract entries that the call fits are worked out now, because its stored arguments are masked."""
    if not run:
        return
    if connection.scalar(sa.select(sa.exists().where(run_calls.c.run == run.id, run_calls.c.call == call.id))):
        return
    contract = run.terms.contract
    fits = contract.fits(call.tool, arguments) if contract else []
    entry = None
    if contract and fits and call.action:
        entry = contract.entry_with_room(fits, filled_entries(connection, run.id))
    connection.execute(run_calls.insert(), {"run": run.id, "call": call.id, "fits": fits, "entry": entry})


def rejoin_run(connection: sa.Connection, run: OpenRun, made: Sequence[tuple[Call, JsonObject]]) -> None:
    """Adds calls, each with its arguments, to a run whose contract may have changed since they first joined it."""
    call_ids = [call.id for call, _ in made]
    connection.execute(run_calls.delete().where(run_calls.c.run == run.id, run_calls.c.call.in_(call_ids)))
    for call, arguments in made:
        add_to_run(connection, run, call, arguments)


def filled_entries(connection: sa.Connection, run_id: str) -> Counter[int]:
    """How many calls count towards each contract entry's `max`: those waiting, running, unknown or succeeded."""
    query = (
        sa.select(run_calls.c.entry)
        .join_from(run_calls, calls)
        .where(run_calls.c.run == run_id, run_calls.c.entry.is_not(None))
        .where(CURRENT_STATUS.not_in([*NEVER_SENT, Status.FAILED]))
    )
    return Counter(connection.scalars(query))


class RunSubjects:
    """The subject of each run, cached. Closed runs count too, so that a key which was used in one is still found."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._cache = BriefCache(SUBJECT_CACHE_SECONDS, self._read)

    async def get(self, client: str, run_id: str) -> str:
        return await self._cache.get((client, run_id)) or ""

    async def _read(self, client_and_run: tuple[str, str]) -> str | None:
        client, run_id = client_and_run
        query = sa.select(runs.c.subject).filter_by(id=run_id, client=client)
        subject: str | None = await self._database.read(lambda connection: connection.scalar(query))
        return subject


class CapturingRuns:
    """Whether a client has a run that captures its calls. The answer is cached, to spare most look-ups a query."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._cache = BriefCache(CAPTURE_CACHE_SECONDS, self._read)

    async def may_exist(self, client: str) -> bool:
        return await self._cache.get(client)

    async def _read(self, client: str) -> bool:
        return bool(await self._database.read(partial(_ANY_CAPTURING.fetch_text, values={"client": client})))


async def wait_until_capture_is_known() -> None:
    """Opening a capturing run waits out every node's cache, so that none of them misses a call."""
    await asyncio.sleep(CAPTURE_CACHE_SECONDS * 1.1)
