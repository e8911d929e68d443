"""The learned part of the reader: three linear classifiers over the words, word pieces and patterns of a clause.

`training/train.py` makes the weights. A change to `features` or to `patterns_in` needs new ones.
"""

import json
import math
import re
import unicodedata
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files

from counterfoil.verdicts.claims.patterns import patterns_in

WEIGHTS_FILE = "weights.bin"
ZERO = 128
DOUBT_TO_NONE = 0.1
PATTERN_VALUE = 0.16  # The same at any length, so that a long clause cannot drown its "has been deleted".

# Chinese and Japanese have no spaces, so each of their characters counts as a word. `\w` leaves out Hindi's vowels.
# A word of over 30 characters is cut, so that the caches of words stay small.
_WORD = re.compile(
    r"[\u3040-\u30ff\u3400-\u9fff]|[0-9][\w.@-]{0,29}|(?:[^\W\u3040-\u30ff\u3400-\u9fff]|[\u0900-\u0963]){1,30}|[?:]"
)
_ASCII_WORD = re.compile(r"[0-9][a-z0-9.@-]{0,29}|[a-z0-9]{1,30}|[?:]")  # The same, but quicker.
_MAY_HAVE_ID = re.compile("[0-9@/]")
_ID = re.compile(r"[A-Za-z_#]*+[0-9@/][A-Za-z0-9_@/]*+(?:[-.:][A-Za-z0-9_@/]++)*+|[A-Za-z]++-[0-9][A-Za-z0-9-]*+")
_NUMBERS = re.compile(r"0(?:[ ,:.]{1,5}0\b)++")  # Several in a row say no more than one.
_SPELLINGS = str.maketrans(
    {"\u2019": "'", "\u061f": "?", "\u00bf": "?", "\u2705": " ok ", "\u200b": None}
    | dict.fromkeys(map(chr, range(0x064B, 0x0653)))  # Arabic vowel marks, which most writers leave out.
)
_CONTRACTION = re.compile(r"\bcannot\b|\bcan't|\bwon't|n't\b|'ve\b|'ll\b|'m\b|'re\b")
_EXPANDED = {
    "cannot": "can not",
    "can't": "can not",
    "won't": "will not",
    "n't": " not",
    "'ve": " have",
    "'ll": " will",
    "'m": " am",
    "'re": " are",
}
CACHED_WORDS = 4096
_START = 1  # These two stand for the ends of a clause.
_END = 2


def words_of(text: str) -> list[str]:
    """In lower case, with every id and number as "0", since which one it is says nothing of the clause."""
    if _MAY_HAVE_ID.search(text):
        text = _ID.sub(" 0 ", text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_SPELLINGS)
    text = text.casefold().replace("_", " ")
    if "'" in text or "cannot" in text:
        text = _CONTRACTION.sub(lambda contraction: _EXPANDED[contraction[0]], text)
    if "0" in text:
        text = _NUMBERS.sub("0", text)
    pattern = _ASCII_WORD if text.isascii() else _WORD
    return pattern.findall(text)


def features(words: Sequence[str]) -> list[int]:
    """Hashes of each word and its pieces, of each run of two or three words, and of the clause's two ends."""
    return [*(piece for word in dict.fromkeys(words) for piece in _pieces_of(word)), *_runs_of(words)]


def _pieces_of(word: str) -> list[int]:
    marked = f"<{word}>"
    size = 2 if "\uac00" <= word[0] <= "\ud7a3" else 4  # A Korean letter is a whole syllable.
    pieces = {marked, marked[-3:], marked[-4:], marked[-6:], marked[:4], marked[:6]}
    if len(word) > 6 or not word.isascii():  # Turkish, Arabic and Korean put tense and negation inside a word.
        pieces.update(marked[start : start + size] for start in range(len(marked) - size + 1))
    return sorted(zlib.crc32(piece.encode()) for piece in pieces)


