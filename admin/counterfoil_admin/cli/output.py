"""Prints for people or for scripts. Text from a tool or a client never reaches the terminal as control codes."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from counterfoil.telemetry.logs import printable
from counterfoil.util.jsontext import JsonObject, scrub_text

Columns = Mapping[str, str | Callable[[JsonObject], Any]]
"""Each heading, and the field or the function that fills it."""

_COLOURS = {
    "succeeded": "green",
    "up": "green",
    "ok": "green",
    "warning": "yellow",
    "verified": "green",
    "failed": "red",
    "down": "red",
    "refused": "yellow",
    "unknown": "bold magenta",
}


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def note(message: str) -> None:
    print(printable(scrub_text(message)), file=sys.stderr)


def cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None or value in ("", [], {}):
        return "-"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return printable(scrub_text(text)).replace("\n", r"\n")


def when(field: str) -> Callable[[JsonObject], str | None]:
    return lambda item: item[field] and item[field][:19].replace("T", " ")


def print_list(page: JsonObject, columns: Columns, as_json: bool, empty: str) -> None:
    if as_json:
        print_json(page)
    elif not page["items"]:
        note(empty)
    else:
        print_table(list(columns), [row_of(item, columns) for item in page["items"]])
        for item in page["items"]:
            if item.get("problem"):
                note(f"{row_of(item, columns)[0]}: {item['problem']}")
        if page["next_cursor"]:
            note("There are more. Raise --limit to see them.")


def row_of(item: JsonObject, columns: Columns) -> list[str]:
    return [cell(item[field] if isinstance(field, str) else field(item)) for field in columns.values()]


def print_record(record: JsonObject, as_json: bool) -> None:
    if as_json:
        print_json(record)
    else:
        print_table(None, [[name, cell(value)] for name, value in record.items()])


def print_table(headings: Sequence[str] | None, rows: Sequence[Sequence[str]]) -> None:
    """Nothing is cut or folded, so that an id or a receipt can be copied whole."""
    from rich.cells import cell_len
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    lines = [[heading.upper() for heading in headings], *rows] if headings else rows
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        text = Text()
        for value, width in zip(line, widths, strict=True):
            text.append(value, "bold" if headings and not number else _COLOURS.get(value))
            text.append(" " * (width - cell_len(value) + 2))
        text.rstrip()
        console.print(text)
