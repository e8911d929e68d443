"""What an operation is: a function with the scopes that it needs, and the context that it runs in."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Concatenate, Generic, ParamSpec, TypeVar

from pydantic import AfterValidator, Field

from counterfoil.auth.principal import Principal
from counterfoil.errors import Problem
from counterfoil.node import Node
from counterfoil.storage.writer import Job
from counterfoil.util.concurrency import concurrency_limit
from counterfoil_admin import peers

_P = ParamSpec("_P")
_T = TypeVar("_T")

Label = Annotated[str, Field(max_length=300, pattern=r"^[^\x00-\x1f]*$")]
"""Short text with no control characters, for a field of a query or a body."""

_MAX_SEARCH_WORDS = 10


def _check_search(text: str) -> str:
    if len(text.split()) > _MAX_SEARCH_WORDS:
        raise ValueError(f"search for at most {_MAX_SEARCH_WORDS} words")
    return text


Search = Annotated[Label, AfterValidator(_check_search)]


@dataclass(frozen=True)
class Context:
    """Every operation's first argument: the gateway, and who is asking."""

    node: Node
    principal: Principal
    submission: str | None = field(default=None, repr=False)
    """For a console form: a secret that is the same each time one browser sends one form with the same values."""

    @property
    def actor(self) -> str:
        return self.principal.client

    async def flush_writes(self) -> None:
        """Some traces are written after their call is answered. Call this before a read that must include them."""
        await asyncio.gather(self.node.database.catch_up(), peers.flush_writes())

    async def forget_cached_tokens(self) -> None:
        self.node.tokens.forget()
        await peers.refresh()

    async def slow_read(self, job: Job[_T]) -> _T:
        """For a read that may take seconds. Few run at once, so that calls still find a free connection."""
        async with concurrency_limit("report", self.actor), concurrency_limit("report", width=2):
            return await self.node.database.read(job, no_timeout=True)


class Operation(Generic[_P, _T]):
    """Called like its function, but first checks the caller's scopes, whichever front the call came through.

    The names of the function's parameters tell the fronts where each value comes from:

    - `query` and `body` are `Input` models, for the query string and the JSON body.
    - `if_match` and `subject` are optional headers.
    - Any other is a `str` from the path, which names the thing to work on.
    """

    def __init__(self, function: Callable[Concatenate[Context, _P], Awaitable[_T]], scopes: tuple[str, ...]) -> None:
        self._function = function
        self.scopes = scopes
        self.name: str = function.__name__
        self.summary = inspect.getdoc(function)
        self.annotations: dict[str, Any] = function.__annotations__

    def allows(self, context: Context) -> bool:
        return context.principal.holds_any(self.scopes)

    def check_scopes(self, context: Context) -> None:
        if not self.allows(context):
            needed = " or ".join(self.scopes)
            raise Problem("insufficient_scope", f"This needs the scope {needed}, which you do not hold.")

    async def __call__(self, context: Context, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        self.check_scopes(context)
        arguments = inspect.signature(self._function).bind(context, *args, **kwargs).arguments
        for name, value in arguments.items():
            if self.annotations[name] is str and not value.isprintable():
                raise Problem("not_found", "Nothing has a name with control characters in it.")
        return await self._function(context, *args, **kwargs)


def operation(*scopes: str) -> Callable[[Callable[Concatenate[Context, _P], Awaitable[_T]]], Operation[_P, _T]]:
    """Makes a function an operation, for callers who hold any one of `scopes`. Its docstring is shown to them."""
    return lambda function: Operation(function, scopes)
