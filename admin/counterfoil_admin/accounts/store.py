"""The SQL for clients, tokens, operators, sessions, OAuth grants and throttles. Secrets are stored only as digests."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

import sqlalchemy as sa

from counterfoil.auth.principal import format_scope
from counterfoil.auth.tokens import secret_digest
from counterfoil.storage import paging
from counterfoil.storage.engine import upsert
from counterfoil.storage.tables import clients, grants, links, operators, refresh_tokens, sessions, throttles, tokens
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject

OAUTH_LOCKS = ["oauth"]
"""For the writes that anyone can cause, so that they hold up no call. An admin's revocation locks everything."""

Revocable = Literal["client", "token", "operator", "grant"]
SecretKind = Literal["client", "token", "link"]

_TABLES: dict[Revocable, sa.Table] = {"client": clients, "token": tokens, "operator": operators, "grant": grants}


def find(connection: sa.Connection, kind: Revocable, key: str) -> JsonObject | None:
    """Finds a revoked one too."""
    if not (key.isascii() and key.isprintable()):  # no id is like that, and a database may reject such text
        return None
    table = _TABLES[kind]
    return paging.row(connection, table.select().where(table.c.id == key))


def insert(connection: sa.Connection, kind: Revocable, row: JsonObject) -> None:
    connection.execute(_TABLES[kind].insert(), row)


def update(connection: sa.Connection, kind: Revocable, key: str, **values: object) -> None:
    table = _TABLES[kind]
    connection.execute(table.update().where(table.c.id == key), values)


def mark_revoked(connection: sa.Connection, kind: Revocable, key: str) -> bool:
    """False if it was revoked already, or does not exist. The row stays, so a name in old traces is never reused."""
    table = _TABLES[kind]
    unrevoked = table.update().where(table.c.id == key, table.c.revoked_at.is_(None))
    return bool(connection.execute(unrevoked, {"revoked_at": clock.now()}).rowcount)


def find_secret_holder(connection: sa.Connection, kind: SecretKind, secret: str) -> str | None:
    """The client or operator for whom a secret still works."""
    digest = secret_digest(secret)
    now = clock.now()
    queries = {
        "client": sa.select(clients.c.id).where(clients.c.secret_sha256 == digest, clients.c.revoked_at.is_(None)),
        "token": sa.select(tokens.c.client).where(
            tokens.c.sha256 == digest, tokens.c.revoked_at.is_(None), tokens.c.expires_at > now
        ),
        "link": sa.select(links.c.operator).where(links.c.sha256 == digest, links.c.expires_at > now),
    }
    holder: str | None = connection.scalar(queries[kind])
    return holder


# Clients and tokens


def lock_client(connection: sa.Connection, client: str) -> JsonObject:
    """Reads a client that exists, and locks it until the transaction ends."""
    [row] = paging.rows(connection, clients.select().where(clients.c.id == client).with_for_update())
    return row


def save_registered_client(connection: sa.Connection, row: JsonObject) -> None:
    """If the client already has an operator's consent, only its `registration` is replaced."""
    never_approved = clients.c.expires_at.is_not(None)
    connection.execute(clients.delete().where(clients.c.id == row["id"], never_approved))
    connection.execute(upsert(connection, clients, "registration"), row)


