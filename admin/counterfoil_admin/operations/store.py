"""The SQL behind the operations' lists and summaries. Queries for traces are in `counterfoil.storage.traces`."""

from collections.abc import Collection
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
    grants,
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
_CLIENT_NAME = clients.c.registration["client_name"].as_string()


# Lists


def page_clients(connection: sa.Connection, count: int, cursor: str | None, search: str | None) -> Batch:
    """Each with the consents that it can still act under."""
    query = clients.select().where(paging.mentions(search or "", clients.c.id, _CLIENT_NAME, clients.c.scope))
    rows, next_cursor = paging.page(connection, query, clients.c.id, count, cursor, descending=False)
    live = _consents().where(grants.c.client.in_([row["id"] for row in rows]), _consent_state() == "live")
    consents = paging.salvaged_rows(connection, live.order_by(grants.c.id), grants.c.id)
    for row in rows:
        row["consents"] = [consent for consent in consents if consent["client"] == row["id"]]
    return rows, next_cursor


def find_client_names(connection: sa.Connection, client_ids: Collection[str]) -> dict[str, str]:
    query = sa.select(clients.c.id, clients.c.registration).where(clients.c.id.in_(client_ids))
    names = {}
    for row in paging.salvaged_rows(connection, query, clients.c.id):
        if isinstance(row["registration"], dict) and row["registration"].get("client_name"):
            names[row["id"]] = str(row["registration"]["client_name"])
    return names


def page_operators(connection: sa.Connection, count: int, cursor: str | None, search: str | None) -> Batch:
    query = operators.select().where(paging.mentions(search or "", operators.c.id, operators.c.scope))
    return paging.page(connection, query, operators.c.id, count, cursor, descending=False)


def page_tokens(
    connection: sa.Connection, count: int, cursor: str | None, client: str | None, search: str | None
) -> Batch:
    query = tokens.select()
    if client:
        query = query.where(tokens.c.client == client)
    if search:
        name = sa.select(_CLIENT_NAME).where(clients.c.id == tokens.c.client).scalar_subquery()
        query = query.where(paging.mentions(search, *tokens.c["id", "client", "scope"], name))
    return paging.page(connection, query, tokens.c.id, count, cursor)


def page_consents(connection: sa.Connection, count: int, cursor: str | None, search: str | None) -> Batch:
    query = _consents().where(paging.mentions(search or "", *grants.c["id", "client", "operator"], _CLIENT_NAME))
    return paging.page(connection, query, grants.c.id, count, cursor)


def find_consent(connection: sa.Connection, grant_id: str) -> JsonObject | None:
    found = paging.salvaged_rows(connection, _consents().where(grants.c.id == grant_id), grants.c.id)
    return found[0] if found else None


def _consents() -> sa.Select[Any]:
    last_token_at = sa.select(sa.func.max(tokens.c.created_at)).where(tokens.c.grant_id == grants.c.id)
    columns = (
        *grants.c["id", "client", "operator", "scope", "redeemed_at", "expires_at"],
        clients.c.registration,
        operators.c.tools.label("operator_tools"),
        last_token_at.scalar_subquery().label("last_token_at"),
        _consent_state().label("state"),
    )
    return sa.select(*columns).select_from(
        grants.join(clients).outerjoin(operators, operators.c.id == grants.c.operator)
    )


def _consent_state() -> sa.ColumnElement[str]:
    is_revoked = grants.c.revoked_at.is_not(None) | clients.c.revoked_at.is_not(None)
    return sa.case((is_revoked, "revoked"), (grants.c.expires_at <= clock.now(), "expired"), else_="live")


def page_changes(connection: sa.Connection, count: int, cursor: str | None, target: str | None) -> Batch:
    query = changes.select()
    if target:
        query = query.where(changes.c.target == target)
    return paging.page(connection, query, changes.c.id, count, cursor)


# Runs


def page_runs(connection: sa.Connection, count: int, cursor: str | None, filters: JsonObject) -> Batch:
    query = _runs_with_state()
    if filters["search"]:
        searched = (*runs.c["id", "client", "subject", "answer", "withheld"], runs.c.shown["task"].as_string())
        query = query.where(paging.mentions(filters["search"], *searched))
    if filters["client"]:
        query = query.where(paging.name_filter(connection, runs.c.client, filters["client"], filters["loose"]))
    for name in ("status", "code"):
        if filters[name]:
            query = query.where(runs.c[name] == filters[name])
    if filters["withheld"]:
        query = query.where(sa.text(tables.HAS_WITHHELD))
    elif filters["withheld"] is False:
        query = query.where(runs.c.has_withheld.is_not(True))
    if filters["review"]:
        is_flagged = (runs.c.status == "failed") | runs.c.has_withheld.is_(True)
        is_labelled = sa.exists().where(labels.c.run == runs.c.id)
        query = query.where(runs.c.closed_at.is_not(None), runs.c.answer != "", ~is_labelled)
        query = query.where(is_flagged if filters["review"] == "flagged" else ~is_flagged)
    if filters["label"]:
        query = query.where(runs.c.id.in_(sa.select(labels.c.run).where(labels.c.label == filters["label"])))
    if filters["since"]:
        query = query.where(_opened_since(filters["since"]))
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


def count_replays(connection: sa.Connection, since: datetime) -> tuple[int, int]:
    """The repeats, and the calls that they repeated."""
    was_replayed = calls.c.replays > sa.literal_column("0")  # a literal, so that the partial index is used
    total = sa.func.sum(sa.cast(calls.c.replays, sa.Integer))
    query = sa.select(total, sa.func.count()).where(was_replayed, calls.c.id >= clock.id_floor("call", since))
    repeats, repeated = connection.execute(query).one()
    return repeats or 0, repeated


def count_failed_runs(connection: sa.Connection, since: datetime) -> dict[str, int]:
    """By code. Like `count_withheld_runs`, it counts exactly the runs that `page_runs` lists for the same filter."""
    query = sa.select(runs.c.code, sa.func.count()).where(runs.c.status == "failed", _opened_since(since))
    return {str(code): count for code, count in connection.execute(query.group_by(runs.c.code))}


def count_withheld_runs(connection: sa.Connection, since: datetime) -> dict[str, int]:
    """By the verdict's status."""
    query = sa.select(runs.c.status, sa.func.count()).where(sa.text(tables.HAS_WITHHELD), _opened_since(since))
    return {str(status): count for status, count in connection.execute(query.group_by(runs.c.status))}


def _opened_since(since: datetime) -> sa.ColumnElement[bool]:
    return runs.c.id >= clock.id_floor("run", since)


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
