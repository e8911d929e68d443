"""`counterfoil audit`. Both commands work on the home directly, with or without a server."""

import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.home import Home
from counterfoil.telemetry.logs import printable
from counterfoil.util import jsontext
from counterfoil.util.files import read_text
from counterfoil_admin.cli.options import HomeOption, JsonOption, group
from counterfoil_admin.cli.output import print_json

if TYPE_CHECKING:
    from counterfoil.storage.database import Database

audit = group("Check that the stored records have not been tampered with.")


@audit.command()
def checkpoint(as_json: JsonOption = False, home: HomeOption = None) -> None:
    """Seal the ledger and print its signed head. Keep that somewhere else, to prove later that nothing was cut off."""
    from counterfoil.ledger.sealing import BATCH, latest_checkpoint, read_checkpoint, seal

    with closing(_open(home)) as database:
        while database.write_now(seal) == BATCH:
            pass
        signed = database.read_now(latest_checkpoint)
        size, head = read_checkpoint(database.keys, signed)
    if as_json:
        print_json({"checkpoint": signed, "size": size, "head": head})
    else:
        print(signed)


@audit.command()
def verify(
    kept: Annotated[
        Path | None, typer.Option("--checkpoint", metavar="FILE", help="One that you kept earlier.")
    ] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Check every action, decision and change against the ledger. Exits 1, naming the first bad record."""
    from rich.console import Console
    from rich.progress import Progress

    from counterfoil.ledger.audit import Tampered, count_entries
    from counterfoil.ledger.audit import audit as check

    earlier = None if kept is None else read_text(kept).strip()
    if isinstance(document := jsontext.embedded(earlier or ""), dict):
        earlier = str(document.get("checkpoint"))
    try:
        with (
            closing(_open(home)) as database,
            Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress,
        ):
            bar = progress.add_task("Checking records", total=database.read_now(count_entries))
            found = database.read_now(lambda c: check(c, earlier, lambda done: progress.advance(bar, done)))
    except Tampered as fault:
        if as_json:
            print_json({"intact": False, "fault": fault.code, "record": fault.record, "message": fault.message})
        else:
            print(printable(f"Not intact: {fault.message}"))
        raise typer.Exit(1) from None
    if as_json:
        print_json({"intact": True, **asdict(found)})
    else:
        tail = "Nothing is cut off since your checkpoint." if kept else "Only --checkpoint can show a cut-off tail."
        print(f"Intact: {found.sealed} records sealed, and {found.waiting} waiting to be. {tail}")


def _open(home: Path | None) -> "Database":
    from counterfoil.storage.database import Database

    return Database.existing(Home.locate(home))  # an empty new one would pass
