"""Operations on the accounts that people have connected at sources. No operation shows a key or a token."""

from datetime import datetime
from functools import partial

from pydantic import Field

from counterfoil.errors import Problem
from counterfoil.per_user import store
from counterfoil_admin.operations.access import AccessQuery
from counterfoil_admin.operations.base import Context, operation
from counterfoil_admin.operations.views import Page, RowProblem, StoredView, fetch_page


class AccountView(StoredView):
    id: str
    person: str
    source: str
    method: str = Field(description="`key` or `oauth`.")
    connected_at: datetime | None
    problem: RowProblem = None


@operation("access:write")
async def list_accounts(context: Context, query: AccessQuery) -> Page[AccountView]:
    """List the accounts that people have connected at sources, newest first."""
    return await fetch_page(context, AccountView, partial(store.page_accounts, search=query.search), query)


@operation("access:write")
async def revoke_account(context: Context, account_id: str) -> AccountView:
    """Disconnect a person's account at a source, and delete its key or tokens."""
    row = await context.node.accounts.disconnect(account_id, context.actor)
    if not row:
        raise Problem("not_found", "There is no account with that id. `counterfoil account list` shows them.")
    return AccountView.model_validate(row)
