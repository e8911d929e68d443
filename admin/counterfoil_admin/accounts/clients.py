"""The rules for clients, tokens and OAuth grants. Nobody can grant a scope or a tool that they lack."""

import re
import secrets
from datetime import timedelta
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema
from sqlalchemy import Connection

from counterfoil.auth.principal import ANONYMOUS, OWNER, Principal, format_scope, includes, parse_scope
from counterfoil.auth.store import clients_behind
from counterfoil.auth.tokens import secret_digest
from counterfoil.errors import Problem
from counterfoil.ledger.store import record_change
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil_admin.accounts import store

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")
_TOOL_GLOB = re.compile(r"[A-Za-z0-9_*?!\[\]-]{1,100}")
_RESERVED_NAMES = (OWNER.client, ANONYMOUS.client, "config", "gateway")  # the gateway's own actors in the change log
_TOOL_SEARCH_HELP = "Offer it search_tools and call_tool in place of its tools."
_CODE_LIFETIME = timedelta(minutes=5)
_REFRESH_TOKEN_LIFETIME = timedelta(days=30)

Scope = Annotated[str, AfterValidator(lambda text: format_scope(parse_scope(text)))]
_Duration = Annotated[
    timedelta, BeforeValidator(lambda value: clock.parse_duration(str(value))), WithJsonSchema({"type": "string"})
]


class NewClient(Input):
    name: str = Field(description="Becomes the client's id.")
    scope: Scope = Field(description="Separated by spaces.")
    tools: list[str] | None = Field(
        default=None, description="Globs over tool names. By default, those of the token that creates it."
    )
    tool_search: bool = Field(default=False, description=_TOOL_SEARCH_HELP)


class ClientChange(Input):
    """A field that is left out stays as it is."""

    tools: list[str] | None = Field(default=None, description='Globs over tool names. ["*"] is all, and [] is none.')
    tool_search: bool | None = Field(default=None, description=_TOOL_SEARCH_HELP)


class NewToken(Input):
    scope: Scope
    client: str | None = Field(default=None, description="Created if it is new or unnamed.")
    ttl: _Duration = Field(default_factory=lambda: timedelta(days=30), description="Such as 12h; 30d by default.")


# Clients and tokens that an admin makes


def create_client(connection: Connection, granter: Principal, wanted: NewClient, secret: str) -> JsonObject:
    scopes = parse_scope(wanted.scope)
    client = _insert_client(
        connection, granter, wanted.name, scopes, wanted.tools, secret, tool_search=wanted.tool_search
    )
    return client | {"client_secret": secret}


def update_client(connection: Connection, granter: Principal, name: str, change: ClientChange) -> JsonObject:
    """Whoever may revoke a client may take tools from it. To add one is to grant it, with the client's scopes."""
    client = store.find(connection, "client", name)
    if not client:
        raise Problem("not_found", "There is no client with that id. `counterfoil client list` shows them.")
    if client["revoked_at"]:
        raise Problem("revoked", f"The client {name} is revoked. Create one with another name.")
    if client["expires_at"]:  # until then it may register again, which replaces its row
        raise Problem("conflict", f"Nobody has consented to {name} yet. Edit it once someone has.")

    before = {"tools": client["tools"], "tool_search": bool(client["tool_search"])}
    after = before | change.model_dump(exclude_unset=True)
    after["tool_search"] = bool(after["tool_search"])
    _check_globs(after["tools"])
    wanted = ["*"] if after["tools"] is None else after["tools"]
    added = [pattern for pattern in wanted if not includes(before["tools"], pattern)]
    if added:
        check_may_grant(granter, frozenset(client["scope"].split()), added)

    if after != before:
        store.update(connection, "client", name, **after)
        record_change(connection, granter.client, "client.update", name, before, after)
    return client | after


def rotate_secret(connection: Connection, granter: Principal, name: str, secret: str) -> JsonObject:
    """Tokens that the old secret fetched go on working until they expire or are revoked."""
    client = _find_own_client(connection, granter, name)
    check_may_grant(granter, parse_scope(client["scope"]), client["tools"])
    store.update(connection, "client", name, secret_sha256=secret_digest(secret))
    record_change(connection, granter.client, "client.rotate", name)
    return client | {"client_secret": secret}


