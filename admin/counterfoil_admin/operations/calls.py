"""Deciding calls: those that wait for approval, and those whose outcome is unknown."""

from typing import Literal

from pydantic import Field

from counterfoil.calls.states import Status
from counterfoil.models import Input
from counterfoil.storage import traces
from counterfoil_admin.operations.base import Context, View, needs
from counterfoil_admin.operations.pages import Page, fetch_page
from counterfoil_admin.operations.traces import TracePaging, TraceView, get_trace


class UndecidedQuery(TracePaging):
    status: Literal["awaiting_approval", "unknown"] | None = None


class UndecidedView(View):
    awaiting_approval: int = 0
    unknown: int = 0


class Note(Input):
    note: str | None = Field(default=None, max_length=2000)
    """Kept with the decision. A denial's is also shown to the model."""


class Settlement(Input):
    outcome: Literal["succeeded", "failed"]
    note: str = Field(max_length=2000, pattern=r"\S")
    """How you know."""


@needs("calls:decide", "traces:read")
async def list_undecided(context: Context, query: UndecidedQuery) -> Page[TraceView]:
    """List the actions that need a person: waiting for approval, or unknown and not yet settled."""
    await context.node.decisions.expire()
    return await fetch_page(context, TraceView, lambda c, *rest: traces.page_undecided(c, query.status, *rest), query)


@needs("calls:decide", "traces:read")
async def count_undecided(context: Context) -> UndecidedView:
    """Count the actions that need a person."""
    return UndecidedView(**await context.node.database.read(traces.count_undecided))


@needs("calls:decide")
async def approve_call(context: Context, call_id: str, body: Note) -> TraceView:
    """Dispatch exactly the stored arguments, once, after checking the policy again. Answers when the call has ended."""
    await context.node.decisions.approve(call_id, context.principal, body.note)
    return await get_trace(context, call_id)


@needs("calls:decide")
async def deny_call(context: Context, call_id: str, body: Note) -> TraceView:
    """Deny a call that is waiting for approval."""
    await context.node.decisions.deny(call_id, context.principal, body.note)
    return await get_trace(context, call_id)


@needs("calls:decide")
async def settle_call(context: Context, call_id: str, body: Settlement) -> TraceView:
    """Record what really came of an unknown call. Its own record is not rewritten."""
    await context.node.decisions.settle(call_id, context.principal, Status(body.outcome), body.note)
    return await get_trace(context, call_id)
