"""Clients and tokens in SQL. Nobody grants a scope or a tool that they lack."""

import re
import secrets
from datetime import timedelta

import sqlalchemy as sa

from counterfoil.auth.principal import ANONYMOUS, OWNER, Principal
from counterfoil.auth.scopes import format_scope, parse_scope
from counterfoil.auth.tokens import new_client_secret, new_token, secret_digest
from counterfoil.errors import Problem
from counterfoil.ledger.changes import record_change
from counterfoil.storage import paging
from counterfoil.storage.tables import clients, operators, tokens
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")
_GLOB = re.compile(r"[A-Za-z0-9_*?!\[\]-]{1,100}")
_RESERVED = (OWNER.client, ANONYMOUS.client, "config", "gateway")  # actors that no client may pass for


def find_client(connection: sa.Connection, name: str) -> JsonObject | None:
    return find_named(connection, clients, name)


def find_named(connection: sa.Connection, table: sa.Table, name: str) -> JsonObject | None:
    is_storable = name.isascii() and name.isprintable()
    return paging.row(connection, table.select().where(table.c.id == name)) if is_storable else None


def create_client(
    connection: sa.Connection,
    granter: Principal,
    name: str,
    scope: str,
    tools: list[str] | None,
    secret: str | None = None,
) -> JsonObject:
    secret = secret or new_client_secret()
    client = _insert_client(connection, granter, name, parse_scope(scope), tools, secret_digest(secret))
    return client | {"client_secret": secret}


def rotate_secret(connection: sa.Connection, granter: Principal, name: str, secret: str) -> JsonObject:
    """Tokens that the old secret fetched go on until they expire or are revoked."""
    client = _own_client(connection, granter, name)
    check_grant(granter, parse_scope(client["scope"]), client["tools"])
    connection.execute(clients.update().where(clients.c.id == name), {"secret_sha256": secret_digest(secret)})
    record_change(connection, granter.client, "client.rotate", name)
    return client | {"client_secret": secret}


def create_token(
    connection: sa.Connection,
    granter: Principal,
    name: str | None,
    scope: str,
    lifetime: timedelta,
    token: str | None = None,
) -> JsonObject:
    scopes = parse_scope(scope)
    if name is None or not find_client(connection, name):
        name = f"client-{secrets.token_hex(4)}" if name is None else name
        _insert_client(connection, granter, name, scopes, None, None)
    client = _own_client(connection, granter, name)
    check_grant(granter, scopes, client["tools"])
    if beyond := scopes - parse_scope(client["scope"]):
        if client["secret_sha256"]:
            raise Problem("invalid_scope", f"{name} may not have {format_scope(beyond)}; it has {client['scope']}.")
        # A client with no secret is only a name for its tokens, so its scope is the sum of theirs.
        widened = format_scope(scopes | parse_scope(client["scope"]))
        connection.execute(clients.update().where(clients.c.id == name), {"scope": widened})
    token = token or new_token()
    row = store_token(connection, token, name, scopes, "", lifetime)
    after = {"client": name, "scope": row["scope"], "expires_at": row["expires_at"].isoformat()}
    record_change(connection, granter.client, "token.create", row["id"], after=after)
    return row | {"token": token}


def store_token(
    connection: sa.Connection,
    token: str,
    client: str,
    scopes: frozenset[str],
    audience: str,
    lifetime: timedelta,
    grant_id: str | None = None,
) -> JsonObject:
    now = clock.now()
    row = {
        "id": clock.new_id("token", now),
        "sha256": secret_digest(token),
        "client": client,
        "scope": format_scope(scopes),
        "audience": audience,
        "created_at": now,
        "expires_at": now + lifetime,
        "revoked_at": None,
        "grant_id": grant_id,
    }
    connection.execute(tokens.insert(), row)
    return row


def revoke(connection: sa.Connection, actor: str, table: sa.Table, key: str) -> JsonObject:
    """The row stays, so that a name in old traces never means someone else."""
    kind = table.name.removesuffix("s")
    live = table.update().where(table.c.id == key, table.c.revoked_at.is_(None))
    if connection.execute(live, {"revoked_at": clock.now()}).rowcount:
        record_change(connection, actor, f"{kind}.revoke", key, {"revoked": False}, {"revoked": True})
        if table is clients:
            connection.execute(clients.update().where(clients.c.id == key), {"expires_at": None})
            connection.execute(
                tokens.update().where(tokens.c.client == key, tokens.c.revoked_at.is_(None)),
                {"revoked_at": clock.now()},
            )
    if not (row := paging.row(connection, table.select().where(table.c.id == key))):
        raise Problem("not_found", f"There is no {kind} with that id. `counterfoil {kind} list` shows them.")
    return row


def new_holder(
    connection: sa.Connection, granter: Principal, name: str, scopes: frozenset[str], tools: list[str] | None
) -> JsonObject:
    """The columns that a new client and a new operator have in common, once all has been checked."""
    if not _NAME.fullmatch(name) or name in _RESERVED:
        raise Problem(
            "invalid_request",
            f"{name[:80]!a} cannot name a client or an operator. Use up to 64 letters, digits and . _ @ -, "
            f"starting with a letter or digit, and none of {', '.join(_RESERVED)}.",
        )
    for pattern in tools or ():
        if not _GLOB.fullmatch(pattern):
            raise Problem("invalid_request", f"{pattern[:80]!a} matches no tool name. Give one glob at a time: git_*")
    for kind, table in (("a client", clients), ("an operator", operators)):  # an actor's name must mean one thing
        if find_named(connection, table, name):
            raise Problem("already_exists", f"There is already {kind} called {name}. Choose another name.")
    if tools is None and granter.tools is not None:
        tools = list(granter.tools)
    check_grant(granter, scopes, tools)
    return {
        "id": name,
        "scope": format_scope(scopes),
        "tools": tools,
        "creators": [granter.client, *granter.creators],
        "created_at": clock.now(),
        "revoked_at": None,
    }


def _insert_client(
    connection: sa.Connection,
    granter: Principal,
    name: str,
    scopes: frozenset[str],
    tools: list[str] | None,
    secret_sha256: str | None,
) -> JsonObject:
    row = new_holder(connection, granter, name, scopes, tools) | {"secret_sha256": secret_sha256}
    connection.execute(clients.insert(), row)
    after = {"scope": row["scope"], "tools": row["tools"]}
    record_change(connection, granter.client, "client.create", name, after=after)
    return row


def _own_client(connection: sa.Connection, granter: Principal, name: str) -> JsonObject:
    """A credential lets its holder act as the client, so only the client itself or a creator may have one made."""
    if not (client := find_client(connection, name)):
        raise Problem("not_found", "There is no client with that id. `counterfoil client list` shows them.")
    if client["registration"]:
        raise Problem("forbidden", f"{name} registered itself, so it gets tokens only by an operator's consent.")
    if granter.client not in (name, *client["creators"]):
        raise Problem("forbidden", f"{granter.client} did not create {name}, so it cannot have its credentials.")
    if client["revoked_at"]:
        raise Problem("revoked", f"The client {name} is revoked. Create one with another name.")
    return client


def check_grant(granter: Principal, scopes: frozenset[str], tools: list[str] | None) -> None:
    if lacking := scopes - granter.scopes:
        raise Problem("forbidden", f"You cannot grant {format_scope(lacking)}, because your own token lacks it.")
    for pattern in ["*"] if tools is None else tools:
        if not granter.covers(pattern):
            raise Problem("forbidden", f"You cannot grant the tools {pattern}, because you may not use them all.")
