"""Operations on clients, tokens, operators and signing keys. The rules for granting access are in `accounts`."""

from collections.abc import Collection
from datetime import datetime
from functools import partial
from typing import Annotated

from pydantic import BeforeValidator, Field
from sqlalchemy import Connection

from counterfoil.auth.principal import split_actor
from counterfoil.errors import Problem
from counterfoil.ledger import revocation
from counterfoil.storage import keyring
from counterfoil.util import clock
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil_admin import peers
from counterfoil_admin.accounts import clients, operators
from counterfoil_admin.accounts.clients import ClientChange, NewClient, NewToken
from counterfoil_admin.accounts.operators import NewOperator
from counterfoil_admin.operations import store
from counterfoil_admin.operations.base import Context, Label, Search, operation
from counterfoil_admin.operations.submissions import issue_secret
from counterfoil_admin.operations.views import Page, Paging, RowProblem, StoredView, View, fetch_page, page_of


class AccessQuery(Paging):
    search: Search | None = Field(default=None, description="Words that must each be in its id, names or scopes.")


# Consents


class ConsentView(StoredView):
    """An operator's consent to an application, from which that gets its tokens."""

    id: str
    client: str
    registration: JsonObject | None = Field(description="What the application says about itself.")
    operator: str
    scope: str
    operator_tools: list[str] | None = Field(description="The operator's limit, which holds beside the client's own.")
    state: str = Field(description="`live`, `expired` or `revoked`.")
    redeemed_at: datetime | None = Field(description="When the application fetched its first token.")
    last_token_at: datetime | None
    expires_at: datetime | None = Field(description="Unless the application refreshes its token before then.")
    problem: RowProblem = None


@operation("access:write")
async def list_consents(context: Context, query: AccessQuery) -> Page[ConsentView]:
    """List operators' consents to applications, newest first."""
    return await fetch_page(context, ConsentView, partial(store.page_consents, search=query.search), query)


@operation("access:write")
async def revoke_consent(context: Context, consent_id: str) -> ConsentView:
    """End a consent, with its tokens. The application must ask again."""

    def revoke(connection: Connection) -> JsonObject | None:
        clients.revoke_grant(connection, context.actor, consent_id, "consent_revoked")
        return store.find_consent(connection, consent_id)

    row = await context.node.database.write(revoke)
    if not row:
        raise Problem("not_found", "There is no consent with that id.")
    await context.forget_cached_tokens()
    return ConsentView.model_validate(row)


# Clients


class ClientView(StoredView):
    client_id: str = Field(validation_alias="id")
    scope: str
    tools: list[str] | None
    tool_search: Annotated[bool, BeforeValidator(bool)]
    creators: list[str]
    registration: JsonObject | None = Field(
        default=None, description="What a client that registered itself says about itself. Nobody has checked it."
    )
    consents: list[ConsentView] = Field(
        default_factory=list, description="In a list: its live ones. Without any, a registered client can do nothing."
    )
    created_at: datetime | None
    revoked_at: datetime | None
    problem: RowProblem = None


class ClientSecretView(ClientView):
    client_secret: str = Field(description="Shown only here.")


@operation("access:write")
async def list_clients(context: Context, query: AccessQuery) -> Page[ClientView]:
    """List clients."""
    return await fetch_page(context, ClientView, partial(store.page_clients, search=query.search), query)


@operation("access:write", "traces:read", "calls:decide")
async def name_clients(context: Context, actors: Collection[str]) -> dict[str, str]:
    """Find what clients that registered themselves are called, by id. Nobody has checked these names."""
    client_ids = {split_actor(actor)[0] for actor in actors}
    return await context.node.database.read(partial(store.find_client_names, client_ids=client_ids))


@operation("access:write")
async def create_client(context: Context, body: NewClient) -> ClientSecretView:
    """Create a client for the client-credentials grant."""

    def create(connection: Connection, secret: str) -> JsonObject:
        return clients.create_client(connection, context.principal, body, secret)

    return ClientSecretView.model_validate(await issue_secret(context, "client", create))


@operation("access:write")
async def update_client(context: Context, client_id: str, body: ClientChange) -> ClientView:
    """Change which tools a client may use, and whether it searches for them. This holds for the tokens that it has."""
    update = partial(clients.update_client, granter=context.principal, name=client_id, change=body)
    row = await context.node.database.write(update)
    await context.forget_cached_tokens()
    await context.node.decisions.expire()
    return ClientView.model_validate(row)


@operation("access:write")
async def rotate_client(context: Context, client_id: str) -> ClientSecretView:
    """Replace a client's secret."""

    def rotate(connection: Connection, secret: str) -> JsonObject:
        return clients.rotate_secret(connection, context.principal, client_id, secret)

    return ClientSecretView.model_validate(await issue_secret(context, "client", rotate))


@operation("access:write")
async def revoke_client(context: Context, client_id: str) -> ClientView:
    """Revoke a client and all its tokens. Its calls that wait for approval expire."""
    row = await context.node.database.write(partial(clients.revoke_client, actor=context.actor, name=client_id))
    await context.forget_cached_tokens()
    await context.node.decisions.expire()
    return ClientView.model_validate(row)


