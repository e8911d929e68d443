"""`counterfoil check`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from counterfoil.errors import Problem
from counterfoil.util.files import decode, read_text
from counterfoil_admin.cli.options import HomeOption, JsonOption
from counterfoil_admin.cli.output import cell, note, print_table


def check(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="JSON or JSON Lines in OpenAI's format; - for stdin.")],
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For [tools] and [guard]. Default: ./counterfoil.toml.")
    ] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Judge the last turn of each saved conversation. This needs no server.

    Exits 1 unless every verdict is `verified` or `no_action`.
    """
    from counterfoil.catalog.policy.model import config_layers
    from counterfoil.config.loading import load_rules
    from counterfoil.verdicts.transcripts.conversation import check_conversation
    from counterfoil.verdicts.transcripts.saved import read_conversations

    rules = load_rules(config)
    policies = rules.policies
    text = decode(sys.stdin.buffer.read(), "stdin") if str(file) == "-" else read_text(file)
    try:
        verdicts = [
            (line, check_conversation(conversation, rules.guard, lambda name: config_layers(policies, name)))
            for line, conversation in read_conversations(text)
        ]
    except Problem as problem:
        raise Problem("invalid_file", f"{file}: {problem.message}") from None
    if not verdicts:
        raise Problem("invalid_file", f"{file} holds no conversation.")

    failures = sum(verdict.status not in ("verified", "no_action") for _, verdict in verdicts)
    if as_json:
        print("\n".join(json.dumps(verdict.model_dump()) for _, verdict in verdicts))
    else:
        rows = [[cell(value) for value in (line, v.status, v.code, v.message)] for line, v in verdicts]
        print_table(["line", "status", "code", "message"], rows)
        note(f"{len(verdicts) - failures} of {len(verdicts)} passed.")
    raise typer.Exit(1 if failures else 0)
