"""The pages for deciding calls."""

from starlette.responses import Response

from counterfoil.errors import Problem
from counterfoil.outcomes.states import UNDER_WAY, Status
from counterfoil_admin.console import pages
from counterfoil_admin.console.visits import Visit, visit
from counterfoil_admin.operations import calls
from counterfoil_admin.operations.calls import CallView
from counterfoil_admin.problems import status_of

_PAGE = 20
_NEEDED_STATUS = {
    "approve": Status.AWAITING_APPROVAL,
    "deny": Status.AWAITING_APPROVAL,
    "succeeded": Status.UNKNOWN,
    "failed": Status.UNKNOWN,
}


@visit
async def show_all(visit: Visit) -> Response:
    query = visit.query(calls.UndecidedQuery, limit=_PAGE)
    pages_by_status = {
        status: await visit.run(calls.list_undecided, query.model_copy(update={"status": status}))
        for status in ([query.status] if query.status else ["awaiting_approval", "unknown"])
    }
    return await visit.render("approvals.html", pages=pages_by_status, may_decide=visit.may(calls.approve_call))


@visit
async def show(visit: Visit) -> Response:
    call = await visit.run(calls.get_call, visit.part("call_id"))
    response = await _page(visit, call)
    if call.status in UNDER_WAY:
        response.headers["Refresh"] = "1"
    return response


@visit
async def decide(visit: Visit) -> Response:
    visit.require(calls.approve_call)
    call_id = visit.part("call_id")
    choice = visit.form.get("decision", "")
    if choice not in _NEEDED_STATUS:
        raise Problem("invalid_request", "Choose one of the buttons.")
    try:
        await _carry_out(visit, call_id, choice)
    except Problem as problem:
        call = await visit.run(calls.get_call, call_id)
        if not _is_recorded(visit, call, choice):
            return await _not_decided(visit, call, choice, problem)
    return pages.redirect(f"/console/approvals/{call_id}")


async def _carry_out(visit: Visit, call_id: str, choice: str) -> None:
    if choice == "approve":
        await visit.run(calls.approve_call, call_id, visit.body(calls.Note))
    elif choice == "deny":
        await visit.run(calls.deny_call, call_id, visit.body(calls.Note))
    else:
        await visit.run(calls.settle_call, call_id, visit.body(calls.Settlement, outcome=choice))


def _is_recorded(visit: Visit, call: CallView, choice: str) -> bool:
    """Whether the call has this very decision, as it has when the form is sent twice."""
    note = visit.form.get("note", "").strip()
    asked = (visit.context.actor, choice, note)
    return any((made.actor, made.outcome or made.kind, made.note or "") == asked for made in call.decisions)


async def _not_decided(visit: Visit, call: CallView, choice: str, problem: Problem) -> Response:
    if problem.code == "already_decided":
        message = f"Conflict: {call.tool} ({call.id}) had already been decided, as shown below. Nothing was changed."
        problem = Problem("conflict", message)
    still_waits = call.status is _NEEDED_STATUS[choice] and not call.settled and not call.problem
    return await _page(visit, call, problem, may_try_again=still_waits and problem.code != "forbidden")


async def _page(
    visit: Visit, call: CallView, problem: Problem | None = None, *, may_try_again: bool = False
) -> Response:
    return await visit.render(
        "decision.html",
        status_of(problem) if problem else 200,
        call=call,
        undecided=await visit.run(calls.count_undecided),
        problem=problem,
        may_try_again=may_try_again,
        note=visit.form.get("note", ""),
        follows_a_click=True,
    )
