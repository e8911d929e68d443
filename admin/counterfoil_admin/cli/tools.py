"""`counterfoil tools` and `counterfoil sources`."""

from typing import Annotated, Any

import typer

from counterfoil.errors import Problem
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.cli.options import HomeOption, JsonOption, UrlOption, group
from counterfoil_admin.cli.output import Columns, note, print_json, print_list, print_record, when
from counterfoil_admin.cli.remote import Remote

tools = group("Read and change tools.")
sources = group("See and reload the servers behind the gateway.")

ToolArgument = Annotated[str, typer.Argument(metavar="TOOL")]

_TOOLS: Columns = {
    "name": "name",
    "source": "source",
    "enabled": "enabled",
    "receipt": "require_receipt",
    "renamed": lambda tool: ", ".join(f"{old} > {new}" for old, new in tool["rename"].items()),
    "problems": lambda tool: " ".join(tool["problems"]),
}
_SOURCES: Columns = {
    "name": "name",
    "kind": "kind",
    "state": "state",
    "since (utc)": when("since"),
    "tools": "tools",
    "last error": "last_error",
}


@tools.command("list")
def list_tools(as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """List every tool."""
    print_list(Remote(home, url).collect("tools"), _TOOLS, as_json, "No tools. `counterfoil sources list` may say why.")


@tools.command()
def show(name: ToolArgument, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Show a tool's schema and policy."""
    print_record(Remote(home, url).send("GET", "tools", name), as_json)


@tools.command()
def enable(name: ToolArgument, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Switch a tool on."""
    _report(Remote(home, url).send("PATCH", "tools", name, body={"enabled": True}), "is enabled", as_json)


@tools.command()
def disable(name: ToolArgument, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Switch a tool off."""
    _report(Remote(home, url).send("PATCH", "tools", name, body={"enabled": False}), "is disabled", as_json)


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
    patch: JsonObject = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals:
            raise Problem("invalid_option", "Write each setting as FIELD=VALUE, such as require_receipt=true.")
        field, dot, entry = key.partition(".")
        field, value = field.replace("-", "_"), _value(field, text)
        earlier = patch[field] if isinstance(patch.get(field), dict) else {}
        patch[field] = {**earlier, entry: value} if dot else value
    _report(Remote(home, url).send("PATCH", "tools", name, body=patch), f"has its {', '.join(patch)} set", as_json)


@tools.command()
def rename_param(
    name: ToolArgument,
    old: Annotated[str, typer.Argument(metavar="OLD", help="The source's own path, such as filter.status_code.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The name that callers will see.")],
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Rename a parameter. `tools set TOOL rename.OLD=null` undoes it."""
    _report(
        Remote(home, url).send("PATCH", "tools", name, body={"rename": {old: new}}),
        f"now takes {old} as {new}",
        as_json,
    )


@tools.command()
def reset(name: ToolArgument, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Drop a tool's overrides, and go back to the config's policy."""
    _report(Remote(home, url).send("DELETE", "tools", name, "overrides"), "follows the config again", as_json)


@tools.command()
def accept(name: ToolArgument, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Accept a source's change to a tool's definition or hints."""
    _report(Remote(home, url).send("POST", "tools", name, "accept"), "is accepted as its source defines it", as_json)


@sources.command("list")
def list_sources(as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """List sources, with each one's state and last error."""
    print_list(Remote(home, url).collect("sources"), _SOURCES, as_json, "The config names no sources.")


@sources.command()
def reload(as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Read the config again."""
    reloaded = Remote(home, url).send("POST", "sources", "reload")
    print_list(reloaded, _SOURCES, as_json, "The config names no sources.")
    for warning in reloaded["warnings"]:
        note(f"Warning: {warning}")


@sources.command()
def forget(name: str, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Free the tool names, and drop the overrides, of a source that has left the config."""
    print_record(Remote(home, url).send("DELETE", "sources", name), as_json)


def _value(field: str, text: str) -> Any:
    if field == "description" and text != "null":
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
