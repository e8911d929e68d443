"""This process's counts. Only the event loop touches them, so they need none of prometheus_client's locks."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable

from counterfoil.sources.supervisor import Source
from counterfoil.telemetry.samples import Samples

DURATION = "counterfoil_call_duration_seconds"
BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
BUCKETS = (*(str(float(bound)) for bound in BOUNDS), "+Inf")


class Meter:
    def __init__(self) -> None:
        self.in_flight = 0
        self._calls: Counter[tuple[str, str, str, str]] = Counter()
        self._durations: defaultdict[tuple[str, str], list[float]] = defaultdict(lambda: [0] * (len(BUCKETS) + 1))
        """For each tool and source, a count for each bucket, and then the sum."""
        self._restarts: Counter[str] = Counter()
        self._seen: dict[Source, int] = {}

    def count(self, tool: str, source: str, status: str, code: str) -> None:
        self._calls[tool, source, status, code] += 1

    def time(self, tool: str, source: str, seconds: float) -> None:
        row = self._durations[tool, source]
        row[bisect_left(BOUNDS, seconds)] += 1
        row[-1] += seconds

    def samples(self, sources: Iterable[Source]) -> Samples:
        samples, current = Samples(), {source: source.restarts for source in sources}
        for source in self._seen | current:  # a reload replaces a source, and its own count starts again
            self._restarts[source.name] += source.restarts - self._seen.get(source, 0)
        self._seen = current
        for name, restarts in self._restarts.items():
            samples.counters["counterfoil_source_restarts_total", name] = restarts
        for labels, calls in self._calls.items():
            samples.counters["counterfoil_calls_total", *labels] = calls
        for (tool, name), row in self._durations.items():
            samples.counters.update(
                {(DURATION, tool, name, part): value for part, value in zip((*BUCKETS, "sum"), row, strict=True)}
            )
        samples.gauges.update({("counterfoil_source_up", source.name): source.state == "up" for source in current})
        samples.gauges["counterfoil_calls_in_flight",] = self.in_flight
        return samples
