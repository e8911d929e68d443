"""Times each page of the console with 100,000 and with 1,000,000 traces. Usage: python -m benchmarks.console"""

import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from tests.support import showcase
from tests.support.gateway import Gateway
from tests.support.oauth import Visitor

SIZES, ROUNDS = (100_000, 1_000_000), 15
FILTERED = [
    "/console?period=30d",
    "/console/traces?tool=delete_task&status=refused",
    "/console/traces?client=support-agent&status=unknown",
    "/console/traces?client=support-agent&tool=send_invoice",
    "/console/traces?client=nightly-cleanup&status=succeeded",
    "/console/traces?client=nightly-cleanup&tool=get_task&status=succeeded",
    "/console/traces?client=support-agent&status=succeeded&run=run_none",
    "/console/traces?since=20d&until=19d",
]


def load_ms(visitor: Visitor, path: str) -> float:
    began = time.perf_counter()
    visitor.get(path).raise_for_status()
    return (time.perf_counter() - began) * 1000


def prepared(stack: ExitStack, size: int) -> tuple[Visitor, dict[str, str]]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    gateway = stack.enter_context(closing(Gateway(folder, showcase.CONFIG))).start()
    pages = showcase.play(gateway) | {path: path for path in FILTERED}
    showcase.invent_history(gateway, size, days=29)
    return Visitor.operator(gateway), pages


if __name__ == "__main__":
    with ExitStack() as stack:
        sites = [prepared(stack, size) for size in SIZES]
        print(f"Median and worst of {ROUNDS} loads in ms, at {SIZES[0]:,} and at {SIZES[1]:,} traces")
        for name in sites[0][1]:
            rounds = [[load_ms(visitor, pages[name]) for visitor, pages in sites] for _ in range(ROUNDS)]
            small, large = zip(*rounds, strict=True)
            ratio = statistics.median(large) / statistics.median(small)
            times = "".join(f"{statistics.median(ms):6.0f}{max(ms):6.0f}" for ms in (small, large))
            print(f"{times} {ratio:5.1f}x  {name}")
