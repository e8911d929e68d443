"""`counterfoil audit`: checking the ledger, and exporting and checking a bundle of it."""

import os
import tempfile
import time
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from counterfoil.errors import Problem
from counterfoil.telemetry.logs import printable
from counterfoil.util import jsontext
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.cli.evidence.reading import (
    JWKS_HELP,
    check_bundle_file,
    open_existing,
    progress_bar,
    read_checkpoint_file,
    read_jwks,
)
from counterfoil_admin.cli.remote import admin_api, has_server
from counterfoil_admin.cli.terminal import HomeOption, JsonOption, UrlOption, cell, group, print_json, print_table

if TYPE_CHECKING:
    from counterfoil.ledger.bundle_check import Report
    from counterfoil.ledger.entries import Tampered

audit = group("Check that the stored records have not been tampered with, and export them for an auditor.")


@audit.command("checkpoint")
def print_checkpoint(as_json: JsonOption = False, home: HomeOption = None) -> None:
    """Seal the ledger and print its signed head. Keep that somewhere else, to prove later that nothing was cut off."""
    from counterfoil.ledger.sealing import latest_checkpoint, read_checkpoint, seal_all

    with closing(open_existing(home)) as database:
        seal_all(database)
        checkpoint = database.read_now(latest_checkpoint)
        size, head = read_checkpoint(database.keys, checkpoint)
    if as_json:
        print_json({"checkpoint": checkpoint, "size": size, "head": head})
    else:
        print(checkpoint)


