"""The entry point. An assistant runs `hook` after every tool call, so that command starts without the others."""

import sys


def main() -> None:
    words = sys.argv[1:]
    if words[:1] == ["hook"] and "--help" not in words:
        from counterfoil_admin.cli.assistants import hook

        hook.main(words[1:])
    else:
        from counterfoil_admin.cli import commands

        commands.main()
