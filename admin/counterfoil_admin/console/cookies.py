"""Our cookies: hidden from scripts, and not sent with other sites' forms."""

from datetime import timedelta
from urllib.parse import quote, unquote

from starlette.requests import Request
from starlette.responses import Response

from counterfoil_admin.site import Site


def base_url(request: Request) -> str:
    site: Site = request.app.state.site
    return site.base(request.headers.get("host", ""))


def get(request: Request, name: str) -> str:
    return unquote(request.cookies.get(_full_name(request, name), ""))


def put(request: Request, response: Response, name: str, value: str, lasts: timedelta) -> None:
    response.set_cookie(
        _full_name(request, name),
        quote(value, safe=""),
        max_age=int(lasts.total_seconds()),
        secure=_is_secure(request),
        httponly=True,
        samesite="lax",  # an authorization request arrives from another site, and must find the session
    )


def drop(request: Request, response: Response, name: str) -> None:
    if get(request, name):
        put(request, response, name, "", timedelta())


def _is_secure(request: Request) -> bool:
    return base_url(request).startswith("https://")


def _full_name(request: Request, name: str) -> str:
    """With the prefix, a neighbouring subdomain cannot plant one."""
    return f"{'__Host-' if _is_secure(request) else ''}counterfoil_{name}"