def create_token(connection: Connection, granter: Principal, wanted: NewToken, token: str) -> JsonObject:
    scopes = parse_scope(wanted.scope)
    name = wanted.client
    if name is None:
        name = f"client-{secrets.token_hex(4)}"
    if wanted.client is None or not store.find(connection, "client", name):
        _insert_client(connection, granter, name, scopes, tools=None, secret=None)
    client = _find_own_client(connection, granter, name)
    check_may_grant(granter, scopes, client["tools"])

    client_scopes = parse_scope(client["scope"])
    extra_scopes = scopes - client_scopes
    if extra_scopes and client["secret_sha256"]:
        raise Problem("invalid_scope", f"{name} may not have {format_scope(extra_scopes)}; it has {client['scope']}.")
    if extra_scopes:  # a client with no secret is only a name for its tokens, so its scope is the sum of theirs
        store.update(connection, "client", name, scope=format_scope(scopes | client_scopes))

    row = store.insert_token(connection, token, name, scopes, wanted.ttl)
    after = {"client": name, "scope": row["scope"], "expires_at": row["expires_at"].isoformat()}
    record_change(connection, granter.client, "token.create", row["id"], after=after)
    return row | {"token": token}


def revoke_client(connection: Connection, actor: str, name: str) -> JsonObject:
    client = revoke(connection, actor, "client", name)
    store.update(connection, "client", name, expires_at=None)  # or an unused registration would be purged
    store.revoke_tokens_of_client(connection, name)
    return client


def revoke_token(connection: Connection, actor: str, token_id: str) -> JsonObject:
    """Revokes its grant too, or the client would simply refresh."""
    token = revoke(connection, actor, "token", token_id)
    if token["grant_id"]:
        revoke_grant(connection, actor, token["grant_id"], "token_revoked")
    return token


def _insert_client(
    connection: Connection,
    granter: Principal,
    name: str,
    scopes: frozenset[str],
    tools: list[str] | None,
    secret: str | None,
    *,
    tool_search: bool = False,
) -> JsonObject:
    row = new_account_row(connection, granter, name, scopes, tools)
    row["secret_sha256"] = secret_digest(secret) if secret else None
    row["tool_search"] = tool_search
    store.insert(connection, "client", row)
    after = {"scope": row["scope"], "tools": row["tools"]}
    if tool_search:
        after["tool_search"] = True
    record_change(connection, granter.client, "client.create", name, after=after)
    return row


def _find_own_client(connection: Connection, granter: Principal, name: str) -> JsonObject:
    """A credential lets its holder act as the client, so only the client itself or a creator may have one made."""
    client = store.find(connection, "client", name)
    if not client:
        raise Problem("not_found", "There is no client with that id. `counterfoil client list` shows them.")
    if client["registration"]:
        raise Problem("forbidden", f"{name} registered itself, so it gets tokens only by an operator's consent.")
    if granter.client not in (name, *client["creators"]):
        raise Problem("forbidden", f"{granter.client} did not create {name}, so it cannot have its credentials.")
    if client["revoked_at"]:
        raise Problem("revoked", f"The client {name} is revoked. Create one with another name.")
    return client


# OAuth grants, by which a client that registered itself gets tokens


def is_document_url(client_id: str) -> bool:
    """Whether the id is the URL of a Client ID Metadata Document. Every user of that application shares such an id."""
    return "://" in client_id


