"""Runs the admin operations for a page, under the same scopes as the API."""

from collections.abc import Awaitable, Callable, Mapping
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar
from urllib.parse import urlencode

from starlette.datastructures import ImmutableMultiDict
from starlette.requests import Request
from starlette.responses import Response

from counterfoil.errors import Problem
from counterfoil.util.models import Input
from counterfoil_admin.console import pages, sessions
from counterfoil_admin.operations import submissions
from counterfoil_admin.operations.base import SCOPES_OF, Context, checked_name

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Model = TypeVar("_Model", bound=Input)


class Visit:
    def __init__(self, request: Request, form: ImmutableMultiDict[str, str]) -> None:
        self.request, self.form = request, form
        submission = sessions.submission_of(request, form) if request.method == "POST" else None
        self.context = Context(request.app.state.node, request.auth, submission)

    def may(self, operation: Callable[..., Any]) -> bool:
        return self.context.principal.holds_any(SCOPES_OF[operation])

    def require(self, operation: Callable[..., Any]) -> None:
        if not self.may(operation):
            raise Problem(
                "insufficient_scope",
                f"This needs the scope {' or '.join(SCOPES_OF[operation])}, which you do not hold.",
            )

    async def run(
        self, operation: Callable[Concatenate[Context, _P], Awaitable[_T]], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        self.require(operation)
        return await operation(self.context, *args, **kwargs)

    async def run_once(
        self, operation: Callable[Concatenate[Context, _P], Awaitable[object]], *args: _P.args, **kwargs: _P.kwargs
    ) -> None:
        """Does nothing if this form, with these values, has already had it run."""
        self.require(operation)
        await submissions.once(self.context, lambda: operation(self.context, *args, **kwargs))

    async def run_if_allowed(
        self, operation: Callable[Concatenate[Context, _P], Awaitable[_T]], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T | None:
        return await operation(self.context, *args, **kwargs) if self.may(operation) else None

    def part(self, name: str) -> str:
        """Of the path."""
        return checked_name(self.request.path_params[name])

    def query(self, model: type[_Model], **defaults: object) -> _Model:
        return _parse(model, self.request.query_params, defaults)

    def body(self, model: type[_Model], **more: object) -> _Model:
        return _parse(model, self.form, {}, **more)

    async def render(self, template: str, status: int = 200, **values: Any) -> Response:
        given = self.request.query_params

        def link(**changes: object) -> str:
            """This page, with its query changed."""
            kept = {name: value for name, value in {**given, "done": None, **changes}.items() if value}
            return f"?{urlencode(kept)}"

        return await pages.render(self.request, template, {"given": given, "link": link, **values}, status)


def visit(handler: Callable[[Visit], Awaitable[Response]]) -> pages.Handler:
    """No POST reaches a handler without its CSRF check."""

    @pages.page
    @wraps(handler)
    async def handle(request: Request) -> Response:
        form = await sessions.read_form(request) if request.method == "POST" else ImmutableMultiDict[str, str]()
        return await handler(Visit(request, form))

    return handle


def _parse(model: type[_Model], given: Mapping[str, str], defaults: Mapping[str, object], /, **more: object) -> _Model:
    filled = {name: value.strip() for name, value in given.items() if name in model.model_fields and value.strip()}
    return model.parse({**defaults, **filled, **more}, "invalid_request", strict=False)
