"""The templates' filters, which turn values into text for a page. Escaping is left to the template."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate, pairwise
from typing import Any

from counterfoil.util import clock
from counterfoil.verdicts.judge import ClaimView, Verdict
from counterfoil_admin.operations.runs import WithheldView

_MAX_SEARCHED_LENGTH = 100_000
# Fillers and variation selectors: Python calls them printable, but they show nothing.
_INVISIBLE = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")
_LETTER_OR_DIGIT = r"[^\W_]"
_BETWEEN_WORDS = r"[\W_]{0,20}"
_OPERATORS = {
    "==": "is",
    "!=": "is not",
    ">=": "is at least",
    "<=": "is at most",
    ">": "is over",
    "<": "is under",
    "in": "is one of",
}
_VARIABLES = {"client": "the client", "subject": "the end user", "tool": "the tool"}
_LITERAL = r"""(?:-?[\d.]+|true|false|"[^"\\]*"|'[^'\\]*')"""
_COMPARISON = re.compile(
    rf"(?P<name>arguments(?:\.\w+)+|client|subject|tool)\s*(?P<operator>[=!<>]=|[<>]|\bin\b)\s*"
    rf"(?P<value>{_LITERAL}|\[{_LITERAL}(?:,\s*{_LITERAL})*\])"
)


def visible(text: str) -> str:
    """Spells out what would hide or reorder text, such as a right-to-left mark in an id."""
    if text.replace("\n", "").isprintable() and not _INVISIBLE.search(text):
        return text
    return "".join(map(_visible_character, text))


def _visible_character(character: str) -> str:
    if character in "\n\t":
        return character
    if character.isprintable() and not _INVISIBLE.match(character):
        return character
    return json.dumps(character).strip('"')


def pretty(value: Any) -> str:
    """Indented JSON, never shortened: an approver must see all that will be sent."""
    return visible(json.dumps(value, indent=2, ensure_ascii=False))


def brief(value: Any, length: int = 90) -> str:
    """The start of a value's JSON, for a table."""
    if value in (None, {}):
        return ""
    text = json.dumps(value, ensure_ascii=False)
    if len(text) <= length:
        return visible(text)
    return visible(text[:length]) + "…"


def moment(time: datetime | str) -> str:
    if isinstance(time, str):
        time = datetime.fromisoformat(time)
    return time.strftime("%Y-%m-%d %H:%M:%S")


def ago(time: datetime) -> str:
    seconds = (clock.now() - time).total_seconds()
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= unit_seconds:
            return f"{seconds // unit_seconds:.0f} {unit} ago"
    return "just now"


def duration(ms: float | None) -> str:
    if ms is None:
        return ""
    if ms >= 120_000:
        return f"{ms / 60_000:,.0f} min"
    if ms >= 1000:
        return f"{ms / 1000:.3g} s"
    return f"{ms:.3g} ms"


def number(value: int) -> str:
    return f"{value:,}"


def condition(expression: str) -> str:
    """A policy's `that` in words, where it is one of the usual forms. Any other is quoted whole."""
    phrases = []
    for alternative in expression.split(" || "):
        status = re.fullmatch(r"check_status == `(\d+)`", alternative)
        equality = re.fullmatch(r"check\.([\w.]+) == (?:'([^']*)'|`(\w+)`)", alternative)
        if alternative == "check_failed":
            phrases.append("it answers with an error")
        elif status:
            phrases.append(f"it answers with HTTP {status[1]}")
        elif equality:
            phrases.append(f"the record's {equality[1]} is “{equality[2] or equality[3] or ''}”")
        else:
            return visible(f"“{expression}” holds")
    return visible(" or ".join(phrases))


