"""Metrics as plain numbers, which can be sent between processes and added up."""

import mmap
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

Series = tuple[str, ...]
"""A metric's name, and then the values of its labels."""


@dataclass(frozen=True)
class Samples:
    counters: dict[Series, float] = field(default_factory=dict)
    gauges: dict[Series, float] = field(default_factory=dict)


def combined(parts: Iterable[Samples]) -> Samples:
    """Sums, except that a source is up only if it is up everywhere."""
    counters: dict[Series, float] = {}
    gauges: dict[Series, float] = {}
    for part in parts:
        for series, value in part.counters.items():
            counters[series] = counters.get(series, 0) + value
        for series, value in part.gauges.items():
            is_state = series[0] == "counterfoil_source_up"
            gauges[series] = min(gauges.get(series, 1), value) if is_state else gauges.get(series, 0) + value
    return Samples(counters, gauges)


def process_samples() -> Samples:
    samples = Samples({("process_cpu_seconds_total",): time.process_time()})
    with suppress(OSError):  # only Linux has it
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        samples.gauges["process_resident_memory_bytes",] = pages * mmap.PAGESIZE
    return samples
