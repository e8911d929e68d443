"""Deciding calls: those that wait for approval, and those whose outcome is unknown."""

from contextlib import suppress
from functools import partial
from typing import Literal

from pydantic import Field

from counterfoil.errors import Problem
from counterfoil.outcomes.states import Status
from counterfoil.storage import paging, traces
from counterfoil.util.models import Input
from counterfoil_admin.operations.base import Context, View, needs
from counterfoil_admin.operations.pages import Page, fetch_page
from counterfoil_admin.operations.stored import RowProblem, StoredView
from counterfoil_admin.operations.traces import DecisionView, TracePaging, TraceView, get_trace


class UndecidedQuery(TracePaging):
    status: Literal["awaiting_approval", "unknown"] | None = None


class UndecidedView(View):
    awaiting_approval: int = 0
    unknown: int = 0


class DecidedView(StoredView):
    id: str
    status: Status | None
    """What came of it."""
    code: str | None
    settled: Status | None
    decisions: list[DecisionView]
    problem: RowProblem = None


class CallView(TraceView):
    decided_before: list[DecidedView] = Field(default_factory=list)
    """For a call that waits for approval: the last five identical calls that were decided, newest first."""


class Note(Input):
    note: str | None = Field(default=None, max_length=2000)
    """Kept with the decision. A denial's is also shown to the model."""


class Settlement(Input):
    outcome: Literal["succeeded", "failed"]
    note: str = Field(max_length=2000, pattern=r"\S")
    """How you know."""


@needs("calls:decide", "traces:read")
async def list_undecided(context: Context, query: UndecidedQuery) -> Page[CallView]:
    """List the actions that need a person: waiting for approval, or unknown and not yet settled."""
    with suppress(*paging.DECODING_ERRORS):  # the list marks the damaged row
        await context.node.decisions.expire()
    return await fetch_page(context, CallView, lambda c, *rest: traces.page_undecided(c, query.status, *rest), query)


@needs("calls:decide", "traces:read")
async def count_undecided(context: Context) -> UndecidedView:
    """Count the actions that need a person."""
    return UndecidedView(**await context.node.database.read(traces.count_undecided))


@needs("calls:decide", "traces:read")
async def get_call(context: Context, call_id: str) -> CallView:
    """Read an action that needs a person, or that one has decided."""
    call = await context.node.database.read(partial(traces.find_decidable, call_id=call_id))
    if not call:
        message = "No call with that id has needed a decision. `counterfoil calls list` shows those that wait."
        raise Problem("not_found", message)
    return CallView.model_validate(call)


@needs("calls:decide")
async def approve_call(context: Context, call_id: str, body: Note) -> TraceView:
    """Dispatch exactly the stored arguments, once, after checking the policy again. Answers when the call has ended."""
    await _check_readable(context, call_id)
    await context.node.decisions.approve(call_id, context.principal, body.note)
    return await get_trace(context, call_id)


@needs("calls:decide")
async def deny_call(context: Context, call_id: str, body: Note) -> TraceView:
    """Deny a call that is waiting for approval."""
    await _check_readable(context, call_id)
    await context.node.decisions.deny(call_id, context.principal, body.note)
    return await get_trace(context, call_id)


@needs("calls:decide")
async def settle_call(context: Context, call_id: str, body: Settlement) -> TraceView:
    """Record what really came of an unknown call. Its own record is not rewritten."""
    await _check_readable(context, call_id)
    await context.node.decisions.settle(call_id, context.principal, Status(body.outcome), body.note)
    return await get_trace(context, call_id)


async def _check_readable(context: Context, call_id: str) -> None:
    """Nobody can answer for a call that they could not be shown."""
    trace = await context.node.database.read(partial(traces.find_trace, call_id=call_id))
    problem = TraceView.model_validate(trace).problem if trace else None
    if problem:
        raise Problem("conflict", f"{problem} Call {call_id} cannot be decided until it is restored from a backup.")
