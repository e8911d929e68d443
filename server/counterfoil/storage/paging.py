"""Reads rows as dictionaries: all of them, one, or a page. The "salvaged" ones survive a damaged value."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa

from counterfoil.util.jsontext import JsonObject

_T = TypeVar("_T")

DECODING_ERRORS = (ValueError, TypeError, OverflowError, RecursionError, sa.exc.DataError)
UNREADABLE = "unreadable"
"""In a salvaged row, the names of the columns that could not be read. Their values are None."""


def rows(connection: sa.Connection, query: sa.Executable) -> list[JsonObject]:
    return [dict(row) for row in connection.execute(query).mappings()]


def row(connection: sa.Connection, query: sa.Executable) -> JsonObject | None:
    found = rows(connection, query)
    return found[0] if found else None


def salvaged_rows(connection: sa.Connection, query: sa.Select[Any], key: sa.ColumnElement[str]) -> list[JsonObject]:
    """For showing rows to a person: a value that cannot be decoded costs only itself. `key` must be unique."""
    found = unless_damaged(lambda: rows(connection, query))
    if found is not None:
        return found
    keys = connection.scalars(query.with_only_columns(key, maintain_column_froms=True)).all()
    unpaged = query.limit(None).order_by(None)
    return [_salvaged_row(connection, unpaged.where(key == each)) for each in keys]


def _salvaged_row(connection: sa.Connection, query: sa.Select[Any]) -> JsonObject:
    whole = unless_damaged(partial(row, connection, query))
    if whole:
        return whole
    salvaged: JsonObject = {UNREADABLE: []}
    for name, column in query.selected_columns.items():
        one_column = query.with_only_columns(column, maintain_column_froms=True)
        found = unless_damaged(partial(row, connection, one_column))
        if found:
            salvaged[name] = found[name]
        else:
            salvaged[name] = None
            salvaged[UNREADABLE].append(name)
    return salvaged


def unless_damaged(read: Callable[[], _T]) -> _T | None:
    """None if a stored value cannot be decoded. The database's own failures are raised."""
    try:
        return read()
    except DECODING_ERRORS:
        return None
    except sa.exc.OperationalError as error:
        if "Could not decode" not in str(error.orig):  # How sqlite3 reports text that is not UTF-8.
            raise
        return None


def page(
    connection: sa.Connection,
    query: sa.Select[Any],
    key: sa.ColumnElement[str],
    limit: int,
    cursor: str | None,
    *,
    descending: bool = True,
) -> tuple[list[JsonObject], str | None]:
    """Some rows, and the cursor for the next page. That is the last row's key, so new rows shift nothing."""
    if cursor is not None:
        is_after_cursor = key < cursor if descending else key > cursor
        query = query.where(is_after_cursor)
    order = key.desc() if descending else key
    found = salvaged_rows(connection, query.order_by(order).limit(limit + 1), key)
    if len(found) <= limit:
        return found, None
    return found[:limit], found[limit - 1][key.name]