@audit.command("verify")
def verify_ledger(
    checkpoint_file: Annotated[
        Path | None, typer.Option("--checkpoint", metavar="FILE", help="One that you kept earlier.")
    ] = None,
    bundle: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Check this file from `audit export`, and not a home.")
    ] = None,
    jwks: Annotated[str | None, typer.Option(metavar="FILE_OR_URL", help=f"For --bundle. {JWKS_HELP}")] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Check every action, decision and change, in the ledger or in a bundle. Exits 1, naming the first fault."""
    from counterfoil.ledger.entries import Tampered

    if (bundle is None) != (jwks is None):
        raise Problem("invalid_option", "Give --bundle and --jwks together: a bundle is checked with the public keys.")
    checkpoint = read_checkpoint_file(checkpoint_file) if checkpoint_file else None
    try:
        if bundle is not None and jwks is not None:
            _print_report(check_bundle_file(bundle, read_jwks(jwks), checkpoint=checkpoint), as_json)
        else:
            _verify_home(home, checkpoint, as_json)
    except Tampered as fault:
        _print_fault(fault, as_json)
        raise typer.Exit(1) from None


def _verify_home(home: Path | None, checkpoint: str | None, as_json: bool) -> None:
    from counterfoil.ledger.audit import audit as audit_ledger
    from counterfoil.ledger.audit import read_cut
    from counterfoil.ledger.sealing import read_checkpoint
    from counterfoil.ledger.store import count_entries

    with closing(open_existing(home)) as database:
        with progress_bar("Checking records", database.read_now(count_entries)) as advance:
            report = database.read_now(lambda connection: audit_ledger(connection, checkpoint, advance))
        revoked = [key for key in database.keys.describe() if key["revoked_at"]]
        cut = database.read_now(read_cut)
        is_before_cut = checkpoint is not None and 0 < read_checkpoint(database.keys, checkpoint)[0] < cut.size
    until = cut.until.isoformat() if cut.until else None
    if as_json:
        about = {"size": cut.size, "until": until, "kept": cut.kept, "passed_checkpoint": is_before_cut}
        print_json({"intact": True, **asdict(report), **({"cut": about} if cut.size else {})})
        return
    tail = "Only --checkpoint can show a cut-off tail."
    if checkpoint is not None:
        tail = "Nothing is cut off since your checkpoint."
    if is_before_cut:
        tail = "Your checkpoint is from before the cut, so only its size could be compared. Take a new one."
    print(f"Intact: {report.sealed} records sealed, and {report.waiting} waiting to be. {tail}")
    if cut.size:
        print(f"Retention has cut the ledger after record {cut.size}, at {until}, and kept {cut.kept} from before it.")
    for key in revoked:
        print(f"The key {key['kid']} is revoked. Its receipts verify only in the first {key['kept_records']} records.")


def _print_fault(fault: "Tampered", as_json: bool) -> None:
    if as_json:
        print_json({"intact": False, "fault": fault.code, "record": fault.record, "message": fault.message})
    else:
        print(printable(jsontext.scrub_text(f"Not intact: {fault.message}")))


@audit.command("export")
def export_bundle(
    since: Annotated[str, typer.Option(metavar="TIME", help="A time or a date (UTC by default), or an age like 7d.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="It is replaced once it is whole.")],
    until: Annotated[str | None, typer.Option(metavar="TIME", help="The same, not included. Default: now.")] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
    url: UrlOption = None,
) -> None:
    """Write a period's actions, decisions and changes as one signed file, for an auditor who has the public keys.

    The whole ledger is checked on the way. If it is not intact, nothing is written.
    """
    if output.exists() and not output.is_file():
        raise Problem("invalid_option", f"{output} is not a file. Give --output the name of one.")
    lines = _download_lines(home, url, since, until) if has_server(home, url) else _export_lines(home, since, until)
    with closing(lines):
        written = _write_bundle(lines, output)
    if as_json:
        print_json(written)
    else:
        print(f"Wrote {output}: {written['lines']} lines, for {written['since']} to {written['until']}.")


def _download_lines(home: Path | None, url: str | None, since: str, until: str | None) -> Generator[str, None, None]:
    request = admin_api(home, url).stream("GET", "ledger", "export", since=since, until=until)
    with progress_bar("Receiving lines", None) as advance, request as response:
        for line in response.iter_lines():
            yield line.strip()
            advance(1)


def _export_lines(home: Path | None, since: str, until: str | None) -> Generator[str, None, None]:
    from counterfoil.ledger.export import Export
    from counterfoil.ledger.sealing import seal_all
    from counterfoil.ledger.store import count_entries
    from counterfoil_admin.operations.activity import Period

    period = Period.parse({"since": since, "until": until}, "invalid_option", strict=False)
    with closing(open_existing(home)) as database:
        total = database.read_now(count_entries)
        with progress_bar("Checking records", total) as advance:
            export = Export(database.keys, period.since, period.until, advance)
            time.sleep(export.seconds_to_wait)
            seal_all(database)
            while not export.is_done:
                yield from database.read_now(export.next_text).splitlines()


def _write_bundle(lines: Iterable[str], output: Path) -> JsonObject:
    """Under another name until its last line has come, so that a file with this name is always whole."""
    try:
        descriptor, unfinished = tempfile.mkstemp(dir=output.parent, prefix=f".{output.name}.")
    except OSError as error:
        raise Problem("invalid_option", f"Cannot write {output}: {error.strerror}.") from None
    try:
        first_line = ""
        last_line = ""
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            for last_line in lines:
                first_line = first_line or last_line
                file.write(last_line + "\n")
            file.flush()
            os.fsync(descriptor)
        end = _object_in(last_line)
        if end.get("type") == "error":
            raise Problem(end["code"], end["message"])
        if end.get("type") != "end":
            raise Problem("unreachable", "The server stopped before the end of the bundle. Nothing was written.")
        Path(unfinished).replace(output)
    finally:
        Path(unfinished).unlink(missing_ok=True)
    header = _object_in(first_line)
    return {"file": str(output), "since": header["since"], "until": header["until"], "lines": end["line"]}


def _object_in(text: str) -> JsonObject:
    value = jsontext.embedded(text)
    return value if isinstance(value, dict) else {}


def _print_report(report: "Report", as_json: bool) -> None:
    tables = {
        "calls": _counted(report.calls, "tool", "client", "status", "settled", "approved_by"),
        "decisions": _counted(report.decisions, "kind", "actor"),
        "changes": _counted(report.changes, "operation", "actor"),
    }
    if as_json:
        summary = {name: value for name, value in vars(report).items() if name != "receipt_position"}
        print_json({"intact": True, **summary, **tables})
        return

    print(f"Intact and complete from {report.since} to {report.until}.")
    totals = (
        f"Actions: {report.calls.total()}. Decisions: {report.decisions.total()}. Changes: {report.changes.total()}."
    )
    print(f"{totals} Signed with {cell(report.signed_by)}.")
    for rows in tables.values():
        if rows:
            print()
            headings = [name.replace("_", " ") for name in rows[0]]
            print_table(headings, [[cell(value) for value in row.values()] for row in rows])
    remarks = {
        "Actions that had not ended, and so belong to a later period": report.open_calls,
        "Actions whose arguments had expired": report.expired_arguments,
        "Receipts that prove nothing, since their key was revoked": report.revoked_receipts,
    }
    if any(remarks.values()):
        print()
    for remark, count in remarks.items():
        if count:
            print(f"{remark}: {count}.")


def _counted(counts: Mapping[Any, int], *names: str) -> list[JsonObject]:
    return [dict(zip(names, key, strict=True), count=counts[key]) for key in sorted(counts, key=str)]
