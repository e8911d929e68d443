"""Cuts prose into sentences of words, and finds the ids among them. Every pattern here runs in linear time."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_TOKEN = re.compile(
    r'"[^"\n]{1,300}"|(?<!\w)\'[^\'\n]{1,300}\'(?!\w)'  # a quotation is one token: its words are someone else's
    r"|n't|'[a-z]{1,2}\b|[#$]?[./~]{0,2}\w(?:(?!n't)\w|[-./@+](?=\w)|[:,](?=[0-9]{2}))*+"
    r"|[.!?;:,()|\u2014\u2705\u2714]|(?<= )-(?= )"
)
_MARKUP = str.maketrans({"\u2019": "'", "\u2018": "'", "\u201c": '"', "\u201d": '"', "\u2013": "-", "*": "", "`": ""})
_ITEM = re.compile(r" {0,12}(?:[-*+\u2022]|[0-9]{1,3}[.)]) (?:\[[ xX]\] )?")
_SALUTATION = re.compile(r"\W{0,4}(?:(?:hi|hello|dear|hey)\b[^.?:]{0,40}[,!]\W{0,3}$|subject\W{0,3}:)", re.IGNORECASE)
_SIGN_OFF = re.compile(r"(?:best|kind|warm|regards|sincerely|thanks|thank you|cheers)[\w ]{0,20},$", re.IGNORECASE)
_CONTRACTIONS = {"n't": "not", "'ve": "have", "'re": "are", "'m": "am", "'ll": "will", "'d": "would", "cannot": "not"}
_MEASURE = re.compile(
    r"\$.*|[0-9.,:/-]+(?:[a-z]{1,2}|-[a-z]+)?|[0-9]{4}-[0-9]{2}-[0-9]{2}.*|[a-z]\.[a-z]", re.IGNORECASE
)
_NAMED = re.compile(r".*(?:[0-9]|\w@\w|\w\.[a-z]{1,4}$|^[.~]*/\w|/.*/)")

DETERMINERS = frozenset(
    "a all an any both each every her his its my our some that the their these this those your".split()
)
PREPOSITIONS = frozenset(
    "about across after against as at before because between by due for from in including instead into like of on "
    "onto over per since so through to under using via which with within without".split()
)
_NOT_A_LABEL = DETERMINERS | PREPOSITIONS | {"and", "or", ",", "first", "last", "top", "remaining", "other"}


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


@dataclass(frozen=True)
class Sentence:
    tokens: Sequence[str]
    words: Sequence[str]
    """The tokens in lower case, with contractions spelt out."""
    is_item: bool
    is_presented: bool = False
    """It follows a line that ends in a colon, and so may be text that was written for the user."""

    def id_at(self, index: int) -> str | None:
        """The token, if it reads as a record's id: T-1, notes.txt, ZFAXYQ, #42, or the number in "ticket 42"."""
        token = self.tokens[index].strip("\"'")
        if len(token) > 200 or " " in token:
            return None
        if token.removeprefix("#").isdigit():
            before = self.words[index - 1] if index else ","
            after = self.words[index + 1] if index + 1 < len(self.words) else "."
            counts = after.isalpha() and after.endswith("s") and after not in ("is", "was", "has", "as")
            labelled = index and (before not in _NOT_A_LABEL or before in ("and", ",")) and not before.endswith("ed")
            return token.removeprefix("#") if token[0] == "#" or (labelled and not counts) else None
        if _MEASURE.fullmatch(token):
            return None
        return (
            token
            if _NAMED.match(token)
            or (len(token) >= 6 and token.isalpha() and token.isupper() and not token.endswith("ED"))
            else None
        )

    def ids(self, span: range) -> list[str]:
        return [found for index in span if (found := self.id_at(index))]


def sentences(text: str) -> Iterator[Sentence]:
    presenting = False
    for line, closes in _own_lines(text):
        item = _ITEM.match(line)
        tokens: list[str] = []
        for token in _TOKEN.findall(line[item.end() if item else 0 :].translate(_MARKUP)):
            tokens.append(token.strip("_") or token)
            if token in (".", "!", "?"):
                yield _sentence(tokens, bool(item), presenting and not closes)
                tokens = []
        if tokens:
            yield _sentence(tokens, bool(item), presenting and not closes)
        presenting = presenting or tokens[-1:] == [":"]


def _own_lines(text: str) -> Iterator[tuple[str, bool]]:
    """Each line, and whether it is a closing remark. Code, block quotes and letters are left out.

    An unclosed fence hides nothing, and a letter never hides the last line.
    """
    parts = text.split("```")
    prose = "\n\n".join(parts[::2] + ([parts[-1]] if len(parts) % 2 == 0 else []))
    lines = [line for line in prose.splitlines() if line.strip()]
    in_letter = False
    for number, line in enumerate(lines, start=1):
        plain = line.strip()[:80]
        if _SALUTATION.match(plain) and (number > 1 or "subject" in plain.lower()):
            in_letter = True
        elif in_letter and (_SIGN_OFF.match(plain) or _ITEM.match(line)):
            in_letter = False
        elif not plain.startswith(">") and (not in_letter or number == len(lines)):
            yield line, 2 < number == len(lines) and not _ITEM.match(line)


def _sentence(tokens: list[str], is_item: bool, is_presented: bool) -> Sentence:
    return Sentence(tokens, [_CONTRACTIONS.get(word, word) for word in map(str.lower, tokens)], is_item, is_presented)
