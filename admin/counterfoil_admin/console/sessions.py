"""Who is signed in, and whether a form really came from one of our pages."""

import hmac
from datetime import timedelta
from urllib.parse import parse_qsl

import sqlalchemy as sa
from starlette.datastructures import ImmutableMultiDict
from starlette.requests import Request
from starlette.responses import Response

from counterfoil.auth.operators import find_operator
from counterfoil.auth.principal import Principal
from counterfoil.auth.tokens import new_secret, secret_digest
from counterfoil.errors import Problem
from counterfoil.ledger.changes import record_change
from counterfoil.receipts.digest import digest
from counterfoil.storage.database import Database
from counterfoil.storage.tables import sessions
from counterfoil.util import clock
from counterfoil_admin.console import cookies

SESSION_LASTS = timedelta(hours=12)
_COOKIE = "session"


def database_of(request: Request) -> Database:
    database: Database = request.app.state.node.database
    return database


async def signed_in(request: Request) -> Principal | None:
    if not (secret := cookies.get(request, _COOKIE)):
        return None

    def find(connection: sa.Connection) -> Principal | None:
        live = (sessions.c.sha256 == secret_digest(secret), sessions.c.expires_at > clock.now())
        name = connection.scalar(sa.select(sessions.c.operator).where(*live))
        return find_operator(connection, name) if name else None

    return await database_of(request).read(find)


def start(connection: sa.Connection, operator: str, way: str) -> str:
    """Returns a secret for `remember`. It is always new, so that a planted cookie never becomes a session."""
    secret = new_secret("browser")
    row = {"sha256": secret_digest(secret), "operator": operator, "expires_at": clock.now() + SESSION_LASTS}
    connection.execute(sessions.insert(), row)
    record_change(connection, operator, "operator.sign_in", operator, after={"with": way})
    return secret


async def end(request: Request) -> None:
    own = sessions.delete().where(sessions.c.sha256 == secret_digest(cookies.get(request, _COOKIE)))
    await database_of(request).write(lambda connection: connection.execute(own).rowcount)


def remember(request: Request, response: Response, secret: str) -> None:
    cookies.put(request, response, _COOKIE, secret, SESSION_LASTS)


def forget(request: Request, response: Response) -> None:
    cookies.drop(request, response, _COOKIE)


def browser_secret(request: Request) -> str:
    """The cookie, or a new value for it. Before sign-in it stands for nobody, and only ties a form to a browser."""
    secret: str = request.scope.setdefault("browser", cookies.get(request, _COOKIE) or new_secret("browser"))
    return secret


def csrf_token(request: Request) -> str:
    return hmac.new(browser_secret(request).encode(errors="replace"), b"csrf", "sha256").hexdigest()


def submission_of(request: Request, form: ImmutableMultiDict[str, str]) -> str:
    """Equal only for the same values, sent by the same session from one rendering of a page, whose id is a field."""
    return digest([browser_secret(request), request.scope["path"], form.multi_items()])


async def read_form(request: Request) -> ImmutableMultiDict[str, str]:
    """Refuses a POST that did not come from a page that we gave this browser."""
    own = cookies.base_url(request)
    for origin in request.headers.getlist("origin"):
        if origin != own:
            raise Problem("invalid_origin", f"This form was not sent from {own}. Open the page there and try again.")
    form = await unchecked_form(request)
    if not hmac.compare_digest(form.get("csrf", "").encode(), csrf_token(request).encode()):
        raise Problem("invalid_form", "This form is out of date, or cookies are off. Reload the page and try again.")
    return form


async def unchecked_form(request: Request) -> ImmutableMultiDict[str, str]:
    """It may have come from any site, so nothing may be changed on its word."""
    body = (await request.body()).decode(errors="replace")
    return ImmutableMultiDict[str, str](parse_qsl(body, keep_blank_values=True))
