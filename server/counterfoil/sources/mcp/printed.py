"""Logs what a source's program prints, at a rate that leaves the gateway free for its calls."""

import asyncio
import logging
import time

from counterfoil.telemetry import logs

log = logging.getLogger(__name__)

LINES_PER_SECOND = 20
BURST_LINES = 1000
REPORT_SECONDS = 2


class PrintedLines:
    def __init__(self, source: str) -> None:
        self._source = source
        self._allowance = float(BURST_LINES)
        self._counted_at = time.monotonic()
        self._dropped = 0

    @property
    def room(self) -> int:
        """How many more lines may be logged now."""
        now = time.monotonic()
        self._allowance = min(BURST_LINES, self._allowance + (now - self._counted_at) * LINES_PER_SECOND)
        self._counted_at = now
        return int(self._allowance)

    def log(self, line: bytes, whole: bool, label: str = "") -> None:
        if not line.strip():
            return
        if not self.room:
            self.drop(1)
            return
        self._allowance -= 1
        log.info("%s | %s%s", self._source, label, excerpt(line, whole))

    def drop(self, count: int) -> None:
        if not self._dropped:
            asyncio.get_running_loop().call_later(REPORT_SECONDS, self._report_dropped)
        self._dropped += count

    def _report_dropped(self) -> None:
        log.warning("Source %s prints too much: %d of its lines were not logged.", self._source, self._dropped)
        self._dropped = 0


def excerpt(line: bytes, whole: bool) -> str:
    # Masked before it is cut, or half a secret would show.
    return logs.masked_for_log(line.decode(errors="replace").strip())[:2000] if whole else "(a line too long to log)"
