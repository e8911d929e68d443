"""The names under which tools are advertised."""

import hashlib
import re
from collections.abc import Container, Iterable, Iterator
from itertools import count

from counterfoil.util import jsontext

_VALID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_LONGEST_MADE = 48  # leaves room for the prefix that an assistant adds


def is_valid_name(name: str) -> bool:
    return bool(_VALID.fullmatch(name))


def choose_name(source: str, prefix: str, source_name: str, taken: Container[str]) -> str:
    return next(name for name in _candidates(source, prefix, source_name) if is_valid_name(name) and name not in taken)


def made_name(source: str, prefix: str, source_name: str) -> str:
    """What a tool is called if its own name is taken."""
    return choose_name(source, prefix, source_name, taken={prefix + source_name})


def choose_names(source: str, prefix: str, source_names: Iterable[str], taken: set[str]) -> dict[str, str]:
    given = set(taken)
    names = {}
    # Those that can keep their own name go first, so that no made name takes it.
    for source_name in sorted(source_names, key=lambda own: choose_name(source, prefix, own, taken) != prefix + own):
        names[source_name] = choose_name(source, prefix, source_name, given)
        given.add(names[source_name])
    return names


def kept_name(old: str, new: str, own: str, configured: Container[str]) -> str:
    """Which name a tool keeps, if it got one before its source was renamed and one after."""
    if old in configured:
        return old
    if new == own or new in configured:
        return new
    return old


def _candidates(source: str, prefix: str, source_name: str) -> Iterator[str]:
    yield prefix + source_name
    made = re.sub(r"[^A-Za-z0-9_-]+", "_", f"{source}_{source_name}")
    if len(made) <= _LONGEST_MADE:
        yield made
    for attempt in count():
        digest = hashlib.sha256(jsontext.dumps([source, source_name, attempt]).encode()).hexdigest()
        yield f"{made[: _LONGEST_MADE - 9]}_{digest[:8]}"
