"""The pages for traces and runs."""

from starlette.responses import Response

from counterfoil.errors import Problem
from counterfoil.outcomes.states import Status
from counterfoil_admin.console.visits import Visit, visit
from counterfoil_admin.operations import calls, export, proofs, runs, traces
from counterfoil_admin.problems import status_of

_PAGE = 50


@visit
async def show_traces(visit: Visit) -> Response:
    visit.require(traces.list_traces)
    try:
        page, problem = await visit.run(traces.list_traces, visit.query(traces.TraceQuery, limit=_PAGE)), None
    except Problem as fault:
        page, problem = None, fault
    status = status_of(problem) if problem else 200
    return await visit.render("traces.html", status, page=page, statuses=list(Status), problem=problem)


@visit
async def export_traces(visit: Visit) -> Response:
    return await visit.run(export.export_traces, visit.query(export.ExportQuery))


@visit
async def show_trace(visit: Visit) -> Response:
    trace = await visit.run(traces.get_trace, visit.part("call_id"))
    proof = await visit.run(proofs.verify_trace, trace.id)
    is_undecided = trace.action and trace.status in (Status.AWAITING_APPROVAL, Status.UNKNOWN) and not trace.settled
    may_decide = is_undecided and not trace.problem and visit.may(calls.approve_call)
    to_decide = await visit.run(calls.get_call, trace.id) if may_decide else None
    return await visit.render("trace.html", trace=trace, proof=proof, to_decide=to_decide)


@visit
async def show_runs(visit: Visit) -> Response:
    return await visit.render(
        "runs.html", page=await visit.run(runs.list_runs, visit.query(runs.RunQuery, limit=_PAGE))
    )


@visit
async def show_run(visit: Visit) -> Response:
    run = await visit.run(runs.get_run, visit.part("run_id"))
    return await visit.render("run.html", run=run, proof=await visit.run(proofs.check_run, run))
