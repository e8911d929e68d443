"""Cursor paging. A cursor is the key of the last row given, so rows that arrive meanwhile shift nothing."""

from typing import Any

import sqlalchemy as sa

from counterfoil.jsontext import JsonObject


def rows(connection: sa.Connection, query: sa.Executable) -> list[JsonObject]:
    return [dict(row) for row in connection.execute(query).mappings()]


def row(connection: sa.Connection, query: sa.Executable) -> JsonObject | None:
    return next(iter(rows(connection, query)), None)


def page(
    connection: sa.Connection,
    query: sa.Select[Any],
    key: sa.ColumnElement[str],
    limit: int,
    cursor: str | None,
    *,
    descending: bool = True,
) -> tuple[list[JsonObject], str | None]:
    if cursor is not None:
        query = query.where(key < cursor if descending else key > cursor)
    found = rows(connection, query.order_by(key.desc() if descending else key).limit(limit + 1))
    return found[:limit], found[limit - 1][key.name] if len(found) > limit else None
