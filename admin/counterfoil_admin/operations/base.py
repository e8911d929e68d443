"""What all operations share."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

import sqlalchemy as sa
from pydantic import BaseModel, ConfigDict, Field

from counterfoil.auth.principal import Principal
from counterfoil.errors import Problem
from counterfoil.lanes import lane
from counterfoil.models import Input, describe_fields
from counterfoil.node import Node
from counterfoil.storage import paging
from counterfoil.storage.writer import Job
from counterfoil_admin import crew

_Item = TypeVar("_Item", bound=BaseModel)
_Thing = TypeVar("_Thing")
_Function = TypeVar("_Function", bound=Callable[..., Any])

Label = Annotated[str, Field(max_length=300, pattern=r"^[^\x00-\x1f]*$")]

SCOPES_OF: dict[Callable[..., Any], tuple[str, ...]] = {}
"""For each operation, the scopes of which a caller needs one. Every front enforces this."""


def needs(*scopes: str) -> Callable[[_Function], _Function]:
    def register(operation: _Function) -> _Function:
        SCOPES_OF[operation] = scopes
        return operation

    return register


def checked_name(name: str) -> str:
    """Of something to look up, as a path or a form gave it."""
    if not name.isprintable():
        raise Problem("not_found", "Nothing has a name with control characters in it.")
    return name


@dataclass(frozen=True)
class Context:
    node: Node
    principal: Principal

    @property
    def actor(self) -> str:
        return self.principal.client

    async def catch_up(self) -> None:
        await asyncio.gather(self.node.database.catch_up(), crew.flush_others())

    async def forget_tokens(self) -> None:
        self.node.tokens.forget()
        await crew.refresh_others()

    async def report(self, job: Job[_Thing]) -> _Thing:
        """For a read that may take seconds, and must leave readers free for the calls and their token checks."""
        async with lane("report", self.actor), lane("report", width=2):
            return await self.node.database.read(job)


class View(BaseModel):
    """What an operation returns. A field that a view does not declare, such as a secret's digest, is left out."""

    model_config = ConfigDict(json_schema_extra=describe_fields, defer_build=True)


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
    rows, cursor = await context.report(
        lambda c: paging.page(c, select, select.selected_columns.id, query.limit, query.cursor, descending=descending)
    )
    return Page(items=[view.model_validate(row) for row in rows], next_cursor=cursor)
