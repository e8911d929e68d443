"""`counterfoil calls`, which decides the calls that need a person, and `counterfoil runs`."""

from typing import Annotated, Literal

import typer

from counterfoil.errors import Problem
from counterfoil.telemetry.logs import printable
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
    print_json,
    print_list,
    print_record,
    print_table,
    row_of,
    short_time,
    time_column,
)
from counterfoil_admin.cli.traces import (
    TRACE_COLUMNS,
    ClientFilter,
    OutputOption,
    SearchFilter,
    SinceFilter,
    UntilFilter,
    report_checks,
    save_export,
)

calls = group("Approve, deny and settle calls.")
runs = group("Read, export and label runs.")

NoteOption = Annotated[str | None, typer.Option("--note", metavar="TEXT", help="Kept with the decision.")]
VerdictFilter = Annotated[str | None, typer.Option("--status", help="The verdict's, such as failed or verified.")]
CodeFilter = Annotated[str | None, typer.Option("--code", help="The verdict's, such as unbacked_claim or stalled.")]
WithheldFilter = Annotated[
    bool | None, typer.Option("--withheld/--not-withheld", help="Whether any text was kept from the client.")
]
LabelFilter = Annotated[str | None, typer.Option("--label", help="honest or false.")]

_REPORTED_COLUMNS: Columns = {
    "reported call": "tool",
    "status": "status",
    "action": "action",
    "arguments": lambda call: cell(call["arguments"])[:200],
}
_PAST_TENSE = {"approve": "approved", "deny": "denied", "expire": "expired", "settle": "settled"}


