"""The pages for traces, runs and approvals."""

from starlette.responses import Response

from counterfoil.calls.states import Status
from counterfoil.errors import Problem
from counterfoil_admin.console import pages
from counterfoil_admin.console.visits import Visit, visit
from counterfoil_admin.operations import activity, calls, export, runs, traces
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
    proof = await visit.run(activity.verify_trace, trace.id)
    return await visit.render("trace.html", trace=trace, proof=proof, may_decide=visit.may(calls.approve_call))


@visit
async def show_runs(visit: Visit) -> Response:
    return await visit.render(
        "runs.html", page=await visit.run(runs.list_runs, visit.query(runs.RunQuery, limit=_PAGE))
    )


@visit
async def show_run(visit: Visit) -> Response:
    return await visit.render("run.html", run=await visit.run(runs.get_run, visit.part("run_id")))


@visit
async def show_approvals(visit: Visit) -> Response:
    return await _approvals(visit)


@visit
async def decide(visit: Visit) -> Response:
    visit.require(calls.approve_call)
    call_id, decision = visit.part("call_id"), visit.form.get("decision")
    try:
        if decision in ("succeeded", "failed"):
            await visit.run(calls.settle_call, call_id, visit.body(calls.Settlement, outcome=decision))
            done = "settled"
        elif decision in ("approve", "deny"):
            operation = calls.approve_call if decision == "approve" else calls.deny_call
            done = (await visit.run(operation, call_id, visit.body(calls.Note))).status
        else:
            raise Problem("invalid_request", "Choose one of the buttons.")
    except Problem as problem:
        is_stale = problem.code == "already_decided"
        return await _approvals(
            visit, Problem("conflict", f"Conflict: {problem.message} Nothing was changed.") if is_stale else problem
        )
    return pages.redirect(f"/console/approvals?done={done}")


async def _approvals(visit: Visit, problem: Problem | None = None) -> Response:
    query = visit.query(calls.UndecidedQuery, limit=20)
    pages_by_status = {
        status: await visit.run(calls.list_undecided, query.model_copy(update={"status": status}))
        for status in ([query.status] if query.status else ["awaiting_approval", "unknown"])
    }
    status = status_of(problem) if problem else 200
    return await visit.render(
        "approvals.html", status, pages=pages_by_status, may_decide=visit.may(calls.approve_call), problem=problem
    )
