"""Turns values into text for a page. Escaping is the template's job."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from counterfoil.util import clock

_LONGEST = 100_000
# Fillers and variation selectors: Python calls them printable, but they show nothing.
_IGNORABLE = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")


def visible(text: str) -> str:
    """Spells out what would hide or reorder text, such as a right-to-left mark in an id."""
    if text.replace("\n", "").isprintable() and not _IGNORABLE.search(text):
        return text
    return "".join(
        c if (c.isprintable() or c in "\n\t") and not _IGNORABLE.match(c) else json.dumps(c)[1:-1] for c in text
    )


def pretty(value: Any) -> str:
    """In full: an approver must see all that will be sent."""
    return visible(json.dumps(value, indent=2, ensure_ascii=False))


def brief(value: Any, most: int = 90) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return "" if value in (None, {}) else visible(text[:most]) + "…" * (len(text) > most)


def moment(time: datetime | str) -> str:
    return (datetime.fromisoformat(time) if isinstance(time, str) else time).strftime("%Y-%m-%d %H:%M:%S")


def ago(time: datetime) -> str:
    seconds = (clock.now() - time).total_seconds()
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


def duration(ms: float | None) -> str:
    if ms is None:
        return ""
    return f"{ms / 60_000:,.0f} min" if ms >= 120_000 else f"{ms / 1000:.3g} s" if ms >= 1000 else f"{ms:.3g} ms"


def number(value: int) -> str:
    return f"{value:,}"


def diff(before: Any, after: Any) -> list[str]:
    """Each line starts with +, - or a space."""
    old, new = (
        visible(json.dumps(value, indent=2, ensure_ascii=False, sort_keys=True)).splitlines()
        for value in (before, after)
    )
    return [line if line[0] != "@" else "  …" for line in list(difflib.unified_diff(old, new, lineterm="", n=4))[3:]]


def marked(text: str, passages: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """The text in pieces, each with whether it is one of `passages`. A verdict quotes them without their markup."""
    patterns = (
        r"[\W_]{0,20}".join(map(re.escape, words)) for passage in passages if (words := re.findall(r"[^\W_]+", passage))
    )
    at, whole_words = 0, rf"(?<![^\W_])(?:{'|'.join(patterns) or '(?!)'})(?![^\W_])"
    for match in re.finditer(whole_words, text[:_LONGEST]):
        yield from ((visible(text[at : match.start()]), False), (visible(match[0]), True))
        at = match.end()
    yield visible(text[at:]), False


def percentile(counts: Sequence[int], share: float) -> int:
    """The index of the bucket that holds it."""
    wanted, seen = sum(counts) * share, 0
    for index, count in enumerate(counts):
        if (seen := seen + count) >= wanted:
            return index
    return 0


FILTERS = {
    each.__name__: each for each in (visible, pretty, brief, moment, ago, duration, number, diff, marked, percentile)
}
