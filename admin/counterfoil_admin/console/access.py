"""The page for clients, consents, tokens, operators and accounts. A secret is shown only in answer to its form."""

from typing import Any

from starlette.responses import Response

from counterfoil.auth.principal import SCOPES
from counterfoil.errors import Problem
from counterfoil_admin.accounts.clients import ClientChange, NewClient, NewToken
from counterfoil_admin.accounts.operators import NewOperator, link_url
from counterfoil_admin.console.pages import PageRequest, console_page
from counterfoil_admin.console.sessions import Form
from counterfoil_admin.http.messages import redirect
from counterfoil_admin.operations import access, per_user
from counterfoil_admin.operations.base import Operation
from counterfoil_admin.operations.submissions import AlreadyIssued

_PAGE_SIZE = 50
_LIST: dict[str, Operation[..., Any]] = {
    "clients": access.list_clients,
    "tokens": access.list_tokens,
    "consents": access.list_consents,
    "operators": access.list_operators,
    "accounts": per_user.list_accounts,
}
_REVOKE: dict[str, Operation[..., Any]] = {
    "clients": access.revoke_client,
    "tokens": access.revoke_token,
    "consents": access.revoke_consent,
    "operators": access.revoke_operator,
    "accounts": per_user.revoke_account,
}


@console_page
async def show(page: PageRequest) -> Response:
    return await _render_list(page)


@console_page
async def change(page: PageRequest) -> Response:
    kind = _kind(page)
    intent = page.form.get("intent")
    target = page.form.get("target", "")
    holder: str | None
    secret: str | None
    try:
        if intent == "revoke":
            await page.run_once(_REVOKE[kind], target)
            return redirect(f"/console/access/{kind}?done=revoked")
        if intent == "edit" and kind == "clients":
            await _edit_client(page, target)
            return redirect("/console/access/clients?done=client_edited")
        if intent == "renew":
            holder, secret = await _renew(page, kind, target)
        else:
            holder, secret = await _create(page, kind)
    except AlreadyIssued as earlier:
        holder = earlier.holder
        secret = earlier.secret
        if secret and kind == "operators":
            secret = link_url(page.context.node.issuer, secret)
    except Problem as problem:
        return await _render_list(page, problem)
    return await page.render("secret.html", kind=kind, holder=holder, secret=secret)


async def _create(page: PageRequest, kind: str) -> tuple[str, str]:
    """Returns whose secret it is, and the secret."""
    scope = " ".join(page.form.getlist("scope"))
    tools = _typed_tools(page) or None
    if kind == "clients":
        client = await access.create_client(page.context, page.parse_form(NewClient, scope=scope, tools=tools))
        return client.client_id, client.client_secret
    if kind == "tokens":
        lifetime = page.form.get("ttl", "").strip()
        if lifetime.isdecimal():
            raise Problem(
                "invalid_request",
                f"“Lasts” needs a unit, such as {lifetime[:9]}d for days or {lifetime[:9]}h for hours.",
            )
        token = await access.create_token(page.context, page.parse_form(NewToken, scope=scope))
        return token.client, token.token
    if kind != "operators":
        raise Problem("invalid_request", "Those are made by the people whom they belong to.")
    operator = await access.create_operator(page.context, page.parse_form(NewOperator, scope=scope, tools=tools))
    return operator.name, operator.link


async def _edit_client(page: PageRequest, name: str) -> None:
    """An emptied field leaves the client no tools, so that a slip cannot give it all of them."""
    tools = _typed_tools(page)
    change = ClientChange(tools=None if tools == ["*"] else tools, tool_search="tool_search" in page.form)
    await page.run_once(access.update_client, name, change)


def _typed_tools(page: PageRequest) -> list[str]:
    typed: str = page.form.get("tools", "")
    return typed.replace(",", " ").split()


async def _renew(page: PageRequest, kind: str, name: str) -> tuple[str, str]:
    """Returns whose secret it is, and the secret."""
    if kind == "clients":
        client = await access.rotate_client(page.context, name)
        return name, client.client_secret
    if kind == "operators":
        created = await access.create_link(page.context, name)
        return name, created.link
    raise Problem("invalid_request", "Only a client's secret or an operator's link can be renewed.")


def _kind(page: PageRequest) -> str:
    kind: str = page.path_params.get("kind", "clients")
    if kind not in _LIST:
        raise Problem("not_found", "There is no such page.")
    return kind


async def _render_list(page: PageRequest, problem: Problem | None = None) -> Response:
    """A form that failed comes back as it was typed."""
    kind = _kind(page)
    found = await _LIST[kind](page.context, page.parse_query(access.TokenQuery, limit=_PAGE_SIZE))
    own_scopes = {name: meaning for name, meaning in SCOPES.items() if name in page.context.principal.scopes}
    is_edit = page.form.get("intent") == "edit" if problem else False
    form = page.form if problem and not is_edit else Form()
    edit = page.form if is_edit else Form()
    names = await page.client_names(found.items) if kind in ("tokens", "consents") else {}
    return await page.render(
        "access.html", problem, kind=kind, names=names, page=found, grantable=own_scopes, form=form, edit=edit
    )
