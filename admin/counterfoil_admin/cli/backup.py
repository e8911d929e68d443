"""`counterfoil backup` and `move`. Both work on the home directly."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil_admin.cli.options import HomeOption, JsonOption
from counterfoil_admin.cli.output import print_json


def backup(
    destination: Annotated[Path, typer.Argument(help="A folder that does not exist yet.")],
    no_keys: Annotated[bool, typer.Option("--no-keys", help="Leave the keys out, if you keep them elsewhere.")] = False,
    home: HomeOption = None,
) -> None:
    """Copy the database and keys into a new folder, which is itself a SQLite home. A server may be running."""
    from counterfoil.storage.backup import back_up

    back_up(Home.locate(home), destination.expanduser().absolute(), with_keys=not no_keys)
    keys = "It opens only with this gateway's keys." if no_keys else "It holds the keys, so keep it secret."
    print(f"Backed up to {destination}. {keys}")


def move(
    to: Annotated[
        str | None, typer.Option(metavar="URL", help="Default: COUNTERFOIL_DATABASE_URL, which `ps` does not show.")
    ] = None,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Move a ledger that is not intact.")] = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Move a SQLite home, or a backup, into an empty PostgreSQL database. Stop its server first."""
    from rich.console import Console
    from rich.status import Status

    from counterfoil.storage.move import move as move_home

    located = Home.locate(home)
    if not (url := to or located.database_url):
        raise Problem("invalid_option", "Name the PostgreSQL database: set COUNTERFOIL_DATABASE_URL, or give --to.")
    with Status("Opening", console=Console(stderr=True, quiet=not sys.stderr.isatty())) as status:
        moved = move_home(replace(located, database_url=url), status.update, verify=not no_verify)
    if as_json:
        print_json(asdict(moved) | {"kept": str(moved.kept)})
        return
    ledger = f"intact, with {moved.ledger.sealed + moved.ledger.waiting} records" if moved.ledger else "not checked"
    print(f"Moved {sum(moved.rows.values())} rows to PostgreSQL. The ledger there is {ledger}.")
    print(f"The SQLite file is kept as {moved.kept}.")
    print("From now on, every node and command needs COUNTERFOIL_DATABASE_URL, and the same keys.")