def create_grant(connection: Connection, operator: Principal, client_id: str, code: str, terms: JsonObject) -> None:
    """Records an operator's consent. `terms` holds the scope, audience, redirect_uri and code_challenge."""
    now = clock.now()
    grant = {
        "id": clock.new_id("grant", now),
        "client": client_id,
        "operator": operator.client,
        "code_sha256": secret_digest(code),
        "expires_at": now + _CODE_LIFETIME,
        **terms,
    }
    store.insert(connection, "grant", grant)

    client = store.lock_client(connection, client_id)
    first_operator = client["operator"] or operator.client
    scopes = frozenset(client["scope"].split()) | frozenset(terms["scope"].split())
    # A client that consents through an operator of its own making has in effect created this client.
    creators = [*clients_behind(connection, operator), *client["creators"]]
    store.update(
        connection,
        "client",
        client_id,
        expires_at=None,
        operator=None if is_document_url(client_id) else first_operator,
        scope=format_scope(scopes),
        creators=list(dict.fromkeys(creators)),
    )
    after = {name: grant[name] for name in ("client", "scope", "audience", "redirect_uri")}
    record_change(connection, operator.client, "grant.create", grant["id"], after=after)


def extend_grant(connection: Connection, grant_id: str, refresh_token: str | None) -> None:
    """Keeps a grant for as long as the tokens that have just been issued from it."""
    expires_at = clock.now() + _REFRESH_TOKEN_LIFETIME
    store.update(connection, "grant", grant_id, expires_at=expires_at)
    if refresh_token:
        store.insert_refresh_token(connection, refresh_token, grant_id, expires_at)


def revoke_grant(connection: Connection, actor: str, grant_id: str, reason: str) -> None:
    if store.mark_revoked(connection, "grant", grant_id):
        after = {"revoked": True, "why": reason}
        record_change(connection, actor, "grant.revoke", grant_id, {"revoked": False}, after)
    store.revoke_tokens_of_grant(connection, grant_id)


# Rules that operators share


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name) or name in _RESERVED_NAMES:
        raise Problem(
            "invalid_request",
            f"{name[:80]!a} cannot name a client or an operator. Use up to 64 letters, digits and . _ @ -, "
            f"starting with a letter or digit, and none of {', '.join(_RESERVED_NAMES)}.",
        )


def new_account_row(
    connection: Connection, granter: Principal, name: str, scopes: frozenset[str], tools: list[str] | None
) -> JsonObject:
    """Checks a new client or operator, and returns the columns that the two have in common."""
    check_name(name)
    _check_globs(tools)
    # Both kinds appear as actors in the change log, so they share one set of names.
    if store.find(connection, "client", name):
        raise Problem("already_exists", f"There is already a client called {name}. Choose another name.")
    if store.find(connection, "operator", name):
        raise Problem("already_exists", f"There is already an operator called {name}. Choose another name.")
    if tools is None and granter.tools is not None:
        tools = list(granter.tools)
    check_may_grant(granter, scopes, tools)
    return {
        "id": name,
        "scope": format_scope(scopes),
        "tools": tools,
        "creators": [granter.client, *granter.creators],
        "created_at": clock.now(),
        "revoked_at": None,
    }


def _check_globs(tools: list[str] | None) -> None:
    for pattern in tools or ():
        if not _TOOL_GLOB.fullmatch(pattern):
            raise Problem("invalid_request", f"{pattern[:80]!a} matches no tool name. Give one glob at a time: git_*")


def check_may_grant(granter: Principal, scopes: frozenset[str], tools: list[str] | None) -> None:
    """`tools` is a list of globs, or None for every tool."""
    lacking = scopes - granter.scopes
    if lacking:
        raise Problem("forbidden", f"You cannot grant {format_scope(lacking)}, because your own token lacks it.")
    patterns = ["*"] if tools is None else tools
    for pattern in patterns:
        if not granter.covers(pattern):
            raise Problem("forbidden", f"You cannot grant the tools {pattern}, because you may not use them all.")


def revoke(connection: Connection, actor: str, kind: store.Revocable, key: str) -> JsonObject:
    """Revokes one row and nothing that depends on it. Revoking it again changes nothing."""
    if store.mark_revoked(connection, kind, key):
        record_change(connection, actor, f"{kind}.revoke", key, {"revoked": False}, {"revoked": True})
    row = store.find(connection, kind, key)
    if not row:
        raise Problem("not_found", f"There is no {kind} with that id. `counterfoil {kind} list` shows them.")
    return row
