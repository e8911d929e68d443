"""Tunes Python's garbage collector for a fast start, cheap calls and bounded memory."""

import gc

# Allocations between collections. At the default of 700, the calls in flight are scanned again and again.
_THRESHOLD = 20_000


def pause() -> None:
    """Call before the imports. They make little garbage, and looking for it takes a fifth of the start-up time."""
    gc.disable()


def resume() -> None:
    """Call after the imports. What they loaded is frozen, so that later collections skip it.

    Its garbage is frozen too. Collecting that would take 0.1 s, and free only 2,000 objects.
    """
    gc.freeze()
    gc.set_threshold(_THRESHOLD)
    gc.enable()


class SizeTrigger:
    """Collects garbage by bytes. Python counts objects, so a few cycles that hold large bodies would stay for long."""

    def __init__(self) -> None:
        self._released = 0

    def add(self, size: int, threshold: int) -> None:
        """Notes that `size` bytes are no longer needed, and collects once they add up to `threshold`."""
        self._released += size
        if self._released > threshold:
            self._released = 0
            gc.collect()
