"""Compares the cost of a call through Counterfoil with that through plain proxies. Usage: python -m benchmarks.peers

That runs the standard cases. Any of --source, --era, --callers and --rate runs every combination of them instead:
python -m benchmarks.peers --source url --era new --callers 32 --kind action --rounds 2
"""

import argparse
import itertools
import json
import statistics
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import uvloop
from benchmarks import gateways, source
from benchmarks.load import NEW, OLD, Caller, check, cpu_seconds, resident_mb, settle, visit

from counterfoil import verify_receipt

from tests.support.gateway import Gateway, receipt_of

ERAS = {"new": NEW, "old": OLD}
TOOLS = {"look-up": "get_task", "action": "update_task"}
WARM_UP, VERIFY_EVERY = 100, 50
HEADING = (
    "Each pair of figures is Counterfoil's, then FastMCP's.\n"
    "source   era callers rate kind      ratio        CPU ms       calls/s        p50 ms        p99 ms        MB"
    "  mcp-proxy CPU ms"
)


@dataclass(frozen=True)
class Case:
    source: str
    era: str
    callers: int
    rate: int = 0
    """Calls a second, from all callers together. 0 is as fast as they are answered."""

    @property
    def calls_per_visit(self) -> int:
        if self.rate:
            return self.rate
        return 500 if self.callers > 1 else 200


STANDARD_CASES = [
    Case("command", "new", 32),
    Case("command", "new", 4, rate=50),
    Case("command", "new", 1),
    Case("command", "old", 32),
    Case("command", "old", 1),
    Case("url", "new", 32),
    Case("url", "new", 4, rate=50),
    Case("url", "new", 1),
    Case("url-json", "new", 32),
    Case("openapi", "new", 32),
    Case("openapi", "new", 4, rate=50),
    Case("openapi", "new", 1),
]


@dataclass(eq=False)
class Target:
    name: str
    pid: int
    port: int
    token: str | None = None
    """Only Counterfoil takes one."""
    sent: Counter[str] = field(default_factory=Counter)
    samples: list[tuple[dict, dict]] = field(default_factory=list)

    @classmethod
    def of(cls, gateway: Gateway) -> "Target":
        return cls("counterfoil", gateway.process.pid, gateway.port, gateway.token)

    async def connect(self, callers: int, era: str = "new", interactive: bool = False) -> list[Caller]:
        return [await Caller.connect(self.port, self.token, ERAS[era], interactive) for _ in range(callers)]

    async def call(self, tool: str, caller: Caller) -> None:
        self.sent[tool] += 1
        arguments = source.task(number := self.sent[tool])
        result = await caller.call(tool, arguments)
        echoes = result.get("structuredContent") == arguments == json.loads(result["content"][0]["text"])
        if not echoes:
            check(False, f"{self.name} answered {result}")
        if self.token and tool == TOOLS["action"]:
            check(receipt_of(result), "an action has no receipt")
            if number % VERIFY_EVERY == 1:
                self.samples.append((arguments, result))

    async def check_counts(self, gateway: Gateway | None = None, traced_before: Counter[str] | None = None) -> None:
        """That the source got each call once and, behind Counterfoil, that the traces and the receipts agree."""
        [caller] = await self.connect(1, "old")
        counts = (await caller.call("count_calls", {}))["structuredContent"]
        caller.close()
        check(all(counts[tool] == n for tool, n in self.sent.items()), f"sent {self.sent}, and the source got {counts}")
        if gateway:
            await settle(self.pid)
            traced = succeeded(gateway) - (traced_before or Counter())
            check(all(traced[tool] == n for tool, n in self.sent.items()), f"sent {self.sent}, and traced {traced}")
            jwks = gateway.jwks
            for arguments, result in self.samples:
                verify_receipt(receipt_of(result), jwks, tool=TOOLS["action"], arguments=arguments, result=result)


def succeeded(gateway: Gateway) -> Counter[str]:
    return Counter({tool: gateway.get("/stats", tool=tool, status="succeeded")["calls"] for tool in TOOLS.values()})


