"""The call path's statements, compiled once and run on the driver's own cursor.

They are written in SQLAlchemy like any other, but its work for each execution costs more than SQLite's own.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql.compiler import SQLCompiler

from counterfoil.storage.engine import upsert_for

_Convert = Callable[[Any], Any]


@dataclass(frozen=True)
class _Compiled:
    sql: str
    names: list[str]
    is_positional: bool
    converters: list[tuple[int, _Convert]]


class Prepared:
    """Every value must be a named parameter, and every run must give them all."""

    def __init__(self, build: Callable[[str], sa.ClauseElement], *columns: str) -> None:
        """`build` takes the dialect's name. `columns` are those that an insert or update sets."""
        self._build, self._columns = build, columns
        self._compiled: dict[str, _Compiled] = {}

    def run(self, connection: sa.Connection, values: Mapping[str, Any]) -> int:
        """Returns how many rows it changed."""
        return int(self._execute(connection, values).rowcount)

    def texts(self, connection: sa.Connection, values: Mapping[str, Any]) -> list[tuple[str, ...]]:
        """The rows of a query whose columns are all text: nothing is converted."""
        return list(self._execute(connection, values).fetchall())

    def _execute(self, connection: sa.Connection, values: Mapping[str, Any]) -> Any:
        dialect = connection.dialect
        compiled = self._compiled.get(dialect.name) or self._compile(dialect)
        given = [values[name] for name in compiled.names]
        for index, convert in compiled.converters:
            given[index] = convert(given[index])
        driver: Any = connection.connection.dbapi_connection
        parameters = given if compiled.is_positional else dict(zip(compiled.names, given, strict=True))
        try:
            return driver.execute(compiled.sql, parameters)
        except dialect.loaded_dbapi.Error as error:
            base = dialect.loaded_dbapi.Error
            raise sa.exc.DBAPIError.instance(compiled.sql, None, error, base, dialect=dialect) from error

    def _compile(self, dialect: sa.Dialect) -> _Compiled:
        sql = self._build(dialect.name).compile(dialect=dialect, column_keys=self._columns)
        assert isinstance(sql, SQLCompiler)
        names = list(sql.positiontup or sql.bind_names.values())
        converters = [sql.binds[name].type.dialect_impl(dialect).bind_processor(dialect) for name in names]
        self._compiled[dialect.name] = compiled = _Compiled(
            sql.string,
            names,
            dialect.positional,
            [(index, convert) for index, convert in enumerate(converters) if convert],
        )
        return compiled


def prepare(statement: sa.ClauseElement, *columns: str) -> Prepared:
    return Prepared(lambda _: statement, *columns)


def inserting(table: sa.Table, *columns: str) -> Prepared:
    """All the columns, if none is named."""
    return prepare(table.insert().inline(), *(columns or table.c.keys()))


def upserting(table: sa.Table, *replaced: str) -> Prepared:
    return Prepared(lambda dialect: upsert_for(dialect, table, replaced), *table.c.keys())
