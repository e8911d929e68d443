"""The list of commands, and the exit status for each kind of error."""

import os
import sys
from typing import Annotated

import typer

from counterfoil.errors import Problem
from counterfoil_admin.cli import access, calls, check, config, demo, maintenance, serve, tools, traces
from counterfoil_admin.cli.assistants import connect, stdio
from counterfoil_admin.cli.evidence import audit, keys, verify
from counterfoil_admin.cli.remote import InputRejected
from counterfoil_admin.cli.terminal import group, note

app = group("An MCP gateway that keeps a signed receipt for every action an AI agent takes.")
app.pretty_exceptions_enable = False
app.command()(maintenance.init)
app.command()(serve.serve)
app.command()(demo.demo)
app.command()(access.console)
app.command()(verify.verify)
app.command()(connect.connect)
app.command()(stdio.stdio)
app.command()(connect.hook)
app.command()(maintenance.doctor)
app.command()(check.check)
app.command()(maintenance.backup)
app.command()(maintenance.move)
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
app.add_typer(access.operator, name="operator")
app.add_typer(access.account, name="account")
app.add_typer(keys.keys, name="keys")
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
    try:
        app()
    except Problem as problem:
        note(f"counterfoil: {problem}")
        sys.exit(_exit_status(problem))
    except BrokenPipeError:  # the reader has gone, as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        sys.exit(1)
    except OSError as error:
        note(f"counterfoil: {error}")
        sys.exit(1)


def _exit_status(problem: Problem) -> int:
    """2 for wrong usage or bad input, and 1 where a check or a request failed."""
    if isinstance(problem, InputRejected):
        return 2
    if problem.code.startswith("invalid_") and problem.code != "invalid_token":
        return 2
    return 1
