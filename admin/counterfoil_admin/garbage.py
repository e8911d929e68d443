"""Keeps the garbage collector off work that finds nothing."""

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