def insert_token(
    connection: sa.Connection,
    token: str,
    client: str,
    scopes: frozenset[str],
    lifetime: timedelta,
    audience: str = "",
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


def find_token_by_secret(connection: sa.Connection, token: str) -> JsonObject | None:
    return paging.row(connection, tokens.select().where(tokens.c.sha256 == secret_digest(token)))


def revoke_tokens_of_client(connection: sa.Connection, client: str) -> None:
    _revoke_tokens(connection, tokens.c.client == client)


def revoke_tokens_of_grant(connection: sa.Connection, grant_id: str) -> None:
    _revoke_tokens(connection, tokens.c.grant_id == grant_id)


def _revoke_tokens(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> None:
    connection.execute(tokens.update().where(condition, tokens.c.revoked_at.is_(None)), {"revoked_at": clock.now()})


# Operators' sign-in links and browser sessions


def insert_link(connection: sa.Connection, secret: str, operator: str, expires_at: datetime) -> None:
    row = {"sha256": secret_digest(secret), "operator": operator, "expires_at": expires_at}
    connection.execute(links.insert(), row)


def use_link(connection: sa.Connection, secret: str) -> str | None:
    """Deletes a link and returns its operator. Of several requests that race, only one gets the name."""
    deletion = links.delete().where(links.c.sha256 == secret_digest(secret), links.c.expires_at > clock.now())
    operator: str | None = connection.scalar(deletion.returning(links.c.operator))
    return operator


def insert_session(connection: sa.Connection, secret: str, operator: str, expires_at: datetime) -> None:
    row = {"sha256": secret_digest(secret), "operator": operator, "expires_at": expires_at}
    connection.execute(sessions.insert(), row)


def find_session_operator(connection: sa.Connection, secret: str) -> str | None:
    query = sa.select(sessions.c.operator).where(
        sessions.c.sha256 == secret_digest(secret), sessions.c.expires_at > clock.now()
    )
    operator: str | None = connection.scalar(query)
    return operator


def find_session_end(connection: sa.Connection, secret: str) -> datetime | None:
    query = sa.select(sessions.c.expires_at).where(sessions.c.sha256 == secret_digest(secret))
    expires_at: datetime | None = connection.scalar(query)
    return expires_at


def delete_session(connection: sa.Connection, secret: str) -> None:
    connection.execute(sessions.delete().where(sessions.c.sha256 == secret_digest(secret)))


def delete_sessions_and_links(connection: sa.Connection, operator: str, kept_session: str = "") -> None:
    is_kept = sessions.c.sha256 == secret_digest(kept_session)
    connection.execute(sessions.delete().where(sessions.c.operator == operator, ~is_kept))
    connection.execute(links.delete().where(links.c.operator == operator))


# OAuth grants. A grant is one consent by an operator, with its authorization code and its refresh tokens.


def find_grant_by_code(connection: sa.Connection, code: str) -> JsonObject | None:
    """Finds a redeemed one too, so that a second use of its code is noticed."""
    query = grants.select().where(
        grants.c.code_sha256 == secret_digest(code), grants.c.revoked_at.is_(None), grants.c.expires_at > clock.now()
    )
    return paging.row(connection, query)


def find_grant_by_refresh_token(connection: sa.Connection, token: str) -> JsonObject | None:
    """The grant, with the token's `sha256` and `rotated_at`."""
    query = (
        sa.select(grants, refresh_tokens.c.sha256, refresh_tokens.c.rotated_at)
        .join_from(refresh_tokens, grants)
        .where(
            refresh_tokens.c.sha256 == secret_digest(token),
            refresh_tokens.c.expires_at > clock.now(),
            grants.c.revoked_at.is_(None),
        )
    )
    return paging.row(connection, query)


def unrevoked_grants_of(connection: sa.Connection, operator: str) -> list[str]:
    query = sa.select(grants.c.id).where(grants.c.operator == operator, grants.c.revoked_at.is_(None))
    return list(connection.scalars(query))


def redeem_code(connection: sa.Connection, grant_id: str) -> bool:
    """False if it was redeemed before."""
    unredeemed = grants.update().where(grants.c.id == grant_id, grants.c.redeemed_at.is_(None))
    return bool(connection.execute(unredeemed, {"redeemed_at": clock.now()}).rowcount)


def insert_refresh_token(connection: sa.Connection, token: str, grant_id: str, expires_at: datetime) -> None:
    row = {"sha256": secret_digest(token), "grant_id": grant_id, "expires_at": expires_at}
    connection.execute(refresh_tokens.insert(), row)


def use_refresh_token(connection: sa.Connection, grant_id: str, sha256: str) -> datetime | None:
    """Marks a refresh token as used. Returns when it was first used, or None if this is the first time."""
    connection.execute(sa.select(grants.c.id).where(grants.c.id == grant_id).with_for_update())  # one use at a time
    rotated_at = refresh_tokens.c.rotated_at
    first_used_at: datetime | None = connection.scalar(sa.select(rotated_at).where(refresh_tokens.c.sha256 == sha256))
    if first_used_at:
        return first_used_at
    # Parallel refreshes leave a grant with several unused tokens. All are retired, or each would start its own chain.
    unused = refresh_tokens.update().where(refresh_tokens.c.grant_id == grant_id, rotated_at.is_(None))
    connection.execute(unused, {"rotated_at": clock.now()})
    return None


# Throttles


@dataclass(frozen=True)
class Throttle:
    """At most `limit` attempts in each `window`. The count is in the database, so every node shares it."""

    key: str
    limit: int
    window: timedelta


def count_attempt(connection: sa.Connection, *applicable: Throttle) -> int:
    """Counts an attempt against each throttle, until one is full. Returns the seconds to wait, or 0 to go ahead."""
    now = clock.now()
    for throttle in applicable:
        has_key = throttles.c.key == throttle.key
        connection.execute(throttles.delete().where(has_key, throttles.c.expires_at <= now))
        new_window = {"key": throttle.key, "attempts": 0, "expires_at": now + throttle.window}
        connection.execute(upsert(connection, throttles, "key"), new_window)  # leaves an existing row as it is
        unless_full = throttles.update().where(has_key, throttles.c.attempts < throttle.limit)
        is_counted = connection.execute(unless_full.values(attempts=throttles.c.attempts + 1)).rowcount
        if not is_counted:
            window_ends_at = connection.scalar(sa.select(throttles.c.expires_at).where(has_key)) or now
            return max(1, math.ceil((window_ends_at - now).total_seconds()))
    return 0


def is_throttle_full(connection: sa.Connection, throttle: Throttle) -> bool:
    is_full = sa.exists().where(
        throttles.c.key == throttle.key, throttles.c.attempts >= throttle.limit, throttles.c.expires_at > clock.now()
    )
    return bool(connection.scalar(sa.select(is_full)))


def reset_throttle(connection: sa.Connection, throttle: Throttle) -> None:
    connection.execute(throttles.delete().where(throttles.c.key == throttle.key))
