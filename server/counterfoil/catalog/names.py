"""The names under which tools are advertised."""

import hashlib
import re
from collections.abc import Container, Iterator
from itertools import count

from counterfoil import jsontext

_VALID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_LONGEST_MADE = 48  # leaves room for the prefix that an assistant adds


def is_valid_name(name: str) -> bool:
    return bool(_VALID.fullmatch(name))


def choose_name(source: str, prefix: str, source_name: str, taken: Container[str]) -> str:
    return next(name for name in _candidates(source, prefix, source_name) if is_valid_name(name) and name not in taken)


def _candidates(source: str, prefix: str, source_name: str) -> Iterator[str]:
    yield prefix + source_name
    made = re.sub(r"[^A-Za-z0-9_-]+", "_", f"{source}_{source_name}")
    if len(made) <= _LONGEST_MADE:
        yield made
    for attempt in count():
        digest = hashlib.sha256(jsontext.dumps([source, source_name, attempt]).encode()).hexdigest()
        yield f"{made[: _LONGEST_MADE - 9]}_{digest[:8]}"
