"""The pages for approving, denying and settling calls."""

import asyncio
from collections.abc import Iterable

from starlette.responses import Response

from counterfoil.errors import Problem
from counterfoil.outcomes.states import UNDER_WAY, Status
from counterfoil_admin.console.pages import PageRequest, console_page
from counterfoil_admin.http.messages import redirect
from counterfoil_admin.operations import calls
from counterfoil_admin.operations.calls import CallView, RecordView
from counterfoil_admin.operations.traces import TraceView

_PAGE_SIZE = 20
# Each button, and the status of the calls that show it.
_BUTTONS = {
    "approve": Status.AWAITING_APPROVAL,
    "deny": Status.AWAITING_APPROVAL,
    "succeeded": Status.UNKNOWN,
    "failed": Status.UNKNOWN,
}


@console_page
async def show_all(page: PageRequest) -> Response:
    query = page.parse_query(calls.UndecidedQuery, limit=_PAGE_SIZE)
    statuses = [query.status] if query.status else ["awaiting_approval", "unknown"]
    by_status = {}
    for status in statuses:
        by_status[status] = await calls.list_undecided(page.context, query.model_copy(update={"status": status}))
    shown = [call for found in by_status.values() for call in found.items]
    records = await fetch_records(page, shown)
    names = await page.client_names(shown)
    may_decide = calls.approve_call.allows(page.context)
    return await page.render("approvals.html", pages=by_status, records=records, names=names, may_decide=may_decide)


async def fetch_records(page: PageRequest, shown: Iterable[TraceView]) -> dict[str, RecordView]:
    """For an approver: what each waiting call's record is now, by the call's id."""
    if not calls.fetch_record.allows(page.context):
        return {}
    waiting = [call.id for call in shown if call.can_be_decided and call.status is Status.AWAITING_APPROVAL]
    records = await asyncio.gather(*(calls.fetch_record(page.context, call_id) for call_id in waiting))
    return dict(zip(waiting, records, strict=True))


@console_page
async def show(page: PageRequest) -> Response:
    call = await calls.get_call(page.context, page.path_params["call_id"])
    response = await _render_call(page, call, may_decide=calls.approve_call.allows(page.context))
    if call.status in UNDER_WAY:
        response.headers["Refresh"] = "1"
    return response


@console_page
async def decide(page: PageRequest) -> Response:
    calls.approve_call.check_scopes(page.context)  # without the scope, the form is not shown again
    call_id = page.path_params["call_id"]
    button = page.form.get("decision", "")
    if button not in _BUTTONS:
        raise Problem("invalid_request", "Choose one of the buttons.")
    try:
        if button == "approve":
            await calls.approve_call(page.context, call_id, page.parse_form(calls.Note))
        elif button == "deny":
            await calls.deny_call(page.context, call_id, page.parse_form(calls.Note))
        else:
            await calls.settle_call(page.context, call_id, page.parse_form(calls.Settlement, outcome=button))
    except Problem as problem:
        call = await calls.get_call(page.context, call_id)
        if not _has_this_decision(page, call, button):
            return await _render_failure(page, call, button, problem)
    return redirect(f"/console/approvals/{call_id}")


def _has_this_decision(page: PageRequest, call: CallView, button: str) -> bool:
    """True when the form was sent twice, as by a double click. The second is then shown the outcome of the first."""
    note = page.form.get("note", "").strip()
    for decision in call.decisions:
        is_same_choice = button == (decision.outcome or decision.kind)
        if is_same_choice and decision.actor == page.context.actor and (decision.note or "") == note:
            return True
    return False


async def _render_failure(page: PageRequest, call: CallView, button: str, problem: Problem) -> Response:
    if problem.code == "already_decided":
        message = f"Conflict: {call.tool} ({call.id}) had already been decided, as shown below. Nothing was changed."
        problem = Problem("conflict", message)
    still_waits = call.can_be_decided and call.status is _BUTTONS[button]
    return await _render_call(page, call, problem, may_decide=still_waits and problem.code != "forbidden")


async def _render_call(
    page: PageRequest, call: CallView, problem: Problem | None = None, *, may_decide: bool
) -> Response:
    return await page.render(
        "decision.html",
        problem,
        call=call,
        names=await page.client_names([call]),
        undecided=await calls.count_undecided(page.context),
        records=await fetch_records(page, [call]),
        may_decide=may_decide,
        note=page.form.get("note", ""),
        follows_a_click=True,
    )
