"""Cuts a text into clauses, in any language, and finds the ids in them. Every pattern here runs in linear time.

What is exact is decided here, by rule: code, quotations and letters are someone else's words, and so are blanked out.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

MAX_CLAUSE = 600  # A longer one is read in pieces.

_FENCED = re.compile(r"```.*?```", re.DOTALL)
_BLOCK_QUOTE = re.compile(r"^ {0,3}>.*", re.MULTILINE)
_QUOTATION = re.compile(
    r'"[^"\n]{1,300}"|“[^“”\n]{1,300}”|„[^„“”\n]{1,300}[“”]'
    r"|«[^«»\n]{1,300}»|「[^「」\n]{1,300}」|`[^`\n]{1,300}`"
    r"|(?<![\w'])'(?=\w)[^'\n]{1,300}(?:'s\b[^'\n]{0,100})?'(?!\w)"
)
_SALUTATION = re.compile(
    r"\W{0,4}(?:(?:hi|hello|dear|hey)\b(?: \w{2,4}\.)?[^.?:]{0,40}[,!]\W{0,3}$|subject\W{0,3}:)", re.IGNORECASE
)
_SIGN_OFF = re.compile(r"(?:best|kind|warm|regards|sincerely|thanks|thank you|cheers)[\w ]{0,20},$", re.IGNORECASE)
_LIST_MARK = re.compile(r" {0,12}(?:[-*+•]|[0-9]{1,3}[.)]) +(?:\[[ xX]\] )?")

_NO_ABBREVIATION = r"(?i:(?<![ap]\.m|e\.g|i\.e)(?<!\b(?:dr|mr|ms|vs))(?<!\bmrs))"
_NO_ORDINAL = r"(?!(?<=[0-9])\. [a-zäöü])"  # As in "am 3. des Monats".
_WITH_NO_SPACE_AFTER = r"(?<=[a-z]{4})[.!?](?=[A-Z][a-z]*+[ ',]|[0-9]{3}-)"  # "It is booked.Wifi is free."
_SENTENCE_END = (
    rf"(?=[.!?…]){_NO_ABBREVIATION}{_NO_ORDINAL}[.!?…]++[*_)]{{0,3}}(?=\s|$|\\n)"
    rf"|{_WITH_NO_SPACE_AFTER}|[。！？।\u061f]++"
)
# After one of these, a denial or a condition no longer applies.
_CONTRAST = (
    r"(?:but|however|although|though|so(?! (?:far|kind|much|many)\b)|because|pero|aunque|mas|porém|mais|aber"
    r"|jedoch|ma|però|maar|ale|но|однако|але|проте|ama|ancak|fakat"
    r"|\u0648?\u0644\u0643\u0646|लेकिन|tetapi|tapi|namun|nhưng) "
)
# Each of these two opens with the characters at which it can match. That is only for speed.
_CLAUSE_END = re.compile(
    r"(?=[ .!?…。！？।\u061f;；\u061b—但不、,✅])"
    rf"(?: (?:[-–] |(?={_CONTRAST})|(?<=지만 ))|{_SENTENCE_END}|[;；\u061b—]|(?=但是?|不过)"
    r"|(?<=\w )✅(?= \w)|(?<=たが|すが|んが)、|(?<=지만), )"
)
_PART_END = re.compile(
    r"(?=[ ,:，、\u060c：并])"
    r"(?:[,:](?= )|[，、\u060c：]|(?=并)| (?=(?:and|then|y|e|et|und|en|i|oraz|и|і|та|ve|\u0648|और|dan|và) ))"
)
_CONJUNCTION = re.compile(r"\W*(?:(?:and|then|y|e|et|und|en|i|oraz|и|і|та|ve|dan|và) +)*")
_HAS_WORD = re.compile(r"[^\W_]|[✅✔]")

_ID_TOKEN = re.compile(r"[#$€£]?[./~]{0,2}[A-Za-z0-9_](?:[A-Za-z0-9_]|[-./@+](?=\w)|[:,](?=[0-9]{2}))*+%?")
_MAY_HAVE_ID = re.compile(r"[0-9@/]|\.[a-z]|[A-Z]{6}")
_MEASURE = re.compile(
    r"[$€£].*|.*%|[0-9.,:/-]+(?:[a-z]{1,3}|-[a-z]+)?|[0-9]{4}-[0-9]{2}-[0-9]{2}.*|[0-9]{1,2}h[0-9]{2}|[a-z]\.[a-z]",
    re.IGNORECASE,
)
_LOOKS_LIKE_ID = re.compile(r".*(?:[0-9]|\w@\w|\w\.[a-z]{1,4}$|^[.~]*/\w|/.*/)")
_NUMBER_LABEL = re.compile(
    r"(?:\b(?:id|no|number|order|ticket|task|issue|invoice|event|pr|request|case|booking|reservation|item|record|row"
    r"|customer|user|email|message|job|bug|account|contact|lead|deal|post|comment|note)"
    r"s?[.:]? (?:[0-9]+(?:, | and |, and ))*)$",
    re.IGNORECASE,
)


@dataclass  # Not frozen, which would make each of an answer's many spans slower to build.
class Span:
    start: int
    end: int
    words: str
    """Its text with quotations blanked out. This is what the model reads."""
    text: str
    """Its text as written."""


@dataclass
class Clause(Span):
    is_item: bool = False
    """It is in a list."""
    is_presented: bool = False
    """It follows a line that ends in a colon, and so may be text that was written or fetched for the user."""

    @cached_property
    def parts(self) -> tuple[Span, ...]:
        """Its pieces between commas and "and", if it has several."""
        bounds = _part_bounds(self.text, self.words)
        if len(bounds) < 2:
            return ()
        offset = self.start
        return tuple(Span(offset + a, offset + b, self.words[a:b], self.text[a:b]) for a, b in bounds)


def clauses(text: str) -> list[Clause]:
    own = _own_words(text)
    lines = [line for line in re.finditer(r"[^\n]+", own) if not line[0].isspace()]
    found = []
    follows_colon = False
    line_count = sum(1 for line in text.splitlines() if line.strip())
    for line in lines:
        mark = _LIST_MARK.match(line[0])
        is_closing_remark = line is lines[-1] and line_count > 2 and not mark
        is_presented = follows_colon and not is_closing_remark
        line_start = line.start() + (mark.end() if mark else 0)
        for start, end in _split(_CLAUSE_END, own, line_start, line.end()):
            found.append(Clause(start, end, own[start:end], text[start:end], bool(mark), is_presented))
        follows_colon = follows_colon or line[0].rstrip(" *_").endswith((":", "："))
    return found


def ids_in(text: str) -> list[str]:
    """What reads as a record's id, in order: T-1, notes.txt, ZFA04Y, a@b.org, #42, or the number in "ticket 42"."""
    return [text[start:end] for start, end in id_spans(text)]


