"""What operations return: a view of one thing, a page of a list, or a download."""

import json
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Generic, TypeVar, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)
from sqlalchemy import Connection

from counterfoil.storage.paging import UNREADABLE
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil_admin.operations.base import Context, Label

_Item = TypeVar("_Item", bound=BaseModel)
_Thing = TypeVar("_Thing")

Fetch = Callable[[Connection, int, str | None], tuple[list[JsonObject], str | None]]
"""A store's query for one batch. It takes a count and a cursor, and returns the rows and the next cursor."""

# Rows differ a thousandfold in size, so batches and pages are bounded in bytes as well as in rows.
FIRST_BATCH_ROWS = 16
_MAX_BATCH_ROWS = 100
BATCH_BYTES = 1024 * 1024
_MAX_PAGE_BYTES = 8 * 1024 * 1024


class View(BaseModel):
    """A field that a view does not declare, such as a secret's digest, is left out."""

    model_config = ConfigDict(defer_build=True)


RowProblem = Annotated[
    str | None,
    Field(description="Set where the stored row is damaged or altered. Fields that cannot be read are then empty."),
]


class StoredView(View):
    """A view of a stored row. A damaged row is shown as far as it can be read, and `problem` says what is missing.

    Each subclass declares `problem: RowProblem` after its own fields, so that it is a CSV's last column.
    A field must accept None, unless it is a string, an integer, a boolean or a list.
    """

    @model_validator(mode="wrap")
    @classmethod
    def _salvage(cls, row: Any, validate: ModelWrapValidatorHandler[Any]) -> Any:
        if not isinstance(row, dict):
            return validate(row)
        damaged = set(row.get(UNREADABLE, ()))
        try:
            view = validate(row)
            if not damaged:
                return view
        except ValidationError as error:
            damaged.update(str(fault["loc"][0]) for fault in error.errors())
        fields = {str(field.validation_alias or name): field for name, field in cls.model_fields.items()}
        blanks = {name: _empty_value(fields[name].annotation) for name in damaged if name in fields}
        problem = f"This record is damaged: its {' and '.join(sorted(damaged))} cannot be read."
        return validate(row | blanks | {"problem": problem})


def _empty_value(annotation: Any) -> Any:
    kind = get_origin(annotation) or annotation
    return kind() if kind in (str, int, bool, list) else None


def shaped_like(shape: type[BaseModel]) -> AfterValidator:
    """Checks that a stored JSON object has the parts that a page relies on, and passes it on unchanged."""

    def check(value: dict[str, Any]) -> dict[str, Any]:
        shape.model_validate(value)
        return value

    return AfterValidator(check)


@dataclass(frozen=True)
class Download:
    """A file that is streamed, since it may not fit in memory."""

    filename: str
    media_type: str
    chunks: AsyncIterator[str] | AsyncIterator[bytes]


class Paging(Input):
    limit: int = Field(default=100, ge=1, le=1000)
    cursor: Label | None = Field(default=None, description="The `next_cursor` of the page before.")


class Page(View, Generic[_Item]):
    items: list[_Item]
    next_cursor: str | None


def page_of(things: Mapping[str, _Thing], query: Paging, view: Callable[[_Thing], _Item]) -> Page[_Item]:
    """A page of things that are held in memory, in the order of their keys."""
    remaining = sorted(key for key in things if query.cursor is None or key > query.cursor)
    shown = remaining[: query.limit]
    next_cursor = shown[-1] if len(remaining) > len(shown) else None
    return Page(items=[view(things[key]) for key in shown], next_cursor=next_cursor)


async def fetch_page(context: Context, view: type[_Item], fetch: Fetch, query: Paging) -> Page[_Item]:
    """A page of stored rows. If they are large, it ends before its `limit`."""

    def read(connection: Connection) -> Page[_Item]:
        items: list[_Item] = []
        size = 0
        count = FIRST_BATCH_ROWS
        cursor = query.cursor
        while True:
            batch = _read_batch(connection, view, fetch, min(count, query.limit - len(items)), cursor)
            items += batch.items
            size += batch.size
            count = batch.next_count
            cursor = batch.next_cursor
            if not cursor or len(items) == query.limit or size > _MAX_PAGE_BYTES:
                return Page(items=items, next_cursor=cursor)

    return await context.slow_read(read)


async def fetch_all(context: Context, view: type[_Item], fetch: Fetch) -> AsyncIterator[list[_Item]]:
    """Every row, a batch at a time. No connection is held between batches, so a slow reader costs nothing."""
    count = FIRST_BATCH_ROWS
    cursor = None
    while True:
        batch = await context.slow_read(partial(_read_batch, view=view, fetch=fetch, count=count, cursor=cursor))
        yield batch.items
        if not batch.next_cursor:
            return
        count = batch.next_count
        cursor = batch.next_cursor


@dataclass(frozen=True)
class _Batch(Generic[_Item]):
    items: list[_Item]
    next_cursor: str | None
    size: int

    @property
    def next_count(self) -> int:
        """How many rows like these come to about `BATCH_BYTES`."""
        return min(_MAX_BATCH_ROWS, 1 + len(self.items) * BATCH_BYTES // self.size)


def _read_batch(
    connection: Connection, view: type[_Item], fetch: Fetch, count: int, cursor: str | None
) -> _Batch[_Item]:
    rows, next_cursor = fetch(connection, count, cursor)
    size = len(json.dumps(rows, default=lambda _: None))  # what JSON cannot hold, such as a time, is small
    return _Batch([view.model_validate(row) for row in rows], next_cursor, size)
