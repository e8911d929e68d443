"""The metrics: counting calls in this process, adding up several processes, and writing the text of /metrics."""

import mmap
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from prometheus_client import Metric

DURATION = "counterfoil_call_duration_seconds"
BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
BUCKETS = (*(str(float(bound)) for bound in BOUNDS), "+Inf")
METRICS: dict[str, tuple[str, tuple[str, ...]]] = {
    "counterfoil_calls_total": ("Calls, by how they were answered.", ("tool", "source", "status", "code")),
    DURATION: ("From arrival to answer, for calls that were sent.", ("tool", "source")),
    "counterfoil_calls_in_flight": ("Calls that have arrived and are not yet answered.", ()),
    "counterfoil_source_up": ("1 if the source is up in every worker.", ("source",)),
    "counterfoil_source_restarts_total": ("Attempts to start or reach a source again.", ("source",)),
    "counterfoil_write_backlog": ("Records waiting to be written to the database.", ()),
    "counterfoil_database_up": ("1 if the database can be read and written.", ()),
    "counterfoil_calls_awaiting_approval": ("Calls that wait for a decision, on all nodes.", ()),
    "counterfoil_calls_unsettled": ("Actions whose outcome is unknown and not settled, on all nodes.", ()),
    "counterfoil_runs_total": ("Closed runs by verdict, on all nodes.", ("status", "code")),
    "counterfoil_workers": ("Processes that are serving.", ()),
    "counterfoil_worker_restarts_total": ("Attempts to replace a worker.", ()),
    "process_cpu_seconds_total": ("CPU time of the server's processes, without its sources.", ()),
    "process_resident_memory_bytes": ("Resident memory of the server's processes, without its sources.", ()),
}
"""By name: the help text and the labels."""

Series = tuple[str, ...]
"""A metric's name, and then the values of its labels. A duration's series ends with its bucket, or with `sum`."""


@dataclass(frozen=True)
class Samples:
    """Metrics as plain numbers, which can be sent between processes and added up."""

    counters: dict[Series, float] = field(default_factory=dict)
    gauges: dict[Series, float] = field(default_factory=dict)


class MeteredSource(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def state(self) -> str: ...

    @property
    def restarts(self) -> int: ...


@dataclass(slots=True)
class _Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * len(BUCKETS))
    total: float = 0


class Meter:
    """This process's counts. Only the event loop touches them, so they need none of prometheus_client's locks."""

    def __init__(self) -> None:
        self.in_flight = 0
        self._calls: Counter[tuple[str, str, str, str]] = Counter()
        self._durations: defaultdict[tuple[str, str], _Histogram] = defaultdict(_Histogram)
        self._restarts: Counter[str] = Counter()
        self._counted_restarts: dict[MeteredSource, int] = {}

    def count(self, tool: str, source: str, status: str, code: str) -> None:
        self._calls[tool, source, status, code] += 1

    def time(self, tool: str, source: str, seconds: float) -> None:
        histogram = self._durations[tool, source]
        histogram.counts[bisect_left(BOUNDS, seconds)] += 1
        histogram.total += seconds

    def samples(self, sources: Iterable[MeteredSource], write_backlog: int) -> Samples:
        """Everything that this process knows without the database."""
        sources = list(sources)
        self._count_restarts(sources)
        samples = process_samples()
        for name, restarts in self._restarts.items():
            samples.counters["counterfoil_source_restarts_total", name] = restarts
        for labels, calls in self._calls.items():
            samples.counters["counterfoil_calls_total", *labels] = calls
        for (tool, name), histogram in self._durations.items():
            for bucket, count in zip(BUCKETS, histogram.counts, strict=True):
                samples.counters[DURATION, tool, name, bucket] = count
            samples.counters[DURATION, tool, name, "sum"] = histogram.total

        for source in sources:
            samples.gauges["counterfoil_source_up", source.name] = int(source.state == "up")
        samples.gauges["counterfoil_calls_in_flight",] = self.in_flight
        samples.gauges["counterfoil_write_backlog",] = write_backlog
        samples.gauges["counterfoil_workers",] = 1
        return samples

    def _count_restarts(self, sources: list[MeteredSource]) -> None:
        """A reload replaces a source with one whose own count starts again, but the metric must only rise."""
        current = {source: source.restarts for source in sources}
        for source in self._counted_restarts | current:
            self._restarts[source.name] += source.restarts - self._counted_restarts.get(source, 0)
        self._counted_restarts = current


def process_samples() -> Samples:
    samples = Samples()
    samples.counters["process_cpu_seconds_total",] = time.process_time()
    with suppress(OSError):  # Only Linux has it.
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        samples.gauges["process_resident_memory_bytes",] = resident_pages * mmap.PAGESIZE
    return samples


def database_samples(undecided: dict[str, int], verdicts: dict[tuple[str, str], int]) -> Samples:
    """From the counts of undecided calls by status, and of runs by status and code."""
    samples = Samples()
    samples.gauges["counterfoil_calls_awaiting_approval",] = undecided.get("awaiting_approval", 0)
    samples.gauges["counterfoil_calls_unsettled",] = undecided.get("unknown", 0)
    for (status, code), runs in verdicts.items():
        samples.counters["counterfoil_runs_total", status, code] = runs
    return samples


def combined(parts: Iterable[Samples]) -> Samples:
    """Adds them up, except that a source is up only if it is up in every part."""
    total = Samples()
    for part in parts:
        for series, value in part.counters.items():
            total.counters[series] = total.counters.get(series, 0) + value
        for series, value in part.gauges.items():
            if series[0] == "counterfoil_source_up":
                total.gauges[series] = min(total.gauges.get(series, 1), value)
            else:
                total.gauges[series] = total.gauges.get(series, 0) + value
    return total


def exposition(samples: Samples) -> tuple[bytes, str]:
    """The text for Prometheus, and its media type. Most gateways are never scraped, so the library is imported late."""
    from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

    return generate_latest(_Collector(samples)), CONTENT_TYPE_PLAIN_0_0_4


class _Collector:
    def __init__(self, samples: Samples) -> None:
        self._values = samples.counters | samples.gauges

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        for name, (help_text, labels) in METRICS.items():
            if name == DURATION:
                yield self._durations(help_text, labels)
                continue
            family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = family_type(name, help_text, labels=labels)
            for label_values, value in self._series_of(name):
                family.add_metric(label_values, value)
            yield family

    def _durations(self, help_text: str, labels: tuple[str, ...]) -> "Metric":
        from prometheus_client.core import HistogramMetricFamily

        family = HistogramMetricFamily(DURATION, help_text, labels=labels)
        for (tool, source, part), value in self._series_of(DURATION):
            if part != "sum":
                continue
            cumulative = accumulate(self._values[DURATION, tool, source, bucket] for bucket in BUCKETS)
            family.add_metric((tool, source), list(zip(BUCKETS, cumulative, strict=True)), value)
        return family

    def _series_of(self, name: str) -> list[tuple[Series, float]]:
        return sorted((series[1:], value) for series, value in self._values.items() if series[0] == name)
