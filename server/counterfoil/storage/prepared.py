"""The call path's statements, compiled once and given straight to the driver.

They are written in SQLAlchemy like any other, but its work for each execution costs more than SQLite's own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

import sqlalchemy as sa
from sqlalchemy.sql.compiler import SQLCompiler

from counterfoil.storage.engine import upsert_for

_T = TypeVar("_T")
_Convert = Callable[[Any], Any]


class _Driver(Protocol):
    def post(self, sql: str, values: Sequence[Any]) -> None: ...

    def change(self, sql: str, values: Sequence[Any]) -> int: ...

    def texts(self, sql: str, values: Sequence[Any]) -> list[tuple[str, ...]]: ...

    def flush(self) -> None: ...


@dataclass(frozen=True)
class _Compiled:
    sql: str
    names: list[str]
    converters: list[tuple[int, _Convert]]


class Prepared:
    """Every value must be a named parameter, and every run must give them all."""

    def __init__(self, build: Callable[[str], sa.ClauseElement], *columns: str) -> None:
        """`build` takes the dialect's name. `columns` are those that an insert or update sets."""
        self._build, self._columns = build, columns
        self._compiled: dict[str, _Compiled] = {}

    def post(self, connection: sa.Connection, values: Mapping[str, Any]) -> None:
        """Runs it before any later statement. If it fails, the error may come from that one, or from `flush`."""
        _translating(connection, _driver(connection).post, *self._bound(connection.dialect, values))

    def change(self, connection: sa.Connection, values: Mapping[str, Any]) -> int:
        """Returns how many rows it changed."""
        return _translating(connection, _driver(connection).change, *self._bound(connection.dialect, values))

    def texts(self, connection: sa.Connection, values: Mapping[str, Any]) -> list[tuple[str, ...]]:
        """The rows of a query whose columns are all text, and never null."""
        return _translating(connection, _driver(connection).texts, *self._bound(connection.dialect, values))

    def _bound(self, dialect: sa.Dialect, values: Mapping[str, Any]) -> tuple[str, list[Any]]:
        compiled = self._compiled.get(dialect.name) or self._compile(dialect)
        given = [values[name] for name in compiled.names]
        for index, convert in compiled.converters:
            given[index] = convert(given[index])
        return compiled.sql, given

    def _compile(self, dialect: sa.Dialect) -> _Compiled:
        numbering = dialect if dialect.positional else cast(Any, type(dialect))(paramstyle="numeric_dollar")
        sql = self._build(dialect.name).compile(dialect=numbering, column_keys=self._columns)
        assert isinstance(sql, SQLCompiler)
        names = list(sql.positiontup or ())
        converters = [sql.binds[name].type.dialect_impl(dialect).bind_processor(dialect) for name in names]
        self._compiled[dialect.name] = compiled = _Compiled(
            sql.string, names, [(index, convert) for index, convert in enumerate(converters) if convert]
        )
        return compiled


def flush(connection: sa.Connection) -> None:
    """Raises the error of any statement that has been posted."""
    if not connection.invalidated:
        _translating(connection, _driver(connection).flush)


def prepare(statement: sa.ClauseElement, *columns: str) -> Prepared:
    return Prepared(lambda _: statement, *columns)


def inserting(table: sa.Table, *columns: str) -> Prepared:
    """All the columns, if none is named."""
    return prepare(table.insert().inline(), *(columns or table.c.keys()))


def upserting(table: sa.Table, *replaced: str) -> Prepared:
    return Prepared(lambda dialect: upsert_for(dialect, table, replaced), *table.c.keys())


def _driver(connection: sa.Connection) -> _Driver:
    return cast("_Driver", connection.connection.dbapi_connection)


def _translating(connection: sa.Connection, method: Callable[..., _T], *arguments: Any) -> _T:
    """Raises the driver's errors as SQLAlchemy would."""
    try:
        return method(*arguments)
    except connection.dialect.loaded_dbapi.Error as error:
        base = connection.dialect.loaded_dbapi.Error
        raise sa.exc.DBAPIError.instance(None, None, error, base, dialect=connection.dialect) from error
