"""Managing the people who sign in."""

from datetime import datetime
from typing import Annotated

import sqlalchemy as sa
from pydantic import BeforeValidator, Field

from counterfoil.auth.scopes import parse_scope
from counterfoil.storage import tables
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil_admin import operators
from counterfoil_admin.operations.base import Context, View, needs
from counterfoil_admin.operations.pages import Page, Paging, page_from
from counterfoil_admin.operations.stored import RowProblem, StoredView
from counterfoil_admin.operations.submissions import issue


class NewOperator(Input):
    name: str
    scope: str | None = None
    """Separated by spaces. By default, those of the token that creates it."""
    tools: list[str] | None = None
    """Globs over the tools that their assistants may use. By default, those of the token that creates it."""


class OperatorView(StoredView):
    name: str = Field(validation_alias="id")
    scope: str
    tools: list[str] | None
    has_password: Annotated[bool, BeforeValidator(bool)] = Field(validation_alias="password_hash")
    creators: list[str]
    created_at: datetime | None
    revoked_at: datetime | None
    problem: RowProblem = None


class LinkView(View):
    name: str
    link: str
    """Signs in once. Shown only here."""
    expires_at: datetime


class NewOperatorView(OperatorView):
    link: str
    """Signs in once, within 15 minutes. Shown only here."""


@needs("access:write")
async def list_operators(context: Context, query: Paging) -> Page[OperatorView]:
    """List operators."""
    return await page_from(context, OperatorView, tables.operators.select(), query, descending=False)


@needs("access:write")
async def create_operator(context: Context, body: NewOperator) -> NewOperatorView:
    """Create an operator, with a link that signs them in."""
    granter = context.principal
    scopes = granter.scopes if body.scope is None else parse_scope(body.scope)

    def create(connection: sa.Connection, secret: str) -> JsonObject:
        operator = operators.create_operator(connection, granter, body.name, scopes, body.tools)
        return operator | operators.create_link(connection, granter, body.name, context.node.issuer, secret)

    return NewOperatorView.model_validate(await issue(context, "link", create))


@needs("access:write")
async def create_link(context: Context, name: str) -> LinkView:
    """Make a link that signs an operator in, once."""

    def create(connection: sa.Connection, secret: str) -> JsonObject:
        return operators.create_link(connection, context.principal, name, context.node.issuer, secret)

    return LinkView.model_validate(await issue(context, "link", create))


@needs("access:write")
async def revoke_operator(context: Context, name: str) -> OperatorView:
    """Revoke an operator, their sessions, and all that they consented to. Their calls that wait for approval expire."""
    row = await context.node.database.write(lambda c: operators.revoke_operator(c, context.actor, name))
    await context.forget_tokens()
    await context.node.decisions.expire()
    return OperatorView.model_validate(row)
