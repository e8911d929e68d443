"""Where a reader would see an id in a text, and the ids that a person's shorthand stands for."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from counterfoil.util.redaction import is_id_field, words
from counterfoil.util.values import plain

RECORD_NOUNS = frozenset(
    "account alarm alert appointment article board booking bug build campaign card case category channel comment "
    "contact customer deal device doc document draft email employee entry event file folder group incident invoice "
    "issue item job label lead list meeting member memory message milestone mr note order payment post pr product "
    "project pull record reminder report request reservation room row rule run story subscription tag task team thread "
    "ticket todo transaction user".split()
)
_ID_WORDS = frozenset("gid guid iid index key lastrowid pid pk ref rowid uid".split())
_GLUED_IDS = frozenset(f"{noun}id" for noun in RECORD_NOUNS)
_NUMBER_WORDS = frozenset({"no", "nr", "num", "number"})
_OFTEN_DATA = RECORD_NOUNS | {"no"}
_COUNTING_WORDS = frozenset("each every max per total unread".split())
_COUNTED = frozenset("entities entries files hits lines matches people results stories".split())

_SMALL_DIGITS = re.compile(r"(?<![0-9])[0-9]{1,3}(?![0-9])")
_NUMBER = r"([0-9]{1,3})(?![0-9A-Za-z_%/-]|[.,:][0-9])"
_NOT_A_COUNT = r"(?! (?!(?:is|was|has)\b)(?:[a-z]+s|of|more|days?|hours?|min\w*)\b)"
_AFTER_A_SIGN = re.compile(rf"(?:#(?<!&#)|!(?<![^\s(\[]!)){_NUMBER}")  # GitLab writes !17 for a merge request
_AFTER_A_LABEL = re.compile(
    r"(?:(?<![A-Za-z])(?:id|Id|ID|PID|pid)|(?<=[a-z])I[dD]|[Rr]owid)"
    rf"[\"'*`]{{0,3}}(?: {{0,40}}(?:[:=>\uff1a]|is|=>)\*{{0,2}}[ \t]{{0,40}}| {{0,4}})[\"'`#*]{{0,2}}{_NUMBER}"
)
_AFTER_NUMBER = re.compile(
    rf"\b(?:number|reference|ref|iid|pk)[\"'*]{{0,2}} ?(?:[:=]|is)\*{{0,2}} {{0,40}}[\"']?{_NUMBER}", re.IGNORECASE
)
_IN_A_PATH = re.compile(r"/(?:(?<=[a-z]/)(?<!page/)(?<!pages/)(?<!api/)|(?<=://))([0-9]{1,3})(?![\w.:-]\w|\w)")
_FIRST_IN_A_TUPLE = re.compile(r"\((?<!\w\()([0-9]{1,3}),(?: ['\"]|\))")
_MARKED_IDS = (_AFTER_A_SIGN, _AFTER_A_LABEL, _AFTER_NUMBER, _IN_A_PATH, _FIRST_IN_A_TUPLE)

# These start with any word, which is then looked up: far cheaper than a pattern that lists the nouns.
_AFTER_A_WORD = re.compile(rf"\b([a-z]{{2,12}})(?: (?:no\.?|number):?)? [#*`]{{0,2}}{_NUMBER}{_NOT_A_COUNT}", re.I)
_AFTER_A_COLON = re.compile(
    r"\b([A-Za-z]{2,12})(?i:(?: was| has been)?(?: successfully)? (?:created|added|saved|opened|filed|inserted))?"
    rf"(?: successfully)?\*{{0,2}}:\*{{0,2}}[ \t]{{1,40}}[*`]{{0,2}}{_NUMBER}(?! [a-z])"
)
_SEVERAL_AFTER_A_PLURAL = re.compile(
    r"\b([A-Za-z]{2,12})s(?::| are| were)? \[?([0-9]{1,12}(?:(?:, and |, | and )[0-9]{1,12}){1,1000})"
    r"(?![\w%/-]|[.,:][0-9]|, [0-9]| (?!(?:are|were|have|match)\b)[a-z])"
)
_LIST_OF_IDS = re.compile(r"(?:ids|IDs|Ids)[\"'*]{0,3}[:=]? ?\[?((?:[0-9]{1,12}(?:, ?| and |, and )?){1,1000})")
_LEADING_NUMBER = re.compile(r"^[ \t]{0,8}(?:[-*] )?(?:\[[ x]\] )?(\[?)([0-9]{1,3})([.):\]]| -|\t) ?(?=\D)(.*)", re.M)
_LISTED_NAME = re.compile(r"^ {0,8}(?:[-*\u2022]|[0-9]{1,4}[.)]) \**(\w[\w .'-]{0,80}?)\**(?: \(|: | [-\u2014] )", re.M)
_LARGE_NUMBER_AND_PLURAL = re.compile(r"(?<![^\s(])([0-9]{4,9}) (?=(?:(?:total|matching|open|new|more) )?([a-z]+)\b)")
_OUT_OF_A_LARGE_NUMBER = re.compile(r"(?<=[0-9] of )[0-9]{4,9}\b(?![-/:])")


@lru_cache(maxsize=4096)
def _holds_ids(field: str) -> bool:
    if field == "#" or is_id_field(field):
        return True
    *before, last = words(field) or [""]
    if last in _NUMBER_WORDS:
        return not before or before[-1] in RECORD_NOUNS
    return last in _ID_WORDS or last in _GLUED_IDS or (not before and last in RECORD_NOUNS)


def holds_ids(field: str) -> bool:
    """For a result's field or a table's column."""
    return _holds_ids(field[-40:])


def is_id_label(name: str) -> bool:
    """Stricter than `holds_ids`, for a cell that may as well be data: "Task ID", but not "task" or "Fix my id"."""
    return len(name) <= 40 and name.count(" ") < 2 and name.lower() not in _OFTEN_DATA and holds_ids(name)


def small_ids_in(text: str) -> Iterator[str]:
    if not _SMALL_DIGITS.search(text):
        return
    yield from _labelled_ids(text)
    yield from _leading_ids(text)
    lists = [listed for noun, listed in _SEVERAL_AFTER_A_PLURAL.findall(text) if noun.lower() in RECORD_NOUNS]
    for listed in (*lists, *_LIST_OF_IDS.findall(text)):
        yield from re.findall("[0-9]+", listed)


def _labelled_ids(text: str) -> Iterator[str]:
    for pattern in _MARKED_IDS:
        yield from pattern.findall(text)
    for match in (*_AFTER_A_WORD.finditer(text), *_AFTER_A_COLON.finditer(text)):
        if match[1].lower() in RECORD_NOUNS and _word_before(match) not in _COUNTING_WORDS:
            yield match[2]


def _word_before(match: re.Match[str]) -> str:
    before = match.string[max(0, match.start() - 20) : match.start()]
    return "".join(before.rpartition("\n")[2].lower().split()[-1:])


def _leading_ids(text: str) -> Iterator[str]:
    """As in "41: Pay rent". Numbers that only count a list's lines are not ids."""
    lines = _LEADING_NUMBER.findall(text)
    position = 0
    for _, number, mark, rest in lines:
        position = 1 if number == "1" else position + 1
        only_counts = int(number) == position and (mark in ".)" or any(_labelled_ids(rest)))
        if not only_counts:
            yield number


