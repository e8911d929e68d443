"""`counterfoil tools` and `counterfoil sources`. Each command is one request to the admin API."""

from typing import Annotated, Any

import typer

from counterfoil.errors import Problem
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.cli.remote import admin_api
from counterfoil_admin.cli.terminal import (
    Columns,
    HomeOption,
    JsonOption,
    UrlOption,
    group,
    note,
    print_json,
    print_list,
    print_record,
    time_column,
)

tools = group("Read and change tools.")
sources = group("See and reload the servers behind the gateway.")

ToolArgument = Annotated[str, typer.Argument(metavar="TOOL")]

_GUARDS = ("grounded", "confirm", "require_approval", "rules")
_TOOL_COLUMNS: Columns = {
    "name": "name",
    "source": "source",
    "enabled": "enabled",
    "receipt": "require_receipt",
    "guards": lambda tool: "unguarded" if tool["unguarded"] else ", ".join(filter(tool.get, _GUARDS)),
    "renamed": lambda tool: ", ".join(f"{old} > {new}" for old, new in tool["rename"].items()),
    "problems": lambda tool: " ".join(tool["problems"]),
}
_SOURCE_COLUMNS: Columns = {
    "name": "name",
    "kind": "kind",
    "state": "state",
    "since (utc)": time_column("since"),
    "tools": "tools",
    "last error": "last_error",
}


@tools.command("list")
def list_tools(as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """List every tool."""
    page = admin_api(home, url).collect("tools")
    print_list(page, _TOOL_COLUMNS, as_json, "No tools. `counterfoil sources list` may say why.")


@tools.command()
def show(name: ToolArgument, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Show a tool's schema and policy."""
    print_record(admin_api(home, url).send("GET", "tools", name), as_json)


@tools.command()
def enable(name: ToolArgument, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Switch a tool on."""
    tool = admin_api(home, url).send("POST", "tools", name, "enable")
    _report(tool, "is enabled", as_json)


@tools.command()
def disable(name: ToolArgument, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Switch a tool off."""
    tool = admin_api(home, url).send("POST", "tools", name, "disable")
    _report(tool, "is disabled", as_json)


@tools.command("set")
def set_policy(
    name: ToolArgument,
    settings: Annotated[list[str], typer.Argument(metavar="FIELD=VALUE...")],
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Set policy fields, such as require_receipt=true rate_limit=10/minute fixed.repo_path=/srv/repo.

    A value is read as JSON if it is JSON, and as text otherwise. `null` removes the setting.
    """
    patch = _parse_settings(settings)
    tool = admin_api(home, url).send("PATCH", "tools", name, body=patch)
    _report(tool, f"has its {', '.join(patch)} set", as_json)


@tools.command()
def dry_run(
    name: ToolArgument,
    when: Annotated[str | None, typer.Option(metavar="CEL", help="A new rule. Default: only the tool's own.")] = None,
    then: Annotated[str, typer.Option(metavar="deny|approve|allow", help="What the new rule does.")] = "deny",
    since: Annotated[str | None, typer.Option(metavar="TIME", help="A time, or an age such as 7d.")] = None,
    limit: Annotated[int, typer.Option(metavar="N", help="How many of the newest calls to try.")] = 200,
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Show what rules would have done to a tool's recent calls. Nothing is changed."""
    api = admin_api(home, url)
    body: JsonObject = {"since": since, "limit": limit}
    if when is not None:
        rules = api.send("GET", "tools", name)["rules_by_layer"]
        overrides = [{"when": rule["when"], "then": rule["then"]} for rule in rules if rule["layer"] == "override"]
        body["rules"] = [*overrides, {"when": when, "then": then}]
    result = api.send("POST", "tools", name, "dry-run", body=body)
    columns: Columns = {
        "call": "id",
        "started (utc)": time_column("started_at"),
        "client": "client",
        "was": "status",
        "would": "outcome",
        "rule": lambda call: call["rule"] and call["rule"].get("fault", call["rule"]["when"]),
    }
    print_list(result | {"next_cursor": None}, columns, as_json, "No call would have been stopped.")
    if not as_json:
        noun = "call" if result["tried"] == 1 else "calls"
        counts = "{deny} denied, {approve} held, {pass} passed, {unknown} unknown".format(**result["counts"])
        note(f"Of {result['tried']} {noun}: {counts}.")


@tools.command()
def rename_param(
    name: ToolArgument,
    old: Annotated[str, typer.Argument(metavar="OLD", help="Its path, such as status or filter.status.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The name that callers will see.")],
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Rename a parameter. Renaming it to its original name undoes that."""
    tool = admin_api(home, url).send("POST", "tools", name, "rename-parameter", body={"old": old, "new": new})
    _report(tool, f"now takes {old} as {new}", as_json)


@tools.command()
def reset(name: ToolArgument, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Drop a tool's overrides, and go back to the config's policy."""
    tool = admin_api(home, url).send("DELETE", "tools", name, "overrides")
    _report(tool, "follows the config again", as_json)


@tools.command()
def accept(name: ToolArgument, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Accept a source's change to a tool's definition or hints."""
    tool = admin_api(home, url).send("POST", "tools", name, "accept")
    _report(tool, "is accepted as its source defines it", as_json)


@sources.command("list")
def list_sources(as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """List sources, with each one's state and last error."""
    page = admin_api(home, url).collect("sources")
    print_list(page, _SOURCE_COLUMNS, as_json, "The config names no sources.")
    for source in page["items"]:
        for skipped in source["skipped"]:
            note(f"Warning: {source['name']} cannot serve {skipped}.")


@sources.command()
def reload(as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Read the config again."""
    reloaded = admin_api(home, url).send("POST", "sources", "reload")
    print_list(reloaded, _SOURCE_COLUMNS, as_json, "The config names no sources.")
    for warning in reloaded["warnings"]:
        note(f"Warning: {warning}")


@sources.command()
def forget(name: str, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Free the tool names, and drop the overrides, of a source that has left the config."""
    print_record(admin_api(home, url).send("DELETE", "sources", name), as_json)


def _parse_settings(settings: list[str]) -> JsonObject:
    """Makes a merge patch from `FIELD=VALUE` and `FIELD.ENTRY=VALUE`."""
    patch: JsonObject = {}
    for setting in settings:
        key, equals_sign, text = setting.partition("=")
        if not equals_sign:
            raise Problem("invalid_option", "Write each setting as FIELD=VALUE, such as require_receipt=true.")
        field, dot, entry = key.partition(".")
        field = field.replace("-", "_")
        value = _parse_value(field, text)
        if not dot:
            patch[field] = value
        elif isinstance(patch.get(field), dict):
            patch[field][entry] = value
        else:
            patch[field] = {entry: value}
    return patch


def _parse_value(field: str, text: str) -> Any:
    if field == "description" and text != "null":  # it is text, even if it reads as JSON
        return text
    try:
        return jsontext.loads(text)
    except ValueError as error:
        if text.startswith(("{", "[")):
            raise Problem("invalid_json", f"The value of {field} is not valid JSON: {error}.") from None
        return text


def _report(tool: JsonObject, outcome: str, as_json: bool) -> None:
    if as_json:
        print_json(tool)
        return
    print(f"{tool['name']} {outcome} (revision {tool['revision']}).")
    for problem in tool["problems"]:
        note(f"Warning: {problem}")
