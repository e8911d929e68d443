"""`counterfoil config check`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import mask_echoes
from counterfoil_admin.cli.options import HomeOption, JsonOption, group
from counterfoil_admin.cli.output import cell, note, print_json, print_table

if TYPE_CHECKING:
    from counterfoil.config.model import SourceConfig

config = group("Check a config file.")


@config.command()
def check(
    file: Annotated[Path, typer.Argument(metavar="FILE")], as_json: JsonOption = False, home: HomeOption = None
) -> None:
    """Read a config, ours or an assistant's, and start nothing. Secrets are masked."""
    from counterfoil.config.loading import load_config
    from counterfoil.sources.kinds import why_unstartable

    loaded = load_config(file)
    sources = loaded.config.sources
    shown = mask_echoes({name: _describe(source) for name, source in sources.items()}, loaded.secrets)
    if as_json:
        print_json({"sources": shown})
    else:
        print(f"{file} is valid. Sources: {len(sources)}. Policies: {len(loaded.config.tools)}.")
        print_table(None, [[f"  {name}", sources[name].kind, cell(_target(entry))] for name, entry in shown.items()])
    for warning in loaded.warnings:
        note(f"Warning: {warning}")
    for name, source in sources.items():
        if reason := why_unstartable(source):
            note(mask_echoes(f"Warning: source {name} would not start here: {reason}.", loaded.secrets))


def _describe(source: "SourceConfig") -> JsonObject:
    fields = {"stdio": {"command", "args", "env"}, "python": {"python"}}.get(source.kind, {"url", "headers"})
    return source.model_dump(include=fields)


def _target(entry: JsonObject) -> str:
    return entry.get("url") or entry.get("python") or shlex.join([entry["command"], *entry["args"]])
