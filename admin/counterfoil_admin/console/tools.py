"""The pages for tools: the list with its switches, and each tool's guards and policy."""

from collections.abc import Callable
from urllib.parse import urlencode

from starlette.responses import Response

from counterfoil.errors import Problem
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.console import policy_form
from counterfoil_admin.console.pages import PageRequest, console_page, parse_fields
from counterfoil_admin.console.policy_form import form_of
from counterfoil_admin.console.sessions import Form
from counterfoil_admin.http.messages import redirect
from counterfoil_admin.operations import activity, sources, submissions, tools
from counterfoil_admin.operations.dry_run import DryRun, DryRunView, dry_run_rules
from counterfoil_admin.operations.tools import AffectsOthers, PolicyEdit, ToolView
from counterfoil_admin.operations.views import Paging


@console_page
async def show_all(page: PageRequest) -> Response:
    return await _render_list(page)


@console_page
async def switch(page: PageRequest) -> Response:
    name = page.path_params["name"]
    field = page.form.get("field", "")
    if field not in policy_form.SWITCHES:
        raise Problem("invalid_request", "That is not a switch.")
    try:
        await _save(page, name, lambda: PolicyEdit(patch={field: page.form.get("to") == "on"}))
    except AffectsOthers as warning:
        return await _ask_first(page, name, warning)
    except Problem as problem:
        return await _render_list(page, _reworded(problem, name, "The list below is up to date."))
    query = {key: value for key, value in page.query_params.items() if key in tools.ToolQuery.model_fields}
    query["done"] = "saved"
    return redirect(f"/console/tools?{urlencode(query)}#{field}-{name}")


@console_page
async def show(page: PageRequest) -> Response:
    tool = await _current_tool(page)
    return await _render_tool(page, tool, form_of(tool))


@console_page
async def change(page: PageRequest) -> Response:
    tools.patch_tool.check_scopes(page.context)  # without the scope, the form is not shown again
    tool = await _current_tool(page)
    intent = page.form.get("intent") or "save"
    try:
        if intent == "preview":
            edit = policy_form.edit_from(tool, page.form)
            preview = await tools.preview_edit(page.context, tool.name, edit, _revision(page))
            return await _render_tool(page, tool, page.form, preview=preview)
        if intent in ("try_rule", "try_without_rule"):
            wanted = parse_fields(DryRun, {"rules": _rules_to_try(page, tool)})
            dry_run = await dry_run_rules(page.context, tool.name, wanted)
            return await _render_tool(page, tool, form_of(tool), dry_run=dry_run)
        if intent == "accept":
            await page.run_once(tools.accept_tool, tool.name, _revision(page))
        else:
            await _save(page, tool.name, lambda: _edit_for(intent, tool, page.form))
    except AffectsOthers as warning:
        return await _ask_first(page, tool.name, warning)
    except Problem as problem:
        return await _render_failure(page, tool, intent, problem)
    return redirect(f"/console/tools/{tool.name}?done=saved")


def _edit_for(intent: str, tool: ToolView, form: Form) -> PolicyEdit:
    if intent == "reset":
        return PolicyEdit(reset=True)
    if intent == "draft":
        return policy_form.edit_from_draft(form)
    if intent in ("add_rule", "remove_rule"):
        return PolicyEdit(patch={"rules": policy_form.rules_from(tool, form)})
    return policy_form.edit_from(tool, form)


def _rules_to_try(page: PageRequest, tool: ToolView) -> list[JsonObject]:
    if "number" in page.form and _revision(page) != str(tool.revision):  # the number may now be another rule's
        raise Problem("precondition_failed", "")
    return policy_form.rules_from(tool, page.form)


async def _save(page: PageRequest, name: str, read_edit: Callable[[], PolicyEdit]) -> None:
    """The edit is read late, since a form that is sent twice no longer fits the tool the second time."""

    async def save() -> None:
        await tools.edit_tool(page.context, name, read_edit(), _revision(page), "despite_others" in page.form)

    await submissions.run_once(page.context, save)


async def _ask_first(page: PageRequest, name: str, warning: AffectsOthers) -> Response:
    response = await page.render("dependants.html", name=name, effects=warning.effects, form=page.form)
    response.status_code = 409
    return response


async def _render_failure(page: PageRequest, tool: ToolView, intent: str, problem: Problem) -> Response:
    """An edit that failed comes back as it was typed, in a form that can be sent again."""
    if intent not in ("save", "preview"):
        problem = _reworded(problem, tool.name, "This is how it is now.")
        return await _render_tool(page, tool, form_of(tool), problem=problem)
    if problem.code != "precondition_failed":
        return await _render_tool(page, tool, page.form, problem=problem)
    tool = await _current_tool(page)
    problem = _reworded(problem, tool.name, "Below is its new policy with your edits. Check it, and save again.")
    return await _render_tool(page, tool, policy_form.on_current_policy(tool, page.form), problem=problem)


async def _current_tool(page: PageRequest) -> ToolView:
    await tools.refresh_tools(page.context)  # the page after a change may be served by another node
    return await tools.get_tool(page.context, page.path_params["name"])


def _revision(page: PageRequest) -> str:
    revision = page.form.get("revision", "")
    if not revision.isdecimal():  # such as "*", which would match any
        raise Problem("invalid_form", "This form is incomplete. Open the tool's page, and make the change there.")
    return revision


def _reworded(problem: Problem, name: str, advice: str) -> Problem:
    if problem.code != "precondition_failed":
        return problem
    message = f"Conflict: {name} has changed since this page was loaded, so nothing was saved."
    return Problem("conflict", f"{message} {advice}")


async def _render_list(page: PageRequest, problem: Problem | None = None) -> Response:
    await tools.refresh_tools(page.context)
    query = page.parse_query(tools.ToolQuery)
    found = await tools.list_tools(page.context, query)
    source = None
    if query.source:
        listed = await sources.list_sources(page.context, Paging(limit=1000))
        source = next((each for each in listed.items if each.name == query.source), None)
    may_write = tools.patch_tool.allows(page.context)
    return await page.render("tools.html", problem, page=found, source=source, may_write=may_write)


async def _render_tool(
    page: PageRequest,
    tool: ToolView,
    form: Form,
    *,
    preview: ToolView | None = None,
    dry_run: DryRunView | None = None,
    problem: Problem | None = None,
) -> Response:
    history = await page.run_if_allowed(activity.list_changes, activity.ChangeQuery(target=tool.name, limit=20))
    draft = await tools.draft_policy(page.context, tool.name)
    return await page.render(
        "tool.html",
        problem,
        tool=tool,
        form=form,
        sent=page.form,
        seen=preview or tool,
        draft=draft,
        dry_run=dry_run,
        examples=policy_form.examples_for(tool, draft),
        parameters=policy_form.parameter_paths(tool),
        history=history,
        may_write=tools.patch_tool.allows(page.context),
    )
