"""Operations that read and export traces. A trace is the stored record of one call."""

import csv
import io
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, StrictFloat, StrictStr, WithJsonSchema
from sqlalchemy import Connection

from counterfoil.calls.masking import column_text
from counterfoil.errors import Problem
from counterfoil.outcomes.states import Status
from counterfoil.storage import plain_traces, traces
from counterfoil.util import clock, jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.models import Input
from counterfoil_admin.operations.base import Context, Label, Search, operation
from counterfoil_admin.operations.views import (
    BATCH_BYTES,
    FIRST_BATCH_ROWS,
    Download,
    Fetch,
    Page,
    Paging,
    RowProblem,
    StoredView,
    View,
    fetch_page,
    shaped_like,
)

EXPORT_MEDIA_TYPES = {"jsonl": "application/x-ndjson", "csv": "text/csv"}

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # and their full-width forms
# Legal in JSON, but some readers split there.
_LINE_BREAKS = {"\x85": r"\u0085", "\u2028": r"\u2028", "\u2029": r"\u2029"}
_MAX_EXPORT_ROWS = 400
_encode = msgspec.json.encode
_Chunk = tuple[bytes, str | None]
"""A part of an export, and the cursor for the next."""
_OFFSET_AFTER_SPACE = re.compile(r"(?<=:[0-9]{2})(\.[0-9]+)? ([0-9:]{2,5})$")


def _parse_time(value: Any) -> datetime:
    text = str(value)
    with suppress(ValueError):
        # In a query string, the + of a UTC offset arrives as a space.
        time = datetime.fromisoformat(_OFFSET_AFTER_SPACE.sub(r"\1+\2", text))
        return time if time.tzinfo else time.replace(tzinfo=UTC)
    has_unit = text[-1:].isalpha()
    if has_unit:
        with suppress(ValueError):
            return clock.now() - clock.parse_duration(text)
    raise ValueError("write a time like 2026-01-31T09:00:00Z, a date, or how long ago, like 15m or 7d")


Time = Annotated[datetime, BeforeValidator(_parse_time), WithJsonSchema({"type": "string"})]


class TraceFilter(Input):
    search: Search | None = Field(
        default=None,
        description="Words that must each be in the call's id, tool, client, subject, run, key or arguments, "
        "or in an action's result.",
    )
    tool: Label | None = None
    status: Status | None = None
    client: Label | None = None
    loose: bool = Field(default=False, description="A `tool` or `client` that no call has matches part of a name.")
    subject: Label | None = None
    source: Label | None = None
    code: Label | None = None
    unsent: bool = Field(default=False, description="Only calls that were refused or denied.")
    replayed: bool = Field(default=False, description="Only calls whose outcome was given again to a repeat.")
    run: Label | None = None
    since: Time | None = Field(
        default=None,
        description="Calls that started at or after this: an ISO 8601 time (UTC if it names no zone), "
        "or an age such as 15m.",
    )
    until: Time | None = Field(default=None, description="Calls that started before this.")
    ended_since: Time | None = Field(default=None, description="Calls that ended at or after this.")


class TracePaging(Paging):
    cursor: str | None = Field(
        default=None, pattern=r"^call_[0-9a-f]{28}$", description="The `next_cursor` of the page before."
    )


class TraceQuery(TraceFilter, TracePaging):
    pass


class ExportQuery(TraceFilter):
    format: Literal["jsonl", "csv"] = "jsonl"


class DecisionView(View):
    id: str
    kind: Literal["approve", "deny", "expire", "settle"]
    actor: str
    time: datetime
    note: str | None
    outcome: Status | None
    receipt: str | None


class _Step(View):
    step: StrictStr
    at_ms: Annotated[StrictFloat, Field(allow_inf_nan=False)]


class _Preview(View):
    tool: StrictStr
    time: Annotated[StrictStr, AfterValidator(datetime.fromisoformat)]
    record: Any
    warning: StrictStr | None


class TraceView(StoredView):
    id: str
    started_at: datetime | None
    duration_ms: FiniteFloat | None
    tool: str
    source: str | None
    client: str
    subject: str
    run: str | None
    action: bool = Field(description="Whether the tool required a receipt.")
    policy: int | None
    status: Status | None = Field(description="Null, like `started_at`, only where there is a `problem`.")
    code: str | None
    message: str | None
    arguments: Any = Field(
        description="As the caller sent them. Bodies are masked, capped, and null once they have expired."
    )
    source_arguments: Any
    result: Any
    receipt: str | None
    confirmed: bool
    settled: Status | None = Field(description="What an operator found an unknown call to have come to.")
    decisions: list[DecisionView]
    preview: Annotated[dict[str, Any], shaped_like(_Preview)] | None = Field(
        description="For an approver: the `record` as the source has it, or a `warning`."
    )
    idempotency_key: str | None
    replays: int = Field(description="How often its outcome was given again in place of a second dispatch.")
    parent: str | None
    steps: list[Annotated[dict[str, Any], shaped_like(_Step)]]
    approved_by: str | None = Field(description="The client or operator who approved it, if it was held.")
    problem: RowProblem = None

    @property
    def can_be_decided(self) -> bool:
        """Whether a person can now approve, deny or settle it."""
        if not self.action or self.settled or self.problem:
            return False
        return self.status in (Status.AWAITING_APPROVAL, Status.UNKNOWN)


