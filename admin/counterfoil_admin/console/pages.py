"""What every page is built with: rendering with the security headers, and `PageRequest`, which a handler is given."""

import secrets
from collections.abc import Awaitable, Callable, Mapping
from functools import cache, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar
from urllib.parse import urlencode

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from counterfoil.errors import Problem
from counterfoil.telemetry import logs
from counterfoil.util.models import Input
from counterfoil_admin.console import sessions
from counterfoil_admin.console.formats import FILTERS
from counterfoil_admin.console.sessions import Form
from counterfoil_admin.http.messages import PAGE_HEADERS, status_of
from counterfoil_admin.operations import submissions
from counterfoil_admin.operations.base import Context, Operation

if TYPE_CHECKING:
    import jinja2

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Model = TypeVar("_Model", bound=Input)
_Handler = Callable[[Request], Awaitable[Response]]

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src 'self' data:; "
    "base-uri 'none'; frame-ancestors 'none'"
)


async def render(
    request: Request, template: str, values: Mapping[str, Any], status: int = 200, *, leaves_site: bool = False
) -> Response:
    """Templates also get `form_fields`, for each POST form, and `principal`, which is None unless someone is signed in.

    Give `leaves_site` where a form may end at an OAuth client. Browsers hold every redirect after a form to
    `form-action`, the client's own included, so no list of targets would be right.
    """
    csrf = sessions.csrf_token(request)
    variables = {
        "principal": request.scope.get("auth"),
        "csrf": csrf,
        "form_fields": {"csrf": csrf, "page_id": secrets.token_hex(16)},
        "follows_a_click": request.method == "POST" or "done" in request.query_params,
        **values,
    }
    html = await run_in_threadpool(lambda: _templates().get_template(template).render(variables))
    policy = _CONTENT_SECURITY_POLICY
    if not leaves_site:
        policy += "; form-action 'self'"
    return HTMLResponse(html, status, PAGE_HEADERS | {"Content-Security-Policy": policy})


async def render_error(request: Request, title: str, message: str, status: int) -> Response:
    return await render(request, "error.html", {"title": title, "message": logs.masked(message)}, status)


async def error_page(request: Request, problem: Problem) -> Response:
    return await render_error(request, "That did not work", problem.message, status_of(problem))


def html_errors(handler: _Handler) -> _Handler:
    """Shows a handler's Problem as a page, and not as JSON."""

    @wraps(handler)
    async def handle(request: Request) -> Response:
        try:
            return await handler(request)
        except Problem as problem:
            return await error_page(request, problem)

    return handle


class PageRequest:
    """A signed-in operator's request. A handler passes its `context` to the operations."""

    def __init__(self, request: Request, form: Form) -> None:
        self.form = form
        self.path_params = request.path_params
        self.query_params = request.query_params
        self._request = request
        submission = sessions.submission_id(request, form) if request.method == "POST" else None
        self.context = Context(request.app.state.node, request.auth, submission)

    def parse_query(self, model: type[_Model], **defaults: object) -> _Model:
        values = defaults | _filled_fields(model, self.query_params)
        return model.parse(values, "invalid_request", strict=False)

    def parse_form(self, model: type[_Model], **overrides: object) -> _Model:
        values = _filled_fields(model, self.form) | overrides
        return model.parse(values, "invalid_request", strict=False)

    async def run_once(self, operation: Operation[_P, Any], *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Does nothing if this form has already been sent with these values, as by a double click."""
        await submissions.run_once(self.context, lambda: operation(self.context, *args, **kwargs))

    async def run_if_allowed(self, operation: Operation[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T | None:
        """For a part of a page that is left out if the operator lacks its scope."""
        if not operation.allows(self.context):
            return None
        return await operation(self.context, *args, **kwargs)

    async def render(self, template: str, problem: Problem | None = None, **values: Any) -> Response:
        """A `problem` is shown on the page, and sets its status."""
        status = status_of(problem) if problem else 200
        values |= {"problem": problem, "given": self.query_params, "link": self._link}
        return await render(self._request, template, values, status)

    def _link(self, **changes: object) -> str:
        """A link to this page, with its query changed."""
        query = {**self.query_params, "done": None, **changes}
        return "?" + urlencode({name: value for name, value in query.items() if value})


def console_page(handler: Callable[[PageRequest], Awaitable[Response]]) -> _Handler:
    """For every page behind the sign-in. No POST reaches the handler without passing the CSRF check."""

    @html_errors
    @wraps(handler)
    async def handle(request: Request) -> Response:
        form = await sessions.read_form(request) if request.method == "POST" else Form()
        return await handler(PageRequest(request, form))

    return handle


def _filled_fields(model: type[Input], given: Mapping[str, str]) -> dict[str, object]:
    """A browser sends blank fields too, and others that are not the model's, such as the CSRF token."""
    return {name: value.strip() for name, value in given.items() if name in model.model_fields and value.strip()}


@cache
def _templates() -> "jinja2.Environment":
    import jinja2  # a gateway that nobody signs in to never needs it

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= FILTERS | {"masked": logs.masked}
    return environment
