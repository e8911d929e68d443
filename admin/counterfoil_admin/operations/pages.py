"""Lists, a page at a time. Rows differ a thousandfold in size, so a page is bounded in bytes as well as in items."""

import json
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import sqlalchemy as sa
from pydantic import BaseModel, Field

from counterfoil.storage import paging
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil_admin.operations.base import Context, Label, View

_Item = TypeVar("_Item", bound=BaseModel)
_Thing = TypeVar("_Thing")

Fetch = Callable[[sa.Connection, int, str | None], tuple[list[JsonObject], str | None]]
"""Takes a count and a cursor. Returns rows and the next cursor."""

_FIRST_BATCH, _LARGEST_BATCH = 16, 100
_BATCH_BYTES, _PAGE_BYTES = 1024 * 1024, 8 * 1024 * 1024


class Paging(Input):
    limit: int = Field(default=100, ge=1, le=1000)
    cursor: Label | None = None
    """The `next_cursor` of the page before."""


class Page(View, Generic[_Item]):
    items: list[_Item]
    next_cursor: str | None


def page_of(things: Mapping[str, _Thing], query: Paging, view: Callable[[_Thing], _Item]) -> Page[_Item]:
    """Pages, in the order of their keys, things that are held in memory."""
    keys = sorted(key for key in things if query.cursor is None or key > query.cursor)
    cursor = keys[query.limit - 1] if len(keys) > query.limit else None
    return Page(items=[view(things[key]) for key in keys[: query.limit]], next_cursor=cursor)


async def page_from(
    context: Context, view: type[_Item], select: sa.Select[Any], query: Paging, *, descending: bool = True
) -> Page[_Item]:
    """Pages rows by their `id`."""

    def fetch(connection: sa.Connection, count: int, cursor: str | None) -> tuple[list[JsonObject], str | None]:
        return paging.page(connection, select, select.selected_columns.id, count, cursor, descending=descending)

    return await fetch_page(context, view, fetch, query)


async def fetch_page(context: Context, view: type[_Item], fetch: Fetch, query: Paging) -> Page[_Item]:
    """A page of large rows ends before its `limit`."""

    def read(connection: sa.Connection) -> Page[_Item]:
        items: list[_Item] = []
        cursor, count, size = query.cursor, _FIRST_BATCH, 0
        while True:
            batch = _read_batch(connection, view, fetch, min(count, query.limit - len(items)), cursor)
            items, cursor, count, size = items + batch.items, batch.cursor, batch.next_count, size + batch.size
            if not cursor or len(items) == query.limit or size > _PAGE_BYTES:
                return Page(items=items, next_cursor=cursor)

    return await context.report(read)


async def fetch_all(context: Context, view: type[_Item], fetch: Fetch) -> AsyncIterator[list[_Item]]:
    """It holds no connection between batches, so a slow reader costs nothing."""
    cursor, count = None, _FIRST_BATCH
    while True:
        batch = await context.report(partial(_read_batch, view=view, fetch=fetch, count=count, cursor=cursor))
        yield batch.items
        if not (cursor := batch.cursor):
            return
        count = batch.next_count


@dataclass(frozen=True)
class _Batch(Generic[_Item]):
    items: list[_Item]
    cursor: str | None
    size: int

    @property
    def next_count(self) -> int:
        return min(_LARGEST_BATCH, 1 + len(self.items) * _BATCH_BYTES // self.size)


def _read_batch(
    connection: sa.Connection, view: type[_Item], fetch: Fetch, count: int, cursor: str | None
) -> _Batch[_Item]:
    rows, cursor = fetch(connection, count, cursor)
    size = len(json.dumps(rows, default=lambda _: None))  # what JSON cannot hold, such as a time, is small
    return _Batch([view.model_validate(row) for row in rows], cursor, size)
