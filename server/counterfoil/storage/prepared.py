"""Prepared statements for the call path, compiled once and given straight to the database library.

They are written in SQLAlchemy like any other query, but SQLAlchemy's work on each execution costs more than SQLite's.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Protocol, cast

import sqlalchemy as sa
from sqlalchemy.sql.compiler import SQLCompiler
from sqlmodel.sql.sqltypes import UTCDateTime

from counterfoil.storage.engine import upsert_for
from counterfoil.util import jsontext


class _RawConnection(Protocol):
    """What each module in `drivers/` adds to its library's connection. `Prepared` says what the methods do."""

    def enqueue(self, sql: str, values: Sequence[Any]) -> None: ...

    def count_changed(self, sql: str, values: Sequence[Any]) -> int: ...

    def fetch_text(self, sql: str, values: Sequence[Any]) -> list[tuple[str, ...]]: ...

    def flush(self) -> None: ...


@dataclass(frozen=True)
class _Compiled:
    sql: str
    names: list[str]
    """Of the parameters, in order."""
    converters: list[tuple[int, Callable[[Any], Any]]]
    """By position, for the values that the library cannot take as they are, such as JSON. None needs no converting."""


class Prepared:
    """Every value must be a named parameter, and every execution must give them all."""

    def __init__(self, build: Callable[[str], sa.ClauseElement], *columns: str) -> None:
        """`build` takes the dialect's name. `columns` are those that an insert or update sets."""
        self._build = build
        self._columns = columns
        self._compiled: dict[str, _Compiled] = {}

    def enqueue(self, connection: sa.Connection, values: Mapping[str, Any]) -> None:
        """For a statement whose result nobody reads. It is sent with the next one, which saves a round trip.

        Statements still run in order. If this one fails, the error may be raised by the next, or by `flush`.
        """
        sql, bound = self._bind(connection.dialect, values)
        try:
            _raw(connection).enqueue(sql, bound)
        except connection.dialect.loaded_dbapi.Error as error:
            raise _wrapped(connection, error) from error

    def execute(self, connection: sa.Connection, values: Mapping[str, Any]) -> int:
        """Returns how many rows it changed."""
        sql, bound = self._bind(connection.dialect, values)
        try:
            return _raw(connection).count_changed(sql, bound)
        except connection.dialect.loaded_dbapi.Error as error:
            raise _wrapped(connection, error) from error

    def fetch_text(self, connection: sa.Connection, values: Mapping[str, Any]) -> list[tuple[str, ...]]:
        """The rows of a query whose columns are all text, and never null."""
        sql, bound = self._bind(connection.dialect, values)
        try:
            return _raw(connection).fetch_text(sql, bound)
        except connection.dialect.loaded_dbapi.Error as error:
            raise _wrapped(connection, error) from error

    def _bind(self, dialect: sa.Dialect, values: Mapping[str, Any]) -> tuple[str, list[Any]]:
        compiled = self._compiled.get(dialect.name)
        if compiled is None:
            compiled = self._compile(dialect)
            self._compiled[dialect.name] = compiled
        bound = list(map(values.__getitem__, compiled.names))
        for position, convert in compiled.converters:
            if bound[position] is not None:
                bound[position] = convert(bound[position])
        return compiled.sql, bound

    def _compile(self, dialect: sa.Dialect) -> _Compiled:
        positional = dialect
        if not dialect.positional:  # psycopg names its parameters, but libpq wants $1, $2...
            positional = cast(Any, type(dialect))(paramstyle="numeric_dollar")
        statement = self._build(dialect.name).compile(dialect=positional, column_keys=self._columns)
        assert isinstance(statement, SQLCompiler)
        names = list(statement.positiontup or ())
        converters: list[tuple[int, Callable[[Any], Any]]] = []
        for position, name in enumerate(names):
            convert = _converter(statement.binds[name].type, dialect)
            if convert:
                converters.append((position, convert))
        return _Compiled(statement.string, names, converters)


def _converter(kind: sa.types.TypeEngine[Any], dialect: sa.Dialect) -> Callable[[Any], Any] | None:
    if isinstance(kind, sa.Boolean):
        return None  # Both libraries take a bool as it is.
    if isinstance(kind, sa.JSON):
        return _json_as_text
    if isinstance(kind, UTCDateTime) and dialect.name == "sqlite":
        return _time_as_text
    return kind.dialect_impl(dialect).bind_processor(dialect)


def _json_as_text(value: Any) -> str:
    return jsontext.encode(value).decode()


def _time_as_text(time: datetime) -> str:
    """As SQLAlchemy writes it for SQLite, which takes it several times as long."""
    return time.astimezone(UTC).isoformat(" ", "microseconds").removesuffix("+00:00")


def prepare(statement: sa.ClauseElement, *columns: str) -> Prepared:
    return Prepared(lambda _: statement, *columns)


def prepare_insert(table: sa.Table, *columns: str) -> Prepared:
    """Of all the columns, if none is named."""
    return prepare(table.insert().inline(), *(columns or table.c.keys()))


def prepare_upsert(table: sa.Table, *replaced: str) -> Prepared:
    return Prepared(lambda dialect: upsert_for(dialect, table, replaced), *table.c.keys())


def flush(connection: sa.Connection) -> None:
    """Sends the enqueued statements, and raises the error of any that fails."""
    if connection.invalidated:
        return
    try:
        _raw(connection).flush()
    except connection.dialect.loaded_dbapi.Error as error:
        raise _wrapped(connection, error) from error


def _raw(connection: sa.Connection) -> _RawConnection:
    raw: _RawConnection = connection.connection.dbapi_connection  # type: ignore[assignment]
    return raw


def _wrapped(connection: sa.Connection, error: Exception) -> Exception:
    """The library's error, as SQLAlchemy would raise it."""
    base = connection.dialect.loaded_dbapi.Error
    return sa.exc.DBAPIError.instance(None, None, error, base, dialect=connection.dialect)