def listed_names_in(text: str) -> list[str]:
    """Names of several words that lead a list's items, as in "- Carol Diaz (engineer)"."""
    return [name for name in _LISTED_NAME.findall(text) if " " in name]


def counts_in(text: str) -> set[str]:
    """The large numbers that only ever count something, as in "Found 1500 tasks" or "20 of 1500"."""
    counts = {match.start(): match[0] for match in _OUT_OF_A_LARGE_NUMBER.finditer(text)}
    for match in _LARGE_NUMBER_AND_PLURAL.finditer(text):
        is_plural = match[2] in _COUNTED or (match[2].endswith("s") and match[2][:-1] in RECORD_NOUNS)
        if is_plural and not holds_ids(_word_before(match)):  # "Order 4471 items" names an order
            counts[match.start()] = match[1]
    if not counts:
        return set()
    elsewhere = {match[0] for match in re.finditer("[0-9]+", text) if match.start() not in counts}
    return set(counts.values()) - elsewhere


# Shorthand that a person may type for several ids: "T-1/T-2", "tasks 3-5", "ticket4471".
_LONGEST_RANGE = 200
_MOST_RANGES = 100
_NOUN = "|".join(sorted(RECORD_NOUNS))
_KEY = r"[a-z]{1,12}-?[0-9]{1,12}"
_UP_TO = r"(?: ?(?:-|\u2013|\.\.\.?) ?| through | thru )"

