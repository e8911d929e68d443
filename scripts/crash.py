"""Kills a gateway under load with SIGKILL, again and again, and judges what came of it by the source's own log.

Usage: .venv/bin/python -m scripts.crash [--kills 100] [--callers 8] [--database postgresql]
"""

import argparse
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from tests.support.gateway import Gateway, bare
from tests.support.load import kill_under_load
from tests.support.postgres import Postgres


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--callers", type=int, default=8)
    parser.add_argument("--database", choices=["sqlite", "postgresql"], default="sqlite")
    options = parser.parse_args()
    folder, started = Path(tempfile.mkdtemp(prefix="counterfoil-crash-")), time.monotonic()
    print(f"Working in {folder}, which is kept if a check fails.", file=sys.stderr)

    def report(number: int) -> None:
        if number % 10 == 0:
            print(f"{number} of {options.kills}", file=sys.stderr)

    with ExitStack() as stack:
        url = stack.enter_context(closing(Postgres())).new_database() if options.database == "postgresql" else None
        gateway = stack.enter_context(closing(Gateway(folder, bare(), database_url=url))).start()
        counts = kill_under_load(gateway, options.kills, options.callers, report)
    shutil.rmtree(folder)
    print(f"{options.kills} kills on {options.database} in {time.monotonic() - started:.0f} s: all checks held.")
    print(", ".join(f"{name} {count}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
