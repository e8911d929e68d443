"""Keeps secrets out of traces and logs: first by where they stand, then by value wherever they are echoed."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from counterfoil import jsontext
from counterfoil.paths import EACH, ParameterPath

MASK = "***"
_SHORTEST_ECHO = 4  # masking every "1" or "no" would leave nothing to read
_DEEPEST = 100

_SECRET = re.compile(
    r"pass(?:word|wd|phrase|code)|secret(?!ar)|credential|authorization$|cookies?$"
    r"|(?:api|access|private|signing|encryption)_?keys?$|(?:^|_)(?:pwd|jwt|bearer|otp|cvv)$|token$"
)
_CURSOR = re.compile(r"(?:page|next|prev|previous|continuation|pagination|cursor|sync|progress|max|resume)_?token$")


def words(name: str) -> list[str]:
    """`deleteTask`, `delete-task` and `DELETE_TASK` all give ["delete", "task"]."""
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower())


@lru_cache(maxsize=4096)
def _is_secret_ending(name: str) -> bool:
    plain = "_".join(words(name))
    return bool(_SECRET.search(plain)) and not _CURSOR.search(plain)


def is_secret_name(name: str) -> bool:
    return _is_secret_ending(name[-80:])


@dataclass(frozen=True)
class Redaction:
    """What to mask besides names that read as secrets."""

    names: frozenset[str] = frozenset()
    """Lower case; masked at any depth."""
    paths: frozenset[ParameterPath] = frozenset()

    def hides(self, path: ParameterPath) -> bool:
        key = path[-1] if path else None
        return path in self.paths or (key is not None and (key.lower() in self.names or is_secret_name(key)))

    def mask(self, value: Any, found: set[str], path: ParameterPath = ()) -> Any:
        """A masked copy. The values that it hides are added to `found`."""
        if value is not None and (self.hides(path) or len(path) > _DEEPEST):
            found.update(secret_texts(value))
            return MASK
        if isinstance(value, dict):
            return {name: self.mask(item, found, (*path, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [self.mask(item, found, (*path, EACH)) for item in value]
        if isinstance(value, str) and (inner := jsontext.embedded(value)) is not None:
            masked = self.mask(inner, found, path)
            return value if masked == inner else jsontext.dumps(masked)
        return value


def secret_texts(value: Any) -> set[str]:
    texts = (str(leaf) for leaf in jsontext.leaves(value) if leaf is not None and not isinstance(leaf, bool))
    return {text for text in texts if len(text) >= _SHORTEST_ECHO}


def mask_echoes(value: Any, secrets: Iterable[str]) -> Any:
    """Masks each secret inside any string, as it is or as JSON or Python would quote it."""
    spellings = {
        spelling
        for secret in secrets
        for spelling in (secret, json.dumps(secret)[1:-1], jsontext.dumps(secret)[1:-1], repr(secret)[1:-1])
    }
    longest_first = sorted(spellings, key=len, reverse=True)

    def mask(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: mask(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [mask(inner) for inner in item]
        if not isinstance(item, str):
            return MASK if str(item) in spellings else item
        for spelling in longest_first:
            item = item.replace(spelling, MASK)
        return item

    return mask(value) if spellings else value
