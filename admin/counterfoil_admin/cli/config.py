"""`counterfoil config`: checks a file, and compares or applies its policies, as a CI job would."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import mask_echoes
from counterfoil_admin.cli.remote import admin_api
from counterfoil_admin.cli.terminal import HomeOption, JsonOption, UrlOption, cell, group, note, print_json, print_table

config = group("Check a config file, and compare or apply its policies.")

FileArgument = Annotated[Path, typer.Argument(metavar="FILE")]
UnmatchedOption = Annotated[bool, typer.Option("--allow-unmatched", help="Accept a policy that matches no tool.")]

# What `config check` shows of a source, by its kind. Every other kind is reached over HTTP.
_SHOWN_FIELDS = {
    "stdio": {"command", "args", "env"},
    "python": {"python"},
    "openapi": {"openapi", "base_url", "headers", "query"},
}
_SHOWN_HTTP_FIELDS = {"url", "headers"}


@config.command("check")
def check_config(
    file: FileArgument,
    strict: Annotated[
        bool, typer.Option("--strict", help="Start the sources too, and check the policies against their tools.")
    ] = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Read a config, ours or an assistant's, and start nothing. Secrets are masked.

    With --strict, it exits 1 on any warning, on a source that is down, and on a policy that matches or fits no tool.
    """
    from counterfoil.config.loading import load_config
    from counterfoil.sources.kinds import why_unstartable

    loaded = load_config(file)
    sources = loaded.config.sources
    entries = {}
    for name, source in sources.items():
        entries[name] = source.model_dump(include=_SHOWN_FIELDS.get(source.kind, _SHOWN_HTTP_FIELDS))
    entries = mask_echoes(entries, loaded.secrets)
    if as_json:
        print_json({"sources": entries})
    else:
        print(f"{file} is valid. Sources: {len(sources)}. Policies: {len(loaded.config.tools)}.")
        print_table(None, [[f"  {name}", sources[name].kind, cell(_target(entry))] for name, entry in entries.items()])

    for warning in loaded.warnings:
        note(f"Warning: {warning}")
    for name, source in sources.items():
        reason = why_unstartable(source)
        if reason:
            note(mask_echoes(f"Warning: source {name} would not start here: {reason}.", loaded.secrets))
    if not strict:
        return

    from counterfoil_admin.setup.doctor import strict_faults

    faults = strict_faults(loaded)
    for fault in faults:
        note(f"Error: {fault}")
    if faults or loaded.warnings:
        raise typer.Exit(1)


def _target(entry: JsonObject) -> str:
    """A source's URL, OpenAPI document, Python module or command line."""
    return (
        entry.get("url")
        or entry.get("openapi")
        or entry.get("python")
        or shlex.join([entry["command"], *entry["args"]])
    )


@config.command("diff")
def diff_config(
    file: FileArgument,
    allow_unmatched: UnmatchedOption = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Compare a file's policies with the running server's. Exits 1 if they differ, or a policy does not fit."""
    diff = admin_api(home, url).send("POST", "config", "diff", body=_policy_file(file, allow_unmatched))
    if as_json:
        print_json(diff)
    else:
        _print_differences(diff["differences"], f"The server has the policies of {file}.")
        for fault in diff["faults"]:
            print(cell(fault))
    if diff["differences"] or diff["faults"]:
        raise typer.Exit(1)


@config.command("apply")
def apply_config(
    file: FileArgument,
    allow_unmatched: UnmatchedOption = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Give the running server a file's policies, all or none, and remove every override. No source is started."""
    applied = admin_api(home, url).send("POST", "config", "apply", body=_policy_file(file, allow_unmatched))
    if as_json:
        print_json(applied)
        return
    _print_differences(applied["differences"], "No tool's policy has changed.")
    for override in applied["removed_overrides"]:
        print(
            cell(f"Removed the override {override['tool']}.{override['field']} = {jsontext.dumps(override['value'])}")
        )
    print(f"The server now has the policies of {file}.")


def _policy_file(file: Path, allow_unmatched: bool) -> JsonObject:
    from counterfoil.config.loading import load_policies

    return {"tools": load_policies(file), "allow_unmatched": allow_unmatched}


def _print_differences(differences: list[JsonObject], if_none: str) -> None:
    if not differences:
        print(if_none)
    for each in differences:
        print(f"{each['tool']}.{each['field']}")
        print(f"  - server: {cell(jsontext.dumps(each['server']))}{' (an override)' if each['is_override'] else ''}")
        print(f"  + file:   {cell(jsontext.dumps(each['file']))}")
