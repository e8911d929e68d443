"""What every page is built with: rendering with the security headers, and `PageRequest`, which a handler is given."""

import secrets
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cache, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar
from urllib.parse import urlencode

from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from counterfoil.errors import Problem
from counterfoil.telemetry import logs
from counterfoil.util.models import Input
from counterfoil_admin.console import sessions
from counterfoil_admin.console.formats import FILTERS
from counterfoil_admin.console.sessions import Form, StaleForm
from counterfoil_admin.http.messages import PAGE_HEADERS, status_of
from counterfoil_admin.operations import access, submissions
from counterfoil_admin.operations.base import Context, Operation

if TYPE_CHECKING:
    import jinja2

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Model = TypeVar("_Model", bound=Input)
_Handler = Callable[[Request], Awaitable[Response]]

_LABELS = {"ttl": "Lasts", "scope": "Scopes", "cursor": "Page"}  # where a field's label is not its name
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
        "has_accounts": bool(request.app.state.node.accounts.sources()),
        **values,
    }
    html = await run_in_threadpool(lambda: _templates().get_template(template).render(variables))
    policy = _CONTENT_SECURITY_POLICY
    if not leaves_site:
        policy += "; form-action 'self'"
    return HTMLResponse(html, status, PAGE_HEADERS | {"Content-Security-Policy": policy})


async def render_error(
    request: Request, title: str, message: str, status: int, way_on: tuple[str, str] = ("Go to the console", "/console")
) -> Response:
    """`way_on` is the text and the address of the page's link."""
    values = {"title": title, "message": logs.masked(message), "way_on": way_on}
    return await render(request, "error.html", values, status)


async def offer_to_resend(request: Request, action: str = "Send it again") -> Response:
    """For a form from a session that has ended. Another site's form is never offered, or one click would send it."""
    if not sessions.is_from_own_page(request):
        return await error_page(request, StaleForm())
    form = await sessions.read_unchecked_form(request)
    if "password" in form:  # it must not be written into a page
        way_on = ("Open the form again", request.scope["path"])
        return await render_error(request, "Nothing was done yet", StaleForm().message, 403, way_on)
    fields = [(name, value) for name, value in form.multi_items() if name != "csrf"]
    return await render(request, "resend.html", {"fields": fields, "action": action}, 403)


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
        self.request = request
        submission = sessions.submission_id(request, form) if request.method == "POST" else None
        self.context = Context(request.app.state.node, request.auth, submission)

    def parse_query(self, model: type[_Model], **defaults: object) -> _Model:
        values = defaults | _filled_fields(model, self.query_params)
        return parse_fields(model, values)

    def parse_form(self, model: type[_Model], **overrides: object) -> _Model:
        values = _filled_fields(model, self.form) | overrides
        return parse_fields(model, values)

    async def run_once(self, operation: Operation[_P, Any], *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Does nothing if this form has already been sent with these values, as by a double click."""
        await submissions.run_once(self.context, lambda: operation(self.context, *args, **kwargs))

    async def run_if_allowed(self, operation: Operation[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T | None:
        """For a part of a page that is left out if the operator lacks its scope."""
        if not operation.allows(self.context):
            return None
        return await operation(self.context, *args, **kwargs)

    async def client_names(self, records: Iterable[Any]) -> dict[str, str]:
        """For calls or runs: what their clients call themselves, by id."""
        return await access.name_clients(self.context, {record.client for record in records})

    async def render(self, template: str, problem: Problem | None = None, **values: Any) -> Response:
        """A `problem` is shown on the page, and sets its status."""
        status = status_of(problem) if problem else 200
        values |= {"problem": problem, "given": self.query_params, "link": self._link}
        return await render(self.request, template, values, status)

    def _link(self, **changes: object) -> str:
        """A link to this page, with its query changed."""
        query = {**self.query_params, "done": None, **changes}
        return "?" + urlencode({name: value for name, value in query.items() if value})


def console_page(handler: Callable[[PageRequest], Awaitable[Response]]) -> _Handler:
    """For every page behind the sign-in. No POST reaches the handler without passing the CSRF check."""

    @html_errors
    @wraps(handler)
    async def handle(request: Request) -> Response:
        try:
            form = await sessions.read_form(request) if request.method == "POST" else Form()
        except StaleForm:
            return await offer_to_resend(request)
        return await handler(PageRequest(request, form))

    return handle


def parse_fields(model: type[_Model], values: Mapping[str, object]) -> _Model:
    try:
        return model.model_validate(values, strict=False)
    except ValidationError as error:
        raise Problem("invalid_request", _in_plain_words(error)) from None


def _in_plain_words(error: ValidationError) -> str:
    """The first fault, under the label that its field has on the page."""
    fault = error.errors(include_input=False)[0]
    name = str(fault["loc"][0]) if fault["loc"] else "form"
    label = _LABELS.get(name) or name.replace("_", " ").capitalize()
    if fault["type"] == "missing":
        return f"Fill in “{label}”."
    if fault["type"] == "string_too_long":
        return f"“{label}” is too long. It takes at most {fault['ctx']['max_length']:,} characters."
    if fault["type"] != "value_error":
        return f"“{label}” has a value that cannot be used here."
    reason = fault["msg"].removeprefix("Value error, ")
    return f"{label}: {reason}" if reason.endswith((".", "?")) else f"{label}: {reason}."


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
