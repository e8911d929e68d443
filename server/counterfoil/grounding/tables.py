"""The rows of the tables in a text, as records: CSV, TSV, Markdown, TOON, HTML, and what a terminal prints."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from counterfoil.grounding.ids import is_id_label
from counterfoil.util.jsontext import JsonObject

_SPACES = " "  # stands for a delimiter where the columns are only lined up
_DELIMITERS = ("\t", "|", ",", ";")
_LONGEST_HEADER = 2000
_MOST_LINES_IN_A_ROW = 50
_TOON_HEADER = re.compile(r"[\w.-]*\[#?[0-9]+[|\t]?\]\{(.+)\}:")
_RULE = re.compile(r"[\s|:+=\u2500-\u257f-]+")
_DRAWN_BAR = re.compile(r"[\u2502\u2503\u2506\u2551]")
_UNESCAPED_BAR = re.compile(r"(?<!\\)\|")
_GAP = re.compile(" {2,}")
_WORD = re.compile(r"\S+")
_COLUMN_NAME = re.compile(r"[^\W\d][\w .#/()%$?-]{0,39}|#|")
_SQLITE_ROW = re.compile(r"([0-9]+)\|[^\W\d]")  # its shell prints no header, and the key usually comes first
_OPENING_QUOTE = re.compile(r'(?:^|[,;\t]) ?"')
_HTML_ROW = re.compile(r"<tr\b[^<>]*>", re.IGNORECASE)
_HTML_CELL = re.compile(r"<t[dh]\b[^<>]*>", re.IGNORECASE)
_HTML_CELL_END = re.compile(r"</t[dhr]>", re.IGNORECASE)
_HTML_TAG = re.compile(r"<[^<>]*>")


@dataclass(frozen=True)
class _Header:
    line: str
    delimiter: str
    names: list[str]

    @cached_property
    def id_words(self) -> list[re.Match[str]]:
        """Where the id columns stand, if the columns are lined up with spaces."""
        found = _WORD.finditer(self.line) if self.delimiter == _SPACES else ()
        return [word for word in found if is_id_label(word[0])][:5]

    @cached_property
    def has_ids(self) -> bool:
        return bool(self.id_words) or any(map(is_id_label, self.names))


def records_in(text: str) -> Iterator[JsonObject]:
    yield from _html_records(text)
    if "\n" in text:
        yield from _text_records(_DRAWN_BAR.sub("|", text).splitlines())


def _html_records(text: str) -> Iterator[JsonObject]:
    for table in text.split("<table"):
        rows = [[_html_text(cell) for cell in _HTML_CELL.split(row)[1:]] for row in _HTML_ROW.split(table)[1:]]
        for cells in rows:
            yield from _labelled_id(cells)
        for cells in rows[1:]:
            yield dict(zip(rows[0], cells, strict=False))


def _html_text(cell: str) -> str:
    inside = _HTML_CELL_END.split(cell, maxsplit=1)[0]
    return _HTML_TAG.sub(" ", inside).strip()


def _text_records(lines: list[str]) -> Iterator[JsonObject]:
    header: _Header | None = None
    position = 0
    while position < len(lines):
        end = _row_end(lines, position) if header else position + 1
        line = "\n".join(lines[position:end])
        position = end
        if not line.strip():
            header = header if header and _resumes(header, lines[position : position + 1]) else None
        elif not _RULE.fullmatch(line):
            cells = _cells(line, header.delimiter if header else _delimiter_of(line))
            yield from _labelled_id(cells)
            if new := _new_header(line, cells, header):
                header = new
            elif header:
                yield _record(header, line, cells)
            elif row := _SQLITE_ROW.match(line):
                yield {"id": row[1]}


def _resumes(header: _Header, following: list[str]) -> bool:
    """A blank line ends a table, unless a whole row follows it."""
    cells = _cells("".join(following), header.delimiter)
    return header.delimiter != _SPACES and len(cells) == len(header.names) and cells[0].isdigit()


def _row_end(lines: list[str], start: int) -> int:
    """A quoted cell may run over several lines."""
    if lines[start].count('"') % 2 and _OPENING_QUOTE.search(lines[start]):
        for position in range(start + 1, min(start + _MOST_LINES_IN_A_ROW, len(lines))):
            if lines[position].count('"') % 2:
                return position + 1
    return start + 1


def _labelled_id(cells: list[str]) -> list[JsonObject]:
    """A table of one record has a field on each row: `| ID | 41 |`."""
    is_labelled = len(cells) == 2 and cells[1].isdigit() and cells[0][:1].isalpha() and is_id_label(cells[0])
    return [{cells[0]: cells[1]}] if is_labelled else []


def _new_header(line: str, cells: list[str], current: _Header | None) -> _Header | None:
    """The header that this line is, unless it is better read as a row under the current one."""
    if current and cells and cells[0].isdigit():
        return None
    new = _as_header(line)
    if not new or not current:
        return new
    if len(cells) != len(current.names):
        # Lined-up rows often lack a cell, and a wrapped row has few. Neither ends a table of ids.
        is_ragged = current.has_ids and (current.delimiter == _SPACES or new.delimiter != current.delimiter)
        return new if new.has_ids or not is_ragged else None
    # What came before was a sentence with a comma in it.
    return new if new.has_ids and not current.has_ids and not _labelled_id(cells) else None


def _as_header(line: str) -> _Header | None:
    if len(line) > _LONGEST_HEADER:
        return None
    toon = _TOON_HEADER.fullmatch(line.strip())
    listed = toon[1] if toon else line
    delimiter = _delimiter_of(listed)
    header = _Header(line, delimiter, _cells(listed, delimiter))
    if delimiter == _SPACES and len(header.names) == 1:
        # With single spaces, only capitals tell "ID Age Description" from a sentence.
        is_titled = all(word[0].isupper() for word in listed.split())
        return header if header.has_ids and (is_titled or is_id_label(listed.strip())) else None
    if header.has_ids:  # then the other columns may be called anything
        return header
    return header if len(header.names) > 1 and all(map(_COLUMN_NAME.fullmatch, header.names)) else None


def _record(header: _Header, line: str, cells: list[str]) -> JsonObject:
    names = header.names
    if len(cells) == len(names) or 1 < len(cells) < len(names):
        record = dict(zip(names, cells, strict=False))
    elif len(cells) > len(names) and header.delimiter != _SPACES:
        # Some cell holds the delimiter, so only the two ends are sure.
        record = {names[0]: cells[0], names[-1]: cells[-1]}
    else:
        record = {}
    if header.id_words and (len(cells) != len(names) or not any(map(is_id_label, names))):
        record |= _ids_by_position(header, line)
    return record


def _ids_by_position(header: _Header, line: str) -> JsonObject:
    """What stands right under each id column's name, as in the output of pandas or ps."""
    found = list(_WORD.finditer(line))
    if "  " not in line.strip() and len(found) < max(3, len(header.names)):  # a footer such as "2 tasks"
        return {}
    return {
        name[0]: word[0]
        for name in header.id_words
        for word in reversed(found)
        if word.start() < name.end() and name.start() < word.end()
    }