def rule_condition(when: str) -> str:
    """A rule's CEL in words, if it only joins simple comparisons. Any other is given as it is."""
    parts = re.split(r"\s*(&&|\|\|)\s*", when.strip())
    joins = set(parts[1::2])
    comparisons = [_COMPARISON.fullmatch(part) for part in parts[::2]]
    if len(joins) > 1 or not all(comparisons):
        return visible(when)
    phrases = []
    for comparison in filter(None, comparisons):
        name = _VARIABLES.get(comparison["name"]) or comparison["name"].removeprefix("arguments.")
        phrases.append(f"{name} {_OPERATORS[comparison['operator']]} {comparison['value']}")
    return visible((" or " if "||" in joins else " and ").join(phrases))


def diff(before: Any, after: Any) -> list[str]:
    """The difference between two JSON values. Each line starts with +, - or a space."""
    lines = list(difflib.unified_diff(_json_lines(before), _json_lines(after), lineterm="", n=4))
    lines = lines[3:]  # the two file names, and the first hunk's heading
    return ["  …" if line.startswith("@") else line for line in lines]


def _json_lines(value: Any) -> list[str]:
    return visible(json.dumps(value, indent=2, ensure_ascii=False, sort_keys=True)).splitlines()


@dataclass(frozen=True)
class Piece:
    """A stretch of an answer."""

    text: str
    is_claim: bool = False
    is_unbacked: bool = False
    backed_by: Sequence[str] = ()


def with_claims(answer: str, judged: Verdict | WithheldView | None) -> Iterator[Piece]:
    """The answer in pieces, so that a page can mark its claims. Where claims overlap, an unbacked one shows."""
    if not judged or not judged.claims:
        quoted = judged.unbacked if isinstance(judged, Verdict) else ()  # A verdict from 0.1.0 has no offsets.
        for text, is_unbacked in marked(answer, quoted):
            yield Piece(text, is_claim=is_unbacked, is_unbacked=is_unbacked)
        return
    edges = sorted({0, len(answer), *(edge for claim in judged.claims for edge in (claim.start, claim.end))})
    waiting = sorted(judged.claims, key=lambda claim: claim.start, reverse=True)
    covering: list[ClaimView] = []
    for start, end in pairwise(edges):
        while waiting and waiting[-1].start <= start:
            covering.append(waiting.pop())
        covering = [claim for claim in covering if claim.end > start]
        is_unbacked = any(not claim.backed_by and not claim.implied for claim in covering)
        backed_by = list(dict.fromkeys(call_id for claim in covering for call_id in claim.backed_by))
        yield Piece(visible(answer[start:end]), bool(covering), is_unbacked, backed_by)


def marked(text: str, passages: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """The text in pieces, each with whether it is one of `passages`, so that a page can highlight those."""
    end = 0
    for match in _find_passages(text[:_MAX_SEARCHED_LENGTH], passages):
        yield visible(text[end : match.start()]), False
        yield visible(match[0]), True
        end = match.end()
    yield visible(text[end:]), False


def _find_passages(text: str, passages: Iterable[str]) -> Iterable[re.Match[str]]:
    """Only the words have to match, since a verdict from 0.1.0 quotes a passage without its Markdown."""
    patterns = []
    for passage in passages:
        words = re.findall(f"{_LETTER_OR_DIGIT}+", passage)
        if words:
            patterns.append(_BETWEEN_WORDS.join(map(re.escape, words)))
    if not patterns:
        return []
    return re.finditer(f"(?<!{_LETTER_OR_DIGIT})(?:{'|'.join(patterns)})(?!{_LETTER_OR_DIGIT})", text)


def percentile(counts: Sequence[int], share: float) -> int:
    """The index of the histogram bucket that holds it."""
    wanted = sum(counts) * share
    for index, so_far in enumerate(accumulate(counts)):
        if so_far >= wanted:
            return index
    return 0


FILTERS = {
    each.__name__: each
    for each in (
        visible,
        pretty,
        brief,
        moment,
        ago,
        duration,
        number,
        condition,
        rule_condition,
        diff,
        with_claims,
        percentile,
    )
}
