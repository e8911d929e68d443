"""Shows, connects and disconnects the signed-in person's accounts. It needs no scope, and never shows a key."""

from collections.abc import Awaitable, Callable
from functools import wraps
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import Response

from counterfoil.errors import Problem
from counterfoil.per_user.accounts import ACCOUNTS_PATH, Accounts
from counterfoil_admin import peers
from counterfoil_admin.console import sessions, signin
from counterfoil_admin.console.accounts import provider
from counterfoil_admin.console.pages import html_errors, render
from counterfoil_admin.http.messages import redirect, status_of

_Handler = Callable[[Request, str], Awaitable[Response]]


def _for_a_person(handler: _Handler) -> Callable[[Request], Awaitable[Response]]:
    """Passes the handler whoever is signed in: an operator, or someone from the identity provider."""

    @html_errors
    @wraps(handler)
    async def handle(request: Request) -> Response:
        tag = request.query_params.get("for", "")
        operator = await sessions.signed_in(request)
        from_provider = provider.signed_in(request)
        # One browser can be signed in both ways. The link says which is meant.
        if tag.startswith("idp-") or (from_provider and not tag and not operator):
            operator = None
        else:
            from_provider = None
        person = operator.client if operator else from_provider
        if not person:
            return await _sign_in(request, tag)
        request.scope["auth"] = operator
        if tag and tag != _accounts(request).tag_of(person):
            message = f"This link is for someone else, and you are signed in as {person}. Nothing was connected."
            raise Problem("forbidden", message)
        return await handler(request, person)

    return handle


async def _sign_in(request: Request, tag: str) -> Response:
    kept = {name: request.query_params[name] for name in ("source", "for") if name in request.query_params}
    target = f"{ACCOUNTS_PATH}?{urlencode(kept)}".removesuffix("?")
    if tag.startswith("idp-") or (not tag and provider.is_set_up(request)):
        return await provider.start_sign_in(request, target)
    return signin.redirect_to_sign_in(target)


@_for_a_person
async def show(request: Request, person: str) -> Response:
    return await _render(request, person)


@_for_a_person
async def change(request: Request, person: str) -> Response:
    try:
        form = await sessions.read_form(request)
    except sessions.StaleForm as stale:
        return await _render(request, person, stale)
    accounts = _accounts(request)
    source = form.get("source", "")
    intent = form.get("intent")
    try:
        if intent == "sign_in":
            response = redirect(await accounts.start_sign_in(source, person, sessions.browser_secret(request)))
            sessions.set_cookie(request, response, "connecting", accounts.tag_of(person), provider.LIFETIME)
            return response
        if intent == "disconnect":
            await accounts.disconnect_all(person, person, source)
            return _done(request, person, "disconnected")
        await accounts.connect_with_key(source, person, form.get("key", ""))
        return await _connected(request, person)
    except Problem as problem:
        return await _render(request, person, problem)


@html_errors
async def finish_sign_in(request: Request) -> Response:
    """Where a source sends the browser back to. The SDK checks that this person, in this browser, set out from here."""
    operator = await sessions.signed_in(request)
    person = operator.client if operator else None
    if sessions.get_cookie(request, "connecting").startswith("idp-"):
        person = provider.signed_in(request)
    if not person:
        raise Problem("forbidden", "You are not signed in here, so nothing was connected. Open your link again.")
    path = request.scope["raw_path"].decode(errors="replace")
    callback_url = f"{request.app.state.node.issuer}{path}?{request.url.query}"
    await _accounts(request).finish_sign_in(callback_url, person, sessions.browser_secret(request))
    return await _connected(request, person)


async def _connected(request: Request, person: str) -> Response:
    await peers.refresh()  # The source may just have listed its tools for the first time.
    return _done(request, person, "connected")


def _done(request: Request, person: str, outcome: str) -> Response:
    return redirect(f"{ACCOUNTS_PATH}?{urlencode({'for': _accounts(request).tag_of(person), 'done': outcome})}")


async def _render(request: Request, person: str, problem: Problem | None = None) -> Response:
    accounts = _accounts(request)
    connected = {account["source"]: account for account in await accounts.list_for(person)}
    sign_ins = {source.name: source.sign_in for source in accounts.sources()}
    wanted = request.query_params.get("source")
    names = sorted(sign_ins.keys() | connected.keys(), key=lambda name: (name != wanted, name))
    values = {
        "person": person,
        "action": f"{ACCOUNTS_PATH}?for={accounts.tag_of(person)}",
        "sources": [{"name": name, "sign_in": sign_ins.get(name), "account": connected.get(name)} for name in names],
        "problem": problem,
        "given": request.query_params,
    }
    return await render(request, "accounts.html", values, status_of(problem) if problem else 200, leaves_site=True)


def _accounts(request: Request) -> Accounts:
    accounts: Accounts = request.app.state.node.accounts
    return accounts
