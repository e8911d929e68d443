"""Options that many commands share."""

from pathlib import Path
from typing import Annotated

import typer

HomeOption = Annotated[
    Path | None,
    typer.Option("--home", envvar="COUNTERFOIL_HOME", metavar="DIR", help="The folder for the database and keys."),
]
UrlOption = Annotated[
    str | None,
    typer.Option("--url", envvar="COUNTERFOIL_URL", metavar="URL", help="Another server; needs COUNTERFOIL_TOKEN."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
LimitOption = Annotated[int, typer.Option("--limit", min=1, metavar="N", help="How many to show.")]
ScopeOption = Annotated[str, typer.Option("--scope", metavar="SCOPES", help='Such as "mcp traces:read".')]


def group(summary: str) -> typer.Typer:
    return typer.Typer(help=summary, no_args_is_help=True, rich_markup_mode=None, add_completion=False)
