"""Operators and their sign-in links in SQL."""

from datetime import timedelta

import sqlalchemy as sa

from counterfoil.auth.principal import OWNER, Principal
from counterfoil.auth.scopes import parse_scope
from counterfoil.auth.tokens import new_secret, secret_digest
from counterfoil.errors import Problem
from counterfoil.ledger.changes import record_change
from counterfoil.storage.tables import links, operators, sessions
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin import access, grants

LINK_PATH = "/console/link"
LINK_LASTS = timedelta(minutes=15)


def create_operator(
    connection: sa.Connection,
    granter: Principal,
    name: str,
    scopes: frozenset[str],
    tools: list[str] | None = None,
    password_hash: str | None = None,
) -> JsonObject:
    row = access.new_holder(connection, granter, name, scopes, tools) | {"password_hash": password_hash}
    connection.execute(operators.insert(), row)
    after = {"scope": row["scope"], "tools": row["tools"]}
    record_change(connection, granter.client, "operator.create", name, after=after)
    return row


def set_password(connection: sa.Connection, granter: Principal, name: str, password_hash: str) -> JsonObject:
    """Signs the operator out everywhere, since the old password may be known."""
    operator = _own_operator(connection, granter, name)
    connection.execute(operators.update().where(operators.c.id == name), {"password_hash": password_hash})
    _sign_out(connection, name)
    record_change(connection, granter.client, "operator.password", name)
    return operator


def revoke_operator(connection: sa.Connection, actor: str, name: str) -> JsonObject:
    operator = access.revoke(connection, actor, operators, name)
    _sign_out(connection, name)
    grants.revoke_all_of(connection, actor, name)
    return operator


def create_link(
    connection: sa.Connection, granter: Principal, name: str, base_url: str, secret: str | None = None
) -> JsonObject:
    if (granter, name) != (OWNER, OWNER.client):
        _own_operator(connection, granter, name)
    secret = secret or new_secret("link")
    expires_at = clock.now() + LINK_LASTS
    connection.execute(links.insert(), {"sha256": secret_digest(secret), "operator": name, "expires_at": expires_at})
    record_change(connection, granter.client, "operator.link", name)
    return {"name": name, "link": link_url(base_url, secret), "expires_at": expires_at}


def link_url(base_url: str, secret: str) -> str:
    return f"{base_url}{LINK_PATH}/{secret}"


def use_link(connection: sa.Connection, secret: str) -> str | None:
    """The operator whom it signs in. Of any number who race, one gets the name."""
    live = links.delete().where(links.c.sha256 == secret_digest(secret), links.c.expires_at > clock.now())
    name: str | None = connection.scalar(live.returning(links.c.operator))
    return name


def password_hash_of(connection: sa.Connection, name: str) -> str | None:
    operator = access.find_named(connection, operators, name)
    return operator["password_hash"] if operator and not operator["revoked_at"] else None


def _sign_out(connection: sa.Connection, name: str) -> None:
    for table in (sessions, links):
        connection.execute(table.delete().where(table.c.operator == name))


def _own_operator(connection: sa.Connection, granter: Principal, name: str) -> JsonObject:
    """Whoever holds a link or a password is that operator, so these are granted like a client's credentials."""
    if not (operator := access.find_named(connection, operators, name)):
        raise Problem("not_found", "There is no operator with that name. `counterfoil operator list` shows them.")
    if granter.client not in (name, *operator["creators"]):
        raise Problem("forbidden", f"{granter.client} did not create {name}, so it cannot sign in as them.")
    if operator["revoked_at"]:
        raise Problem("revoked", f"The operator {name} is revoked. Create one with another name.")
    access.check_grant(granter, parse_scope(operator["scope"]), operator["tools"])
    return operator
