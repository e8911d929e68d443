"""`counterfoil calls` and `counterfoil runs`."""

from typing import Annotated, Literal

import typer

from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.cli.options import HomeOption, JsonOption, LimitOption, UrlOption, group
from counterfoil_admin.cli.output import (
    Columns,
    cell,
    note,
    print_json,
    print_list,
    print_record,
    print_table,
    row_of,
    when,
)
from counterfoil_admin.cli.remote import Remote
from counterfoil_admin.cli.traces import TRACES, ClientFilter, report_checks

calls = group("Approve, deny and settle calls.")
runs = group("Read runs and their verdicts.")

NoteOption = Annotated[str | None, typer.Option("--note", metavar="TEXT", help="Kept with the decision.")]

_DECIDED = {"approve": "approved", "deny": "denied", "expire": "expired", "settle": "settled"}
_RUNS: Columns = {
    "id": "id",
    "opened (utc)": when("created_at"),
    "client": "client",
    "state": "state",
    "task": "task_class",
    "verdict": lambda run: "DAMAGED" if run["problem"] else run["verdict"] and run["verdict"]["status"],
    "code": lambda run: run["verdict"] and run["verdict"]["code"],
}


@calls.command("list")
def list_calls(as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Show what needs a person: each waiting or unknown call, with its exact arguments and the real record."""
    page = Remote(home, url).collect("calls")
    if as_json or not page["items"]:
        print_list(page, {}, as_json, "Nothing is waiting.")
        return
    for call in page["items"]:
        preview = call["preview"] or {}
        shown = {name: call[name] for name in ("id", "status", "client", "tool", "source_arguments")}
        shown |= {"record": preview.get("record"), "WARNING": preview.get("warning")}
        shown["why"] = call["message"] if call["status"] == "unknown" else None
        shown["PROBLEM"] = call["problem"]
        rows = [[name, cell(value)] for name, value in shown.items() if value is not None]
        rows += [["DECIDED BEFORE", cell(_describe_decided(earlier))] for earlier in call["decided_before"]]
        print_table(None, rows)
        print()


@calls.command()
def approve(
    call_id: str, text: NoteOption = None, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None
) -> None:
    """Send a waiting call, once. Exits 1 unless it then succeeds."""
    call = Remote(home, url).send("POST", "calls", call_id, "approve", body={"note": text})
    _report(call, f"was approved. Its outcome: {call['status']}", as_json)
    if call["status"] != "succeeded":
        note(call["message"] or f"The source answered with an error. See `counterfoil traces show {call_id}`.")
        raise typer.Exit(1)


@calls.command()
def deny(
    call_id: str, text: NoteOption = None, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None
) -> None:
    """Deny a waiting call. The model is shown the note."""
    _report(Remote(home, url).send("POST", "calls", call_id, "deny", body={"note": text}), "was denied", as_json)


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
    call = Remote(home, url).send("POST", "calls", call_id, "settle", body={"outcome": outcome, "note": text})
    _report(call, f"is settled as {outcome}", as_json)


@runs.command("list")
def list_runs(
    client: ClientFilter = None,
    limit: LimitOption = 50,
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """List runs, newest first."""
    print_list(Remote(home, url).collect("runs", limit, client=client), _RUNS, as_json, "No runs.")


@runs.command()
def show(run_id: str, as_json: JsonOption = False, home: HomeOption = None, url: UrlOption = None) -> None:
    """Show a run: its terms, calls, answer and verdict. Exits 1 if it does not match what was signed."""
    remote = Remote(home, url)
    run = remote.send("GET", "runs", run_id)
    if as_json:
        print_json(run)
    else:
        _print_run(run)
    report_checks(remote.send("GET", "runs", run_id, "proof"), as_json)


def _print_run(run: JsonObject) -> None:
    made, terms, verdict = run.pop("calls"), run.pop("terms") or {}, run.pop("verdict") or {}
    judged = {name: verdict[name] for name in ("status", "code", "message", "retry_safe", "basis") if verdict}
    print_record(run | terms | judged, False)
    if made:
        print()
        print_table(list(TRACES), [row_of(call, TRACES) for call in made])


def _describe_decided(call: JsonObject) -> str:
    if call["problem"]:
        return f"An identical call, {call['id']}. {call['problem']}"
    decisions = "; ".join(_describe_decision(decision) for decision in call["decisions"])
    return f"An identical call, {call['id']}: {decisions}. Its status: {call['status']}."


def _describe_decision(decision: JsonObject) -> str:
    text = _DECIDED[decision["kind"]]
    if decision["outcome"]:
        text += f" as {decision['outcome']}"
    text += f" by {decision['actor']} at {when('time')(decision)} UTC"
    if decision["note"]:
        text += f', with the note "{decision["note"]}"'
    return text


def _report(call: JsonObject, outcome: str, as_json: bool) -> None:
    if as_json:
        print_json(call)
    else:
        print(f"{call['tool']} ({call['id']}) {outcome}.")
