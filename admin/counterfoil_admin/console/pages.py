"""Renders pages. Every one goes through `render`, and so gets the same protections."""

import secrets
from collections.abc import Awaitable, Callable, Mapping
from functools import cache, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from counterfoil.errors import Problem
from counterfoil.telemetry import logs
from counterfoil_admin.console.formats import FILTERS
from counterfoil_admin.console.sessions import csrf_token
from counterfoil_admin.problems import status_of

if TYPE_CHECKING:
    import jinja2

Handler = Callable[[Request], Awaitable[Response]]

_POLICY = (
    "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src 'self' data:; "
    "base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",  # under no-referrer, browsers post forms with `Origin: null`
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


async def render(
    request: Request, template: str, values: Mapping[str, Any], status: int = 200, *, leaves_site: bool = False
) -> Response:
    """Templates also get `form_fields`, for each POST form, and `principal`, which is None unless someone is signed in.

    Give `leaves_site` where a form may end at an OAuth client. Browsers hold every redirect after a form to
    `form-action`, the client's own included, so no list of targets would be right.
    """
    csrf = csrf_token(request)
    given = {
        "principal": request.scope.get("auth"),
        "csrf": csrf,
        "form_fields": {"csrf": csrf, "page_id": secrets.token_hex(16)},
        "follows_a_click": request.method == "POST" or "done" in request.query_params,
        **values,
    }
    html = await run_in_threadpool(lambda: _templates().get_template(template).render(given))
    policy = _POLICY if leaves_site else f"{_POLICY}; form-action 'self'"
    return HTMLResponse(html, status, _HEADERS | {"Content-Security-Policy": policy})


async def render_error(request: Request, title: str, message: str, status: int) -> Response:
    return await render(request, "error.html", {"title": title, "message": logs.masked(message)}, status)


def redirect(location: str) -> Response:
    return RedirectResponse(location, 303, _HEADERS)


def page(handler: Handler) -> Handler:
    """Shows a handler's Problem as a page, and not as JSON."""

    @wraps(handler)
    async def handle(request: Request) -> Response:
        try:
            return await handler(request)
        except Problem as problem:
            return await render_error(request, "That did not work", problem.message, status_of(problem))

    return handle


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
