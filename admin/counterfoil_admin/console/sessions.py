"""The browser's side of a session: its cookies, who is signed in, and the CSRF check on forms."""

import hmac
from datetime import timedelta
from functools import partial
from urllib.parse import parse_qsl, quote, unquote

from starlette.datastructures import ImmutableMultiDict
from starlette.requests import Request
from starlette.responses import Response

from counterfoil.auth.principal import Principal
from counterfoil.auth.tokens import new_secret
from counterfoil.errors import Problem
from counterfoil.receipts.digest import digest
from counterfoil.storage.database import Database
from counterfoil_admin.accounts import operators, store
from counterfoil_admin.http.urls import ServerAddress

Form = ImmutableMultiDict[str, str]

SESSION_COOKIE = "session"


class StaleForm(Problem):
    """Its token is not this session's. Usually the browser has signed in again, in another tab."""

    def __init__(self) -> None:
        super().__init__("invalid_form", "This form is out of date, or cookies are off. Nothing was done.")


def database_of(request: Request) -> Database:
    database: Database = request.app.state.node.database
    return database


def base_url(request: Request) -> str:
    address: ServerAddress = request.app.state.address
    return address.base_url(request.headers.get("host", ""))


# Cookies


def get_cookie(request: Request, name: str) -> str:
    return unquote(request.cookies.get(_cookie_name(request, name), ""))


def set_cookie(request: Request, response: Response, name: str, value: str, lifetime: timedelta) -> None:
    response.set_cookie(
        _cookie_name(request, name),
        quote(value, safe=""),
        max_age=int(lifetime.total_seconds()),
        secure=_is_https(request),
        httponly=True,
        samesite="lax",  # not strict: an authorization request arrives from another site, and must find the session
    )


def delete_cookie(request: Request, response: Response, name: str) -> None:
    if get_cookie(request, name):
        set_cookie(request, response, name, "", timedelta())


def _cookie_name(request: Request, name: str) -> str:
    prefix = "__Host-" if _is_https(request) else ""  # with this prefix, a neighbouring subdomain cannot plant one
    return f"{prefix}counterfoil_{name}"


def _is_https(request: Request) -> bool:
    return base_url(request).startswith("https://")


# Sessions


async def signed_in(request: Request) -> Principal | None:
    secret = get_cookie(request, SESSION_COOKIE)
    if not secret:
        return None
    return await database_of(request).read(partial(operators.find_signed_in, session_secret=secret))


async def end_session(request: Request) -> None:
    secret = get_cookie(request, SESSION_COOKIE)
    await database_of(request).write(partial(store.delete_session, secret=secret))


def set_session_cookie(request: Request, response: Response, secret: str) -> None:
    set_cookie(request, response, SESSION_COOKIE, secret, operators.SESSION_LIFETIME)


def browser_secret(request: Request) -> str:
    """The session cookie, or a new value for it. Before sign-in it stands for nobody, and ties a form to a browser."""
    if "browser_secret" not in request.scope:
        request.scope["browser_secret"] = get_cookie(request, SESSION_COOKIE) or new_secret("browser")
    secret: str = request.scope["browser_secret"]
    return secret


# Forms


def csrf_token(request: Request) -> str:
    key = browser_secret(request).encode(errors="replace")
    return hmac.new(key, b"csrf", "sha256").hexdigest()


async def read_form(request: Request) -> Form:
    """Refuses a POST that did not come from a page that we gave this browser."""
    own_origin = base_url(request)
    for origin in request.headers.getlist("origin"):
        if origin != own_origin:
            message = f"This form was not sent from {own_origin}. Open the page there and try again."
            raise Problem("invalid_origin", message)
    form = await read_unchecked_form(request)
    if not hmac.compare_digest(form.get("csrf", "").encode(), csrf_token(request).encode()):
        raise StaleForm
    return form


def is_from_own_page(request: Request) -> bool:
    """Whether the browser vouches for that. No other site can make it send our origin."""
    return request.headers.getlist("origin") == [base_url(request)]


async def read_unchecked_form(request: Request) -> Form:
    """It may have come from any site, so nothing may be changed because of it."""
    body = await request.body()
    return Form(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))


def submission_id(request: Request, form: Form) -> str:
    """The same only for the same values, from the same session and the same loading of the page (its `page_id`)."""
    return digest([browser_secret(request), request.scope["path"], form.multi_items()])
