"""Runs real gateways at a size and at ten times it, in turn, and prints the ratio.

Usage: python -m benchmarks.scale tools|traces|export|results|memory [--size N]
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import uvloop
from benchmarks import gateways, history, source
from benchmarks.load import Caller, check, cpu_seconds, resident_mb, settle, visit
from benchmarks.peers import TOOLS, Target, succeeded

from counterfoil import verify_receipt
from counterfoil.util import clock

from tests.support.gateway import Gateway, environment, receipt_of

ROUNDS = 5
FILTERS = [
    {},
    {"tool": "update_task"},
    {"status": "refused"},
    {"client": "rare", "status": "refused"},
    {"client": "rare", "tool": "list_tasks"},
    {"client": "agent", "tool": "update_task", "status": "succeeded"},
    {"run": "run_none"},
    {"since": "20d", "until": "19d"},
]
Work = Callable[[], Awaitable[object]]


def report(name: str, unit: str, figures: Sequence[float]) -> None:
    small, large = figures
    print(f"{small:10.2f} {large:10.2f} {unit:7} {large / small:5.1f}x  {name}", flush=True)


async def cpu_ms(works: list[tuple[int, Work]], count: int) -> list[float]:
    """For each process id and its work, the median CPU time of one of the `count` things that the work does."""

    async def once(pid: int, work: Work) -> float:
        before = cpu_seconds(pid)
        await work()
        await settle(pid)
        return (cpu_seconds(pid) - before) / count * 1000

    _, *rounds = [[await once(*each) for each in works] for _ in range(1 + ROUNDS)]
    return [statistics.median(own) for own in zip(*rounds, strict=True)]


async def compare_calls(pair: list[Gateway]) -> None:
    targets, before = [Target.of(gateway) for gateway in pair], [succeeded(gateway) for gateway in pair]
    for kind, tool in TOOLS.items():
        works = [(t.pid, partial(visit, await t.connect(32), 400, partial(t.call, tool))) for t in targets]
        report(f"a call: {kind}", "CPU ms", await cpu_ms(works, 400))
    for target, gateway, traced in zip(targets, pair, before, strict=True):
        await target.check_counts(gateway, traced)


async def tools(stack: ExitStack, sizes: list[int]) -> None:
    async def list_all(size: int, caller: Caller) -> None:
        check(len((await caller.request("tools/list", {}))["tools"]) == size, "a listing is incomplete")

    async def toggle(gateway: Gateway) -> None:
        for enabled in (False, True) * 3:
            check(gateway.patch("list_tasks", enabled=enabled)["enabled"] == enabled, "a change was not made")

    def seconds_to_start(gateway: Gateway) -> float:
        gateway.stop()
        began = time.perf_counter()
        gateway.start()
        return time.perf_counter() - began

    pair, first = [], []
    for size in sizes:
        pair.append(stack.enter_context(gateways.counterfoil(gateways.source_command("old", size))))
        first.append(cpu_seconds(pair[-1].process.pid))
    report("first start, to ready", "CPU s", first)
    report("later start, to ready", "s", [seconds_to_start(gateway) for gateway in pair])
    pids = [gateway.process.pid for gateway in pair]
    report("idle memory", "MB", [resident_mb(pid) for pid in pids])
    lists = [
        partial(visit, await Target.of(g).connect(1), 5, partial(list_all, n)) for g, n in zip(pair, sizes, strict=True)
    ]
    report("tools/list", "CPU ms", await cpu_ms(list(zip(pids, lists, strict=True)), 5))
    report("a policy change", "CPU ms", await cpu_ms([(g.process.pid, partial(toggle, g)) for g in pair], 6))
    await compare_calls(pair)


async def results(stack: ExitStack, sizes: list[int]) -> None:
    async def fetch(tool: str, shape: dict, expected: dict, caller: Caller) -> None:
        target.sent[tool] += 1
        arguments = shape | {"serial": target.sent[tool]}  # an identical action would get duplicate_call
        result = await caller.call(tool, arguments)
        check(result["structuredContent"] == expected == json.loads(result["content"][0]["text"]), "a result changed")
        if tool == "export_tasks":
            verify_receipt(receipt_of(result), jwks, arguments=arguments, result=result)

    gateway = stack.enter_context(gateways.counterfoil(gateways.source_command("old"), gateways.chosen_database()))
    target = Target.of(gateway)
    jwks, callers, row = gateway.jwks, await target.connect(1), json.dumps(source.task(1000))
    row_bytes = len(row) + len(json.dumps(row))  # as structured content, and again as text
    for name, tool, guarded in (
        ("a look-up", "list_tasks", False),
        ("a look-up with a secret to mask", "list_tasks", True),
        ("an action", "export_tasks", False),
    ):
        asked = [{"rows": size // row_bytes, "guarded": guarded} for size in sizes]
        works = [partial(visit, callers, 5, partial(fetch, tool, each, source.listing(**each))) for each in asked]
        report(name, "CPU ms", await cpu_ms([(gateway.process.pid, work) for work in works], 5))
    await target.check_counts()


async def traces(stack: ExitStack, sizes: list[int]) -> None:
    def page_ms(gateway: Gateway, query: dict) -> float:
        began = time.perf_counter()
        gateway.get("/traces", **query)
        return (time.perf_counter() - began) * 1000

    pair = [stack.enter_context(gateways.counterfoil(gateways.source_command("old"))) for _ in sizes]
    report("ledger entries", "k", [history.invent(g, size) / 1000 for g, size in zip(pair, sizes, strict=True)])
    for query in FILTERS:
        rounds = [[page_ms(gateway, query) for gateway in pair] for _ in range(15)]
        report(f"a page of traces {query}", "ms", [statistics.median(own) for own in zip(*rounds, strict=True)])
    await compare_calls(pair)
    await compare_exports(pair)
    seconds, peaks = zip(*map(audit, pair), strict=True)
    report("audit verify", "s", seconds)
    report("audit verify, peak memory", "MB", peaks)


async def exports(stack: ExitStack, sizes: list[int]) -> None:
    """Only that part of `traces`, on a history with no ledger, which is quicker to make."""
    pair = [stack.enter_context(gateways.counterfoil(gateways.source_command("old"))) for _ in sizes]
    for gateway, size in zip(pair, sizes, strict=True):
        history.invent_traces(gateway, size)
    await compare_exports(pair)


async def compare_exports(pair: list[Gateway]) -> None:
    figures = [await export(gateway) for gateway in pair]
    for name, unit in figures[0]:
        report(name, unit, [own[name, unit] for own in figures])


async def export(gateway: Gateway) -> dict[tuple[str, str], float]:
    """Ten look-ups a second are made before the export, and all through it."""

    def download() -> tuple[int, float, float]:
        began, lines, peak = time.perf_counter(), 0, 0.0
        url, token = f"{gateway.url}/admin/v1/traces/export", {"Authorization": f"Bearer {gateway.token}"}
        with gateway.http.stream("GET", url, params={"until": until}, headers=token) as response:
            for chunk in response.iter_bytes():
                lines, peak = lines + chunk.count(b"\n"), max(peak, resident_mb(pid))
        return lines, time.perf_counter() - began, peak

    pid, target = gateway.process.pid, Target.of(gateway)
    look_ups = partial(visit, await target.connect(1), 10, partial(target.call, TOOLS["look-up"]), rate=10)
    await look_ups()
    before = await look_ups() + await look_ups()
    until = clock.now().isoformat()
    expected = gateway.get("/stats", until=until)["calls"]
    cpu_before = cpu_seconds(pid)
    downloading = asyncio.create_task(asyncio.to_thread(download))
    during = await look_ups()
    while not downloading.done():
        during += await look_ups()
    lines, seconds, peak = await downloading
    check(lines == expected, f"{lines} of {expected} traces were exported")
    return {
        ("export", "s"): seconds,
        ("export, CPU", "s"): cpu_seconds(pid) - cpu_before,
        ("export, peak memory", "MB"): peak,
        ("a look-up before it, median", "ms"): statistics.median(before) * 1000,
        ("a look-up during it, median", "ms"): statistics.median(during) * 1000,
        ("a look-up during it, longest", "ms"): max(during) * 1000,
    }


def audit(gateway: Gateway) -> tuple[float, float]:
    began, peak, command = time.perf_counter(), 0.0, [gateway.program, "audit", "verify", "--home", gateway.home]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(IndexError):  # it has just ended
                peak = resident_mb(process.pid, "VmHWM")
            time.sleep(0.05)
    check(process.returncode == 0, "the ledger does not verify")
    return time.perf_counter() - began, peak


async def memory(stack: ExitStack, sizes: list[int]) -> None:
    """Look-ups and actions in equal parts, from callers of both eras."""
    gateway = stack.enter_context(gateways.counterfoil(gateways.source_command("old"), gateways.chosen_database()))
    target, before, readings = Target.of(gateway), succeeded(gateway), []
    callers = await target.connect(16, "new") + await target.connect(16, "old")
    for _ in range(10):
        for tool in list(TOOLS.values()) * 5:
            await visit(callers, sizes[0] // 10, partial(target.call, tool))
        await settle(target.pid)
        readings.append(resident_mb(target.pid))
        print(f"{readings[-1]:10.2f} MB after {target.sent.total():,} calls", flush=True)
    await target.check_counts(gateway, before)
    report("memory", "MB", [readings[0], readings[-1]])


PARTS = {
    "tools": (tools, 100),
    "traces": (traces, 100_000),
    "export": (exports, 100_000),
    "results": (results, 100_000),
    "memory": (memory, 20_000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--size", type=int, help="the smaller one: tools, traces, bytes or calls")
    options, began = parser.parse_args(), time.perf_counter()
    run, size = PARTS[options.part]
    sizes = [options.size or size, 10 * (options.size or size)]
    print(f"{sizes[0]:10,} {sizes[1]:10,}")
    with ExitStack() as stack:
        uvloop.run(run(stack, sizes))
    print(f"This took {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    main()
