"""The queue of judged answers that nobody has labelled, and the buttons that label a run."""

from starlette.responses import Response

from counterfoil.errors import Problem
from counterfoil_admin.console.pages import PageRequest, console_page
from counterfoil_admin.console.traces import render_run
from counterfoil_admin.operations import labels, runs, submissions
from counterfoil_admin.operations.labels import LabelView, NewLabel

_PAGE_SIZE = 10


@console_page
async def show(page: PageRequest) -> Response:
    return await _render_queue(page)


@console_page
async def label_in_queue(page: PageRequest) -> Response:
    labels.label_run.check_scopes(page.context)
    run_id = page.form.get("run", "")
    try:
        outcome = await _label(page, run_id)
    except Problem as problem:
        return await _render_queue(page, problem=problem)
    return await _render_queue(page, run_id, outcome)


@console_page
async def label_on_run_page(page: PageRequest) -> Response:
    labels.label_run.check_scopes(page.context)
    try:
        outcome = await _label(page, page.path_params["run_id"])
    except Problem as problem:
        return await render_run(page, problem)
    return await render_run(page, outcome=outcome)


async def _label(page: PageRequest, run_id: str) -> LabelView | None:
    """None if this form was sent before."""
    outcome = None

    async def change() -> None:
        nonlocal outcome
        if "take_back" in page.form:
            outcome = await labels.unlabel_run(page.context, run_id)
        else:
            outcome = await labels.label_run(page.context, run_id, page.parse_form(NewLabel))

    await submissions.run_once(page.context, change)
    return outcome


async def _render_queue(
    page: PageRequest, labelled: str = "", outcome: LabelView | None = None, problem: Problem | None = None
) -> Response:
    """The run that was just `labelled` keeps its place, so that no other moves under the pointer."""
    query = page.parse_query(runs.RunQuery, review="flagged", limit=_PAGE_SIZE, loose=True)
    found = await runs.list_runs(page.context, query)
    run_ids = {run.id for run in found.items}
    if labelled:
        run_ids.add(labelled)
    shown = [await runs.get_run(page.context, run_id) for run_id in sorted(run_ids, reverse=True)]
    return await page.render(
        "review.html",
        problem,
        page=found,
        runs=shown,
        queue=query.review,
        names=await page.client_names(shown),
        outcome=outcome,
        may_label=labels.label_run.allows(page.context),
    )
