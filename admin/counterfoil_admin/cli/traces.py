"""`counterfoil traces`, `changes` and `stats`."""

import json
import sys
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.cli.options import HomeOption, JsonOption, LimitOption, UrlOption, group
from counterfoil_admin.cli.output import Columns, cell, note, print_list, print_record, print_table, row_of, when
from counterfoil_admin.cli.remote import Remote

traces = group("Read what ran.")

ToolFilter = Annotated[str | None, typer.Option("--tool", help="Only this tool.")]
StatusFilter = Annotated[str | None, typer.Option("--status", help="Such as succeeded, failed, unknown or refused.")]
ClientFilter = Annotated[str | None, typer.Option("--client", help="Only this client.")]
RunFilter = Annotated[str | None, typer.Option("--run", help="Only this run.")]
SinceFilter = Annotated[str | None, typer.Option("--since", metavar="TIME", help="A time, a date, or an age like 15m.")]
UntilFilter = Annotated[str | None, typer.Option("--until", metavar="TIME", help="The same.")]

TRACES: Columns = {
    "id": "id",
    "started (utc)": when("started_at"),
    "client": "client",
    "tool": "tool",
    "status": lambda trace: "DAMAGED" if trace["problem"] else trace["status"],
    "ms": lambda trace: None if trace["duration_ms"] is None else round(trace["duration_ms"]),
    "code": "code",
}
_CHECK_LABELS = {True: "holds", False: "failed", None: "not checked"}
_TAIL_OVERLAP = timedelta(minutes=2)


@traces.command("list")
def list_traces(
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
    print_list(Remote(home, url).collect("traces", limit, **filters), TRACES, as_json, "No calls match.")


@traces.command()
def show(call_id: str, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Show one call: its arguments, result and receipt. Exits 1 if it does not match its receipt or the ledger."""
    remote = Remote(home, url)
    print_record(remote.send("GET", "traces", call_id), as_json)
    report_checks(remote.send("GET", "traces", call_id, "proof"), as_json)


@traces.command()
def tail(
    tool: ToolFilter = None,
    status: StatusFilter = None,
    client: ClientFilter = None,
    run: RunFilter = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Print the last ten calls, then each new call or change of status, until interrupted."""
    for trace in _follow(Remote(home, url), tool=tool, status=status, client=client, run=run):
        print(json.dumps(trace) if as_json else "  ".join(row_of(trace, TRACES)), flush=True)


@traces.command()
def export(
    file_format: Annotated[Literal["jsonl", "csv"], typer.Option("--format")] = "jsonl",
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: stdout.")] = None,
    tool: ToolFilter = None,
    status: StatusFilter = None,
    client: ClientFilter = None,
    run: RunFilter = None,
    since: SinceFilter = None,
    until: UntilFilter = None,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Write out every matching trace."""
    filters = {"tool": tool, "status": status, "client": client, "run": run, "since": since, "until": until}
    with Remote(home, url).stream("GET", "traces", "export", body=None, format=file_format, **filters) as response:
        if not output:
            sys.stdout.buffer.writelines(response.iter_bytes())
            return
        partial = output.with_name(f"{output.name}.partial")  # a broken export never passes for a whole one
        with partial.open("wb") as file:
            file.writelines(response.iter_bytes())
        partial.replace(output)


def changes(
    target: Annotated[str | None, typer.Option(help="Only this tool, client, token or key.")] = None,
    limit: LimitOption = 50,
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """List who changed what, newest first."""
    columns: Columns = {
        "time (utc)": when("time"),
        "actor": "actor",
        "operation": "operation",
        "target": "target",
        "change": _difference,
    }
    print_list(Remote(home, url).collect("changes", limit, target=target), columns, as_json, "Nothing has changed.")


def stats(
    since: SinceFilter = None,
    until: UntilFilter = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Count calls by status, code and tool."""
    print_record(Remote(home, url).send("GET", "stats", since=since, until=until), as_json)


def report_checks(proof: JsonObject, as_json: bool) -> None:
    """Beside JSON, only those that fail are told, and on stderr."""
    faults = [check["message"] for check in proof["checks"] if check["holds"] is False]
    if not as_json:
        print()
        print_table(None, [[_CHECK_LABELS[check["holds"]], cell(check["message"])] for check in proof["checks"]])
    if faults:
        note(f"Do not trust this record. {faults[0]}")
        raise typer.Exit(1)


def _difference(change: JsonObject) -> str:
    if change["problem"]:
        return str(change["problem"])
    before, after = change["before"] or {}, change["after"] or {}
    differing = [name for name in after if name != "revision" and before.get(name) != after[name]]
    return "; ".join(
        f"{name}: {f'{cell(before[name])[:60]} > ' if name in before else ''}{cell(after[name])[:60]}"
        for name in differing
    )


def _follow(remote: Remote, **filters: Any) -> Iterator[JsonObject]:
    """Traces are ordered by start but stored at the end, so each poll looks back a little."""
    shown: dict[str, JsonObject] = {}
    found = remote.collect("traces", 10, **filters)["items"]
    since = min(_starts(found), default=None)
    while True:
        yield from (trace for trace in reversed(found) if shown.get(trace["id"]) != trace["status"])
        shown = {trace["id"]: trace["status"] for trace in found}
        starts = _starts(found)
        if starts:
            running = _starts([trace for trace in found if trace["status"] == "running"])
            horizon = min([starts[0] - _TAIL_OVERLAP, *running])
            since = max(since or horizon, horizon)
        time.sleep(1)
        found = remote.collect("traces", since=since and since.isoformat(), **filters)["items"]


def _starts(found: list[JsonObject]) -> list[datetime]:
    """A damaged trace may have none."""
    return [datetime.fromisoformat(trace["started_at"]) for trace in found if trace["started_at"]]
