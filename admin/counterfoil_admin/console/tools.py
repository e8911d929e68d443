"""The pages for tools, and the form that edits a policy."""

from typing import Any
from urllib.parse import urlencode

from starlette.responses import Response

from counterfoil.catalog import schemas
from counterfoil.catalog.policy import difference
from counterfoil.errors import Problem
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.paths import format_path
from counterfoil.util.redaction import MASK
from counterfoil_admin.console.formats import pretty
from counterfoil_admin.console.pages import PageRequest, console_page
from counterfoil_admin.console.sessions import Form
from counterfoil_admin.http.messages import redirect
from counterfoil_admin.operations import activity, submissions, tools
from counterfoil_admin.operations.tools import ToolView

# A policy's fields, by the kind of input that edits them.
_SWITCHES = ("enabled", "require_receipt", "require_approval", "show_receipt", "pin", "watch")
_ONE_LINE_TEXTS = ("effect", "repeat", "rate_limit", "grounds", "failed_if")
_JSON_OBJECTS = ("confirm", "preview", "fixed", "defaults")
_PARAMETER_LISTS = ("grounded", "redact")
_RENAME_PREFIX = "rename:"


@console_page
async def show_all(page: PageRequest) -> Response:
    return await _render_list(page)


@console_page
async def switch(page: PageRequest) -> Response:
    name = page.path_params["name"]
    field = page.form.get("field", "")
    if field not in _SWITCHES:
        raise Problem("invalid_request", "That is not a switch.")
    try:
        await page.run_once(tools.patch_tool, name, {field: page.form.get("to") == "on"}, _revision(page))
    except Problem as problem:
        return await _render_list(page, _reworded(problem, name))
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
    intent = page.form.get("intent")
    revision = _revision(page)

    async def save() -> None:
        await tools.patch_tool(page.context, tool.name, _patch_from(tool, page.form), revision)

    try:
        if intent == "preview":
            preview = await tools.preview_tool(page.context, tool.name, _patch_from(tool, page.form), revision)
            return await _render_tool(page, tool, page.form, preview=preview)
        if intent == "reset":
            await page.run_once(tools.reset_tool, tool.name, revision)
        elif intent == "accept":
            await page.run_once(tools.accept_tool, tool.name, revision)
        else:
            await submissions.run_once(page.context, save)
    except Problem as problem:
        # An edit that failed comes back as it was typed. The other two buttons send no policy.
        form = form_of(tool) if intent in ("reset", "accept") else page.form
        return await _render_tool(page, tool, form, problem=_reworded(problem, tool.name))
    return redirect(f"/console/tools/{tool.name}?done=saved")


async def _current_tool(page: PageRequest) -> ToolView:
    await tools.refresh_tools(page.context)  # the page after a change may be served by another node
    return await tools.get_tool(page.context, page.path_params["name"])


def _revision(page: PageRequest) -> str:
    revision = page.form.get("revision", "")
    if not revision.isdecimal():  # such as "*", which would match any
        raise Problem("invalid_form", "This form is incomplete. Reload the page and try again.")
    return revision


def _reworded(problem: Problem, name: str) -> Problem:
    if problem.code != "precondition_failed":
        return problem
    return Problem(
        "conflict",
        f"Conflict: {name} has changed since this page was loaded, so nothing was saved. "
        "Reload it, and make your change again.",
    )


async def _render_list(page: PageRequest, problem: Problem | None = None) -> Response:
    await tools.refresh_tools(page.context)
    found = await tools.list_tools(page.context, page.parse_query(tools.ToolQuery))
    return await page.render("tools.html", problem, page=found, may_write=tools.patch_tool.allows(page.context))


async def _render_tool(
    page: PageRequest, tool: ToolView, form: Form, *, preview: ToolView | None = None, problem: Problem | None = None
) -> Response:
    history = await page.run_if_allowed(activity.list_changes, activity.ChangeQuery(target=tool.name, limit=20))
    return await page.render(
        "tool.html",
        problem,
        tool=tool,
        form=form,
        seen=preview or tool,
        parameters=_parameter_paths(tool),
        history=history,
        may_write=tools.patch_tool.allows(page.context),
    )


def _parameter_paths(tool: ToolView) -> list[str]:
    """Those in its schema, and any others that its policy names."""
    policy = tool.model_dump()
    declared = map(format_path, schemas.parameter_paths(tool.source_definition["inputSchema"]))
    return list(dict.fromkeys([*declared, *policy["rename"], *policy["grounded"], *policy["redact"]]))


# From a policy to a form, and back


def form_of(tool: ToolView) -> Form:
    policy = tool.model_dump()
    fields = [
        ("revision", str(tool.revision)),
        ("description", policy["description"] or ""),
        ("timeout_seconds", f"{policy['timeout_seconds']:g}"),
    ]
    for name in _SWITCHES:
        if policy[name]:
            fields.append((name, "on"))
    for name in _ONE_LINE_TEXTS:
        # A browser drops line breaks from such a field, which would then look like an edit.
        lines = (policy[name] or "").splitlines()
        fields.append((name, " ".join(lines)))
    for name in _JSON_OBJECTS:
        fields.append((name, pretty(policy[name]) if policy[name] else ""))
    for name in _PARAMETER_LISTS:
        fields += [(name, path) for path in policy[name]]
    for path, new_name in policy["rename"].items():
        fields.append((_RENAME_PREFIX + path, new_name))
    return Form(fields)


def _patch_from(tool: ToolView, form: Form) -> JsonObject:
    """A merge patch of only what was edited, so that other fields make no override and masked values are kept."""
    before = _policy_from(form_of(tool))
    after = _policy_from(form)
    for name in ("fixed", "defaults"):
        edited = after[name] if isinstance(after[name], dict) else {}
        for path, value in (before[name] or {}).items():
            if value == MASK and isinstance(edited.get(path), dict):  # a patch would merge it with what is hidden
                raise Problem("invalid_policy", f"{name}: to replace {path} with an object, first save without it.")
    return {name: difference(before[name], value) for name, value in after.items() if value != before[name]}


def _policy_from(form: Form) -> JsonObject:
    policy: JsonObject = {name: name in form for name in _SWITCHES}
    for name in ("description", *_ONE_LINE_TEXTS):
        policy[name] = form.get(name, "").replace("\r\n", "\n").strip() or None
    for name in ("timeout_seconds", *_JSON_OBJECTS):
        policy[name] = _parse_json(name, form.get(name, ""))
    for name in _PARAMETER_LISTS:
        policy[name] = sorted(form.getlist(name))
    policy["rename"] = {}
    for key, new_name in form.items():
        if key.startswith(_RENAME_PREFIX) and new_name.strip():
            policy["rename"][key.removeprefix(_RENAME_PREFIX)] = new_name.strip()
    return policy


def _parse_json(name: str, text: str) -> Any:
    if not text.strip():
        return None
    try:
        return jsontext.loads_input(text.encode())
    except ValueError as error:
        expected = "a number" if name == "timeout_seconds" else f"valid JSON ({error})"
        raise Problem("invalid_policy", f"{name}: this is not {expected}.") from None
