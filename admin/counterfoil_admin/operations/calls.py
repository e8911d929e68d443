"""Operations on the calls that need a person: those that wait for approval, and those whose outcome is unknown."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from pydantic import Field
from sqlalchemy import Connection

from counterfoil.errors import Problem
from counterfoil.outcomes.states import Status
from counterfoil.storage import paging, traces
from counterfoil.util.models import Input
from counterfoil_admin.operations import store
from counterfoil_admin.operations.base import Context, operation
from counterfoil_admin.operations.traces import DecisionView, TracePaging, TraceView, read_trace
from counterfoil_admin.operations.views import Page, RowProblem, StoredView, View, fetch_page

_FETCH_SECONDS = 5


class UndecidedQuery(TracePaging):
    status: Literal["awaiting_approval", "unknown"] | None = None


class UndecidedView(View):
    awaiting_approval: int = 0
    unknown: int = 0


class DecidedView(StoredView):
    id: str
    status: Status | None = Field(description="What came of it.")
    code: str | None
    settled: Status | None
    decisions: list[DecisionView]
    problem: RowProblem = None


class CallView(TraceView):
    decided_before: list[DecidedView] = Field(
        default_factory=list,
        description="For a call that waits for approval: the last five identical calls that were decided, "
        "newest first.",
    )


class RecordView(View):
    preview: dict[str, Any] | None = Field(
        description="As in a trace, but fetched now. Null if the tool has no `preview`, or there is a `problem`."
    )
    has_changed: bool = Field(default=False, description="The record differs from when the call was held.")
    problem: str | None = Field(default=None, description="Why it was not fetched.")


class Note(Input):
    note: str | None = Field(
        default=None, max_length=2000, description="Kept with the decision. A denial's is also shown to the model."
    )


class Settlement(Input):
    outcome: Literal["succeeded", "failed"]
    note: str = Field(max_length=2000, pattern=r"\S", description="How you know.")


@operation("calls:decide", "traces:read")
async def list_undecided(context: Context, query: UndecidedQuery) -> Page[CallView]:
    """List the actions that need a person: waiting for approval, or unknown and not yet settled."""

    def fetch(connection: Connection, count: int, cursor: str | None) -> store.Batch:
        return traces.page_undecided(connection, query.status, count, cursor)

    with suppress(*paging.DECODING_ERRORS):  # a damaged row must not hide the list, which marks it
        await context.node.decisions.expire()
    return await fetch_page(context, CallView, fetch, query)


@operation("calls:decide", "traces:read")
async def count_undecided(context: Context) -> UndecidedView:
    """Count the actions that need a person."""
    counts = await context.node.database.read(traces.count_undecided)
    return UndecidedView(**counts)


@operation("calls:decide", "traces:read")
async def get_call(context: Context, call_id: str) -> CallView:
    """Read an action that needs a person, or that one has decided."""
    call = await context.node.database.read(partial(traces.find_decidable, call_id=call_id))
    if not call:
        message = "No call with that id has needed a decision. `counterfoil calls list` shows those that wait."
        raise Problem("not_found", message)
    return CallView.model_validate(call)


@operation("calls:decide")
async def fetch_record(context: Context, call_id: str) -> RecordView:
    """Fetch the record that a waiting call points at, as its source has it now."""
    call = await get_call(context, call_id)
    if call.problem:
        return RecordView(preview=None, problem=call.problem)
    try:
        async with asyncio.timeout(_FETCH_SECONDS):
            preview = await context.node.decisions.fetch_record(call_id, context.principal)
    except TimeoutError:
        return RecordView(preview=None, problem=f"Its source did not answer within {_FETCH_SECONDS} seconds.")
    except Problem as problem:
        return RecordView(preview=None, problem=problem.message)
    earlier = call.preview["record"] if call.preview else None
    has_changed = bool(preview and earlier is not None and preview["record"] not in (None, earlier))
    return RecordView(preview=preview, has_changed=has_changed)


@operation("calls:decide")
async def approve_call(context: Context, call_id: str, body: Note) -> TraceView:
    """Dispatch exactly the stored arguments, once, after checking the policy again. Answers when the call has ended."""
    await _refuse_if_damaged(context, call_id)
    await context.node.decisions.approve(call_id, context.principal, body.note)
    return await read_trace(context, call_id)


@operation("calls:decide")
async def deny_call(context: Context, call_id: str, body: Note) -> TraceView:
    """Deny a call that is waiting for approval."""
    await _refuse_if_damaged(context, call_id)
    await context.node.decisions.deny(call_id, context.principal, body.note)
    return await read_trace(context, call_id)


@operation("calls:decide")
async def settle_call(context: Context, call_id: str, body: Settlement) -> TraceView:
    """Record what really came of an unknown call. Its own record is not rewritten."""
    await _refuse_if_damaged(context, call_id)
    await context.node.decisions.settle(call_id, context.principal, Status(body.outcome), body.note)
    return await read_trace(context, call_id)


async def _refuse_if_damaged(context: Context, call_id: str) -> None:
    """Nobody should decide a call that cannot be shown to them in full."""
    trace = await context.node.database.read(partial(traces.find_trace, call_id=call_id))
    if not trace:
        return
    damage = TraceView.model_validate(trace).problem
    if damage:
        raise Problem("conflict", f"{damage} Call {call_id} cannot be decided until it is restored from a backup.")
