"""The pages for traces and runs. A page for one record also shows how it compares with what was signed."""

from starlette.responses import Response

from counterfoil.errors import Problem
from counterfoil.outcomes.states import Status
from counterfoil_admin.api.rest import download_response
from counterfoil_admin.console.pages import PageRequest, console_page
from counterfoil_admin.operations import calls, proofs, runs, traces

_PAGE_SIZE = 50


@console_page
async def show_traces(page: PageRequest) -> Response:
    traces.list_traces.check_scopes(page.context)  # without the scope, not even the filters are shown
    try:
        query = page.parse_query(traces.TraceQuery, limit=_PAGE_SIZE)
        found = await traces.list_traces(page.context, query)
    except Problem as problem:
        return await page.render("traces.html", problem, page=None, statuses=list(Status))
    return await page.render("traces.html", page=found, statuses=list(Status))


@console_page
async def export_traces(page: PageRequest) -> Response:
    download = await traces.export_traces(page.context, page.parse_query(traces.ExportQuery))
    return download_response(download)


@console_page
async def show_trace(page: PageRequest) -> Response:
    trace = await traces.get_trace(page.context, page.path_params["call_id"])
    proof = await proofs.verify_trace(page.context, trace.id)
    to_decide = None
    if trace.can_be_decided and calls.approve_call.allows(page.context):
        to_decide = await calls.get_call(page.context, trace.id)
    return await page.render("trace.html", trace=trace, proof=proof, to_decide=to_decide)


@console_page
async def show_runs(page: PageRequest) -> Response:
    found = await runs.list_runs(page.context, page.parse_query(runs.RunQuery, limit=_PAGE_SIZE))
    return await page.render("runs.html", page=found)


@console_page
async def show_run(page: PageRequest) -> Response:
    run = await runs.get_run(page.context, page.path_params["run_id"])
    proof = await runs.check_run(page.context, run)
    return await page.render("run.html", run=run, proof=proof)