# A bare "3-5" may be days or a time, so it takes a word before it that announces several records.
_NUMBERS = re.compile(
    rf"(?:\b(?:(?:{_NOUN}|id|number)s:?|delete|remove|close|cancel|archive) #?|#)"
    rf"([0-9]{{1,12}}(?:(?:{_UP_TO}| to |, ?|,? and | ?[/&+] ?)#?[0-9]{{1,12}}){{1,100}})"
    r"(?![\w-]| ?(?:am|pm|days?|weeks?|months?|hours?|minutes?|of)\b)",
    re.IGNORECASE,
)
_DATE = re.compile(r"[0-9]+-[0-9]+-[0-9]+|[0-9]{1,2}/[0-9]{1,2}/[0-9]{4}")
_RANGE_OF_NUMBERS = re.compile(rf"\b([0-9]+)(?:{_UP_TO}| to (?!#))#?([0-9]+)")
_RANGE_OF_KEYS = re.compile(rf"(?<![\w-])([a-z]{{1,12}}-?)([0-9]{{1,12}}){_UP_TO}\1([0-9]{{1,12}})\b", re.IGNORECASE)
_KEYS = re.compile(rf"(?<![\w./-]){_KEY}(?:[/&+]{_KEY}){{1,100}}(?![\w/-]|\.\w)", re.IGNORECASE)
_SHARED_PREFIX = re.compile(r"(?<![\w./-])([a-z]{1,12}-)([0-9]{1,12}(?:/[0-9]{1,12}){1,100})(?![\w/-]|\.\w)", re.I)
_GLUED_TO_A_NOUN = re.compile(rf"(?<![\w./-])(?:{_NOUN}|id)([0-9]{{1,12}})(?![\w/-]|\.\w)", re.IGNORECASE)


def ids_in(text: str) -> Iterator[str]:
    yield from _GLUED_TO_A_NOUN.findall(text)
    for listed in _KEYS.findall(text):
        yield from _keys(listed)
    for prefix, numbers in _SHARED_PREFIX.findall(text):  # OPS-12/13
        yield from (prefix + number for number in numbers.split("/"))
    ranges = _RANGE_OF_KEYS.findall(text)
    for listed in _NUMBERS.findall(text):
        if not _DATE.fullmatch(listed):
            yield from re.findall("[0-9]+", listed)
            ranges += [("", first, last) for first, last in _RANGE_OF_NUMBERS.findall(listed)]
    for prefix, first, last in islice(ranges, _MOST_RANGES):
        if int(last) - int(first) <= _LONGEST_RANGE:
            yield from (prefix + str(number).zfill(len(first)) for number in range(int(first), int(last) + 1))


def _keys(listed: str) -> list[str]:
    """Ids side by side look alike, which a folder and its subfolder seldom do."""
    keys = re.split("[/&+]", listed)
    prefixes = {key.rstrip("0123456789") for key in keys}
    return keys if len(prefixes) == 1 or all("-" in key for key in keys) else []


