"""The options that commands share, and their output. Text from a tool or a client is never printed as control codes."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from counterfoil.telemetry.logs import printable
from counterfoil.util.jsontext import JsonObject, scrub_text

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

Columns = Mapping[str, str | Callable[[JsonObject], Any]]
"""Each heading of a table, and the field or the function that fills its cells."""

_COLOURS = {
    "succeeded": "green",
    "up": "green",
    "ok": "green",
    "verified": "green",
    "warning": "yellow",
    "refused": "yellow",
    "failed": "red",
    "down": "red",
    "unknown": "bold magenta",
}


def group(summary: str) -> typer.Typer:
    """A command with subcommands."""
    return typer.Typer(help=summary, no_args_is_help=True, rich_markup_mode=None, add_completion=False)


def note(message: str) -> None:
    """Prints to stderr, which leaves stdout for what a script would read."""
    print(printable(scrub_text(message)), file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def cell(value: Any) -> str:
    """Any JSON value, as one line of text."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None or value in ("", [], {}):
        return "-"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return printable(scrub_text(text)).replace("\n", r"\n")


def short_time(iso_time: str | None) -> str | None:
    """To the second, and without the zone."""
    return iso_time[:19].replace("T", " ") if iso_time else None


def time_column(field: str) -> Callable[[JsonObject], str | None]:
    return lambda item: short_time(item[field])


def row_of(item: JsonObject, columns: Columns) -> list[str]:
    row = []
    for column in columns.values():
        value = item[column] if isinstance(column, str) else column(item)
        row.append(cell(value))
    return row


def print_list(page: JsonObject, columns: Columns, as_json: bool, if_empty: str) -> None:
    if as_json:
        print_json(page)
        return
    if not page["items"]:
        note(if_empty)
        return
    rows = [row_of(item, columns) for item in page["items"]]
    print_table(list(columns), rows)
    for item, row in zip(page["items"], rows, strict=True):
        if item.get("problem"):
            note(f"{row[0]}: {item['problem']}")
    if page["next_cursor"]:
        note("There are more. Raise --limit to see them.")


def print_record(record: JsonObject, as_json: bool) -> None:
    if as_json:
        print_json(record)
    else:
        print_table(None, [[name, cell(value)] for name, value in record.items()])


def print_table(headings: Sequence[str] | None, rows: Sequence[Sequence[str]]) -> None:
    """Nothing is cut or wrapped, so that an id or a receipt can be copied whole."""
    from rich.cells import cell_len
    from rich.console import Console
    from rich.text import Text

    lines = list(rows)
    if headings:
        lines.insert(0, [heading.upper() for heading in headings])
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    console = Console(soft_wrap=True)
    for index, line in enumerate(lines):
        is_heading = bool(headings) and index == 0
        text = Text()
        for value, width in zip(line, widths, strict=True):
            text.append(value, "bold" if is_heading else _COLOURS.get(value))
            text.append(" " * (width - cell_len(value) + 2))
        text.rstrip()
        console.print(text)