# Tokens


class TokenQuery(AccessQuery):
    client: Label | None = None


class TokenView(StoredView):
    id: str
    client: str
    scope: str
    audience: str
    grant_id: str | None = Field(description="The consent that it comes from, if any.")
    created_at: datetime | None
    expires_at: datetime | None
    revoked_at: datetime | None
    problem: RowProblem = None

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= clock.now()


class TokenSecretView(TokenView):
    token: str = Field(description="Shown only here.")


@operation("access:write")
async def list_tokens(context: Context, query: TokenQuery) -> Page[TokenView]:
    """List tokens, newest first."""
    return await fetch_page(
        context, TokenView, partial(store.page_tokens, client=query.client, search=query.search), query
    )


@operation("access:write")
async def create_token(context: Context, body: NewToken) -> TokenSecretView:
    """Create a bearer token."""

    def create(connection: Connection, token: str) -> JsonObject:
        return clients.create_token(connection, context.principal, body, token)

    return TokenSecretView.model_validate(await issue_secret(context, "token", create))


@operation("access:write")
async def revoke_token(context: Context, token_id: str) -> TokenView:
    """Revoke a token, and the consent that it comes from, so that it cannot be refreshed."""
    row = await context.node.database.write(partial(clients.revoke_token, actor=context.actor, token_id=token_id))
    await context.forget_cached_tokens()
    return TokenView.model_validate(row)


# Operators


class OperatorView(StoredView):
    name: str = Field(validation_alias="id")
    scope: str
    tools: list[str] | None
    has_password: Annotated[bool, BeforeValidator(bool)] = Field(validation_alias="password_hash")
    creators: list[str]
    created_at: datetime | None
    revoked_at: datetime | None
    problem: RowProblem = None


class NewOperatorView(OperatorView):
    link: str = Field(description="Signs in once, within 15 minutes. Shown only here.")


class LinkView(View):
    name: str
    link: str = Field(description="Signs in once. Shown only here.")
    expires_at: datetime


@operation("access:write")
async def list_operators(context: Context, query: AccessQuery) -> Page[OperatorView]:
    """List operators."""
    return await fetch_page(context, OperatorView, partial(store.page_operators, search=query.search), query)


@operation("access:write")
async def create_operator(context: Context, body: NewOperator) -> NewOperatorView:
    """Create an operator, with a link that signs them in."""

    def create(connection: Connection, secret: str) -> JsonObject:
        operator = operators.create_operator(connection, context.principal, body)
        link = operators.create_link(connection, context.principal, body.name, context.node.issuer, secret)
        return operator | link

    return NewOperatorView.model_validate(await issue_secret(context, "link", create))


@operation("access:write")
async def create_link(context: Context, name: str) -> LinkView:
    """Make a link that signs an operator in, once."""

    def create(connection: Connection, secret: str) -> JsonObject:
        return operators.create_link(connection, context.principal, name, context.node.issuer, secret)

    return LinkView.model_validate(await issue_secret(context, "link", create))


@operation("access:write")
async def revoke_operator(context: Context, name: str) -> OperatorView:
    """Revoke an operator, their sessions and accounts, and all that they consented to. Their held calls expire."""
    row = await context.node.database.write(partial(operators.revoke_operator, actor=context.actor, name=name))
    await context.forget_cached_tokens()
    await context.node.decisions.expire()
    await context.node.accounts.disconnect_all(name, context.actor)
    return OperatorView.model_validate(row)


# Signing keys


class KeyView(View):
    kid: str
    created_at: datetime
    retired_at: datetime | None
    revoked_at: datetime | None
    kept_records: int | None = Field(
        description="For a revoked key: its receipts still verify in so many of the ledger's first records."
    )


class Revocation(Input):
    checkpoint: str | None = Field(
        default=None,
        max_length=2000,
        description="One that you kept from before the key was stolen. The key's receipts under it still verify.",
    )


@operation("access:write")
async def list_keys(context: Context, query: Paging) -> Page[KeyView]:
    """List signing keys, oldest first."""
    by_age = {key["created_at"]: key for key in context.node.keys.describe()}
    return page_of(by_age, query, KeyView.model_validate)


@operation("access:write")
async def rotate_key(context: Context) -> KeyView:
    """Sign with a new key from now on. The old one stays in the JWKS, so its receipts still verify."""
    await context.node.database.write(partial(revocation.rotate, actor=context.actor))
    await context.node.database.read(keyring.refresh)
    await peers.refresh()
    newest = context.node.keys.describe()[0]
    return KeyView.model_validate(newest)


@operation("access:write")
async def revoke_key(context: Context, kid: str, body: Revocation) -> KeyView:
    """Stop a key's signatures from verifying, except its receipts under a checkpoint. If it signs, it is replaced."""
    kept = await context.slow_read(partial(revocation.prepare, kid=kid, checkpoint=body.checkpoint))
    await context.node.database.write(partial(revocation.revoke, actor=context.actor, kid=kid, kept=kept))
    await context.node.database.read(keyring.refresh)
    await peers.refresh()
    (key,) = [key for key in context.node.keys.describe() if key["kid"] == kid]
    return KeyView.model_validate(key)
