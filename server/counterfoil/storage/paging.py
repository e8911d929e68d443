"""Reads rows as dictionaries: all of them, one, a page, or a search. The "salvaged" ones survive a damaged value."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa

from counterfoil.util.jsontext import JsonObject

_T = TypeVar("_T")

DECODING_ERRORS = (ValueError, TypeError, OverflowError, RecursionError, sa.exc.DataError)
UNREADABLE = "unreadable"
"""In a salvaged row, the names of the columns that could not be read. Their values are None."""
_PART_OF_AN_ID = re.compile(r"(call|run)_[0-9a-f]+")


def rows(connection: sa.Connection, query: sa.Executable) -> list[JsonObject]:
    result = connection.execute(query)
    names = tuple(result.keys())
    return [dict(zip(names, values, strict=True)) for values in result]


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


def mentions(search: str, *columns: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
    """Each word of `search` is in one of the columns, which hold text or JSON. Case does not matter."""
    texts = [sa.cast(column, sa.Text) for column in columns]
    return sa.and_(sa.true(), *(sa.or_(*(_has_word(text, word) for text in texts)) for word in search.split()))


def _has_word(text: sa.ColumnElement[str], word: str) -> sa.ColumnElement[bool]:
    """A match starts where a word does, and takes a number whole: `delet` finds delete_task, and T-1 not T-10."""
    # Beyond ASCII, what PostgreSQL knows of case depends on its locale.
    cases = {word} if word.isascii() else {word, word.lower(), word.upper(), word.capitalize()}
    in_json = {json.dumps(case, ensure_ascii=is_escaped)[1:-1] for case in cases for is_escaped in (True, False)}
    spellings = cases | in_json
    start = r"(^|[^a-z0-9]|\\[nrt])" if word[0].isalnum() else ""
    end = "($|[^0-9])" if word[-1].isdigit() and not _PART_OF_AN_ID.fullmatch(word) else ""
    pattern = f"(?i){start}({'|'.join(map(re.escape, sorted(spellings)))}){end}"
    matches = text.regexp_match(pattern)
    if not word.isascii():  # SQLite's LIKE ignores case only in ASCII.
        return matches
    # SQLite runs a regular expression in Python, so LIKE first rules out most rows.
    return sa.and_(sa.or_(*(text.icontains(each, autoescape=True) for each in sorted(spellings))), matches)


def name_filter(
    connection: sa.Connection, column: sa.ColumnElement[str], name: str, loose: bool
) -> sa.ColumnElement[bool]:
    """With `loose`, a name that no row has stands for the names that contain it."""
    if loose and not connection.scalar(sa.select(sa.exists().where(column == name))):
        return column.icontains(name, autoescape=True)
    return column == name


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
