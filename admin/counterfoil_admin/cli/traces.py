"""`counterfoil traces`, `changes` and `stats`: reading what ran, through the admin API."""

import json
import sys
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.cli.remote import AdminApi, admin_api
from counterfoil_admin.cli.terminal import (
    Columns,
    HomeOption,
    JsonOption,
    LimitOption,
    UrlOption,
    cell,
    group,
    note,
    print_list,
    print_record,
    print_table,
    row_of,
    time_column,
)

traces = group("Read what ran.")

SearchFilter = Annotated[
    str | None, typer.Option("--search", metavar="WORDS", help="Such as a record's id, an end user, or part of a name.")
]
ToolFilter = Annotated[str | None, typer.Option("--tool", help="Only this tool.")]
StatusFilter = Annotated[str | None, typer.Option("--status", help="Such as succeeded, failed, unknown or refused.")]
ClientFilter = Annotated[str | None, typer.Option("--client", help="Only this client.")]
RunFilter = Annotated[str | None, typer.Option("--run", help="Only this run.")]
SinceFilter = Annotated[str | None, typer.Option("--since", metavar="TIME", help="A time, a date, or an age like 15m.")]
UntilFilter = Annotated[str | None, typer.Option("--until", metavar="TIME", help="The same.")]
OutputOption = Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: stdout.")]
ProgressOption = Annotated[
    bool | None, typer.Option("--progress/--no-progress", help="Count on stderr. Default: if that is a terminal.")
]

TRACE_COLUMNS: Columns = {
    "id": "id",
    "started (utc)": time_column("started_at"),
    "client": "client",
    "tool": "tool",
    "status": lambda trace: "DAMAGED" if trace["problem"] else trace["status"],
    "ms": lambda trace: None if trace["duration_ms"] is None else round(trace["duration_ms"]),
    "code": "code",
}
_ARGUMENTS_COLUMN: Columns = {"arguments": lambda trace: cell(trace["arguments"])[:80]}
_CHECK_LABELS = {True: "holds", False: "failed", None: "not checked"}
_TAIL_OVERLAP = timedelta(minutes=2)


