"""What all operations share."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from counterfoil.auth.principal import Principal
from counterfoil.errors import Problem
from counterfoil.node import Node
from counterfoil.storage.writer import Job
from counterfoil.util.concurrency import lane
from counterfoil.util.models import describe_fields
from counterfoil_admin import crew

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
    submission: str | None = field(default=None, repr=False)
    """For a console form: a secret that is the same each time one browser sends one form with the same values."""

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
            return await self.node.database.read(job, patient=True)


class View(BaseModel):
    """What an operation returns. A field that a view does not declare, such as a secret's digest, is left out."""

    model_config = ConfigDict(json_schema_extra=describe_fields, defer_build=True)