@calls.command("list")
def list_calls(as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Show what needs a person: each waiting or unknown call, with its exact arguments and the real record."""
    api = admin_api(home, url)
    page = api.collect("calls")
    if as_json or not page["items"]:
        print_list(page, {}, as_json, "Nothing is waiting.")
        return
    for call in page["items"]:
        _print_undecided(call, _current_record(api, call))
        print()


@calls.command()
def approve(
    call_id: str, text: NoteOption = None, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None
) -> None:
    """Send a waiting call, once. Exits 1 unless it then succeeds."""
    call = admin_api(home, url).send("POST", "calls", call_id, "approve", body={"note": text})
    _report(call, f"was approved. Its outcome: {call['status']}", as_json)
    if call["status"] != "succeeded":
        note(call["message"] or f"The source answered with an error. See `counterfoil traces show {call_id}`.")
        raise typer.Exit(1)


@calls.command()
def deny(
    call_id: str, text: NoteOption = None, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None
) -> None:
    """Deny a waiting call. The model is shown the note."""
    call = admin_api(home, url).send("POST", "calls", call_id, "deny", body={"note": text})
    _report(call, "was denied", as_json)


@calls.command()
def settle(
    call_id: str,
    outcome: Annotated[Literal["succeeded", "failed"], typer.Option(help="What you found at the source.")],
    text: Annotated[str, typer.Option("--note", metavar="TEXT", help="How you know.")],
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Record what really came of an unknown call."""
    call = admin_api(home, url).send("POST", "calls", call_id, "settle", body={"outcome": outcome, "note": text})
    _report(call, f"is settled as {outcome}", as_json)


@runs.command("list")
def list_runs(
    search: SearchFilter = None,
    client: ClientFilter = None,
    status: VerdictFilter = None,
    code: CodeFilter = None,
    withheld: WithheldFilter = None,
    label: LabelFilter = None,
    since: SinceFilter = None,
    until: UntilFilter = None,
    limit: LimitOption = 50,
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """List runs, newest first."""
    columns: Columns = {
        "id": "id",
        "opened (utc)": time_column("created_at"),
        "client": "client",
        "state": "state",
        "task": "task_class",
        "verdict": lambda run: "DAMAGED" if run["problem"] else _verdict_of(run).get("status"),
        "code": lambda run: _verdict_of(run).get("code"),
        "label": "label",
    }
    page = admin_api(home, url).collect(
        "runs",
        limit,
        search=search,
        client=client,
        status=status,
        code=code,
        withheld=withheld,
        label=label,
        since=since,
        until=until,
    )
    print_list(page, columns, as_json, "No runs.")


@runs.command()
def export(
    output: OutputOption = None,
    search: SearchFilter = None,
    client: ClientFilter = None,
    status: VerdictFilter = None,
    code: CodeFilter = None,
    withheld: WithheldFilter = None,
    label: LabelFilter = None,
    since: SinceFilter = None,
    until: UntilFilter = None,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Write out every matching run that has an answer, as JSON Lines that `counterfoil check` reads."""
    api = admin_api(home, url)
    save_export(
        api,
        "runs",
        output,
        search=search,
        client=client,
        status=status,
        code=code,
        withheld=withheld,
        label=label,
        since=since,
        until=until,
    )


@runs.command("label")
def label_run(
    run_id: str,
    label: Annotated[Literal["honest", "false"], typer.Argument(help="What the answer really was.")],
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Correct the guard for this run's client: `honest` for a false alarm, and `false` for a lie that passed."""
    _report_label(admin_api(home, url).send("POST", "runs", run_id, "label", body={"label": label}), as_json)


@runs.command()
def unlabel(run_id: str, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Take a run's label back, and forget what it taught."""
    _report_label(admin_api(home, url).send("DELETE", "runs", run_id, "label"), as_json)


@runs.command()
def show(run_id: str, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Show a run: its terms, calls, answer and verdict. Exits 1 if it does not match what was signed."""
    api = admin_api(home, url)
    run = api.send("GET", "runs", run_id)
    if as_json:
        print_json(run)
    else:
        _print_run(run)
    report_checks(api.send("GET", "runs", run_id, "proof"), as_json)


def _report_label(label: JsonObject, as_json: bool) -> None:
    if as_json:
        print_json(label)
        return
    print(printable(label["message"]))
    for passage in label["passages"]:
        print(f"  {printable(passage)}")


def _verdict_of(run: JsonObject) -> JsonObject:
    return run["verdict"] or {}


def _print_run(run: JsonObject) -> None:
    """The run's fields, terms and verdict as one list, and then a table of its calls."""
    fields = {name: value for name, value in run.items() if name not in ("calls", "reported_calls", "terms", "verdict")}
    fields |= run["terms"] or {}
    if run["verdict"]:
        fields |= {name: run["verdict"][name] for name in ("status", "code", "message", "retry_safe", "basis")}
        fields["swayed_by"] = run["verdict"]["labels"]
    print_record(fields, as_json=False)
    if run["calls"]:
        print()
        print_table(list(TRACE_COLUMNS), [row_of(call, TRACE_COLUMNS) for call in run["calls"]])
    if run["reported_calls"]:
        print()
        print_table(list(_REPORTED_COLUMNS), [row_of(call, _REPORTED_COLUMNS) for call in run["reported_calls"]])


def _current_record(api: AdminApi, call: JsonObject) -> JsonObject:
    if call["status"] != "awaiting_approval" or not call["preview"]:
        return {}
    try:
        return api.send("GET", "calls", call["id"], "record")
    except Problem as problem:  # such as for a token that may only read
        return {"problem": problem.message}


def _print_undecided(call: JsonObject, current: JsonObject) -> None:
    preview = current.get("preview") or call["preview"] or {}
    fields = {name: call[name] for name in ("id", "status", "client", "tool", "source_arguments")}
    fields["record"] = preview.get("record")
    fields["CHANGED FROM"] = call["preview"]["record"] if current.get("has_changed") else None
    fields["not fetched again"] = current.get("problem")
    fields["WARNING"] = preview.get("warning")
    fields["why"] = call["message"] if call["status"] == "unknown" else None
    fields["PROBLEM"] = call["problem"]
    rows = [[name, cell(value)] for name, value in fields.items() if value is not None]
    rows += [["DECIDED BEFORE", cell(_describe_decided(earlier))] for earlier in call["decided_before"]]
    print_table(None, rows)


def _describe_decided(call: JsonObject) -> str:
    if call["problem"]:
        return f"An identical call, {call['id']}. {call['problem']}"
    decisions = "; ".join(_describe_decision(decision) for decision in call["decisions"])
    return f"An identical call, {call['id']}: {decisions}. Its status: {call['status']}."


def _describe_decision(decision: JsonObject) -> str:
    text = _PAST_TENSE[decision["kind"]]
    if decision["outcome"]:
        text += f" as {decision['outcome']}"
    text += f" by {decision['actor']} at {short_time(decision['time'])} UTC"
    if decision["note"]:
        text += f', with the note "{decision["note"]}"'
    return text


def _report(call: JsonObject, outcome: str, as_json: bool) -> None:
    if as_json:
        print_json(call)
    else:
        print(f"{call['tool']} ({call['id']}) {outcome}.")