@traces.command("list")
def list_traces(
    search: SearchFilter = None,
    tool: ToolFilter = None,
    status: StatusFilter = None,
    client: ClientFilter = None,
    run: RunFilter = None,
    since: SinceFilter = None,
    until: UntilFilter = None,
    limit: LimitOption = 50,
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """List traces, newest first."""
    filters = {"tool": tool, "status": status, "client": client, "run": run, "since": since, "until": until}
    page = admin_api(home, url).collect("traces", limit, search=search, **filters)
    columns = {**TRACE_COLUMNS, **_ARGUMENTS_COLUMN} if search else TRACE_COLUMNS
    print_list(page, columns, as_json, "No calls match.")


@traces.command()
def show(call_id: str, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Show one call: its arguments, result and receipt. Exits 1 if it does not match its receipt or the ledger."""
    api = admin_api(home, url)
    print_record(api.send("GET", "traces", call_id), as_json)
    report_checks(api.send("GET", "traces", call_id, "proof"), as_json)


@traces.command()
def tail(
    search: SearchFilter = None,
    tool: ToolFilter = None,
    status: StatusFilter = None,
    client: ClientFilter = None,
    run: RunFilter = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Print the last ten calls, then each new call or change of status, until interrupted."""
    for trace in _follow(admin_api(home, url), search=search, tool=tool, status=status, client=client, run=run):
        line = json.dumps(trace) if as_json else "  ".join(row_of(trace, TRACE_COLUMNS))
        print(line, flush=True)


@traces.command()
def export(
    file_format: Annotated[Literal["jsonl", "csv"], typer.Option("--format")] = "jsonl",
    output: OutputOption = None,
    search: SearchFilter = None,
    tool: ToolFilter = None,
    status: StatusFilter = None,
    client: ClientFilter = None,
    run: RunFilter = None,
    since: SinceFilter = None,
    until: UntilFilter = None,
    progress: ProgressOption = None,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Write out every matching trace."""
    filters = {"tool": tool, "status": status, "client": client, "run": run, "since": since, "until": until}
    api = admin_api(home, url)
    if progress is None:
        prints_traces_there = not output and sys.stdout.isatty()
        progress = sys.stderr.isatty() and not prints_traces_there
    counter = None
    if progress:
        # Counting the matches of a search would take as long as exporting them.
        total = None if search else api.send("GET", "stats", body=None, **filters)["calls"]
        counter = _Counter(file_format, total)
    save_export(api, "traces", output, counter=counter, format=file_format, search=search, **filters)


class _Counter:
    """Says on stderr how many traces have arrived. A terminal gets one line, which is rewritten."""

    def __init__(self, file_format: str, total: int | None) -> None:
        # A CSV cell can hold a line break, but a quote after that would be doubled.
        self._mark = b'\n"call_' if file_format == "csv" else b"\n"
        self._total = total
        self._is_terminal = sys.stderr.isatty()

    def counted(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        count = 0
        tail = b""
        shown_at = time.monotonic()
        try:
            for chunk in chunks:
                yield chunk
                text = tail + chunk
                count += text.count(self._mark)
                tail = text[max(0, len(text) - len(self._mark) + 1) :]  # A mark may span two chunks.
                if time.monotonic() - shown_at >= (0.2 if self._is_terminal else 5):
                    shown_at = time.monotonic()
                    of_total = f" of {max(count, self._total):,}" if self._total else ""
                    self._show(f"{count:,}{of_total} traces")
        finally:
            if self._is_terminal:
                self._show("")
        note(f"Exported {count:,} {'trace' if count == 1 else 'traces'}.")

    def _show(self, line: str) -> None:
        print(f"\r\x1b[K{line}" if self._is_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)


def save_export(api: AdminApi, what: str, output: Path | None, counter: _Counter | None = None, **query: Any) -> None:
    with api.stream("GET", what, "export", body=None, **query) as response:
        chunks = counter.counted(response.iter_bytes()) if counter else response.iter_bytes()
        if not output:
            sys.stdout.buffer.writelines(chunks)
            return
        partial = output.with_name(f"{output.name}.partial")  # a broken export never passes for a whole one
        with partial.open("wb") as file:
            file.writelines(chunks)
        partial.replace(output)


def changes(
    target: Annotated[str | None, typer.Option(help="Only this tool, run, client, token or key.")] = None,
    limit: LimitOption = 50,
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """List who changed what, newest first."""
    columns: Columns = {
        "time (utc)": time_column("time"),
        "actor": "actor",
        "operation": "operation",
        "target": "target",
        "change": _describe_change,
    }
    page = admin_api(home, url).collect("changes", limit, target=target)
    print_list(page, columns, as_json, "Nothing has changed.")


def stats(
    since: SinceFilter = None,
    until: UntilFilter = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Count calls by status, code and tool."""
    print_record(admin_api(home, url).send("GET", "stats", since=since, until=until), as_json)


def report_checks(proof: JsonObject, as_json: bool) -> None:
    """Prints a proof's checks, and exits 1 if one failed. With --json, only a failure is printed, to stderr."""
    faults = [check["message"] for check in proof["checks"] if check["holds"] is False]
    if not as_json:
        print()
        print_table(None, [[_CHECK_LABELS[check["holds"]], cell(check["message"])] for check in proof["checks"]])
    if faults:
        note(f"Do not trust this record. {faults[0]}")
        raise typer.Exit(1)


def _describe_change(change: JsonObject) -> str:
    """Each field that differs, as `name: old > new`."""
    if change["problem"]:
        return str(change["problem"])
    before = change["before"] or {}
    after = change["after"] or {}
    parts = []
    for name, value in after.items():
        if name == "revision" or before.get(name) == value:
            continue
        old = f"{cell(before[name])[:60]} > " if name in before else ""
        parts.append(f"{name}: {old}{cell(value)[:60]}")
    return "; ".join(parts)


def _follow(api: AdminApi, **filters: Any) -> Iterator[JsonObject]:
    """Yields the last ten traces, and then each that is new or has a new status."""
    shown_statuses: dict[str, str] = {}
    found = api.collect("traces", 10, **filters)["items"]  # newest first
    since = min(_start_times(found), default=None)
    while True:
        for trace in reversed(found):
            if shown_statuses.get(trace["id"]) != trace["status"]:
                yield trace
        shown_statuses = {trace["id"]: trace["status"] for trace in found}
        since = _next_poll_start(found, since)
        time.sleep(1)
        found = api.collect("traces", since=since.isoformat() if since else None, **filters)["items"]


def _next_poll_start(found: list[JsonObject], since: datetime | None) -> datetime | None:
    """A trace is listed by when it started but may be stored when it ends, so each poll looks back a little."""
    start_times = _start_times(found)
    if not start_times:
        return since
    running = [trace for trace in found if trace["status"] == "running"]
    earliest_wanted = min([start_times[0] - _TAIL_OVERLAP, *_start_times(running)])
    return max(since, earliest_wanted) if since else earliest_wanted


def _start_times(found: list[JsonObject]) -> list[datetime]:
    """A damaged trace may have none."""
    return [datetime.fromisoformat(trace["started_at"]) for trace in found if trace["started_at"]]