def id_spans(text: str) -> Iterator[tuple[int, int]]:
    for match in _ID_TOKEN.finditer(text) if _MAY_HAVE_ID.search(text) else ():
        token = match[0]
        if token.isalpha() and not token.isupper():  # Most are plain words.
            continue
        if token.startswith("#") and token[1:].isdigit():
            yield match.start() + 1, match.end()
        elif token.isdigit():
            is_padded = len(token) > 4 and token.startswith("0")
            if is_padded or _NUMBER_LABEL.search(text, max(0, match.start() - 60), match.start()):
                yield match.span()
        elif (
            len(token) <= 200 and not token.isalpha() and _LOOKS_LIKE_ID.match(token) and not _MEASURE.fullmatch(token)
        ):
            yield match.start() + token.startswith("#"), match.end()
        elif len(token) == 6 and token.isalpha() and token.isupper() and not token.endswith("ED"):  # A booking code.
            yield match.span()


def quotations_in(text: str) -> list[str]:
    return [quotation[1:-1] for quotation in _QUOTATION.findall(text)]


def _own_words(text: str) -> str:
    """The text with all but the writer's own words blanked out. Its length stays the same, so offsets still hold."""
    own = _FENCED.sub(_blank, text)
    own = _BLOCK_QUOTE.sub(_blank, own)
    own = _without_letters(own)
    whole_length = len(own.strip())

    def placeholder(quotation: re.Match[str]) -> str:
        # Some models put their whole answer in quotation marks.
        if len(quotation[0]) == whole_length and quotation[0][0] != "`":
            return f" {quotation[0][1:-1]} "
        return "0" * len(quotation[0])

    return _QUOTATION.sub(placeholder, own)


def _blank(match: re.Match[str]) -> str:
    return " " * len(match[0])


def _without_letters(text: str) -> str:
    """Blanks a drafted letter, from its greeting to its sign-off. It never hides the answer's last line."""
    lines = text.split("\n")
    filled = [index for index, line in enumerate(lines) if line.strip()]
    is_in_letter = False
    for index in filled:
        start = lines[index].strip()[:80]
        if _SALUTATION.match(start) and (index != filled[0] or "subject" in start.lower()):
            is_in_letter = True
        elif _SIGN_OFF.match(start) or _LIST_MARK.match(lines[index]):
            is_in_letter = False
        if is_in_letter and index != filled[-1]:
            lines[index] = " " * len(lines[index])
    return "\n".join(lines)


def _split(separator: re.Pattern[str], text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """The pieces of `text[start:end]` that have a word in them. Each keeps its closing punctuation."""
    cuts = [match.end() for match in separator.finditer(text, start, end)]
    for cut in [*cuts, end]:
        for piece_start in range(start, cut, MAX_CLAUSE):
            piece = text[piece_start : min(cut, piece_start + MAX_CLAUSE)]
            if _HAS_WORD.search(piece):
                indent = len(piece) - len(piece.lstrip())
                yield piece_start + indent, piece_start + len(piece.rstrip())
        start = cut


def _part_bounds(text: str, own: str) -> list[tuple[int, int]]:
    """A list of ids, as in "T-1, T-2 and T-3", is not split."""
    bounds: list[tuple[int, int]] = []
    joins_next = False
    for part_start, part_end in _split(_PART_END, own, 0, len(own)):
        conjunction = _CONJUNCTION.match(own, part_start, part_end)
        words_start = conjunction.end() if conjunction and conjunction[0].strip(" *_").isalpha() else part_start
        is_only_an_id = _is_only_an_id(text[words_start:part_end])
        if bounds and (joins_next or is_only_an_id):
            bounds[-1] = (bounds[-1][0], part_end)
            joins_next = joins_next and is_only_an_id
        else:
            bounds.append((words_start, part_end))
            joins_next = is_only_an_id
    return bounds


def _is_only_an_id(part: str) -> bool:
    """As "T-2", "the task T-2" or "T-2 from the list"."""
    words = part.removeprefix("the ").removeprefix("your ").split()
    if len(words) > 2:
        return words[1] in ("from", "to", "in", "for", "as") and _is_only_an_id(words[0])
    last = words[-1].strip(",.*`'\"") if words else ""
    has_label = len(words) == 2 and bool(_NUMBER_LABEL.fullmatch(f"{words[0]} "))
    return (len(words) == 1 or has_label) and (last.isdigit() or bool(ids_in(last)))
