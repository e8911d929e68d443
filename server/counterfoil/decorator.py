"""Marks Python functions as tools."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from counterfoil.catalog.policy import check_layer
from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ATTRIBUTE = "__counterfoil_tool__"


class ToolError(Exception):
    """Raise this in a tool that changed nothing. The model reads the message, and the call is `failed`.

    Any other exception may have come after the effect, so it leaves the call `unknown`.
    """


@dataclass(frozen=True)
class Mark:
    name: str
    policy: JsonObject


@overload
def tool(function: _Function, /) -> _Function: ...
@overload
def tool(*, name: str | None = None, **policy: Any) -> Callable[[_Function], _Function]: ...
def tool(function: Any = None, /, *, name: str | None = None, **policy: Any) -> Any:
    """Offers a function, sync or async, as a tool. Keywords are policy fields, such as `require_receipt`."""

    def mark(function: _Function) -> _Function:
        try:
            setattr(function, _ATTRIBUTE, Mark(name or function.__name__, check_layer(policy)))
        except Problem as problem:
            raise TypeError(f"@counterfoil.tool on {function.__name__}: {problem.message}") from None
        return function

    if function is not None and not callable(function):
        raise TypeError("@counterfoil.tool takes keywords only, such as name='delete_task'")
    return mark if function is None else mark(function)


def mark_of(candidate: object) -> Mark | None:
    mark = getattr(candidate, _ATTRIBUTE, None) if callable(candidate) else None
    return mark if isinstance(mark, Mark) else None