async def measure(targets: list[Target], case: Case, tool: str, options: argparse.Namespace) -> dict[str, dict]:
    """A target's CPU is counted over the whole case, so that what it does while another is visited counts too."""

    async def one_visit(target: Target, count: int, rate: int = 0) -> tuple[list[float], float]:
        began = time.perf_counter()
        waits = await visit(connected[target], count, partial(target.call, tool), rate)
        seconds = time.perf_counter() - began
        await settle(target.pid)
        return waits, seconds

    count = options.calls or case.calls_per_visit
    connected = {target: await target.connect(case.callers, case.era, options.interactive) for target in targets}
    for target in targets:
        await one_visit(target, WARM_UP)
    before = {target: cpu_seconds(target.pid) for target in targets}
    visits = [[await one_visit(target, count, case.rate) for target in targets] for _ in range(options.rounds)]
    figures = {}
    for target, own in zip(targets, zip(*visits, strict=True), strict=True):
        waits = [wait for some, _ in own for wait in some]
        percentiles = statistics.quantiles(waits, n=100)
        figures[target.name] = {
            "cpu": (cpu_seconds(target.pid) - before[target]) / len(waits) * 1000,
            "rate": len(waits) / sum(seconds for _, seconds in own),
            "p50": percentiles[49] * 1000,
            "p99": percentiles[98] * 1000,
            "mb": resident_mb(target.pid),
        }
        for caller in connected[target]:
            caller.close()
    return figures


def row(case: Case, kind: str, figures: dict[str, dict]) -> str:
    ours = figures["counterfoil"]
    fastmcp = figures.get("fastmcp") or dict.fromkeys(ours, float("nan"))
    cells = [f"{case.source:8} {case.era} {case.callers:7} {case.rate or 'max':>4} {kind:8}"]
    cells.append(f"{ours['cpu'] / fastmcp['cpu']:5.2f}x")
    for name, form in (("cpu", "6.3f"), ("rate", "6.0f"), ("p50", "6.1f"), ("p99", "6.1f"), ("mb", "4.0f")):
        cells.append(f"{ours[name]:{form}} {fastmcp[name]:{form}}")
    if "mcp-proxy" in figures:
        cells.append(f"{figures['mcp-proxy']['cpu']:10.3f}")
    return " ".join(cells)


async def compare(targets: list[Target], gateway: Gateway, cases: list[Case], options: argparse.Namespace) -> None:
    traced_before = succeeded(gateway)
    for case, kind in itertools.product(cases, options.kind):
        able = [target for target in targets if case.era == "old" or target.name != "mcp-proxy"]  # it has no other
        print(row(case, kind, await measure(able, case, TOOLS[kind], options)), flush=True)
    ours, *peers = targets
    await ours.check_counts(gateway, traced_before)
    for peer in peers:
        await peer.check_counts()


def run_source(kind: str, cases: list[Case], options: argparse.Namespace) -> int:
    """Returns the number of receipts that were verified."""
    with ExitStack() as stack:

        def new_source() -> list[str]:
            return stack.enter_context(gateways.source_of(kind, options.source_era))

        gateway = stack.enter_context(gateways.counterfoil(new_source(), gateways.chosen_database()))
        ours = Target.of(gateway)
        suits_mcp_proxy = kind == "command" and any(case.era == "old" for case in cases)
        names = [name for name in options.peers if name != "mcp-proxy" or suits_mcp_proxy]
        peers = [Target(name, *stack.enter_context(gateways.peer(name, new_source()))) for name in names]
        uvloop.run(compare([ours, *peers], gateway, cases, options))
    return len(ours.samples)


def chosen_cases(options: argparse.Namespace) -> list[Case]:
    if not (options.source or options.era or options.callers or options.rate):
        return STANDARD_CASES
    choices = (options.source or ["command"], options.era or ERAS, options.callers or [1, 32], options.rate or [0])
    return [Case(*values) for values in itertools.product(*choices)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", nargs="+", choices=gateways.SOURCES, help="(default: command)")
    parser.add_argument("--era", nargs="+", choices=ERAS, help="the callers' protocol (default: both)")
    parser.add_argument("--callers", nargs="+", type=int, help="(default: 1 and 32)")
    parser.add_argument("--rate", nargs="+", type=int, help="calls a second in all (default: 0, for no limit)")
    parser.add_argument("--kind", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--peers", nargs="*", choices=gateways.PEERS, default=list(gateways.PEERS))
    parser.add_argument("--source-era", choices=ERAS, default="old", help="the source's protocol")
    parser.add_argument("--interactive", action="store_true", help="callers take questions and want progress")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--calls", type=int, help="in each visit (default: 500; 200 for one caller; or a second's)")
    options = parser.parse_args()
    began = time.perf_counter()
    print(HEADING)
    verified = 0
    for kind, cases in itertools.groupby(chosen_cases(options), lambda case: case.source):
        verified += run_source(kind, list(cases), options)
    print(f"Every reply was right, the traces and the sources agree, and {verified} receipts verified.")
    print(f"This took {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    main()