def _runs_of(words: Sequence[str]) -> set[int]:
    found: set[int] = set()
    add = found.add
    before = _START
    two_before = _START
    ending = _START
    for whole, own_ending in map(_word_hashes, words):
        add(ending * 71 + own_ending)
        ending = own_ending
        add(before * 31 + whole)
        add(before * 37 + ending)  # "been" and then "-ed" carries over to verbs that training never saw.
        add(two_before * 29 + before * 17 + whole)
        two_before = before
        before = whole
    found.update((before * 31 + _END, two_before * 43 + _END, ending * 47 + _END))
    for word in words[:2]:  # Many languages put the verb last, far from its "I have".
        add(_word_hashes(word)[0] * 53 + ending)
    # The first word often decides. Several features for it make training give it more weight.
    for word in words[:1]:
        first = _word_hashes(word)[0]
        found.update((first * 59, first * 61, first * 67))
    return found


@lru_cache(maxsize=CACHED_WORDS)
def _word_hashes(word: str) -> tuple[int, int]:
    """Of the word, and of its ending. They have 20 bits, because Python is quicker with small numbers."""
    return zlib.crc32(word.encode()) >> 12, zlib.crc32(f"-{word[-2:]}".encode()) >> 12


class Classifier:
    """One logistic regression for each label."""

    def __init__(self, labels: Sequence[str], biases: Sequence[float], scale: float, table: bytes) -> None:
        """`table` has rows of one byte for each label. A feature's row is its hash, modulo the number of rows.

        A byte, less ZERO, times `scale` is a weight.
        """
        self.labels = labels
        self.biases = biases
        self.scale = scale
        self.table = table
        self._rows_of_word = lru_cache(CACHED_WORDS)(lambda word: self._rows(_pieces_of(word)))

    def predict(self, words: Sequence[str]) -> dict[str, float]:
        """The probability of each label. It adds up the weights of `features` and of `patterns_in`."""
        width = len(self.labels)
        of_words = b"".join(map(self._rows_of_word, set(words))) + self._rows(_runs_of(words))
        of_patterns = self._rows(patterns_in(words))
        word_scale = self.scale * feature_value(len(of_words) // width)
        pattern_scale = self.scale * PATTERN_VALUE
        offset = ZERO * (word_scale * len(of_words) + pattern_scale * len(of_patterns)) / width

        chances = {}
        for column, label in enumerate(self.labels):
            score = word_scale * sum(of_words[column::width]) + pattern_scale * sum(of_patterns[column::width])
            against = offset - score - self.biases[column]
            chances[label] = 1 / (1 + math.exp(against)) if against < 50 else 1e-22
        total = sum(chances.values())
        if "none" in chances and total < 1:  # No label fits well, so the wording is new. That is not evidence.
            doubt = (1 - total) * DOUBT_TO_NONE
            chances["none"] += doubt
            total += doubt
        return {label: chance / total for label, chance in chances.items()}

    def _rows(self, hashes: Iterable[int]) -> bytes:
        table = self.table
        width = len(self.labels)
        size = len(table)
        return b"".join([table[(start := each * width % size) : start + width] for each in hashes])


def feature_value(count: int) -> float:
    """Each feature counts for less in a longer clause, or length alone would make the model sure."""
    return float(count**-0.45)


@dataclass(frozen=True)
class Model:
    statement: Classifier
    """What a clause of an answer does: reports a change, promises one, denies one, and so on."""
    effect: Classifier
    """Which kind of change a clause is about."""
    task: Classifier
    """What a clause of a request wants."""

    def to_bytes(self) -> bytes:
        """JSON, with each table compressed and in Base64."""
        classifiers = {}
        for name, each in vars(self).items():
            table = b64encode(zlib.compress(each.table, 9)).decode()
            classifiers[name] = {"labels": each.labels, "biases": each.biases, "scale": each.scale, "table": table}
        return json.dumps(classifiers).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Model":
        classifiers = {}
        for name, fields in json.loads(data).items():
            table = zlib.decompress(b64decode(fields.pop("table")))
            classifiers[name] = Classifier(**fields, table=table)
        return cls(**classifiers)


@cache
def built_in_model() -> Model:
    """Loaded on first use, so that a gateway which judges no answer never pays for it."""
    return Model.from_bytes((files(__package__) / WEIGHTS_FILE).read_bytes())
