"""`counterfoil doctor`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from counterfoil.home import Home
from counterfoil_admin.cli.options import HomeOption, JsonOption
from counterfoil_admin.cli.output import cell, print_json, print_table


def doctor(
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: ./counterfoil.toml.")] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Check the config, sources, database and keys, and suggest policies for risky tools.

    Each source is started and asked for its tools. Nothing is called or changed. Exits 1 if a check fails.
    """
    from counterfoil_admin.diagnosis import diagnose

    findings, suggested = diagnose(Home.locate(home), config)
    if as_json:
        print_json({"findings": [asdict(finding) for finding in findings], "suggested": suggested})
    else:
        print_table(None, [[finding.level, cell(finding.about), cell(finding.message)] for finding in findings])
        if suggested:
            print(f"\nSuggested policies. Review them, then merge them into counterfoil.toml:\n\n{suggested}")
    raise typer.Exit(1 if any(finding.level == "failed" for finding in findings) else 0)
