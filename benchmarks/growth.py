"""Shows, as ratios within one run, how the grounding check and the claim rules grow with their input."""

import secrets
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from counterfoil.calls.call import Call
from counterfoil.calls.store.seen_values import seen_rows, store_seen, was_seen
from counterfoil.catalog.vocabulary import Vocabulary
from counterfoil.home import Home
from counterfoil.storage.database import Database
from counterfoil.util import clock
from counterfoil.verdicts.claims.model import built_in_model
from counterfoil.verdicts.claims.statements import read_answer

CALL = Call("call", "node", "client", "", "tool", clock.now())
ANSWERS = {
    "ordinary prose": "Task T-{0} has been deleted, but I could not find the other one. ",
    "one endless claim": "I deleted T-{0} and ",
    "one endless list": "T-{0}, deleted, ",
}


def least_cpu(*works: Callable[[], object]) -> list[float]:
    """Takes turns, so that a drift in the machine's speed falls on all alike."""

    def cpu(work: Callable[[], object]) -> float:
        began = time.process_time()
        work()
        return time.process_time() - began

    return [min(times) for times in zip(*([cpu(work) for work in works] for _ in range(3)), strict=True)]


def fill(database: Database, size: int) -> None:
    for start in range(0, size, 10_000):
        rows = seen_rows(database.keys, CALL, map(str, range(start, start + 10_000)), clock.now())
        database.write_now(partial(store_seen, rows=rows))


def check_1000(database: Database, size: int) -> None:
    assert database.read_now(lambda c: all(was_seen(c, CALL, str(secrets.randbelow(size))) for _ in range(1000)))


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Database(Home(Path(folder, "small")))) as small,
        closing(Database(Home(Path(folder, "large")))) as large,
    ):
        fill(small, 10_000)
        fill(large, 1_000_000)
        few, many = least_cpu(partial(check_1000, small, 10_000), partial(check_1000, large, 1_000_000))
    print(f"Grounding check, 100 times the history: {many / few:.1f}x ({many:.2f} ms each)")

    vocabulary = Vocabulary()
    for name, unit in ANSWERS.items():
        text = "".join(map(unit.format, range(100_000)))
        short, long = least_cpu(
            *(partial(read_answer, text[:size], built_in_model(), vocabulary) for size in (100_000, 1_000_000))
        )
        print(f"Claims in {name}, 10 times the answer: {long / short:.1f}x ({long:.1f} s for 1 MB)")


if __name__ == "__main__":
    main()
