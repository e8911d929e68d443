"""Keeps the garbage collector off work that finds nothing, and sends it where there is much to find."""

import gc

_ALLOCATIONS = 20_000  # between looks. At Python's 700, it goes through the calls in flight again and again


def pause() -> None:
    """Importing makes little garbage, and looking for it takes a fifth of the start."""
    gc.disable()


def resume() -> None:
    gc.collect()  # or that garbage would be frozen too
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS)
    gc.enable()


class Heap:
    """The collector goes by the number of objects, so a few cycles that each hold a large body would stay for long."""

    def __init__(self) -> None:
        self._size = 0

    def add(self, size: int, most: int) -> None:
        """`size` is that of something which is finished with."""
        self._size += size
        if self._size > most:
            self._size = 0
            gc.collect()
