"""Finds out from the database whom a token or an operator's name stands for."""

from collections.abc import Collection
from dataclasses import replace
from datetime import datetime

import sqlalchemy as sa

from counterfoil.auth.principal import OWNER, Principal
from counterfoil.storage import paging
from counterfoil.storage.tables import clients, grants, operators, tokens
from counterfoil.util.jsontext import JsonObject


def find_token(connection: sa.Connection, digest: str) -> tuple[Principal, datetime] | None:
    """Whom a token stands for, and when it expires. None if it is unknown, or anything behind it is revoked."""
    query = (
        sa.select(tokens, clients.c.tools, clients.c.tool_search, clients.c.creators, clients.c.operator)
        .join_from(tokens, clients)
        .where(tokens.c.sha256 == digest, tokens.c.revoked_at.is_(None), clients.c.revoked_at.is_(None))
    )
    token = paging.row(connection, query)
    if not token:
        return None
    client = replace(
        _principal(token["client"], token), audience=token["audience"], tool_search=bool(token["tool_search"])
    )
    if token["grant_id"] is None:
        return client, token["expires_at"]

    # The token comes from an operator's consent, so the client acts with no more than that operator's rights.
    operator = _find_consenting_operator(connection, token["grant_id"])
    if not operator:
        return None
    name = client.client
    if operator.client != token["operator"]:  # Only the first operator to consent acts under the client's bare id.
        name = f"{client.client}#{operator.client}"
    on_behalf = replace(
        client,
        client=name,
        scopes=client.scopes & operator.scopes,
        operators_tools=operator.tools,
        creators=(operator.client, *operator.creators),
        operator=operator.client,
    )
    return on_behalf.with_settings(client.tools, client.tool_search), token["expires_at"]


def find_tool_settings(connection: sa.Connection, client_ids: Collection[str]) -> dict[str, JsonObject]:
    """The `tools` and `tool_search` of each of these clients that is stored, and can be read."""
    query = sa.select(clients.c.id, clients.c.tools, clients.c.tool_search).where(clients.c.id.in_(client_ids))
    rows = paging.salvaged_rows(connection, query, clients.c.id)
    return {row["id"]: row for row in rows if not row.get(paging.UNREADABLE)}


def find_operator(connection: sa.Connection, name: str) -> Principal | None:
    """None if there is no such operator, or they are revoked. The home's owner counts as one."""
    if name == OWNER.client:
        return OWNER
    query = operators.select().where(operators.c.id == name, operators.c.revoked_at.is_(None))
    row = paging.row(connection, query)
    if not row:
        return None
    return replace(_principal(name, row), operator=name)


def clients_behind(connection: sa.Connection, principal: Principal) -> list[str]:
    """The clients among an operator's creators. Each of them can get a sign-in link, and so act as that operator."""
    if principal.operator is None:
        return []
    creating_operators = sa.select(operators.c.id).where(operators.c.id.in_(principal.creators))
    people = {OWNER.client, *connection.scalars(creating_operators)}
    return [name for name in principal.creators if name not in people]


def _find_consenting_operator(connection: sa.Connection, grant_id: str) -> Principal | None:
    query = sa.select(grants.c.operator).where(grants.c.id == grant_id, grants.c.revoked_at.is_(None))
    name = connection.scalar(query)
    if not name:
        return None
    return find_operator(connection, name)


def _principal(name: str, row: JsonObject) -> Principal:
    tools = None if row["tools"] is None else tuple(row["tools"])
    return Principal(name, frozenset(row["scope"].split()), tools, creators=tuple(row["creators"]))