def _delimiter_of(line: str) -> str:
    return next((each for each in _DELIMITERS if each in line), _SPACES)


def _cells(line: str, delimiter: str) -> list[str]:
    line = line.strip(" ")
    if delimiter == _SPACES:
        cells = _GAP.split(line)
    elif delimiter == "|":
        cells = _UNESCAPED_BAR.split(line.removeprefix("|").removesuffix("|"))
    elif '"' not in line:
        cells = line.split(delimiter)
    else:
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:  # a field past the reader's limit, or a stray quote
            cells = []
    return [cell.strip(" *`") for cell in cells]


def with_named_cells(rows: list[Any], columns: Any = None) -> list[Any]:
    """Rows that are lists, as records. Their columns are named beside them or in the first row."""
    if not rows or not all(isinstance(row, list) and row for row in rows):
        return rows
    first = rows[0]
    if isinstance(columns, list):
        names = [str(column.get("name") if isinstance(column, dict) else column) for column in columns]
    elif all(isinstance(cell, str) for cell in first) and _are_column_names(first):
        names = first
    elif len(first) == 1 or any(isinstance(cell, str) for cell in first[1:]):
        names = ["id"]  # as a SQL driver prints them, where the key usually comes first
    else:
        names = []
    return [dict(zip(names, row, strict=False)) | {"cells": row[len(names) :]} for row in rows]


def _are_column_names(cells: list[str]) -> bool:
    return any(map(is_id_label, cells)) or all(map(_COLUMN_NAME.fullmatch, cells))
