"""Operators' consents in SQL, each with its code and its refresh tokens."""

from datetime import timedelta

import sqlalchemy as sa

from counterfoil.auth.operators import clients_behind
from counterfoil.auth.principal import Principal
from counterfoil.auth.scopes import format_scope
from counterfoil.auth.tokens import secret_digest
from counterfoil.ledger.changes import record_change
from counterfoil.storage import paging
from counterfoil.storage.tables import clients, grants, refresh_tokens, tokens
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin import access

CODE_LASTS = timedelta(minutes=5)
REFRESH_LASTS = timedelta(days=30)


def is_document_url(client_id: str) -> bool:
    return "://" in client_id


def create_grant(connection: sa.Connection, operator: Principal, client: str, code: str, terms: JsonObject) -> None:
    """`terms` holds the scope, audience, redirect_uri and code_challenge."""
    now = clock.now()
    grant_id, parties = clock.new_id("grant", now), {"client": client, "operator": operator.client}
    row = {"id": grant_id, "code_sha256": secret_digest(code), "expires_at": now + CODE_LASTS}
    connection.execute(grants.insert(), row | parties | terms)
    own = clients.c.id == client
    so_far = sa.select(clients.c.scope, clients.c.creators, clients.c.operator).where(own).with_for_update()
    scope, creators, first = connection.execute(so_far).one()
    kept = {
        "expires_at": None,
        "operator": None if is_document_url(client) else first or operator.client,
        "scope": format_scope(frozenset(f"{scope} {terms['scope']}".split())),
        # A client that consents through an operator of its own making has in effect created this one.
        "creators": list(dict.fromkeys([*clients_behind(connection, operator), *creators])),
    }
    connection.execute(clients.update().where(own), kept)
    after = {"client": client, **{name: terms[name] for name in ("scope", "audience", "redirect_uri")}}
    record_change(connection, operator.client, "grant.create", grant_id, after=after)


def find_by_code(connection: sa.Connection, code: str) -> JsonObject | None:
    """Finds a redeemed one too, so that a second use is noticed."""
    live = (grants.c.revoked_at.is_(None), grants.c.expires_at > clock.now())
    return paging.row(connection, grants.select().where(grants.c.code_sha256 == secret_digest(code), *live))


def redeem_code(connection: sa.Connection, grant_id: str) -> bool:
    unused = grants.update().where(grants.c.id == grant_id, grants.c.redeemed_at.is_(None))
    return bool(connection.execute(unused, {"redeemed_at": clock.now()}).rowcount)


def renew(connection: sa.Connection, grant_id: str, refresh_token: str | None) -> None:
    """Keeps the grant for as long as the tokens that have just been issued."""
    expires_at = clock.now() + REFRESH_LASTS
    connection.execute(grants.update().where(grants.c.id == grant_id), {"expires_at": expires_at})
    if refresh_token:
        row = {"sha256": secret_digest(refresh_token), "grant_id": grant_id, "expires_at": expires_at}
        connection.execute(refresh_tokens.insert(), row)


def find_by_refresh_token(connection: sa.Connection, token: str) -> JsonObject | None:
    """The grant, with the token's `sha256` and `rotated_at`."""
    query = sa.select(grants, refresh_tokens.c.sha256, refresh_tokens.c.rotated_at).join_from(refresh_tokens, grants)
    live = (grants.c.revoked_at.is_(None), refresh_tokens.c.expires_at > clock.now())
    return paging.row(connection, query.where(refresh_tokens.c.sha256 == secret_digest(token), *live))


def rotate(connection: sa.Connection, grant_id: str, sha256: str, grace: timedelta) -> bool:
    """Whether this use is allowed: the first, or one within `grace` of it, since clients refresh in parallel."""
    connection.execute(sa.select(grants.c.id).where(grants.c.id == grant_id).with_for_update())  # one use at a time
    now, first_use = clock.now(), refresh_tokens.c.rotated_at
    if used_at := connection.scalar(sa.select(first_use).where(refresh_tokens.c.sha256 == sha256)):
        return bool(used_at > now - grace)
    # Its siblings from a parallel refresh go with it, or each would start a line of its own.
    unused = refresh_tokens.update().where(refresh_tokens.c.grant_id == grant_id, first_use.is_(None))
    connection.execute(unused, {"rotated_at": now})
    return True


def revoke_grant(connection: sa.Connection, actor: str, grant_id: str, reason: str) -> None:
    revoked = {"revoked_at": clock.now()}
    live = grants.update().where(grants.c.id == grant_id, grants.c.revoked_at.is_(None))
    if connection.execute(live, revoked).rowcount:
        record_change(connection, actor, "grant.revoke", grant_id, {"revoked": False}, {"revoked": True, "why": reason})
    connection.execute(tokens.update().where(tokens.c.grant_id == grant_id, tokens.c.revoked_at.is_(None)), revoked)


def revoke_all_of(connection: sa.Connection, actor: str, operator: str) -> None:
    live = sa.select(grants.c.id).where(grants.c.operator == operator, grants.c.revoked_at.is_(None))
    for grant_id in connection.scalars(live).all():
        revoke_grant(connection, actor, grant_id, "operator_revoked")


def revoke_token(connection: sa.Connection, actor: str, token_id: str) -> JsonObject:
    """Ends its grant too, or the client would simply refresh."""
    token = access.revoke(connection, actor, tokens, token_id)
    if token["grant_id"]:
        revoke_grant(connection, actor, token["grant_id"], "token_revoked")
    return token
