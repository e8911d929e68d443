"""Managing clients, tokens and signing keys."""

from datetime import datetime, timedelta
from typing import Annotated

import sqlalchemy as sa
from pydantic import Field, WithJsonSchema

from counterfoil.config.model import Duration
from counterfoil.ledger.changes import record_change
from counterfoil.storage import keyring
from counterfoil.storage.tables import clients, tokens
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil_admin import access, crew, grants
from counterfoil_admin.operations.base import Context, Label, View, needs
from counterfoil_admin.operations.pages import Page, Paging, page_from, page_of
from counterfoil_admin.operations.stored import RowProblem, StoredView
from counterfoil_admin.operations.submissions import issue


class NewClient(Input):
    name: str
    """Becomes the client's id."""
    scope: str
    """Separated by spaces."""
    tools: list[str] | None = None
    """Globs over tool names. By default, those of the token that creates it."""


class NewToken(Input):
    scope: str
    client: str | None = None
    """Created if it is new or unnamed."""
    ttl: Annotated[Duration, WithJsonSchema({"type": "string"})] = Field(default_factory=lambda: timedelta(days=30))
    """Such as 12h; 30d by default."""


class TokenQuery(Paging):
    client: Label | None = None


class ClientView(StoredView):
    client_id: str = Field(validation_alias="id")
    scope: str
    tools: list[str] | None
    creators: list[str]
    registration: JsonObject | None = None
    """What a client that registered itself says about itself. Nobody has checked it."""
    created_at: datetime | None
    revoked_at: datetime | None
    problem: RowProblem = None


class ClientSecretView(ClientView):
    client_secret: str
    """Shown only here."""


class TokenView(StoredView):
    id: str
    client: str
    scope: str
    audience: str
    grant_id: str | None
    """The consent that it comes from, if any."""
    created_at: datetime | None
    expires_at: datetime | None
    revoked_at: datetime | None
    problem: RowProblem = None


class TokenSecretView(TokenView):
    token: str
    """Shown only here."""


class KeyView(View):
    kid: str
    created_at: datetime
    retired_at: datetime | None


@needs("access:write")
async def list_clients(context: Context, query: Paging) -> Page[ClientView]:
    """List clients."""
    return await page_from(context, ClientView, clients.select(), query, descending=False)


@needs("access:write")
async def create_client(context: Context, body: NewClient) -> ClientSecretView:
    """Create a client for the client-credentials grant."""

    def create(connection: sa.Connection, secret: str) -> JsonObject:
        return access.create_client(connection, context.principal, body.name, body.scope, body.tools, secret)

    return ClientSecretView.model_validate(await issue(context, "client", create))


@needs("access:write")
async def rotate_client(context: Context, client_id: str) -> ClientSecretView:
    """Replace a client's secret."""

    def rotate(connection: sa.Connection, secret: str) -> JsonObject:
        return access.rotate_secret(connection, context.principal, client_id, secret)

    return ClientSecretView.model_validate(await issue(context, "client", rotate))


@needs("access:write")
async def revoke_client(context: Context, client_id: str) -> ClientView:
    """Revoke a client and all its tokens. Its calls that wait for approval expire."""
    row = await context.node.database.write(lambda c: access.revoke(c, context.actor, clients, client_id))
    await context.forget_tokens()
    await context.node.decisions.expire()
    return ClientView.model_validate(row)


@needs("access:write")
async def list_tokens(context: Context, query: TokenQuery) -> Page[TokenView]:
    """List tokens, newest first."""
    select = tokens.select().where(tokens.c.client == query.client) if query.client else tokens.select()
    return await page_from(context, TokenView, select, query)


@needs("access:write")
async def create_token(context: Context, body: NewToken) -> TokenSecretView:
    """Create a bearer token."""

    def create(connection: sa.Connection, token: str) -> JsonObject:
        return access.create_token(connection, context.principal, body.client, body.scope, body.ttl, token)

    return TokenSecretView.model_validate(await issue(context, "token", create))


@needs("access:write")
async def revoke_token(context: Context, token_id: str) -> TokenView:
    """Revoke a token, and the consent that it comes from, so that it cannot be refreshed."""
    row = await context.node.database.write(lambda c: grants.revoke_token(c, context.actor, token_id))
    await context.forget_tokens()
    return TokenView.model_validate(row)


@needs("access:write")
async def list_keys(context: Context, query: Paging) -> Page[KeyView]:
    """List signing keys, oldest first."""
    return page_of({key["created_at"]: key for key in context.node.keys.describe()}, query, KeyView.model_validate)


@needs("access:write")
async def rotate_key(context: Context) -> KeyView:
    """Sign with a new key from now on. The old one stays in the JWKS, so its receipts still verify."""

    def rotate(connection: sa.Connection) -> None:
        old, new = keyring.rotate(connection)
        record_change(connection, context.actor, "key.rotate", new, {"kid": old}, {"kid": new})

    await context.node.database.write(rotate)
    await context.node.database.read(keyring.refresh)
    await crew.refresh_others()
    return KeyView.model_validate(context.node.keys.describe()[0])
