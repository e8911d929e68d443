"""Runs and verdicts: a caller's own, and any of them for an auditor."""

from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal

import sqlalchemy as sa
from pydantic import Field, StrictInt, StrictStr

from counterfoil.calls.store.runs import is_open
from counterfoil.errors import Problem
from counterfoil.storage import keyring, paging, traces
from counterfoil.storage.engine import keys_of
from counterfoil.storage.tables import bodies, run_calls, runs
from counterfoil.util.concurrency import compute, lane
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil.verdicts.judge import Verdict
from counterfoil.verdicts.tasks import TaskClass
from counterfoil.verdicts.terms import RunTerms
from counterfoil.verdicts.transcripts.conversation import Conversation, check_conversation
from counterfoil.verdicts.transcripts.saved import as_conversation
from counterfoil_admin.operations.base import Context, Label, View, needs
from counterfoil_admin.operations.checks import check_verdict
from counterfoil_admin.operations.pages import Page, Paging, fetch_page
from counterfoil_admin.operations.stored import RowProblem, StoredView, shaped_like
from counterfoil_admin.operations.traces import TraceView

_NOT_FOR_CALLERS = {"source_arguments": None, "preview": None}
_LARGEST_BODIES = 8 * 1024 * 1024


class Answer(Input):
    answer: str | None = None
    """What the agent said."""


class RunQuery(Paging):
    client: Label | None = None


class _Expectation(View):
    tool: StrictStr
    arguments: Any
    min: StrictInt
    max: StrictInt | None


class _Terms(View):
    task: StrictStr | None = None
    mode: StrictStr | None = None
    expect: list[_Expectation] | None = None
    allow: list[StrictStr] = Field(default_factory=list)


class RunSummary(StoredView):
    id: str
    client: str
    subject: str
    state: Literal["open", "expired", "closed"]
    created_at: datetime | None
    closed_at: datetime | None
    task_class: TaskClass | None
    task_reason: str
    terms: Annotated[dict[str, Any], shaped_like(_Terms)] | None = Field(validation_alias="shown")
    """As it was opened, masked; null once bodies have expired."""
    verdict: Verdict | None
    problem: RowProblem = None


class RunView(RunSummary):
    answer: str | None
    withheld: list[str] | None
    """What the model said in a chat that was kept from the client."""
    calls: list[TraceView]
    """Where their bodies come to over 8 MiB, these are left out. Each call's own trace has them."""


@needs("mcp")
async def open_run(context: Context, body: RunTerms, subject: str | None = None) -> RunView:
    """Open a run. Calls join it with the Counterfoil-Run header or, with `capture`, by naming no run."""
    if subject and not body.subject:
        body = RunTerms.parse(body.model_dump() | {"subject": subject}, "invalid_request")
    return await get_own_run(context, await context.node.runs.open(context.principal, body))


@needs("mcp")
async def finish_run(context: Context, run_id: str, body: Answer) -> Verdict:
    """Judge a run, and close it unless the verdict is `pending`. A closed run repeats its verdict."""
    await context.node.decisions.expire()
    return await context.node.runs.finish(context.principal, run_id, body.answer or "")


@needs("mcp")
async def get_own_run(context: Context, run_id: str) -> RunView:
    """Read one of this client's runs."""
    run = await _read(context, runs.c.id == run_id, runs.c.client == context.actor)
    return run.model_copy(update={"calls": [call.model_copy(update=_NOT_FOR_CALLERS) for call in run.calls]})


@needs("mcp", "chat")
async def check_messages(context: Context, body: Annotated[JsonObject, Conversation]) -> Verdict:
    """Judge the last turn of a conversation in OpenAI's format. Nothing is stored."""
    config = context.node.loaded.config
    layers_of = partial(context.node.catalog.layers_for, context.principal.may_use)
    return await compute(context.actor, lambda: check_conversation(as_conversation(body), config.guard, layers_of))


@needs("traces:read")
async def list_runs(context: Context, query: RunQuery) -> Page[RunSummary]:
    """List runs, newest first."""
    await context.catch_up()
    select = _select().where(runs.c.client == query.client) if query.client else _select()

    def fetch(connection: sa.Connection, count: int, cursor: str | None) -> tuple[list[JsonObject], str | None]:
        found, cursor = paging.page(connection, select, runs.c.id, count, cursor)
        return _for_readers(context, connection, found), cursor

    return await fetch_page(context, RunSummary, fetch, query)


@needs("traces:read")
async def get_run(context: Context, run_id: str) -> RunView:
    """Read a run, with its calls and its verdict."""
    return await _read(context, runs.c.id == run_id)


def _select() -> sa.Select[Any]:
    state = sa.case((runs.c.closed_at.is_not(None), "closed"), (is_open(), "open"), else_="expired")
    return sa.select(runs, state.label("state"))


def _for_readers(context: Context, connection: sa.Connection, found: list[JsonObject]) -> list[JsonObject]:
    return [_with_terms(context, connection, run) for run in _with_verdicts_checked(connection, found)]


def _with_terms(context: Context, connection: sa.Connection, run: JsonObject) -> JsonObject:
    try:
        return context.node.runs.with_shown_terms(connection, run)
    except (Problem, TypeError, ValueError):
        return run | {"problem": "Its stored terms, or the masked values of its calls, cannot be read."}


def _with_verdicts_checked(connection: sa.Connection, found: list[JsonObject]) -> list[JsonObject]:
    if any(run["verdict"] for run in found):
        keyring.refresh(connection)  # another node may have signed with a key that is new to this one
    jwks = keys_of(connection).jwks
    return [run | {"problem": _verdict_problem(RunSummary.model_validate(run), jwks)} for run in found]


def _verdict_problem(run: RunSummary, jwks: JsonObject) -> str | None:
    if run.verdict:
        return next(iter(check_verdict(run.verdict, run.id, run.client, jwks).faults), None)
    return "The run is closed, but its verdict is missing." if run.closed_at else None


def _calls_of(connection: sa.Connection, run_id: str) -> list[JsonObject]:
    lengths = [sa.func.sum(sa.func.length(bodies.c[name])) for name in traces.BODY_COLUMNS]
    joined = sa.select(run_calls.c.call).where(run_calls.c.run == run_id)
    sizes = connection.execute(sa.select(*lengths).where(bodies.c.call.in_(joined))).one()
    if sum(size or 0 for size in sizes) <= _LARGEST_BODIES:
        return traces.traces_of_run(connection, run_id)
    found = (traces.find_trace(connection, call) or {} for call in sorted(connection.scalars(joined)))
    return [
        trace | {name: {"truncated": True} for name in traces.BODY_COLUMNS if trace[name] is not None}
        for trace in found
    ]


async def _read(context: Context, *conditions: sa.ColumnElement[bool]) -> RunView:
    def read(connection: sa.Connection) -> RunView:
        found = paging.salvaged_rows(connection, _select().where(*conditions), runs.c.id)
        if not found:
            raise Problem("not_found", "There is no run with that id.")
        [run] = _for_readers(context, connection, found)
        return RunView.model_validate(run | {"calls": _calls_of(connection, run["id"])})

    await context.catch_up()
    async with lane("run", context.actor):  # not behind reports: agents wait for this
        return await context.node.database.read(read)