# Whole values of any kind: words, quotations, lines, and the ids inside words.
_LONGEST_VALUE = 1000
_EDGES = ".,;:!?*`'\"()[]{}<>\u2018\u2019\u201c\u201d"
_SEPARATORS = re.compile(r"[,;=|()\[\]{}<>\"`*\u201c\u201d\u2014]|['\u2019]s\b|(?<=[a-z]):(?!//)|(?<=\w)\.{3}(?=\w)")
_THOUSANDS = re.compile(r"\W?[0-9]{1,3}(,[0-9]{3})+[.0-9]*\W*")
_INVISIBLE = re.compile(r"\x1b\[[0-9;]{0,20}m|[\ufeff\u200b]")  # a terminal's colours, and marks of no width
_EMPHASIS = re.compile(r"(_{1,2}|~~)([^_~].*?)\1")
_GLUED_LABEL = re.compile(r"(?:[A-Z][A-Z_]+:(?!/)|(?i:no|nr)\.(?=[0-9]))(.+)")  # ID:T-9, no.4471
_GLUED_TITLE = re.compile(r"([A-Za-z]+-[0-9]+):[^\W\d].*")  # T-9:Pay
_GLUED_NUMBER = re.compile(r"[\w./-]+(#[0-9]+)")  # acme/web#77
_FILE_NAME = re.compile(r".*\.[A-Za-z]\w{0,7}")
_ID_IN_A_PATH = re.compile(r"(?<=[A-Za-z]/)[\w-]*[0-9][\w-]*(?=$|[/?#])")
# Punctuation beyond ASCII, and the scripts that put no space around an id: Thai, Chinese, Japanese and Korean.
_UNSPACED = re.compile(
    r"[\u00a1\u00ab\u00bb\u00bf\u060c\u061f\u0964\u0e00-\u0eff\u2016-\u2bff\u2e80-\ud7af\uff00-\uffef]"
)
_QUOTED = re.compile(
    r"\"([^\"\n]{1,300})\"|`([^`\n]{1,300})`|\u201c([^\u201c\u201d\n]{1,300})\u201d|\B'([^'\n]{1,300})'\B"
)
_UUID = re.compile(r"(?<![0-9a-f])([0-9a-f]{8})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{12})\b", re.I)
_LINE_MARK = re.compile(r"[-*\u2022] |[0-9]{1,4}[.)] |\[\w{0,10} ?\] |[\w -]{1,30}: ")


def values_in(text: str) -> Iterator[str]:
    """Everything that a reader could take from a text as one whole value. `T-1` is not among those of `T-12`."""
    found = [text]
    text = visible(text)
    for line in text.splitlines():
        line = line.strip()
        found.append(line)
        mark = _LINE_MARK.match(line)
        if mark:
            found.append(line[mark.end() :].strip())
    found += ["".join(groups) for groups in _QUOTED.findall(text)]
    found += uuid_spellings(text)
    unspaced = [] if text.isascii() else _UNSPACED.sub(" ", text).split()
    for word in dict.fromkeys([*text.split(), *unspaced]):
        if len(word) <= _LONGEST_VALUE:
            found += _readings(word)
    return (plain(value) if "." in value else value for value in found if 0 < len(value) <= _LONGEST_VALUE)


def visible(text: str) -> str:
    """With spaces in place of what a reader does not see."""
    return _INVISIBLE.sub(" ", text)


def uuid_spellings(text: str) -> list[str]:
    """Each UUID in a text, with and without its dashes. Links often leave them out."""
    found = _UUID.findall(text) if len(text) >= 32 else []
    return [dash.join(parts).lower() for parts in found for dash in ("-", "")]


def _readings(word: str) -> list[str]:
    if word.isalnum():
        return [word]
    # 1,200 is one number, and holds neither 1 nor 200.
    pieces = [word] if _THOUSANDS.fullmatch(word) else [word, *_SEPARATORS.split(word)]
    readings = [piece.rstrip(_EDGES).lstrip(_EDGES[1:]) for piece in pieces]  # a leading dot belongs to a file name
    for reading in dict.fromkeys(readings):
        if not reading.isalnum() and "," not in reading:
            readings += _ids_within(reading)
    readings += [reading[1:] for reading in readings if reading.startswith(("#", "@"))]
    if "://" in word:
        # A web link's host is no id, but what follows task:// is.
        first = 3 if "http" in word.partition("://")[0] else 2
        readings += re.split(r"[/?&=#]", readings[0])[first:]
    return readings


def _ids_within(word: str) -> list[str]:
    """An id with no space between it and its label, its title or its path."""
    emphasised = _EMPHASIS.fullmatch(word)
    found = [emphasised[2]] if emphasised else []
    for pattern in (_GLUED_LABEL, _GLUED_TITLE, _GLUED_NUMBER):
        match = pattern.fullmatch(word)
        if match:
            found.append(match[1])
    # A file's path names that file alone, and none of its folders.
    if "/" in word and not _FILE_NAME.fullmatch(word):
        found += _ID_IN_A_PATH.findall(word)
    return found
