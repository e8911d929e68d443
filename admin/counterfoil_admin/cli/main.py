"""The `counterfoil` command."""

import os
import sys
from typing import Annotated

import typer

from counterfoil.errors import Problem
from counterfoil_admin.cli import (
    access,
    audit,
    backup,
    calls,
    check,
    config,
    connect,
    demo,
    doctor,
    operators,
    serve,
    stdio,
    tools,
    traces,
    verify,
)
from counterfoil_admin.cli.options import group
from counterfoil_admin.cli.output import note
from counterfoil_admin.cli.remote import Rejected

app = group("An MCP gateway that keeps a signed receipt for every action an AI agent takes.")
app.pretty_exceptions_enable = False
app.command()(serve.serve)
app.command()(demo.demo)
app.command()(operators.console)
app.command()(verify.verify)
app.command()(connect.connect)
app.command()(stdio.stdio)
app.command()(doctor.doctor)
app.command()(check.check)
app.command()(backup.backup)
app.command()(backup.move)
app.command()(traces.changes)
app.command()(traces.stats)
app.add_typer(tools.tools, name="tools")
app.add_typer(tools.sources, name="sources")
app.add_typer(traces.traces, name="traces")
app.add_typer(calls.calls, name="calls")
app.add_typer(calls.runs, name="runs")
app.add_typer(audit.audit, name="audit")
app.add_typer(access.token, name="token")
app.add_typer(access.client, name="client")
app.add_typer(operators.operator, name="operator")
app.add_typer(access.keys, name="keys")
app.add_typer(config.config, name="config")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"counterfoil {version('counterfoil')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    """Exits 1 where a check or a request failed, and 2 for wrong usage or bad input."""
    try:
        app()
    except Problem as problem:
        note(f"counterfoil: {problem}")
        bad_input = problem.code.startswith("invalid_") and problem.code != "invalid_token"
        sys.exit(2 if bad_input or isinstance(problem, Rejected) else 1)
    except BrokenPipeError:  # such as `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        note(f"counterfoil: {error}")
        sys.exit(1)