@operation("traces:read")
async def list_traces(context: Context, query: TraceQuery) -> Page[TraceView]:
    """List traces, newest first."""
    await context.flush_writes()
    return await fetch_page(context, TraceView, _matching(query), query)


@operation("traces:read")
async def get_trace(context: Context, call_id: str) -> TraceView:
    """Read one trace."""
    return await read_trace(context, call_id)


async def read_trace(context: Context, call_id: str) -> TraceView:
    """For other operations, which check their own scopes."""

    def read(connection: Connection) -> TraceView:
        trace = traces.find_trace(connection, call_id)
        if trace:
            return TraceView.model_validate(trace)
        if traces.is_in_ledger(connection, call_id):
            message = "The ledger has this call, but its trace was deleted. Run `counterfoil audit verify`."
            raise Problem("not_found", message)
        raise Problem("not_found", "There is no call with that id. `counterfoil traces list` shows them.")

    await context.flush_writes()
    return await context.node.database.read(read)


@operation("traces:read")
async def export_traces(context: Context, query: ExportQuery) -> Download:
    """Stream every matching trace, newest first."""
    await context.flush_writes()
    is_csv = query.format == "csv"

    def read(connection: Connection, count: int, cursor: str | None) -> _Chunk:
        return (_read_csv if is_csv else _read_json_lines)(connection, dict(query), count, cursor)

    # Read before the download starts, so that a failure is not just an empty file.
    first = await context.slow_read(partial(read, count=FIRST_BATCH_ROWS, cursor=None))

    async def chunks() -> AsyncIterator[bytes]:
        """No connection is held between batches, so a slow reader costs nothing."""
        count = FIRST_BATCH_ROWS
        text, cursor = first
        yield (_csv_rows([TraceView.model_fields]) if is_csv else b"") + text
        while cursor:
            count = min(_MAX_EXPORT_ROWS, 1 + count * BATCH_BYTES // (len(text) + 1))
            text, cursor = await context.slow_read(partial(read, count=count, cursor=cursor))
            yield text

    return Download(f"traces.{query.format}", EXPORT_MEDIA_TYPES[query.format], chunks())


def _matching(filters: TraceFilter) -> Fetch:
    return lambda connection, count, cursor: traces.page_traces(connection, dict(filters), count, cursor)


def _read_json_lines(connection: Connection, filters: JsonObject, count: int, cursor: str | None) -> _Chunk:
    def write_other(trace: JsonObject) -> bytes:
        return jsontext.dumps(_viewed(trace)).encode()

    lines, next_cursor = plain_traces.read_batch(
        connection, filters, count, cursor, write_plain=_encode, write_other=write_other
    )
    text = b"\n".join([*lines, b""])
    if not text.isascii():
        text = _without_line_breaks(text.decode()).encode()
    return text, next_cursor


def json_line(value: Any) -> str:
    return _without_line_breaks(jsontext.dumps(value)) + "\n"


def _without_line_breaks(text: str) -> str:
    for character, escape in _LINE_BREAKS.items():
        text = text.replace(character, escape)
    return text


def _viewed(trace: JsonObject) -> JsonObject:
    return TraceView.model_validate(trace).model_dump(mode="json")


def _read_csv(connection: Connection, filters: JsonObject, count: int, cursor: str | None) -> _Chunk:
    def write_plain(trace: JsonObject) -> list[Any]:
        return [each if each is None or isinstance(each, str) else _encode(each).decode() for each in trace.values()]

    def write_other(trace: JsonObject) -> list[Any]:
        return list(_viewed(trace).values())

    rows, next_cursor = plain_traces.read_batch(
        connection, filters, count, cursor, write_plain=write_plain, write_other=write_other
    )
    return _csv_rows(rows), next_cursor


def _csv_rows(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    for row in rows:
        writer.writerow(map(csv_cell, row))
    return text.getvalue().encode()


def csv_cell(value: Any) -> str:
    if value is None:
        return ""
    text = column_text(value if isinstance(value, str) else jsontext.dumps(value))
    if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r", "\n")):
        return f"'{text}"  # the apostrophe keeps a spreadsheet from running the cell as a formula
    return text
