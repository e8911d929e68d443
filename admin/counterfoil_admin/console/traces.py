"""The pages for traces and runs. A page for one record also shows how it compares with what was signed."""

from typing import get_args

from starlette.responses import Response

from counterfoil.errors import Problem
from counterfoil.outcomes.states import Status
from counterfoil.verdicts.judge import VerdictStatus
from counterfoil_admin.api.rest import download_response
from counterfoil_admin.console.approvals import fetch_records
from counterfoil_admin.console.pages import PageRequest, console_page
from counterfoil_admin.operations import calls, labels, proofs, runs, traces
from counterfoil_admin.operations.labels import LabelView

_PAGE_SIZE = 50


@console_page
async def show_traces(page: PageRequest) -> Response:
    traces.list_traces.check_scopes(page.context)  # without the scope, not even the filters are shown
    try:
        query = page.parse_query(traces.TraceQuery, limit=_PAGE_SIZE, loose=True)
        found = await traces.list_traces(page.context, query)
    except Problem as problem:
        return await page.render("traces.html", problem, page=None, statuses=list(Status))
    names = await page.client_names(found.items)
    return await page.render("traces.html", page=found, names=names, statuses=list(Status))


@console_page
async def export_traces(page: PageRequest) -> Response:
    download = await traces.export_traces(page.context, page.parse_query(traces.ExportQuery, loose=True))
    return download_response(download)


@console_page
async def show_trace(page: PageRequest) -> Response:
    trace = await traces.get_trace(page.context, page.path_params["call_id"])
    proof = await proofs.verify_trace(page.context, trace.id)
    to_decide = None
    if trace.can_be_decided and calls.approve_call.allows(page.context):
        to_decide = await calls.get_call(page.context, trace.id)
    record = (await fetch_records(page, [trace])).get(trace.id)
    names = await page.client_names([trace])
    return await page.render("trace.html", trace=trace, names=names, proof=proof, to_decide=to_decide, record=record)


@console_page
async def show_runs(page: PageRequest) -> Response:
    runs.list_runs.check_scopes(page.context)  # without the scope, not even the filters are shown
    statuses = get_args(VerdictStatus)
    try:
        found = await runs.list_runs(page.context, page.parse_query(runs.RunQuery, limit=_PAGE_SIZE, loose=True))
    except Problem as problem:
        return await page.render("runs.html", problem, page=None, statuses=statuses)
    names = await page.client_names(found.items)
    return await page.render("runs.html", page=found, names=names, statuses=statuses)


@console_page
async def export_runs(page: PageRequest) -> Response:
    return download_response(await runs.export_runs(page.context, page.parse_query(runs.RunFilter, loose=True)))


@console_page
async def show_run(page: PageRequest) -> Response:
    return await render_run(page)


async def render_run(page: PageRequest, problem: Problem | None = None, outcome: LabelView | None = None) -> Response:
    """`outcome` is that of a label that has just been given."""
    run = await runs.get_run(page.context, page.path_params["run_id"])
    return await page.render(
        "run.html",
        problem,
        run=run,
        names=await page.client_names([run]),
        proof=await runs.check_run(page.context, run),
        outcome=outcome,
        may_label=labels.label_run.allows(page.context),
    )
