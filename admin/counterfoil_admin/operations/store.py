"""The SQL behind the operations' lists and summaries. Queries for traces are in `counterfoil.storage.traces`."""

from datetime import datetime
from typing import Any

import sqlalchemy as sa

from counterfoil.calls.store.runs import is_open
from counterfoil.storage import paging, tables, traces
from counterfoil.storage.tables import (
    bodies,
    calls,
    changes,
    clients,
    labels,
    ledger,
    operators,
    run_calls,
    runs,
    tokens,
)
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

Batch = tuple[list[JsonObject], str | None]
"""Rows, and the cursor for the next ones."""
ToolSettings = dict[str, list[JsonObject]]
"""The rows that hold tools' names and overrides, by table."""


# Lists


def page_clients(connection: sa.Connection, count: int, cursor: str | None) -> Batch:
    return paging.page(connection, clients.select(), clients.c.id, count, cursor, descending=False)


def page_operators(connection: sa.Connection, count: int, cursor: str | None) -> Batch:
    return paging.page(connection, operators.select(), operators.c.id, count, cursor, descending=False)


def page_tokens(connection: sa.Connection, count: int, cursor: str | None, client: str | None) -> Batch:
    query = tokens.select()
    if client:
        query = query.where(tokens.c.client == client)
    return paging.page(connection, query, tokens.c.id, count, cursor)


def page_changes(connection: sa.Connection, count: int, cursor: str | None, target: str | None) -> Batch:
    query = changes.select()
    if target:
        query = query.where(changes.c.target == target)
    return paging.page(connection, query, changes.c.id, count, cursor)


# Runs


def page_runs(connection: sa.Connection, count: int, cursor: str | None, filters: JsonObject) -> Batch:
    query = _runs_with_state()
    for name in ("client", "status", "code"):
        if filters[name]:
            query = query.where(runs.c[name] == filters[name])
    if filters["withheld"]:
        query = query.where(sa.text(tables.HAS_WITHHELD))
    elif filters["withheld"] is False:
        query = query.where(runs.c.has_withheld.is_not(True))
    if filters["label"]:
        query = query.where(runs.c.id.in_(sa.select(labels.c.run).where(labels.c.label == filters["label"])))
    if filters["since"]:
        query = query.where(runs.c.id >= clock.id_floor("run", filters["since"]))
    if filters["until"]:
        query = query.where(runs.c.id < clock.id_floor("run", filters["until"]))
    return paging.page(connection, query, runs.c.id, count, cursor)


def find_run(connection: sa.Connection, run_id: str, client: str | None) -> JsonObject | None:
    """With `client`, only a run of that client is found."""
    query = _runs_with_state().where(runs.c.id == run_id)
    if client is not None:
        query = query.where(runs.c.client == client)
    found = paging.salvaged_rows(connection, query, runs.c.id)
    return found[0] if found else None


def call_ids_of_run(connection: sa.Connection, run_id: str) -> list[str]:
    """Oldest first."""
    return sorted(connection.scalars(_call_ids(run_id)))


def size_of_run_bodies(connection: sa.Connection, run_id: str) -> int:
    """The total length of the arguments and results of a run's calls."""
    lengths = [sa.func.sum(sa.func.length(bodies.c[name])) for name in traces.BODY_COLUMNS]
    query = sa.select(*lengths).where(bodies.c.call.in_(_call_ids(run_id)))
    return sum(length or 0 for length in connection.execute(query).one())


def _runs_with_state() -> sa.Select[Any]:
    state = sa.case((runs.c.closed_at.is_not(None), "closed"), (is_open(), "open"), else_="expired")
    label = sa.select(labels.c.label).where(labels.c.run == runs.c.id).scalar_subquery()
    return sa.select(runs, state.label("state"), label.label("label"))


def _call_ids(run_id: str) -> sa.Select[Any]:
    return sa.select(run_calls.c.call).where(run_calls.c.run == run_id)


# Summaries


def count_replays(connection: sa.Connection, since: datetime) -> int:
    was_replayed = calls.c.replays > sa.literal_column("0")  # a literal, so that the partial index is used
    total = sa.func.sum(sa.cast(calls.c.replays, sa.Integer))
    return connection.scalar(sa.select(total).where(was_replayed, calls.c.id >= clock.id_floor("call", since))) or 0


def last_ledger_position(connection: sa.Connection) -> object:
    """An integer, unless the ledger is damaged."""
    return connection.scalar(sa.select(sa.func.max(ledger.c.position))) or 0


def count_unsealed_entries(connection: sa.Connection) -> int:
    return connection.scalar(sa.select(sa.func.count()).where(ledger.c.position.is_(None))) or 0


# For `counterfoil doctor`


def find_sqlite_damage(connection: sa.Connection) -> str | None:
    report = connection.scalar(sa.text("PRAGMA quick_check(1)"))
    return None if report == "ok" else str(report)


def encrypted_signing_keys(connection: sa.Connection) -> str | None:
    content: str | None = connection.scalar(sa.select(tables.keyring.c.content))
    return content


_TOOL_SETTINGS = (tables.tool_names, tables.tools, tables.applied_policies)


def read_tool_settings(connection: sa.Connection) -> ToolSettings:
    return {table.name: paging.rows(connection, table.select()) for table in _TOOL_SETTINGS}


def insert_tool_settings(connection: sa.Connection, settings: ToolSettings) -> None:
    for table in _TOOL_SETTINGS:
        if settings.get(table.name):
            connection.execute(table.insert(), settings[table.name])
