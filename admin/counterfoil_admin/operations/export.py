"""Streams traces as JSON Lines or CSV."""

import csv
import io
from collections.abc import AsyncIterator, Iterable
from typing import Any, Literal

from starlette.responses import StreamingResponse

from counterfoil.calls.masking import column_text
from counterfoil.util import jsontext
from counterfoil_admin.operations.base import Context, needs
from counterfoil_admin.operations.traces import TraceFilter, TraceView, all_traces

MEDIA_TYPES = {"jsonl": "application/x-ndjson", "csv": "text/csv"}
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # and their full-width forms
_LINE_BREAKS = {0x85: r"\u0085", 0x2028: r"\u2028", 0x2029: r"\u2029"}  # legal in JSON, but some readers split there


class ExportQuery(TraceFilter):
    format: Literal["jsonl", "csv"] = "jsonl"


@needs("traces:read")
async def export_traces(context: Context, query: ExportQuery) -> StreamingResponse:
    """Stream every matching trace, newest first."""
    pages = all_traces(context, query)
    first = await anext(pages)  # before the headers, so that a failure is an error and not an empty file

    def write(page: list[TraceView]) -> str:
        traces = [trace.model_dump(mode="json") for trace in page]
        if query.format == "csv":
            return _csv_rows(trace.values() for trace in traces)
        return "".join(jsontext.dumps(trace).translate(_LINE_BREAKS) + "\n" for trace in traces)

    async def body() -> AsyncIterator[str]:
        yield (_csv_rows([TraceView.model_fields]) if query.format == "csv" else "") + write(first)
        async for page in pages:
            yield write(page)

    headers = {"Content-Disposition": f'attachment; filename="traces.{query.format}"', "Cache-Control": "no-store"}
    return StreamingResponse(body(), media_type=MEDIA_TYPES[query.format], headers=headers)


def csv_cell(value: Any) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    text = "" if value is None else column_text(value if isinstance(value, str) else jsontext.dumps(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r", "\n")) else text


def _csv_rows(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows([csv_cell(value) for value in row] for row in rows)
    return text.getvalue()
