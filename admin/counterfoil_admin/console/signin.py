"""The pages for signing in, with a password or a one-time link, for signing out, and for setting a password."""

import re
from functools import partial
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import Response

from counterfoil.errors import Problem
from counterfoil_admin.accounts import operators
from counterfoil_admin.console import sessions
from counterfoil_admin.console.pages import (
    PageRequest,
    console_page,
    html_errors,
    offer_to_resend,
    render,
    render_error,
)
from counterfoil_admin.console.sessions import StaleForm
from counterfoil_admin.http.messages import redirect
from counterfoil_admin.http.urls import AUTHORIZE_PATH, CONSOLE_PATH, SIGN_IN_LINK_PATH
from counterfoil_admin.operations import submissions

SIGN_IN_PATH = "/console/signin"
SIGN_OUT_PATH = "/console/signout"

_OWN_PAGE = re.compile(r"(/console(/[\w~%:@-][\w.~%:@-]*)*|/oauth/authorize)(\?[!-~]*)?", re.ASCII)
_NEXT_PAGE_COOKIE = "pending"


def safe_next(target: str | None) -> str:
    """Where to go after signing in. It is always one of our own pages, so this is no open redirect."""
    if target and _OWN_PAGE.fullmatch(target) and not target.startswith(SIGN_IN_LINK_PATH):
        return target
    return CONSOLE_PATH


def redirect_to_sign_in(target: str) -> Response:
    target = safe_next(target)
    if target == CONSOLE_PATH:
        return redirect(SIGN_IN_PATH)
    return redirect(f"{SIGN_IN_PATH}?{urlencode({'next': target})}")


@html_errors
async def show_form(request: Request) -> Response:
    target = safe_next(request.query_params.get("next"))
    if await sessions.signed_in(request):
        return redirect(target)
    response = await _render_form(request, target)
    if target != CONSOLE_PATH:  # a sign-in link opens in another tab, which needs to know where to go next
        sessions.set_cookie(request, response, _NEXT_PAGE_COOKIE, target, operators.SESSION_LIFETIME)
    return response


@html_errors
async def sign_in(request: Request) -> Response:
    # Signing in replaces the cookie, so the same form sent twice would fail the CSRF check the second time.
    form = await sessions.read_unchecked_form(request)
    name = form.get("name", "").strip()
    target = safe_next(form.get("next"))
    current = await sessions.signed_in(request)
    if current and current.client == name:
        return redirect(target)

    try:
        form = await sessions.read_form(request)
    except StaleForm:
        if not sessions.is_from_own_page(request):
            raise
        reason = f"Another tab has signed in as {current.client}" if current else "This page was out of date"
        return await _render_form(request, target, name, f"{reason}. Type your password again.", 403)
    try:
        secret = await operators.sign_in_with_password(sessions.database_of(request), name, form.get("password", ""))
    except operators.TooManyAttempts as refusal:
        response = await _render_form(request, target, name, refusal.message, 429)
        response.headers["Retry-After"] = str(refusal.wait_seconds)
        return response
    if not secret:
        return await _render_form(request, target, name, "That name and password do not match.", 403)
    return await _switch_session(request, secret, target)


@html_errors
async def follow_link(request: Request) -> Response:
    if request.method == "HEAD":  # a link checker must not use it up
        return redirect(SIGN_IN_PATH)
    use_link = partial(operators.sign_in_with_link, link_secret=request.path_params["secret"])
    secret = await sessions.database_of(request).write(use_link)
    target = safe_next(request.query_params.get("next") or sessions.get_cookie(request, _NEXT_PAGE_COOKIE))
    if not secret:
        message = "A link works once, within 15 minutes. `counterfoil operator link NAME` prints a new one."
        return await render_error(request, "This link no longer works", message, 403, ("Go to the console", target))
    return await _switch_session(request, secret, target)


@html_errors
async def sign_out(request: Request) -> Response:
    request.scope["auth"] = await sessions.signed_in(request)
    if not request.scope["auth"]:
        form = await sessions.read_unchecked_form(request)
        return redirect_to_sign_in(form.get("next", ""))
    try:
        form = await sessions.read_form(request)
    except StaleForm:
        return await offer_to_resend(request, "Sign out")
    await sessions.end_session(request)
    response = redirect_to_sign_in(form.get("next", ""))
    sessions.delete_cookie(request, response, sessions.SESSION_COOKIE)
    return response


@console_page
async def show_password_form(page: PageRequest) -> Response:
    return await _render_password_form(page)


@console_page
async def set_password(page: PageRequest) -> Response:
    password = page.form.get("password", "")
    session = sessions.get_cookie(page.request, sessions.SESSION_COOKIE)
    change = partial(operators.set_own_password, page.context.node.database, page.context.principal, session, password)
    try:
        if password != page.form.get("again"):
            raise Problem("invalid_password", "The two passwords differ. Type them again.")
        await submissions.run_once(page.context, change)
    except Problem as problem:
        return await _render_password_form(page, problem)
    return redirect("/console?done=password")


async def _render_password_form(page: PageRequest, problem: Problem | None = None) -> Response:
    session = sessions.get_cookie(page.request, sessions.SESSION_COOKIE)
    is_recent = await page.context.node.database.read(partial(operators.has_just_signed_in, session_secret=session))
    return await page.render("password.html", problem, is_recent=is_recent)


async def _switch_session(request: Request, new_secret: str, target: str) -> Response:
    await sessions.end_session(request)
    response = redirect(target)
    sessions.set_session_cookie(request, response, new_secret)
    sessions.delete_cookie(request, response, _NEXT_PAGE_COOKIE)
    return response


async def _render_form(request: Request, target: str, name: str = "", error: str = "", status: int = 200) -> Response:
    # Cookies for localhost are not those for 127.0.0.1, so the link must name the host that this browser is on.
    command = "counterfoil console"
    base_url = sessions.base_url(request)
    if base_url != request.app.state.address.issuer:
        command += f" --url {base_url}"
    is_consent = target.startswith(AUTHORIZE_PATH)
    values = {"next": target, "name": name, "error": error, "is_consent": is_consent, "command": command}
    response = await render(request, "signin.html", values, status, leaves_site=is_consent)
    sessions.set_session_cookie(request, response, sessions.browser_secret(request))
    return response
