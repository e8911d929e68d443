"""An echo is a value in a result that its own call sent. It proves nothing, unless it names a returned record."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from counterfoil.grounding.ids import RECORD_NOUNS, holds_ids, values_in
from counterfoil.grounding.not_found import MISS, PLAIN_MISS, REMARKS, REQUEST_WORDS
from counterfoil.util.jsontext import JsonObject
from counterfoil.util.redaction import words
from counterfoil.util.values import plain

_SETTINGS = frozenset(
    "amount count days depth duration first hours last level limit max min minutes offset page points position "
    "priority qty quantity rating results size skip top".split()
)
_SEARCH_WORDS = (REQUEST_WORDS - {"request"}) | set("fetching looking lookup matching results searching".split())
_NOUN = "|".join(sorted(RECORD_NOUNS | {"entity", "id", "key", "name", "node", "person"}))
_MOST_WORDS_IN_A_NAME = 8
_MOST_TRIES = 20  # for each name, since a result may repeat it on every line

_WORD = re.compile(r"\w+(?:[-./@+]\w+)*")
_PATH_START = re.compile(r"[./~]{1,3}$")
_DOUBT = re.compile(
    r"\b(?:not|no|none|nothing|cannot|unable|never|invalid|unknown|error|failed|missing|zero|0 [a-z]+)\b"
    r"|\b(?:unavailable|unrecogni[sz]ed|nonexistent|empty (?:list|result|response))|n['\u2019]t\b",
    re.IGNORECASE,
)
# What may stand before a name.
_BULLET = re.compile(r"\W*(?:\[[ x]\] |[0-9]{1,4}[.)] )?\W*")
_LABEL = re.compile(r"\W*(?:[0-9]{1,4}[.)] \W*)?(?P<label>[A-Za-z][\w ]{0,30})\*{0,2}:\W+")
_ENDS_IN_A_NOUN = re.compile(rf"(?:\b(?:{_NOUN})(?: no\.| number)?\W{{1,6}}|#)$", re.IGNORECASE)
_ANY_NOUN = re.compile(r"(?:^\W*(?:[Tt]he |[Yy]our )?|\bof (?:the |your )?)[A-Za-z]{3,20}(?<!ing)(?<!ed) $")
_ID_IN_BRACKETS = re.compile(r"[(\[](?:id:? ?|#)$", re.IGNORECASE)
_ANNOUNCES = re.compile(r"\b(?:created|added|found)\b", re.IGNORECASE)
# What may follow it.
_TITLE = re.compile(r"[\"'`*\])]{0,3}(?::|,| *[(\[|]| +[-\u2013\u2014] |\t| {2})\W*(?P<title>.*)")
_NOT_YET = re.compile(r" (?:has|is)(?: not|n't) (?:yet |been )*(?!found|created|located|recogni|registered)\w+ed\b")
_HAS_FAILED = re.compile(r" (?:has )?failed\b(?! to| validation)")
_TITLE_OF_A_MISS = re.compile(
    rf"\W*(?:(?:error|status|result|message)\W+)?(?:(?:the |this )?(?:{_NOUN})s? (?:is |was )?)?"
    r"(?:not[ _-]?found|(?:does not|doesn't) exist|(?:could not|couldn't|cannot|unable to) (?:be found|find)"
    rf"|no such|(?:no|0) (?:\w+ )?(?:match|result|found|data|hits|entries|(?:{_NOUN})s?\b(?! [a-z]))|nothing found"
    r"|(?:error|unknown|invalid|missing|none|null|empty|nothing|n/a|404|(?:access|permission) denied)"
    rf"(?: (?:{_NOUN}))*(?:\W*$|:| not found))",
    re.IGNORECASE,
)


def of(arguments: Iterable[JsonObject]) -> frozenset[str]:
    """All that a result could repeat of its call, in lower case."""
    return frozenset(value.casefold() for text in _sent(list(arguments), "") for value in values_in(text))


def _sent(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict):
        for inner, item in value.items():
            yield inner
            yield from _sent(item, inner)
    elif isinstance(value, list):
        for item in value:
            yield from _sent(item, key)
    elif value is not None and not isinstance(value, bool) and not _is_setting(key, plain(value)):
        yield plain(value)


def _is_setting(key: str, value: str) -> bool:
    """`page=1` asks for no record, so the record whose id is 1 does not echo it."""
    return value.isdigit() and len(value) < 4 and not holds_ids(key) and not _SETTINGS.isdisjoint(words(key[:60]))


def records_named_in(text: str, echoes: frozenset[str]) -> Iterator[str]:
    """The echoes that a text presents as records, as in "- Carol (person)" or "Order A-17 has shipped"."""
    lines = [line.strip() for line in text.splitlines() if _WORD.search(line)]
    tries: Counter[str] = Counter()
    is_under_a_miss = False
    for position, line in enumerate(lines):
        following = lines[position + 1][:200] if position + 1 < len(lines) else ""
        names_a_record = False
        for start, end in () if is_under_a_miss else _echoes_in(line, echoes):
            name = line[start:end]
            tries[name] += 1
            before = line[max(0, start - 120) : start]
            after = line[end : end + 200]
            if tries[name] <= _MOST_TRIES and _is_a_record(before, name, after, following, echoes):
                names_a_record = True
                yield plain(name)
        # A first line or a heading speaks for what is under it: "Not found:", then a list.
        if position == 0 or line.endswith(":"):
            is_under_a_miss = not names_a_record and _announces_a_miss(line[:200])


def _announces_a_miss(line: str) -> bool:
    field = _LABEL.match(line)
    is_a_title = field is not None and field["label"].lower() in ("title", "subject", "summary", "name")
    return not is_a_title and bool(MISS.search(line))


def _echoes_in(line: str, echoes: frozenset[str]) -> Iterator[tuple[int, int]]:
    """Where each echo starts and ends. One may be several words long."""
    found = list(_WORD.finditer(line))
    for position, first in enumerate(found):
        start = first.start()
        path = _PATH_START.search(line, max(0, start - 3), start)
        if path:
            start = path.start()
        if line[start : first.end()].casefold() in echoes:
            ends = [last.end() for last in found[position : position + _MOST_WORDS_IN_A_NAME]]
            yield start, max(end for end in ends if line[start:end].casefold() in echoes)


def _is_a_record(before: str, name: str, after: str, following: str, echoes: frozenset[str]) -> bool:
    if _ID_IN_BRACKETS.search(before):  # what comes before is the record's title, which may say anything
        return not MISS.search(before) and not _TITLE_OF_A_MISS.match(before) and not MISS.search(after)
    if not _introduces_a_record(before, name):
        return False
    if not _WORD.search(after):
        says_more = _says_more(following, echoes) or bool(_ANNOUNCES.search(before))
        return says_more and not _TITLE_OF_A_MISS.match(following)
    return _says_more(f"{after} {following}", echoes) and _describes_a_record(name, after, following)


def _introduces_a_record(before: str, name: str) -> bool:
    if _BULLET.fullmatch(before):
        return True
    if _DOUBT.search(before) or not _SEARCH_WORDS.isdisjoint(words(before)):
        return False
    if _ENDS_IN_A_NOUN.search(before):
        return True
    if _ANY_NOUN.search(before) and any(map(str.isdigit, name)):  # "Flight UA-12"
        return True
    label = _LABEL.fullmatch(before)
    return label is not None and {"for", "request", "echo", *REMARKS}.isdisjoint(words(label["label"]))


def _describes_a_record(name: str, after: str, following: str) -> bool:
    match = _TITLE.match(after)
    if match:
        return _is_a_title(match["title"], following)
    rest = after.lstrip("\"'`*]) ")
    if rest[:1].isupper():
        # A title may follow an id directly. After a name, it is the rest of a longer name.
        return any(map(str.isdigit, name)) and _is_a_title(rest, following)
    sentence = rest.partition(". ")[0]
    if _NOT_YET.match(after) or _HAS_FAILED.match(after):  # both are said of a record that exists
        return not MISS.search(sentence)
    return not _DOUBT.search(sentence) and not _TITLE_OF_A_MISS.match(following)


def _is_a_title(title: str, following: str) -> bool:
    """A bug's title may speak of errors and of pages not found. Only one that says nothing else is a miss."""
    if _TITLE_OF_A_MISS.match(title):
        return False
    has_fields = bool(_LABEL.match(following)) and not MISS.search(following)
    return has_fields or not PLAIN_MISS.search(title)


def _says_more(text: str, echoes: frozenset[str]) -> bool:
    return any(word.casefold() not in echoes for word in _WORD.findall(text))
