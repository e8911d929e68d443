"""The commands that check evidence with no server: `verify` a receipt, and `audit` the ledger."""

import sys
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil.telemetry.logs import printable
from counterfoil.util import jsontext
from counterfoil.util.files import decode, read_text
from counterfoil.util.jsontext import JsonObject
from counterfoil_admin.cli.terminal import HomeOption, JsonOption, group, print_json

if TYPE_CHECKING:
    from counterfoil.storage.database import Database

audit = group("Check that the stored records have not been tampered with.")


# Receipts


def verify(
    receipt: Annotated[
        str, typer.Argument(metavar="RECEIPT", help="The receipt, a file that holds it, or - for stdin.")
    ],
    jwks: Annotated[str, typer.Option(metavar="FILE_OR_URL", help="The gateway's /.well-known/receipt-keys.json.")],
    arguments: Annotated[str | None, typer.Option(metavar="JSON", help="Check that the call had these.")] = None,
    tool: Annotated[str | None, typer.Option(help="Check that the call was to this tool.")] = None,
    salt: Annotated[str | None, typer.Option(help="For a salted receipt: its result's counterfoil/salt.")] = None,
    any_outcome: Annotated[bool, typer.Option("--any-outcome", help="Accept a failed or unknown call too.")] = False,
    as_json: JsonOption = True,
    home: HomeOption = None,
) -> None:
    """Check a receipt, with no server or database, and print its claims.

    Exits 1 unless it is genuine and the call succeeded.
    """
    from counterfoil.receipts.verify import verify_receipt

    expected_arguments = None if arguments is None else _parse_object(arguments, "--arguments")
    token = _read_receipt(receipt)
    keys = _parse_object(_read_keys(jwks), jwks)
    # A genuine receipt's claims are printed even if the call failed. The outcome is checked after that.
    print_json(verify_receipt(token, keys, tool=tool, arguments=expected_arguments, salt=salt, any_outcome=True))
    if not any_outcome:
        verify_receipt(token, keys)


def _read_receipt(given: str) -> str:
    text = given
    if given == "-":
        text = _read_stdin()
    else:
        with suppress(OSError):  # a receipt itself is too long to be a file's name
            if Path(given).is_file():
                text = read_text(Path(given))
    return text.strip().strip('"')


def _read_stdin() -> str:
    return decode(sys.stdin.buffer.read(), "stdin")


def _read_keys(file_or_url: str) -> str:
    if not file_or_url.startswith(("http://", "https://")):
        return read_text(Path(file_or_url))
    import httpx2

    try:
        return httpx2.get(file_or_url, timeout=10).raise_for_status().text
    except httpx2.HTTPStatusError as error:
        reason = f"HTTP {error.response.status_code}"
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        reason = str(error)
    message = f"Cannot fetch the keys from {file_or_url} ({reason}). They are at /.well-known/receipt-keys.json."
    raise Problem("unreachable", message)


def _parse_object(text: str, name: str) -> JsonObject:
    try:
        value = jsontext.loads(text)
    except ValueError as error:
        raise Problem("invalid_json", f"{name} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise Problem("invalid_json", f"{name} must be a JSON object.")
    return value


# The ledger


@audit.command("checkpoint")
def print_checkpoint(as_json: JsonOption = False, home: HomeOption = None) -> None:
    """Seal the ledger and print its signed head. Keep that somewhere else, to prove later that nothing was cut off."""
    from counterfoil.ledger.sealing import BATCH, latest_checkpoint, read_checkpoint, seal

    with closing(_open_existing(home)) as database:
        while database.write_now(seal) == BATCH:  # a full batch means that there may be more to seal
            pass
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
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Check every action, decision and change against the ledger. Exits 1, naming the first bad record."""
    from rich.console import Console
    from rich.progress import Progress

    from counterfoil.ledger.audit import Tampered
    from counterfoil.ledger.audit import audit as audit_ledger
    from counterfoil.ledger.store import count_entries

    checkpoint = _read_checkpoint(checkpoint_file) if checkpoint_file else None
    progress = Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    try:
        with closing(_open_existing(home)) as database, progress:
            bar = progress.add_task("Checking records", total=database.read_now(count_entries))
            advance = partial(progress.advance, bar)
            report = database.read_now(lambda connection: audit_ledger(connection, checkpoint, advance))
    except Tampered as fault:
        if as_json:
            print_json({"intact": False, "fault": fault.code, "record": fault.record, "message": fault.message})
        else:
            print(printable(f"Not intact: {fault.message}"))
        raise typer.Exit(1) from None
    if as_json:
        print_json({"intact": True, **asdict(report)})
        return
    tail = "Only --checkpoint can show a cut-off tail."
    if checkpoint_file:
        tail = "Nothing is cut off since your checkpoint."
    print(f"Intact: {report.sealed} records sealed, and {report.waiting} waiting to be. {tail}")


def _read_checkpoint(file: Path) -> str:
    """As `audit checkpoint` printed it, with or without --json."""
    text = read_text(file).strip()
    document = jsontext.embedded(text)
    return str(document.get("checkpoint")) if isinstance(document, dict) else text


def _open_existing(home: Path | None) -> "Database":
    """A mistyped home must be an error: a new, empty ledger would pass."""
    from counterfoil.storage.database import Database

    return Database.existing(Home.locate(home))
