"""`counterfoil init`, `doctor`, `backup` and `move`. None of them needs a running server."""

import shlex
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from counterfoil.errors import Problem
from counterfoil.home import Home
from counterfoil_admin.cli.terminal import HomeOption, JsonOption, cell, print_json, print_table


def init(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE_OR_URL]...",
            help="OpenAPI documents, MCP servers' URLs or assistants' MCP configs. Default: those in this folder.",
        ),
    ] = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="It must not exist yet.")] = Path("counterfoil.toml"),
    header: Annotated[
        list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="For the source. Write a secret as '${VARIABLE}'.")
    ] = None,
    base_url: Annotated[str | None, typer.Option(metavar="URL", help="Where a REST API is served.")] = None,
    per_user: Annotated[bool, typer.Option("--per-user", help="Each person connects their own account.")] = False,
    home: HomeOption = None,
) -> None:
    """Write a config for your APIs and MCP servers, with drafted policies.

    Each source is started and asked for its tools. No tool is called, and no file is overwritten.
    """
    from counterfoil_admin.setup import init as setup

    headers = {}
    for text in header or ():
        name, colon, value = text.partition(":")
        if not colon:
            raise Problem("invalid_option", "Write a header as 'Name: value'.")
        headers[name.strip()] = value.strip()
    options = {"base_url": base_url, "headers": headers, "per_user": per_user}
    print(setup.init(sources or [], output, {name: value for name, value in options.items() if value}))

    words = ["counterfoil", "serve"]
    if output.absolute() != Path("counterfoil.toml").absolute():
        words += ["--config", str(output)]
    if home:
        words += ["--home", str(home)]
    print(f"\nNext, read the file, and then run:\n  {shlex.join(words)}")


def doctor(
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: ./counterfoil.toml.")] = None,
    notify: Annotated[bool, typer.Option("--notify", help="Send a test notice to each receiver.")] = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Check the config, sources, database and keys, and suggest policies for risky tools.

    Each source is started and asked for its tools. Nothing is called or changed. Exits 1 if a check fails.
    """
    from counterfoil_admin.setup.doctor import diagnose

    findings, suggested = diagnose(Home.locate(home), config, sends_test_notice=notify)
    if as_json:
        print_json({"findings": [asdict(finding) for finding in findings], "suggested": suggested})
    else:
        print_table(None, [[finding.level, cell(finding.about), cell(finding.message)] for finding in findings])
        if suggested:
            print(f"\nSuggested policies. Review them, then merge them into counterfoil.toml:\n\n{suggested}")
    if any(finding.level == "failed" for finding in findings):
        raise typer.Exit(1)


def backup(
    destination: Annotated[Path, typer.Argument(help="A folder that does not exist yet.")],
    no_keys: Annotated[bool, typer.Option("--no-keys", help="Leave the keys out, if you keep them elsewhere.")] = False,
    home: HomeOption = None,
) -> None:
    """Copy the database and keys into a new folder, which is itself a SQLite home. A server may be running."""
    from counterfoil.storage.backup import back_up

    back_up(Home.locate(home), destination.expanduser().absolute(), with_keys=not no_keys)
    advice = "It opens only with this gateway's keys." if no_keys else "It holds the keys, so keep it secret."
    print(f"Backed up to {destination}. {advice}")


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

    from counterfoil.move import move as move_home

    located = Home.locate(home)
    database_url = to or located.database_url
    if not database_url:
        raise Problem("invalid_option", "Name the PostgreSQL database: set COUNTERFOIL_DATABASE_URL, or give --to.")
    with Status("Opening", console=Console(stderr=True, quiet=not sys.stderr.isatty())) as status:
        moved = move_home(replace(located, database_url=database_url), status.update, verify=not no_verify)
    if as_json:
        print_json(asdict(moved) | {"kept": str(moved.kept)})
        return
    ledger = "not checked"
    if moved.ledger:
        ledger = f"intact, with {moved.ledger.sealed + moved.ledger.waiting} records"
    print(f"Moved {sum(moved.rows.values())} rows to PostgreSQL. The ledger there is {ledger}.")
    print(f"The SQLite file is kept as {moved.kept}.")
    print("From now on, every node and command needs COUNTERFOIL_DATABASE_URL, and the same keys.")
