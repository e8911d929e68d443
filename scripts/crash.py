"""Kills nodes, sources and the database under load with SIGKILL, and judges what came of it by the others' own logs.

Usage: .venv/bin/python -m scripts.crash [--kills 100] [--seed 1] [--database postgresql]
"""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from tests.support.crashes.deployment import Deployment
from tests.support.crashes.killing import Trial
from tests.support.postgres import Postgres


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1, help="chooses the victims")
    parser.add_argument("--callers", type=int, default=6, help="how many call /mcp")
    parser.add_argument("--chats", type=int, default=4, help="how many take chat turns")
    parser.add_argument("--database", choices=["sqlite", "postgresql"], default="sqlite")
    return parser.parse_args()


def keep_database(postgres: Postgres, folder: Path) -> None:
    if (postgres.folder / "data/postmaster.pid").exists():
        postgres.stop()
    shutil.copytree(postgres.folder, folder / "postgres")


def main() -> None:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it stops what it has started
    folder, started = Path(tempfile.mkdtemp(prefix="counterfoil-crash-")), time.monotonic()
    print(f"Working in {folder}, which is kept if a check fails.", file=sys.stderr)

    def report(number: int) -> None:
        if number % 10 == 0:
            print(f"{number} of {options.kills} kills, {time.monotonic() - started:.0f} s", file=sys.stderr)

    with ExitStack() as outer:
        postgres = outer.enter_context(closing(Postgres())) if options.database == "postgresql" else None
        try:
            with ExitStack() as stack:
                trial = Trial(Deployment(stack, folder, postgres), options.seed)
                trial.run(trial.draw(options.kills), options.callers, options.chats, report)
                print("Victim           Kills  Requests in flight  Kills that cut one short")
                for kind, row in sorted(trial.tally().items()):
                    print(f"{kind:<15}{row['kills']:>7}{row['requests']:>20}{row['felt']:>26}")
                counts = trial.judge()
        except BaseException:
            if postgres:
                keep_database(postgres, folder)
            print(f"It failed. The logs and the database are in {folder}.", file=sys.stderr)
            raise
    shutil.rmtree(folder)
    for name, count in counts.items():
        print(f"{count:>8} {name}")
    print(f"{options.kills} kills on {options.database} in {time.monotonic() - started:.0f} s: all checks held.")


if __name__ == "__main__":
    main()
